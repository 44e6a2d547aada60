//! Finds the scopes that closures and ES modules hold on to, in one pass over the heap's pages.

use super::{
    Class, Heap, Object,
    heap::{as_smi, is_pointer},
};
use rustc_hash::FxHashMap;

/// The size and the alignment of V8's pages (`kPageSizeBits` in `src/base/build_config.h`).
pub(super) const PAGE_BYTES: u64 = 256 << 10;
const PAGE_WORDS: usize = PAGE_BYTES as usize / 8;
/// A page's objects start within this many bytes (`src/heap/memory-chunk.h`).
const MAX_HEADER_BYTES: u64 = 0x2000;
/// Enough to tell a scope that exists once from one that each request makes.
const CONTEXTS_PER_FUNCTION: usize = 4;
/// Bounds the tracer's memory, as does the next.
const MAX_FUNCTIONS: usize = 1 << 20;
const MAX_KNOWN_MAPS: usize = 1 << 16;
/// `JSGeneratorObject::function`, then `context` (`src/objects/js-generator.tq`).
const GENERATOR_FUNCTION: u64 = 24;
const GENERATOR_CONTEXT: u64 = 32;

/// A scope that is held, and the function that holds it. Both were valid a moment ago.
#[derive(Clone, Copy)]
pub struct Capture {
    pub shared: Object,
    pub context: Object,
}

/// What one pass over the heap found.
pub struct Scan {
    pub captures: Vec<Capture>,
    /// The size of the pages that were read, which leaves out those of large objects.
    pub page_bytes: u64,
    /// More than half of what was found had moved by the end, so a garbage collection ran
    /// meanwhile.
    pub is_torn: bool,
}

/// Objects of V8's read-only space, which never move and so are known by their address.
#[derive(Clone, Copy)]
struct Landmarks {
    empty_array: u64,
    free_space_map: u64,
    module_map: u64,
}

pub fn scan(heap: &Heap) -> Scan {
    let mut scanner =
        Scanner { heap, function_maps: FxHashMap::default(), contexts: FxHashMap::default() };
    let mut landmarks = None;
    let mut page_bytes = 0;
    let mut words = vec![0u64; PAGE_WORDS];
    // V8 maps its pages with flags of their own, so they never merge with an unaligned neighbour.
    let regions =
        heap.memory.data_regions().into_iter().filter(|region| region.start % PAGE_BYTES == 0);
    for region in regions {
        for page in region.clone().step_by(PAGE_BYTES as usize) {
            let words = &mut words[..((region.end - page) as usize / 8).min(PAGE_WORDS)];
            if !is_page(heap, page) || !heap.memory.read(page, bytemuck::cast_slice_mut(words)) {
                continue;
            }
            page_bytes += PAGE_BYTES;
            landmarks = landmarks.or_else(|| find_landmarks(heap, words));
            if let Some(landmarks) = landmarks {
                scanner.scan_page(page, words, landmarks);
            }
        }
    }

    heap.refresh();
    let pairs = scanner.contexts.into_iter().flat_map(|(shared, contexts)| {
        contexts.into_iter().take_while(|&context| context != 0).map(move |at| (shared, at))
    });
    let pairs = Vec::from_iter(pairs);
    let found = pairs.len();
    let captures = still_valid(heap, pairs);
    Scan { is_torn: 2 * captures.len() < found, captures, page_bytes }
}

/// Takes the addresses of a function and of a context. Each kind is read in the order of its addresses,
/// so that no block is read twice. The result is sorted by function.
fn still_valid(heap: &Heap, mut pairs: Vec<(u64, u64)>) -> Vec<Capture> {
    pairs.sort_unstable_by_key(|&(_, context)| context);
    let with_context = pairs.into_iter().filter_map(|(shared, context)| {
        Some((shared, heap.object(context).filter(|&found| heap.class(found) == Class::Context)?))
    });
    let mut with_context = Vec::from_iter(with_context);
    with_context.sort_unstable_by_key(|&(shared, context)| (shared, context.address));
    let captures = with_context.into_iter().filter_map(|(shared, context)| {
        let shared =
            heap.object(shared).filter(|found| found.instance_type == heap.layout.types.shared)?;
        Some(Capture { shared, context })
    });
    captures.collect()
}

/// The mappings that V8 keeps objects in, live or dead.
pub fn regions(heap: &Heap) -> Vec<std::ops::Range<u64>> {
    let mut regions = heap.memory.data_regions();
    regions.retain(|region| region.start % PAGE_BYTES == 0 && is_page(heap, region.start));
    regions
}

/// A page's header says where its objects start, which is just behind that header.
fn is_page(heap: &Heap, page: u64) -> bool {
    let read = |address| {
        let mut words = [0u64; 16];
        heap.memory.read(address, bytemuck::cast_slice_mut(&mut words)).then_some(words)
    };
    let header = read(page);
    let header = if heap.layout.split_page_header {
        header.and_then(|header| read(header[1]))
    } else {
        header
    };
    header.is_some_and(|header| {
        header.iter().any(|&word| word > page && word - page < MAX_HEADER_BYTES)
    })
}

/// Finds the empty array as a word that occurs twice in a row: most objects have it as both their
/// properties and their elements. The maps are on its page.
fn find_landmarks(heap: &Heap, words: &[u64]) -> Option<Landmarks> {
    let types = &heap.layout.types;
    let repeated = words.windows(2).filter(|pair| pair[0] == pair[1]);
    let empty_array = repeated
        .filter_map(|pair| heap.object(pair[0]))
        .find(|&found| found.instance_type == types.fixed_array && heap.length(found) == Some(0))?;
    let page = empty_array.address & !(PAGE_BYTES - 1);
    let meta_map = heap.word(empty_array.map - 1)?;
    let map_for = |instance_type| {
        let maps =
            (page..page + PAGE_BYTES).step_by(8).filter(|&at| heap.word(at) == Some(meta_map));
        maps.map(|at| at + 1).find(|&map| heap.type_described_by(map) == Some(instance_type))
    };
    Some(Landmarks {
        empty_array: empty_array.address,
        free_space_map: map_for(types.free_space)?,
        module_map: map_for(types.module)?,
    })
}

struct Scanner<'a> {
    heap: &'a Heap,
    function_maps: FxHashMap<u64, bool>,
    /// The contexts of each `SharedFunctionInfo`'s closures, and then zeroes.
    contexts: FxHashMap<u64, [u64; CONTEXTS_PER_FUNCTION]>,
}

impl Landmarks {
    /// Whether a closure may start with these words. It has no elements. If the next word is the empty
    /// array too, the object starts later.
    #[inline(always)]
    fn may_start_closure(self, [map, _, elements, fourth]: [u64; 4]) -> bool {
        (elements == self.empty_array) & (fourth != elements) & (map != elements)
    }

    /// A bit for each of the first 64 words at which something of interest may start. It has no branch,
    /// since the processor could not predict one.
    fn candidates(self, words: &[u64]) -> u64 {
        let starts = words.array_windows().take(u64::BITS as usize).enumerate();
        starts.fold(0, |bits, (index, &object): (usize, &[u64; 4])| {
            let is_known = (object[0] == self.free_space_map) | (object[0] == self.module_map);
            bits | u64::from(is_known | self.may_start_closure(object)) << index
        })
    }
}

impl Scanner<'_> {
    fn scan_page(&mut self, page: u64, words: &[u64], landmarks: Landmarks) {
        let mut first = 0;
        while first < words.len() {
            let (mut candidates, mut next) = (landmarks.candidates(&words[first..]), first);
            while candidates != 0 {
                let index = first + candidates.trailing_zeros() as usize;
                candidates &= candidates - 1;
                if index >= next {
                    let address = page + 8 * index as u64 + 1;
                    next = index + self.examine(address, &words[index..], landmarks).unwrap_or(1);
                }
            }
            first = next.max(first + u64::BITS as usize);
        }
    }

    /// Notes the closure or the module that `words` start with. For a free block, it returns the number
    /// of words: dead objects stay in those, pointing to whatever has taken their targets' place.
    fn examine(&mut self, address: u64, words: &[u64], landmarks: Landmarks) -> Option<usize> {
        let layout = &self.heap.layout;
        let [map, second] = *words.first_chunk()?;
        if map == landmarks.free_space_map {
            let unit = if layout.free_space_in_words { 1 } else { 8 };
            let length = usize::try_from(as_smi(second)? / unit).ok()?;
            return (1..=words.len()).contains(&length).then_some(length);
        }
        if map == landmarks.module_map {
            self.add_module(address);
        } else {
            let shared = *words.get(layout.function_shared as usize / 8)?;
            let context = *words.get(layout.function_context as usize / 8)?;
            if (is_pointer(shared) & is_pointer(context) & is_pointer(map))
                && self.is_function_map(map)
            {
                self.add(shared, context);
            }
        }
        None
    }

    fn is_function_map(&mut self, map: u64) -> bool {
        if self.function_maps.len() >= MAX_KNOWN_MAPS {
            self.function_maps.clear();
        }
        *self.function_maps.entry(map).or_insert_with(|| {
            let found = self.heap.type_described_by(map);
            found.is_some_and(|found| self.heap.layout.types.functions().contains(&found))
        })
    }

    /// A module that only exports data has no closure, but it keeps the generator that ran it.
    fn add_module(&mut self, address: u64) -> Option<()> {
        let heap = self.heap;
        let generator = heap.child(heap.object(address)?, heap.layout.module_exports - 8)?;
        let shared = heap.shared_of(heap.child(generator, GENERATOR_FUNCTION)?)?;
        self.add(shared.address, heap.field(generator, GENERATOR_CONTEXT)?);
        Some(())
    }

    fn add(&mut self, shared: u64, context: u64) {
        if self.contexts.len() < MAX_FUNCTIONS {
            let contexts = self.contexts.entry(shared).or_default();
            if let Some(slot) = contexts.iter_mut().find(|slot| [0, context].contains(slot)) {
                *slot = context;
            }
        }
    }
}
