//! All that needs Linux on x86-64 or arm64. On another host, `no_live.rs` stands in for the public modules.

mod agent;
pub mod commands;
pub mod destination;
mod pipeline;
mod telemetry;

pub use skillspy_live::allocator::give_back_at_once;
