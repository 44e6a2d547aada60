//! Remembers how many closures each function had at the first histogram, to tell which keep rising.

use crate::v8::{Heap, scripts::ScriptKey};
use rustc_hash::FxHashMap;

/// A function with fewer closures is not remembered, and counts as having had none.
pub const MIN_COUNT: u64 = 4;

/// A function by its script and its position, which no garbage collection changes.
pub type Function = (ScriptKey, u32);

pub type Counts = FxHashMap<Function, u64>;

/// Takes the address of a `SharedFunctionInfo`.
pub fn function_of(heap: &Heap, shared: u64) -> Option<Function> {
    let shared =
        heap.object(shared).filter(|found| found.instance_type == heap.layout.types.shared)?;
    Some((heap.script_key(heap.script_of(shared)?)?, heap.function_extent(shared)?.start))
}
