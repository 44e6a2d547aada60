//! Tests on bytes that are written here, and on those of real clients in `fuzz/seeds/databases`.

mod any_bytes;
mod clients;
mod mongodb;
mod mysql;
mod postgres;
mod redis;
mod sql;

use super::*;

/// One process's traffic, and what was read in it.
struct Trace {
    databases: Databases,
    stream: u64,
    at_ns: Nanos,
    calls: Vec<DatabaseCall>,
    gaps: Vec<&'static str>,
    most_buffered: usize,
}

impl Trace {
    /// The probes have only just come on.
    fn fresh() -> Self {
        let mut databases = Databases::default();
        databases.advance(0, &mut |_| {});
        Self { databases, stream: 1, at_ns: 0, calls: vec![], gaps: vec![], most_buffered: 0 }
    }

    fn idle() -> Self {
        Self { at_ns: IDLE_AFTER_NS, ..Self::fresh() }
    }

    fn observe(&mut self, activity: Activity) -> bool {
        let is_claimed =
            self.databases.observe(activity, self.at_ns, None, &mut |seen| match seen {
                Seen::Database(call) => self.calls.push(call),
                other => self.gaps.extend(other.gap().map(|(_, text)| text)),
            });
        self.most_buffered = self.most_buffered.max(self.databases.buffered());
        is_claimed
    }

    fn write(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        self.observe(Activity::Write { stream: self.stream, fd: -1, bytes: bytes.as_ref() })
    }

    fn read(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        self.observe(Activity::Read { stream: self.stream, fd: -1, bytes: bytes.as_ref() })
    }

    fn close(&mut self) {
        self.observe(Activity::Closed { stream: self.stream });
    }

    /// A second passes.
    fn wait(&mut self) {
        self.at_ns += 1_000_000_000;
        self.observe(Activity::Closed { stream: u64::MAX });
    }

    fn lines(&self) -> Vec<String> {
        self.calls.iter().map(line).collect()
    }

    fn has_only_gap(&self, reason: Unreadable) -> bool {
        !self.gaps.is_empty() && self.gaps.iter().all(|&text| reason.gap().gap().unwrap().1 == text)
    }
}

/// `=` marks a filter, `:=` a stored value and `~` a setting.
fn slots_in_words(slots: &[Slot]) -> String {
    let words = slots.iter().map(|Slot { kind, name, value }| match kind {
        SlotKind::Filter => format!("{name}={value}"),
        SlotKind::Stored => format!("{name}:={value}"),
        SlotKind::Setting => format!("{name}~{value}"),
    });
    words.collect::<Vec<_>>().join(", ")
}

fn outcome(call: &DatabaseCall) -> String {
    if call.failed { "failed".into() } else { format!("{:?}", call.effect) }
}

fn line(call: &DatabaseCall) -> String {
    let effect = outcome(call);
    let reply: Vec<&str> = call.reply.iter().map(|cell| &*cell.text).collect();
    format!("{} {effect} [{}] {}", call.shape, slots_in_words(&call.slots), reply.join(","))
        .trim()
        .into()
}

#[test]
fn other_protocols_are_left_alone() {
    let others: [&[u8]; 7] = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"\x00\x00\x05\x00\x01\x00\x00\x00\x03hello",
        b"\x81\x05hello",
        b"PUB orders 5\r\nhello\r\n",
        b"QUIT\r\n",
        b"* OK IMAP ready\r\n",
        b"{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"ping\"}\n",
    ];
    let mut trace = Trace::idle();
    for bytes in others {
        assert!(!trace.write(bytes) && !trace.read(bytes), "{}", bytes.escape_ascii());
    }
    assert!(trace.gaps.is_empty());
}

#[test]
fn dates_are_right_around_leap_days() {
    let dates = [0, -1, 11_016, 11_017, 20_088].map(values::date);
    assert_eq!(dates, ["1970-01-01", "1969-12-31", "2000-02-29", "2000-03-01", "2024-12-31"]);
    assert_eq!(values::timestamp(1_700_000_000_123), "2023-11-14T22:13:20.123Z");
}
