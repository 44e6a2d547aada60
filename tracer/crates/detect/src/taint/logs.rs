//! Handles and credentials in logs. A line waits, since a handle is often logged before it is issued.

use super::TaintTracker;
use hashlink::LruCache;
use skillspy_event::{
    Nanos,
    facts::{Class, Fact},
    text::decode,
};
use std::{collections::VecDeque, sync::Arc};

const WAIT_NS: Nanos = 1_500_000_000;
const MAX_WAITING_BYTES: usize = 4 << 20;
const LINE_OVERHEAD_BYTES: usize = 64;
const MAX_REMEMBERED: usize = 4096;
const REPEAT_INTERVAL_NS: Nanos = 1_000_000_000;

pub struct Logs {
    waiting: VecDeque<(Nanos, Arc<str>, String)>,
    bytes: usize,
    /// When each user's credential was last told of.
    told: LruCache<Arc<str>, Nanos>,
}

impl Default for Logs {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), bytes: 0, told: LruCache::new(MAX_REMEMBERED) }
    }
}

impl TaintTracker {
    pub fn on_log(&mut self, log: Arc<str>, bytes: &[u8], at_ns: Nanos) {
        let text = decode(bytes).into_owned();
        self.logs.bytes += text.len() + LINE_OVERHEAD_BYTES;
        self.logs.waiting.push_back((at_ns, log, text));
        self.read_logs(0);
    }

    pub(super) fn read_logs(&mut self, now_ns: Nanos) {
        loop {
            let is_full = self.logs.bytes > MAX_WAITING_BYTES;
            let Some((at_ns, log, text)) =
                self.logs.waiting.pop_front_if(|line| is_full || line.0 + WAIT_NS <= now_ns)
            else {
                return;
            };
            self.logs.bytes -= text.len() + LINE_OVERHEAD_BYTES;
            self.find_logged_handles(&text, &log, at_ns);
            for value in self.values.find(&text) {
                let is_news = self
                    .logs
                    .told
                    .get(value.owner())
                    .is_none_or(|told_ns| told_ns + REPEAT_INTERVAL_NS <= at_ns);
                if (value.class == Class::Credential || value.is_exchanged) && is_news {
                    self.logs.told.insert(value.owner().clone(), at_ns);
                    let call = self
                        .calls
                        .during(at_ns, at_ns)
                        .find(|call| call.party.user == *value.owner());
                    let party = call.map_or(&value.latest, |call| &call.party).at(at_ns, None);
                    self.facts.push(Fact::Logged { handle: None, party, log: log.clone() });
                }
            }
        }
    }
}
