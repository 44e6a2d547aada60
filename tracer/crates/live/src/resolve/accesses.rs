//! Turns the hit of a watchpoint or a Map probe into a read or a write, with the text that it touched.

use super::{Resolver, stacks::Detail};
use crate::{arch::ends_with_store, clock::monotonic_ns};
use skillspy_abi::{Frame, Stack, point};
use skillspy_observation::{Access, Observed, Summary, Via};

/// If an access is read later than this, the address that was touched may hold another user's value.
const MAX_DELAY_NS: u64 = 250_000_000;
/// No instruction that V8 touches a word with is longer.
const INSTRUCTION_BYTES: u64 = 8;

impl Resolver {
    pub(super) fn resolve_access(
        &mut self,
        stack: &Stack,
        frames: &[Frame],
    ) -> Option<Observed<'static>> {
        if monotonic_ns().saturating_sub(stack.header.at_ns) > MAX_DELAY_NS {
            return Some(Observed::AccessesMissed);
        }
        let hit = stack.access;
        let pc = frames.first()?.pc;
        let heap = &self.heap;
        heap.refresh();
        let (via, is_write, detail) = match hit.point {
            point::WATCHPOINT => {
                let code =
                    heap.bytes(pc.wrapping_sub(INSTRUCTION_BYTES), INSTRUCTION_BYTES as usize)?;
                (Via::Word, ends_with_store(&code), Detail::Scripts)
            }
            other => (Via::MapEntry, other != point::MAP_FIND, Detail::CallerScripts),
        };
        let stack_number = self.stacks.number(stack, frames, detail, &mut self.definitions);
        if via == Via::Word && self.stacks.is_collecting(frames) {
            return None;
        }
        let has_value = matches!(hit.point, point::WATCHPOINT | point::MAP_SET);
        Some(Observed::Access(Access {
            place: hit.place,
            via,
            is_write,
            token: stack.header.owner,
            stack: stack_number,
            key: if via == Via::MapEntry { heap.summarize(hit.key).text } else { String::new() },
            content: if has_value { heap.summarize(hit.value) } else { Summary::default() },
        }))
    }
}
