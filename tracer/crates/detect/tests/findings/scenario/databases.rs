//! The server's calls to Postgres and Redis, as their bytes.

use super::{Call, Scenario, traffic::SOCKET_FD};
use skillspy_observation::Activity;

/// A pooled connection, which is older than the trace.
#[derive(Clone, Copy)]
pub struct Connection(u64);

fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

impl Scenario {
    pub fn connection(&mut self) -> Connection {
        Connection(self.next_number())
    }

    /// A statement to Postgres, which returns one row with these columns and values, or none.
    pub fn sql(
        &mut self,
        call: Call,
        connection: Connection,
        statement: &str,
        row: &[(&str, &str)],
    ) {
        const TEXT_COLUMN: [u8; 18] =
            [0, 0, 0, 0, 0, 0, 0, 0, 0, 25, 255, 255, 255, 255, 255, 255, 0, 0];
        let count = (row.len() as u16).to_be_bytes().to_vec();
        let (mut description, mut data) = (count.clone(), count);
        for (column, value) in row {
            description.extend([column.as_bytes(), &[0], &TEXT_COLUMN].concat());
            data.extend([&(value.len() as u32).to_be_bytes(), value.as_bytes()].concat());
        }
        let rows = if row.is_empty() {
            Vec::new()
        } else {
            [message(b'T', &description), message(b'D', &data)].concat()
        };
        let verb = statement.split(' ').next().unwrap().to_uppercase();
        let reply =
            [rows, message(b'C', format!("{verb}\0").as_bytes()), message(b'Z', b"I")].concat();
        self.converse(
            call,
            connection,
            &message(b'Q', format!("{statement}\0").as_bytes()),
            &reply,
        );
    }

    /// A command to Redis, which returns this string or nothing.
    pub fn redis(
        &mut self,
        call: Call,
        connection: Connection,
        command: &[&str],
        reply: Option<&str>,
    ) {
        let request = format!(
            "*{}\r\n{}",
            command.len(),
            String::from_iter(command.iter().map(|word| bulk(word)))
        );
        let nothing = if command[0] == "SET" { "+OK\r\n" } else { "$-1\r\n" };
        self.converse(
            call,
            connection,
            request.as_bytes(),
            reply.map_or(nothing.into(), bulk).as_bytes(),
        );
    }

    fn converse(
        &mut self,
        call: Call,
        Connection(stream): Connection,
        request: &[u8],
        reply: &[u8],
    ) {
        self.stream(call.token, Activity::Write { stream, fd: SOCKET_FD, bytes: request });
        self.stream(call.token, Activity::Read { stream, fd: SOCKET_FD, bytes: reply });
    }
}
