//! What flamegraphs and profiles are made of: counted stacks, each under its user and tool.

use super::wall;
use skillspy_analysis::{
    model::{Measure, Model, NO_STACK, Root, StateRow},
    words,
};
use skillspy_event::{Frame, Kind, Nanos, Origin, facts::PlaceRef};

/// What is counted, and whose. The time is the model's `focus`.
#[derive(Clone, Default)]
pub struct Scope {
    pub measure: Measure,
    /// Empty for all users, as `tools` is for all tools.
    pub users: Vec<String>,
    pub tools: Vec<String>,
}

/// A stack, whom it ran for, and its count.
pub struct Stack<'a> {
    pub root: Root,
    /// Outermost first.
    pub frames: Vec<&'a Frame>,
    /// The collection that grew.
    pub state: Option<PlaceRef>,
    /// What the request waited for, in words.
    pub wait: Option<String>,
    pub count: u64,
}

/// One box of a flamegraph.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Label<'a> {
    User(&'a str),
    Tool(&'a str),
    Frame(&'a Frame),
    /// A function and its file, whichever line it was at.
    Function(&'a str, &'a str),
    State(&'a PlaceRef),
    Wait(&'a str),
    /// Stands for frames that are folded away, or are not known.
    Note(&'a str),
}

/// The title, and what one count is.
pub fn wording(measure: Measure) -> (&'static str, &'static str) {
    match measure {
        Measure::Cpu => ("CPU", "samples"),
        Measure::Random => ("Math.random calls", "calls"),
        Measure::Growth => ("State growth", "entries"),
        Measure::Wall => ("Wall-clock time", "microseconds"),
    }
}

impl Scope {
    pub fn admits(&self, user: &str, tool: &str) -> bool {
        let is_in = |names: &[String], name: &str| {
            names.is_empty() || names.iter().any(|known| known == name)
        };
        is_in(&self.users, user) && is_in(&self.tools, tool)
    }

    /// Such as `alice, search, 5.0 s to 9.0 s`. `None` for everything.
    pub fn limits(&self, model: &Model) -> Option<String> {
        let (from_ns, to_ns) = (*model.focus.start(), *model.focus.end());
        let time = (from_ns > 0 || to_ns < Nanos::MAX).then(|| {
            format!("{} to {}", words::instant(from_ns), words::instant(to_ns.min(model.now_ns)))
        });
        let limits: Vec<&str> =
            self.users.iter().chain(&self.tools).chain(&time).map(String::as_str).collect();
        (!limits.is_empty()).then(|| words::plain(&limits.join(", ")).into_owned())
    }

    /// Why there is nothing to draw.
    pub fn why_empty(&self, model: &Model) -> String {
        let (subject, reason) = match self.measure {
            Measure::Cpu => ("CPU samples", "the target was idle"),
            Measure::Random => ("Math.random calls", "none was seen"),
            Measure::Growth => ("state growth", "no collection became larger"),
            Measure::Wall => ("time of requests", "none was seen"),
        };
        match self.limits(model) {
            Some(limits) => format!("no {subject} for {limits}"),
            None => format!("no {subject}: {reason}"),
        }
    }

    /// In an order that is the same on every run.
    pub fn stacks<'a>(&self, model: &'a Model) -> Vec<Stack<'a>> {
        let mut counts: Vec<(_, Option<PlaceRef>, Option<String>, u64)> = match self.measure {
            Measure::Growth => {
                let rows = model.state.rows().into_iter();
                rows.flat_map(|row| {
                    growth(model, row)
                        .into_iter()
                        .map(|(key, count)| (key, Some(row.place()), None, count))
                })
                .collect()
            }
            Measure::Wall => {
                let counts = wall::counts(model).into_iter();
                counts
                    .map(|((root, stack, wait), count)| ((root, stack), None, wait, count))
                    .collect()
            }
            measure => {
                let counts = model.profile.counts(measure, &model.requests).into_iter();
                counts.map(|(key, count)| (key, None, None, count)).collect()
            }
        };
        counts.retain(|((root, _), .., count)| {
            *count > 0
                && match root {
                    Root::Request { user, operation } => self.admits(user, operation),
                    _ => self.users.is_empty() && self.tools.is_empty(),
                }
        });
        counts.sort_unstable();
        let stack = |((root, stack), state, wait, count)| Stack {
            root,
            frames: model.profile.frames(stack).collect(),
            state,
            wait,
            count,
        };
        counts.into_iter().map(stack).collect()
    }
}

/// Divides what a collection has gained among the stacks that were seen to add to it, in
/// proportion.
fn growth(model: &Model, row: &StateRow) -> Vec<((Root, u32), u64)> {
    let counts = row.kind != Kind::Value && !row.place.is_weak && row.place.origin != Origin::Node;
    let gain = u128::try_from(row.change_in(&model.focus)).unwrap_or(0);
    if gain == 0 || !counts {
        return Vec::new();
    }
    let adders = model.state.adders(row).into_iter().flatten();
    let seen = adders.clone().map(|(_, count)| u128::from(*count)).sum::<u128>().max(gain);
    let (mut passed, mut given, mut shares) = (0, 0, Vec::new());
    for (key, count) in adders {
        passed += u128::from(*count);
        let due = (passed.saturating_mul(gain) / seen).max(given);
        shares.push((key.clone(), (due - std::mem::replace(&mut given, due)) as u64));
    }
    shares.push(((Root::Unknown, NO_STACK), gain.saturating_sub(given) as u64));
    shares
}

impl Stack<'_> {
    pub fn labels(&self) -> Vec<Label<'_>> {
        let mut labels = match &self.root {
            Root::Request { user, operation } => vec![Label::User(user), Label::Tool(operation)],
            Root::Worker => vec![Label::Note("(Worker threads)")],
            Root::Nobody => vec![Label::Note("(no request)")],
            Root::Unknown => vec![Label::Note("(unknown request)")],
        };
        labels.extend(self.frames.iter().map(|frame| Label::Frame(frame)));
        labels.extend(self.state.as_ref().map(Label::State));
        labels.extend(self.wait.as_deref().map(Label::Wait));
        let is_bare = self.frames.is_empty() && self.state.is_none() && self.wait.is_none();
        labels.extend(is_bare.then_some(Label::Note("(unknown)")));
        labels
    }
}

impl Label<'_> {
    pub fn name(&self) -> String {
        match *self {
            Self::User(name) | Self::Tool(name) | Self::Note(name) | Self::Wait(name) => {
                name.into()
            }
            Self::Function(function, file) => format!("{function} ({})", words::short_file(file)),
            Self::Frame(frame) => words::frame(frame),
            Self::State(place) => words::place(place),
        }
    }
}
