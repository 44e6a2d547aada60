//! Everything that a trace could not see, in sentences.

use super::words::{count, duration, percent};
use crate::{
    event::{Delivery, Group, Skip},
    model::{Coverage, Model, UserRow},
};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

const NO_PROBES: &str = "no probes were set, so no request, user or leak between users was seen";
/// Turning groups on and off takes a moment, which is no gap worth a word.
const NEGLIGIBLE_OFF_NS: u64 = 100_000_000;
/// The last traps of a window, and the rounding of its times, are no excess worth a word.
const NEGLIGIBLE_EXCESS: f64 = 1.02;
const MAX_PROCESSES: usize = 32;
const GROWTH_NS: u64 = 20_000_000_000;
const TOO_SHORT: &str = "growth takes 20 s to show, and the trace is shorter";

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
    users.iter().filter(|user| user.calls_mcp).count() as u64
}

/// Data is followed within each process, so only these could have shown a leak.
fn with_two_users(model: &Model) -> BTreeSet<u32> {
    let (mut first_users, mut found) = (FxHashMap::default(), BTreeSet::new());
    for row in model.requests.rows().filter(|row| !row.request.is_route) {
        let user = &row.request.caller.user;
        found.extend(
            (*first_users.entry(row.process).or_insert(user) != user).then_some(row.process),
        );
    }
    found
}

/// `None` while nothing is amiss.
pub fn export(Delivery { sent, dropped, problem }: &Delivery) -> Option<String> {
    let cause = problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default();
    (*dropped > 0).then(|| {
        format!(
            "{dropped} spans and log records were dropped, and {sent} reached the collector{cause}"
        )
    })
}

/// Why the absence of findings would mean nothing.
pub fn too_little_seen(model: &Model, users: &[UserRow]) -> Option<&'static str> {
    let coverage = &model.coverage;
    if model.header.no_probes {
        Some("no probes were set")
    } else if coverage.skipped.contains_key(&Skip::Http2) {
        Some("the server speaks HTTP/2, which is not read")
    } else if callers(users) < 2 {
        Some("fewer than two users were seen")
    } else if model.header.is_merged && with_two_users(model).is_empty() {
        Some("no one process was seen with two users")
    } else if coverage.lost_wire > 0 {
        Some("wire events were lost")
    } else if coverage.pauses > 0 {
        Some("the trace was paused")
    } else {
        coverage
            .skipped
            .keys()
            .any(|&reason| !matches!(reason, Skip::NotMcp | Skip::Partial))
            .then_some("some MCP traffic could not be read")
    }
}

/// What the budget, or a pause, kept the probes from seeing.
fn rationing(model: &Model, coverage: &Coverage, peak_share: Option<f64>) -> Vec<String> {
    let mut spots = Vec::new();
    let wire_ns = coverage.on_ns(Group::Wire, model.now_ns);
    if coverage.pauses > 0 {
        let (pauses, off) =
            (count(coverage.pauses, "time"), duration(model.now_ns.saturating_sub(wire_ns)));
        spots.push(format!("the trace was paused {pauses}, and saw nothing for {off}"));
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
            spots.push(format!(
                "{subject} on for {} of {}: {consequence}",
                duration(on_ns),
                duration(wire_ns)
            ));
        }
    }
    if let Some((peak, budget)) = peak_share.zip(model.header.budget)
        && peak > NEGLIGIBLE_EXCESS * budget
    {
        spots.push(format!(
            "the probes cost {} of a core for 10 s, over the budget of {}: the wire and the samples stay on, and the rest get at least 1%",
            percent(peak),
            percent(budget)
        ));
    }
    spots
}

pub fn list(model: &Model, users: &[UserRow]) -> Vec<String> {
    let coverage = &model.coverage;
    let mut spots: Vec<String> = coverage.notes.iter().cloned().collect();
    spots.extend(coverage.export.as_ref().and_then(export));
    if model.header.no_probes {
        spots.push(NO_PROBES.into());
        spots.extend((model.now_ns < GROWTH_NS).then(|| TOO_SHORT.into()));
        return spots;
    }
    if coverage.lost_events() > 0 {
        let (all, wire) = (count(coverage.lost_events(), "event"), coverage.lost_wire);
        spots.push(format!("{all} lost, {wire} of them on the wire: the tracer fell behind"));
    }
    match callers(users) {
        0 => spots.push("no MCP request was seen".into()),
        1 => spots.push("only one user was seen, so nothing could cross between users".into()),
        _ if users.iter().all(|user| user.is_channel() || !user.calls_mcp) => {
            spots.push(
                "users are told apart only by session or connection: name them with --user-from"
                    .into(),
            );
        }
        _ => {}
    }
    for (field, values) in user_hints(model, users) {
        spots.push(format!(
            "{field} has {values} values and names no user: if it should, use --user-from {field}"
        ));
    }
    let lonely = if model.header.is_merged {
        model.processes().count().saturating_sub(with_two_users(model).len())
    } else {
        0
    };
    spots.extend((lonely > 0).then(|| {
        format!("{lonely} of the processes had fewer than two users, so nothing could cross there")
    }));
    spots.extend(rationing(model, coverage, model.cost.peak_share()));
    for other in model.others.iter().take(MAX_PROCESSES) {
        let own = rationing(model, &other.coverage, other.cost.peak_share());
        spots
            .extend(own.into_iter().map(|spot| format!("in process {}, {spot}", other.target.pid)));
    }
    let wire_ns = coverage.on_ns(Group::Wire, model.now_ns);
    if wire_ns < GROWTH_NS {
        spots.push(TOO_SHORT.into());
    }
    spots.extend(model.facts.dropped.iter().map(|(table, number)| {
        format!("{number} {table} were dropped for lack of room, and are not followed")
    }));
    let unfollowed = model.requests.ended().saturating_sub(model.followed_count());
    if unfollowed > 0 {
        let (requests, share) = (count(unfollowed, "request"), percent(model.attributed_share()));
        spots.push(format!(
            "{requests} not followed throughout ({share} were): their Math.random calls are unknown"
        ));
    }
    if coverage.unsure_draws > 0 {
        spots.push(format!(
            "{} for a request that could not be told",
            count(coverage.unsure_draws, "Math.random call")
        ));
    }
    spots.extend(coverage.skipped.iter().map(|(&reason, &number)| skipped(reason, number)));
    let retired = model.requests.total() - model.requests.rows().len() as u64;
    if retired > 0 {
        spots.push(format!("the first {} count only in totals", count(retired, "request")));
    }

    spots
}
