//! What MCP requests bring in, and what their replies take out.

use super::{
    answers::is_refusal,
    calls::{Call, Calls},
    handles::is_handle_name,
    leaves::{Leaf, MIN_VALUE_BYTES, leaves},
    lineage::{Lineage, is_tenant_name},
    values::{Value, Values},
};
use crate::wire::{Answer, http::Head, users::Envelope};
use rustc_hash::FxBuildHasher;
use skillspy_event::{
    ANONYMOUS, Caller, Nanos, Outcome, Request, Seq, UserSource,
    bounded::BoundedMap,
    check::USER_HEADER,
    facts::{Class, Fact, RequestRef},
    is_named_by_credential,
    names::Name,
};
use skillspy_observation::{
    identity::{Claims, Field, FieldKind},
    json::Json,
};
use std::{hash::BuildHasher, sync::Arc};
use tracing::debug;

const MAX_ARGUMENTS: usize = 24;
/// A longer argument is content, and no key that the server looks up.
const MAX_ARGUMENT_BYTES: usize = 256;
const MAX_CALLERS: usize = 1 << 14;
const PASSWORDS: [&str; 7] = ["password", "passwd", "passphrase", "passcode", "pin", "otp", "totp"];
/// The members of `params` that say what is called and by which client, and not with what.
const NO_ARGUMENTS: [&str; 6] =
    ["name", "ref", "_meta", "protocolVersion", "capabilities", "clientInfo"];

/// The users who have called MCP, among those known only by a credential, a session or a connection.
#[derive(Default)]
pub struct KnownCallers(BoundedMap<Arc<str>, (), MAX_CALLERS>);

impl KnownCallers {
    /// A login, or an exchange of tokens, comes before the credentials that its user is known by. So a
    /// plain route is someone's only if it names them, or they have been seen to call MCP.
    pub fn is_named(&mut self, request: &Request) -> bool {
        let Caller { user, user_source, .. } = &request.caller;
        if user_source.is_channel()
            || *user_source == UserSource::Credential
            || is_named_by_credential(user)
        {
            if request.is_route {
                return self.0.contains_key(user);
            }
            self.0.insert(user.clone(), ());
        }
        true
    }
}

/// The request at its first byte.
pub fn start_of(request: &Request, is_named: bool) -> RequestRef {
    RequestRef {
        request: request.seq,
        user: if is_named { request.caller.user.clone() } else { ANONYMOUS.into() },
        tool: request.tool.as_ref().unwrap_or(&request.method).clone(),
        at_ns: request.at_ns,
        stack: None,
    }
}

/// `Bearer abc` gives `abc`.
fn without_scheme(value: &str) -> &str {
    value.rsplit(' ').next().unwrap_or_default()
}

/// Follows the names and the credentials with which a request says whose it is.
pub fn learn_claims(request: &Request, claims: &Claims, start: &RequestRef, values: &mut Values) {
    // A name that was qualified with its issuer is not on the wire. The claims then have the one that is.
    let is_as_sent = !claims.keys().any(|field| field.place == FieldKind::Jwt);
    let source = &request.caller.user_source;
    // The names that `check` gives its users are not the server's, which may use the same words.
    let is_label = |field: &Field| field.name == USER_HEADER;
    if is_as_sent
        && !claims.keys().any(is_label)
        && matches!(source, UserSource::Jwt | UserSource::Argument | UserSource::Chosen(_))
    {
        for name in start.user.split('+') {
            values.claim(name, Class::Identity, start);
        }
    }
    for (field, value) in claims.iter().filter(|(field, _)| !is_label(field)) {
        let name = Name::of(&field.name);
        let token = without_scheme(value);
        if !name.is_secret() && !name.is_session() {
            values.claim(value, Class::Identity, start);
        } else if token.len() >= MIN_VALUE_BYTES {
            values.claim(token, Class::Credential, start);
        }
    }
}

/// A user's input in one request.
pub struct Arguments {
    leaves: Vec<Leaf>,
    /// The input that is no argument, such as `_meta`.
    others: Vec<Leaf>,
    hash: u64,
}

impl Arguments {
    pub fn of(envelope: &Envelope) -> Self {
        let members = envelope.params().iter().map(|(name, value)| (&**name, value.source()));
        let (others, sources): (Vec<_>, Vec<_>) =
            members.partition(|(name, _)| NO_ARGUMENTS.contains(name));
        let others = others.into_iter().filter(|(name, _)| matches!(*name, "_meta" | "clientInfo"));
        let others = others.flat_map(|(_, source)| leaves(source)).collect();
        let mut all = Vec::new();
        for &(parameter, source) in &sources {
            for mut leaf in leaves(source).into_iter().filter(|leaf| leaf.text != "{}") {
                if leaf.name.as_deref() == Some("") {
                    leaf.name = Some(parameter.into());
                }
                all.push(leaf);
            }
        }
        Self { leaves: all, others, hash: FxBuildHasher.hash_one(&sources) }
    }

    /// All of a message that is no request.
    pub fn in_message(payload: Json) -> Self {
        Self { leaves: leaves(payload.source()), others: Vec::new(), hash: 0 }
    }

    /// The name and the text of each.
    fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.leaves.iter().filter_map(|leaf| Some((leaf.name.as_deref()?, leaf.text.as_str())))
    }

    /// The request's headers, cookies, query and `_meta`, and then the arguments.
    pub fn with_other_fields<'a>(
        &'a self,
        envelope: &'a Envelope,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        let others = envelope.fields.iter().filter(|(field, _)| field.place != FieldKind::Arg);
        others
            .map(|(field, value)| (field.name.as_str(), without_scheme(value)))
            .chain(self.fields())
    }

    /// Follows the values in the arguments. `presented` are the handles among them.
    pub fn learn_values(
        &self,
        presented: &[Arc<str>],
        start: &RequestRef,
        values: &mut Values,
        lineage: &mut Lineage,
    ) {
        for input in [&self.leaves, &self.others].into_iter().filter(|input| !input.is_empty()) {
            for text in values.find_texts(&Leaf::joined(input)) {
                values.obtain(&text, start);
            }
            for text in input.iter().flat_map(Leaf::values) {
                // The server made a handle, even if it did so before attach.
                let is_handle = presented.iter().any(|handle| **handle == *text);
                values.add(text, if is_handle { Class::Result } else { Class::Sent }, start);
            }
            lineage.on_input(start, input, values);
        }
    }

    pub fn to_call(
        &self,
        request: &Request,
        envelope: &Envelope,
        start: RequestRef,
        presented: Vec<Arc<str>>,
    ) -> Call {
        let names = || self.fields().take(MAX_ARGUMENTS).map(|(name, _)| name);
        let short = self.fields().filter(|(_, text)| text.len() <= MAX_ARGUMENT_BYTES);
        let method = &*request.method;
        Call {
            rpc_id: request.rpc_id.clone(),
            arguments: short.map(|(_, text)| text.to_owned()).take(MAX_ARGUMENTS).collect(),
            arguments_hash: self.hash,
            has_secret: names().any(|name| Name::of(name).has(&PASSWORDS)),
            has_handle_argument: names().any(is_handle_name),
            has_tenant_argument: names().any(is_tenant_name),
            is_protocol: matches!(method, "initialize" | "server/discover"),
            session: envelope.head.and_then(Head::session).map(Into::into),
            presented,
            ..Call::new(start)
        }
    }
}

/// Notes in a call how it was answered. `source` is the reply as JSON.
pub fn note_answer(call: &mut Call, answer: &Answer, source: &str, reply: &[Leaf]) {
    if let Some(caller) = &answer.caller
        && call.is_named()
    {
        call.start.user = caller.user.clone();
    }
    call.got_reply = answer.payload.is_some();
    call.reply_hash = FxBuildHasher.hash_one(source);
    let is_ok = answer.outcome == Outcome::Ok;
    call.accepted = is_ok
        && (call.is_protocol
            || source.contains("\"input_required\"")
            || !is_refusal(source, reply));
    if is_ok && !call.accepted {
        debug!(request = call.seq(), "a reply reads as a refusal, so no handle counts as accepted");
    }
}

/// Follows the values in a reply. `found` are those that were known already.
pub fn learn_results(
    reply: &[Leaf],
    found: &[Arc<str>],
    reader: &RequestRef,
    is_protocol: bool,
    values: &mut Values,
    lineage: &Lineage,
) {
    for text in found {
        values.give(text, reader);
    }
    // Text that is built around another user's data is no result of this user's.
    let is_foreign = |value: &Value| value.is_foreign_to(&reader.user);
    let has_foreign = found.iter().filter_map(|text| values.get(text)).any(is_foreign);
    for text in reply.iter().flat_map(Leaf::values) {
        if has_foreign && values.find(text).into_iter().any(is_foreign) {
            continue;
        }
        if let Some(value) = values.add(text, Class::Result, reader) {
            value.is_public = is_protocol;
            value.fetched = lineage.privacy_of(text);
        }
    }
}

/// The reply to `meant_for` has gone out on the connection of `sent_to`.
pub fn stray_reply(sent_to: Seq, meant_for: Seq, at_ns: Nanos, calls: &Calls) -> Option<Fact> {
    let (Some(receiver), Some(asker)) = (calls.get(sent_to), calls.get(meant_for)) else {
        debug!(sent_to, meant_for, "a stray reply is not reported: a request is forgotten");
        return None;
    };
    if receiver.user() == asker.user() {
        debug!(sent_to, meant_for, "a stray reply is not reported: both requests are one user's");
        return None;
    }
    Some(Fact::Stray { sent_to: receiver.start.at(at_ns, None), meant_for: asker.start.clone() })
}
