//! x86-64, with the System V calling convention.

pub mod code;
pub mod interpreter;
pub mod trap_sites;
