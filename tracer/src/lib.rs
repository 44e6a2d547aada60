//! skillspy's internals, public for its own binary and fuzz targets only. `docs/architecture.md` is the guide.
#![doc(hidden)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("skillspy runs on x86-64 Linux only. arm64 is not supported yet");

mod agent;
mod allocator;
mod capture;
pub mod cli;
mod clock;
mod config;
mod destination;
mod event;
mod export;
mod fingerprint;
mod flow;
pub mod fuzzing;
mod model;
mod path_walk;
mod pool;
mod probe;
mod redact;
mod report;
mod rules;
mod source;
mod state;
mod target;
mod telemetry;
#[cfg(test)]
mod testing;
mod trace;
mod tui;
mod v8;
mod wire;
