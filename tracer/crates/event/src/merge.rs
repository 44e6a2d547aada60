//! Makes one stream of the events of several processes, each of which numbers things for itself.

use crate::{Event, Seq, TargetInfo, bounded::BoundedQueue, facts::Fact};
use rustc_hash::FxHashMap;

/// A reference to a request older than this many of its process's becomes 0, which is no request.
const MAX_REQUESTS: usize = 1 << 18;
const MAX_NUMBERS: usize = 1 << 20;
const UNKNOWN: u32 = u32::MAX;
/// Values and handles keep their numbers, with their process above this bit.
const PROCESS_SHIFT: u32 = 44;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Frame,
    Stack,
    Place,
    Issuer,
}

#[derive(Default)]
struct Numbers {
    /// A process's own numbers in order, each with the common one.
    requests: BoundedQueue<(Seq, Seq), MAX_REQUESTS>,
    others: FxHashMap<(Kind, u32), u32>,
}

/// Renumbers the events of each process, so that no two processes share a number.
#[derive(Default)]
pub struct Merger {
    processes: FxHashMap<u32, Numbers>,
    last_process: u32,
    current: u32,
    last_request: Seq,
    /// The next common number of each `Kind`.
    next: [u32; 4],
    /// What `last_request` and `next` were when the second process came, if the first keeps its numbers.
    kept: Option<(Seq, [u32; 4])>,
}

impl Merger {
    /// The first process keeps the numbers that it uses while it is alone. That needs no table, and most
    /// traces never get a second.
    pub fn keeping_first() -> Self {
        Self { kept: Some(Default::default()), ..Self::default() }
    }

    /// Returns its number. The first process is 0, and needs no introduction.
    pub fn introduce(&mut self, target: TargetInfo, out: &mut Vec<Event>) -> u32 {
        out.push(Event::Process(target));
        if self.is_alone() {
            self.kept = Some((self.last_request, self.next));
        }
        self.last_process += 1;
        self.last_process
    }

    pub fn forget(&mut self, process: u32) {
        self.processes.remove(&process);
    }

    pub fn add(&mut self, process: u32, mut event: Event, out: &mut Vec<Event>) {
        if std::mem::replace(&mut self.current, process) != process {
            out.push(Event::In { process });
        }
        match &mut event {
            Event::Request(request) if self.keeps_request(request.seq) => {
                self.last_request = self.last_request.max(request.seq)
            }
            Event::Request(request) => {
                self.last_request += 1;
                let requests = &mut self.processes.entry(process).or_default().requests;
                requests.push((
                    std::mem::replace(&mut request.seq, self.last_request),
                    self.last_request,
                ));
            }
            Event::Reply(reply) => self.request(&mut reply.request),
            Event::Slice { request, .. } => self.request(request),
            Event::Call(call) => {
                if let Some(request) = &mut call.request {
                    self.request(request);
                }
            }
            Event::Frame { id, .. } => self.number(Kind::Frame, id),
            Event::Stack { id, frames } => {
                self.number(Kind::Stack, id);
                frames.iter_mut().for_each(|frame| self.number(Kind::Frame, frame));
            }
            Event::Random(moment) | Event::Sample(moment) | Event::WorkerSample(moment) => {
                if let Some(request) = &mut moment.request {
                    self.request(request);
                }
                self.number(Kind::Stack, &mut moment.stack);
            }
            Event::Place(place) => self.number(Kind::Place, &mut place.id),
            Event::Size { place, .. } | Event::Bytes { place, .. } => {
                self.number(Kind::Place, place)
            }
            Event::Fact(fact) => self.fact(fact),
            Event::Process(_)
            | Event::In { .. }
            | Event::Probes { .. }
            | Event::Cost { .. }
            | Event::GcPause { .. }
            | Event::SourceLine { .. }
            | Event::Memory { .. }
            | Event::MemoryBreakdown(_)
            | Event::HeapHistogram(_)
            | Event::Death { .. }
            | Event::Gap { .. }
            | Event::Skipped { .. }
            | Event::UserHint { .. }
            | Event::BlindSpot { .. }
            | Event::Export(_)
            | Event::Checked(_)
            | Event::End { .. }
            | Event::Unknown => {}
        }
        out.push(event);
    }

    fn fact(&mut self, fact: &mut Fact) {
        for request in fact.requests_mut() {
            self.request(&mut request.request);
            if let Some(stack) = &mut request.stack {
                self.number(Kind::Stack, stack);
            }
        }
        let ids: Vec<&mut u64> = match fact {
            Fact::Crossing(crossing) => crossing
                .holders
                .iter_mut()
                .map(|holder| &mut holder.value)
                .chain([&mut crossing.value])
                .collect(),
            Fact::Exposure(exposure) => vec![&mut exposure.id, &mut exposure.value],
            Fact::Withdrawn { exposure } => vec![exposure],
            Fact::Public { value } | Fact::SampledOut { value, .. } => vec![value],
            Fact::Issuer(issuer) => return self.number(Kind::Issuer, &mut issuer.id),
            Fact::Handle { id, issuer, .. } => {
                self.number(Kind::Issuer, issuer);
                vec![id]
            }
            Fact::Use(used) => vec![&mut used.handle],
            Fact::Ended { handle, .. } => vec![handle],
            Fact::Logged { handle, .. } => handle.iter_mut().collect(),
            Fact::Overwrite(_)
            | Fact::Gathers { .. }
            | Fact::Added { .. }
            | Fact::Personal { .. }
            | Fact::Tenant { .. }
            | Fact::Stray { .. }
            | Fact::Upstream(_)
            | Fact::Dropped { .. }
            | Fact::Unknown => return,
        };
        ids.into_iter().for_each(|id| *id ^= u64::from(self.current) << PROCESS_SHIFT);
    }

    fn is_alone(&self) -> bool {
        self.kept.is_some() && self.last_process == 0
    }

    fn keeps_request(&self, seq: Seq) -> bool {
        self.is_alone() || (self.current == 0 && self.kept.is_some_and(|(last, _)| seq <= last))
    }

    fn request(&mut self, seq: &mut Seq) {
        if self.keeps_request(*seq) {
            return;
        }
        let requests = &self.processes.entry(self.current).or_default().requests;
        *seq =
            requests.binary_search_by_key(seq, |pair| pair.0).map_or(0, |index| requests[index].1);
    }

    fn number(&mut self, kind: Kind, id: &mut u32) {
        if self.is_alone() {
            // `UNKNOWN` wraps around, and so reserves nothing.
            self.next[kind as usize] = self.next[kind as usize].max(id.wrapping_add(1));
            return;
        }
        if self.current == 0 && self.kept.is_some_and(|(_, next)| *id < next[kind as usize]) {
            return;
        }
        let known = &mut self.processes.entry(self.current).or_default().others;
        let next = &mut self.next[kind as usize];
        if *id != UNKNOWN && known.len() < MAX_NUMBERS {
            known
                .entry((kind, *id))
                .or_insert_with(|| std::mem::replace(next, next.saturating_add(1)));
        }
        *id = known.get(&(kind, *id)).copied().unwrap_or(UNKNOWN);
    }
}

#[test]
fn the_first_process_keeps_its_early_numbers_and_no_other_gets_them() {
    let (mut merger, mut out) = (Merger::keeping_first(), Vec::new());
    let stack = |id| Event::Stack { id, frames: vec![id] };
    merger.add(0, stack(5), &mut out);
    let second = merger.introduce(TargetInfo::default(), &mut out);
    for (process, id) in [(second, 5), (0, 5), (0, 6)] {
        merger.add(process, stack(id), &mut out);
    }
    out.retain(|event| matches!(event, Event::Stack { .. }));
    assert_eq!(out, [5, 6, 5, 7].map(stack));
}
