//! A reply that goes out where none with its id is due.
//!
//! Clients number their requests alike, so the id alone proves little. A reply is put down to another
//! client's request only if it cannot be for one of the receiver's own.

use super::{
    Calls, Channel, MAX_SEARCHED, Now, Pending, Role,
    clients::{Anchor, Party},
    others::{Other, RESPONSE},
};
use crate::wire::{Seen, rpc::Id, streams::Unit};
use rustc_hash::FxBuildHasher;
use skillspy_event::{Outcome, bounded::BoundedMap};
use skillspy_observation::json::Json;
use std::hash::BuildHasher;

/// Replies that are written to several streams follow each other at once.
const MAX_ANSWERED: usize = 1 << 12;
/// A reply may come much later than its request was given up.
const MAX_UNANSWERED: usize = 1 << 14;

/// A request that has had its reply.
struct Answered {
    request: Anchor,
    reply_hash: u64,
}

/// The requests that have ended on channels that outlive them.
#[derive(Default)]
pub struct EndedRequests {
    answered: BoundedMap<(Channel, Id), Answered, MAX_ANSWERED>,
    /// Those that were cancelled or cut off, or that failed. Their result may still come.
    unanswered: BoundedMap<(Channel, Id), Anchor, MAX_UNANSWERED>,
}

fn hash(payload: Json) -> u64 {
    FxBuildHasher.hash_one(payload.source())
}

impl EndedRequests {
    pub(super) fn add(
        &mut self,
        channel: Channel,
        pending: &Pending,
        reply: Option<(Outcome, Json)>,
    ) {
        let Some(id) = pending.id.clone() else { return };
        let (key, request) = ((channel, id), pending.anchor());
        match reply {
            Some((outcome, payload)) if outcome != Outcome::Error => {
                self.answered.insert(key, Answered { request, reply_hash: hash(payload) });
            }
            _ => _ = self.unanswered.insert(key, request),
        }
    }
}

impl Calls {
    pub(super) fn read_undue_reply(
        &mut self,
        unit: Option<Unit>,
        id: &Id,
        payload: Json,
        now: Now,
        out: &mut dyn FnMut(Seen),
    ) {
        let message = Other { method: RESPONSE, id: None, payload };
        let Some((unit, exchange)) = unit.and_then(|unit| Some((unit, self.exchanges.get(&unit)?)))
        else {
            // Behind a gateway, it is for a request that was cancelled or is older than the trace.
            if !self.stdio.is_shared {
                self.read_output(None, message, now, out);
            }
            return;
        };
        let key = (exchange.lasting_channel(unit), id.clone());
        let receiver = self.receiver_of(Some(unit), message, now);
        let has_open_request = self.pending.contains_key(&Channel::Response(unit));
        let late = self.ended.unanswered.get(&key);
        let meant_for = match exchange.role {
            Role::Messages if has_open_request => self.open_elsewhere(&key.0, id, now),
            _ if late.is_some() => None,
            Role::SessionStream | Role::Socket | Role::Orphan(_) => {
                let has_seen_all = exchange.is_seen_from_start && !self.has_skipped_request;
                self.find_asker(&key, hash(payload), has_seen_all, now)
            }
            _ => None,
        };
        let row = self.row(Some(unit), RESPONSE, now);
        let is_receiver = |anchor: &&Anchor| receiver.user() == Some(&anchor.identity.caller.user);
        if let Some(asker) = meant_for.as_ref().filter(|asker| !is_receiver(asker))
            && receiver.user().is_some()
        {
            self.with_request(receiver, row, out, |sent_to, out| {
                out(Seen::Stray { sent_to, meant_for: asker.seq })
            });
        } else if let Some(asker) = late.filter(is_receiver) {
            self.with_request(Party::of(asker, self.last_seq), row, out, |request, out| {
                out(Seen::Output { request, payload })
            });
        } else {
            self.read_output(Some(unit), message, now, out);
        }
    }

    /// `has_seen_all` says that the channel has no request which the trace does not know of.
    fn find_asker(
        &self,
        key @ (channel, id): &(Channel, Id),
        reply_hash: u64,
        has_seen_all: bool,
        now: Now,
    ) -> Option<Anchor> {
        let own_hash = self.ended.answered.get(key).map(|own| own.reply_hash);
        // It may be a repeat, or an equal reply to someone else. Only the async context can tell.
        if own_hash == Some(reply_hash) {
            let asker = self.open_elsewhere(channel, id, now);
            return asker.filter(|asker| Some(asker.seq) == now.context);
        }
        let recent = self.ended.answered.iter().rev().take(MAX_SEARCHED);
        let others = recent.filter(|((other, other_id), _)| other != channel && other_id == id);
        let answered_with = |hash: u64| {
            let found = others.clone().find(|(_, answered)| answered.reply_hash == hash);
            found.map(|(_, answered)| answered.request.clone())
        };
        // If all were waiting under one id, all have taken the first reply for their own.
        let asker = (answered_with(reply_hash))
            .or_else(|| self.open_elsewhere(channel, id, now))
            .or_else(|| answered_with(own_hash?))?;
        (has_seen_all || own_hash.is_some() || Some(asker.seq) == now.context).then_some(asker)
    }

    /// An open request with this id. Of several, the one that the main thread works for.
    fn open_elsewhere(&self, here: &Channel, id: &Id, now: Now) -> Option<Anchor> {
        let channels = self.pending.iter().rev().take(MAX_SEARCHED);
        let open =
            channels.filter(|(channel, _)| *channel != here).flat_map(|(_, open)| open.iter());
        let alike = open.filter(|pending| pending.id.as_ref() == Some(id));
        alike.min_by_key(|pending| Some(pending.seq) != now.context).map(Pending::anchor)
    }
}
