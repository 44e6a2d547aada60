//! What each step adds to a path.

use crate::{
    state::sources::Sources,
    v8::{Heap, Key, Object},
};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// An index into `Labels`.
pub type Label = u32;

/// A word that is not followed.
pub const SKIP: Label = 0;
/// A piece of the same object, which is no step.
pub const PART: Label = 1;
/// A reference that the language has no name for.
pub const INNER: Label = 2;
/// Any entry of a collection.
pub const EACH: Label = 3;
/// Any key of a collection.
pub const KEY: Label = 4;
pub const WEAK_KEY: Label = 5;
pub const WEAK_VALUE: Label = 6;
/// Stands for steps that repeat, as along a linked list.
pub const ELLIPSIS: Label = 7;
/// From a timer to its neighbour in Node's list.
pub const NEXT_TIMER: Label = 8;
pub const PROTOTYPE: Label = 9;
/// The texts of the labels above.
const FIXED: [&str; 10] = ["", "", "", "[*]", "[key]", "", "[*]", "…", "", ".__proto__"];

/// Further names are shown as `EACH`.
const MAX_LABELS: usize = 1 << 18;
/// `Labels::by_key` is only a cache, and is emptied at this size.
const MAX_KEYS: usize = 1 << 16;

/// The texts of the steps that one walk has met.
pub struct Labels {
    /// Each text, and whether it names a variable that a closure has captured.
    texts: Vec<(Rc<str>, bool)>,
    numbers: FxHashMap<(Rc<str>, bool), Label>,
    by_key: FxHashMap<u64, Label>,
}

impl Labels {
    pub fn new() -> Self {
        Self {
            texts: FIXED.map(|text| (text.into(), false)).into(),
            numbers: FxHashMap::default(),
            by_key: FxHashMap::default(),
        }
    }

    pub fn text(&self, label: Label) -> &str {
        &self.texts[label as usize].0
    }

    pub fn is_variable(&self, label: Label) -> bool {
        self.texts[label as usize].1
    }

    pub fn of_variable(&mut self, name: &str) -> Label {
        self.number((format!(".{name}").into(), true))
    }

    /// The label of a property. It is `EACH` if the key is data, and no name in the program.
    pub fn of_key(&mut self, heap: &Heap, sources: &Sources, key: Object) -> Label {
        if let Some(&known) = self.by_key.get(&key.address) {
            return known;
        }
        let label = match heap.key(key) {
            Some(Key::Name(name)) if name == "_idleNext" || name == "_idlePrev" => NEXT_TIMER,
            Some(key @ Key::Name(_)) if !sources.is_field_name(&key) => EACH,
            Some(key) => self.number((sources.label(&key).into(), false)),
            None => INNER,
        };
        if self.by_key.len() == MAX_KEYS {
            self.by_key.clear();
        }
        self.by_key.insert(key.address, label);
        label
    }

    fn number(&mut self, text: (Rc<str>, bool)) -> Label {
        if self.texts.len() == MAX_LABELS {
            return self.numbers.get(&text).copied().unwrap_or(EACH);
        }
        *self.numbers.entry(text.clone()).or_insert_with(|| {
            self.texts.push(text);
            self.texts.len() as Label - 1
        })
    }
}

/// If half of an object's keys are data, the others are taken for data too, though they are also
/// words of the source.
pub fn hide_among_data(labels: &mut [Label]) {
    let data = labels.iter().filter(|&&label| label == EACH).count();
    if data > 0 && 2 * data >= labels.len() {
        labels.fill(EACH);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v8::fake::FakeHeap;

    /// What each key adds to a path, in an application that has this source.
    fn labels_of<const N: usize>(source: &str, keys: [&str; N]) -> [String; N] {
        let mut fake = FakeHeap::new();
        let script = fake.script(1, "/app/main.js", source);
        let keys = keys.map(|key| fake.string(key));
        let heap = fake.reader();
        let mut sources = Sources::default();
        sources.get(&heap, heap.object(script).unwrap()).unwrap();
        let mut labels = Labels::new();
        keys.map(|key| {
            let label = labels.of_key(&heap, &sources, heap.object(key).unwrap());
            labels.text(label).to_owned()
        })
    }

    #[test]
    fn a_field_of_the_program_is_shown_and_a_key_that_is_data_is_not() {
        assert_eq!(labels_of("session.cart = [];", ["cart", "alice"]), [".cart", "[*]"]);
    }

    #[test]
    fn a_key_that_is_written_only_in_a_literal_may_be_a_secret() {
        assert_eq!(labels_of("const keys = { hunter2: 1 };", ["hunter2"]), ["[key]"]);
    }

    #[test]
    fn fields_are_hidden_once_half_of_the_keys_are_data() {
        let cart = Labels::new().of_variable("cart");
        let (mut record, mut store) = ([cart, cart, EACH], [cart, EACH]);
        hide_among_data(&mut record);
        hide_among_data(&mut store);
        assert_eq!((record, store), ([cart, cart, EACH], [EACH, EACH]));
    }
}
