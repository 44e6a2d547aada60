//! The traffic of database connections, through their readers.

use skillspy_detect::wire::{Seen, databases::Databases};
use skillspy_event::Nanos;
use skillspy_observation::Activity;

/// Short enough that the first connections of an input are joined as busy ones.
const STEP_NS: Nanos = 20_000_000;

/// Each piece starts with what happens, its stream, and two bytes of length. Returns how many calls
/// were read.
pub fn databases(mut input: &[u8]) -> usize {
    let mut databases = Databases::default();
    databases.learn_literals("order:\n:profile:\nvisits_\nnews");
    let (mut at_ns, mut calls) = (0, 0);
    let mut take = |seen: Seen| {
        if let Seen::Database(call) = seen {
            assert!(call.shape.bytes().all(|byte| matches!(byte, b' '..=b'~')), "{:?}", call.shape);
            calls += 1;
        }
    };
    while let [what, stream, high, low, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min(u16::from_be_bytes([*high, *low]).into()));
        let (stream, fd) = (u64::from(stream % 8), -1);
        let activity = match what {
            b'W' => Activity::Write { stream, fd, bytes },
            b'C' => Activity::Closed { stream },
            b'G' => Activity::Gap,
            _ => Activity::Read { stream, fd, bytes },
        };
        at_ns += STEP_NS;
        databases.observe(activity, at_ns, None, &mut take);
    }
    for stream in 0..8 {
        databases.observe(Activity::Closed { stream }, at_ns, None, &mut take);
    }
    assert_eq!(
        databases.buffered(),
        0,
        "bytes are still counted after all connections have closed"
    );
    calls
}
