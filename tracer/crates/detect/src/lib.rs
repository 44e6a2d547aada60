//! Detection: from observations to redacted events. `Detector::apply` is the way in.
//!
//! It uses no clock, file, thread or lock, so the same observations always give the same events.
#![forbid(unsafe_code)]

mod attribution;
pub mod detector;
mod queue_times;
mod taint;
pub mod wire;

/// Whether a tool's result, as JSON, refuses the call though the protocol calls it a success.
pub fn reads_as_refusal(result: &str) -> bool {
    taint::reads_as_refusal(result)
}
