//! Holds log lines until the traffic around them has been seen, and finds credentials in them.

use super::{
    calls::Calls,
    values::Values,
    waits::{self, SECOND},
};
use skillspy_event::{
    Nanos,
    bounded::BoundedMap,
    facts::{Class, Fact},
    text::decode,
};
use skillspy_observation::Log;
use std::{collections::VecDeque, sync::Arc};

/// Past this, the oldest lines are read early. None is dropped.
const MAX_WAITING_BYTES: usize = 4 << 20;
const LINE_OVERHEAD_BYTES: usize = 64;
const MAX_USERS: usize = 4096;
/// A server that logs a credential usually does so for every request.
const REPEAT_INTERVAL_NS: Nanos = SECOND;

/// One write to a log.
pub struct LogLine {
    pub log: Log,
    pub text: String,
    pub at_ns: Nanos,
}

/// The lines that have not been read yet.
#[derive(Default)]
pub struct Logs {
    waiting: VecDeque<LogLine>,
    waiting_bytes: usize,
    /// When each user's credential was last reported.
    reported_ns: BoundedMap<Arc<str>, Nanos, MAX_USERS>,
}

impl Logs {
    pub fn add(&mut self, log: Log, bytes: &[u8], at_ns: Nanos) {
        let text = decode(bytes).into_owned();
        self.waiting_bytes += text.len() + LINE_OVERHEAD_BYTES;
        self.waiting.push_back(LogLine { log, text, at_ns });
    }

    pub fn next_due(&mut self, now_ns: Nanos) -> Option<LogLine> {
        let is_full = self.waiting_bytes > MAX_WAITING_BYTES;
        let line = self
            .waiting
            .pop_front_if(|line| is_full || line.at_ns + waits::LOG_LINE_NS <= now_ns)?;
        self.waiting_bytes -= line.text.len() + LINE_OVERHEAD_BYTES;
        Some(line)
    }

    pub fn find_credentials(
        &mut self,
        line: &LogLine,
        values: &Values,
        calls: &Calls,
        facts: &mut Vec<Fact>,
    ) {
        let at_ns = line.at_ns;
        for value in values.find(&line.text) {
            let reported_ns = self.reported_ns.refresh(value.owner());
            let is_due = reported_ns.is_none_or(|last_ns| *last_ns + REPEAT_INTERVAL_NS <= at_ns);
            if (value.class == Class::Credential || value.is_exchanged) && is_due {
                self.reported_ns.insert(value.owner().clone(), at_ns);
                let call = calls.during(at_ns, at_ns).find(|call| call.user() == value.owner());
                let by = call.map_or(&value.latest, |call| &call.start).at(at_ns, None);
                facts.push(Fact::Logged { handle: None, by, log: line.log.name().into() });
            }
        }
    }
}
