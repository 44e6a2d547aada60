//! A flamegraph that grows downward, and zooms.

use super::draw_empty;
use crate::{
    report::{
        stacks::{Scope, wording},
        tree::{ROOT, Tree},
    },
    tui::{
        page::{Key, Page, Reaction, Scene},
        prose::Prose,
        theme::{self, FAINT, STRONG},
    },
};
use ratatui::{
    Frame,
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    style::Style,
};
use skillspy_analysis::{model::Measure, words::clip};
use skillspy_event::Nanos;

/// The tree of a running trace is rebuilt this often, since that reads every stack.
const REBUILD_INTERVAL_NS: Nanos = 1_000_000_000;

#[derive(Default)]
pub struct Flame {
    measure: Measure,
    is_expanded: bool,
    /// With the time and the filter that it was built for.
    built: Option<(Tree, Nanos, String)>,
    /// The names from the root to the cursor, which outlast a rebuilding.
    path: Vec<String>,
    /// How many of them lead to the box that has the whole width.
    zoom: usize,
}

struct Canvas<'a> {
    tree: &'a Tree,
    buffer: &'a mut Buffer,
    area: Rect,
    /// The depth at the top of the area.
    first: usize,
    /// The boxes from the root to the cursor.
    trail: &'a [usize],
    zoom: usize,
}

impl Canvas<'_> {
    fn draw(&mut self, at: usize, depth: usize, left: f64, width: f64) {
        let (node, start) = (&self.tree.0[at], left.round() as u16);
        let is_on_trail = self.trail.get(depth) == Some(&at);
        let columns = usize::from(((left + width).round() as u16).saturating_sub(start))
            .max(is_on_trail.into());
        if columns == 0 || depth >= self.first + usize::from(self.area.height) {
            return;
        }
        if let Some(row) = depth.checked_sub(self.first) {
            let is_cursor = self.trail.last() == Some(&at);
            let style = match is_cursor {
                true => Style::reset().reversed().bold(),
                false if depth < self.zoom => FAINT,
                false => theme::shade(node.shade),
            };
            let text = format!(
                "{}{}{:columns$}",
                if is_cursor { '›' } else { '▏' },
                clip(&node.name, columns - 1),
                ""
            );
            self.buffer.set_stringn(
                self.area.x + start.min(self.area.width - 1),
                self.area.y + row as u16,
                text,
                columns,
                style,
            );
        }
        if depth < self.zoom {
            return self.draw(self.trail[depth + 1], depth + 1, left, width);
        }
        let (mut left, mut children) = (left, Vec::new());
        for &child in &node.children {
            let width = width * self.tree.share(child, at);
            children.push((child, left, width));
            left += width;
        }
        // The cursor's box shows, however narrow it is.
        children.sort_by_key(|child| self.trail.get(depth + 1) == Some(&child.0));
        children
            .into_iter()
            .for_each(|(child, left, width)| self.draw(child, depth + 1, left, width));
    }
}

/// The boxes from the root on, for as far as the tree has these names.
fn follow(tree: &Tree, path: &[String]) -> Vec<usize> {
    let mut at = ROOT;
    let further = path.iter().map_while(|name| {
        at = *tree.0[at].children.iter().find(|&&child| tree.0[child].name == *name)?;
        Some(at)
    });
    [ROOT].into_iter().chain(further).collect()
}

impl Flame {
    fn scope(&self) -> Scope {
        Scope { measure: self.measure, ..Scope::default() }
    }

    fn rebuild_if_due(&mut self, scene: &Scene) {
        let model = scene.analysis.model;
        let is_fresh = |(_, built_ns, filter): &(Tree, Nanos, String)| {
            let age_ns = model.now_ns.abs_diff(*built_ns);
            filter == scene.filter
                && (age_ns == 0 || (age_ns < REBUILD_INTERVAL_NS && model.end.is_none()))
        };
        if !self.built.as_ref().is_some_and(is_fresh) {
            let mut stacks = self.scope().stacks(model);
            stacks.retain(|stack| {
                scene.filter.is_empty()
                    || scene.admits(stack.labels().iter().map(|label| label.name()))
            });
            self.built =
                Some((Tree::of(&stacks, !self.is_expanded), model.now_ns, scene.filter.into()));
        }
    }

    fn step(&mut self, key: Key) -> Option<()> {
        let tree = &self.built.as_ref()?.0;
        let at = *follow(tree, &self.path).last()?;
        let siblings = &tree.0[tree.0[at].parent].children;
        let index = siblings.iter().position(|&sibling| sibling == at);
        let next = match key {
            Key::Down => tree.0[at].children.first()?,
            Key::Left => siblings.get(index?.checked_sub(1)?)?,
            _ => siblings.get(index? + 1)?,
        };
        self.path.truncate(self.path.len() - usize::from(key != Key::Down));
        self.path.push(tree.0[*next].name.clone());
        Some(())
    }
}

impl Page for Flame {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        self.rebuild_if_due(scene);
        let (title, unit) = wording(self.measure);
        let Some((tree, ..)) = self.built.as_ref().filter(|built| built.0.0[ROOT].total > 0) else {
            let reason = if scene.filter.is_empty() {
                self.scope().why_empty(scene.analysis.model)
            } else {
                "no stack matches".into()
            };
            return draw_empty(frame, area, &format!("{title}: {reason}"));
        };
        let trail = follow(tree, &self.path);
        self.path.truncate(trail.len() - 1);
        self.zoom = self.zoom.min(self.path.len());
        let [graph, foot] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(3)]).areas(area);
        let (at, first) = (
            trail[self.path.len()],
            (trail.len() + 2).saturating_sub(graph.height.into()).min(self.path.len()),
        );
        let mut canvas = Canvas {
            tree,
            buffer: frame.buffer_mut(),
            area: graph,
            first,
            trail: &trail,
            zoom: self.zoom,
        };
        canvas.draw(ROOT, 0, 0.0, graph.width.into());

        let mut prose = Prose::new(area);
        prose.say(&clip(&tree.0[at].name, prose.width.saturating_sub(2)), STRONG);
        prose.say(
            &format!(
                "{title}: {} {unit}, {:.1}% of all",
                tree.0[at].total,
                100.0 * tree.share(at, ROOT)
            ),
            FAINT,
        );
        prose.draw_below(frame, foot);
    }

    fn on_key(&mut self, key: Key, _: &Scene) -> Reaction {
        match key {
            Key::Up => _ = self.path.pop(),
            Key::First => self.path.clear(),
            Key::Left | Key::Right if self.path.is_empty() => return Reaction::Ignored,
            Key::Down | Key::Left | Key::Right => _ = self.step(key),
            Key::Open => self.zoom = self.path.len(),
            Key::Back if self.zoom > 0 => self.zoom = 0,
            Key::Letter('e') => (self.is_expanded, self.built) = (!self.is_expanded, None),
            Key::Letter('m') => {
                self.measure = match self.measure {
                    Measure::Cpu => Measure::Random,
                    Measure::Random => Measure::Growth,
                    Measure::Growth => Measure::Wall,
                    Measure::Wall => Measure::Cpu,
                };
                self.built = None;
            }
            _ => return Reaction::Ignored,
        }
        Reaction::Done
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("↓→", "move"), ("Enter", "zoom"), ("Esc", "out"), ("m", "measure"), ("e", "expand")]
    }
}
