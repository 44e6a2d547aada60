//! Judges one trace as it goes on, and reports its requests and its findings.

use super::{Telemetry, metrics::Meter, otlp::Spans};
use anyhow::Result;
use hashlink::LinkedHashMap;
use rustc_hash::FxHashMap;
use skillspy_analysis::{
    Analysis,
    model::Model,
    policy::Policy,
    rules::{Finding, Severity},
};
use skillspy_event::{Event, Header, Nanos, Request, Seq};
use std::time::{Duration, Instant};

const KEPT_REQUESTS: usize = 2048;
const MAX_OPEN: usize = 1 << 16;
const MAX_SHELVED: usize = 1 << 12;
const MAX_REPORTED: usize = 1 << 12;
const INTERVAL: Duration = Duration::from_secs(1);
/// Judging takes at most one part in this many of the time.
const REST_FACTOR: u32 = 50;
/// A finding that keeps happening is reported again this often.
const REPEAT_NS: Nanos = 60_000_000_000;

struct Reported {
    severity: Severity,
    count: u64,
    at_ns: Nanos,
}

pub struct Monitor {
    pub model: Model,
    spans: Option<Spans>,
    meter: Option<Meter>,
    open: LinkedHashMap<Seq, Request>,
    /// Stacks that only samples have had, which over days would crowd out those of evidence.
    shelved: LinkedHashMap<u32, Vec<u32>>,
    reported: FxHashMap<(&'static str, String), Reported>,
    due: Instant,
    has_news: bool,
}

impl Monitor {
    pub fn new(telemetry: &Telemetry, header: &Header) -> Result<Self> {
        Ok(Self {
            model: Model::new(header.clone(), KEPT_REQUESTS),
            spans: telemetry.otlp.clone().map(Spans::new).transpose()?,
            meter: telemetry.metrics.clone().map(Meter::new),
            open: LinkedHashMap::new(),
            shelved: LinkedHashMap::new(),
            reported: FxHashMap::default(),
            due: Instant::now(),
            has_news: false,
        })
    }

    /// Returns the findings that are new, or graver than they were.
    pub fn observe(&mut self, events: &[Event], policy: &Policy) -> Vec<Finding> {
        for (index, event) in events.iter().enumerate() {
            match (event, events.get(index + 1)) {
                (Event::Slice { .. } | Event::Sample(_) | Event::WorkerSample(_), _) => {}
                (Event::Stack { id, frames }, Some(Event::Sample(_) | Event::WorkerSample(_))) => {
                    self.shelved.insert(*id, frames.clone());
                    if self.shelved.len() > MAX_SHELVED {
                        self.shelved.pop_front();
                    }
                }
                _ => self.take(event.clone()),
            }
        }
        self.has_news |= !events.is_empty();
        let is_due = self.has_news && (Instant::now() >= self.due || self.model.end.is_some());
        if is_due { self.judge(policy) } else { Vec::new() }
    }

    fn take(&mut self, mut event: Event) {
        let mut stacks = Vec::new();
        match &mut event {
            Event::Request(request) => {
                self.spans.iter_mut().for_each(|spans| spans.on_request(request));
                self.open.insert(request.seq, request.clone());
                if self.open.len() > MAX_OPEN {
                    self.open.pop_front();
                }
            }
            Event::Reply(reply) => {
                if let Some(request) = self.open.remove(&reply.request) {
                    self.spans
                        .iter_mut()
                        .for_each(|spans| spans.on_reply(&self.model, &request, reply));
                    self.meter
                        .iter()
                        .for_each(|meter| meter.on_reply(&self.model, &request, reply));
                }
            }
            Event::Random(moment) => stacks.push(moment.stack),
            Event::Fact(fact) => {
                fact.hide_values();
                stacks.extend(fact.parties_mut().into_iter().filter_map(|party| party.stack));
            }
            _ => {}
        }
        self.meter.iter().for_each(|meter| meter.on_event(&self.model, &event));
        for (id, frames) in stacks.into_iter().filter_map(|id| self.shelved.remove_entry(&id)) {
            self.model.apply(Event::Stack { id, frames });
        }
        self.model.apply(event);
    }

    fn judge(&mut self, policy: &Policy) -> Vec<Finding> {
        let (started, model) = (Instant::now(), &self.model);
        let (analysis, mut news) = (Analysis::of(model, policy), Vec::new());
        self.meter.iter().for_each(|meter| meter.publish(&analysis));
        for finding in analysis.findings {
            let (key, has_room) = (finding.key(), self.reported.len() < MAX_REPORTED);
            let known = self.reported.get(&key);
            let is_new = known.map_or(has_room, |known| finding.severity > known.severity);
            let is_again = known.is_some_and(|known| {
                finding.count > known.count && model.now_ns >= known.at_ns + REPEAT_NS
            });
            if is_new || is_again {
                let severity =
                    known.map_or(finding.severity, |known| known.severity.max(finding.severity));
                self.reported
                    .insert(key, Reported { severity, count: finding.count, at_ns: model.now_ns });
                self.spans.iter_mut().for_each(|spans| spans.on_finding(model, &finding));
            }
            if is_new {
                self.meter.iter().for_each(|meter| meter.on_finding(model, &finding));
                news.push(finding);
            }
        }
        (self.due, self.has_news) =
            (Instant::now() + INTERVAL.max(started.elapsed() * REST_FACTOR), false);
        news
    }
}
