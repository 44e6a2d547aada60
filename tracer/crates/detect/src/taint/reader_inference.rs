//! Tells who read a slot while the owner probes were off, from the count of reads for each write.
//!
//! Where a request that runs alone always reads its value back once, a write that is never read and
//! a later one that is read twice mean that the first writer read the second one's value.

use rustc_hash::FxHashMap;
use skillspy_event::{Nanos, Seq, facts::RequestRef};
use std::collections::VecDeque;

const MAX_TURNS: usize = 16;
const MAX_READS: usize = 32;
const MAX_HABITS: usize = 64;
const CONVINCING_TURNS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    pub stack: u32,
    pub at_ns: Nanos,
    pub reader: Option<Seq>,
}

/// A write, and the reads that saw its value.
struct Turn {
    write: RequestRef,
    hash: u64,
    reads: Vec<Read>,
    /// No earlier writer was still in flight.
    began_alone: bool,
    /// Where it has been found to read another's value.
    read_elsewhere: Vec<u32>,
}

/// How a request that runs alone reads its value at one place in the code.
#[derive(Default)]
struct Habit {
    once: u32,
    /// A few such are writes that came while the watchpoint was off.
    otherwise: u32,
}

#[derive(Default)]
pub struct ReaderInference {
    reader_inference: VecDeque<Turn>,
    /// By the stacks of the write and of the read.
    habits: FxHashMap<(Option<u32>, u32), Habit>,
}

/// Whether a request was in flight at a time.
pub trait IsOpen: Fn(Seq, Nanos) -> bool {}
impl<T: Fn(Seq, Nanos) -> bool> IsOpen for T {}

impl ReaderInference {
    pub fn forget(&mut self) {
        self.reader_inference.clear();
    }

    pub fn on_write(&mut self, write: Option<&RequestRef>, hash: u64, is_open: &impl IsOpen) {
        let Some(write) = write else { return self.forget() };
        self.learn(write.at_ns, is_open);
        self.reader_inference.retain(|turn| is_open(turn.write.request, write.at_ns));
        let began_alone = self.reader_inference.is_empty();
        if self.reader_inference.len() == MAX_TURNS {
            self.reader_inference.pop_front();
        }
        let (write, reads, read_elsewhere) = (write.clone(), Vec::new(), Vec::new());
        self.reader_inference.push_back(Turn { write, hash, reads, began_alone, read_elsewhere });
    }

    /// Returns an earlier writer, at the time and place at which it must have read this value.
    pub fn on_read(&mut self, read: Read, hash: u64, is_open: &impl IsOpen) -> Option<RequestRef> {
        let (last, earlier) = self.reader_inference.make_contiguous().split_last_mut()?;
        if last.hash != hash || last.reads.len() == MAX_READS {
            self.forget();
            return None;
        }
        last.reads.push(read);
        let habit = self.habits.get(&(last.write.stack, read.stack))?;
        let may_be_writers = |other: &&Read| {
            other.stack == read.stack && other.reader.is_none_or(|seq| seq == last.write.request)
        };
        let is_surplus = last.reads.iter().filter(may_be_writers).count() > 1;
        if !is_surplus || habit.once / CONVINCING_TURNS <= habit.otherwise {
            return None;
        }
        let spare = last
            .reads
            .iter_mut()
            .find(|other| other.stack == read.stack && other.reader.is_none())?;
        let starved = earlier.iter_mut().find(|turn| {
            turn.write.stack == last.write.stack
                && turn.write.tool == last.write.tool
                && is_open(turn.write.request, spare.at_ns)
                && !turn.read_elsewhere.contains(&read.stack)
                && turn.reads.iter().all(|own| own.stack != read.stack)
        })?;
        starved.read_elsewhere.push(read.stack);
        spare.reader = Some(starved.write.request);
        Some(starved.write.at(spare.at_ns, Some(spare.stack)))
    }

    /// From the last turn, if its request was alone from its write to its reply.
    fn learn(&mut self, now_ns: Nanos, is_open: &impl IsOpen) {
        let was_alone = |turn: &&Turn| turn.began_alone && !is_open(turn.write.request, now_ns);
        let Some(turn) = self.reader_inference.back().filter(was_alone) else { return };
        for read in &turn.reads {
            let key = (turn.write.stack, read.stack);
            if self.habits.len() < MAX_HABITS || self.habits.contains_key(&key) {
                let habit = self.habits.entry(key).or_default();
                let is_once = is_open(turn.write.request, read.at_ns)
                    && turn.reads.iter().filter(|other| other.stack == read.stack).count() == 1;
                let tally = if is_once { &mut habit.once } else { &mut habit.otherwise };
                *tally = tally.saturating_add(1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use skillspy_testing::party;

    /// Request `n` is in flight for 100 ns from `n`, and writes `n`.
    fn is_open(request: Seq, at_ns: Nanos) -> bool {
        (request..request + 100).contains(&at_ns)
    }

    fn write(reader_inference: &mut ReaderInference, request: Seq) {
        let write = RequestRef { request, at_ns: request, stack: Some(1), ..party("someone") };
        reader_inference.on_write(Some(&write), request, &is_open);
    }

    fn read(
        reader_inference: &mut ReaderInference,
        value: Seq,
        at_ns: Nanos,
    ) -> Option<(Seq, Nanos)> {
        let reader =
            reader_inference.on_read(Read { stack: 2, at_ns, reader: None }, value, &is_open);
        reader.map(|party| (party.request, party.at_ns))
    }

    fn used_to(delays: &[Nanos]) -> ReaderInference {
        let mut reader_inference = ReaderInference::default();
        for request in (1000..6000).step_by(1000) {
            write(&mut reader_inference, request);
            delays.iter().for_each(|delay| {
                assert_eq!(read(&mut reader_inference, request, request + delay), None)
            });
        }
        reader_inference
    }

    fn overlap(mut reader_inference: ReaderInference) -> [Option<(Seq, Nanos)>; 3] {
        write(&mut reader_inference, 9000);
        write(&mut reader_inference, 9020);
        [9060, 9080, 9090].map(|at_ns| read(&mut reader_inference, 9020, at_ns))
    }

    #[test]
    fn a_surplus_read_is_the_starved_writers_once() {
        assert_eq!(overlap(used_to(&[60])), [None, Some((9000, 9060)), None]);
    }

    #[test]
    fn reads_that_do_not_go_with_the_writes_accuse_nobody() {
        for delays in [&[][..], &[60, 70], &[500]] {
            assert_eq!(overlap(used_to(delays)), [None; 3], "{delays:?}");
        }
    }

    #[test]
    fn a_writer_that_had_its_own_value_is_not_accused() {
        let mut reader_inference = used_to(&[1]);
        write(&mut reader_inference, 9000);
        read(&mut reader_inference, 9000, 9001);
        write(&mut reader_inference, 9020);
        assert_eq!([9021, 9022].map(|at_ns| read(&mut reader_inference, 9020, at_ns)), [None; 2]);
    }
}
