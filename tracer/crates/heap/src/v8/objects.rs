//! Named properties of JavaScript objects, in fast and in dictionary mode.

use super::{
    Class, Heap, Object,
    heap::{ARRAY_HEADER, as_smi},
};
use rustc_hash::FxBuildHasher;
use std::{hash::BuildHasher, ops::ControlFlow};

/// `JSReceiver::properties_or_hash` (`src/objects/js-objects.tq`).
pub(super) const PROPERTIES: u64 = 8;
/// `JSObject::elements` (`src/objects/js-objects.tq`).
pub(super) const ELEMENTS: u64 = 16;
/// `JSProxy::target` (`src/objects/js-proxy.tq`).
const PROXY_TARGET: u64 = 16;
/// `JSProxy::handler`.
pub const PROXY_HANDLER: u64 = 24;
/// `Symbol::description` (`src/objects/name.tq`).
const SYMBOL_DESCRIPTION: u64 = 16;

/// A byte for the instance's size in words, then one for its first in-object property
/// (`src/objects/map.tq`, as are the next four).
const MAP_SIZES: u64 = 8;
/// `Map::bit_field3`.
const MAP_BIT_FIELD3: u64 = 16;
/// `Map::prototype`.
const MAP_PROTOTYPE: u64 = 24;
/// `Map::instance_descriptors`.
pub(super) const MAP_DESCRIPTORS: u64 = 40;
/// `MapBitFields3::is_dictionary_map`.
const IS_DICTIONARY: u32 = 1 << 21;

/// `PropertyDetails::KindField` (`src/objects/property-details.h`, as are the next three).
const IS_ACCESSOR: i64 = 1;
/// `DONT_ENUM`, in `AttributesField`.
const NOT_ENUMERABLE: i64 = 2 << 2;
/// `LocationField`: the value is in the descriptor, and not in a field of the object.
const IN_DESCRIPTOR: i64 = 1 << 5;
/// Where the 10 bits of `FieldIndexField` start.
const FIELD_INDEX_SHIFT: u32 = 19;
/// A `DescriptorEntry` is a key, its details and a value (`src/objects/descriptor-array.tq`).
pub(super) const DESCRIPTOR_BYTES: u64 = 24;

/// A `NameDictionary`'s entries follow three counters and a prefix of three. Each is a key, a value
/// and its details (`src/objects/dictionary.h`).
pub(super) const DICTIONARY_START: u64 = 6;
/// The global object's properties are `PropertyCell`s (`src/objects/property-cell.tq`).
const CELL_NAME: u64 = 8;
const CELL_DETAILS: u64 = 16;
const CELL_VALUE: u64 = 24;

/// `Heap::last_keys` is only a cache, and is emptied at this size.
const MAX_LAST_KEYS: usize = 1 << 15;
/// A longer key is cut. Names that a program uses are far shorter.
const MAX_KEY_UNITS: usize = 128;
/// Slots of a dictionary that are looked at, full or empty. It bounds a length that is garbage.
const MAX_SLOTS: u64 = 1 << 24;

/// The name of a property.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Name(String),
    /// By its description. Private fields are symbols whose description starts with `#`.
    Symbol(String),
}

/// A data property.
#[derive(Clone, Copy)]
pub struct Property {
    pub key: Object,
    pub value: u64,
    /// The address of the word that holds the value.
    pub slot: u64,
    pub enumerable: bool,
}

impl Heap {
    pub fn key(&self, key: Object) -> Option<Key> {
        match self.class(key) {
            Class::Symbol => {
                Some(Key::Symbol(self.string_at(key, SYMBOL_DESCRIPTION, MAX_KEY_UNITS)?))
            }
            _ => Some(Key::Name(self.string(key, MAX_KEY_UNITS)?)),
        }
    }

    pub fn property(&self, object: Object, wanted: &Key) -> Option<Property> {
        // Reading a key takes a system call, so first try only the one that matched last time.
        let name = FxBuildHasher.hash_one((object.map, wanted));
        let last_key = self.last_keys.borrow().get(&name).copied();
        if let Some(found) = last_key.and_then(|key| self.find_property(object, wanted, Some(key)))
        {
            return Some(found);
        }
        let found = self.find_property(object, wanted, None)?;
        let mut last_keys = self.last_keys.borrow_mut();
        if last_keys.len() == MAX_LAST_KEYS {
            last_keys.clear();
        }
        last_keys.insert(name, found.key.address);
        Some(found)
    }

    fn find_property(&self, object: Object, wanted: &Key, only: Option<u64>) -> Option<Property> {
        let mut found = None;
        self.visit_properties_with(object, only, |property| {
            // Lengths rule out most names without reading them.
            let may_match = match wanted {
                Key::Name(name) => {
                    self.string_length(property.key) == Some(name.encode_utf16().count() as u64)
                }
                Key::Symbol(_) => self.class(property.key) == Class::Symbol,
            };
            if may_match && self.key(property.key).as_ref() == Some(wanted) {
                found = Some(property);
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        });
        found
    }

    pub fn prototype(&self, object: Object) -> Option<Object> {
        self.child(self.map_of(object), MAP_PROTOTYPE)
    }

    /// A map names the base class's constructor, so this asks the prototype.
    pub fn constructor(&self, object: Object) -> Option<Object> {
        self.object(self.property(self.prototype(object)?, &Key::Name("constructor".into()))?.value)
    }

    /// What a proxy stands for; any other object is itself.
    pub fn unwrap_proxy(&self, object: Object) -> Object {
        let target = (self.class(object) == Class::Proxy).then(|| self.child(object, PROXY_TARGET));
        target.flatten().unwrap_or(object)
    }

    /// The size of an object in words, and the index of the first word that is a property.
    pub(super) fn instance_words(&self, object: Object) -> Option<(u64, u64)> {
        let sizes = self.field(self.map_of(object), MAP_SIZES)?;
        Some((sizes & 0xff, sizes >> 8 & 0xff))
    }

    pub fn is_dictionary(&self, object: Object) -> bool {
        self.u32_field(self.map_of(object), MAP_BIT_FIELD3)
            .is_some_and(|bits| bits & IS_DICTIONARY != 0)
    }

    pub(super) fn named_count(&self, object: Object) -> Option<u64> {
        let bits = self.u32_field(self.map_of(object), MAP_BIT_FIELD3)?;
        if bits & IS_DICTIONARY == 0 {
            return Some(own_descriptors(bits));
        }
        self.hash_table_count(self.child(object, PROPERTIES)?)
    }

    /// Visits an object's own data properties. `None` if they could not all be read.
    pub fn visit_properties(
        &self,
        object: Object,
        visit: impl FnMut(Property) -> ControlFlow<()>,
    ) -> Option<()> {
        self.visit_properties_with(object, None, visit)
    }

    fn visit_properties_with(
        &self,
        object: Object,
        only_key: Option<u64>,
        mut visit: impl FnMut(Property) -> ControlFlow<()>,
    ) -> Option<()> {
        if object.instance_type <= self.layout.types.proxy {
            return None;
        }
        let bits = self.u32_field(self.map_of(object), MAP_BIT_FIELD3)?;
        let mut offer = |key: u64, details: i64, slot: u64| {
            if only_key.is_some_and(|only| only != key) {
                return ControlFlow::Continue(());
            }
            let key = self
                .object(key)
                .filter(|&key| matches!(self.class(key), Class::String | Class::Symbol));
            match (key, self.word(slot)) {
                (Some(key), Some(value)) if details & IS_ACCESSOR == 0 => {
                    visit(Property { key, value, slot, enumerable: details & NOT_ENUMERABLE == 0 })
                }
                _ => ControlFlow::Continue(()),
            }
        };
        if bits & IS_DICTIONARY == 0 {
            self.visit_descriptors(object, own_descriptors(bits), &mut offer)
        } else {
            self.visit_dictionary(object, &mut offer)
        }
    }

    fn visit_descriptors(
        &self,
        object: Object,
        count: u64,
        offer: &mut impl FnMut(u64, i64, u64) -> ControlFlow<()>,
    ) -> Option<()> {
        let descriptors = self.child(self.map_of(object), MAP_DESCRIPTORS)?;
        let (words, first_inside) = self.instance_words(object)?;
        let inside = words.checked_sub(first_inside)?;
        for index in 0..count {
            let entry = self.layout.descriptors_header + DESCRIPTOR_BYTES * index;
            let details = as_smi(self.field(descriptors, entry + 8)?)?;
            let field = (details >> FIELD_INDEX_SHIFT & 0x3ff) as u64;
            let (holder, offset) = match field.checked_sub(inside) {
                _ if details & IN_DESCRIPTOR != 0 => (descriptors, entry + 16),
                None => (object, 8 * (first_inside + field)),
                Some(outside) => {
                    let array =
                        self.typed_child(object, PROPERTIES, self.layout.types.property_array)?;
                    (array, ARRAY_HEADER + 8 * outside)
                }
            };
            if offer(self.field(descriptors, entry)?, details, holder.address - 1 + offset)
                .is_break()
            {
                break;
            }
        }
        Some(())
    }

    fn visit_dictionary(
        &self,
        object: Object,
        offer: &mut impl FnMut(u64, i64, u64) -> ControlFlow<()>,
    ) -> Option<()> {
        let table =
            self.child(object, PROPERTIES).filter(|&table| self.class(table) == Class::Table)?;
        let length = self.length(table)?.min(MAX_SLOTS);
        if object.instance_type == self.layout.types.global_object {
            let cells = (0..length).filter_map(|index| self.object(self.element(table, index)?));
            for cell in cells.filter(|cell| cell.instance_type == self.layout.types.property_cell) {
                let details = as_smi(self.field(cell, CELL_DETAILS)?)?;
                if offer(self.field(cell, CELL_NAME)?, details, cell.address - 1 + CELL_VALUE)
                    .is_break()
                {
                    break;
                }
            }
            return Some(());
        }
        for index in (DICTIONARY_START..length.saturating_sub(2)).step_by(3) {
            let Some(details) = as_smi(self.element(table, index + 2)?) else { continue };
            let slot = table.address - 1 + ARRAY_HEADER + 8 * (index + 1);
            if offer(self.element(table, index)?, details, slot).is_break() {
                break;
            }
        }
        Some(())
    }
}

/// `MapBitFields3::number_of_own_descriptors`: 10 bits, from bit 10.
fn own_descriptors(bit_field3: u32) -> u64 {
    u64::from(bit_field3 >> 10 & 0x3ff)
}
