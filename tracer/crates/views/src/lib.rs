//! Shows an analysis: as reports, in other tools' formats, and in the terminal. It sees no plaintext.
#![forbid(unsafe_code)]

pub mod report;
#[cfg(test)]
mod testing;
pub mod tui;
