//! Attribution: gives each event the request that the main thread worked for. `docs/owners.md` explains
//! the method.

mod contexts;
mod sample;
mod slices;

use crate::wire::{Answer, Seen, Unit};
use contexts::{Context, Contexts, Source};
use sample::WindowSample;
use skillspy_abi::owner;
use skillspy_event::{
    Event, Moment, Nanos, Outcome, Reply, Request, Seq, Skip, bounded::BoundedMap,
};
use slices::{Clocks, Slice, Slicer};
use std::collections::BTreeMap;

const MAX_HELD_UNITS: usize = 1 << 12;
const MAX_HELD_EVENTS: usize = 1 << 10;

/// Attributes events, and keeps all events in order until they are taken.
#[derive(Default)]
pub struct Attributor {
    contexts: Contexts,
    /// Work done for units that are still arriving, such as a middleware's before the body is read.
    held: BoundedMap<Unit, Vec<Event>, MAX_HELD_UNITS>,
    skipped: BTreeMap<Skip, u64>,
    events: Vec<Event>,
    sample: WindowSample,
    slicer: Slicer,
}

impl Attributor {
    /// Adds an event that needs no request.
    pub fn push(&mut self, event: Event) {
        self.events.push(event);
    }

    /// When the first requests of a window had last all ended.
    pub fn window_sampled_ns(&self) -> Nanos {
        self.sample.done_ns()
    }

    pub fn on_parse(&mut self, token: u64, parent: u64, length: usize, start: &[u16]) {
        self.contexts.on_parse(token, parent, length, start);
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        let skipped = std::mem::take(&mut self.skipped).into_iter();
        self.events.extend(skipped.map(|(reason, count)| Event::Skipped { reason, count }));
        std::mem::take(&mut self.events)
    }

    pub fn start_window(&mut self) {
        self.contexts.forget_unparsed();
        self.sample.start_over();
        self.slicer.reset();
    }

    pub fn on_gap(&mut self) {
        self.slicer.reset();
        self.contexts.forget_unparsed();
    }

    pub fn on_switch(&mut self, token: u64, wall_ns: Nanos, cpu_ns: Nanos, is_late: bool) {
        let now = Clocks { wall_ns, cpu_ns };
        if token == owner::BETWEEN {
            return self.slicer.pause(now);
        }
        if let Some(Slice { context, at_ns, wall_ns, cpu_ns }) =
            self.slicer.switch(self.contexts.of(token), now, is_late)
        {
            self.add(context, Event::Slice { request: 0, at_ns, wall_ns, cpu_ns });
        }
    }

    pub fn request_of(&self, token: u64) -> Option<Seq> {
        match self.contexts.of(token) {
            Context::Request(seq) => Some(seq),
            _ => None,
        }
    }

    pub fn on_seen(&mut self, seen: Seen, token: u64, at_ns: Nanos) {
        match seen {
            Seen::Arriving(unit) => self.contexts.on_bytes(token, unit),
            Seen::Arrived { unit, text, requests, is_on_socket } => {
                let source = if is_on_socket { Source::Socket } else { Source::Read(token) };
                self.on_arrived(source, unit, text, requests)
            }
            Seen::Answered(answer) => self.on_answer(answer, at_ns),
            Seen::Skipped(reason) => *self.skipped.entry(reason).or_default() += 1,
            Seen::UserHint { field, values } => self.events.push(Event::UserHint { field, values }),
            _ => {}
        }
    }

    /// Adds a sample or a call of `Math.random`. `kind` makes the event.
    pub fn add_moment(
        &mut self,
        kind: fn(Moment) -> Event,
        token: u64,
        at_ns: Nanos,
        stack: u32,
        skipped: u32,
    ) {
        let unwatched = token == owner::UNWATCHED;
        self.add(
            self.contexts.of(token),
            kind(Moment { at_ns, request: None, unsure: false, unwatched, skipped, stack }),
        );
    }

    fn add(&mut self, context: Context, mut event: Event) {
        match (self.contexts.resolve(context), &mut event) {
            (Context::Arriving(unit), _) => return self.hold(unit, event),
            (Context::Request(seq), Event::Slice { request, .. }) => *request = seq,
            (_, Event::Slice { .. }) => return,
            (Context::Request(seq), Event::Random(moment) | Event::Sample(moment)) => {
                moment.request = Some(seq)
            }
            (Context::Unsure, Event::Random(moment) | Event::Sample(moment)) => {
                moment.unsure = true
            }
            _ => {}
        }
        self.events.push(event);
    }

    fn hold(&mut self, unit: Unit, event: Event) {
        match self.held.try_get_or_insert_with(unit, Vec::new) {
            Some(held) if held.len() < MAX_HELD_EVENTS => held.push(event),
            _ => self.add(Context::Unsure, event),
        }
    }

    fn on_arrived(&mut self, source: Source, unit: Unit, text: &str, requests: Vec<Request>) {
        // The members of a batch share one parse, so their work cannot be told apart.
        let sole = if let [request] = &requests[..] { Some(request.seq) } else { None };
        self.contexts.on_arrived(source, unit, text, sole);
        let token = if let Source::Read(token) = source { token } else { owner::NOBODY };
        for route in requests.iter().filter(|request| request.is_route) {
            self.contexts.on_route(token, route.seq);
        }
        if let Some(request) = sole
            && token >= owner::FIRST_TOKEN
        {
            self.sample.on_request(request);
        }
        self.events.extend(requests.into_iter().map(Event::Request));
        let context = sole.map_or(Context::Nobody, Context::Request);
        for event in self.held.remove(&unit).unwrap_or_default() {
            self.add(context, event);
        }
    }

    fn on_answer(&mut self, answer: Answer, at_ns: Nanos) {
        let Answer { request, outcome, refused, status, caller, payload, is_json_rpc, .. } = answer;
        let is_attributed = self.contexts.on_answered(request, refused);
        self.sample.on_reply(request, is_attributed, at_ns);
        let error = if outcome == Outcome::Error && is_json_rpc { payload } else { None };
        self.events.push(Event::Reply(Reply {
            request,
            at_ns,
            outcome,
            owned: is_attributed,
            status,
            error_code: error.and_then(|error| error.get("code")?.source().parse().ok()),
            request_id: answer.request_id,
            caller,
        }));
    }
}
