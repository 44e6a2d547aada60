//! What an object holds, each value with its label. What objects of one map share is read once.

use super::{
    kinds::{KindId, Kinds},
    labels::{self, EACH, INNER, KEY, Label, Labels, PART, PROTOTYPE, SKIP, WEAK_KEY, WEAK_VALUE},
};
use crate::{
    state::sources::Sources,
    v8::{
        Class, Heap, Object, ScopeKind, is_pointer,
        links::{Holds, Run, Weight},
    },
};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::Origin;
use std::{
    ops::{ControlFlow, Range},
    rc::Rc,
};

/// A longer table is read in slices of this many words, which is whole entries of every kind.
const SLICE_WORDS: u64 = 1536;
/// Bounds the caches of maps and of scopes.
const MAX_SHAPES: usize = 1 << 17;
/// How many contexts around one are searched for its function's.
const MAX_BLOCKS: usize = 16;

/// A reference: its label, and the tagged value that it leads to.
pub type Edge = (Label, u64);

/// What all objects of one map have in common.
struct Shape {
    kind: KindId,
    author: Option<Origin>,
    fields: Vec<Label>,
    /// The property names that are data, and so are followed as values.
    keys: Vec<u64>,
}

/// The part of a long table that is still to be read.
#[derive(Clone)]
pub struct LongTable {
    table: Object,
    words: Range<u64>,
    pattern: &'static [Label],
}

/// An object's references. Those in long tables are read later, slice by slice.
#[derive(Default)]
pub struct Edges {
    pub direct: Vec<Edge>,
    pub long: Vec<LongTable>,
}

/// Reads the heap as objects and labelled references.
pub struct Graph<'a> {
    pub heap: &'a Heap,
    pub sources: &'a mut Sources,
    pub labels: Labels,
    pub kinds: Kinds,
    /// The key is the address of a map here, and that of a `ScopeInfo` in `scopes`.
    shapes: FxHashMap<u64, Rc<Shape>>,
    scopes: FxHashMap<u64, Rc<[Label]>>,
    runs: Vec<Run>,
}

fn read(
    heap: &Heap,
    words: Range<u64>,
    labels: impl Iterator<Item = Label>,
    edges: &mut Vec<Edge>,
) {
    for (address, label) in words.step_by(8).zip(labels).filter(|&(_, label)| label != SKIP) {
        edges.extend(
            heap.word(address).filter(|&value| is_pointer(value)).map(|value| (label, value)),
        );
    }
}

impl LongTable {
    /// Returns false at the end, and `None` if the table has moved.
    pub fn next_slice(&mut self, heap: &Heap, edges: &mut Vec<Edge>) -> Option<bool> {
        if self.words.is_empty() {
            return Some(false);
        }
        if heap.object(self.table.address) != Some(self.table) {
            return None;
        }
        let end = self.words.end.min(self.words.start + 8 * SLICE_WORDS);
        read(
            heap,
            std::mem::replace(&mut self.words.start, end)..end,
            self.pattern.iter().copied().cycle(),
            edges,
        );
        Some(true)
    }
}

impl<'a> Graph<'a> {
    pub fn new(heap: &'a Heap, sources: &'a mut Sources) -> Self {
        let (shapes, scopes, runs) = Default::default();
        Self { heap, sources, labels: Labels::new(), kinds: Kinds::new(), shapes, scopes, runs }
    }

    /// An object's kind, and whose code its class is.
    pub fn kind_of(&mut self, object: Object) -> (KindId, Option<Origin>) {
        let layout = &self.heap.layout;
        if layout.types.functions().contains(&object.instance_type) {
            return (
                self.kinds.of_closure(self.heap.field(object, layout.function_shared).unwrap_or(0)),
                None,
            );
        }
        match self.shapes.get(&object.map) {
            Some(shape) => (shape.kind, shape.author),
            None => {
                let shape = self.shape(object);
                (shape.kind, shape.author)
            }
        }
    }

    /// Adds the references that it shares with all objects of its map: its prototype and its
    /// accessors.
    pub fn inherited(&self, object: Object, edges: &mut Vec<Edge>) {
        if object.instance_type > self.heap.layout.types.proxy {
            edges.extend(
                self.heap.prototype(object).map(|prototype| (PROTOTYPE, prototype.address)),
            );
            edges.extend(
                self.heap
                    .accessors(object)
                    .filter(|&value| is_pointer(value))
                    .map(|value| (INNER, value)),
            );
        }
    }

    pub fn edges(&mut self, object: Object, edges: &mut Edges) -> Option<Weight> {
        let mut runs = std::mem::take(&mut self.runs);
        let weight = self.heap.links(object, &mut runs);
        for run in runs.drain(..) {
            self.read_run(run, object, edges);
        }
        self.runs = runs;
        if self.heap.class(object) == Class::Global {
            self.heap.visit_properties(object, |property| {
                let label = self.labels.of_key(self.heap, self.sources, property.key);
                edges.direct.extend(is_pointer(property.value).then_some((label, property.value)));
                ControlFlow::Continue(())
            });
        }
        weight
    }

    fn read_run(
        &mut self,
        Run { table, words, holds }: Run,
        object: Object,
        edges: &mut Edges,
    ) -> Option<()> {
        let is_long = words.end.saturating_sub(words.start) > 8 * SLICE_WORDS;
        let pattern: &'static [Label] = match holds {
            Holds::Fields(_) if words.is_empty() && self.heap.class(object) != Class::Ordinary => {
                return Some(());
            }
            Holds::Fields(first) => {
                let shape = self.shape(object);
                read(
                    self.heap,
                    words,
                    shape.fields.get(first..)?.iter().copied(),
                    &mut edges.direct,
                );
                edges
                    .direct
                    .extend(shape.keys.iter().filter(|_| table == object).map(|&key| (KEY, key)));
                return Some(());
            }
            Holds::Variables => return self.read_variables(table, &mut edges.direct),
            Holds::Dictionary if !is_long => return self.read_dictionary(words, &mut edges.direct),
            Holds::Dictionary | Holds::MapEntries => &[KEY, EACH, SKIP],
            Holds::Elements => &[EACH],
            Holds::SetEntries => &[EACH, SKIP],
            Holds::SparseElements => &[SKIP, EACH, SKIP],
            Holds::WeakEntries => &[WEAK_KEY, WEAK_VALUE],
            Holds::Inner => &[INNER],
            Holds::Parts => &[PART],
        };
        match is_long {
            true => edges.long.push(LongTable { table, words, pattern }),
            false => read(self.heap, words, pattern.iter().copied().cycle(), &mut edges.direct),
        }
        Some(())
    }

    fn read_dictionary(&mut self, words: Range<u64>, edges: &mut Vec<Edge>) -> Option<()> {
        let heap = self.heap;
        let entries = words.step_by(24).filter_map(|at| {
            let key = heap
                .object(heap.word(at)?)
                .filter(|&key| matches!(heap.class(key), Class::String | Class::Symbol))?;
            Some((self.labels.of_key(heap, self.sources, key), (key.address, heap.word(at + 8)?)))
        });
        let (mut labels, pairs): (Vec<Label>, Vec<(u64, u64)>) = entries.unzip();
        labels::hide_among_data(&mut labels);
        for (label, (key, value)) in labels.into_iter().zip(pairs) {
            edges.extend((label == EACH).then_some((KEY, key)));
            edges.extend(is_pointer(value).then_some((label, value)));
        }
        Some(())
    }

    fn read_variables(&mut self, context: Object, edges: &mut Vec<Edge>) -> Option<()> {
        let (heap, scope) = (self.heap, self.heap.scope_of(context)?);
        if self.scopes.len() < MAX_SHAPES && !self.scopes.contains_key(&scope.info.address) {
            let labels = self.name_variables(context).unwrap_or_default();
            self.scopes.insert(scope.info.address, labels.into());
        }
        let labels = self.scopes.get(&scope.info.address);
        for index in 1..heap.length(context)? {
            let label =
                labels.and_then(|labels| labels.get(index as usize)).copied().unwrap_or(INNER);
            let value = heap.word(heap.variable_slot(context, index)?)?;
            edges.extend(is_pointer(value).then_some((label, value)));
        }
        Some(())
    }

    /// The label of each slot of a context.
    fn name_variables(&mut self, context: Object) -> Option<Vec<Label>> {
        let (heap, scope) = (self.heap, self.heap.scope_of(context)?);
        let outwards = || {
            std::iter::successors(Some(context), |&inner| heap.outer_context(inner))
                .take(MAX_BLOCKS)
        };
        let ranges = || {
            let functions = outwards().filter(|&found| {
                matches!(heap.scope_kind(found), Some(ScopeKind::Function | ScopeKind::Module))
            });
            functions.filter_map(|found| heap.scope_range(&heap.scope_of(found)?))
        };
        // A context does not name its script, but the outermost one is as long as that.
        let minified = ranges()
            .last()
            .and_then(|whole| self.sources.mapped_of_length(whole.end))
            .zip(ranges().next());
        let mut labels = vec![INNER; heap.length(context)?.min(MAX_SHAPES as u64) as usize];
        for (name, index) in heap.variables(&scope)? {
            let original = minified.as_ref().and_then(|(outline, range)| {
                outline.declaration(&name, range)?.original.as_deref()
            });
            *labels.get_mut(index as usize)? = self.labels.of_variable(original.unwrap_or(&name));
        }
        Some(labels)
    }

    fn shape(&mut self, object: Object) -> Rc<Shape> {
        if let Some(known) = self.shapes.get(&object.map) {
            return known.clone();
        }
        let heap = self.heap;
        let (mut labels, mut places) = (Vec::new(), Vec::new());
        if !heap.is_dictionary(object) {
            heap.visit_properties(object, |property| {
                labels.push(self.labels.of_key(heap, self.sources, property.key));
                places.push((property.key.address, heap.field_index(object, property.slot)));
                ControlFlow::Continue(())
            });
        }
        labels::hide_among_data(&mut labels);
        let (kind, author) = self.kinds.of_instance(heap, self.sources, object);
        let mut shape = Shape { kind, author, fields: Vec::new(), keys: Vec::new() };
        for (label, (key, index)) in labels.into_iter().zip(places) {
            shape.keys.extend((label == EACH).then_some(key));
            let Some(index) = index else { continue };
            shape.fields.resize(shape.fields.len().max(index + 1), SKIP);
            shape.fields[index] = label;
        }
        if self.shapes.len() == MAX_SHAPES {
            self.shapes.clear();
        }
        self.shapes.entry(object.map).or_insert(Rc::new(shape)).clone()
    }

    /// Whether these steps lead from `value` to something that `is_goal`, as the heap is now.
    pub fn leads(
        &mut self,
        value: u64,
        steps: &[(Label, KindId)],
        budget: &mut u64,
        is_goal: &mut dyn FnMut(&Heap, u64) -> bool,
    ) -> bool {
        self.chain(value, steps, budget, is_goal).is_some()
    }

    /// As `leads`, but gives `value` and what each step has led to.
    pub fn chain(
        &mut self,
        value: u64,
        steps: &[(Label, KindId)],
        budget: &mut u64,
        is_goal: &mut dyn FnMut(&Heap, u64) -> bool,
    ) -> Option<Vec<u64>> {
        // The flag says that a step has led to the value, which is otherwise one of V8's own.
        let mut pending = vec![(value, 0, true)];
        let (mut edges, mut tables) = (Edges::default(), Vec::<(LongTable, Vec<u64>)>::new());
        // V8's own objects form cycles, as between a function and its feedback.
        let (mut chain, mut entered) = (Vec::new(), FxHashSet::default());
        // These seldom lead to state and may lead to much else, so they come last.
        let mut far = Vec::new();
        while *budget > 0 {
            *budget -= 1;
            if pending.is_empty() && tables.is_empty() {
                let (next, to_it) = far.pop()?;
                chain = to_it;
                pending.push(next);
            }
            if let Some((value, taken, is_step)) = pending.pop() {
                chain.truncate(taken + usize::from(!is_step));
                chain.extend(is_step.then_some(value));
                if taken == steps.len() {
                    if is_goal(self.heap, value) {
                        return Some(chain);
                    }
                    continue;
                }
                let Some(object) = self.heap.object(value) else { continue };
                self.edges(object, &mut edges);
                self.inherited(object, &mut edges.direct);
                tables.extend(edges.long.drain(..).map(|long| (long, chain.clone())));
            } else {
                let (mut long, to_table) = tables.pop()?;
                chain.clone_from(&to_table);
                if long.next_slice(self.heap, &mut edges.direct) == Some(true) {
                    tables.push((long, to_table));
                }
            }
            let taken = chain.len() - 1;
            *budget = budget.saturating_sub(edges.direct.len() as u64);
            for (label, value) in std::mem::take(&mut edges.direct).into_iter().rev() {
                let (label, wanted) =
                    (if label == WEAK_VALUE { EACH } else { label }, steps[taken]);
                let Some(object) =
                    self.heap.object(value).filter(|_| label == wanted.0 || label == INNER)
                else {
                    continue;
                };
                let is_native_context = self.heap.scope_kind(object) == Some(ScopeKind::Native);
                match self.kind_of(object).0 {
                    super::kinds::INTERNAL if label == INNER && !is_native_context => {
                        let is_far = self.heap.class(object) == Class::Internal;
                        if entered.insert((value, taken)) {
                            if is_far {
                                far.push(((value, taken, false), chain.clone()))
                            } else {
                                pending.push((value, taken, false))
                            }
                        }
                    }
                    kind if (label, kind) == wanted => pending.push((value, taken + 1, true)),
                    _ => {}
                }
            }
        }
        None
    }
}
