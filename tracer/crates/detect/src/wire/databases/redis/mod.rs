//! Redis, and servers that speak its protocol, such as Valkey.

mod commands;
mod keys;
mod resp;

use super::{
    Kind,
    cursor::Cursor,
    pairs::{Pairs, ReplyTo, Weight},
    reader::{Answered, Join, Outlet, Reader, Unreadable},
    values::{Cells, Slots, text},
};
use commands::{Command, is_verb};
use keys::Key;
use resp::{Node, Parser, Type, Value};
use skillspy_event::{Nanos, calls::Protocol};
use std::{collections::VecDeque, sync::Arc};

pub const KIND: Kind = Kind {
    protocol: Protocol::Redis,
    starts_request: |bytes| bytes.starts_with(b"*") && first_word(bytes).is_some_and(is_verb),
    starts_push: |bytes| {
        matches!(bytes, [b'*' | b'>', ..]) && first_word(bytes).is_some_and(is_message)
    },
    new_reader: || Box::<Redis>::default(),
};

/// The first string of the list that these bytes start with.
fn first_word(bytes: &[u8]) -> Option<&[u8]> {
    let number = |digits: &[u8]| str::from_utf8(digits).ok()?.parse::<usize>().ok();
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
    let mut line = || lines.next()?.strip_suffix(b"\r\n");
    number(line()?.get(1..)?)?;
    let length = number(line()?.strip_prefix(b"$")?)?;
    line().filter(|word| word.len() == length)
}

fn is_message(word: &[u8]) -> bool {
    matches!(word, b"message" | b"smessage" | b"pmessage")
}

struct Reply {
    value: Value,
    at_ns: Nanos,
}

impl Weight for Reply {
    fn weight(&self) -> usize {
        self.value.weight()
    }
}

impl ReplyTo<Command> for Reply {
    fn fits(&self, command: &Command) -> bool {
        command.may_answer(&self.value)
    }
}

/// Commands that wait for something other than the next reply. They count towards `buffered`.
#[derive(Default)]
struct Parked {
    commands: VecDeque<Command>,
    weight: usize,
}

impl Parked {
    fn push(&mut self, command: Command) {
        self.weight += command.weight();
        self.commands.push_back(command);
    }

    fn pop_if(&mut self, is_due: impl FnOnce(&mut Command) -> bool) -> Option<Command> {
        self.commands.pop_front_if(is_due).inspect(|command| self.weight -= command.weight())
    }
}

#[derive(Default)]
struct Redis {
    from_client: Parser,
    from_server: Parser,
    pairs: Pairs<Command, Reply>,
    /// Those of a transaction, until its `EXEC`.
    queued: Parked,
    /// Until their first channel is confirmed.
    subscriptions: Parked,
    /// RESP2 sends messages as plain lists, so only this tells them from replies.
    is_subscribed: bool,
}

/// `reply` is empty where it was cut off.
fn send(command: &Command, reply: &[Node], is_cut: bool, at_ns: Nanos, out: &mut Outlet) {
    let mut cells = command.cells(reply);
    cells.is_cut |= is_cut;
    let failed = reply.first().is_some_and(|first| first.kind == Type::Error);
    out.send(command.asked(out.words), Answered { at_ns, cells, failed });
}

fn send_failed(commands: impl IntoIterator<Item = Command>, at_ns: Nanos, out: &mut Outlet) {
    for command in commands {
        out.send(command.asked(out.words), Answered::failed_at(at_ns));
    }
}

fn send_message(message: &Value, out: &mut Outlet) {
    // A message for a pattern has that before its channel.
    let channel_index = if message.text(1) == b"pmessage" { 3 } else { 2 };
    let channel = text(message.text(channel_index));
    let key = Key::new(&channel, out.words);
    let (mut slots, mut cells) = (Slots::default(), Cells::default());
    key.add_slots("", &mut slots);
    cells.add(&Arc::default(), text(message.text(channel_index + 1)));
    cells.is_cut |= message.is_cut;
    out.send_pushed(format!("MESSAGE {}", key.shape).into(), slots, cells);
}

impl Redis {
    fn on_value(&mut self, value: Value, out: &mut Outlet) -> Result<(), Unreadable> {
        let (word, at_ns) = (value.text(1), out.now.at_ns);
        let is_expecting = !self.subscriptions.commands.is_empty();
        let may_be_pushed = value.kind() == Type::List
            && (self.is_subscribed || is_expecting || !self.pairs.is_waiting());
        let is_pushed = value.kind() == Type::Push;
        if (is_pushed || may_be_pushed) && is_message(word) {
            self.is_subscribed = !is_pushed;
            send_message(&value, out);
        } else if (is_pushed || may_be_pushed) && word.ends_with(b"subscribe") {
            self.is_subscribed = !is_pushed && value.text(3) != b"0";
            let is_confirmed = |command: &mut Command| {
                command.verb.as_bytes().eq_ignore_ascii_case(word)
                    && [value.text(2), b""].contains(&command.value.text(2))
            };
            if let Some(command) = self.subscriptions.pop_if(is_confirmed) {
                send(&command, &[], false, at_ns, out);
            }
        } else if value.kind() == Type::Error && is_expecting && !self.pairs.is_waiting() {
            send_failed(self.subscriptions.pop_if(|_| true), at_ns, out);
        } else if !is_pushed {
            self.pairs.add_reply(Reply { value, at_ns }, at_ns)?;
            self.read_pairs(out);
        }
        Ok(())
    }

    fn read_pairs(&mut self, out: &mut Outlet) {
        while let Some((command, Reply { value, at_ns })) = self.pairs.next() {
            if value.kind() == Type::Status && value.text(0) == b"QUEUED" {
                self.queued.push(command);
                continue;
            }
            if matches!(&*command.verb, "EXEC" | "DISCARD" | "RESET") {
                self.end_transaction(&value, at_ns, out);
            }
            self.is_subscribed &= command.verb != "RESET";
            send(&command, &value.nodes, value.is_cut, at_ns, out);
        }
    }

    /// Gives each queued command its item of the reply to `EXEC`.
    fn end_transaction(&mut self, reply: &Value, at_ns: Nanos, out: &mut Outlet) {
        let queued = std::mem::take(&mut self.queued).commands;
        // The first commands are missing if the connection was joined inside the transaction.
        let Some(unseen) = reply.nodes[0].length.checked_sub(queued.len()) else {
            return send_failed(queued, at_ns, out);
        };
        let mut items = reply.nodes[1..].chunk_by(|_, next| next.depth > 1).skip(unseen).peekable();
        for command in queued {
            let item = items.next().unwrap_or_default();
            send(&command, item, reply.is_cut && items.peek().is_none(), at_ns, out);
        }
    }
}

impl Reader for Redis {
    fn client_sent(&mut self, bytes: &[u8], out: &mut Outlet) -> Result<(), Unreadable> {
        let mut input = Cursor(bytes);
        while let Some(value) = self.from_client.next(&mut input)? {
            let command = Command::new(value, out.now).ok_or(Unreadable::Malformed)?;
            if command.breaks_order() {
                return Err(Unreadable::OutOfStep);
            } else if command.is_subscription() {
                self.subscriptions.push(command);
            } else {
                self.pairs.add_request(command)?;
            }
        }
        Ok(())
    }

    fn server_sent(&mut self, bytes: &[u8], out: &mut Outlet) -> Result<(), Unreadable> {
        let mut input = Cursor(bytes);
        while let Some(value) =
            self.from_server.next(&mut input).map_err(|why| self.pairs.explain(why))?
        {
            self.on_value(value, out)?;
        }
        Ok(())
    }

    fn restart(&mut self, join: Join) {
        *self = Self { pairs: Pairs::new(join), ..Self::default() };
    }

    fn settle(&mut self, out: &mut Outlet) -> Result<bool, Unreadable> {
        let is_settled = self.pairs.settle(out.now.at_ns);
        self.read_pairs(out);
        Ok(is_settled)
    }

    fn close(&mut self, out: &mut Outlet) -> Result<(), Unreadable> {
        self.pairs.settle_now();
        self.read_pairs(out);
        let queued = std::mem::take(&mut self.queued).commands;
        let waiting = std::iter::from_fn(|| self.pairs.next_unanswered());
        send_failed(queued.into_iter().chain(waiting), out.now.at_ns, out);
        self.from_server.finish()
    }

    fn buffered(&self) -> usize {
        let parsers = self.from_client.buffered() + self.from_server.buffered();
        parsers + self.pairs.buffered() + self.queued.weight + self.subscriptions.weight
    }
}
