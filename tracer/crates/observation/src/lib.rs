//! The only input of detection (`Observation`), and its only way to steer the probes (`Feedback`).
//!
//! Stacks are named and the heap is read before this boundary, so an observation means the same when it
//! is replayed. Observations hold users' plaintext, which is why the analysis and the views do not depend
//! on this crate.
#![forbid(unsafe_code)]

#[cfg(feature = "capture")]
pub mod capture;
mod feedback;
mod http2;
pub mod identity;
pub mod json;
mod state;

pub use feedback::{Feedback, PollRequest, Suspicion, WatchPlan};
pub use http2::Http2Step;
pub use state::{Change, Form, PolledPlace, StateEntry, Summary};

use identity::Identity;
use skillspy_event::{Event, Nanos};

/// Identifies the async context that the thread was in. `skillspy_abi::owner` has the special values.
pub type Token = u64;

/// One thing that was seen in the target, with its thread and its time.
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct Observation<'a> {
    pub thread: Thread,
    pub at_ns: Nanos,
    #[cfg_attr(feature = "capture", serde(borrow))]
    pub what: Observed<'a>,
}

/// The target's thread that an observation is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum Thread {
    /// The traced thread: the main one, or a Worker that serves requests.
    Main,
    /// Any other. It gives only CPU samples, Math.random calls and log lines.
    Worker,
}

/// What was seen. A `stack` is the id of an `Event::Stack` that came earlier.
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum Observed<'a> {
    /// Activity on a socket or a pipe. `log` is set if the stream is stdout or stderr and is not discarded.
    Stream {
        token: Token,
        #[cfg_attr(feature = "capture", serde(borrow))]
        activity: Activity<'a>,
        log: Option<Log>,
    },
    /// The last read or write was longer, and `Feedback::Stream` had said that the rest was of no use.
    RestDropped,
    /// What is read at this time had been in its socket for so long.
    Queued(Nanos),
    /// A write to a file that is a log.
    LogWrite {
        log: Log,
        #[cfg_attr(feature = "capture", serde(with = "serde_bytes"))]
        bytes: &'a [u8],
    },
    /// A write to any other file.
    FileWrite,
    /// The parent process has passed a request on, perhaps to this process.
    Forwarded(Forwarded),

    /// The attribution probes have come on. Work that began before this has no async context.
    WindowOpened,
    /// The thread enters another async context. If `is_late`, it did so some time before this was seen.
    ContextSwitch {
        token: Token,
        cpu_ns: Nanos,
        is_late: bool,
    },
    /// `JSON.parse` starts a new async context. Its argument's length and start are in UTF-16 units.
    JsonParse {
        token: Token,
        parent: Token,
        length: usize,
        start: Vec<u16>,
    },

    /// A call of `Math.random`, with the number that it returns if that could be read.
    Draw {
        token: Token,
        stack: u32,
        number: Option<f64>,
    },
    /// A CPU sample, which stands for itself and for those that were `skipped`.
    Sample {
        token: Token,
        stack: u32,
        skipped: u32,
    },
    Access(Access),
    /// Some accesses were not seen, or were seen too late to read what they touched.
    AccessesMissed,
    /// A poll of the heap has found a difference.
    StateChange(Change),
    /// An event that needs no detection, such as the definition of a stack. It keeps its place in the order.
    Event(Event),

    /// The kernel has dropped this many records since `from_ns`. With none, the trace was paused.
    Gap {
        from_ns: Nanos,
        wire: u64,
        other: u64,
    },
    /// Everything up to this time has been observed.
    Tick,
    /// These places were watched for `watched_ns` since the last such observation.
    WatchPeriodEnded {
        watched: Vec<u64>,
        watched_ns: Nanos,
    },
    /// No more traffic follows. Changes of state still may.
    ProbesOff,
    /// Nothing follows.
    End,
}

impl<'a> Observation<'a> {
    pub fn on_main_thread(at_ns: Nanos, what: Observed<'a>) -> Self {
        Self { thread: Thread::Main, at_ns, what }
    }
}

/// What a probe saw of a stream. `stream` tells open streams apart, and may be reused after `Closed`.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum Activity<'a> {
    /// The HTTP server has read bytes from a client.
    HttpRead {
        stream: u64,
        #[cfg_attr(feature = "capture", serde(with = "serde_bytes"))]
        bytes: &'a [u8],
    },
    /// Any other read, such as from stdin or from an upstream server.
    Read {
        stream: u64,
        fd: i64,
        #[cfg_attr(feature = "capture", serde(with = "serde_bytes"))]
        bytes: &'a [u8],
    },
    Write {
        stream: u64,
        fd: i64,
        #[cfg_attr(feature = "capture", serde(with = "serde_bytes"))]
        bytes: &'a [u8],
    },
    Closed {
        stream: u64,
    },
    /// Some bytes of some stream were lost.
    Gap,
    /// `object` is that of a stream or a session, as the step says. A stream's object ends in `Closed`.
    Http2 {
        step: Http2Step,
        object: u64,
        id: u32,
        #[cfg_attr(feature = "capture", serde(with = "serde_bytes"))]
        bytes: &'a [u8],
    },
}

/// The kind of log that was written to. Its path is left out, since a path may hold a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum Log {
    Stdout,
    Stderr,
    File,
}

impl Log {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
            Self::File => "a log file",
        }
    }
}

/// A read or a write that a watchpoint or a Map probe has seen.
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct Access {
    pub token: Token,
    /// The id of the place.
    #[cfg_attr(feature = "capture", serde(alias = "site"))]
    pub place: u64,
    pub via: Via,
    pub is_write: bool,
    pub stack: u32,
    /// The key of a Map entry. It is empty for a watchpoint.
    pub key: String,
    pub content: Summary,
}

/// Which kind of probe saw an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum Via {
    /// A watchpoint on the word that holds a variable's or a field's value, or an array's length.
    Word,
    /// A probe on a Map's lookup, `set` or `delete`.
    MapEntry,
}

/// A request that a server has written to a child process, with the user that it is for.
#[derive(Clone)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct Forwarded {
    /// The child finds its request by this hash of the line.
    pub line_hash: u64,
    /// The parent's end of the child's stdin.
    pub pipe: u64,
    pub at_ns: Nanos,
    pub identity: Identity,
}
