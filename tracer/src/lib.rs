//! The commands, the config file, the agent and telemetry. `docs/architecture.md` is the guide.
//!
//! It is a library only for its own binary and the fuzz targets.
#![doc(hidden)]

mod agent;
pub mod cli;
mod config;
mod destination;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod pipeline;
mod runtime;
mod telemetry;
mod verbose;
