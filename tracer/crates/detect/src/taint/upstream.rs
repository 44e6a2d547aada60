//! The server's own HTTP calls: whom they are for, whose credential they carry, and what they fetch.

use super::{
    TaintTracker,
    calls::Call,
    endpoints::{Endpoints, endpoint_of},
    leaves::{self, Leaf},
    values::Value,
};
use crate::wire::{Unit, http::Head};
use hashlink::LinkedHashMap;
use skillspy_event::{
    Nanos, Seq,
    facts::{Carrier, Class, Credential, Fact, Privacy, RequestRef, Sink, UpstreamCall},
    fingerprint::Fingerprinter,
    names::Name,
    redact,
    text::decode,
};
use std::{collections::VecDeque, sync::Arc};

const MAX_OPEN: usize = 4096;
const MAX_WAITING: usize = 1 << 14;
const MAX_REMEMBERED_USES: usize = 1 << 14;
/// A call is judged once the requests around it have had time to end.
const MIN_WAIT_NS: Nanos = 500_000_000;
const MAX_WAIT_NS: Nanos = 5_000_000_000;
const BOUNDARY_MADE_WITHIN_NS: Nanos = 2_000_000_000;

struct Open {
    /// Who gets what comes back.
    fetcher: Option<RequestRef>,
    has_credential: bool,
    privacy: Privacy,
}

struct Waiting {
    call: UpstreamCall,
    at_ns: Nanos,
    /// The user's credential that it carries.
    secret: Option<Arc<str>>,
    endpoint: u64,
}

#[derive(Default)]
pub struct Upstream {
    open: LinkedHashMap<Unit, Open>,
    waiting: VecDeque<Waiting>,
    endpoints: Endpoints,
    /// When each user's credential went out.
    uses: VecDeque<(Nanos, Arc<str>)>,
    /// Open calls that had no room, so that their replies are not read.
    pub dropped: u64,
}

impl Upstream {
    fn uses_of(&self, user: &Arc<str>, from_ns: Nanos, to_ns: Nanos) -> usize {
        let start = self.uses.partition_point(|(at_ns, _)| *at_ns < from_ns);
        self.uses
            .range(start..)
            .take_while(|(at_ns, _)| *at_ns <= to_ns)
            .filter(|(_, known)| known == user)
            .count()
    }
}

/// The first header or query parameter that is named like a secret.
fn secret_of(head: &Head) -> Option<String> {
    let is_secret = |name: &str| Name::of(name).is_secret() && !Name::of(name).is_passing();
    let header =
        head.headers.iter().find(|(name, _)| is_secret(name)).map(|(_, value)| value.clone());
    header.or_else(|| {
        head.query().find(|(name, _)| is_secret(name)).map(|(_, value)| value.into_owned())
    })
}

impl TaintTracker {
    pub fn on_upstream_call(
        &mut self,
        unit: Unit,
        head: &Head,
        body: &str,
        owner: Option<Seq>,
        at_ns: Nanos,
        fingerprinter: &Fingerprinter,
    ) {
        let unescape = |text: &str| {
            form_urlencoded::parse(text.as_bytes())
                .flat_map(|(name, value)| [name, "\n".into(), value, "\n".into()])
                .collect::<String>()
        };
        let mut texts: Vec<String> = head
            .headers
            .iter()
            .map(|(_, value)| value.clone())
            .chain([head.target.clone(), unescape(&head.target)])
            .collect();
        texts.extend(head.says("content-type", "urlencoded").then(|| unescape(body)));
        texts.extend(leaves::leaves(body).into_iter().map(|leaf| leaf.text));
        let text = texts.join("\n");
        self.values.recall(&text);
        let found = self.values.find(&text);

        let secret = secret_of(head);
        let is_users = |value: &&&Value| {
            let is_sent_as_one =
                || secret.as_ref().is_some_and(|secret| secret.contains(&*value.text));
            !value.is_public
                && (value.class == Class::Credential || (value.is_exchanged && is_sent_as_one()))
        };
        let is_tenant = |value: &&&Value| {
            let mut headers = head.headers.iter().filter(|(_, text)| *text == *value.text);
            value.is_own_data()
                && value.class == Class::Identity
                && headers.any(|(name, _)| Name::of(name).is_tenant())
        };
        let carried = found.iter().find(is_users).or(found.iter().find(is_tenant)).copied();
        let credential = match (carried, &secret) {
            (Some(value), _) => {
                Credential::Of { user: value.owner().clone(), exchanged: value.is_exchanged }
            }
            (None, Some(secret)) => {
                Credential::Service { fingerprint: fingerprinter.label("cred", secret) }
            }
            (None, None) => Credential::None,
        };

        // In a limiter or a queue the owner is whoever ran last, so fresh data has the last word.
        let owner = owner.and_then(|request| self.calls.get(request));
        let sent = found.iter().filter(|value| value.class == Class::Sent && !value.is_public);
        let senders: Vec<&Call> = sent
            .filter_map(|value| self.calls.get(value.latest.request))
            .filter(|call| call.end_ns.is_none())
            .collect();
        let is_bearer =
            |call: &&Call| carried.is_some_and(|value| *value.owner() == call.party.user);
        let sole_sender = senders
            .first()
            .copied()
            .filter(|first| senders.iter().all(|call| call.party.user == first.party.user));
        let caller = owner
            .filter(is_bearer)
            .or(senders.iter().copied().find(is_bearer))
            .or(sole_sender)
            .or(owner);
        let data_agrees = caller.is_some_and(|caller| {
            senders.iter().any(|call| call.party.request == caller.party.request)
        });
        let bearer = self
            .calls
            .during(at_ns, at_ns)
            .find(is_bearer)
            .filter(|_| !caller.is_some_and(|call| data_agrees || is_bearer(&call)));

        let party = caller.map(|call| call.party.at(at_ns, None));
        let fetcher = bearer.map(|call| call.party.at(at_ns, None)).or(party.clone());
        let goes_to_own_account = owner.filter(is_bearer).is_some();
        let own_data: Vec<Arc<str>> = found
            .iter()
            .filter(|value| value.class == Class::Sent)
            .map(|value| value.text.clone())
            .collect();
        let (secret, user) =
            carried.map(|value| (value.text.clone(), value.owner().clone())).unzip();
        if let Some(party) = party.as_ref().filter(|_| goes_to_own_account) {
            self.notice_crossing(party, Sink::Upstream, &own_data, true);
        }
        self.test_boundary(head, party.as_ref(), at_ns);

        let upstream = &mut self.upstream;
        if upstream.open.len() == MAX_OPEN {
            upstream.open.pop_front();
            upstream.dropped += 1;
        }
        upstream.open.insert(
            unit,
            Open { fetcher, has_credential: user.is_some(), privacy: Privacy::Unknown },
        );
        if upstream.uses.len() == MAX_REMEMBERED_USES {
            upstream.uses.pop_front();
        }
        upstream.uses.extend(user.map(|user| (at_ns, user)));
        if upstream.waiting.len() == MAX_WAITING {
            self.judge_upstream(Nanos::MAX);
        }
        let host = redact::host(head.header("host").unwrap_or_default()).into();
        let call = UpstreamCall {
            party,
            host,
            credential,
            data_agrees,
            is_starved: false,
            uses_per_request: 0,
        };
        self.upstream.waiting.push_back(Waiting {
            call,
            at_ns,
            secret,
            endpoint: endpoint_of(head),
        });
    }

    pub fn on_upstream_head(&mut self, unit: Unit, head: &Head) {
        if let Some(open) = self.upstream.open.get_mut(&unit) {
            open.privacy = match open.has_credential {
                _ if head.says("cache-control", "private")
                    || head.says("vary", "authorization") =>
                {
                    Privacy::SaidByUpstream
                }
                true if !head.says("cache-control", "public") => Privacy::FetchedWithCredential,
                _ => Privacy::Unknown,
            };
        }
    }

    pub fn on_upstream_body(&mut self, unit: Unit, body: &str) {
        let Some(open) = self.upstream.open.get(&unit) else { return };
        let fetched = leaves::leaves(body);
        let known = self.values.find_texts(&Leaf::joined(&fetched));
        let Some(fetcher) = &open.fetcher else {
            // Anyone may have fetched these.
            let results = known.iter().filter(|text| {
                self.values.get(text).is_some_and(|value| value.class == Class::Result)
            });
            return results
                .cloned()
                .collect::<Vec<_>>()
                .iter()
                .for_each(|text| self.values.publish(text));
        };
        for text in &known {
            self.values.fetch(text, fetcher);
        }
        for (leaf, text) in
            fetched.iter().flat_map(|leaf| leaf.values().map(move |text| (leaf, text)))
        {
            if let Some(value) = self.values.add(text, Class::Result, fetcher) {
                value.fetched = Some(open.privacy);
                value.is_exchanged = open.has_credential
                    && leaf.name.as_deref().is_some_and(|name| Name::of(name).is_secret());
            }
        }
    }

    /// Bytes from a socket that does not speak HTTP, such as a database's.
    pub fn on_outside_read(&mut self, bytes: &[u8]) {
        for text in self.values.find_texts(&decode(bytes)) {
            self.values.get_mut(&text).into_iter().for_each(|value| value.is_stored_outside = true);
        }
    }

    pub fn on_upstream_end(&mut self, unit: Unit) {
        self.upstream.open.remove(&unit);
    }

    pub(super) fn judge_upstream(&mut self, now_ns: Nanos) {
        loop {
            let is_ready = |waiting: &mut Waiting| {
                let caller =
                    waiting.call.party.as_ref().and_then(|party| self.calls.get(party.request));
                let wait_ns = if caller.is_some_and(|call| call.end_ns.is_none()) {
                    MAX_WAIT_NS
                } else {
                    MIN_WAIT_NS
                };
                waiting.at_ns + wait_ns <= now_ns
            };
            let Some(Waiting { mut call, at_ns, secret, endpoint }) =
                self.upstream.waiting.pop_front_if(is_ready)
            else {
                return;
            };
            let usual =
                self.upstream.endpoints.caller(endpoint, &call.credential, &self.calls, at_ns);
            call.party = call.party.or_else(|| self.reader_of(secret.as_ref()?, at_ns)).or(usual);
            let caller = call.party.as_ref().and_then(|party| self.calls.get(party.request));
            call.is_starved = caller.is_some_and(|caller| {
                let own_uses =
                    |end_ns| self.upstream.uses_of(&caller.party.user, caller.party.at_ns, end_ns);
                caller.accepted
                    && caller.end_ns.is_some_and(|end_ns| at_ns <= end_ns && own_uses(end_ns) == 0)
            });
            if let Credential::Of { user, .. } = &call.credential {
                let open: Vec<&Call> = self
                    .calls
                    .during(at_ns, at_ns)
                    .filter(|call| call.party.user == *user)
                    .collect();
                let from_ns = open.iter().map(|call| call.party.at_ns).min().unwrap_or(at_ns);
                let to_ns =
                    open.iter().map(|call| call.end_ns.unwrap_or(now_ns)).max().unwrap_or(at_ns);
                call.uses_per_request = self
                    .upstream
                    .uses_of(user, from_ns, to_ns)
                    .checked_div(open.len())
                    .map_or(0, |uses| uses.max(1)) as u32;
            }
            if let (Some(party), Some(secret)) =
                (call.party.as_ref().filter(|_| call.data_agrees || call.is_starved), secret)
            {
                self.notice_crossing(party, Sink::Upstream, &[secret], call.data_agrees);
            }
            self.facts.push(Fact::Upstream(Box::new(call)));
        }
    }

    /// For a call with no owner: the request that had just read its credential from a slot.
    fn reader_of(&self, secret: &str, at_ns: Nanos) -> Option<RequestRef> {
        let bearer = self.values.get(secret)?.owner();
        let is_first_use_since = |read_ns| self.upstream.uses_of(bearer, read_ns, at_ns) == 1;
        let has_read_it = |call: &&Call| {
            call.touches.iter().any(|touch| {
                touch.written_by.is_some()
                    && touch.text.contains(secret)
                    && is_first_use_since(touch.party.at_ns)
            })
        };
        let mut others = self.calls.during(at_ns, at_ns).filter(|call| call.party.user != *bearer);
        others.find(has_read_it).map(|call| call.party.at(at_ns, None))
    }

    fn test_boundary(
        &mut self,
        head: &Head,
        caller: Option<&RequestRef>,
        at_ns: Nanos,
    ) -> Option<()> {
        let (_, boundary) = head.header("content-type")?.split_once("boundary=")?;
        let party = caller
            .or_else(|| self.calls.during(at_ns, at_ns).next().map(|call| &call.party))?
            .at(at_ns, None);
        let kind = self.handles.issuers.find(&party, Carrier::Boundary, false, "")?;
        kind.issuer.issued += 1;
        kind.test_draws(
            boundary.trim_matches(['"', '-']),
            &party,
            at_ns.saturating_sub(BOUNDARY_MADE_WITHIN_NS),
            &self.draws,
        );
        Some(())
    }
}
