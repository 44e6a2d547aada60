//! Joins the kernel's records into redacted events. Plaintext goes no further than `wire` and `flow`.

mod accesses;
mod book;
mod files;
mod owners;
mod sample;
mod slices;
pub mod stacks;

use crate::{
    clock::monotonic_ns,
    event::{Event, Location, Nanos, Skip, gaps::GapCode},
    fingerprint::Fingerprinter,
    flow::{Flow, draws::Draw},
    probe::{
        Counters,
        abi::{Header, Switch, owner},
        records::Record,
    },
    redact::looks_generated,
    state::contents::{Change, Form},
    target::Process,
    v8::{Heap, random::next_number},
    wire::{Activity, Seen, Traffic, Wire},
};
use book::Book;
use files::Files;
use slices::{Clocks, Slice, Slicer};
use stacks::{Detail, Stacks};
use std::{collections::BTreeSet, sync::Arc, thread, time::Duration};

type Note = (GapCode, &'static str);

const UNREAD_UPSTREAM: Note = (
    GapCode::UnreadUpstream,
    "some upstream calls were too large, damaged or made over HTTP/2, and what they held is not followed",
);
const HTTP2: Note = (
    GapCode::Http2,
    "the server answers over HTTP/2, which is not read: those requests are not seen. Trace a replica that is reached over HTTP/1.1",
);
const WEBSOCKET: Note = (
    GapCode::Websocket,
    "the server speaks JSON-RPC over WebSocket, which is not read: those requests are not seen",
);
const WORKER: Note = (
    GapCode::WorkerThreads,
    "a Worker thread is at work: it is sampled and its state is listed, but its requests and Math.random calls are not seen",
);
const WORKER_REQUESTS: Note =
    (GapCode::WorkerRequests, "a Worker thread serves HTTP requests, which are not seen");
const LOST_WORKER_SAMPLES: Note =
    (GapCode::LostSamples, "some samples of Worker threads were lost");
/// A parent's trace that is this far behind has failed, and is not waited for.
const PATIENCE_WITH_PARENT_NS: Nanos = 1_000_000_000;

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
    said: BTreeSet<Note>,
    pub flow: Flow,
}

/// Clients count their requests or give them UUIDs. Some use a session's token.
fn may_be_secret(id: &str) -> bool {
    let is_uuid = id.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    looks_generated(id) && !is_uuid && id.parse::<f64>().is_err()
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
            said: BTreeSet::new(),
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
            self.stacks.lines.extend(spots.map(|spot| spot.location()));
            self.book.events.push(Event::Fact(fact));
        }
        let mut events = self.book.take_events();
        for event in &mut events {
            if let Event::Request(request) = event
                && may_be_secret(&request.rpc_id)
            {
                request.rpc_id = self.fingerprinter.label("id", &request.rpc_id).to_string();
            }
        }
        events
    }

    /// The files and lines that the events so far may make evidence of.
    pub fn take_wanted_lines(&mut self) -> Vec<Location> {
        std::mem::take(&mut self.stacks.lines)
    }

    pub fn on_change(&mut self, change: Change) {
        if let Change::Came(sighting) = &change
            && sighting.form == Form::Source
        {
            self.wire.learn_routes(&sighting.text);
        }
        self.flow.on_change(change);
    }

    pub fn on_record(&mut self, header: Header, record: Record) {
        let at_ns = header.at_ns.saturating_sub(self.origin_ns);
        if let Record::WorkerSample(seen, frames) = &record {
            if let Some(stack) = self.stacks.number_in_worker(seen, frames, &mut self.book.events) {
                self.book.add_moment(Event::WorkerSample, seen, at_ns, stack);
            }
            return;
        }
        let since = |low_bits: u16, known: u64| u64::from(low_bits.wrapping_sub(known as u16));
        self.on_loss(
            at_ns,
            since(header.lost_wire, self.lost.lost_wire),
            since(header.lost_other, self.lost.lost_other),
        );
        self.last_ns = at_ns;

        let token = header.owner;
        match record {
            Record::HttpRead(..) | Record::Read(..) | Record::Write(..) | Record::Closed(_) => {
                record.activity().into_iter().for_each(|activity| self.on_wire(activity, token))
            }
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
            Record::WorkerSample(..) => {}
        }
    }

    /// The ring is empty. A loss that no record has followed shows only in the counters.
    pub fn on_idle(&mut self, at_ns: Nanos, counters: Counters) {
        let wire = counters.lost_wire.saturating_sub(self.lost.lost_wire);
        self.on_loss(at_ns, wire, counters.lost_other.saturating_sub(self.lost.lost_other));
        if counters.other_thread_hits > 0 {
            self.say(WORKER);
        }
        if counters.other_thread_requests > 0 {
            self.say(WORKER_REQUESTS);
        }
        if counters.lost_worker_samples > 0 {
            self.say(LOST_WORKER_SAMPLES);
        }
    }

    pub fn has_seen_workers(&self) -> bool {
        self.said.contains(&WORKER)
    }

    fn say(&mut self, note: Note) {
        if self.said.insert(note) {
            self.book.events.push(Event::blind_spot(note.0, note.1));
        }
    }

    fn await_parent(&self, at_ns: Nanos) {
        while !self.wire.is_ready_for(at_ns)
            && monotonic_ns() < self.origin_ns + at_ns + PATIENCE_WITH_PARENT_NS
        {
            thread::sleep(Duration::from_millis(1));
        }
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
        if let Activity::Read { fd: 0, .. } = activity {
            self.await_parent(self.last_ns);
        }
        let Self { wire, book, flow, files, fingerprinter, .. } = self;
        let (at_ns, mut blind_spot) = (self.last_ns, None);
        wire.observe(activity, at_ns, book.request_of(token), &mut |seen| {
            if let Seen::Printed { fd, bytes } = seen
                && let Some(log) = files.log_at(fd, at_ns)
            {
                flow.on_log(log.into(), bytes, at_ns);
            }
            flow.on_seen(&seen, || book.request_of(token), at_ns, fingerprinter);
            match seen {
                Seen::Skipped(Skip::Http2) => blind_spot = Some(HTTP2),
                Seen::UnreadWebSocket => blind_spot = Some(WEBSOCKET),
                Seen::UnreadUpstream
                | Seen::Upstream(
                    Traffic::Skipped(Skip::TooLarge | Skip::Malformed)
                    | Traffic::Arrived { text: Err(_), .. }
                    | Traffic::Sent { text: Err(_), .. },
                ) => blind_spot = Some(UNREAD_UPSTREAM),
                _ => {}
            }
            book.on_seen(seen, token, at_ns);
        });
        blind_spot.into_iter().for_each(|note| self.say(note));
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
