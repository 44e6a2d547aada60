//! What each command does, what its arguments are, and what it can answer.

use super::{
    keys::Key,
    resp::{Node, Type, Value},
};
use crate::wire::databases::{
    Effect, SlotKind,
    pairs::Weight,
    reader::{Asked, Origin, hash_of},
    values::{Cells, Slots, text},
    words::{Words, is_plain},
};
use rustc_hash::FxHashMap;
use std::sync::{Arc, LazyLock};

/// No command's name is longer, with its module's prefix.
const MAX_VERB_BYTES: usize = 32;

/// What an argument is.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Key,
    /// Of a hash.
    Field,
    Stored,
    /// Any other argument that selects data, such as a range.
    Filter,
    /// An option, a time to live, or a secret.
    Ignored,
}

/// The roles of a command's arguments.
#[derive(Clone, Copy)]
enum Layout {
    /// Those of the first arguments, and those that repeat after them.
    Fixed(&'static [Role], &'static [Role]),
    /// Some arguments, a count of keys, the keys, and the rest, which have this role.
    CountedKeys(usize, Role),
    /// Options, `STREAMS`, some keys, and an id for each.
    Streams,
    /// Options, of which `MATCH` has a pattern of keys.
    Pattern,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Reads,
    Writes,
    Neither,
}

const NO_SLOTS: Layout = Layout::Fixed(&[], &[Role::Ignored]);
const KEY_AND_FILTERS: Layout = Layout::Fixed(&[Role::Key], &[Role::Filter]);

/// A command that takes data out, such as `LPOP`, counts as a read, since that is how data leaves.
const COMMANDS: [(Access, Layout, &str); 23] = {
    use {Access::*, Layout::*, Role::*};
    [
        (Reads, Fixed(&[Key], &[Ignored]), "GET GETEX GETDEL HGETALL HKEYS HVALS HLEN LLEN SCARD"),
        (
            Reads,
            Fixed(&[Key], &[Ignored]),
            "SMEMBERS TTL PTTL TYPE STRLEN LPOP RPOP SPOP KEYS ZCARD",
        ),
        (Reads, Fixed(&[], &[Key]), "MGET EXISTS SINTER SUNION SDIFF PFCOUNT"),
        (Reads, Fixed(&[Key], &[Ignored]), "BLPOP BRPOP BZPOPMIN BZPOPMAX ZPOPMIN ZPOPMAX DUMP"),
        (Reads, Fixed(&[Key, Key], &[Ignored]), "RPOPLPUSH BRPOPLPUSH LMOVE BLMOVE"),
        (Reads, Fixed(&[Key], &[Field]), "HGET HMGET HEXISTS HSTRLEN"),
        (Reads, CountedKeys(1, Filter), "EVAL_RO EVALSHA_RO FCALL_RO"),
        (Reads, CountedKeys(0, Ignored), "LMPOP ZMPOP ZUNION ZINTER ZDIFF"),
        (Reads, CountedKeys(1, Ignored), "BLMPOP BZMPOP"),
        (Reads, Pattern, "SCAN"),
        (Reads, Streams, "XREAD XREADGROUP"),
        (Writes, Fixed(&[Key, Stored], &[Ignored]), "SET SETNX GETSET APPEND PUBLISH SPUBLISH"),
        (Writes, Fixed(&[Key, Ignored, Stored], &[Ignored]), "SETEX PSETEX SETRANGE LSET JSON.SET"),
        (Writes, Fixed(&[], &[Key, Stored]), "MSET MSETNX"),
        (Writes, Fixed(&[Key], &[Field, Stored]), "HSET HMSET HSETNX HINCRBY HINCRBYFLOAT"),
        (Writes, Fixed(&[Key], &[Field]), "HDEL"),
        (
            Writes,
            Fixed(&[], &[Key]),
            "DEL UNLINK RENAME RENAMENX SINTERSTORE SUNIONSTORE SDIFFSTORE",
        ),
        (
            Writes,
            Fixed(&[Key], &[Stored]),
            "LPUSH RPUSH LPUSHX RPUSHX LINSERT SADD ZADD ZINCRBY XADD PFADD GEOADD JSON.MERGE \
             JSON.ARRAPPEND RESTORE SETBIT",
        ),
        (
            Writes,
            KEY_AND_FILTERS,
            "INCR DECR INCRBY DECRBY INCRBYFLOAT SREM ZREM LREM LTRIM XDEL XACK XTRIM JSON.DEL \
             ZREMRANGEBYSCORE ZREMRANGEBYRANK ZREMRANGEBYLEX",
        ),
        (Writes, CountedKeys(1, Stored), "EVAL EVALSHA FCALL"),
        (Neither, Fixed(&[Key], &[Ignored]), "EXPIRE PEXPIRE EXPIREAT PEXPIREAT PERSIST"),
        (
            Neither,
            Fixed(&[], &[Key]),
            "WATCH TOUCH SUBSCRIBE PSUBSCRIBE SSUBSCRIBE UNSUBSCRIBE PUNSUBSCRIBE SUNSUBSCRIBE",
        ),
        (
            Neither,
            NO_SLOTS,
            "AUTH HELLO ACL CONFIG MIGRATE CLIENT CLUSTER SENTINEL PING ECHO INFO QUIT COMMAND TIME \
             SCRIPT FUNCTION MULTI EXEC DISCARD UNWATCH SELECT RESET FLUSHDB FLUSHALL DBSIZE WAIT \
             READONLY READWRITE ASKING ROLE MEMORY OBJECT XGROUP XINFO PUBSUB SLOWLOG DEBUG MODULE",
        ),
    ]
};

static BY_VERB: LazyLock<FxHashMap<&str, (Access, Layout)>> = LazyLock::new(|| {
    let rows = COMMANDS.iter().flat_map(|&(access, layout, verbs)| {
        verbs.split_whitespace().map(move |verb| (verb, (access, layout)))
    });
    rows.collect()
});

pub fn is_verb(word: &[u8]) -> bool {
    word.len() <= MAX_VERB_BYTES
        && word.first().is_some_and(u8::is_ascii_alphabetic)
        && word.iter().all(|letter| letter.is_ascii_alphabetic() || b"._".contains(letter))
}

pub struct Command {
    /// In capitals.
    pub verb: String,
    pub value: Value,
    pub origin: Origin,
}

impl Weight for Command {
    fn weight(&self) -> usize {
        self.value.weight()
    }
}

impl Layout {
    /// The role of each argument, by its index.
    fn roles(self, arguments: &[Node]) -> impl Fn(usize) -> Role {
        let after = |word: &[u8]| {
            let found = arguments.iter().position(|node| node.text.eq_ignore_ascii_case(word));
            found.map_or(arguments.len(), |index| index + 1)
        };
        let keys = match self {
            Self::Fixed(..) => 0..0,
            Self::CountedKeys(before, _) => {
                let count = arguments.get(before).and_then(|count| text(&count.text).parse().ok());
                before + 1..(before + 1).saturating_add(count.unwrap_or(0))
            }
            Self::Streams => after(b"streams")..(after(b"streams") + arguments.len()) / 2,
            Self::Pattern => after(b"match")..after(b"match") + 1,
        };
        move |index| match self {
            Self::Fixed(first, _) if index < first.len() => first[index],
            Self::Fixed(first, repeated) => repeated[(index - first.len()) % repeated.len()],
            _ if keys.contains(&index) => Role::Key,
            Self::CountedKeys(_, rest) if index >= keys.end => rest,
            _ => Role::Ignored,
        }
    }
}

impl Command {
    /// Gives `None` for a value that is no list of strings.
    pub fn new(value: Value, origin: Origin) -> Option<Self> {
        let is_flat = value.nodes[1..].iter().all(|node| node.kind == Type::String);
        if value.kind() != Type::List || value.nodes.len() < 2 || !is_flat {
            return None;
        }
        let verb = if is_verb(value.text(1)) { text(value.text(1)) } else { "other".into() };
        Some(Self { verb: verb.to_ascii_uppercase(), value, origin })
    }

    fn arguments(&self) -> &[Node] {
        &self.value.nodes[2..]
    }

    /// The server confirms each of their channels with a message of its own.
    pub fn is_subscription(&self) -> bool {
        self.verb.ends_with("SUBSCRIBE")
    }

    /// Whether replies stop following commands after it.
    pub fn breaks_order(&self) -> bool {
        matches!(&*self.verb, "MONITOR" | "SYNC" | "PSYNC")
            || (self.verb == "CLIENT" && self.value.text(2).eq_ignore_ascii_case(b"reply"))
    }

    pub fn may_answer(&self, reply: &Value) -> bool {
        use Type::*;
        let kinds: &[Type] = match &*self.verb {
            _ if reply.kind() == Error => return true,
            _ if reply.kind() == Status && reply.text(0) == b"QUEUED" => return true,
            "GET" | "GETEX" | "GETDEL" | "HGET" => &[String, Null],
            "SET" => &[Status, String, Null],
            "SETEX" | "PSETEX" | "MSET" | "HMSET" | "MULTI" | "SELECT" | "WATCH" => &[Status],
            "INCR" | "DECR" | "INCRBY" | "DEL" | "UNLINK" | "EXISTS" | "EXPIRE" | "PEXPIRE"
            | "TTL" | "HSET" | "HDEL" | "SADD" | "SREM" | "LPUSH" | "RPUSH" | "PUBLISH" => {
                &[Number]
            }
            "MGET" | "HMGET" | "HGETALL" | "LRANGE" | "SMEMBERS" | "EXEC" => &[List, Map, Null],
            _ => return true,
        };
        kinds.contains(&reply.kind())
    }

    fn grammar(&self) -> (Access, Layout) {
        // Nearly all other commands, those of modules too, read the key that they start with.
        BY_VERB.get(&*self.verb).copied().unwrap_or((Access::Reads, KEY_AND_FILTERS))
    }

    pub fn asked(&self, words: &Words) -> Asked {
        let (access, layout) = self.grammar();
        let role_of = layout.roles(self.arguments());
        let mut slots = Slots::default();
        let (mut first_shape, mut key_shape) = (None, String::new());
        for (index, argument) in self.arguments().iter().enumerate() {
            let value = String::from_utf8_lossy(&argument.text);
            match role_of(index) {
                Role::Key => {
                    let key = Key::new(&value, words);
                    key.add_slots("", &mut slots);
                    key_shape = key.shape;
                    first_shape.get_or_insert_with(|| key_shape.clone());
                }
                Role::Field => Key::of_field(&value, words)
                    .add_slots(&format!("{key_shape} field "), &mut slots),
                Role::Stored => slots.add(SlotKind::Stored, format!("{key_shape} value"), value),
                Role::Filter => {
                    slots.add(SlotKind::Filter, format!("{key_shape} argument {index}"), value)
                }
                Role::Ignored => {}
            }
        }
        slots.is_cut |= self.value.is_cut;
        let effect = match (&*self.verb, access) {
            ("SELECT", _) => {
                slots.add(SlotKind::Setting, "database", text(self.value.text(2)));
                Effect::Set
            }
            ("RESET", _) => Effect::Reset(None),
            ("MULTI", _) => Effect::Begin,
            ("EXEC" | "DISCARD", _) => Effect::End,
            (_, Access::Reads) => Effect::Read,
            (_, Access::Writes) => Effect::Write,
            (_, Access::Neither) => Effect::Other,
        };
        let shape = first_shape.map_or(self.verb.clone(), |key| format!("{} {key}", self.verb));
        let script = matches!(layout, Layout::CountedKeys(1, _)).then(|| self.value.text(2));
        let statement = hash_of((&shape, script));
        Asked { origin: self.origin, shape: shape.into(), statement, effect, slots }
    }

    /// The values of its reply. What the server says of itself is left out, as it may hold passwords.
    pub fn cells(&self, reply: &[Node]) -> Cells {
        let mut cells = Cells::default();
        if self.grammar().0 == Access::Neither {
            return cells;
        }
        let (no_name, mut name) = (Arc::default(), Arc::default());
        for (index, node) in reply.iter().enumerate() {
            if !matches!(node.kind, Type::String | Type::Number) {
                continue;
            }
            let value = text(&node.text);
            match &*self.verb {
                "HGETALL" if index % 2 == 1 => {
                    name = Arc::from(&*value);
                    // A field that is an id is data too.
                    if !is_plain(&value) || value.contains(|letter: char| letter.is_ascii_digit()) {
                        cells.add(&no_name, value);
                    }
                }
                "HGET" => cells.add(&text(self.value.text(3)).into(), value),
                "HMGET" => cells.add(&text(self.value.text(2 + index)).into(), value),
                _ => cells.add(&name, value),
            }
        }
        cells
    }
}
