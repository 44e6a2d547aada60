//! Joins the kernel's records into redacted events. Plaintext goes no further than `wire` and `flow`.

mod accesses;
mod book;
mod files;
mod owners;
mod sample;
mod slices;
pub mod stacks;

use crate::{
    event::{Event, Nanos},
    fingerprint::Fingerprinter,
    flow::{Flow, draws::Draw},
    probe::{
        Counters,
        abi::{Header, Switch, owner},
        records::Record,
    },
    target::Process,
    v8::{Heap, random::next_number},
    wire::{Activity, Seen, Traffic, Wire},
};
use book::Book;
use files::Files;
use slices::{Clocks, Slice, Slicer};
use stacks::{Detail, Stacks};
use std::sync::Arc;

const UNREAD_UPSTREAM: &str =
    "some upstream bodies were compressed or too large, and what they held is not followed";

pub struct Capture {
    /// The monotonic clock when the trace began.
    origin_ns: u64,
    last_ns: Nanos,
    resumed_ns: Nanos,
    lost: Counters,
    wire: Wire,
    stacks: Stacks,
    slicer: Slicer,
    book: Book,
    files: Files,
    heap: Heap,
    fingerprinter: Fingerprinter,
    has_unread_upstream: bool,
    pub flow: Flow,
}

impl Capture {
    pub fn new(
        origin_ns: u64,
        process: Arc<Process>,
        heap: Heap,
        fingerprinter: Fingerprinter,
        wire: Wire,
        stacks: Stacks,
        flow: Flow,
    ) -> Self {
        let (lost, slicer, book) = Default::default();
        let files = Files::new(process);
        Self {
            origin_ns,
            last_ns: 0,
            resumed_ns: 0,
            lost,
            wire,
            stacks,
            slicer,
            book,
            files,
            heap,
            fingerprinter,
            has_unread_upstream: false,
            flow,
        }
    }

    /// Of the latest record.
    pub fn last_ns(&self) -> Nanos {
        self.last_ns
    }

    /// When the first requests of a window had last all ended.
    pub fn sampled_ns(&self) -> Nanos {
        self.book.sample.done_ns
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        for mut fact in self.flow.take_facts() {
            let spots = fact.spots_mut().into_iter();
            self.stacks
                .lines
                .extend(spots.filter_map(|spot| Some((spot.file.clone(), spot.line?))));
            self.book.events.push(Event::Fact(fact));
        }
        self.book.take_events()
    }

    /// The files and lines that the events so far may make evidence of.
    pub fn take_wanted_lines(&mut self) -> Vec<(Arc<str>, u32)> {
        std::mem::take(&mut self.stacks.lines)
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
            Record::FileOpen(wire, path) => self.files.on_open(path, wire.stream, at_ns),
            Record::FileClose(wire) => self.files.on_close(wire.fd),
            Record::Window => {
                self.slicer.reset();
                self.book.start_window();
            }
            Record::FileWrite(wire, bytes) => {
                if let Some(log) = self.files.log_at(wire.fd, at_ns) {
                    self.flow.on_log(log.into(), bytes, at_ns);
                }
            }
            Record::Access(stack, frames) => _ = self.on_access(&stack, frames),
            Record::Draw(seen, frames) => {
                let stack = self.stacks.number_draw(&seen, frames, &mut self.book.events);
                self.book.add_moment(Event::Random, &seen, at_ns, stack);
                if let Some(number) = next_number(&seen.generator, self.heap.layout.doubles) {
                    self.flow.draws.add(Draw { number, stack, at_ns });
                }
            }
            Record::Sample(seen, frames) => {
                let stack =
                    self.stacks.number(&seen, frames, Detail::WithNative, &mut self.book.events);
                self.book.add_moment(Event::Sample, &seen, at_ns, stack);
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

    /// Everything before `seen_ns` has been seen, and the probes came back at `resumed_ns`.
    pub fn on_resumption(&mut self, resumed_ns: Nanos, seen_ns: Nanos) {
        if resumed_ns > self.resumed_ns && seen_ns >= resumed_ns {
            self.resumed_ns = resumed_ns;
            self.on_gap(resumed_ns.max(self.last_ns), 0, 0);
        }
    }

    fn on_loss(&mut self, at_ns: Nanos, wire: u64, other: u64) {
        if wire > 0 || other > 0 {
            self.lost.lost_wire += wire;
            self.lost.lost_other += other;
            self.on_gap(at_ns, wire, other);
        }
    }

    fn on_gap(&mut self, at_ns: Nanos, wire: u64, other: u64) {
        self.book.events.push(Event::Gap { from_ns: self.last_ns, at_ns, wire, other });
        self.slicer.reset();
        self.stacks.on_full_gc();
        self.book.owners.forget_unparsed();
        self.flow.forget_accesses();
        let from_ns = std::mem::replace(&mut self.last_ns, at_ns);
        if wire > 0 || other == 0 {
            self.flow.start_over(from_ns, at_ns);
            self.on_wire(Activity::Gap, owner::NOBODY);
            self.files.start_over();
        }
    }

    fn on_wire(&mut self, activity: Activity, token: u64) {
        let Self { wire, book, flow, files, fingerprinter, .. } = self;
        let (at_ns, mut is_unread) = (self.last_ns, false);
        wire.observe(activity, at_ns, &mut |seen| {
            if let Seen::Printed { fd, bytes } = seen
                && let Some(log) = files.log_at(fd, at_ns)
            {
                flow.on_log(log.into(), bytes, at_ns);
            }
            flow.on_seen(&seen, || book.request_of(token), at_ns, fingerprinter);
            is_unread |= matches!(
                seen,
                Seen::Upstream(
                    Traffic::Arrived { text: Err(_), .. } | Traffic::Sent { text: Err(_), .. }
                )
            );
            book.on_seen(seen, token, at_ns);
        });
        if is_unread && !std::mem::replace(&mut self.has_unread_upstream, true) {
            self.book.events.push(Event::BlindSpot { text: UNREAD_UPSTREAM.into() });
        }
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
