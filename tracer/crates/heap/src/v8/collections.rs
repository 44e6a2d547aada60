//! Sizes and entries of arrays, Maps, Sets, WeakMaps, WeakSets, and objects used as stores.

use super::{
    Class, Heap, Object,
    heap::{ARRAY_HEADER, NUMBER_VALUE, as_smi},
    objects::ELEMENTS,
};
use std::ops::ControlFlow;

/// `JSArray::length`, and the `table` of the four collection classes (`src/objects/js-array.tq` and
/// `js-collection.tq`).
pub const LENGTH_OR_TABLE: u64 = 24;
/// Both kinds of hash table start with three counters: live entries, deleted entries, and the
/// capacity or the buckets (`src/objects/hash-table.h` and `ordered-hash-table.h`).
pub(super) const TABLE_COUNTERS: u64 = 3;
/// A `NumberDictionary` has one more word before its entries (`src/objects/dictionary.h`).
pub(super) const NUMBER_DICTIONARY_START: u64 = 4;
/// `kHoleNanInt64`, which marks an empty element among doubles (`src/common/globals.h`).
const DOUBLE_HOLE: u64 = 0xfff7_ffff_fff7_ffff;
/// Slots that are looked at, full or empty. It bounds a length that is garbage.
const MAX_SLOTS: u64 = 1 << 25;

impl Heap {
    /// How many elements, entries or own properties an object has.
    pub fn size(&self, object: Object) -> Option<u64> {
        match self.class(object) {
            Class::Array => self.array_length(object),
            Class::Map | Class::Set => Some(self.ordered_table(object)?.live),
            Class::WeakMap | Class::WeakSet => {
                self.hash_table_count(self.child(object, LENGTH_OR_TABLE)?)
            }
            Class::Ordinary => Some(self.named_count(object)? + self.indexed_count(object)?),
            _ => None,
        }
    }

    /// Visits each key and value, in V8's order. An index is given as a small integer, and a Set has
    /// only values.
    pub fn visit_entries(
        &self,
        object: Object,
        mut visit: impl FnMut(Option<u64>, u64) -> ControlFlow<()>,
    ) -> Option<()> {
        match self.class(object) {
            Class::Array => self.visit_indexed(object, self.array_length(object)?, &mut visit),
            Class::Map | Class::Set => {
                let found = self.ordered_table(object)?;
                for entry in 0..found.used.min(MAX_SLOTS) {
                    let at = found.first + entry * found.stride;
                    let key = self.element(found.table, at)?;
                    let flow = match found.stride {
                        _ if self.is_hole(key) => continue,
                        2 => visit(None, key),
                        _ => visit(Some(key), self.element(found.table, at + 1)?),
                    };
                    if flow.is_break() {
                        break;
                    }
                }
                Some(())
            }
            Class::WeakMap => {
                let table = self.child(object, LENGTH_OR_TABLE)?;
                self.visit_hash_table(table, TABLE_COUNTERS, 2, &mut visit)
            }
            Class::Ordinary => {
                let mut flow = ControlFlow::Continue(());
                self.visit_properties(object, |property| {
                    flow = visit(Some(property.key.address), property.value);
                    flow
                })?;
                if flow.is_break() {
                    Some(())
                } else {
                    self.visit_indexed(object, MAX_SLOTS, &mut visit)
                }
            }
            _ => None,
        }
    }

    /// One item of an array that is not sparse.
    pub fn item(&self, array: Object, index: u64) -> Option<u64> {
        let items = self.typed_child(array, ELEMENTS, self.layout.types.fixed_array)?;
        (index < self.length(items)?).then(|| self.element(items, index))?
    }

    /// Whether an array that is not sparse has this value at this index. V8 may keep numbers unboxed.
    pub fn has_item(&self, array: Object, index: u64, value: u64) -> bool {
        let doubles = self.typed_child(array, ELEMENTS, self.layout.types.double_array);
        match doubles.filter(|&doubles| Some(index) < self.length(doubles)) {
            Some(doubles) => self
                .element(doubles, index)
                .is_some_and(|bits| self.number(value) == Some(f64::from_bits(bits))),
            None => self.item(array, index) == Some(value),
        }
    }

    /// The value of a small integer or of a boxed number.
    pub fn number(&self, value: u64) -> Option<f64> {
        as_smi(value).map(|integer| integer as f64).or_else(|| {
            let boxed = self.object(value).filter(|&boxed| self.class(boxed) == Class::Number)?;
            Some(f64::from_bits(self.field(boxed, NUMBER_VALUE)?))
        })
    }

    pub(super) fn hash_table_count(&self, table: Object) -> Option<u64> {
        let length = self.length(table).filter(|_| self.class(table) == Class::Table)?;
        self.count(table, ARRAY_HEADER).filter(|&count| count < length)
    }

    /// Properties with integer keys.
    pub fn indexed_count(&self, object: Object) -> Option<u64> {
        let elements = self.child(object, ELEMENTS)?;
        if self.is_number_dictionary(elements) {
            return self.hash_table_count(elements);
        }
        let mut count = 0;
        self.visit_indexed(object, MAX_SLOTS, &mut |_, _| {
            count += 1;
            ControlFlow::Continue(())
        })?;
        Some(count)
    }

    fn array_length(&self, array: Object) -> Option<u64> {
        let length = self.field(array, LENGTH_OR_TABLE)?;
        match as_smi(length) {
            Some(length) => length.try_into().ok(),
            None => {
                let number =
                    self.object(length).filter(|&boxed| self.class(boxed) == Class::Number)?;
                Some(f64::from_bits(self.field(number, NUMBER_VALUE)?) as u64)
            }
        }
    }

    pub(super) fn is_number_dictionary(&self, elements: Object) -> bool {
        self.class(elements) == Class::Table
            && elements.instance_type != self.layout.types.fixed_array
    }

    fn visit_indexed(
        &self,
        object: Object,
        limit: u64,
        visit: &mut impl FnMut(Option<u64>, u64) -> ControlFlow<()>,
    ) -> Option<()> {
        let elements = self.child(object, ELEMENTS)?;
        if self.is_number_dictionary(elements) {
            return self.visit_hash_table(elements, NUMBER_DICTIONARY_START, 3, visit);
        }
        let doubles = elements.instance_type == self.layout.types.double_array;
        if !doubles && self.class(elements) != Class::Table {
            return None;
        }
        for index in 0..self.length(elements)?.min(limit).min(MAX_SLOTS) {
            let value = self.element(elements, index)?;
            let empty = if doubles { value == DOUBLE_HOLE } else { self.is_hole(value) };
            // An unboxed double could pass for a pointer.
            if !empty && visit(Some(index << 32), if doubles { 0 } else { value }).is_break() {
                break;
            }
        }
        Some(())
    }

    fn visit_hash_table(
        &self,
        table: Object,
        start: u64,
        stride: usize,
        visit: &mut impl FnMut(Option<u64>, u64) -> ControlFlow<()>,
    ) -> Option<()> {
        let length = self.length(table).filter(|_| self.class(table) == Class::Table)?;
        for index in (start..length.min(MAX_SLOTS).saturating_sub(1)).step_by(stride) {
            let key = self.element(table, index)?;
            let unused = self.object(key).is_some_and(|key| self.class(key) == Class::Oddball);
            if !unused
                && !self.is_hole(key)
                && visit(Some(key), self.element(table, index + 1)?).is_break()
            {
                break;
            }
        }
        Some(())
    }

    /// Fails for a table that was replaced as it grew, and under a wrong layout.
    pub(super) fn ordered_table(&self, collection: Object) -> Option<OrderedTable> {
        let table = self.child(collection, LENGTH_OR_TABLE)?;
        let [live, deleted, buckets] =
            [0, 1, 2].map(|index| self.count(table, ARRAY_HEADER + 8 * index));
        let (live, deleted, buckets) = (live?, deleted?, buckets?);
        let stride = if self.class(collection) == Class::Map { 3 } else { 2 };
        let first = TABLE_COUNTERS + buckets;
        let consistent = self.class(table) == Class::Table
            && self.length(table)? == first + 2 * buckets * stride
            && live + deleted <= 2 * buckets;
        consistent.then_some(OrderedTable { table, live, used: live + deleted, first, stride })
    }
}

/// The table behind a Map or a Set. Its counters and buckets come first, then room for two entries
/// for each bucket, in the order of insertion (`src/objects/ordered-hash-table.h`).
pub(super) struct OrderedTable {
    pub table: Object,
    live: u64,
    /// Live and deleted entries together.
    pub used: u64,
    /// The index of the first entry's key.
    pub first: u64,
    /// The words of an entry: a key, a value if it is a Map's, and a link.
    pub stride: u64,
}
