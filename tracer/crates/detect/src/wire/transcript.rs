//! For tests: feeds a `Wire`, and writes down what it sees, a line each.

use super::{Seen, Traffic, Wire, users::Users};
use skillspy_event::{Seq, fingerprint::Fingerprinter};
use skillspy_observation::Activity;

pub struct Transcript {
    wire: Wire,
    lines: Vec<String>,
    /// The request that the server works for.
    pub context: Option<Seq>,
}

pub fn request(id: u32) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"work","params":{{}}}}"#)
}

pub fn reply(id: u32, result: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{id},"result":"{result}"}}"#)
}

pub fn notification(text: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","method":"note","params":"{text}"}}"#)
}

fn describe(seen: Seen) -> Option<String> {
    if let Some((code, _)) = seen.gap() {
        return Some(format!("gap {}", code.name()));
    }
    let line = match seen {
        Seen::Called { request, .. } => {
            format!("{} is {} of {}", request.seq, request.method, request.caller.user)
        }
        Seen::Answered(answer) => {
            let payload = answer.payload.map(|payload| payload.source()).unwrap_or_default();
            format!("{} ends {:?} {payload}", answer.request, answer.outcome)
        }
        Seen::Input { request, payload } => format!("{request} sends {}", payload.source()),
        Seen::Output { request, payload } => format!("{request} gets {}", payload.source()),
        Seen::Unaddressed(message) => format!("someone gets {}", message.payload.source()),
        Seen::Stray { sent_to, meant_for } => format!("{sent_to} gets the reply of {meant_for}"),
        Seen::Skipped(reason) => format!("skipped {reason:?}"),
        Seen::Outside(bytes) => format!("outside {} bytes", bytes.len()),
        Seen::Upstream(Traffic::Arrived { head: Some(head), text: Ok(text), .. }) => {
            format!("calls {} {}{} {text}", head.method, head.header("host")?, head.target)
        }
        Seen::Upstream(Traffic::Responding { head, .. }) => format!("status {}", head.status),
        Seen::Upstream(Traffic::Sent { text: Ok(text), .. }) => format!("fetches {text}"),
        Seen::Upstream(Traffic::Ended { ending, .. }) => format!("call ends {ending:?}"),
        _ => return None,
    };
    Some(line.trim_end().replace('"', ""))
}

impl Transcript {
    pub fn new() -> Self {
        let wire = Wire::new(Users::new(Vec::new(), Fingerprinter::with_key([0; 32])));
        Self { wire, lines: Vec::new(), context: None }
    }

    pub fn observe(&mut self, activity: Activity) {
        self.wire.observe(activity, 0, self.context, &mut |seen| self.lines.extend(describe(seen)));
    }

    pub fn http_read(&mut self, stream: u64, text: &str) {
        self.observe(Activity::HttpRead { stream, bytes: text.as_bytes() });
    }

    pub fn read(&mut self, stream: u64, bytes: impl AsRef<[u8]>) {
        self.observe(Activity::Read { stream, fd: stream as i64, bytes: bytes.as_ref() });
    }

    pub fn write(&mut self, stream: u64, bytes: impl AsRef<[u8]>) {
        self.observe(Activity::Write { stream, fd: stream as i64, bytes: bytes.as_ref() });
    }

    /// The lines since the last call.
    pub fn take(&mut self) -> Vec<String> {
        std::mem::take(&mut self.lines)
    }
}
