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
use skillspy_event::{
    Caller, Outcome, Seq,
    bounded::{BoundedMap, BoundedQueue},
};
use skillspy_observation::identity::Identity;

const MAX_CHANNELS: usize = 1 << 16;
const MAX_PENDING_PER_CHANNEL: usize = 1 << 14;
/// A search across channels looks at this many of the latest.
const MAX_SEARCHED: usize = 1024;

/// The requests that wait for a reply on one channel.
type Waiting = BoundedQueue<Pending, MAX_PENDING_PER_CHANNEL>;

/// Where a reply is due.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Channel {
    Stdio,
    Response(Unit),
    /// On a session's event stream, as in the older HTTP+SSE transport.
    Session(String),
}

/// A request that has no reply yet.
struct Pending {
    seq: Seq,
    /// A plain route has none.
    id: Option<Id>,
    unit: Unit,
    identity: Identity,
    /// Its caller, once the response has given it a session or a cookie.
    renamed: Option<Caller>,
    /// Its `relay::digest`, until it has been passed on to a child.
    digest: Option<u64>,
}

/// What an HTTP response carries.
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

/// An HTTP request and its response.
#[derive(Default)]
struct Exchange {
    role: Role,
    session: Option<String>,
    is_delete: bool,
    /// From the 2026 revisions on, a client cancels by closing the connection.
    cancels_by_closing: bool,
    status: u16,
    is_text: bool,
    is_event_stream: bool,
    handle_headers: Vec<(String, String)>,
    unreadable: bool,
}

/// The open requests of all clients.
pub struct Calls {
    users: Users,
    pub vocabulary: Vocabulary,
    /// Requests may be passed on to children.
    pub reports_forwarding: bool,
    pub parent: ForwardedByParent,
    last_seq: Seq,
    pending: BoundedMap<Channel, Waiting, MAX_CHANNELS>,
    /// The limits on connections and on pipelining bound it.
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
        Self {
            users,
            vocabulary: Vocabulary::default(),
            reports_forwarding: false,
            parent: ForwardedByParent::default(),
            last_seq: 0,
            pending: BoundedMap::default(),
            exchanges: LinkedHashMap::new(),
        }
    }

    /// `context` is the request that the main thread works for, if that is known.
    pub fn observe(
        &mut self,
        connection: u64,
        traffic: Traffic,
        context: Option<Seq>,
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
                    out(Seen::Unread(skillspy_event::gaps::GapCode::Websocket, super::WEBSOCKET));
                }
                self.start_response(unit, head)
            }
            Traffic::Sent { unit, text } => self.read_replies(unit, &text, context, out),
            Traffic::Ended { unit, ending } => self.end(unit, ending, out),
            Traffic::Skipped(reason) => out(Seen::Skipped(reason)),
        }
    }

    /// Whose request is being passed on to a child. Its content counts for more than the async context,
    /// since a queue runs one request's work in another's context.
    pub fn forward(&mut self, digest: u64, context: Option<Seq>) -> Option<Identity> {
        let open = self.pending.values_mut().rev().take(MAX_SEARCHED).flat_map(Waiting::iter_mut);
        let (alike, others): (Vec<&mut Pending>, Vec<_>) =
            open.partition(|pending| pending.digest == Some(digest));
        let Some(found) =
            alike.into_iter().min_by_key(|pending| (Some(pending.seq) != context, pending.seq))
        else {
            return others
                .iter()
                .find(|pending| Some(pending.seq) == context)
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
        let evicted = if self.pending.contains_key(&channel) {
            None
        } else {
            self.pending.insert(channel.clone(), Waiting::default())
        };
        let displaced = self.pending.get_or_insert_with(channel, Waiting::default).push(pending);
        for oldest in displaced.into_iter().chain(evicted.unwrap_or_default()) {
            out(oldest.end(Outcome::Unknown));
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
