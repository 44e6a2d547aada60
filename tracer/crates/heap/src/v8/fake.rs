//! A small heap that a test builds object by object, with V8's layout and made-up instance types.

use super::{Heap, Layout, Memory, layout::Types};
use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

const START: u64 = 0x10_0000;
const BYTES: usize = 64 << 10;

pub const TWO_BYTE_STRING: u16 = 0;
pub const ONE_BYTE_STRING: u16 = 8;
pub const CONS_STRING: u16 = 9;
pub const SLICED_STRING: u16 = 11;
pub const THIN_STRING: u16 = 13;
const SCRIPT: u16 = 0xa0;
const FIXED_ARRAY: u16 = 0xb0;
const MAP: u16 = 0x100;
pub const HOLE: u16 = 0x110;
pub const JS_MAP: u16 = 0x430;
const JS_ARRAY: u16 = 0x840;

struct Bytes(Mutex<Vec<u8>>);

impl Memory for Bytes {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let bytes = self.0.lock().unwrap();
        let rest = address.checked_sub(START).and_then(|at| bytes.get(at as usize..));
        let Some(found) = rest.and_then(|rest| rest.get(..into.len())) else { return false };
        into.copy_from_slice(found);
        true
    }

    fn data_regions(&self) -> Vec<Range<u64>> {
        Vec::new()
    }
}

/// The methods that add an object return its tagged pointer.
pub struct FakeHeap {
    memory: Arc<Bytes>,
    next: u64,
}

pub fn smi(value: u64) -> u64 {
    value << 32
}

impl FakeHeap {
    pub fn new() -> Self {
        let mut fake = Self { memory: Arc::new(Bytes(Mutex::new(vec![0; BYTES]))), next: START };
        fake.add_map(MAP, 0);
        fake
    }

    pub fn reader(&self) -> Heap {
        let types = Types {
            script: SCRIPT,
            fixed_array: FIXED_ARRAY,
            byte_array: FIXED_ARRAY + 16,
            map: MAP,
            hole: Some(HOLE),
            proxy: 0x200,
            js_map: JS_MAP,
            array: JS_ARRAY,
            ..Types::default()
        };
        Heap::new(self.memory.clone(), Arc::new(Layout { types, ..Layout::default() }))
    }

    pub fn set(&self, object: u64, offset: u64, word: u64) {
        let at = (object - 1 + offset - START) as usize;
        self.memory.0.lock().unwrap()[at..at + 8].copy_from_slice(&word.to_le_bytes());
    }

    fn add_words(&mut self, words: &[u64]) -> u64 {
        let object = self.next + 1;
        for (&word, index) in words.iter().zip(0..) {
            self.set(object, 8 * index, word);
        }
        self.next += 8 * words.len() as u64;
        object
    }

    /// The first object is the map of all maps.
    fn add_map(&mut self, instance_type: u16, words: u64) -> u64 {
        self.add_words(&[START + 1, u64::from(instance_type) << 32 | words << 8 | words, 0])
    }

    pub fn object(&mut self, instance_type: u16, fields: &[u64]) -> u64 {
        let map = self.add_map(instance_type, 1 + fields.len() as u64);
        self.add_words(&[&[map], fields].concat())
    }

    /// A string's length is the upper half of its second word, as a small integer's value is.
    pub fn string(&mut self, text: &str) -> u64 {
        let units: Vec<u16> = text.encode_utf16().collect();
        let (instance_type, mut bytes): (u16, Vec<u8>) = match text.is_ascii() {
            true => (ONE_BYTE_STRING, text.into()),
            false => (TWO_BYTE_STRING, units.iter().flat_map(|unit| unit.to_le_bytes()).collect()),
        };
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let mut fields = vec![smi(units.len() as u64)];
        fields.extend(bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)));
        self.object(instance_type, &fields)
    }

    pub fn table(&mut self, elements: &[u64]) -> u64 {
        self.object(FIXED_ARRAY, &[&[smi(elements.len() as u64)], elements].concat())
    }

    pub fn array(&mut self, elements: &[u64]) -> u64 {
        let table = self.table(elements);
        self.object(JS_ARRAY, &[0, table, smi(elements.len() as u64)])
    }

    pub fn script(&mut self, id: u64, name: &str, source: &str) -> u64 {
        let (source, name) = (self.string(source), self.string(name));
        self.object(SCRIPT, &[source, name, 0, 0, 0, 0, 0, smi(id)])
    }
}
