//! What each request waited for. `docs/latency.md` has the method.

use crate::model::{Model, RequestRow};
use rustc_hash::FxHashMap;
use skillspy_event::{Nanos, RulesVersion, Seq, calls::Protocol};
use std::{cmp::Reverse, ops::Range, sync::Arc};

/// A request that goes on within this time of a neighbour's long slice was kept waiting by it.
const RESUMPTION_NS: Nanos = 10_000_000;
/// A shorter pause of a request is not listed, unless it is a call.
const MIN_WAIT_NS: Nanos = 2_000_000;
/// The request that held the loop is looked for among this many that came before.
const MAX_SUSPECTS: usize = 256;
/// Bounds the work for one request, which is otherwise that of all the stalls during it.
const MAX_STALLS: usize = 256;

/// The kind of thing that was waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum On {
    Call(Protocol),
    Gc,
    Loop,
    /// A timer, a file, a lock, or a call that could not be tied to the request.
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub on: On,
    /// A call's shape, or the tool that held the event loop. It is empty where nothing more is known.
    pub target: Arc<str>,
    pub span: Range<Nanos>,
    /// The request that held the event loop.
    pub held_by: Option<Seq>,
}

/// The times of one tool's requests, from their arrival in the socket to their reply.
pub struct ToolLatency {
    pub tool: Arc<str>,
    pub requests: u64,
    pub p50_ns: Nanos,
    pub p99_ns: Nanos,
    pub slowest: Seq,
    /// What its requests waited for the longest in all.
    pub largest_wait: Option<WaitTotal>,
}

pub struct WaitTotal {
    pub on: On,
    pub target: Arc<str>,
    pub total_ns: Nanos,
    pub longest_ns: Nanos,
}

impl On {
    /// As the JSON report spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Call(protocol) => protocol.name(),
            Self::Gc => "gc",
            Self::Loop => "loop",
            Self::Other => "other",
        }
    }

    /// A wait in words, such as `postgres: SELECT invoices`.
    pub fn describe(self, target: &str) -> String {
        match self {
            Self::Call(protocol) => format!("{}: {target}", protocol.name()),
            Self::Gc => "garbage collection".into(),
            Self::Loop if target.is_empty() => "the event loop".into(),
            Self::Loop => format!("the event loop, held by {target}"),
            Self::Other => "a timer, a file or the like".into(),
        }
    }
}

impl Wait {
    pub fn nanos(&self) -> Nanos {
        length(&self.span)
    }

    pub fn describe(&self) -> String {
        self.on.describe(&self.target)
    }
}

pub fn length(span: &Range<Nanos>) -> Nanos {
    span.end.saturating_sub(span.start)
}

/// The parts of `span` that are in none of `taken`, which must be sorted by their starts.
pub fn without(span: Range<Nanos>, taken: &[Range<Nanos>]) -> Vec<Range<Nanos>> {
    let (mut parts, mut from_ns) = (Vec::new(), span.start);
    for other in taken.iter().take_while(|other| other.start < span.end) {
        parts.extend((other.start > from_ns).then_some(from_ns..other.start));
        from_ns = from_ns.max(other.end);
    }
    parts.extend((from_ns < span.end).then_some(from_ns..span.end));
    parts
}

/// Whether the recording is new enough to tell.
pub fn are_known(model: &Model) -> bool {
    model.header.rules >= RulesVersion::INCIDENTS
}

/// The request that held the event loop while this one was queued.
pub fn blocked_by(model: &Model, row: &RequestRow) -> Option<Seq> {
    holder(model, row, &row.queued())
}

/// The other request that ran for most of a stretch in which the loop read nothing.
fn holder(model: &Model, row: &RequestRow, delay: &Range<Nanos>) -> Option<Seq> {
    let is_most = |nanos: Nanos| nanos > length(delay) / 2;
    let mut held: FxHashMap<Seq, Nanos> = FxHashMap::default();
    if let Some(stalls) = model.stalls.get(&row.process) {
        if is_most(stalls.collections.within(delay).map(|(span, _)| length(&span)).sum()) {
            return None;
        }
        for (span, &seq) in stalls.requests.within(delay).take(MAX_STALLS) {
            *held.entry(seq).or_default() += length(&span);
        }
    }
    let longest = held.into_iter().find(|&(_, nanos)| is_most(nanos)).map(|(seq, _)| seq);
    longest.or_else(|| holder_by_wire(model, row, delay)).filter(|&seq| seq != row.request.seq)
}

/// With no slices to go by: the request that was the last to be heard of before the silence, if its reply
/// is also the first after it.
fn holder_by_wire(model: &Model, row: &RequestRow, delay: &Range<Nanos>) -> Option<Seq> {
    if length(delay) < RESUMPTION_NS {
        return None;
    }
    let earlier = model.requests.before(delay.start).take(MAX_SUSPECTS);
    let replied_ns = |other: &RequestRow| other.reply.map_or(Nanos::MAX, |reply| reply.at_ns);
    let open =
        earlier.filter(|other| other.process == row.process && replied_ns(other) > delay.start);
    let heard_ns = |other: &RequestRow| {
        let calls = model.calls.listed(other.request.seq).into_iter();
        let ends = calls.map(|call| call.read_ns()).filter(|&read_ns| read_ns <= delay.start);
        ends.fold(other.request.at_ns, Nanos::max)
    };
    let last = open.clone().max_by_key(|other| heard_ns(other))?;
    let is_first = open.map(replied_ns).min() == Some(replied_ns(last));
    let ends_it = (delay.start + length(delay) / 2..=delay.end).contains(&replied_ns(last));
    (is_first && ends_it && !model.is_followed(last)).then_some(last.request.seq)
}

/// In the order of their starts. Calls may overlap each other, and no other waits do.
pub fn of(model: &Model, row: &RequestRow) -> Vec<Wait> {
    if !are_known(model) {
        return Vec::new();
    }
    let (span, whole) = (row.span(model.now_ns), row.whole(model.now_ns));
    let clip = |part: Range<Nanos>| part.start.max(span.start)..part.end.min(span.end);
    let calls = model.calls.listed(row.request.seq);
    // A call that outlasts its request was not waited for.
    let awaited =
        || calls.iter().filter(|call| call.at_ns < span.end && call.read_ns() <= span.end);
    let mut waits = Vec::from_iter(awaited().map(|call| Wait {
        on: On::Call(call.protocol),
        target: call.shape.clone(),
        span: clip(call.at_ns..call.at_ns.saturating_add(call.wall_ns)),
        held_by: None,
    }));
    let mut taken = Vec::from_iter(waits.iter().map(|wait| wait.span.clone()));
    let mut add = |taken: &mut Vec<Range<Nanos>>, on, part: Range<Nanos>, held_by: Option<Seq>| {
        taken.sort_by_key(|known| known.start);
        for span in without(part, taken).into_iter().filter(|span| length(span) >= MIN_WAIT_NS) {
            let holder = held_by.and_then(|seq| model.requests.get(seq));
            let target = holder.map(|holder| holder.operation().clone()).unwrap_or_default();
            taken.push(span.clone());
            waits.push(Wait { on, target, span, held_by });
        }
    };

    let stalls = model.stalls.get(&row.process).into_iter();
    for (part, _) in stalls.clone().flat_map(|all| all.collections.within(&whole)).take(MAX_STALLS)
    {
        add(&mut taken, On::Gc, part, None);
    }
    taken.extend(row.runs.iter().map(|run| run.at_ns..run.end_ns));
    let late_replies = awaited().map(|call| clip(call.read_ns() - call.queued_ns..call.read_ns()));
    for delay in late_replies.chain([row.queued()]).filter(|delay| !delay.is_empty()) {
        add(&mut taken, On::Loop, delay.clone(), holder(model, row, &delay));
    }
    let goes_on_after = |end_ns: Nanos| {
        let mut starts = row.runs.iter().map(|run| run.at_ns).chain([span.end]);
        starts.any(|at_ns| (end_ns..=end_ns.saturating_add(RESUMPTION_NS)).contains(&at_ns))
    };
    for (part, &seq) in stalls.flat_map(|all| all.requests.within(&span)).take(MAX_STALLS) {
        if seq != row.request.seq && goes_on_after(part.end) {
            add(&mut taken, On::Loop, part, Some(seq));
        }
    }
    if model.is_followed(row) {
        add(&mut taken, On::Other, span.clone(), None);
    }
    waits.sort_by_key(|wait| wait.span.start);
    waits
}

/// For each tool or method with a request that has ended, the slowest first.
pub fn by_tool(model: &Model) -> Vec<ToolLatency> {
    type Tally = (Vec<(Nanos, Seq)>, FxHashMap<(On, Arc<str>), (Nanos, Nanos)>);
    let mut tallies: FxHashMap<&Arc<str>, Tally> = FxHashMap::default();
    for row in model.requests.rows().filter(|row| row.reply.is_some()) {
        let (times, totals) = tallies.entry(row.operation()).or_default();
        times.push((length(&row.whole(model.now_ns)), row.request.seq));
        for wait in of(model, row) {
            let nanos = wait.nanos();
            let (total_ns, longest_ns) = totals.entry((wait.on, wait.target)).or_default();
            (*total_ns, *longest_ns) = (total_ns.saturating_add(nanos), nanos.max(*longest_ns));
        }
    }
    let rows = tallies.into_iter().map(|(tool, (mut times, totals))| {
        times.sort_unstable();
        let at = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1];
        let largest = totals.into_iter().max_by_key(|(key, nanos)| (*nanos, key.clone()));
        ToolLatency {
            tool: tool.clone(),
            requests: times.len() as u64,
            p50_ns: at(50).0,
            p99_ns: at(99).0,
            slowest: at(100).1,
            largest_wait: largest.map(|((on, target), (total_ns, longest_ns))| WaitTotal {
                on,
                target,
                total_ns,
                longest_ns,
            }),
        }
    });
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| (Reverse(row.p99_ns), row.tool.clone()));
    rows
}
