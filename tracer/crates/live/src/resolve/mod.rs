//! Turns the kernel's records into observations. All that needs the live target is done here: naming
//! stacks, reading what an access touched, and telling logs from other files.

mod accesses;
mod elsewhere;
mod files;
pub mod stacks;

use crate::{
    probe::{Counters, SAMPLE_PERIOD_NS, Verdicts, records::Record},
    target::Process,
};
use files::Files;
use skillspy_abi::{Header, Parse, Stack, kind};
use skillspy_event::{Event, Location, Nanos};
use skillspy_heap::v8::{Heap, random::Numbers};
use skillspy_observation::{Activity, Observation, Observed, Thread};
use stacks::{Detail, Stacks};
use std::sync::Arc;

pub type Sink<'a> = &'a mut dyn FnMut(Observation);

/// Turns the kernel's records into observations, reading the target where they hold only addresses.
pub struct Resolver {
    /// The monotonic clock when the trace began.
    origin_ns: u64,
    last_ns: Nanos,
    resumed_ns: Nanos,
    lost: Counters,
    stacks: Stacks,
    /// Frames and stacks that the current record is the first to use.
    definitions: Vec<Event>,
    files: Files,
    heap: Heap,
    numbers: Numbers,
    /// The main thread's trace counts what the threads without a trace do.
    is_main: bool,
}

fn sample(seen: &Stack, stack: u32) -> Observed<'static> {
    let skipped = (seen.period_ns / SAMPLE_PERIOD_NS).saturating_sub(1) as u32;
    Observed::Sample { token: seen.header.owner, stack, skipped }
}

fn json_parse(parse: &Parse, prefix: &[u8]) -> Observed<'static> {
    let start = match parse.two_byte {
        0 => prefix.iter().map(|&byte| byte.into()).collect(),
        _ => prefix.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)).collect(),
    };
    Observed::JsonParse {
        token: parse.header.owner,
        parent: parse.parent,
        length: parse.length as usize,
        start,
    }
}

impl Resolver {
    pub fn new(
        origin_ns: u64,
        process: Arc<Process>,
        heap: Heap,
        stacks: Stacks,
        isolate: Option<u64>,
        is_main: bool,
    ) -> Self {
        Self {
            origin_ns,
            last_ns: 0,
            resumed_ns: 0,
            lost: Counters::default(),
            stacks,
            definitions: Vec::new(),
            files: Files::new(process),
            heap,
            numbers: Numbers::new(isolate),
            is_main,
        }
    }

    /// The time of the traced thread's latest record.
    pub fn last_ns(&self) -> Nanos {
        self.last_ns
    }

    /// The lines near the top of the stacks so far, which may become evidence.
    pub fn take_wanted_lines(&mut self) -> Vec<Location> {
        std::mem::take(&mut self.stacks.lines)
    }

    pub fn on_record(
        &mut self,
        header: Header,
        record: Record,
        verdicts: &mut Verdicts,
        out: Sink,
    ) {
        let at_ns = header.at_ns.saturating_sub(self.origin_ns);
        let thread =
            if matches!(record, Record::Elsewhere(_)) { Thread::Worker } else { Thread::Main };
        if thread == Thread::Main {
            let since = |low_bits: u16, known: u64| u64::from(low_bits.wrapping_sub(known as u16));
            let wire = since(header.lost_wire, self.lost.lost_wire);
            self.on_loss(at_ns, wire, since(header.lost_other, self.lost.lost_other), out);
            self.last_ns = at_ns;
        }
        if let Some(queued_ns) = record.queued_ns() {
            out(Observation { thread, at_ns, what: Observed::Queued(queued_ns) });
        }
        let observed = self.resolve(header.owner, record, verdicts, at_ns);
        let is_cut = matches!(header.kind, kind::START_OF_READ | kind::START_OF_WRITE);
        let observed = observed.into_iter().chain(is_cut.then_some(Observed::RestDropped));
        for what in self.definitions.drain(..).map(Observed::Event).chain(observed) {
            out(Observation { thread, at_ns, what });
        }
    }

    /// `None` for a record that only this side has a use for.
    fn resolve<'a>(
        &mut self,
        token: u64,
        record: Record<'a>,
        verdicts: &mut Verdicts,
        at_ns: Nanos,
    ) -> Option<Observed<'a>> {
        Some(match record {
            Record::HttpRead(..)
            | Record::Read(..)
            | Record::Write(..)
            | Record::Closed(_)
            | Record::Http2(..) => {
                let activity = record.activity()?;
                let log = match activity {
                    Activity::Write { fd: fd @ (1 | 2), .. } => self.files.log_at(fd, at_ns),
                    _ => None,
                };
                Observed::Stream { token, activity, log }
            }
            Record::FileWrite(wire, bytes) => {
                let log = self.files.log_at(wire.fd, at_ns);
                verdicts.judge_file(wire.fd, log.is_some(), wire.stream, wire.header.at_ns);
                match log {
                    Some(log) => Observed::LogWrite { log, bytes },
                    None if self.files.is_discarded(wire.fd) => return None,
                    None => Observed::FileWrite,
                }
            }
            Record::Window => Observed::WindowOpened,
            Record::Switch(switch) => {
                Observed::ContextSwitch { token, cpu_ns: switch.cpu_ns, is_late: switch.late != 0 }
            }
            Record::Parse(parse, prefix) => json_parse(&parse, prefix),
            Record::Access(stack, frames) => self.resolve_access(&stack, frames)?,
            Record::Draw(seen, frames) => Observed::Draw {
                token,
                stack: self.stacks.number_draw(&seen, frames, &mut self.definitions),
                number: self.numbers.of_call(&seen.generator, &self.heap),
            },
            Record::Sample(seen, frames) => sample(
                &seen,
                self.stacks.number(&seen, frames, Detail::WithNative, &mut self.definitions),
            ),
            Record::Elsewhere(record) => self.resolve_elsewhere(record, verdicts, at_ns)?,
            Record::FileOpen(wire, path) => {
                self.files.on_open(path, wire.stream, at_ns);
                return None;
            }
            Record::FileClose(wire) => {
                self.files.on_close(wire.fd);
                return None;
            }
            Record::GcPause(pause) => {
                let wall_ns = pause.wall_ns.min(at_ns);
                Observed::Event(Event::GcPause { at_ns: at_ns - wall_ns, wall_ns })
            }
            Record::FullGc => {
                self.stacks.on_full_gc();
                return None;
            }
        })
    }

    /// The ring is empty. A loss that no record has followed shows only in the counters.
    pub fn on_idle(&mut self, at_ns: Nanos, counters: Counters, out: Sink) {
        let wire = counters.lost_wire.saturating_sub(self.lost.lost_wire);
        self.on_loss(at_ns, wire, counters.lost_other.saturating_sub(self.lost.lost_other), out);
    }

    /// Everything before `seen_ns` has been seen, and the probes came back at `resumed_ns`.
    pub fn on_resumption(&mut self, resumed_ns: Nanos, seen_ns: Nanos, out: Sink) {
        if resumed_ns > self.resumed_ns && seen_ns >= resumed_ns {
            self.resumed_ns = resumed_ns;
            self.on_gap(resumed_ns.max(self.last_ns), 0, 0, out);
        }
    }

    fn on_loss(&mut self, at_ns: Nanos, wire: u64, other: u64, out: Sink) {
        if wire > 0 || other > 0 {
            self.lost.lost_wire += wire;
            self.lost.lost_other += other;
            self.on_gap(at_ns, wire, other, out);
        }
    }

    fn on_gap(&mut self, at_ns: Nanos, wire: u64, other: u64, out: Sink) {
        // A full collection, or the opening of a file, may be among what was missed.
        self.stacks.on_full_gc();
        if wire > 0 || other == 0 {
            self.files.start_over();
        }
        let from_ns = std::mem::replace(&mut self.last_ns, at_ns);
        out(Observation::on_main_thread(at_ns, Observed::Gap { from_ns, wire, other }));
    }
}
