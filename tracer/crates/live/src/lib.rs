//! All that needs Linux: finding the process, its probes, and the threads of a live trace.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("skillspy traces only on Linux, on x86-64 or arm64");

pub mod allocator;
mod arch;
#[cfg(feature = "capture")]
mod capture;
pub mod clock;
#[cfg(test)]
mod heap_tests;
pub mod listing;
pub mod path_walk;
pub mod probe;
mod resolve;
pub mod target;
pub mod trace;
mod wait;
