//! An isolate, which is one thread's V8, and the objects that native code holds in it.
//!
//! The layout of an isolate changes with each build, so its members are searched for, and known by
//! the pointers between them. The handles' layout is in `src/handles/global-handles.cc`.

use super::{Heap, Object, scan::PAGE_BYTES};
use skillspy_abi::ADDRESS_BITS;
use std::ops::Range;

/// A page's header points to its `Heap` within this many words (`src/heap/memory-chunk.h`).
const HEADER_WORDS: u64 = 16;
/// An isolate has its table of constant objects within this many bytes of its start
/// (`src/execution/isolate-data.h`).
const ROOTS_BYTES: u64 = 0x4000;
/// `StackGuard`'s limits follow the isolate's first word (`src/execution/isolate-data.h`).
const STACK_LIMITS: [u64; 4] = [8, 16, 24, 32];
/// How far into an isolate its pointer to `GlobalHandles` is searched for.
const ISOLATE_BYTES: u64 = 0x14000;
/// `NodeSpace::first_used_block_`.
const FIRST_USED_BLOCK: u64 = 0x10;
/// `NodeBlock::next_used_`, the fourth word after the block's handles.
const NEXT_USED_BLOCK: u64 = 0x2018;
/// `kBlockSize`.
const HANDLES_PER_BLOCK: u64 = 256;
/// The size of a `GlobalHandles::Node`.
const HANDLE_BYTES: u64 = 32;
/// Where `NodeBase::flags_` is in a handle's second word. Its two lowest bits are the state.
const STATE_SHIFT: u32 = 24;
/// `Node::State::NORMAL`.
const STRONG: u64 = 1;
/// Ends a list that is damaged. It has room for two million handles.
const MAX_BLOCKS: usize = 1 << 13;

impl Heap {
    /// Each page's header points to its `Heap`, which is a member of the isolate.
    pub fn isolate_of(&self, native_context: Object, heap_offset: u64) -> Option<u64> {
        let page = native_context.address & !(PAGE_BYTES - 1);
        let header = if self.layout.split_page_header { self.word(page + 8)? } else { page };
        let constant = self.scope_of(native_context)?.info.map;
        let words = (0..HEADER_WORDS).filter_map(|index| self.word(header.wrapping_add(8 * index)));
        let mut candidates = words
            .filter_map(|word| word.checked_sub(heap_offset))
            .filter(|isolate| isolate >> ADDRESS_BITS == 0);
        candidates.find(|&isolate| {
            self.global_handles(isolate).is_some()
                && (0..ROOTS_BYTES).step_by(8).any(|at| self.word(isolate + at) == Some(constant))
        })
    }

    /// The lowest address that an isolate lets its thread's stack reach, if that is in this range.
    pub fn stack_limit_in(&self, isolate: u64, stack: &Range<u64>) -> Option<u64> {
        let limits = STACK_LIMITS.into_iter().filter_map(|offset| self.word(isolate + offset));
        limits.filter(|limit| stack.contains(limit)).max()
    }

    /// The first block of handles that is in use. `GlobalHandles` starts with pointers to its
    /// isolate and to its `NodeSpace`, and that starts with a pointer back.
    fn global_handles(&self, isolate: u64) -> Option<u64> {
        let members = (0..ISOLATE_BYTES).step_by(8).map_while(|at| self.word(isolate + at));
        let mut owned = members.filter(|&member| {
            member % 8 == 0
                && member >> ADDRESS_BITS == 0
                && member >> 16 != 0
                && self.word(member) == Some(isolate)
        });
        owned.find_map(|member| {
            let space = self.word(member + 8).filter(|&space| self.word(space) == Some(member))?;
            let block = self.word(space.wrapping_add(FIRST_USED_BLOCK))?;
            // A block also points back to `GlobalHandles`, just after its handles.
            let mut trailer = (0..8).filter_map(|index| {
                self.word(block.wrapping_add(HANDLES_PER_BLOCK * HANDLE_BYTES + 8 * index))
            });
            trailer.any(|word| word == member).then_some(block)
        })
    }

    /// The objects that native code keeps alive, such as sockets, servers and pending I/O.
    pub fn strong_handles(&self, isolate: u64) -> Vec<u64> {
        let next =
            |block: &u64| self.word(block.wrapping_add(NEXT_USED_BLOCK)).filter(|&next| next != 0);
        let blocks = std::iter::successors(self.global_handles(isolate), next).take(MAX_BLOCKS);
        let handles = blocks.flat_map(|block| {
            (0..HANDLES_PER_BLOCK).map(move |index| block.wrapping_add(index * HANDLE_BYTES))
        });
        let is_strong = |handle: &u64| {
            self.word(handle.wrapping_add(8))
                .is_some_and(|flags| flags >> STATE_SHIFT & 3 == STRONG)
        };
        handles.filter(is_strong).filter_map(|handle| self.word(handle)).collect()
    }
}
