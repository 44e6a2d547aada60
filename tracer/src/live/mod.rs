//! All that needs x86-64 Linux. On another host, `no_live.rs` stands in for the public modules.

mod agent;
pub mod commands;
pub mod destination;
mod pipeline;
mod telemetry;

pub use skillspy_live::allocator::give_back_at_once;
