//! Traffic, through all of detection.

use skillspy_abi::owner;
use skillspy_detect::detector::{Detector, Settings};
use skillspy_event::{Event, Nanos, fingerprint::Fingerprinter};
use skillspy_observation::{Activity, Http2Step, Log, Observation, Observed};

const SEPARATOR: u8 = b'~';
const STEP_NS: Nanos = 50_000_000;

/// Each piece starts with what happens, and on which stream. Returns how many replies were seen.
pub fn wire(input: &[u8]) -> usize {
    let sources =
        ["jwt:org+path:1", "arg:who.name"].iter().filter_map(|source| source.parse().ok());
    let settings =
        Settings { user_from: sources.collect(), has_children: true, ..Settings::default() };
    let mut detector = Detector::new(settings, Fingerprinter::with_key([0; 32]));
    let (mut at_ns, mut token, mut events) = (0, owner::FIRST_TOKEN, Vec::new());
    let mut apply = |at_ns, what| {
        events.extend(detector.apply(Observation::on_main_thread(at_ns, what)).events)
    };
    for piece in input.split(|&byte| byte == SEPARATOR) {
        let [what, stream, bytes @ ..] = piece else { continue };
        let (stream, fd) = (u64::from(stream % 8), i64::from(stream % 8));
        at_ns += STEP_NS;
        let activity = match what {
            b'R' => Activity::Read { stream, fd, bytes },
            b'W' => Activity::Write { stream, fd, bytes },
            b'2' => {
                let [step, id, bytes @ ..] = bytes else { continue };
                let step = Http2Step::ALL[usize::from(*step) % Http2Step::ALL.len()];
                Activity::Http2 { step, object: stream, id: u32::from(id % 8), bytes }
            }
            b'C' => Activity::Closed { stream },
            b'G' => {
                apply(at_ns, Observed::Gap { from_ns: at_ns - STEP_NS, wire: 1, other: 0 });
                continue;
            }
            _ => {
                token += 2;
                Activity::HttpRead { stream, bytes }
            }
        };
        apply(at_ns, Observed::Stream { token, activity, log: Some(Log::Stderr) });
        apply(at_ns, Observed::Tick);
    }
    apply(at_ns, Observed::End);
    let replies = events.iter().filter(|event| matches!(event, Event::Reply(_))).count();
    let requests = events.iter().filter(|event| matches!(event, Event::Request(_))).count();
    assert!(replies <= requests, "a request ended twice");
    replies
}
