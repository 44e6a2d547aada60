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
    let found: usize = scanner.contexts.values().map(Vec::len).sum();
    let pairs = scanner
        .contexts
        .into_iter()
        .flat_map(|(shared, contexts)| contexts.into_iter().map(move |context| (shared, context)));
    let mut captures: Vec<Capture> = pairs
        .filter_map(|(shared, context)| {
            let shared = heap
                .object(shared)
                .filter(|found| found.instance_type == heap.layout.types.shared)?;
            let context =
                heap.object(context).filter(|&found| heap.class(found) == Class::Context)?;
            Some(Capture { shared, context })
        })
        .collect();
    captures.sort_unstable_by_key(|capture| capture.shared.address);
    Scan { is_torn: 2 * captures.len() < found, captures, page_bytes }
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
    /// The contexts of each `SharedFunctionInfo`'s closures.
    contexts: FxHashMap<u64, Vec<u64>>,
}

impl Scanner<'_> {
    fn scan_page(&mut self, page: u64, words: &[u64], landmarks: Landmarks) {
        let layout = &self.heap.layout;
        let (shared_at, context_at) =
            (layout.function_shared as usize / 8, layout.function_context as usize / 8);
        let free_space_unit = if layout.free_space_in_words { 1 } else { 8 };
        let mut index = 0;
        while let Some(object) = words.get(index..).and_then(<[u64]>::first_chunk::<4>) {
            let &[map, second, elements, fourth] = object;
            if elements == landmarks.empty_array {
                // A closure has no elements. If the next word is empty too, the object starts later.
                if fourth != elements
                    && map != elements
                    && let (Some(&shared), Some(&context)) =
                        (words.get(index + shared_at), words.get(index + context_at))
                    && is_pointer(shared)
                    && is_pointer(context)
                    && self.is_function_map(map)
                {
                    self.add(shared, context);
                }
            }
            if map == landmarks.free_space_map {
                // Dead objects stay in free blocks, pointing to whatever has taken their targets' place.
                let length =
                    as_smi(second).and_then(|size| usize::try_from(size / free_space_unit).ok());
                index += length
                    .filter(|length| index + length <= words.len())
                    .unwrap_or(0)
                    .saturating_sub(1);
            } else if map == landmarks.module_map {
                self.add_module(page + 8 * index as u64 + 1);
            }
            index += 1;
        }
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
            if contexts.len() < CONTEXTS_PER_FUNCTION && !contexts.contains(&context) {
                contexts.push(context);
            }
        }
    }
}
