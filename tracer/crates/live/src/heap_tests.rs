//! The readers against a real Node: its heap with words damaged at random, and its random numbers.

mod caps;
mod places;

use crate::{
    probe::{Plan, Probes, records::Record},
    target::{Process, Target},
};
use proptest::{prelude::*, test_runner::TestRunner};
use rustc_hash::FxBuildHasher;
use skillspy_event::{Event, Group};
use skillspy_heap::{
    state::{Depth, StateReader},
    v8::{Heap, Memory, random::next_number},
};
use skillspy_testing::{NODES, Script, seeded};
use std::{hash::BuildHasher, ops::Range, sync::Arc};

/// Runs an application that has `library`, `require` and `gc`, and surveys it once it has printed `ready`.
fn start_with_library(node: &str, application: &str, library: &str) -> (Script, StateReader) {
    let source = format!(
        "require('v8').setFlagsFromString('--expose-gc');
        const vm = require('vm'), library = {{}};
        vm.compileFunction({library:?}, ['exports'], {{ filename: '/app/node_modules/kit/index.js' }})(library);
        vm.compileFunction({application:?}, ['library', 'require', 'gc'], {{ filename: '/app/main.js' }})(
          library, require, vm.runInNewContext('gc'));"
    );
    let mut script = Script::start(node, &source);
    assert_eq!(script.line(), "ready\n");
    let heap = Target::open(script.pid()).unwrap().heap();
    let state = StateReader::open(heap, Arc::default(), false).unwrap();
    (script, state)
}

/// Replaces about one word in `rarity`, always the same ones, with values that could pass.
struct Damaged {
    process: Arc<Process>,
    seed: u64,
    rarity: u64,
}

impl Memory for Damaged {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let read = self.process.read(address, into);
        let words = into.as_chunks_mut::<8>().0;
        for index in 0..words.len() {
            let noise = FxBuildHasher.hash_one((self.seed, address.wrapping_add(8 * index as u64)));
            if noise.is_multiple_of(self.rarity) {
                let neighbour = words[(noise >> 40) as usize % words.len()];
                let large_count = (noise >> 33) << 32;
                words[index] =
                    [neighbour, neighbour, large_count.to_le_bytes(), noise.to_le_bytes()]
                        [(noise >> 30) as usize % 4];
            }
        }
        read
    }

    fn data_regions(&self) -> Vec<Range<u64>> {
        self.process.data_regions()
    }
}

#[test]
#[ignore = "needs Node or root: run `cargo xtask test`"]
fn a_damaged_heap_is_refused_or_read_and_never_hangs_or_panics() {
    let source = "const ring = [new Map([[1, 'a']]), new Set('abc'), { text: 'x'.repeat(99) + process.pid }];
        ring.push(ring); globalThis.ring = ring; console.log('ready'); process.stdin.resume();";
    for node in NODES {
        let mut script = Script::start(node, source);
        script.line();
        let target = Target::open(script.pid()).unwrap();
        let places = |seed, rarity| {
            let memory = Arc::new(Damaged { process: target.process.clone(), seed, rarity });
            let mut state = StateReader::open(
                Heap::new(memory, target.layout.clone()),
                Default::default(),
                true,
            )
            .ok()?;
            let mut paths = Vec::new();
            state.poll(Depth::All, 0, &mut |event| {
                paths.extend(if let Event::Place(place) = event { Some(place.path) } else { None })
            });
            state.measure_bytes(Depth::All, 0, &|_| true, &mut drop);
            Some(paths)
        };
        assert!(places(0, u64::MAX).unwrap().contains(&"globalThis.ring".to_owned()));
        let mut runner = TestRunner::new(ProptestConfig { cases: 8, ..seeded() });
        let survives = |(seed, rarity)| {
            prop_assert!(places(seed, rarity).is_none_or(|paths| paths.len() < 50_001));
            Ok(())
        };
        runner.run(&(any::<u64>(), 20..3000u64), survives).unwrap();
    }
}

#[test]
#[ignore = "needs Node or root: run `cargo xtask test`"]
fn the_number_that_is_read_is_the_one_that_the_target_gets() {
    const DRAWS: usize = 200;
    let source = format!(
        "Math.random(); console.log('ready');
        process.stdin.on('data', () => console.log(Array.from({{ length: {DRAWS} }}, () => Math.random()).join(' ')));"
    );
    for node in NODES {
        let mut script = Script::start(node, &source);
        script.line();
        let target = Target::open(script.pid()).unwrap();
        let plan = Plan::of(&target).unwrap();
        let (mut probes, mut ring) = Probes::load(
            &target.process,
            crate::target::threads::Thread::main(&target.process),
            plan,
            1 << 20,
        )
        .unwrap();
        probes.turn_on(Group::Random, u64::MAX).unwrap();
        script.poke();
        let drawn: Vec<Option<f64>> =
            script.line().split_whitespace().map(|number| number.parse().ok()).collect();

        let mut read = Vec::new();
        let mut refills = 0;
        ring.drain(usize::MAX, |_, record, _| {
            if let Record::Draw(stack, _) = record {
                refills += usize::from(stack.generator.index == 0);
                read.push(next_number(&stack.generator, target.layout.doubles));
            }
        });
        assert_eq!((read, refills), (drawn, DRAWS / 64), "Node {node}");
    }
}
