//! Pairs each JSON-RPC reply with its request. Ids repeat between clients, so the channel decides.

mod replies;
mod requests;

use super::{
    Answer, Seen,
    relay::ForwardedByParent,
    routes::Vocabulary,
    rpc::Id,
    streams::{Traffic, Unit},
    users::Users,
    websocket,
};
use hashlink::LinkedHashMap;
use skillspy_event::{Caller, Outcome, Seq};
use skillspy_observation::identity::Identity;
use std::collections::VecDeque;

const MAX_CHANNELS: usize = 1 << 16;
const MAX_PENDING_PER_CHANNEL: usize = 1 << 14;
const MAX_SEARCHED: usize = 1024;

/// Where a reply is due.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Channel {
    Stdio,
    Response(Unit),
    /// On a session's event stream, as in the older HTTP+SSE transport.
    Session(String),
}

struct Pending {
    seq: Seq,
    /// A plain route has none.
    id: Option<Id>,
    unit: Unit,
    identity: Identity,
    /// Its caller, once the response has given it a session or a cookie.
    renamed: Option<Caller>,
    /// Until it has been passed on to a child.
    digest: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Role {
    #[default]
    Messages,
    /// Plain HTTP, until it is answered.
    Route,
    Answered,
    /// The older transport's event stream, which has all the replies of its session.
    SessionStream,
    /// Its request was not seen. `session` is then a guess, which this many replies have fitted.
    Orphan(u32),
}

#[derive(Default)]
struct Exchange {
    role: Role,
    session: Option<String>,
    is_delete: bool,
    /// From 2026 on, that is how a client cancels.
    cancels_by_closing: bool,
    status: u16,
    is_text: bool,
    is_event_stream: bool,
    handle_headers: Vec<(String, String)>,
    unreadable: bool,
}

pub struct Calls {
    users: Users,
    pub vocabulary: Vocabulary,
    /// Requests may be passed on to children.
    pub reports_forwarding: bool,
    pub parent: ForwardedByParent,
    last_seq: Seq,
    pending: LinkedHashMap<Channel, VecDeque<Pending>>,
    exchanges: LinkedHashMap<Unit, Exchange>,
}

impl Pending {
    fn answer<'a>(self, outcome: Outcome, refused: bool) -> Answer<'a> {
        Answer {
            request: self.seq,
            outcome,
            refused,
            status: None,
            is_json_rpc: self.id.is_some(),
            caller: self.renamed,
            payload: None,
            headers: &[],
        }
    }

    /// It ends with no reply seen.
    fn end(self, outcome: Outcome) -> Seen<'static> {
        Seen::Answered(self.answer(outcome, outcome == Outcome::Error))
    }
}

impl Calls {
    pub fn new(users: Users) -> Self {
        let (vocabulary, pending, exchanges) = Default::default();
        Self {
            users,
            vocabulary,
            reports_forwarding: false,
            parent: ForwardedByParent::default(),
            last_seq: 0,
            pending,
            exchanges,
        }
    }

    /// `owner` is the request that the main thread works for, if that is known.
    pub fn observe(
        &mut self,
        connection: u64,
        traffic: Traffic,
        owner: Option<Seq>,
        out: &mut dyn FnMut(Seen),
    ) {
        match traffic {
            Traffic::Arriving(unit) => out(Seen::Arriving(unit)),
            Traffic::Arrived { unit, at_ns, head, text } => {
                let requests = self.read_requests(
                    &requests::Arrival { unit, at_ns, connection, head },
                    &text,
                    out,
                );
                out(Seen::Arrived { unit, text: text.as_deref().unwrap_or_default(), requests });
            }
            Traffic::Orphan(unit) => {
                _ = self
                    .exchanges
                    .insert(unit, Exchange { role: Role::Orphan(0), ..Exchange::default() })
            }
            Traffic::Responding { unit, head } => {
                if websocket::opens_for_mcp(head) {
                    out(Seen::UnreadWebSocket);
                }
                self.start_response(unit, head)
            }
            Traffic::Sent { unit, text } => self.read_replies(unit, &text, owner, out),
            Traffic::Ended { unit, ending } => self.end(unit, ending, out),
            Traffic::Skipped(reason) => out(Seen::Skipped(reason)),
        }
    }

    /// Whose request is being passed on to a child. Its content decides before the owner does, since
    /// a queue runs one request's work in another's.
    pub fn pass_on(&mut self, digest: u64, owner: Option<Seq>) -> Option<Identity> {
        let open = self.pending.values_mut().rev().take(MAX_SEARCHED).flatten();
        let (alike, others): (Vec<&mut Pending>, Vec<_>) =
            open.partition(|pending| pending.digest == Some(digest));
        let Some(found) =
            alike.into_iter().min_by_key(|pending| (Some(pending.seq) != owner, pending.seq))
        else {
            return others
                .iter()
                .find(|pending| Some(pending.seq) == owner)
                .map(|pending| pending.identity.clone());
        };
        found.digest = None;
        Some(found.identity.clone())
    }

    /// After a gap, any reply may have been lost.
    pub fn give_up(&mut self, out: &mut dyn FnMut(Seen)) {
        for pending in self.pending.drain().flat_map(|(_, pending)| pending) {
            out(pending.end(Outcome::Unknown));
        }
    }

    fn expect(&mut self, channel: Channel, pending: Pending, out: &mut dyn FnMut(Seen)) {
        let waiting = self.pending.entry(channel).or_insert_with(VecDeque::new);
        waiting.push_back(pending);
        let excess = waiting.len().saturating_sub(MAX_PENDING_PER_CHANNEL);
        waiting.drain(..excess).for_each(|oldest| out(oldest.end(Outcome::Unknown)));
        if self.pending.len() > MAX_CHANNELS {
            let oldest = self.pending.pop_front().into_iter().flat_map(|(_, oldest)| oldest);
            oldest.for_each(|oldest| out(oldest.end(Outcome::Unknown)));
        }
    }

    fn take(&mut self, channel: &Channel, is_it: impl Fn(&Pending) -> bool) -> Option<Pending> {
        let waiting = self.pending.get_mut(channel)?;
        let pending = waiting.remove(waiting.iter().position(is_it)?);
        if waiting.is_empty() {
            self.pending.remove(channel);
        }
        pending
    }
}
