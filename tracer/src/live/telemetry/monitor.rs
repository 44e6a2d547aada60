//! Runs the rules on one trace as it goes on, and reports its requests and findings to telemetry.

use super::{Telemetry, metrics::Meter, otlp::Spans};
use anyhow::Result;
use hashlink::LinkedHashMap;
use rustc_hash::FxHashMap;
use skillspy_analysis::{
    Analysis,
    model::{MIN_STALL_NS, Model},
    policy::Policy,
    rules::{Finding, Severity},
};
use skillspy_event::{Event, Header, Nanos, Request, Seq};
use std::time::{Duration, Instant};

/// An agent holds one model for each process, for days, so each keeps only its latest requests.
const KEPT_REQUESTS: usize = 2048;
/// A request that never gets a reply would otherwise be kept for ever.
const MAX_OPEN_REQUESTS: usize = 1 << 16;
/// Bounds `sample_stacks`. The oldest stack is dropped first.
const MAX_SAMPLE_STACKS: usize = 1 << 12;
/// Bounds `reported`. Further findings are not reported, since they could not be told from repeats.
const MAX_REPORTED: usize = 1 << 12;
/// The rules run no more often than this, which is well within a scrape's interval.
const ANALYSIS_INTERVAL: Duration = Duration::from_secs(1);
/// The next run waits this many times as long as the last one took, so the rules apply 2% of a core.
const IDLE_FACTOR: u32 = 50;
/// A finding that keeps happening is reported again this often.
const REPEAT_NS: Nanos = 60_000_000_000;

/// Later traffic may explain or place a crossing, so it is reported only once it has stood this long.
const HOLD: Duration = Duration::from_secs(2);

/// A finding as it was when it was last reported.
struct Reported {
    severity: Severity,
    count: u64,
    at_ns: Nanos,
}

/// The pipeline's second stage.
pub struct Monitor {
    pub model: Model,
    spans: Option<Spans>,
    meter: Option<Meter>,
    open_requests: LinkedHashMap<Seq, Request>,
    /// Stacks that only CPU samples have used. They enter the model only once evidence refers to
    /// them, since over days they would fill it.
    sample_stacks: LinkedHashMap<u32, Vec<u32>>,
    reported: FxHashMap<(&'static str, String), Reported>,
    /// Since when each crossing that is held back has stood, by the wall clock and by the trace's.
    held: FxHashMap<(&'static str, String), (Instant, Nanos)>,
    next_analysis: Instant,
    has_new_events: bool,
}

impl Monitor {
    pub fn new(telemetry: &Telemetry, header: &Header) -> Result<Self> {
        Ok(Self {
            model: Model::new(header.clone(), KEPT_REQUESTS),
            spans: telemetry.otlp.clone().map(Spans::new).transpose()?,
            meter: telemetry.metrics.clone().map(Meter::new),
            open_requests: LinkedHashMap::new(),
            sample_stacks: LinkedHashMap::new(),
            reported: FxHashMap::default(),
            held: FxHashMap::default(),
            next_analysis: Instant::now(),
            has_new_events: false,
        })
    }

    /// Returns the findings that are new, or more severe than they were.
    pub fn observe(&mut self, events: &[Event], policy: &Policy) -> Vec<Finding> {
        for (index, event) in events.iter().enumerate() {
            match (event, events.get(index + 1)) {
                (Event::Slice { wall_ns, .. }, _) if *wall_ns < MIN_STALL_NS => {}
                (Event::Sample(_) | Event::WorkerSample(_), _) => {}
                (Event::Stack { id, frames }, Some(Event::Sample(_) | Event::WorkerSample(_))) => {
                    self.sample_stacks.insert(*id, frames.clone());
                    if self.sample_stacks.len() > MAX_SAMPLE_STACKS {
                        self.sample_stacks.pop_front();
                    }
                }
                _ => self.apply(event.clone()),
            }
        }
        self.has_new_events |= !events.is_empty();
        let is_due = (self.has_new_events || !self.held.is_empty())
            && (Instant::now() >= self.next_analysis || self.model.end.is_some());
        if is_due { self.analyze(policy) } else { Vec::new() }
    }

    /// When the oldest of the findings that are held back appeared.
    pub fn held_since_ns(&self) -> Option<Nanos> {
        self.held.values().map(|since| since.1).min()
    }

    fn apply(&mut self, mut event: Event) {
        let mut stacks = Vec::new();
        match &mut event {
            Event::Request(request) => {
                if let Some(spans) = &mut self.spans {
                    spans.on_request(request);
                }
                self.open_requests.insert(request.seq, request.clone());
                if self.open_requests.len() > MAX_OPEN_REQUESTS {
                    self.open_requests.pop_front();
                }
            }
            Event::Reply(reply) => {
                if let Some(request) = self.open_requests.remove(&reply.request) {
                    if let Some(spans) = &mut self.spans {
                        spans.on_reply(&self.model, &request, reply);
                    }
                    if let Some(meter) = &self.meter {
                        meter.on_reply(&self.model, &request, reply);
                    }
                }
            }
            Event::Call(call) => {
                if let Some(spans) = &mut self.spans {
                    spans.on_call(&self.model, call);
                }
            }
            Event::Random(moment) => stacks.push(moment.stack),
            Event::Fact(fact) => {
                fact.hide_values();
                stacks.extend(fact.requests_mut().into_iter().filter_map(|by| by.stack));
            }
            _ => {}
        }
        if let Some(meter) = &self.meter {
            meter.on_event(&self.model, &event);
        }
        for (id, frames) in stacks.into_iter().filter_map(|id| self.sample_stacks.remove_entry(&id))
        {
            self.model.apply(Event::Stack { id, frames });
        }
        let ended = if let Event::Reply(reply) = &event { Some(reply.request) } else { None };
        self.model.apply(event);
        if let Some((spans, seq)) = self.spans.as_mut().zip(ended) {
            spans.on_ended(&self.model, seq);
        }
    }

    fn analyze(&mut self, policy: &Policy) -> Vec<Finding> {
        let started = Instant::now();
        let model = &self.model;
        let mut analysis = Analysis::of(model, policy);
        let earlier = std::mem::take(&mut self.held);
        analysis.findings.retain(|finding| {
            let key = finding.key();
            let since = earlier.get(&key).copied().unwrap_or((started, model.now_ns));
            let has_stood = finding.handovers.is_empty()
                || model.end.is_some()
                || self.reported.contains_key(&key)
                || started >= since.0 + HOLD;
            if !has_stood {
                self.held.insert(key, since);
            }
            has_stood
        });
        let mut new_findings = Vec::new();
        if let Some(meter) = &self.meter {
            meter.publish(&analysis);
        }
        for finding in analysis.findings {
            let key = finding.key();
            let has_room = self.reported.len() < MAX_REPORTED;
            let known = self.reported.get(&key);
            let is_new = known.map_or(has_room, |known| finding.severity > known.severity);
            let is_repeat = known.is_some_and(|known| {
                finding.count > known.count && model.now_ns >= known.at_ns + REPEAT_NS
            });
            if is_new || is_repeat {
                let severity =
                    known.map_or(finding.severity, |known| known.severity.max(finding.severity));
                self.reported
                    .insert(key, Reported { severity, count: finding.count, at_ns: model.now_ns });
                if let Some(spans) = &mut self.spans {
                    spans.on_finding(model, &finding);
                }
            }
            if is_new {
                if let Some(meter) = &self.meter {
                    meter.on_finding(model, &finding);
                }
                new_findings.push(finding);
            }
        }
        self.next_analysis =
            Instant::now() + ANALYSIS_INTERVAL.max(started.elapsed() * IDLE_FACTOR);
        self.has_new_events = false;
        new_findings
    }
}
