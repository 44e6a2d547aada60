//! All that an object keeps alive, and its size together with the tables that only it uses.
//!
//! Code, bytecode and feedback are left out: they hold no data of the program's.

use super::{
    Class, Heap, LENGTH_OR_TABLE, Object,
    collections::{NUMBER_DICTIONARY_START, TABLE_COUNTERS},
    heap::ARRAY_HEADER,
    objects::{DESCRIPTOR_BYTES, DICTIONARY_START, ELEMENTS, MAP_DESCRIPTORS, PROPERTIES},
    sizes::PROPERTY_ARRAY_LENGTH,
    strings::{self, Form},
};
use std::ops::Range;

/// `JSObject::kHeaderSize`, where the fields of its subclasses start (`src/objects/js-objects.tq`).
const OBJECT_HEADER: u64 = 24;
/// `JSFunction::prototype_or_initial_map`, which not every function has
/// (`src/objects/js-function.tq`).
const FUNCTION_PROTOTYPE: u64 = 56;
/// No table is longer, and no buffer larger, so a higher figure is garbage.
const MAX_LENGTH: u64 = 1 << 28;
const MAX_BUFFER_BYTES: u64 = 1 << 36;

/// What the words of a `Run` mean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    /// Named properties, from the one with this index on.
    Fields(usize),
    /// A name, a value and its details for each property.
    Dictionary,
    /// A context's slots, from its first.
    Variables,
    Elements,
    MapEntries,
    SetEntries,
    SparseElements,
    WeakEntries,
    /// What the language gives no name to, such as a promise's result.
    Inner,
    /// What the object is made of, such as a cons string's halves.
    Parts,
}

/// Consecutive words of an object or of one of its tables.
#[derive(Clone)]
pub struct Run {
    pub table: Object,
    pub words: Range<u64>,
    pub holds: Holds,
}

/// Bytes in V8's heap, and bytes outside it, such as a buffer's.
#[derive(Clone, Copy, Default)]
pub struct Weight {
    pub heap: u64,
    pub external: u64,
}

impl std::ops::AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        (self.heap, self.external) =
            (self.heap.saturating_add(other.heap), self.external.saturating_add(other.external));
    }
}

impl Weight {
    pub fn total(self) -> u64 {
        self.heap.saturating_add(self.external)
    }
}

fn run(table: Object, offsets: Range<u64>, holds: Holds) -> Run {
    Run { table, words: table.address - 1 + offsets.start..table.address - 1 + offsets.end, holds }
}

/// Adds a run for the `used` elements of a table, and returns the table's size. An empty table is
/// shared by all objects, so it counts for none.
fn add_table(
    runs: &mut Vec<Run>,
    table: Object,
    used: Range<u64>,
    length: u64,
    holds: Holds,
) -> u64 {
    if length == 0 || length > MAX_LENGTH {
        return 0;
    }
    runs.push(run(table, ARRAY_HEADER + 8 * used.start..ARRAY_HEADER + 8 * used.end, holds));
    ARRAY_HEADER + 8 * length
}

impl Heap {
    /// Adds the runs of words that may point to other objects, and returns the object's size.
    pub fn links(&self, object: Object, runs: &mut Vec<Run>) -> Option<Weight> {
        let types = &self.layout.types;
        let heap = match self.class(object) {
            Class::String => {
                let footprint = self.footprint(object)?;
                if strings::form(object)? == Form::External {
                    return Some(Weight { heap: 0, external: footprint.bytes });
                }
                runs.extend((!footprint.references.is_empty()).then_some(Run {
                    table: object,
                    words: footprint.references,
                    holds: Holds::Parts,
                }));
                footprint.bytes
            }
            Class::Number | Class::Symbol => 8 * self.instance_words(object)?.0,
            Class::Oddball => 0,
            Class::Table => self
                .length(object)
                .map(|length| add_table(runs, object, 0..length, length, Holds::Inner))?,
            Class::Context => self
                .length(object)
                .map(|length| add_table(runs, object, 0..length, length, Holds::Variables))?,
            Class::Internal
                if [types.map, types.shared, types.script, types.code]
                    .contains(&object.instance_type) =>
            {
                0
            }
            // The map of an object of variable size says zero, so such an object is not followed.
            Class::Internal => {
                let bytes = 8 * self.instance_words(object)?.0;
                runs.push(run(object, 8..bytes, Holds::Inner));
                bytes
            }
            // A proxy ends with its target and its handler (`src/objects/js-proxy.tq`).
            Class::Proxy => {
                runs.push(run(object, 16..32, Holds::Inner));
                32
            }
            class => return self.links_of_instance(object, class, runs),
        };
        Some(Weight { heap, external: 0 })
    }

    fn links_of_instance(
        &self,
        object: Object,
        class: Class,
        runs: &mut Vec<Run>,
    ) -> Option<Weight> {
        let (layout, (words, first_inside)) = (&self.layout, self.instance_words(object)?);
        let mut weight = Weight { heap: 8 * words, external: 0 };
        let word_at = |offset: u64, holds| run(object, offset..offset + 8, holds);
        weight.heap += self
            .add_properties(object, words.checked_sub(first_inside)? as usize, runs)
            .unwrap_or(0);
        runs.push(run(object, 8 * first_inside..8 * words, Holds::Fields(0)));
        match class {
            Class::View => {
                runs.push(word_at(layout.view_buffer, Holds::Parts));
                return Some(weight);
            }
            Class::ArrayBuffer => {
                weight.external = self
                    .field(object, layout.buffer_byte_length)
                    .filter(|&bytes| bytes <= MAX_BUFFER_BYTES)?
            }
            Class::Map | Class::Set => {
                let found = self.ordered_table(object)?;
                let holds = if class == Class::Map { Holds::MapEntries } else { Holds::SetEntries };
                let length = self.length(found.table).filter(|&length| length <= MAX_LENGTH)?;
                weight.heap += add_table(
                    runs,
                    found.table,
                    found.first..found.first + found.used * found.stride,
                    length,
                    holds,
                );
            }
            Class::WeakMap => {
                let table = self.child(object, LENGTH_OR_TABLE)?;
                weight.heap += self.length(table).map(|length| {
                    add_table(runs, table, TABLE_COUNTERS..length, length, Holds::WeakEntries)
                })?;
            }
            Class::Function if object.instance_type != layout.types.bound_function => {
                runs.push(word_at(layout.function_context, Holds::Inner));
                runs.extend(
                    (FUNCTION_PROTOTYPE < 8 * first_inside)
                        .then(|| word_at(FUNCTION_PROTOTYPE, Holds::Inner)),
                );
            }
            Class::Function | Class::Exotic
                if !layout.types.weak_holders.contains(&Some(object.instance_type)) =>
            {
                runs.push(run(object, OBJECT_HEADER..8 * first_inside, Holds::Inner))
            }
            _ => {}
        }
        weight.heap += self.add_elements(object, runs).unwrap_or(0);
        Some(weight)
    }

    fn add_properties(&self, object: Object, inside: usize, runs: &mut Vec<Run>) -> Option<u64> {
        let table = self.child(object, PROPERTIES)?;
        if table.instance_type == self.layout.types.property_array {
            let length = self.length(table)? & PROPERTY_ARRAY_LENGTH;
            return Some(add_table(runs, table, 0..length, length, Holds::Fields(inside)));
        }
        let is_dictionary = self.is_number_dictionary(table) && self.class(object) != Class::Global;
        let length = self.length(table).filter(|_| is_dictionary)?;
        Some(add_table(runs, table, DICTIONARY_START..length, length, Holds::Dictionary))
    }

    fn add_elements(&self, object: Object, runs: &mut Vec<Run>) -> Option<u64> {
        let (types, table) = (&self.layout.types, self.child(object, ELEMENTS)?);
        let length = self.length(table)?;
        match table.instance_type {
            found if found == types.fixed_array => {
                Some(add_table(runs, table, 0..length, length, Holds::Elements))
            }
            found if found == types.double_array => {
                Some(add_table(runs, table, 0..0, length, Holds::Elements))
            }
            _ => self.is_number_dictionary(table).then(|| {
                add_table(
                    runs,
                    table,
                    NUMBER_DICTIONARY_START..length,
                    length,
                    Holds::SparseElements,
                )
            }),
        }
    }

    /// The index of the property at `slot`, as `Holds::Fields` counts them.
    pub fn field_index(&self, object: Object, slot: u64) -> Option<usize> {
        let (words, first_inside) = self.instance_words(object)?;
        let index = match slot.wrapping_sub(object.address - 1) / 8 {
            word if word < words => word.checked_sub(first_inside)?,
            _ => {
                let outside = slot
                    .checked_sub(self.child(object, PROPERTIES)?.address - 1 + ARRAY_HEADER)?
                    / 8;
                words.checked_sub(first_inside)?
                    + Some(outside).filter(|&index| index <= PROPERTY_ARRAY_LENGTH)?
            }
        };
        Some(index as usize)
    }

    /// Getters and setters, which all objects of its map have in common.
    pub fn accessors(&self, object: Object) -> impl Iterator<Item = u64> {
        let descriptors = self
            .child(self.map_of(object), MAP_DESCRIPTORS)
            .filter(|_| !self.is_dictionary(object));
        let count = descriptors.and_then(|_| self.named_count(object)).unwrap_or(0);
        (0..count).filter_map(move |index| {
            self.field(descriptors?, self.layout.descriptors_header + DESCRIPTOR_BYTES * index + 16)
        })
    }

    /// Where the bytes of a buffer, or those that a view shows, are
    /// (`src/objects/js-array-buffer.tq`).
    pub fn contents(&self, object: Object) -> Option<Range<u64>> {
        let layout = &self.layout;
        let (start, length) = match self.class(object) {
            // `backing_store` follows the length and the maximum length.
            Class::ArrayBuffer => (
                self.field(object, layout.buffer_byte_length + 16)?,
                self.field(object, layout.buffer_byte_length)?,
            ),
            Class::View if object.instance_type == layout.types.typed_array => {
                let data = layout.view_data?;
                (
                    self.field(object, data)?.wrapping_add(self.field(object, data + 8)?),
                    self.field(object, layout.view_byte_length)?,
                )
            }
            // A DataView's offset comes before its length.
            Class::View => {
                let whole = self.contents(self.typed_child(
                    object,
                    layout.view_buffer,
                    layout.types.array_buffer,
                )?)?;
                (
                    whole.start.wrapping_add(self.field(object, layout.view_byte_length - 8)?),
                    self.field(object, layout.view_byte_length)?,
                )
            }
            _ => return None,
        };
        Some(start..start.checked_add(length).filter(|_| length <= MAX_BUFFER_BYTES)?)
    }
}
