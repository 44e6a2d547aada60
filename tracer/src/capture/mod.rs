//! Joins the kernel's records into redacted events. With `wire`, the only place that has plaintext.

mod owners;
mod slices;
pub mod stacks;

use crate::{
    event::{Event, Moment, Nanos, Reply, Seq, Skip},
    probe::{
        Counters,
        abi::{Header, Switch, owner},
        records::Record,
    },
    wire::{Activity, Seen, Unit, Wire},
};
use hashlink::LinkedHashMap;
use owners::{Owner, Owners};
use slices::{Clocks, Slice, Slicer};
use stacks::{Detail, Stacks};
use std::collections::BTreeMap;

const MAX_HELD_UNITS: usize = 1 << 12;
const MAX_HELD_EVENTS: usize = 1 << 10;

pub struct Capture {
    /// The monotonic clock when the trace began.
    origin_ns: u64,
    last_ns: Nanos,
    lost: Counters,
    wire: Wire,
    stacks: Stacks,
    slicer: Slicer,
    book: Book,
}

/// Gives events their requests.
#[derive(Default)]
struct Book {
    owners: Owners,
    /// Work done for units that are still arriving, such as a middleware's before the body is read.
    held: LinkedHashMap<Unit, Vec<Event>>,
    skipped: BTreeMap<Skip, u64>,
    events: Vec<Event>,
}

impl Capture {
    pub fn new(origin_ns: u64, wire: Wire, stacks: Stacks) -> Self {
        let (lost, slicer, book) = Default::default();
        Self { origin_ns, last_ns: 0, lost, wire, stacks, slicer, book }
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        let skipped = std::mem::take(&mut self.book.skipped).into_iter();
        self.book.events.extend(skipped.map(|(reason, count)| Event::Skipped { reason, count }));
        std::mem::take(&mut self.book.events)
    }

    pub fn on_record(&mut self, header: Header, record: Record) {
        let at_ns = header.at_ns.saturating_sub(self.origin_ns);
        let since = |low_bits: u16, known: u64| u64::from(low_bits.wrapping_sub(known as u16));
        self.on_loss(
            at_ns,
            since(header.lost_wire, self.lost.lost_wire),
            since(header.lost_other, self.lost.lost_other),
        );
        self.last_ns = at_ns;

        let token = header.owner;
        match record {
            Record::HttpRead(wire, bytes) => {
                self.on_wire(Activity::HttpRead { stream: wire.stream, bytes }, token)
            }
            Record::Read(wire, bytes) => {
                self.on_wire(Activity::Read { stream: wire.stream, fd: wire.fd, bytes }, token)
            }
            Record::Write(wire, bytes) => {
                self.on_wire(Activity::Write { stream: wire.stream, fd: wire.fd, bytes }, token)
            }
            Record::Closed(wire) => self.on_wire(Activity::Closed { stream: wire.stream }, token),
            Record::Switch(switch) => self.on_switch(&switch),
            Record::Parse(parse, prefix) => self.book.owners.on_parse(&parse, prefix),
            Record::Draw(stack, frames) => {
                let stack = self.stacks.number(
                    &stack,
                    frames,
                    Detail::CallerScripts,
                    &mut self.book.events,
                );
                self.book.add_moment(Event::Random, token, at_ns, stack);
            }
            Record::Sample(stack, frames) => {
                let stack =
                    self.stacks.number(&stack, frames, Detail::WithNative, &mut self.book.events);
                self.book.add_moment(Event::Sample, token, at_ns, stack);
            }
            Record::FullGc => self.stacks.on_full_gc(),
        }
    }

    /// The ring is empty. A loss that no record has followed shows only in the counters.
    pub fn on_idle(&mut self, at_ns: Nanos, counters: Counters) {
        let wire = counters.lost_wire.saturating_sub(self.lost.lost_wire);
        self.on_loss(at_ns, wire, counters.lost_other.saturating_sub(self.lost.lost_other));
        if counters.other_thread_hits > 0 && self.lost.other_thread_hits == 0 {
            let text = "a Worker thread is at work: its requests, Math.random calls and CPU time are not seen";
            self.book.events.push(Event::BlindSpot { text: text.into() });
        }
        self.lost.other_thread_hits = counters.other_thread_hits;
    }

    fn on_loss(&mut self, at_ns: Nanos, wire: u64, other: u64) {
        if wire == 0 && other == 0 {
            return;
        }
        self.lost.lost_wire += wire;
        self.lost.lost_other += other;
        self.book.events.push(Event::Gap { from_ns: self.last_ns, at_ns, wire, other });
        self.last_ns = at_ns;
        self.slicer.reset();
        self.stacks.on_full_gc();
        self.book.owners.forget_unparsed();
        if wire > 0 {
            self.on_wire(Activity::Gap, owner::NOBODY);
        }
    }

    fn on_wire(&mut self, activity: Activity, token: u64) {
        let (book, at_ns) = (&mut self.book, self.last_ns);
        self.wire.observe(activity, at_ns, &mut |seen| book.on_seen(seen, token, at_ns));
    }

    fn on_switch(&mut self, switch: &Switch) {
        let now = Clocks { wall_ns: self.last_ns, cpu_ns: switch.cpu_ns };
        if switch.header.owner == owner::BETWEEN {
            return self.slicer.pause(now);
        }
        let ended =
            self.slicer.switch(self.book.owners.of(switch.header.owner), now, switch.late != 0);
        if let Some(Slice { owner, at_ns, wall_ns, cpu_ns }) = ended {
            self.book.add(owner, Event::Slice { request: 0, at_ns, wall_ns, cpu_ns });
        }
    }
}

impl Book {
    fn on_seen(&mut self, seen: Seen, token: u64, at_ns: Nanos) {
        match seen {
            Seen::Arriving(unit) => self.owners.on_bytes(token, unit),
            Seen::Arrived { unit, text, requests } => {
                let sole: Option<Seq> =
                    requests.first().filter(|_| requests.len() == 1).map(|request| request.seq);
                self.owners.on_arrived(token, unit, text, sole);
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
                let (request, outcome, caller) = (answer.request, answer.outcome, answer.caller);
                self.events.push(Event::Reply(Reply { request, at_ns, outcome, owned, caller }));
            }
            Seen::Skipped(reason) => *self.skipped.entry(reason).or_default() += 1,
            Seen::UserHint { field, values } => self.events.push(Event::UserHint { field, values }),
        }
    }

    fn add_moment(&mut self, kind: fn(Moment) -> Event, token: u64, at_ns: Nanos, stack: u32) {
        self.add(
            self.owners.of(token),
            kind(Moment { at_ns, request: None, unsure: false, stack }),
        );
    }

    fn add(&mut self, owner: Owner, mut event: Event) {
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
