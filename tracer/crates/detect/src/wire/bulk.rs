//! Finds the streams that carry much data in no protocol that is read, so that the probes can leave it out.

use skillspy_event::{Nanos, bounded::BoundedMap};
use skillspy_observation::{Activity, Feedback};

/// A stream is bulk once this much has gone in one direction, and no protocol has claimed any of it.
const BULK_BYTES: usize = 256 << 10;
const MAX_STREAMS: usize = 1024;

#[derive(Default)]
struct Run {
    is_write: bool,
    bytes: usize,
    is_dropped: bool,
}

/// The streams whose latest bytes were not claimed.
#[derive(Default)]
pub struct BulkStreams(BoundedMap<u64, Run, MAX_STREAMS>);

impl BulkStreams {
    /// Takes each activity, and gives a new verdict on its stream if there is one.
    pub fn observe(
        &mut self,
        activity: Activity,
        is_claimed: bool,
        at_ns: Nanos,
    ) -> Option<Feedback> {
        let (stream, is_write, bytes) = match activity {
            // Stdio is the transport or a log.
            Activity::Read { fd: 0..=2, .. } | Activity::Write { fd: 0..=2, .. } => return None,
            Activity::Read { stream, bytes, .. } => (stream, false, bytes),
            Activity::Write { stream, bytes, .. } => (stream, true, bytes),
            Activity::Closed { stream } => return self.0.remove(&stream).and(None),
            _ => return None,
        };
        if is_claimed {
            let was_dropped = self.0.remove(&stream)?.is_dropped;
            return was_dropped.then_some(Feedback::Stream { stream, is_wanted: true, at_ns });
        }
        let run = self.0.get_or_insert_with(stream, Run::default);
        run.bytes = bytes.len() + if run.is_write == is_write { run.bytes } else { 0 };
        run.is_write = is_write;
        // The verdict is repeated while bytes keep coming, since the kernel side may have lost it.
        (run.bytes >= BULK_BYTES).then(|| {
            (run.bytes, run.is_dropped) = (0, true);
            Feedback::Stream { stream, is_wanted: false, at_ns }
        })
    }
}

#[test]
fn a_stream_is_dropped_after_much_in_one_direction_and_wanted_again_once_it_is_claimed() {
    let (mut streams, bytes) = (BulkStreams::default(), &[0; BULK_BYTES / 2][..]);
    let mut verdict = |activity, is_claimed| match streams.observe(activity, is_claimed, 0) {
        Some(Feedback::Stream { is_wanted, .. }) => Some(is_wanted),
        _ => None,
    };
    let (read, write, log) = (
        Activity::Read { stream: 8, fd: 20, bytes },
        Activity::Write { stream: 8, fd: 20, bytes },
        Activity::Write { stream: 16, fd: 1, bytes },
    );
    assert_eq!([read, write, log, log].map(|activity| verdict(activity, false)), [None; 4]);
    assert_eq!(verdict(write, false), Some(false));
    assert_eq!([verdict(write, true), verdict(write, true)], [Some(true), None]);
}
