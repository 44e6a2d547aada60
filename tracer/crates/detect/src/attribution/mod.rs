//! Gives events their requests.

mod contexts;
mod sample;
mod slices;

use crate::wire::{Answer, Seen, Unit};
use contexts::{Context, Contexts};
use hashlink::LinkedHashMap;
use sample::WindowSample;
use skillspy_abi::owner;
use skillspy_event::{Event, Moment, Nanos, Outcome, Reply, Seq, Skip};
use slices::{Clocks, Slice, Slicer};
use std::collections::BTreeMap;

const MAX_HELD_UNITS: usize = 1 << 12;
const MAX_HELD_EVENTS: usize = 1 << 10;

#[derive(Default)]
pub struct Attributor {
    pub contexts: Contexts,
    /// Work done for units that are still arriving, such as a middleware's before the body is read.
    held: LinkedHashMap<Unit, Vec<Event>>,
    skipped: BTreeMap<Skip, u64>,
    pub events: Vec<Event>,
    pub sample: WindowSample,
    slicer: Slicer,
}

impl Attributor {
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
        if let Some(Slice { owner, at_ns, wall_ns, cpu_ns }) =
            self.slicer.switch(self.contexts.of(token), now, is_late)
        {
            self.add(owner, Event::Slice { request: 0, at_ns, wall_ns, cpu_ns });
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
            Seen::Arrived { unit, text, requests } => {
                let sole: Option<Seq> =
                    requests.first().filter(|_| requests.len() == 1).map(|request| request.seq);
                self.contexts.on_arrived(token, unit, text, sole);
                requests
                    .iter()
                    .filter(|request| request.is_route)
                    .for_each(|route| self.contexts.on_route(token, route.seq));
                if let Some(request) = sole.filter(|_| token >= owner::FIRST_TOKEN) {
                    self.sample.on_request(request);
                }
                self.events.extend(requests.into_iter().map(Event::Request));
                let owner = sole.map_or(Context::Nobody, Context::Request);
                self.held
                    .remove(&unit)
                    .into_iter()
                    .flatten()
                    .for_each(|event| self.add(owner, event));
            }
            Seen::Answered(answer) => {
                let owned = self.contexts.on_answered(answer.request, answer.refused);
                self.sample.on_reply(answer.request, owned, at_ns);
                let Answer { request, outcome, status, caller, payload, is_json_rpc, .. } = answer;
                let error = payload.filter(|_| outcome == Outcome::Error && is_json_rpc);
                let error_code = error.and_then(|error| error.get("code")?.source().parse().ok());
                self.events.push(Event::Reply(Reply {
                    request,
                    at_ns,
                    outcome,
                    owned,
                    status,
                    error_code,
                    caller,
                }));
            }
            Seen::Skipped(reason) => *self.skipped.entry(reason).or_default() += 1,
            Seen::UserHint { field, values } => self.events.push(Event::UserHint { field, values }),
            _ => {}
        }
    }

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

    pub fn add(&mut self, owner: Context, mut event: Event) {
        match (self.contexts.by_now(owner), &mut event) {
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
        let has_room = self
            .held
            .get(&unit)
            .map_or(self.held.len() < MAX_HELD_UNITS, |held| held.len() < MAX_HELD_EVENTS);
        if has_room {
            self.held.entry(unit).or_insert_with(Vec::new).push(event);
        } else {
            self.add(Context::Unsure, event);
        }
    }
}
