//! What became of users' data and of handles, with the data left out. Rules only combine these.

use crate::{Location, Nanos, Seq, Tenant, exposure::Exposure, gaps::Dropped};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// One conclusion of taint tracking.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "fact", rename_all = "snake_case")]
pub enum Fact {
    /// Replaces an earlier exposure with the same id.
    Exposure(Box<Exposure>),
    /// Later evidence has explained this exposure.
    Withdrawn {
        exposure: u64,
    },
    /// Replaces what was known of the user's tenant.
    Tenant {
        user: Arc<str>,
        tenant: Option<Tenant>,
    },
    Crossing(Box<Crossing>),
    /// A value that the process made for `owner` was in this reply, and that was not investigated.
    SampledOut {
        reader: RequestRef,
        owner: Arc<str>,
        value: u64,
    },
    /// A value that was reported as crossing has since been sent or fetched by another user.
    Public {
        value: u64,
    },
    Overwrite(Box<Overwrite>),
    /// A collection that is not keyed by user or handle holds the own data of one more user.
    Gathers {
        #[serde(rename = "spot")]
        place: Arc<PlaceRef>,
        example: RequestRef,
    },
    /// A collection has gained entries: through requests like `by`'s, or through one that is not known.
    Added {
        #[serde(rename = "spot")]
        place: Arc<PlaceRef>,
        at_ns: Nanos,
        #[serde(rename = "party")]
        by: Option<RequestRef>,
        count: u64,
    },
    /// A tool's answer to one and the same call depends on who asks.
    Personal {
        tool: Arc<str>,
    },
    /// A reply's id was due on another user's connection, and not on this one.
    Stray {
        sent_to: RequestRef,
        meant_for: RequestRef,
    },
    Upstream(Box<UpstreamCall>),
    /// Replaces what was known of the issuer with this id.
    Issuer(Box<Issuer>),
    /// Comes before any `Use`, `Ended` or `Logged` of its handle.
    Handle {
        id: u64,
        issuer: u32,
        #[serde(rename = "party")]
        by: RequestRef,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        shown: Option<String>,
    },
    Use(HandleUse),
    /// The handle's MCP session was deleted.
    Ended {
        handle: u64,
        at_ns: Nanos,
    },
    /// A handle was written to a log. With no handle, the credential of `by`'s user was.
    Logged {
        handle: Option<u64>,
        #[serde(rename = "party")]
        by: RequestRef,
        log: Arc<str>,
    },
    /// A table was full, and forgot this many entries that were still recent.
    Dropped {
        table: Dropped,
        count: u64,
    },
    #[serde(other)]
    Unknown,
}

impl Fact {
    /// The requests that it is about.
    pub fn requests_mut(&mut self) -> Vec<&mut RequestRef> {
        match self {
            Self::Crossing(crossing) => {
                let Crossing { reader, writer, holders, .. } = &mut **crossing;
                let sides =
                    holders.iter_mut().flat_map(|Holder { write, read, overwritten, .. }| {
                        [write].into_iter().chain(read).chain(overwritten)
                    });
                sides.chain([reader, writer]).collect()
            }
            Self::Exposure(exposure) => {
                let Exposure { reader, writer, .. } = &mut **exposure;
                writer.iter_mut().chain([reader]).collect()
            }
            Self::Overwrite(seen) => vec![&mut seen.write, &mut seen.overwrite, &mut seen.read],
            Self::Stray { sent_to, meant_for } => vec![sent_to, meant_for],
            Self::Upstream(call) => call.by.iter_mut().collect(),
            Self::Issuer(issuer) => {
                let Issuer { first, accepted, drawn, .. } = &mut **issuer;
                drawn.iter_mut().map(|drawn| &mut drawn.by).chain(accepted).chain([first]).collect()
            }
            Self::Use(used) => vec![&mut used.by],
            Self::Added { by, .. } => by.iter_mut().collect(),
            Self::Handle { by, .. }
            | Self::Gathers { example: by, .. }
            | Self::SampledOut { reader: by, .. }
            | Self::Logged { by, .. } => vec![by],
            Self::Personal { .. }
            | Self::Withdrawn { .. }
            | Self::Tenant { .. }
            | Self::Public { .. }
            | Self::Ended { .. }
            | Self::Dropped { .. }
            | Self::Unknown => Vec::new(),
        }
    }

    /// Takes out what `--keep-values` has put in. It names each field, so that a new one is decided on here.
    pub fn hide_values(&mut self) {
        match self {
            Self::Crossing(crossing) => {
                let Crossing {
                    shown,
                    reader: _,
                    writer: _,
                    sink: _,
                    class: _,
                    value: _,
                    count: _,
                    is_reader_sure: _,
                    names_writer_alone: _,
                    writer_called_last: _,
                    predates: _,
                    misrouted: _,
                    holders: _,
                    lineage: _,
                } = &mut **crossing;
                *shown = None;
            }
            Self::Handle { shown, id: _, issuer: _, by: _ } => *shown = None,
            Self::Public { value: _ }
            | Self::Exposure(_)
            | Self::SampledOut { reader: _, owner: _, value: _ }
            | Self::Withdrawn { exposure: _ }
            | Self::Tenant { user: _, tenant: _ }
            | Self::Overwrite(_)
            | Self::Gathers { place: _, example: _ }
            | Self::Added { place: _, at_ns: _, by: _, count: _ }
            | Self::Personal { tool: _ }
            | Self::Stray { sent_to: _, meant_for: _ }
            | Self::Upstream(_)
            | Self::Issuer(_)
            | Self::Use(_)
            | Self::Ended { handle: _, at_ns: _ }
            | Self::Logged { handle: _, by: _, log: _ }
            | Self::Dropped { table: _, count: _ }
            | Self::Unknown => {}
        }
    }

    /// The places that it is about.
    pub fn places_mut(&mut self) -> Vec<&mut Arc<PlaceRef>> {
        match self {
            Self::Crossing(crossing) => {
                let Crossing { holders, misrouted, .. } = &mut **crossing;
                let through = misrouted.iter_mut().flat_map(|misrouting| &mut misrouting.through);
                holders.iter_mut().map(|holder| &mut holder.place).chain(through).collect()
            }
            Self::Overwrite(overwrite) => vec![&mut overwrite.place],
            Self::Gathers { place, .. } | Self::Added { place, .. } => vec![place],
            Self::Issuer(issuer) => issuer.store.iter_mut().collect(),
            Self::Exposure(exposure) => exposure.route.place_mut().into_iter().collect(),
            Self::Public { .. }
            | Self::SampledOut { .. }
            | Self::Withdrawn { .. }
            | Self::Tenant { .. }
            | Self::Personal { .. }
            | Self::Stray { .. }
            | Self::Upstream(_)
            | Self::Handle { .. }
            | Self::Use(_)
            | Self::Ended { .. }
            | Self::Logged { .. }
            | Self::Dropped { .. }
            | Self::Unknown => Vec::new(),
        }
    }
}

/// A request, at the moment at which it did something.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestRef {
    pub request: Seq,
    pub user: Arc<str>,
    /// The tool, or else the method.
    pub tool: Arc<str>,
    pub at_ns: Nanos,
    /// Where a probe saw it happen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stack: Option<u32>,
}

impl RequestRef {
    pub fn at(&self, at_ns: Nanos, stack: Option<u32>) -> Self {
        Self { at_ns, stack, ..self.clone() }
    }
}

/// A variable, a field or a collection, with the declaration of its variable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PlaceRef {
    pub path: Arc<str>,
    pub file: Arc<str>,
    pub line: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub column: Option<u32>,
}

impl PlaceRef {
    pub fn new(path: &str, Location { file, line, column }: Location) -> Self {
        Self { path: path.into(), file, line, column }
    }

    /// A place in another process, such as a key in Redis.
    pub fn outside(path: &str) -> Self {
        Self::new(path, Location::of_file(Arc::default()))
    }

    /// The path up to its first private field or entry, which is as far as the application names it.
    pub fn variable(&self) -> &str {
        if self.file.is_empty() {
            return &self.path;
        }
        let ends = [".#", "._", "["].into_iter().filter_map(|inner| self.path.find(inner));
        &self.path[..ends.filter(|&end| end > 0).min().unwrap_or(self.path.len())]
    }

    pub fn location(&self) -> Location {
        Location { file: self.file.clone(), line: self.line, column: self.column }
    }
}

/// The kind of a user's value, in rising order of how much its leak matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    /// It first appeared in a reply to the user, or in an upstream reply to their request.
    Result,
    /// The user's name.
    Identity,
    /// The user sent it before the server had sent it to anyone.
    Sent,
    Credential,
}

impl Class {
    /// Whether it is *own data*: what the user supplied, as opposed to a result.
    pub fn is_own(self) -> bool {
        self != Self::Result
    }
}

/// Where a user's data went out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sink {
    Reply,
    Upstream,
}

/// Values of one user reached another, who had neither sent nor fetched them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Crossing {
    pub reader: RequestRef,
    pub writer: RequestRef,
    pub sink: Sink,
    /// The class of the value that matters most.
    pub class: Class,
    /// That value's id, or 0 if a watchpoint saw a value that is not followed.
    pub value: u64,
    /// The value itself, only with `--keep-values`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shown: Option<String>,
    /// Counts this crossing, and those of its kind since the last one that were not investigated.
    pub count: u64,
    /// The reader is known from more than the async context, which a queue or a limiter can mislead.
    pub is_reader_sure: bool,
    /// The reply names the writer, and no other user.
    pub names_writer_alone: bool,
    /// The writer was the last to call the reader's tool, and did so while the reader's request was open.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub writer_called_last: bool,
    /// The value was there before anyone sent it: in state, or in the source.
    pub predates: bool,
    /// The writer had an open request with the reader's JSON-RPC id, and did not get its reply.
    pub misrouted: Option<Misrouting>,
    pub holders: Vec<Holder>,
    /// Recordings from before lineage have none, and are judged as they were then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
}

/// What is known of a crossing beside the polled state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    /// An upstream call has returned the value.
    pub was_fetched: bool,
    /// A search of the whole heap found no holder.
    pub is_off_heap: bool,
}

/// A reply went to another request with the same JSON-RPC id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Misrouting {
    /// A table with that id as a key.
    pub through: Option<Arc<PlaceRef>>,
}

/// How a place kept a value that crossed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// In a single variable or field.
    Slot,
    /// Under a handle.
    ByHandle,
    /// Under a key that the reader looked up, and that does not hold the user.
    ByArgument,
    /// In a collection that gathers the entries of many requests.
    Accumulated,
}

/// How a place is tied to a crossing, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// It has held the value since before attach.
    Initial,
    /// A search of the heap found the value there. When it came is not known.
    Found,
    /// It gained the value through the writer's request.
    Gained,
    /// It gained the value, and no state held the value before.
    Fresh,
    /// It gained the value, and the reader was seen reading it there.
    Witnessed,
}

/// A place that held some of a crossing's values at the time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    #[serde(rename = "spot")]
    pub place: Arc<PlaceRef>,
    pub shape: Shape,
    pub basis: Basis,
    /// The class and the id of the value that matters most among those that it held.
    pub class: Class,
    pub value: u64,
    /// How many of the values it held.
    pub covers: u32,
    /// How many of the crossing's other holders gained their values earlier.
    #[serde(default)]
    pub order: u32,
    pub write: RequestRef,
    pub read: Option<RequestRef>,
    /// The reader's own earlier write, which `write` replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overwritten: Option<RequestRef>,
    /// The two requests were in flight together.
    pub is_concurrent: bool,
    /// The writer's request was still in flight as the value crossed.
    pub was_writer_in_flight: bool,
    /// The writer's call had arguments, and was not the reader's call.
    pub depends_on_request: bool,
    pub privacy: Privacy,
}

/// The evidence that an entry is private to one user, weakest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Privacy {
    #[default]
    Unknown,
    FetchedWithCredential,
    /// By `Cache-Control: private` or `Vary: Authorization`.
    SaidByUpstream,
    HoldsOwnData,
}

/// A watchpoint saw one request write a slot, another user's overwrite it, and the first read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overwrite {
    #[serde(rename = "spot")]
    pub place: Arc<PlaceRef>,
    pub write: RequestRef,
    pub overwrite: RequestRef,
    pub read: RequestRef,
}

/// What an upstream call authenticates with.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Credential {
    None,
    /// No single user sent it.
    Service {
        fingerprint: Arc<str>,
    },
    /// A user's.
    Of {
        user: Arc<str>,
        /// It is a token that upstream gave in exchange for the user's credential.
        exchanged: bool,
    },
}

/// An HTTP call that the server made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UpstreamCall {
    /// The request that it was made for.
    #[serde(rename = "party")]
    pub by: Option<RequestRef>,
    pub host: Arc<str>,
    pub credential: Credential,
    /// It carries data that this very request brought.
    pub data_agrees: bool,
    /// The request's own credential went unused: this call went out before its reply, and no call with
    /// its user's credential did.
    #[serde(rename = "is_starved")]
    pub is_own_credential_unused: bool,
    /// How often its credential went out for each request that its user then had in flight.
    pub uses_per_request: u32,
}

/// Where a kind of handle is issued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Carrier {
    Reply,
    /// `Mcp-Session-Id`.
    Transport,
    Header,
    Cookie,
    /// The boundary of a multipart body that went upstream.
    Boundary,
}

/// How the next handle follows from the last ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    Counter,
    Timestamp,
}

/// Where one kind of handle comes from, and what has been learnt about that kind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Issuer {
    pub id: u32,
    pub carrier: Carrier,
    /// The request that issued the first handle.
    pub first: RequestRef,
    /// The first request in which one was accepted.
    pub accepted: Option<RequestRef>,
    pub issued: u64,
    pub accepted_by: Vec<Arc<str>>,
    pub is_session: bool,
    /// Clients chose these, and the server took them on.
    pub adopts: bool,
    /// The collection that gains them as keys.
    pub store: Option<Arc<PlaceRef>>,
    /// State gains them in some way, if not as keys.
    pub is_remembered: bool,
    /// They are the numbers of rows that no poll sees. Only other users' attempts on them are known.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_row: bool,
    /// Their name or their being listed to other users shows that they are no secret.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_public: bool,
    pub pattern: Option<Pattern>,
    pub drawn: Option<Drawn>,
    /// Tools that change the state behind them.
    pub changed_by: Vec<Arc<str>>,
}

/// Numbers from `Math.random` are in the handles.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drawn {
    /// The request, with the time and the stack of the call of `Math.random`.
    #[serde(rename = "party")]
    pub by: RequestRef,
    pub form: Arc<str>,
    pub bits: u32,
}

/// A request came with a handle.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HandleUse {
    pub handle: u64,
    /// The request at its reply.
    #[serde(rename = "party")]
    pub by: RequestRef,
    pub began_ns: Nanos,
    pub accepted: bool,
    /// The server had sent it to this user.
    pub was_given: bool,
    /// The call has an argument such as a password.
    pub has_secret: bool,
    /// The reply issued a new session or token.
    pub renews: bool,
    /// The call has another argument that is named like a handle.
    pub has_other_handle: bool,
}
