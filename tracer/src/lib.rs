//! The commands, the config file, the agent and telemetry. `docs/architecture.md` is the guide.
//!
//! It is a library only for its own binary and the fuzz targets.
#![doc(hidden)]
// Only `live` uses some of what the commands share.
#![cfg_attr(
    not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))),
    allow(dead_code)
)]

pub mod cli;
mod config;
#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64"),
    any(test, feature = "fuzzing")
))]
pub mod fuzzing;
#[cfg_attr(
    not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))),
    path = "no_live.rs"
)]
mod live;
mod runtime;
mod verbose;
