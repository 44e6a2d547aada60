//! The heap of a real, idle Node, with the words that the input names replaced.

use skillspy_heap::{
    state::{
        Depth, StateReader,
        contents::{Contents, Lane},
        graph::Needle,
    },
    v8::{Heap, Memory},
};
use skillspy_live::target::{Process, Target};
use skillspy_observation::{Change, PollRequest};
use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
    ops::Range,
    path::Path,
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

const SCRIPT: &str = "
    class Shelf { #hidden = new Set('abc'); items = [1.5, 2.5]; }
    const key = {}, sparse = []; sparse[1e6] = 'far';
    const counter = (() => { let seen = [key]; return () => seen; })();
    const store = Object.fromEntries(Array.from({ length: 40 }, (_, n) => ['k' + n * 977, { n }]));
    const ring = [new Map([[1, 'a'], [key, new Shelf()]]), new WeakMap([[key, '\\u20ac'.repeat(20)]]), Buffer.from('bytes')];
    ring.push(ring, 'x'.repeat(99) + process.pid, process.execPath.repeat(3).slice(5), new Proxy(store, {}));
    Object.assign(globalThis, { ring, store, sparse, counter, shelf: new Shelf(), map: ring[0], weak: ring[1] });
    gc(); gc(); console.log(); process.stdin.resume();";
/// A scan of the whole heap takes as long as this many runs without one.
const RUNS_PER_SCAN: u64 = 64;

#[derive(Default)]
struct Damage {
    words: BTreeMap<u64, u64>,
    /// The words that are not zero among those that were read, while that is being noted.
    read: Option<BTreeSet<u64>>,
}

struct Damaged {
    process: Arc<Process>,
    damage: Mutex<Damage>,
}

impl Damaged {
    fn damage(&self) -> MutexGuard<'_, Damage> {
        self.damage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Memory for Damaged {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let is_read = self.process.read(address, into);
        let (mut damage, words) = (self.damage(), into.as_chunks_mut::<8>().0);
        let range = address..address.saturating_add(8 * words.len() as u64);
        for (at, word) in damage.words.range(range.clone()) {
            words[(at - address) as usize / 8] = word.to_le_bytes();
        }
        if let Some(read) = &mut damage.read {
            read.extend(
                range.step_by(8).zip(words).filter(|(_, word)| **word != [0; 8]).map(|(at, _)| at),
            );
        }
        is_read
    }

    fn data_regions(&self) -> Vec<Range<u64>> {
        self.process.data_regions()
    }
}

/// Runs the heap readers on a Node process that it has started, through damaged reads.
pub struct HeapFuzzer {
    node: Child,
    target: Target,
    memory: Arc<Damaged>,
    state: StateReader,
    /// The addresses of the words in the pages that the application's state is in.
    addresses: Vec<u64>,
    runs: u64,
}

impl HeapFuzzer {
    pub fn start(node: &Path) -> Self {
        let mut command = Command::new(node);
        command.args(["--expose-gc", "-e", SCRIPT]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut node = command.spawn().expect("Node is not installed: run `cargo xtask setup`");
        node.stdout.as_mut().and_then(|out| out.read_exact(&mut [0]).ok()).expect("Node starts");
        let target = Target::open(node.id()).expect("it can be read");
        let memory =
            Arc::new(Damaged { process: target.process.clone(), damage: Mutex::default() });
        let heap = Heap::new(memory.clone(), target.layout.clone());
        let state = StateReader::open(heap, Arc::default(), false).expect("its heap can be read");
        let mut fuzzer = Self { node, target, memory, state, addresses: Vec::new(), runs: 0 };
        fuzzer.memory.damage().read = Some(BTreeSet::new());
        read_all(&mut fuzzer.state);
        fuzzer.addresses = Vec::from_iter(fuzzer.memory.damage().read.take().unwrap_or_default());
        fuzzer
    }

    /// Each eight bytes of input damage a run of words. Returns how many things were found.
    pub fn run(&mut self, input: &[u8]) -> usize {
        let original = |index: usize| {
            let (address, mut word) = (self.addresses[index % self.addresses.len()], [0; 8]);
            self.target.process.read(address, &mut word);
            (address, u64::from_le_bytes(word))
        };
        let words =
            input.as_chunks().0.iter().flat_map(|&[a, b, c, how, number @ ..]: &[u8; 8]| {
                let (first, number) =
                    (u32::from_le_bytes([a, b, c, 0]) as usize, u32::from_le_bytes(number));
                (0..=usize::from(how >> 3)).map(move |step| {
                    let (address, word) = original(first + 3 * step);
                    let replacement = match how % 8 {
                        0 => u64::from(number) << 32,
                        1 => word ^ 1 << (number % 64),
                        2 => word.wrapping_add(8 * u64::from(number % 64)),
                        3 => address + 1 - 8 * u64::from(number % 8),
                        4 => !u64::from(number),
                        _ => original(number as usize + step).1,
                    };
                    (address, replacement)
                })
            });
        self.memory.damage().words = words.collect();

        self.runs += 1;
        if self.runs.is_multiple_of(RUNS_PER_SCAN) {
            let open = || {
                StateReader::open(
                    Heap::new(self.memory.clone(), self.target.layout.clone()),
                    Arc::default(),
                    false,
                )
            };
            let found = open().map_or(0, |mut state| read_all(&mut state) + walk_all(&mut state));
            // The long-lived reader is replaced, so that what it has read from damaged memory does not pile up.
            self.memory.damage().words.clear();
            self.state = open().expect("the undamaged heap can be read");
            return found;
        }
        read_all(&mut self.state)
    }
}

fn walk_all(state: &mut StateReader) -> usize {
    let (mut heap_walker, clock) = (state.heap_walker(None), || Some(0));
    let kinds = heap_walker
        .histogram(&|| 0, &clock, &mut || true)
        .map_or(0, |histogram| histogram.kinds.len());
    let (holders, mut changes) = (heap_walker.holders(&["xxxx".into()], &mut || true), Vec::new());
    Contents::new(None).adopt_holders(state, 1, holders, &|| 0, &mut changes);
    kinds
        + changes.len()
        + heap_walker.find(&Needle::new("bytes".into()), None, &clock).matches.len()
}

fn read_all(state: &mut StateReader) -> usize {
    let (mut found, mut changes) = (0, Vec::new());
    state.explore();
    state.poll(Depth::All, 0, &mut |_| found += 1);
    state.measure_bytes(Depth::All, 0, &|_| true, &mut |_| found += 1);
    let mut contents = Contents::new(None);
    contents.adopt(state, &|| 0, &mut changes);
    contents.poll_request(state, PollRequest::Everything);
    contents.poll_due(state, Lane::Likely, &|| 1 << 40, u64::MAX, &mut changes);
    for change in &changes {
        if let Change::Came(state_entry) = change {
            found += 1 + usize::from(contents.watch_target(state, state_entry.place.id).is_some());
        }
    }
    found
}

impl Drop for HeapFuzzer {
    fn drop(&mut self) {
        let _ = self.node.kill();
        let _ = self.node.wait();
    }
}
