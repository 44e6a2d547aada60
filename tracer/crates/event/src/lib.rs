//! The redacted facts of a trace. Live views and recordings both consist of these, and nothing else.
//!
//! Their serialized form is the recording format: `docs/recording.md` says what may change.

#![forbid(unsafe_code)]
// A new kind of event or fact must not pass through redaction by default.
#![deny(clippy::wildcard_enum_match_arm)]

pub mod bounded;
pub mod calls;
pub mod check;
pub mod exposure;
pub mod facts;
pub mod fingerprint;
pub mod fleet;
pub mod gaps;
pub mod history;
pub mod memory;
pub mod merge;
pub mod names;
pub mod pseudonyms;
pub mod recording;
pub mod redact;
mod rewriting;
pub mod text;
mod user;

pub use user::{ANONYMOUS, CREDENTIAL_PREFIX, Caller, Tenant, UserSource, is_named_by_credential};

use gaps::GapCode;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::Arc};

/// Nanoseconds since the trace began.
pub type Nanos = u64;
/// Requests are numbered from 1, in the order in which they arrive.
pub type Seq = u64;

/// The first line of a recording.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub tracer: String,
    pub started_unix_ms: u64,
    pub target: TargetInfo,
    pub sample_hz: u64,
    /// Facts show users' values and handles in plaintext.
    #[serde(default)]
    pub keep_values: bool,
    /// The share of a core that the probes were held to, if they were.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget: Option<f64>,
    /// The main script, and the folder that the application's files are named from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pseudonymized: bool,
    /// Only the heap was read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_probes: bool,
    /// A flight recording has the trace only from this time. Its reader makes that time 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_ns: Option<Nanos>,
    #[serde(default = "RulesVersion::first")]
    pub rules: RulesVersion,
    /// `skillspy check` has made the traffic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<check::Check>,
    /// It stands for several recordings.
    #[serde(skip)]
    pub is_merged: bool,
}

impl Header {
    /// No process was traced: see `check::Check`.
    pub fn is_client_view(&self) -> bool {
        self.check.is_some_and(|check| check.is_client_view)
    }
}

/// The rules that a recording was made for. An older recording keeps the findings that it had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RulesVersion(u32);

impl RulesVersion {
    /// From this version on, a recording has the caps of collections, and growth is graded by its rate.
    pub const CAPS: Self = Self(2);
    /// From this version on, it has every wrong reply, and what requests waited for.
    pub const INCIDENTS: Self = Self(3);

    fn first() -> Self {
        Self(1)
    }
}

impl Default for RulesVersion {
    fn default() -> Self {
        Self::INCIDENTS
    }
}

/// A traced process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TargetInfo {
    pub pid: u32,
    pub node: String,
    pub command: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The server's name in telemetry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Where this stands for one Worker thread of the process, its `threadId`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worker: Option<u32>,
}

/// One line of a recording after its header.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// One more process is traced, or a Worker thread of an earlier one. They are numbered from 1, and the header's is 0.
    Process(TargetInfo),
    /// The events that follow are of the process with this number.
    In {
        process: u32,
    },
    Probes {
        at_ns: Nanos,
        group: Group,
        on: bool,
        /// The kernel side cut the group off, because it had used up its part of the budget.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        cut: bool,
    },
    /// What each group has cost the target so far.
    Cost {
        at_ns: Nanos,
        spent_ns: BTreeMap<Group, Nanos>,
        /// `None` where one tracer serves unrelated processes, and in older recordings.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tracer: Option<TracerUsage>,
    },
    Request(Request),
    Reply(Reply),
    Call(calls::UpstreamTiming),
    /// The main thread worked for a request without a break.
    Slice {
        request: Seq,
        at_ns: Nanos,
        wall_ns: Nanos,
        cpu_ns: Nanos,
    },
    /// A garbage collection stopped the main thread. The shortest ones are left out.
    GcPause {
        at_ns: Nanos,
        wall_ns: Nanos,
    },
    Frame {
        id: u32,
        #[serde(flatten)]
        frame: Frame,
    },
    /// Frame ids, outermost first.
    Stack {
        id: u32,
        frames: Vec<u32>,
    },
    /// A call of `Math.random`.
    Random(Moment),
    Sample(Moment),
    /// A sample of a Worker thread. It has no request.
    WorkerSample(Moment),
    /// A line that evidence may point to, without its strings, long numbers and comments.
    SourceLine {
        file: Arc<str>,
        line: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        column: Option<u32>,
        text: String,
    },
    Place(Place),
    Size {
        place: u32,
        at_ns: Nanos,
        kind: Kind,
        size: u64,
        /// The size that it cannot pass, where the heap shows one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cap: Option<u64>,
    },
    Bytes {
        place: u32,
        at_ns: Nanos,
        bytes: u64,
    },
    Memory {
        at_ns: Nanos,
        rss_bytes: u64,
        /// The memory limit of the process's cgroup.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        limit_bytes: Option<u64>,
    },
    #[serde(rename = "ledger")]
    MemoryBreakdown(Box<memory::MemoryBreakdown>),
    #[serde(rename = "census")]
    HeapHistogram(Box<memory::HeapHistogram>),
    /// The process has exited. Its last memory breakdown comes just before.
    Death {
        at_ns: Nanos,
        /// Whether its cgroup counted an OOM kill as it did. `None` if that could not be read.
        oom_kill: Option<bool>,
    },
    /// The kernel dropped records somewhere between the two times. With none, the trace was paused.
    Gap {
        from_ns: Nanos,
        at_ns: Nanos,
        wire: u64,
        other: u64,
    },
    Fact(facts::Fact),
    Skipped {
        reason: Skip,
        count: u64,
    },
    /// A field that does not name users, and has this many different values.
    UserHint {
        field: String,
        values: u64,
    },
    /// The totals of the OTLP export so far. They replace the last ones.
    Export(Delivery),
    Checked(Box<check::Results>),
    /// A gap that the tracer met. Others follow from the rest of the events.
    BlindSpot {
        #[serde(default)]
        code: GapCode,
        text: String,
    },
    End {
        at_ns: Nanos,
        reason: EndReason,
    },
    /// Written by a later version.
    #[serde(other)]
    Unknown,
}

/// What the tracer itself has used since it started.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TracerUsage {
    pub cpu_ns: Nanos,
    pub peak_rss_bytes: u64,
}

impl Event {
    pub fn blind_spot(code: GapCode, text: impl Into<String>) -> Self {
        Self::BlindSpot { code, text: text.into() }
    }

    pub fn at_ns(&self) -> Option<Nanos> {
        match self {
            Self::Probes { at_ns, .. }
            | Self::Cost { at_ns, .. }
            | Self::Request(Request { at_ns, .. })
            | Self::Reply(Reply { at_ns, .. })
            | Self::Call(calls::UpstreamTiming { at_ns, .. })
            | Self::Slice { at_ns, .. }
            | Self::GcPause { at_ns, .. }
            | Self::Random(Moment { at_ns, .. })
            | Self::Sample(Moment { at_ns, .. })
            | Self::WorkerSample(Moment { at_ns, .. })
            | Self::Size { at_ns, .. }
            | Self::Bytes { at_ns, .. }
            | Self::Memory { at_ns, .. }
            | Self::Gap { at_ns, .. }
            | Self::Death { at_ns, .. }
            | Self::End { at_ns, .. } => Some(*at_ns),
            Self::MemoryBreakdown(breakdown) => Some(breakdown.at_ns),
            Self::HeapHistogram(histogram) => Some(histogram.at_ns),
            Self::Process(_)
            | Self::In { .. }
            | Self::Frame { .. }
            | Self::Stack { .. }
            | Self::SourceLine { .. }
            | Self::Place(_)
            | Self::Fact(_)
            | Self::Skipped { .. }
            | Self::UserHint { .. }
            | Self::Export(_)
            | Self::Checked(_)
            | Self::BlindSpot { .. }
            | Self::Unknown => None,
        }
    }
}

/// Probes that go on and off together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Group {
    Wire,
    Gc,
    /// The attribution probes.
    Owners,
    Random,
    Samples,
    Maps,
    Watchpoints,
}

impl Group {
    pub const COUNT: usize = 7;
    pub const ALL: [Self; Self::COUNT] = [
        Self::Wire,
        Self::Gc,
        Self::Owners,
        Self::Random,
        Self::Samples,
        Self::Maps,
        Self::Watchpoints,
    ];
}

/// An MCP request, or a plain HTTP request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub seq: Seq,
    /// The time of its first byte.
    pub at_ns: Nanos,
    pub rpc_id: String,
    pub method: Arc<str>,
    pub tool: Option<Arc<str>>,
    /// The name in a `prompts/get`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<Arc<str>>,
    #[serde(flatten)]
    pub caller: Caller,
    pub transport: Transport,
    /// It is plain HTTP and not MCP. Its method is then such as `POST /login`, and it has no id.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_route: bool,
    /// The revision of MCP that it names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Arc<str>>,
    /// As W3C Trace Context defines it, in version 00.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<Arc<str>>,
    /// Its `X-Request-Id`, or the like.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_id: Option<Arc<str>>,
    /// How long it had been in its socket before Node read it. Only TCP tells that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queued_ns: Option<Nanos>,
    /// It is the client's text, so it goes only to the collector and into no recording.
    #[serde(skip)]
    pub tracestate: Option<Arc<str>>,
}

impl Request {
    /// The trace id in its `traceparent`.
    pub fn trace_id(&self) -> Option<&str> {
        self.traceparent.as_deref()?.split('-').nth(1)
    }
}

/// How spans and log records have fared on their way to a collector.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub sent: u64,
    pub dropped: u64,
    /// Why the last drop or failure came about.
    pub problem: Option<String>,
}

/// How a request reached the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    Http,
    Stdio,
}

/// The end of a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub request: Seq,
    pub at_ns: Nanos,
    pub outcome: Outcome,
    /// Whether the attribution probes could tell this request's work from all other work.
    pub owned: bool,
    /// The status of its HTTP response.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The code of its JSON-RPC error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error_code: Option<i32>,
    /// The id that the server has given the request in its response.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_id: Option<Arc<str>>,
    /// Replaces the request's, when the reply starts a session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<Caller>,
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ok,
    /// A result with `isError`.
    ToolError,
    /// A JSON-RPC error, or an HTTP status of 400 or more.
    Error,
    Cancelled,
    /// The connection or the response ended before a reply.
    Disconnected,
    /// There may have been a reply, and it could not be read.
    Unknown,
}

/// A function in a stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub line: Option<u32>,
    /// Only in a line that is too long to say where, as in a minified script.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub column: Option<u32>,
    pub native: bool,
}

impl Frame {
    pub const ANONYMOUS: &str = "(anonymous)";

    pub fn location(&self) -> Location {
        Location { file: self.file.clone(), line: self.line, column: self.column }
    }
}

/// A position in the source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub file: Arc<str>,
    pub line: Option<u32>,
    pub column: Option<u32>,
}

impl Location {
    pub fn of_file(file: Arc<str>) -> Self {
        Self { file, line: None, column: None }
    }
}

/// An instant of the main thread.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moment {
    pub at_ns: Nanos,
    pub request: Option<Seq>,
    /// There is no `request`, though it may have been for one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unsure: bool,
    /// There is no `request`, because the attribution probes were off.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unwatched: bool,
    /// A sample stands for this many more, which were not taken.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skipped: u32,
    pub stack: u32,
}

fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}

/// A piece of state: a variable, or a path from one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub id: u32,
    pub path: String,
    pub file: Arc<str>,
    pub line: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub column: Option<u32>,
    pub origin: Origin,
    /// The `threadId` of the Worker that has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worker: Option<u32>,
    /// A WeakMap or WeakSet, whose size counts dead entries until the next full collection.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_weak: bool,
}

impl Place {
    pub fn location(&self) -> Location {
        Location { file: self.file.clone(), line: self.line, column: self.column }
    }
}

/// Whose code declares a place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    App,
    Library,
    Node,
}

/// What a place holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Array,
    Map,
    Set,
    Object,
    Value,
}

/// Why traffic gave no request or no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Skip {
    NotMcp,
    Malformed,
    TooLarge,
    Compressed,
    Http2,
    /// Its start came before the probes, or was lost.
    Partial,
}

/// Why a trace ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    Stopped,
    TargetExited,
}
