//! The parts of the JSON that say who was exposed, what was waited for, and what a fix has changed.

use super::{Finding, SCHEMA, finding, write};
use crate::report::exposures;
use serde::Serialize;
use skillspy_analysis::{
    Analysis,
    diff::Diff,
    model::{Model, RequestRow},
    rules, waits, words,
};
use skillspy_event::{Nanos, Seq};
use std::{
    collections::BTreeSet,
    io::{Result, Write},
    sync::Arc,
};

#[derive(Serialize)]
pub struct Exposure<'a> {
    time: String,
    at_ns: Nanos,
    request: Seq,
    request_id: Option<&'a str>,
    trace_id: Option<&'a str>,
    tool: &'a str,
    reader: &'a str,
    owner: &'a str,
    other_owners: &'a [Arc<str>],
    finding: &'a str,
}

#[derive(Serialize)]
pub struct Summary<'a> {
    count: u64,
    count_is_exact: bool,
    from: String,
    to: String,
    note: String,
    owners: Vec<Owner<'a>>,
}

#[derive(Serialize)]
struct Owner<'a> {
    text: String,
    owner: &'a str,
    readers: BTreeSet<&'a Arc<str>>,
    replies: u64,
    first: String,
    last: String,
}

#[derive(Serialize)]
pub struct Wait {
    on: &'static str,
    target: Option<Arc<str>>,
    start_ns: Nanos,
    end_ns: Nanos,
    #[serde(skip_serializing_if = "Option::is_none")]
    held_by: Option<Seq>,
}

#[derive(Serialize)]
pub struct Tool {
    tool: Arc<str>,
    requests: u64,
    p50_ns: Nanos,
    p99_ns: Nanos,
    slowest: Seq,
    largest_wait: Option<LargestWait>,
}

#[derive(Serialize)]
struct LargestWait {
    on: &'static str,
    target: Option<Arc<str>>,
    total_ns: Nanos,
    longest_ns: Nanos,
}

#[derive(Serialize)]
struct Changes<'a> {
    schema: u32,
    new: Vec<Finding<'a>>,
    fixed: Vec<Finding<'a>>,
    remaining: Vec<Finding<'a>>,
    not_exercised: Vec<Finding<'a>>,
}

fn if_known(target: Arc<str>) -> Option<Arc<str>> {
    (!target.is_empty()).then_some(target)
}

pub fn exposures<'a>(analysis: &'a Analysis) -> Vec<Exposure<'a>> {
    let rows = analysis.wrong_replies.rows.iter().map(|row| Exposure {
        time: words::utc(&analysis.model.header, row.reader.at_ns),
        at_ns: row.reader.at_ns,
        request: row.reader.request,
        request_id: row.ids.request_id.as_deref(),
        trace_id: row.ids.trace_id.as_deref(),
        tool: &row.reader.tool,
        reader: &row.reader.user,
        owner: &row.owner,
        other_owners: &row.other_owners,
        finding: &row.finding,
    });
    rows.collect()
}

pub fn summary<'a>(analysis: &'a Analysis) -> Summary<'a> {
    let (replies, utc) =
        (&analysis.wrong_replies, |at_ns| words::utc(&analysis.model.header, at_ns));
    let owners = replies.by_owner().into_iter().map(|owner| Owner {
        text: exposures::of_owner(&owner),
        owner: owner.user,
        readers: owner.readers,
        replies: owner.replies,
        first: utc(owner.first_ns),
        last: utc(owner.last_ns),
    });
    Summary {
        count: replies.count,
        count_is_exact: replies.count_is_exact,
        from: utc(0),
        to: utc(analysis.model.now_ns),
        note: exposures::note(analysis),
        owners: owners.collect(),
    }
}

pub fn waits(model: &Model, row: &RequestRow) -> Vec<Wait> {
    let waits = waits::of(model, row).into_iter().map(|wait| Wait {
        on: wait.on.name(),
        target: if_known(wait.target),
        start_ns: wait.span.start,
        end_ns: wait.span.end,
        held_by: wait.held_by,
    });
    waits.collect()
}

pub fn latency(model: &Model) -> Vec<Tool> {
    let tools = waits::by_tool(model).into_iter().map(|tool| Tool {
        tool: tool.tool,
        requests: tool.requests,
        p50_ns: tool.p50_ns,
        p99_ns: tool.p99_ns,
        slowest: tool.slowest,
        largest_wait: tool.largest_wait.map(|wait| LargestWait {
            on: wait.on.name(),
            target: if_known(wait.target),
            total_ns: wait.total_ns,
            longest_ns: wait.longest_ns,
        }),
    });
    tools.collect()
}

pub fn diff<'a>(diff: &'a Diff, old: &'a Model, new: &'a Model, out: &mut dyn Write) -> Result<()> {
    let all = |model, list: &[&'a rules::Finding]| {
        list.iter().map(|found| finding(model, found)).collect()
    };
    let with_reasons = diff.not_exercised.iter();
    let changes = Changes {
        schema: SCHEMA,
        new: all(new, &diff.new),
        fixed: all(old, &diff.fixed),
        remaining: all(new, &diff.remaining),
        not_exercised: with_reasons
            .map(|(found, reason)| finding(old, found).with_reason(reason))
            .collect(),
    };
    write(&changes, out)
}
