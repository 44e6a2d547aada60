//! The slots of a command, and the values of its reply.

use super::{
    Message,
    bson::{Document, MAX_DEPTH, Value},
};
use crate::wire::databases::{
    Effect, SlotKind,
    reader::{Answered, Asked, Origin, hash_of},
    values::{Slots, text},
    words::{is_plain, shown_name},
};
use skillspy_event::Nanos;

/// A name is made for each value, so a long one would be copied many times.
const MAX_PATH_BYTES: usize = 128;

/// Calls `found` with each value inside, and its path. Operators and positions in arrays are no part
/// of a path. Returns false if it is nested too deep.
fn walk(
    value: Value,
    path: &mut String,
    depth: usize,
    found: &mut dyn FnMut(&str, String),
) -> bool {
    let Some(inner) = value.inside() else {
        if let Some(text) = value.text() {
            found(path, text);
        }
        return true;
    };
    let length = path.len();
    depth < MAX_DEPTH
        && inner.fields().all(|(name, item)| {
            let is_named = matches!(value, Value::Document(_)) && !name.starts_with(b"$");
            if is_named && length + name.len() < MAX_PATH_BYTES {
                path.extend([if length == 0 { "" } else { "." }, &text(name)]);
            }
            let is_whole = walk(item, path, depth + 1, found);
            path.truncate(length);
            is_whole
        })
}

/// Gathers the slots of one command.
struct Gatherer {
    /// As it is shown.
    collection: String,
    slots: Slots,
}

impl Gatherer {
    fn add(&mut self, kind: SlotKind, value: Value) {
        let slots = &mut self.slots;
        let mut found = |path: &str, text: String| slots.add(kind, path, text);
        let is_whole = walk(value, &mut self.collection.clone(), 0, &mut found);
        self.slots.is_cut |= !is_whole;
    }

    /// Takes a field of a command, of one of its operations, or of a stage of its pipeline.
    fn field(&mut self, name: &[u8], value: Value, depth: usize) {
        match name {
            b"filter" | b"query" | b"q" | b"$match" => self.add(SlotKind::Filter, value),
            b"documents" | b"document" | b"u" | b"update" | b"updateMods"
                if value.inside().is_some() =>
            {
                self.add(SlotKind::Stored, value)
            }
            b"limit" | b"skip" | b"$limit" | b"$skip" => {
                if let Some(count) = value.text() {
                    let name =
                        format!("{} {}", self.collection, text(name).trim_start_matches('$'));
                    self.slots.add(SlotKind::Filter, name, count);
                }
            }
            b"updates" | b"deletes" | b"ops" | b"pipeline" | b"$lookup" | b"$unionWith"
            | b"$vectorSearch" => self.operations(value, depth + 1),
            _ => {}
        }
    }

    /// Takes one operation, or an array of them.
    fn operations(&mut self, value: Value, depth: usize) {
        self.slots.is_cut |= depth >= MAX_DEPTH;
        for (name, item) in
            value.inside().filter(|_| depth < MAX_DEPTH).unwrap_or_default().fields()
        {
            match value {
                Value::Array(_) => self.operations(item, depth + 1),
                _ => self.field(name, item, depth),
            }
        }
    }
}

/// Gives `None` for logins, and for the checks that a driver makes by itself.
pub fn asked(message: &Message, origin: Origin) -> Option<Asked> {
    let (verb, target) = message.body.fields().next()?;
    let verb = str::from_utf8(verb).ok().filter(|verb| is_plain(verb)).unwrap_or("other");
    let effect = match verb {
        "hello" | "isMaster" | "ismaster" | "saslStart" | "saslContinue" | "authenticate" => {
            return None;
        }
        "find" | "aggregate" | "count" | "distinct" | "getMore" => Effect::Read,
        "insert" | "update" | "delete" | "findAndModify" | "bulkWrite" => Effect::Write,
        "commitTransaction" | "abortTransaction" => Effect::End,
        // These have no slots, since some of them carry passwords.
        _ => Effect::Other,
    };
    let mut gatherer = Gatherer { collection: String::new(), slots: Slots::default() };
    if matches!(effect, Effect::Read | Effect::Write) {
        if let Value::String(name) = message.body.get("collection").unwrap_or(target) {
            let name = text(name);
            gatherer.collection = shown_name(&name);
            if gatherer.collection != name {
                gatherer.slots.add(SlotKind::Filter, &*gatherer.collection, name);
            }
        }
        if let Some(database) = message.body.get("$db").and_then(Value::text) {
            gatherer.slots.add(SlotKind::Filter, "database", database);
        }
        for (name, value) in message.fields() {
            gatherer.field(name, value, 0);
        }
    }
    let Gatherer { collection, mut slots } = gatherer;
    slots.is_cut |= message.is_cut;
    let shape = format!("{verb} {collection}");
    let mut names: Vec<&str> = slots.items.iter().map(|slot| &*slot.name).collect();
    names.sort_unstable();
    names.dedup();
    let statement = hash_of((&shape, names));
    Some(Asked { origin, shape: shape.trim_end().into(), statement, effect, slots })
}

fn cursor<'a>(reply: &Message<'a>) -> Document<'a> {
    reply.body.get("cursor").and_then(Value::inside).unwrap_or_default()
}

fn cursor_id(id: Option<Value>) -> Option<i64> {
    match id? {
        Value::Integer(id) if id != 0 => Some(id),
        _ => None,
    }
}

/// The cursor that a `getMore` reads.
pub fn continued_cursor(request: &Message) -> Option<i64> {
    cursor_id(request.body.get("getMore"))
}

/// The cursor that has more after this reply.
pub fn open_cursor(reply: &Message) -> Option<i64> {
    cursor_id(cursor(reply).get("id"))
}

pub fn answered(reply: &Message, effect: &Effect, at_ns: Nanos) -> Answered {
    let mut answered = Answered::at(at_ns);
    answered.failed = reply.body.get("writeErrors").is_some()
        || reply.body.get("ok").and_then(Value::text).is_some_and(|ok| ok == "0");
    if !matches!(effect, Effect::Read | Effect::Write) {
        return answered;
    }
    let cells = &mut answered.cells;
    for (name, value) in cursor(reply).fields().chain(reply.body.fields()) {
        if matches!(name, b"firstBatch" | b"nextBatch" | b"value" | b"values" | b"n" | b"upserted")
        {
            let is_whole =
                walk(value, &mut String::new(), 0, &mut |path, text| cells.add(&path.into(), text));
            cells.is_cut |= !is_whole;
        }
    }
    cells.is_cut |= reply.is_cut;
    answered
}
