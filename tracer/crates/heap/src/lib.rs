//! Reads a V8 heap from outside: its objects, the sources of its scripts, and its modules' state.
//!
//! It reaches the target only through the traits `v8::Memory` and `source::files::Files`. `v8`
//! reads objects, `source` builds on it, and `frames` and `state` build on both.
#![forbid(unsafe_code)]

pub mod clock;
pub mod frames;
pub mod pool;
pub mod source;
pub mod state;
pub mod v8;
