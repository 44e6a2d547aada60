//! Tells who read a slot while the attribution probes were off, from the count of reads for each write.
//!
//! Where a request that runs alone always reads its value back once, a write that is never read and
//! a later one that is read twice mean that the first writer read the second one's value.

use skillspy_event::{
    Nanos, Seq,
    bounded::{BoundedMap, BoundedQueue},
    facts::RequestRef,
};

const MAX_VERSIONS: usize = 16;
const MAX_READS: usize = 32;
const MAX_STACK_PAIRS: usize = 64;
/// A pair of stacks is trusted once requests that ran alone read back exactly once this many times for
/// each time that they did not, and this many more. Exceptions are allowed since writes can be missed.
const SINGLE_READS_PER_EXCEPTION: u32 = 4;

/// A read of the slot. `reader` is set if its request is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    pub stack: u32,
    pub at_ns: Nanos,
    pub reader: Option<Seq>,
}

/// A write, and the reads that saw its value.
struct Version {
    write: RequestRef,
    hash: u64,
    reads: BoundedQueue<Read, MAX_READS>,
    /// No earlier writer was still in flight.
    began_alone: bool,
    /// The stacks at which its request has been found to read another's value.
    read_elsewhere: Vec<u32>,
}

/// How a request that runs alone reads its value at one place in the code.
#[derive(Default)]
struct ReadCounts {
    once: u32,
    /// A few such are writes that came while the watchpoint was off.
    otherwise: u32,
}

/// The recent writes and reads of one slot.
#[derive(Default)]
pub struct ReaderInference {
    /// The latest write, and earlier ones whose requests were still open then.
    versions: BoundedQueue<Version, MAX_VERSIONS>,
    /// By the stacks of the write and of the read.
    solo_reads: BoundedMap<(Option<u32>, u32), ReadCounts, MAX_STACK_PAIRS>,
}

/// Whether a request was in flight at a time.
pub trait IsOpen: Fn(Seq, Nanos) -> bool {}
impl<T: Fn(Seq, Nanos) -> bool> IsOpen for T {}

impl ReaderInference {
    pub fn forget(&mut self) {
        self.versions.clear();
    }

    pub fn on_write(&mut self, write: Option<&RequestRef>, hash: u64, is_open: &impl IsOpen) {
        let Some(write) = write else { return self.forget() };
        self.learn(write.at_ns, is_open);
        self.versions.retain(|version| is_open(version.write.request, write.at_ns));
        let began_alone = self.versions.is_empty();
        self.versions.push(Version {
            write: write.clone(),
            hash,
            reads: BoundedQueue::default(),
            began_alone,
            read_elsewhere: Vec::new(),
        });
    }

    /// Returns an earlier writer, at the time and place at which it must have read this value.
    pub fn on_read(&mut self, read: Read, hash: u64, is_open: &impl IsOpen) -> Option<RequestRef> {
        let (last, earlier) = self.versions.make_contiguous().split_last_mut()?;
        if last.hash != hash || !last.reads.try_push(read) {
            self.forget();
            return None;
        }
        let counts = self.solo_reads.get(&(last.write.stack, read.stack))?;
        let may_be_writers = |other: &&Read| {
            other.stack == read.stack && other.reader.is_none_or(|seq| seq == last.write.request)
        };
        let is_surplus = last.reads.iter().filter(may_be_writers).count() > 1;
        if !is_surplus || counts.once / SINGLE_READS_PER_EXCEPTION <= counts.otherwise {
            return None;
        }
        let spare = last
            .reads
            .iter_mut()
            .find(|other| other.stack == read.stack && other.reader.is_none())?;
        let victim = earlier.iter_mut().find(|version| {
            version.write.stack == last.write.stack
                && version.write.tool == last.write.tool
                && is_open(version.write.request, spare.at_ns)
                && !version.read_elsewhere.contains(&read.stack)
                && version.reads.iter().all(|earlier| earlier.stack != read.stack)
        })?;
        victim.read_elsewhere.push(read.stack);
        spare.reader = Some(victim.write.request);
        Some(victim.write.at(spare.at_ns, Some(spare.stack)))
    }

    /// Learns from the last version, if its request was alone from its write to its reply.
    fn learn(&mut self, now_ns: Nanos, is_open: &impl IsOpen) {
        let was_alone =
            |version: &&Version| version.began_alone && !is_open(version.write.request, now_ns);
        let Some(version) = self.versions.back().filter(was_alone) else { return };
        for read in version.reads.iter() {
            let key = (version.write.stack, read.stack);
            if let Some(counts) = self.solo_reads.try_get_or_insert_with(key, ReadCounts::default) {
                let is_once = is_open(version.write.request, read.at_ns)
                    && version.reads.iter().filter(|other| other.stack == read.stack).count() == 1;
                let tally = if is_once { &mut counts.once } else { &mut counts.otherwise };
                *tally = tally.saturating_add(1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use skillspy_testing::request_by;

    /// Request `n` is in flight for 100 ns from `n`, and writes `n`.
    fn is_open(request: Seq, at_ns: Nanos) -> bool {
        (request..request + 100).contains(&at_ns)
    }

    fn write(inference: &mut ReaderInference, request: Seq) {
        let write = RequestRef { request, at_ns: request, stack: Some(1), ..request_by("someone") };
        inference.on_write(Some(&write), request, &is_open);
    }

    fn read(inference: &mut ReaderInference, value: Seq, at_ns: Nanos) -> Option<(Seq, Nanos)> {
        let reader = inference.on_read(Read { stack: 2, at_ns, reader: None }, value, &is_open);
        reader.map(|reader| (reader.request, reader.at_ns))
    }

    fn used_to(delays: &[Nanos]) -> ReaderInference {
        let mut inference = ReaderInference::default();
        for request in (1000..6000).step_by(1000) {
            write(&mut inference, request);
            for delay in delays {
                assert_eq!(read(&mut inference, request, request + delay), None);
            }
        }
        inference
    }

    fn overlap(mut inference: ReaderInference) -> [Option<(Seq, Nanos)>; 3] {
        write(&mut inference, 9000);
        write(&mut inference, 9020);
        [9060, 9080, 9090].map(|at_ns| read(&mut inference, 9020, at_ns))
    }

    #[test]
    fn a_surplus_read_goes_once_to_the_writer_that_had_none() {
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
        let mut inference = used_to(&[1]);
        write(&mut inference, 9000);
        read(&mut inference, 9000, 9001);
        write(&mut inference, 9020);
        assert_eq!([9021, 9022].map(|at_ns| read(&mut inference, 9020, at_ns)), [None; 2]);
    }
}
