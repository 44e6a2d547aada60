//! Pairs each JSON-RPC reply with its request. Ids repeat between clients, so the channel decides.

mod clients;
mod others;
mod replies;
mod requests;
mod strays;
#[cfg(test)]
mod tests;

use super::{
    Answer, Seen,
    relay::ForwardedByParent,
    routes::Vocabulary,
    rpc::Id,
    streams::{Peer, Traffic, Unit},
    users::{Envelope, Users},
};
use clients::{Anchor, Client, LatestRequests, Party};
use hashlink::LinkedHashMap;
use skillspy_event::{
    Caller, Nanos, Outcome, Seq, Skip,
    bounded::{BoundedMap, BoundedQueue},
    gaps::GapCode,
};
use skillspy_observation::identity::Identity;
use std::sync::Arc;
use strays::EndedRequests;

const MAX_CHANNELS: usize = 1 << 16;
const MAX_PENDING_PER_CHANNEL: usize = 1 << 14;
/// A search across channels looks at this many of the latest.
const MAX_SEARCHED: usize = 1024;
/// A server's request waits for a model or a person, so few are open at once.
const MAX_QUESTIONS: usize = 1 << 12;
const COMPRESSED_SOCKET: &str = "messages on a WebSocket could not be decompressed, since they refer to others from before the trace or are damaged";

/// When some traffic was seen.
#[derive(Clone, Copy)]
pub struct Now {
    pub at_ns: Nanos,
    /// The request that the main thread works for, if that is known.
    pub context: Option<Seq>,
}

/// The requests that wait for a reply on one channel.
type Waiting = BoundedQueue<Pending, MAX_PENDING_PER_CHANNEL>;

/// Where a reply is due.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Channel {
    Stdio,
    /// In an HTTP response, or on a WebSocket.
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
    progress_token: Option<String>,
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
    /// A WebSocket, which has the replies to all the requests that come on it.
    Socket,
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
    /// The `X-Request-Id` of the response, or the like.
    request_id: Option<String>,
    unreadable: bool,
    client: Client,
    /// It has the replies of a session or a socket none of whose requests came before the probes.
    is_seen_from_start: bool,
    /// An orphan has had a reply that only one session was due, in the context of that request.
    is_session_certain: bool,
    has_had_reply: bool,
}

impl Exchange {
    /// Where a reply may still come once its request has ended.
    fn lasting_channel(&self, unit: Unit) -> Channel {
        self.session.clone().map_or(Channel::Response(unit), Channel::Session)
    }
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
    stdio: Client,
    latest: LatestRequests,
    ended: EndedRequests,
    /// The server's own requests that have no answer yet, by the user who was asked and the id.
    questions: BoundedMap<(Arc<str>, Id), Anchor, MAX_QUESTIONS>,
    /// A request could not be read, so a reply that seems undue may be its.
    has_skipped_request: bool,
}

impl Pending {
    fn new(seq: Seq, id: Option<Id>, unit: Unit, identity: Identity) -> Self {
        Self { seq, id, unit, identity, renamed: None, digest: None, progress_token: None }
    }

    fn anchor(&self) -> Anchor {
        let caller = self.renamed.as_ref().unwrap_or(&self.identity.caller).clone();
        Anchor {
            seq: self.seq,
            identity: Identity { caller, claims: self.identity.claims.clone() },
        }
    }

    fn party(&self) -> Party {
        Party::Known(self.anchor())
    }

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
            request_id: None,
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
            stdio: Client::default(),
            latest: LatestRequests::default(),
            ended: EndedRequests::default(),
            questions: BoundedMap::default(),
            has_skipped_request: false,
        }
    }

    pub fn observe(&mut self, peer: Peer, traffic: Traffic, now: Now, out: &mut dyn FnMut(Seen)) {
        let is_on_socket = matches!(peer, Peer::Socket { .. });
        match traffic {
            Traffic::Arriving(unit) => out(Seen::Arriving(unit)),
            Traffic::Arrived { unit, at_ns, head, text } => {
                let requests =
                    self.read_requests(&requests::Arrival { unit, at_ns, peer, head }, &text, out);
                let text = text.as_deref().unwrap_or_default();
                out(Seen::Arrived { unit, text, requests, is_on_socket });
            }
            Traffic::Orphan(unit) => {
                _ = self
                    .exchanges
                    .insert(unit, Exchange { role: Role::Orphan(0), ..Exchange::default() })
            }
            Traffic::SocketOpened { unit, head } => {
                let identify =
                    |head| self.users.identify(&Envelope::new(Some(head), peer.connection(), None));
                let client = Client { opener: head.map(identify), ..Client::default() };
                let is_seen_from_start = head.is_some();
                let role = Role::Socket;
                self.exchanges.insert(
                    unit,
                    Exchange { role, client, is_seen_from_start, ..Exchange::default() },
                );
            }
            Traffic::Responding { unit, head } => self.start_response(unit, head),
            Traffic::Sent { unit, text } => self.read_replies(unit, &text, now, out),
            Traffic::Ended { unit, ending } => self.end(unit, ending, out),
            Traffic::Skipped(reason) => {
                self.has_skipped_request |= reason != Skip::Partial;
                out(match reason {
                    Skip::Compressed if is_on_socket => {
                        Seen::Unread(GapCode::Websocket, COMPRESSED_SOCKET)
                    }
                    _ => Seen::Skipped(reason),
                })
            }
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
        // Taint tracking forgets all requests too.
        self.stdio.latest = None;
        self.latest = LatestRequests::default();
        self.ended = EndedRequests::default();
        self.questions.clear();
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
