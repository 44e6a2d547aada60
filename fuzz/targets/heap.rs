#![no_main]

use skillspy::fuzzing::HeapFuzzer;
use std::{cell::RefCell, path::Path};

thread_local! {
    static FUZZERS: RefCell<[HeapFuzzer; 2]> = RefCell::new(["20", "26"].map(|major| {
        HeapFuzzer::start(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/nodes").join(major))
    }));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&major, damage)) = input.split_first() {
        FUZZERS.with_borrow_mut(|fuzzers| fuzzers[usize::from(major % 2)].run(damage));
    }
});
