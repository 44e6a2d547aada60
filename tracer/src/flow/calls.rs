//! The requests of the last seconds, which later evidence is held against.

use super::accesses::Touch;
use crate::event::{Nanos, Seq, facts::Party};
use std::{collections::BTreeMap, sync::Arc};

const MAX_CALLS: usize = 1 << 14;
/// How many of the latest calls a search by user or by id looks at.
const MAX_SEARCHED: usize = 2048;

pub struct Call {
    /// At its first byte.
    pub party: Party,
    pub rpc_id: String,
    /// Its shorter arguments, and a hash of all of them.
    pub arguments: Vec<String>,
    pub arguments_hash: u64,
    pub has_secret: bool,
    pub has_handle_argument: bool,
    /// Its reply is part of the protocol or of a tool's schema.
    pub is_protocol: bool,
    pub session: Option<Arc<str>>,
    pub presented: Vec<Arc<str>>,
    pub touches: Vec<Touch>,
    pub end_ns: Option<Nanos>,
    pub got_reply: bool,
    pub accepted: bool,
    pub reply_hash: u64,
    /// Its reply held the own data of this other user, and no one else's.
    pub got_data_of: Option<Arc<str>>,
}

impl Call {
    pub fn overlaps(&self, from_ns: Nanos, to_ns: Nanos) -> bool {
        self.party.at_ns <= to_ns && self.end_ns.is_none_or(|end_ns| end_ns >= from_ns)
    }

    pub fn is_concurrent_with(&self, other: &Self) -> bool {
        self.overlaps(other.party.at_ns, other.end_ns.unwrap_or(Nanos::MAX))
    }

    pub fn is_same_call_as(&self, other: &Self) -> bool {
        self.party.tool == other.party.tool && self.arguments_hash == other.arguments_hash
    }
}

#[derive(Default)]
pub struct Calls(BTreeMap<Seq, Call>);

impl Calls {
    pub fn add(&mut self, call: Call) {
        if self.0.len() == MAX_CALLS {
            self.0.pop_first();
        }
        self.0.insert(call.party.request, call);
    }

    pub fn get(&self, request: Seq) -> Option<&Call> {
        self.0.get(&request)
    }

    pub fn get_mut(&mut self, request: Seq) -> Option<&mut Call> {
        self.0.get_mut(&request)
    }

    /// Those that were in flight at some time between the two, the latest first.
    pub fn during(&self, from_ns: Nanos, to_ns: Nanos) -> impl Iterator<Item = &Call> {
        let begun = self.0.values().rev().skip_while(move |call| call.party.at_ns > to_ns);
        begun.take(MAX_SEARCHED).filter(move |call| call.overlaps(from_ns, to_ns))
    }

    /// Another user's request that has this one's JSON-RPC id, and is in flight at `at_ns`.
    pub fn namesakes<'a>(&'a self, call: &'a Call, at_ns: Nanos) -> impl Iterator<Item = &'a Call> {
        self.during(at_ns, at_ns)
            .filter(|other| other.rpc_id == call.rpc_id && other.party.user != call.party.user)
    }
}
