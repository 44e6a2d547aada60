//! Gives events their requests.

use super::{
    owners::{Owner, Owners},
    sample::Sample,
};
use crate::{
    event::{Event, Moment, Nanos, Outcome, Reply, Seq, Skip},
    probe::{
        SAMPLE_PERIOD_NS,
        abi::{Stack, owner},
    },
    wire::{Answer, Seen, Unit},
};
use hashlink::LinkedHashMap;
use std::collections::BTreeMap;

const MAX_HELD_UNITS: usize = 1 << 12;
const MAX_HELD_EVENTS: usize = 1 << 10;

#[derive(Default)]
pub struct Book {
    pub owners: Owners,
    /// Work done for units that are still arriving, such as a middleware's before the body is read.
    held: LinkedHashMap<Unit, Vec<Event>>,
    skipped: BTreeMap<Skip, u64>,
    pub events: Vec<Event>,
    pub sample: Sample,
}

impl Book {
    pub fn take_events(&mut self) -> Vec<Event> {
        let skipped = std::mem::take(&mut self.skipped).into_iter();
        self.events.extend(skipped.map(|(reason, count)| Event::Skipped { reason, count }));
        std::mem::take(&mut self.events)
    }

    pub fn start_window(&mut self) {
        self.owners.forget_unparsed();
        self.sample.start_over();
    }

    pub fn request_of(&self, token: u64) -> Option<Seq> {
        match self.owners.of(token) {
            Owner::Request(seq) => Some(seq),
            _ => None,
        }
    }

    pub fn on_seen(&mut self, seen: Seen, token: u64, at_ns: Nanos) {
        match seen {
            Seen::Arriving(unit) => self.owners.on_bytes(token, unit),
            Seen::Arrived { unit, text, requests } => {
                let sole: Option<Seq> =
                    requests.first().filter(|_| requests.len() == 1).map(|request| request.seq);
                self.owners.on_arrived(token, unit, text, sole);
                requests
                    .iter()
                    .filter(|request| request.is_route)
                    .for_each(|route| self.owners.on_route(token, route.seq));
                if let Some(request) = sole.filter(|_| token >= owner::FIRST_TOKEN) {
                    self.sample.on_request(request);
                }
                self.events.extend(requests.into_iter().map(Event::Request));
                let owner = sole.map_or(Owner::Nobody, Owner::Request);
                self.held
                    .remove(&unit)
                    .into_iter()
                    .flatten()
                    .for_each(|event| self.add(owner, event));
            }
            Seen::Answered(answer) => {
                let owned = self.owners.on_answered(answer.request, answer.refused);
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
        seen: &Stack,
        at_ns: Nanos,
        stack: u32,
    ) {
        let (token, skipped) =
            (seen.header.owner, (seen.period_ns / SAMPLE_PERIOD_NS).saturating_sub(1) as u32);
        let unwatched = token == owner::UNWATCHED;
        self.add(
            self.owners.of(token),
            kind(Moment { at_ns, request: None, unsure: false, unwatched, skipped, stack }),
        );
    }

    pub fn add(&mut self, owner: Owner, mut event: Event) {
        match (self.owners.by_now(owner), &mut event) {
            (Owner::Arriving(unit), _) => return self.hold(unit, event),
            (Owner::Request(seq), Event::Slice { request, .. }) => *request = seq,
            (_, Event::Slice { .. }) => return,
            (Owner::Request(seq), Event::Random(moment) | Event::Sample(moment)) => {
                moment.request = Some(seq)
            }
            (Owner::Unsure, Event::Random(moment) | Event::Sample(moment)) => moment.unsure = true,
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
            self.add(Owner::Unsure, event);
        }
    }
}
