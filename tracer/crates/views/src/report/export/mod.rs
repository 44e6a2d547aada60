//! Formats that other tools read.

pub mod perfetto;
pub mod pprof;
pub mod sarif;
