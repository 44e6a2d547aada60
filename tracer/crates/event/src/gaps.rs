//! The kinds of gap in a trace. Scripts and config files name them, so a code never changes.

use crate::Group;
use serde::{Deserialize, Serialize};

/// A value is followed for at least this long after its owner last had it.
pub const VALUE_AGE_SECONDS: u64 = 60;

/// A kind of gap. Those that can hide a leak come first, in the order in which a verdict names them.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::VariantArray,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum GapCode {
    NoProbes,
    MissingWireProbes,
    Http2,
    Websocket,
    WorkerRequests,
    Exec,
    IncompleteCheck,
    TooFewUsers,
    CutRecording,
    LostEvents,
    Paused,
    UnreadMessages,
    UnreadUpstream,
    UnknownReceiver,
    UntracedProcesses,
    MissingOwnerProbes,
    EvictedValues,
    UnplacedData,
    UnknownScope,
    DroppedEvidence,

    SampledProbes,
    LostSamples,
    ExpiredValues,
    DroppedHistory,
    StateLimit,
    MovingHeap,
    PartialMessages,
    OtherTraffic,
    UnnamedUsers,
    SingleUserProcesses,
    WorkerThreads,
    LateAttach,
    MissingRandomProbe,
    MissingWatchpoints,
    SourceMap,
    ShortTrace,
    OverBudget,
    OverlappingRecordings,
    ExportDrops,
    ClientView,
    UntestedTools,

    /// A later version wrote it, so it must be taken to hide leaks.
    #[default]
    #[serde(other)]
    Other,
}

/// Recordings from before gaps had codes have only these sentences. The first that fits decides.
const UNCODED: [(&str, GapCode); 21] = [
    ("source map", GapCode::SourceMap),
    ("is not traced:", GapCode::UntracedProcesses),
    ("below it are not traced", GapCode::UntracedProcesses),
    ("a moment after their start", GapCode::LateAttach),
    ("--use-largepages", GapCode::MissingWireProbes),
    ("are not seen: requests", GapCode::MissingWireProbes),
    ("are not seen: which request", GapCode::MissingOwnerProbes),
    ("are not seen: Math.random", GapCode::MissingRandomProbe),
    ("are not seen: accesses", GapCode::MissingWatchpoints),
    ("owners and Math.random are not seen", GapCode::MissingOwnerProbes),
    ("hardware watchpoints", GapCode::MissingWatchpoints),
    ("some upstream calls", GapCode::UnreadUpstream),
    ("answers over HTTP/2", GapCode::Http2),
    ("a Worker thread is at work", GapCode::WorkerThreads),
    ("samples of Worker threads", GapCode::LostSamples),
    ("more state than is kept track of", GapCode::StateLimit),
    ("compacted while it was read", GapCode::MovingHeap),
    ("could not write all of this", GapCode::CutRecording),
    ("was cut off", GapCode::CutRecording),
    ("its oldest stacks", GapCode::LostSamples),
    ("share counts twice", GapCode::OverlappingRecordings),
];

impl GapCode {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// For a sentence that was recorded without its code.
    pub fn of_sentence(text: &str) -> Self {
        let known = UNCODED.iter().find(|(part, _)| text.contains(part));
        known.map_or(Self::Other, |(_, code)| *code)
    }

    /// For a group of probes that cannot be set.
    pub fn of_missing(group: Group) -> Self {
        match group {
            Group::Wire => Self::MissingWireProbes,
            Group::Gc | Group::Owners => Self::MissingOwnerProbes,
            Group::Random => Self::MissingRandomProbe,
            Group::Samples => Self::LostSamples,
            Group::Maps | Group::Watchpoints => Self::MissingWatchpoints,
        }
    }

    pub fn hides_leaks(self) -> bool {
        self.hazard().is_some()
    }

    /// `None` for a gap that cannot hide a leak.
    pub fn hazard(self) -> Option<Hazard> {
        let (reason, fix) = match self {
            Self::NoProbes => ("no probes were set", "Trace without --no-probes"),
            Self::MissingWireProbes => (
                "requests cannot be seen in this process",
                "Run `skillspy doctor --pid PID`, which says what to change",
            ),
            Self::Http2 => (
                "some requests over HTTP/2 were not read",
                "Trace a replica that is reached over HTTP/1.1",
            ),
            Self::Websocket => (
                "some messages on a WebSocket were not read",
                "Trace while the clients connect, or turn off permessage-deflate",
            ),
            Self::WorkerRequests => (
                "a Worker thread served requests while it was not traced",
                "Attach once the Workers that serve have started",
            ),
            Self::Exec => (
                "the target replaced itself with another program",
                "Attach again, or use `skillspy agent`, which does so by itself",
            ),
            Self::IncompleteCheck => (
                "the check did not test any tool with two users, or was cut short",
                "Let it run to its end, allow more tools, or give their arguments in a [[call]]",
            ),
            Self::TooFewUsers => (
                "fewer than two users were seen",
                "Trace while two users or more call the server, or name them with --user-from",
            ),
            Self::CutRecording => (
                "the recording is not whole",
                "Copy it again, or record again and end that with Ctrl-C or --duration",
            ),
            Self::LostEvents => (
                "wire events were lost",
                "Give the tracer a free core and a disk that keeps up, or trace a less busy replica",
            ),
            Self::Paused => ("the trace was paused", "Trace again without Ctrl-Z"),
            Self::UnreadMessages => (
                "some MCP traffic could not be read",
                "Find the client or tool whose messages are malformed or too large, and trace without it",
            ),
            Self::UnreadUpstream => (
                "some upstream calls could not be read",
                "Find the tool whose calls are too large or stream in both directions, and trace without it",
            ),
            Self::UnknownReceiver => (
                "data went to a client whose user is not known",
                "Trace while the clients connect, such as with `skillspy record -- COMMAND`",
            ),
            Self::UntracedProcesses => (
                "some Node processes below the target were not traced",
                "Add --subprocesses, and check each of them with `skillspy doctor --pid PID`",
            ),
            Self::MissingOwnerProbes => (
                "work cannot be tied to its request in this process",
                "Run `skillspy doctor --pid PID`, which says what to change",
            ),
            Self::EvictedValues => (
                "users' values came faster than they could be kept",
                "Trace a less busy replica, or at a quieter time",
            ),
            Self::UnplacedData => (
                "data reached a second user, and not all state could be read to find where it was kept",
                "Ask `skillspy find` who holds such a value, or trace a replica that has just started",
            ),
            Self::UnknownScope => (
                "data reached a user whose own tenant is not known",
                "Trace for longer, or name the tenant with --tenant-from",
            ),
            Self::DroppedEvidence => (
                "some evidence was dropped for lack of room",
                "Trace for less time, or a less busy replica",
            ),
            Self::Other => (
                "the trace has a gap that this version does not know",
                "Read its text, and upgrade skillspy",
            ),
            Self::SampledProbes
            | Self::LostSamples
            | Self::ExpiredValues
            | Self::DroppedHistory
            | Self::StateLimit
            | Self::MovingHeap
            | Self::PartialMessages
            | Self::OtherTraffic
            | Self::UnnamedUsers
            | Self::SingleUserProcesses
            | Self::WorkerThreads
            | Self::LateAttach
            | Self::MissingRandomProbe
            | Self::MissingWatchpoints
            | Self::SourceMap
            | Self::ShortTrace
            | Self::OverBudget
            | Self::OverlappingRecordings
            | Self::ExportDrops
            | Self::ClientView
            | Self::UntestedTools => return None,
        };
        Some(Hazard { reason, fix })
    }
}

/// What to tell the user of a gap that can hide a leak.
#[derive(Clone, Copy)]
pub struct Hazard {
    /// Short enough for the verdict's one line.
    pub reason: &'static str,
    pub fix: &'static str,
}

/// What was dropped at a limit. Its name is its key in `coverage.dropped`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Dropped {
    /// Values that were younger than `VALUE_AGE_SECONDS`.
    #[serde(rename = "users' values")]
    Values,
    #[serde(rename = "expired values")]
    ExpiredValues,
    #[serde(rename = "handles")]
    Handles,
    #[serde(rename = "handles' histories")]
    HandleHistories,
    #[serde(rename = "entries of state")]
    StateEntries,
    /// Crossings for which no place was found, while some state had not been read.
    #[serde(rename = "crossings with no place")]
    UnplacedCrossings,
    /// Outputs with a tenant's data, for a user whose own tenant was never learnt.
    #[serde(rename = "undecided outputs")]
    UndecidedOutputs,
    #[serde(rename = "open requests")]
    OpenRequests,
    #[serde(rename = "open upstream calls")]
    OpenUpstreamCalls,
    /// Facts of the kinds that a leak is reported from.
    #[serde(rename = "facts")]
    Facts,
    #[serde(rename = "facts that show no leak")]
    BackgroundFacts,
    /// Only in recordings from before messages were scanned whole.
    #[serde(rename = "ends of messages past 256 KiB")]
    MessageEnds,
    #[serde(rename = "other items", other)]
    Other,
}

impl Dropped {
    pub fn code(self) -> GapCode {
        match self {
            Self::Values => GapCode::EvictedValues,
            Self::ExpiredValues => GapCode::ExpiredValues,
            Self::Handles | Self::HandleHistories | Self::BackgroundFacts => {
                GapCode::DroppedHistory
            }
            Self::StateEntries => GapCode::StateLimit,
            Self::UnplacedCrossings => GapCode::UnplacedData,
            Self::UndecidedOutputs => GapCode::UnknownScope,
            Self::OpenRequests | Self::OpenUpstreamCalls | Self::Facts => GapCode::DroppedEvidence,
            Self::MessageEnds => GapCode::UnreadMessages,
            Self::Other => GapCode::Other,
        }
    }
}

#[test]
fn the_docs_list_every_code_and_whether_it_hides_leaks() {
    let page = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/coverage.md"));
    let (hiding, harmless) = page.split_once("## Gaps that cannot hide a leak").unwrap();
    for &code in <GapCode as strum::VariantArray>::VARIANTS {
        assert_eq!(serde_json::json!(code), code.name());
        let section = if code.hides_leaks() { hiding } else { harmless };
        assert!(section.contains(&format!("\n| `{}` |", code.name())), "{}", code.name());
    }
}
