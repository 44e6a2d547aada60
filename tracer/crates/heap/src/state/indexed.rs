//! Caches that keep their keys and values in two arrays, with a Map from each key to its index.
//! `lru-cache` is one. Such a cache is read as that Map, with the values in place of the indexes.

use crate::v8::{Class, Heap, Object, as_smi};
use std::ops::ControlFlow;

/// An object with more fields is not looked at further. `lru-cache` has about 50.
const MAX_FIELDS: usize = 96;
/// How many of the Map's entries must agree with the arrays.
const SAMPLE: usize = 4;

/// The three fields of such a cache.
pub struct IndexedCache {
    pub index: Object,
    keys: Object,
    values: Object,
}

impl IndexedCache {
    /// It goes by what the fields hold, since their names are often minified.
    pub fn of(heap: &Heap, owner: Object) -> Option<Self> {
        let mut fields = Vec::new();
        heap.visit_properties(owner, |property| {
            fields.push(property.value);
            if fields.len() < MAX_FIELDS {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        let of_class = |class| {
            let objects = fields.iter().filter_map(|&field| heap.object(field));
            objects.filter(move |&object| heap.class(object) == class)
        };
        of_class(Class::Map).find_map(|index| {
            let sample = sample_of(heap, index)?;
            let keys = of_class(Class::Array)
                .find(|&array| sample.iter().all(|&(key, at)| heap.has_item(array, at, key)))?;
            // Further arrays hold times and sizes, which are numbers.
            let is_value = |value| {
                heap.object(value).is_some_and(|object| {
                    !matches!(heap.class(object), Class::Number | Class::Oddball)
                })
            };
            let values = of_class(Class::Array).filter(|&array| array != keys).find(|&array| {
                sample.iter().any(|&(_, at)| heap.item(array, at).is_some_and(is_value))
            })?;
            Some(Self { index, keys, values })
        })
    }

    pub fn has_array(&self, array: Object) -> bool {
        array == self.keys || array == self.values
    }

    /// The length of its arrays, if they have room for more entries.
    pub fn spare_length(&self, heap: &Heap) -> Option<u64> {
        heap.size(self.keys).filter(|&length| Some(length) > heap.size(self.index))
    }

    /// What a value of the Map stands for.
    pub fn value_at(&self, heap: &Heap, index: u64) -> Option<u64> {
        heap.item(self.values, as_smi(index)?.try_into().ok()?)
    }

    /// The key that belongs to an index of the arrays.
    pub fn key_at(&self, heap: &Heap, index: u64) -> Option<u64> {
        let mut found = None;
        heap.visit_entries(self.index, |key, value| {
            found = key.filter(|_| value == index);
            if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        found
    }
}

/// The first keys of a Map with their indexes. `None` if it is empty, or holds anything else.
fn sample_of(heap: &Heap, map: Object) -> Option<Vec<(u64, u64)>> {
    let mut sample = Vec::new();
    heap.visit_entries(map, |key, value| {
        sample.push(key.zip(as_smi(value).and_then(|index| index.try_into().ok())));
        if sample.len() < SAMPLE { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    sample.into_iter().collect::<Option<Vec<_>>>().filter(|sample| !sample.is_empty())
}
