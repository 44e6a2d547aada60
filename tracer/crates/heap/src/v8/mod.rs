//! Reads a V8 heap from outside, while it runs. `docs/v8.md` explains the terms.
//!
//! Any word may be stale or garbage, so every read returns an `Option`, every pointer is checked
//! through its map, and every loop has a bound.
//!
//! Each offset names the field and the file that define it. Those paths are in V8's tree, which is
//! `deps/v8/` in Node's. Where a `.tq` file has gone, the `.h` file of the same name has the
//! fields.

mod code;
mod collections;
#[cfg(test)]
pub(crate) mod fake;
mod functions;
mod heap;
mod invariants;
mod isolates;
mod layout;
pub mod links;
mod memory;
mod objects;
mod positions;
pub mod random;
pub mod scan;
mod scopes;
pub mod scripts;
mod sizes;
mod strings;
mod summary;
#[cfg(test)]
mod tests;

pub(crate) use code::FunctionPosition;
pub use collections::LENGTH_OR_TABLE;
pub(crate) use heap::as_smi;
pub use heap::{Class, Heap, Object, is_pointer};
pub use invariants::check_invariants;
pub use layout::{Constants, Layout, supported_majors};
pub use memory::{Memory, Reach};
pub use objects::{Key, PROXY_HANDLER};
pub use scopes::{Scope, ScopeKind};
