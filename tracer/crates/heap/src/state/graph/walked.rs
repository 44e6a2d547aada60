//! The paths that a walk has found, in words, and checked against the heap as it is now.

use super::{
    kinds::KindId,
    labels::{ELLIPSIS, Label, PROTOTYPE},
    links::Graph,
    paths::{OVERFLOW, Path, Paths},
    starts::{Start, TIMERS},
};
use rustc_hash::FxHashMap;
use skillspy_event::{
    Frame, Origin,
    memory::{Anchor, Holder},
};

/// Bounds the work of checking one path.
const STEPS_TO_CONFIRM: u64 = 1 << 17;
/// Where an `EventEmitter` and an `EventTarget` keep their listeners.
const LISTENERS: [&str; 2] = ["._events", "[Symbol(kEvents)]"];

/// The result of a walk.
pub struct Walked<'a> {
    pub graph: Graph<'a>,
    pub paths: Paths,
    pub starts: Vec<Start>,
    /// A few objects of each path that starts at no variable, from which the path can be confirmed.
    pub examples: FxHashMap<Path, Vec<u64>>,
    /// How many objects had moved by the time that they were read.
    pub moved: u64,
    pub is_partial: bool,
}

impl Walked<'_> {
    pub fn start_of(&self, path: Path) -> &Start {
        &self.starts[self.paths[self.paths.first(path)].label as usize]
    }

    /// Whether the path is a real one, and not the one for all that came after the tree was full.
    pub fn is_named(&self, path: Path) -> bool {
        self.paths[self.paths.first(path)].label != OVERFLOW
    }

    /// Whether the path, up to any ellipsis, leads somewhere now. The target runs during a walk, so
    /// a path may join references that never existed together.
    pub fn confirms(&mut self, path: Path) -> bool {
        let heap = self.graph.heap;
        heap.refresh();
        let (first, mut steps) = (self.paths.first(path), self.paths.steps(path));
        steps.truncate(steps.iter().position(|step| step.0 == ELLIPSIS).unwrap_or(steps.len()));
        let examples = self.examples.get(&first).cloned().unwrap_or_default();
        let (values, mut budget) = (
            self.start_of(path).slot.and_then(|slot| heap.word(slot)).into_iter().chain(examples),
            STEPS_TO_CONFIRM,
        );
        values.filter_map(|value| heap.object(value)).any(|object| {
            self.graph.kind_of(object).0 == self.paths[first].kind
                && self.graph.leads(object.address, &steps, &mut budget, &mut |_, _| true)
        })
    }

    /// Names the objects that these steps lead to from a start. `below` is the kind of a closure
    /// that they hold, which may be their callback.
    pub fn name(
        &mut self,
        start: Label,
        first: KindId,
        steps: &[(Label, KindId)],
        below: Option<KindId>,
    ) -> Holder {
        let Graph { heap, sources, labels, kinds, .. } = &mut self.graph;
        let origin = &self.starts[start as usize];
        let mut path = origin.path.clone();
        for (index, &(label, kind)) in steps.iter().enumerate() {
            // A method's captured variables are named after its object, so the method is left out.
            let is_method =
                kinds.is_closure(kind) && labels.text(label).starts_with('.') && label != PROTOTYPE;
            // One that has captured another of its kind is a link of a chain, and keeps its name.
            let leads_to_state =
                |next: &(Label, KindId)| labels.is_variable(next.0) && next.1 != kind;
            if !(is_method && steps.get(index + 1).is_some_and(leads_to_state)) {
                path += labels.text(label);
            }
        }
        let along = [first].into_iter().chain(steps.iter().map(|step| step.1));
        let described: Vec<_> =
            along.chain(below).map(|kind| kinds.describe(heap, sources, kind)).collect();
        let scripted = described.iter().filter(|found| found.origin != Origin::Node);
        let function: Option<Frame> = scripted
            .clone()
            .filter(|found| found.function.is_some())
            .min_by_key(|found| found.origin)
            .and_then(|found| found.function.clone());
        let has_label =
            |texts: &[&str]| steps.iter().any(|step| texts.contains(&labels.text(step.0)));
        let is_scripted = scripted.count() > 0;
        let from = match origin.origin {
            _ if start == TIMERS && (is_scripted || has_label(&["._timerArgs"])) => Anchor::Timer,
            _ if has_label(&LISTENERS) && function.is_some() => Anchor::Listener,
            Origin::Node if !is_scripted => Anchor::Runtime,
            _ => Anchor::Module,
        };
        let location = function
            .as_ref()
            .filter(|_| origin.origin == Origin::Node)
            .map_or(origin.location.clone(), Frame::location);
        Holder {
            path,
            from,
            file: location.file,
            line: location.line,
            column: location.column,
            worker: origin.worker,
            function: function.filter(|_| matches!(from, Anchor::Timer | Anchor::Listener)),
            kind: described[steps.len()].name.clone(),
            ..Holder::default()
        }
    }
}
