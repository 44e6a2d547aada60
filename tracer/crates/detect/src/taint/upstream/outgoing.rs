//! Reads an upstream call as it goes out: whose credential it carries, and which request it is for.

use super::endpoints::endpoint_of;
use crate::{
    taint::{
        calls::{Call, Calls},
        leaves::leaves,
        values::{Value, Values},
    },
    wire::http::Head,
};
use skillspy_event::{
    CREDENTIAL_PREFIX, Nanos, Seq,
    facts::{Class, Credential, RequestRef, UpstreamCall},
    fingerprint::Fingerprinter,
    names::Name,
    redact,
};
use std::sync::Arc;

/// An upstream call, with what was known as it went out.
pub struct Outgoing {
    pub(super) call: UpstreamCall,
    pub(super) at_ns: Nanos,
    pub(super) endpoint: u64,
    /// The user's credential that it carries, in plaintext.
    pub(super) secret: Option<Arc<str>>,
    /// The values in it that users sent, if it goes to the account of its async context's user.
    sent_to_own_account: Option<Vec<Arc<str>>>,
}

impl Outgoing {
    /// `context` is the request that the main thread works for.
    pub fn read(
        head: &Head,
        body: &str,
        context: Option<Seq>,
        at_ns: Nanos,
        values: &mut Values,
        calls: &Calls,
        fingerprinter: &Fingerprinter,
    ) -> Self {
        let text = searchable_text(head, body);
        values.recall(&text);
        let found = values.find(&text);

        let secret = secret_of(head);
        let carried = users_credential(&found, head, secret.as_deref());
        let credential = match (carried, &secret) {
            (Some(value), _) => {
                Credential::Of { user: value.owner().clone(), exchanged: value.is_exchanged }
            }
            (None, Some(secret)) => {
                Credential::Service { fingerprint: fingerprinter.label(CREDENTIAL_PREFIX, secret) }
            }
            (None, None) => Credential::None,
        };
        let is_bearer = |call: &&Call| carried.is_some_and(|value| value.owner() == call.user());

        // What a login fetches is not yet anyone's.
        let context = context.and_then(|request| calls.get(request)).filter(|call| call.is_named());
        let sent = found.iter().filter(|value| value.class == Class::Sent);
        let senders: Vec<&Call> = sent
            .clone()
            .filter(|value| !value.is_public)
            .filter_map(|value| calls.get(value.latest.request))
            .filter(|call| call.end_ns.is_none())
            .collect();
        let sole_sender = senders
            .first()
            .copied()
            .filter(|first| senders.iter().all(|call| call.user() == first.user()));
        // Behind a limiter or a queue the async context is whichever request ran last. So the credential
        // and the data of open requests count for more.
        let bearers_context = context.filter(is_bearer);
        let caller =
            bearers_context.or(senders.iter().copied().find(is_bearer)).or(sole_sender).or(context);
        let data_agrees =
            caller.is_some_and(|caller| senders.iter().any(|call| call.seq() == caller.seq()));

        Self {
            call: UpstreamCall {
                by: caller.map(|call| call.start.at(at_ns, None)),
                host: redact::host(head.header("host").unwrap_or_default()).into(),
                credential,
                data_agrees,
                is_own_credential_unused: false,
                uses_per_request: 0,
            },
            at_ns,
            endpoint: endpoint_of(head),
            secret: carried.map(|value| value.text.clone()),
            sent_to_own_account: bearers_context
                .is_some()
                .then(|| sent.map(|value| value.text.clone()).collect()),
        }
    }

    pub fn caller(&self) -> Option<&RequestRef> {
        self.call.by.as_ref()
    }

    /// The caller, and the values that reach their account upstream. Other users' among them have crossed.
    pub fn sent_to_own_account(&self) -> Option<(&RequestRef, &[Arc<str>])> {
        self.caller().zip(self.sent_to_own_account.as_deref())
    }
}

/// The headers, the target and the body, a decoded field on each line.
fn searchable_text(head: &Head, body: &str) -> String {
    let unescape = |text: &str| {
        form_urlencoded::parse(text.as_bytes())
            .flat_map(|(name, value)| [name, "\n".into(), value, "\n".into()])
            .collect::<String>()
    };
    let mut texts: Vec<String> = head.headers.iter().map(|(_, value)| value.clone()).collect();
    texts.extend([head.target.clone(), unescape(&head.target)]);
    if head.says("content-type", "urlencoded") {
        texts.push(unescape(body));
    }
    texts.extend(leaves(body).into_iter().map(|leaf| leaf.text));
    texts.join("\n")
}

/// The first header or query parameter that is named like a secret.
fn secret_of(head: &Head) -> Option<String> {
    let is_secret = |name: &str| Name::of(name).is_secret() && !Name::of(name).is_per_request();
    let header =
        head.headers.iter().find(|(name, _)| is_secret(name)).map(|(_, value)| value.clone());
    header.or_else(|| {
        head.query().find(|(name, _)| is_secret(name)).map(|(_, value)| value.into_owned())
    })
}

/// A user's credential, or a token that was exchanged for one, or else a user's name in a tenant header.
fn users_credential<'a>(
    found: &[&'a Value],
    head: &Head,
    secret: Option<&str>,
) -> Option<&'a Value> {
    let is_credential = |value: &&Value| {
        let is_sent_as_secret = || secret.is_some_and(|secret| secret.contains(&*value.text));
        !value.is_public
            && (value.class == Class::Credential || (value.is_exchanged && is_sent_as_secret()))
    };
    let is_tenant = |value: &&Value| {
        let mut headers = head.headers.iter().filter(|(_, text)| *text == *value.text);
        value.is_user_name() && headers.any(|(name, _)| Name::of(name).is_tenant())
    };
    let found = || found.iter().copied();
    found().find(is_credential).or_else(|| found().find(is_tenant))
}
