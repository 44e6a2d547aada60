//! All that needs Linux: finding the process, its probes, and the threads of a live trace.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("skillspy traces on x86-64 Linux only. arm64 is not supported yet");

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
