//! Traces the processes that a selector names, as they come and go.
//!
//! `supervisor` finds the processes and starts a thread for each, which runs `process_trace`. That
//! keeps the last minutes in a `flight_recorder`, and saves them in the `archive` when there is cause.

mod archive;
mod cgroup_namespace;
mod flight_recorder;
mod process_trace;
mod segment_log;
mod selector;
mod supervisor;

pub use archive::Archive;
pub use selector::Selector;

use crate::{cli::signals::Signals, live::pipeline};
use skillspy_live::trace::Options;
use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

/// What the supervisor and the threads of all traces share.
pub struct Agent {
    pub selector: Arc<Selector>,
    pub options: Options,
    pub pipeline: pipeline::Settings,
    pub archive: Archive,
    /// How far back a saved recording goes.
    pub keep: Duration,
    pub max_processes: usize,
    pub signals: Signals,
    /// Attaches run one at a time, since each takes a core and tens of megabytes for a moment.
    pub attach_lock: Mutex<()>,
}
