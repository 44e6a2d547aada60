//! The trace as Chrome trace JSON, for Perfetto: the main thread, and a group of lanes for each user.

use crate::report::{caveat, findings, stacks::Scope, tables};
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::{Value, json};
use skillspy_analysis::{
    Analysis,
    gaps::Gap,
    model::{Model, RequestRow},
    waits::{self, Wait},
    words::plain,
};
use skillspy_event::{Nanos, Seq, facts::RequestRef};
use std::{
    borrow::Cow,
    collections::BTreeSet,
    io::{Result, Write},
    ops::Range,
};

/// A process and a thread, as the format calls a group and a lane.
type Track = (usize, usize);

const MAIN_THREAD: Track = (1, 1);
/// Further requests of one user overlap in the last lane.
const MAX_LANES: usize = 256;

#[derive(Serialize)]
struct Span<'a, T> {
    ph: &'static str,
    cat: &'static str,
    name: Cow<'a, str>,
    pid: usize,
    tid: usize,
    ts: f64,
    dur: f64,
    args: T,
}

#[derive(Serialize)]
struct Details<'a> {
    request: Seq,
    user: Cow<'a, str>,
    cpu_us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    outcome: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_id: Option<Cow<'a, str>>,
}

struct Trace<'a> {
    model: &'a Model,
    out: &'a mut dyn Write,
    /// Each user's group, and when each of its lanes is free again.
    groups: FxHashMap<&'a str, (usize, Vec<Nanos>)>,
    /// The tracks of the requests that findings name.
    tracks: FxHashMap<Seq, Option<Track>>,
}

/// The track of a process's main thread. Further processes are numbered beyond all users' lanes.
fn main_thread(process: u32) -> Track {
    if process == 0 { MAIN_THREAD } else { (MAIN_THREAD.0, (1 << 30) + process as usize) }
}

fn microseconds(nanos: Nanos) -> f64 {
    nanos as f64 / 1e3
}

pub fn write(analysis: &Analysis, scope: &Scope, out: &mut dyn Write) -> Result<()> {
    let model = analysis.model;
    let notes: Vec<String> = caveat(&model.header)
        .map(str::to_owned)
        .into_iter()
        .chain(analysis.gaps.iter().map(Gap::sentence))
        .collect();
    write!(
        out,
        r#"{{"displayTimeUnit":"ms","otherData":{},"traceEvents":["#,
        json!({ "notes": notes })
    )?;
    let target =
        format!("process {}: {}", model.header.target.pid, plain(&model.header.target.command));
    write!(out, "{}", name("process_name", MAIN_THREAD, &target))?;

    let handovers = analysis.findings.iter().flat_map(|finding| &finding.handovers);
    let evidence = analysis.findings.iter().flat_map(|finding| finding.examples.iter().flatten());
    let requests = handovers.flat_map(|handover| handover.write.iter().chain([&handover.read]));
    let tracks =
        requests.chain(evidence.flat_map(|seen| &seen.by)).map(|by| (by.request, None)).collect();
    let mut trace = Trace { model, out, groups: FxHashMap::default(), tracks };
    trace.add(&name("thread_name", MAIN_THREAD, "main thread"))?;
    for (process, other) in (1..).zip(&model.others) {
        let thread = other.target.worker.map_or("main thread".into(), |id| format!("Worker {id}"));
        let label = format!("{thread} of {}", other.target.pid);
        trace.add(&name("thread_name", main_thread(process), &label))?;
    }
    for row in model.requests.during(*model.focus.start()..*model.focus.end()) {
        if scope.admits(&row.request.caller.user, row.operation()) {
            trace.add_request(row)?;
        }
    }
    trace.add_findings(analysis)?;
    trace.add_sizes()?;
    writeln!(trace.out, "]}}")
}

fn name(kind: &str, (pid, tid): Track, name: &str) -> Value {
    json!({ "ph": "M", "name": kind, "pid": pid, "tid": tid, "args": { "name": name } })
}

impl<'a> Trace<'a> {
    fn add(&mut self, event: &impl Serialize) -> Result<()> {
        self.out.write_all(b",\n")?;
        Ok(serde_json::to_writer(&mut *self.out, event)?)
    }

    fn add_span(
        &mut self,
        cat: &'static str,
        name: &str,
        (pid, tid): Track,
        span: Range<Nanos>,
        args: &Details,
    ) -> Result<()> {
        let (ts, dur) =
            (microseconds(span.start), microseconds(span.end.saturating_sub(span.start)));
        self.add(&Span { ph: "X", cat, name: plain(name), pid, tid, ts, dur, args })
    }

    fn free_lane(&mut self, user: &'a str, span: &Range<Nanos>) -> Result<Track> {
        let next_group = MAIN_THREAD.0 + 1 + self.groups.len();
        let (group, lanes) = self.groups.entry(user).or_insert((next_group, Vec::new()));
        let (group, known) = (*group, lanes.len());
        let lane = lanes
            .iter()
            .position(|&free_ns| free_ns <= span.start)
            .unwrap_or(known.min(MAX_LANES - 1));
        lanes.resize(known.max(lane + 1), 0);
        lanes[lane] = span.end;
        // Perfetto takes a thread's number to be unique among all processes.
        let track = (group, group * MAX_LANES + lane);
        if known == 0 {
            self.add(&name("process_name", track, &plain(user)))?;
        }
        if lane == known {
            self.add(&name("thread_name", track, "requests"))?;
        }
        Ok(track)
    }

    fn add_request(&mut self, row: &'a RequestRow) -> Result<()> {
        let (request, user, span) =
            (row.request.seq, &*row.request.caller.user, row.span(self.model.now_ns));
        let track = self.free_lane(user, &span)?;
        self.tracks.entry(request).and_modify(|known| *known = Some(track));
        let details = |cpu_ns, outcome| Details {
            request,
            user: plain(user),
            cpu_us: microseconds(cpu_ns),
            outcome,
            request_id: outcome.and(row.request.request_id.as_deref()).map(plain),
        };
        self.add_span(
            "request",
            row.operation(),
            track,
            span.clone(),
            &details(row.cpu_ns, Some(tables::outcome(row))),
        )?;
        for run in &row.runs {
            let details = details(run.cpu_ns, None);
            self.add_span(
                "run",
                row.operation(),
                main_thread(row.process),
                run.at_ns..run.end_ns,
                &details,
            )?;
            // In its own lane a slice must nest, also after rounding, and it goes on a little past the reply.
            let inside = run.at_ns.max(span.start.saturating_add(2))
                ..run.end_ns.min(span.end.saturating_sub(2));
            if !inside.is_empty() {
                self.add_span("run", "runs", track, inside, &details)?;
            }
        }
        let waits = waits::of(self.model, row);
        waits
            .iter()
            .enumerate()
            .try_for_each(|(index, wait)| self.add_wait(row, track, index, wait))
    }

    /// Waits may overlap each other and precede their request's span, so they are async slices.
    fn add_wait(
        &mut self,
        row: &RequestRow,
        (pid, tid): Track,
        index: usize,
        wait: &Wait,
    ) -> Result<()> {
        let (request, name) = (row.request.seq, plain(&wait.describe()).into_owned());
        let args = json!({ "request": request, "on": wait.on.name(), "held_by": wait.held_by });
        let id = json!({ "local": format!("{request}.{index}") });
        [("b", wait.span.start), ("e", wait.span.end)].into_iter().try_for_each(|(ph, at_ns)| {
            self.add(&json!({
                "ph": ph, "cat": "wait", "name": name, "id2": id,
                "pid": pid, "tid": tid, "ts": microseconds(at_ns), "args": args,
            }))
        })
    }

    /// Puts an event at the moment of one step of evidence, in its request's lane.
    fn at(&self, by: &RequestRef, mut event: Value) -> Option<Value> {
        let (pid, tid) = (*self.tracks.get(&by.request)?)?;
        let span = self.model.requests.get(by.request)?.span(self.model.now_ns);
        let at_ns = by.at_ns.min(span.end.saturating_sub(4)).max(span.start.saturating_add(4));
        (event["pid"], event["tid"], event["ts"]) =
            (pid.into(), tid.into(), microseconds(at_ns).into());
        Some(event)
    }

    fn add_findings(&mut self, analysis: &Analysis) -> Result<()> {
        let (mut events, mut arrows) = (Vec::new(), BTreeSet::new());
        for finding in &analysis.findings {
            let name = format!("{} at {}", finding.rule.id, plain(&findings::place(finding)));
            for evidence in finding.examples.iter().flatten() {
                let args = json!({ "what": plain(&evidence.what), "severity": finding.severity });
                let mark =
                    json!({ "ph": "i", "s": "t", "cat": "finding", "name": name, "args": args });
                events.extend(evidence.by.as_ref().and_then(|by| self.at(by, mark)));
            }
            for handover in &finding.handovers {
                let Some(write) = &handover.write else { continue };
                let id = arrows.len();
                let end = |by, ph: &str| {
                    self.at(
                        by,
                        json!({ "ph": ph, "bp": "e", "id": id, "cat": "leak", "name": name }),
                    )
                };
                if let (Some(from), Some(to)) = (end(write, "s"), end(&handover.read, "f"))
                    && write.at_ns < handover.read.at_ns
                    && arrows.insert((write.request, handover.read.request))
                {
                    events.extend([from, to]);
                }
            }
        }
        events.iter().try_for_each(|event| self.add(event))
    }

    fn add_sizes(&mut self) -> Result<()> {
        let model = self.model;
        for row in model.state.rows().into_iter().filter(|row| row.history.len() > 1) {
            let name = plain(&skillspy_analysis::words::place(&row.place())).into_owned();
            for &(at_ns, size) in row.history.iter().filter(|point| model.focus.contains(&point.0))
            {
                self.add(&json!({ "ph": "C", "name": name, "pid": MAIN_THREAD.0, "ts": microseconds(at_ns), "args": { "entries": size } }))?;
            }
        }
        Ok(())
    }
}
