//! Words, tagged values and object types: what every other reader builds on.

use super::{
    Layout,
    memory::{Cache, Memory, Reach},
};
use rustc_hash::FxHashMap;
use skillspy_abi::ADDRESS_BITS;
use std::{
    cell::{Cell, OnceCell, RefCell},
    sync::Arc,
};

/// `Map::instance_type` (`src/objects/map.tq`).
const MAP_INSTANCE_TYPE: u64 = 12;
/// `FIRST_NONSTRING_TYPE` (`src/objects/instance-type.h`).
const FIRST_NON_STRING_TYPE: u16 = 0x80;
/// How many subclasses `Context` has. Their types are consecutive (`src/objects/contexts.tq`).
const CONTEXT_TYPES: u16 = 10;
/// `Oddball::kind` (`src/objects/oddball.h`).
const ODDBALL_KIND: u64 = 40;
/// `Oddball::kTheHole`, in a V8 whose holes have no type of their own.
const ODDBALL_HOLE: i64 = 2;
/// Where the elements of a `FixedArray` or a context start (`src/objects/fixed-array.tq` and
/// `contexts.tq`).
pub(super) const ARRAY_HEADER: u64 = 16;
/// The `length` of the same objects.
const ARRAY_LENGTH: u64 = 8;
/// `HeapNumber::value` (`src/objects/heap-number.tq`).
pub(super) const NUMBER_VALUE: u64 = 8;

/// A heap object whose map was valid when it was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Object {
    /// The tagged pointer, which is one more than the address of its first word.
    pub address: u64,
    pub map: u64,
    pub instance_type: u16,
}

/// The groups of instance types that the readers treat differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    String,
    Symbol,
    Number,
    /// `undefined`, `null` or a boolean.
    Oddball,
    Array,
    Map,
    Set,
    WeakMap,
    WeakSet,
    Function,
    Proxy,
    ArrayBuffer,
    /// A Buffer, another typed array or a DataView.
    View,
    Global,
    /// An object literal, or an instance of a class written in JavaScript.
    Ordinary,
    /// Dates, promises, errors, wrappers of native objects and the like.
    Exotic,
    /// V8's arrays of tagged values, hash tables among them.
    Table,
    Context,
    Internal,
}

/// A reader of one process's heap. It caches what it reads until `refresh`.
pub struct Heap {
    pub layout: Arc<Layout>,
    pub(super) memory: Arc<dyn Memory>,
    cache: RefCell<Cache>,
    /// The map of instruction streams, once one has been seen.
    pub(super) stream_map: OnceCell<u64>,
    /// For a hash of a map and a property's name, the address of the key that last matched.
    pub(super) last_keys: RefCell<FxHashMap<u64, u64>>,
    has_met_forwarding: Cell<bool>,
}

/// Whether a word may be a strong pointer: it has `kHeapObjectTag` (`include/v8-internal.h`), and
/// is an aligned address that user space can have.
pub fn is_pointer(value: u64) -> bool {
    value & 7 == 1 && value >> ADDRESS_BITS == 0 && value > 0x1_0000
}

/// A small integer has its value in the upper half of a word (`include/v8-internal.h`).
pub(crate) fn as_smi(value: u64) -> Option<i64> {
    (value as u32 == 0).then_some(value as i64 >> 32)
}

impl Heap {
    pub fn new(memory: Arc<dyn Memory>, layout: Arc<Layout>) -> Self {
        Self {
            layout,
            cache: RefCell::new(Cache::new(memory.clone(), Reach::Glance)),
            memory,
            stream_map: OnceCell::new(),
            last_keys: RefCell::default(),
            has_met_forwarding: Cell::new(false),
        }
    }

    /// Resizes the cache. A large one takes megabytes, so no reader keeps one for long.
    pub fn set_reach(&self, reach: Reach) {
        if self.cache.borrow().blocks() != reach as usize {
            self.cache.replace(Cache::new(self.memory.clone(), reach));
        }
    }

    /// Another reader of the same heap, with a cache of its own.
    pub fn fork(&self, reach: Reach) -> Self {
        let heap = Self::new(self.memory.clone(), self.layout.clone());
        heap.set_reach(reach);
        heap
    }

    /// Makes the next reads see the target as it is now.
    pub fn refresh(&self) {
        self.cache.borrow_mut().forget();
    }

    /// Whether a forwarding address was followed since the last call. If so, a garbage collection may
    /// be under way, and the new copy of an object may be incomplete.
    pub fn take_has_met_forwarding(&self) -> bool {
        self.has_met_forwarding.take()
    }

    #[inline(always)]
    pub fn word(&self, address: u64) -> Option<u64> {
        let mut cache = self.cache.borrow_mut();
        Some(u64::from_le_bytes(*cache.block_from(address)?.first_chunk()?))
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.cache.borrow_mut().read(address, &mut bytes).then_some(bytes)
    }

    #[inline]
    pub fn field(&self, object: Object, offset: u64) -> Option<u64> {
        self.word(object.address.wrapping_add(offset).wrapping_sub(1))
    }

    /// A 32-bit field, which may be either half of a word.
    #[inline]
    pub fn u32_field(&self, object: Object, offset: u64) -> Option<u32> {
        Some((self.field(object, offset & !7)? >> (8 * (offset & 4))) as u32)
    }

    /// Reads a field that holds a small integer, which must not be negative.
    pub fn count(&self, object: Object, offset: u64) -> Option<u64> {
        as_smi(self.field(object, offset)?)?.try_into().ok()
    }

    #[inline]
    pub fn child(&self, object: Object, offset: u64) -> Option<Object> {
        self.object(self.field(object, offset)?)
    }

    pub fn typed_child(&self, object: Object, offset: u64, instance_type: u16) -> Option<Object> {
        self.child(object, offset).filter(|child| child.instance_type == instance_type)
    }

    /// The length of one of V8's own arrays.
    pub fn length(&self, array: Object) -> Option<u64> {
        self.count(array, ARRAY_LENGTH)
    }

    #[inline]
    pub fn element(&self, array: Object, index: u64) -> Option<u64> {
        self.field(array, ARRAY_HEADER.wrapping_add(index.wrapping_mul(8)))
    }

    /// The object that `value` points to. If a garbage collection has just moved it, its first word
    /// is an untagged forwarding address, and this gives the new copy.
    #[inline]
    pub fn object(&self, value: u64) -> Option<Object> {
        if !is_pointer(value) {
            return None;
        }
        let mut address = value;
        let mut map = self.word(address - 1)?;
        if is_pointer(map.wrapping_add(1)) {
            self.has_met_forwarding.set(true);
            address = map + 1;
            map = self.word(map)?;
        }
        Some(Object { address, map, instance_type: self.type_described_by(map)? })
    }

    /// The instance type in `map`, if that is a map.
    #[inline]
    pub(super) fn type_described_by(&self, map: u64) -> Option<u16> {
        let known = self.cache.borrow().type_in(map);
        known.or_else(|| {
            self.read_type(map).inspect(|&found| self.cache.borrow_mut().note_type(map, found))
        })
    }

    #[inline(never)]
    fn read_type(&self, map: u64) -> Option<u16> {
        let type_in = |map: u64| {
            let word = is_pointer(map).then(|| self.word(map - 1 + (MAP_INSTANCE_TYPE & !7)))??;
            Some((word >> 32) as u16)
        };
        let instance_type = type_in(map)?;
        (type_in(self.word(map - 1)?)? == self.layout.types.map).then_some(instance_type)
    }

    pub(super) fn map_of(&self, object: Object) -> Object {
        Object { address: object.map, map: 0, instance_type: self.layout.types.map }
    }

    /// Whether `value` marks an empty slot. Newer V8s point holes at memory that cannot be read.
    pub(super) fn is_hole(&self, value: u64) -> bool {
        let types = &self.layout.types;
        match self.object(value) {
            None => as_smi(value).is_none(),
            Some(object) if object.instance_type == types.oddball => {
                types.hole.is_none()
                    && self.field(object, ODDBALL_KIND).and_then(as_smi) == Some(ODDBALL_HOLE)
            }
            Some(object) => Some(object.instance_type) == types.hole,
        }
    }

    #[inline]
    pub fn class(&self, object: Object) -> Class {
        let types = &self.layout.types;
        match object.instance_type {
            found if found < FIRST_NON_STRING_TYPE => Class::String,
            found if found == types.object => Class::Ordinary,
            found if found == types.array => Class::Array,
            found if found == types.oddball => Class::Oddball,
            found if found == types.heap_number => Class::Number,
            found if found == types.symbol => Class::Symbol,
            found if (types.fixed_array..types.byte_array).contains(&found) => Class::Table,
            found if found.wrapping_sub(types.first_context) < CONTEXT_TYPES => Class::Context,
            found if found < types.proxy => Class::Internal,
            found if found == types.js_map => Class::Map,
            found if found == types.js_set => Class::Set,
            found if found == types.weak_map => Class::WeakMap,
            found if found == types.weak_set => Class::WeakSet,
            found if types.functions().contains(&found) || found == types.bound_function => {
                Class::Function
            }
            found if found == types.proxy => Class::Proxy,
            found if found == types.array_buffer => Class::ArrayBuffer,
            found if found == types.typed_array || found == types.data_view => Class::View,
            found if found == types.global_object || found == types.global_proxy => Class::Global,
            _ => Class::Exotic,
        }
    }
}
