//! What MCP requests bring in, and what their replies take out.

use super::{
    TaintTracker,
    answers::is_refusal,
    calls::Call,
    handles::candidates::is_handle_name,
    leaves::{Leaf, MIN_VALUE_BYTES, leaves},
    values::Value,
};
use crate::wire::{Answer, http::Head, users::Envelope};
use hashlink::LruCache;
use rustc_hash::FxBuildHasher;
use skillspy_event::{
    ANONYMOUS, Caller, Nanos, Outcome, Request, Seq, UserSource,
    facts::{Class, Fact, RequestRef, Sink},
    is_named_by_credential,
    names::Name,
};
use skillspy_observation::{
    PollRequest,
    identity::{Claims, FieldKind},
    json::Json,
};
use std::{hash::BuildHasher, sync::Arc};

const MAX_ARGUMENTS: usize = 24;
const MAX_ARGUMENT_BYTES: usize = 256;
const MAX_PRESENTED: usize = 16;
const MAX_CALLERS: usize = 1 << 14;
const MAX_PERSONAL_TOOLS: usize = 1024;
const PASSWORDS: [&str; 7] = ["password", "passwd", "passphrase", "passcode", "pin", "otp", "totp"];
/// The parameters that hold what a user wants.
const PARAMETERS: [&str; 7] =
    ["arguments", "uri", "cursor", "taskId", "requestState", "argument", "inputResponses"];

/// Users who are known by no name, and have called MCP.
pub struct Callers(LruCache<Arc<str>, ()>);

impl Default for Callers {
    fn default() -> Self {
        Self(LruCache::new(MAX_CALLERS))
    }
}

impl TaintTracker {
    pub fn on_request(
        &mut self,
        request: &Request,
        envelope: &Envelope,
        claims: &Claims,
        at_ns: Nanos,
    ) {
        let tool = request.tool.clone().unwrap_or(request.method.clone());
        let is_named = self.is_named(request);
        let party = RequestRef {
            request: request.seq,
            user: if is_named { request.caller.user.clone() } else { ANONYMOUS.into() },
            tool,
            at_ns: request.at_ns,
            stack: None,
        };
        if is_named {
            self.note_claims(request, claims, &party);
        }

        let sources: Vec<(&str, &str)> = PARAMETERS
            .iter()
            .filter_map(|&name| Some((name, envelope.param(name)?.source())))
            .collect();
        let named = |(name, source): &(&str, &str)| {
            let in_field = |leaf: Leaf| Leaf {
                name: leaf.name.map(|own| if own.is_empty() { (*name).into() } else { own }),
                ..leaf
            };
            leaves(source)
                .into_iter()
                .map(in_field)
                .filter(|leaf| leaf.text != "{}")
                .collect::<Vec<_>>()
        };
        let sent: Vec<Leaf> = sources.iter().flat_map(named).collect();
        let arguments =
            || sent.iter().filter_map(|leaf| Some((leaf.name.as_deref()?, leaf.text.as_str())));

        let outside = envelope.fields.iter().filter(|(field, _)| field.place != FieldKind::Arg);
        let outside = outside.map(|(field, value)| {
            (field.name.as_str(), value.rsplit(' ').next().unwrap_or_default())
        });
        let mut presented: Vec<_> = outside
            .chain(arguments())
            .filter_map(|(name, text)| self.present(name, text, &party))
            .take(MAX_PRESENTED)
            .collect();
        presented.sort_unstable();
        presented.dedup();

        let own = if is_named { &sent[..] } else { &[] };
        self.values
            .find_texts(&Leaf::joined(own))
            .iter()
            .for_each(|text| self.values.obtain(text, &party));
        for text in own.iter().flat_map(Leaf::values) {
            // A handle from before attach is the server's own value.
            let class = if presented.iter().any(|handle| **handle == *text) {
                Class::Result
            } else {
                Class::Sent
            };
            self.values.add(text, class, &party);
        }

        let short = arguments().filter(|(_, text)| text.len() <= MAX_ARGUMENT_BYTES);
        let call = Call {
            rpc_id: request.rpc_id.clone(),
            arguments: short.map(|(_, text)| text.to_owned()).take(MAX_ARGUMENTS).collect(),
            arguments_hash: FxBuildHasher.hash_one(&sources),
            has_secret: arguments()
                .take(MAX_ARGUMENTS)
                .any(|(name, _)| Name::of(name).has(&PASSWORDS)),
            has_handle_argument: arguments()
                .take(MAX_ARGUMENTS)
                .any(|(name, _)| is_handle_name(name)),
            is_protocol: matches!(&*request.method, "initialize" | "server/discover")
                || (request.method.ends_with("/list")
                    && !request.is_route
                    && &*request.method != "tasks/list"),
            session: envelope.head.and_then(Head::session).map(Into::into),
            presented,
            party,
            touches: Vec::new(),
            end_ns: None,
            got_reply: false,
            accepted: false,
            reply_hash: 0,
            got_data_of: None,
            has_crossing: false,
        };
        if self.pending_leaks.wants_id_collisions(at_ns)
            && self.calls.id_collisions(&call, at_ns).next().is_some()
        {
            self.pending_leaks.note_id_collision(at_ns);
            self.poll_request = self.poll_request.max(Some(PollRequest::Maps));
        }
        self.calls.add(call, at_ns);
    }

    /// A login, or an exchange of tokens, comes before the credentials that its user is known by. So a
    /// plain route is someone's only if it names them, or they have been seen to call MCP.
    fn is_named(&mut self, request: &Request) -> bool {
        let Caller { user, user_source, .. } = &request.caller;
        if request.caller.is_channel()
            || *user_source == UserSource::Credential
            || is_named_by_credential(user)
        {
            if request.is_route {
                return self.callers.0.contains_key(user);
            }
            self.callers.0.insert(user.clone(), ());
        }
        true
    }

    fn note_claims(&mut self, request: &Request, claims: &Claims, party: &RequestRef) {
        // A name that had to be made unique is not on the wire. The claims then have the one that is.
        let is_as_sent = !claims.keys().any(|field| field.place == FieldKind::Jwt);
        let source = &request.caller.user_source;
        if is_as_sent
            && matches!(source, UserSource::Jwt | UserSource::Argument | UserSource::Chosen(_))
        {
            party.user.split('+').for_each(|name| self.values.claim(name, Class::Identity, party));
        }
        for (field, value) in claims {
            let (name, token) =
                (Name::of(&field.name), value.rsplit(' ').next().unwrap_or_default());
            if !name.is_secret() && !name.is_session() {
                self.values.claim(value, Class::Identity, party);
            } else if token.len() >= MIN_VALUE_BYTES {
                self.values.claim(token, Class::Credential, party);
            }
        }
    }

    pub fn on_answer(&mut self, answer: &Answer, at_ns: Nanos) -> Option<()> {
        self.confirm_reads(at_ns);
        let source = answer.payload.map(Json::source).unwrap_or_default();
        let reply = leaves(source);
        let call = self.calls.end(answer.request, at_ns)?;
        let is_named = &*call.party.user != ANONYMOUS;
        if let Some(caller) = answer.caller.as_ref().filter(|_| is_named) {
            call.party.user = caller.user.clone();
        }
        call.got_reply = answer.payload.is_some();
        call.accepted = answer.outcome == Outcome::Ok
            && (call.is_protocol
                || source.contains("\"input_required\"")
                || !is_refusal(source, &reply));
        call.reply_hash = FxBuildHasher.hash_one(source);
        let (party, is_protocol) = (call.party.at(at_ns, None), call.is_protocol);
        let is_news = is_named
            && !is_protocol
            && call.got_reply
            && !self.personal_tools.contains(&party.tool);
        if is_news
            && self.personal_tools.len() < MAX_PERSONAL_TOOLS
            && self.comparisons.is_personal(call, &reply)
        {
            self.personal_tools.insert(party.tool.clone());
            self.facts.push(Fact::Personal { tool: party.tool.clone() });
        }

        self.follow_handles(&party, answer.headers, &reply);
        is_named.then_some(())?;
        let found = self.values.find_texts(&Leaf::joined(&reply));
        if self.notice_crossing(&party, Sink::Reply, &found, true).is_none() {
            self.notice_stale_read(&party, &reply);
        }
        for text in &found {
            self.values.get_mut(text)?.give_to(&party);
        }
        // What is built around another user's data is no result of this one's.
        let is_foreign = |value: &Value| value.is_foreign_to(&party.user);
        let has_foreign = found.iter().filter_map(|text| self.values.get(text)).any(is_foreign);
        for text in reply.iter().flat_map(Leaf::values) {
            if has_foreign && self.values.find(text).into_iter().any(is_foreign) {
                continue;
            }
            if let Some(value) = self.values.add(text, Class::Result, &party) {
                value.is_public = is_protocol;
            }
        }

        Some(())
    }

    /// The reply to `meant_for` has gone out on the connection of `sent_to`.
    pub fn on_stray(&mut self, sent_to: Seq, meant_for: Seq, at_ns: Nanos) -> Option<()> {
        let [sent_to, meant_for] = [
            self.calls.get(sent_to)?.party.at(at_ns, None),
            self.calls.get(meant_for)?.party.clone(),
        ];
        self.facts
            .extend((sent_to.user != meant_for.user).then_some(Fact::Stray { sent_to, meant_for }));
        Some(())
    }
}
