//! Traffic, through `wire` and `flow`.

use crate::{
    event::Nanos,
    fingerprint::Fingerprinter,
    flow::Flow,
    wire::{Activity, Seen, Wire, users::Users},
};

const SEPARATOR: u8 = b'~';
const STEP_NS: Nanos = 50_000_000;

/// Each piece starts with what happens, and on which stream. Returns how many replies were seen.
pub fn wire(input: &[u8]) -> usize {
    let Ok(fingerprinter) = Fingerprinter::new() else { return 0 };
    let sources =
        ["jwt:org+path:1", "arg:who.name"].iter().filter_map(|source| source.parse().ok());
    let mut wire = Wire::new(Users::new(sources.collect(), fingerprinter.clone()))
        .in_family(Some(Default::default()), None);
    let (mut flow, mut at_ns, mut requests, mut replies) = (Flow::default(), 0, 0, 0);
    for piece in input.split(|&byte| byte == SEPARATOR) {
        let [what, stream, bytes @ ..] = piece else { continue };
        let (stream, fd) = (u64::from(stream % 8), i64::from(stream % 8));
        at_ns += STEP_NS;
        let activity = match what {
            b'R' => Activity::Read { stream, fd, bytes },
            b'W' => Activity::Write { stream, fd, bytes },
            b'C' => Activity::Closed { stream },
            b'G' => {
                flow.start_over(at_ns - STEP_NS, at_ns);
                Activity::Gap
            }
            _ => Activity::HttpRead { stream, bytes },
        };
        wire.observe(activity, at_ns, Some(requests).filter(|_| stream > 3), &mut |seen| {
            flow.on_seen(&seen, || Some(requests), at_ns, &fingerprinter);
            match seen {
                Seen::Called { .. } => requests += 1,
                Seen::Answered(_) => replies += 1,
                Seen::Printed { bytes, .. } => flow.on_log("stderr".into(), bytes, at_ns),
                _ => {}
            }
        });
        flow.advance(at_ns);
    }
    flow.advance(Nanos::MAX);
    assert!(replies <= requests, "a request ended twice");
    replies as usize
}
