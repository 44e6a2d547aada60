//! Everything that a trace could not see, each with its code and its sentence.

use crate::{
    model::{Coverage, Model, UserRow},
    policy::Policy,
    words::{self, count, duration, percent},
};
use rustc_hash::FxHashMap;
use skillspy_event::{
    Delivery, Group, Skip,
    gaps::{Dropped, GapCode, Hazard, VALUE_AGE_SECONDS},
};
use std::collections::BTreeSet;

const NO_PROBES: &str = "no probes were set, so no request, user or leak between users was seen";
/// Turning groups on and off takes a moment, which is not worth reporting.
const NEGLIGIBLE_OFF_NS: u64 = 100_000_000;
/// The last probe hits of a window and the rounding of its times can exceed the budget by this factor.
const NEGLIGIBLE_EXCESS: f64 = 1.02;
/// Only this many processes get gaps of their own, to keep the list readable.
const MAX_PROCESSES: usize = 32;
/// The shortest rise that the growth rules report.
const GROWTH_NS: u64 = 20_000_000_000;
const TOO_SHORT: &str = "growth takes 20 s to show, and the trace is shorter";

/// Something that a trace could not see.
pub struct Gap {
    pub code: GapCode,
    pub text: String,
    /// The config's `accept_gaps` has its code.
    pub is_accepted: bool,
}

impl Gap {
    /// `None` unless this gap keeps the trace from passing.
    pub fn hazard(&self) -> Option<Hazard> {
        self.code.hazard().filter(|_| !self.is_accepted)
    }

    /// The text, followed by the code and the fix if the gap can hide a leak.
    pub fn sentence(&self) -> String {
        let (text, code) = (&self.text, self.code.name());
        match self.code.hazard() {
            None => text.clone(),
            Some(_) if self.is_accepted => format!("{text}. The config accepts this ({code})"),
            Some(Hazard { fix, .. }) => format!("{text}. This can hide a leak ({code}). {fix}"),
        }
    }
}

/// Why the absence of findings would mean nothing.
pub fn too_little_seen(gaps: &[Gap]) -> Option<&'static str> {
    let hazards = gaps.iter().filter_map(|gap| Some((gap.code, gap.hazard()?.reason)));
    hazards.min().map(|(_, reason)| reason)
}

pub fn code_of_skipped(reason: Skip) -> GapCode {
    match reason {
        Skip::NotMcp => GapCode::OtherTraffic,
        Skip::Malformed | Skip::TooLarge | Skip::Compressed => GapCode::UnreadMessages,
        Skip::Http2 => GapCode::Http2,
        Skip::Partial => GapCode::PartialMessages,
    }
}

pub fn skipped(reason: Skip, number: u64) -> String {
    let what = match reason {
        Skip::NotMcp => "not MCP",
        Skip::Malformed => "malformed",
        Skip::TooLarge => "too large to read",
        Skip::Compressed => "compressed in a way that could not be undone",
        Skip::Http2 => "sent over HTTP/2",
        Skip::Partial => "seen only in part",
    };
    format!("{} skipped: {what}", count(number, "message"))
}

/// The fields that tell more callers apart than the users' names do.
pub fn user_hints<'a>(model: &'a Model, users: &[UserRow]) -> Vec<(&'a str, u64)> {
    let named = users.iter().filter(|user| user.calls_mcp && !user.is_channel()).count() as u64;
    let hints = model.coverage.hints.iter().filter(|(_, values)| **values > named);
    hints.map(|(field, values)| (field.as_str(), *values)).collect()
}

/// How many users have made an MCP request.
pub fn callers(users: &[UserRow]) -> u64 {
    users.iter().filter(|user| user.calls_mcp && user.named_as.is_none()).count() as u64
}

/// The processes that served two users. Data is tracked within each process, so only these can show a leak.
fn with_two_users(model: &Model) -> BTreeSet<u32> {
    let mut first_users = FxHashMap::default();
    let mut found = BTreeSet::new();
    for row in model.requests.rows().filter(|row| !row.request.is_route) {
        let user = &row.request.caller.user;
        if *first_users.entry(row.process).or_insert(user) != user {
            found.insert(model.process_of(row.process));
        }
    }
    found
}

/// The sentence about dropped telemetry, if any was dropped.
pub fn export(Delivery { sent, dropped, problem }: &Delivery) -> Option<String> {
    let cause = problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default();
    (*dropped > 0).then(|| {
        format!(
            "{dropped} spans and log records were dropped, and {sent} reached the collector{cause}"
        )
    })
}

fn dropped(kind: Dropped, number: u64) -> String {
    match kind {
        Dropped::ExpiredValues => format!(
            "{number} values were no longer followed after {VALUE_AGE_SECONDS} s without use"
        ),
        Dropped::UnplacedCrossings => format!(
            "data reached a second user {}, and may have been kept in state that was not read",
            count(number, "time")
        ),
        Dropped::UndecidedOutputs => format!(
            "data that was fetched for one tenant went {} to a user whose own tenant is not known",
            count(number, "time")
        ),
        _ => format!(
            "{number} {} were dropped for lack of room, and are not followed",
            words::variant(kind)
        ),
    }
}

/// What the budget, or a pause, kept the probes from seeing.
fn of_probes(
    model: &Model,
    coverage: &Coverage,
    peak_share: Option<f64>,
) -> Vec<(GapCode, String)> {
    let mut gaps = Vec::new();
    let wire_ns = coverage.on_ns(Group::Wire, model.now_ns);
    if coverage.pauses > 0 {
        let pauses = count(coverage.pauses, "time");
        let off = duration(model.now_ns.saturating_sub(wire_ns));
        gaps.push((
            GapCode::Paused,
            format!("the trace was paused {pauses}, and saw nothing for {off}"),
        ));
    }
    for (group, subject, consequence) in [
        (Group::Owners, "the owner probes were", "CPU time and accesses are known only then"),
        (Group::Random, "the Math.random probe was", "there were more calls than were counted"),
    ] {
        let came_back = coverage.windows(group) > coverage.windows(Group::Wire);
        let on_ns = coverage.on_ns(group, model.now_ns);
        if came_back
            || coverage.cuts(group) > 0
            || (on_ns > 0 && on_ns + NEGLIGIBLE_OFF_NS < wire_ns)
        {
            let (on, whole) = (duration(on_ns), duration(wire_ns));
            gaps.push((
                GapCode::SampledProbes,
                format!("{subject} on for {on} of {whole}: {consequence}"),
            ));
        }
    }
    if let Some((peak, budget)) = peak_share.zip(model.header.budget)
        && peak > NEGLIGIBLE_EXCESS * budget
    {
        gaps.push((GapCode::OverBudget, format!(
            "the probes cost {} of a core for 10 s, over the budget of {}: the wire and the samples stay on, and the rest get at least 1%",
            percent(peak),
            percent(budget)
        )));
    }
    gaps
}

fn of_each_thread(model: &Model) -> Vec<(GapCode, String)> {
    let mut gaps = Vec::new();
    for number in (0..=model.others.len() as u32).take(1 + MAX_PROCESSES) {
        let cost = model.other(number).map_or(&model.cost, |other| &other.cost);
        let mut own = of_probes(model, model.coverage_of(number), cost.peak_share());
        // A main thread that leaves all requests to its Workers leaves them the budget too.
        if model.others.iter().any(|other| other.worker_of == Some(number))
            && model.requests.rows().all(|row| row.process != number)
        {
            own.retain(|(code, _)| *code != GapCode::SampledProbes);
        }
        let target = model.target_of(number);
        let prefix = match (number, target.worker) {
            (0, _) => String::new(),
            (_, None) => format!("in process {}, ", target.pid),
            (_, Some(worker)) => format!("in Worker {worker} of process {}, ", target.pid),
        };
        gaps.extend(own.into_iter().map(|(code, text)| (code, format!("{prefix}{text}"))));
    }
    gaps
}

fn of_users(model: &Model, users: &[UserRow]) -> Vec<(GapCode, String)> {
    let mut gaps = Vec::new();
    match callers(users) {
        0 => gaps.push((GapCode::TooFewUsers, "no MCP request was seen".into())),
        1 => gaps.push((
            GapCode::TooFewUsers,
            "only one user was seen, so nothing could cross between users".into(),
        )),
        _ if users.iter().all(|user| user.is_channel() || !user.calls_mcp) => gaps.push((
            GapCode::UnnamedUsers,
            "users are told apart only by session or connection: name them with --user-from".into(),
        )),
        _ => {}
    }
    for (field, values) in user_hints(model, users) {
        gaps.push((GapCode::UnnamedUsers, format!(
            "{field} has {values} values and names no user: if it should, use --user-from {field}"
        )));
    }
    if model.header.is_merged {
        let shared = with_two_users(model).len();
        let single_user = model.processes().count().saturating_sub(shared);
        if shared == 0 && callers(users) >= 2 {
            gaps.push((GapCode::TooFewUsers, "no one process was seen with two users".into()));
        }
        if single_user > 0 {
            gaps.push((GapCode::SingleUserProcesses, format!(
                "{single_user} of the processes had fewer than two users, so nothing could cross there"
            )));
        }
    }
    gaps
}

fn of_requests(model: &Model) -> Vec<(GapCode, String)> {
    let coverage = &model.coverage;
    let mut gaps = Vec::new();
    let unfollowed = model.requests.ended().saturating_sub(model.followed_count());
    if unfollowed > 0 && !model.header.is_client_view() {
        let (requests, share) = (count(unfollowed, "request"), percent(model.attributed_share()));
        gaps.push((GapCode::SampledProbes, format!(
            "{requests} not followed throughout ({share} were): their Math.random calls are unknown"
        )));
    }
    if coverage.unsure_draws > 0 {
        let calls = count(coverage.unsure_draws, "Math.random call");
        gaps.push((
            GapCode::SampledProbes,
            format!("{calls} for a request that could not be told"),
        ));
    }
    for (&reason, &number) in &coverage.skipped {
        gaps.push((code_of_skipped(reason), skipped(reason, number)));
    }
    if coverage.unread_replies > 0 {
        let requests = count(coverage.unread_replies, "request");
        gaps.push((
            GapCode::UnreadMessages,
            format!("{requests} ended with no reply that could be read"),
        ));
    }
    let retired = model.requests.total() - model.requests.rows().len() as u64;
    if retired > 0 {
        let requests = count(retired, "request");
        gaps.push((GapCode::DroppedHistory, format!("the first {requests} count only in totals")));
    }
    gaps
}

fn all(model: &Model, users: &[UserRow]) -> Vec<(GapCode, String)> {
    let coverage = &model.coverage;
    let mut gaps: Vec<(GapCode, String)> = coverage.notes.iter().cloned().collect();
    gaps.extend(coverage.export.as_ref().and_then(export).map(|text| (GapCode::ExportDrops, text)));
    if model.header.no_probes {
        gaps.push((GapCode::NoProbes, NO_PROBES.into()));
        if model.now_ns < GROWTH_NS {
            gaps.push((GapCode::ShortTrace, TOO_SHORT.into()));
        }
        return gaps;
    }
    if coverage.lost_events() > 0 {
        let (all, wire) = (count(coverage.lost_events(), "event"), coverage.lost_wire);
        let code = if wire > 0 { GapCode::LostEvents } else { GapCode::LostSamples };
        gaps.push((
            code,
            format!("{all} lost, {wire} of them on the wire: the tracer fell behind"),
        ));
    }
    gaps.extend(of_users(model, users));
    gaps.extend(of_each_thread(model));
    if coverage.on_ns(Group::Wire, model.now_ns) < GROWTH_NS && !model.header.is_client_view() {
        gaps.push((GapCode::ShortTrace, TOO_SHORT.into()));
    }
    for (&kind, &number) in &model.facts.dropped {
        gaps.push((kind.code(), dropped(kind, number)));
    }
    gaps.extend(of_requests(model));
    gaps
}

/// All gaps of a trace.
pub fn list(model: &Model, users: &[UserRow], policy: &Policy) -> Vec<Gap> {
    let gap = |(code, text)| Gap { code, text, is_accepted: policy.accept_gaps.contains(&code) };
    all(model, users).into_iter().map(gap).collect()
}
