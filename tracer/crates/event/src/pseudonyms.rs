//! `--pseudonymize`: replaces what says who and where, and keeps what says how.
//!
//! The matches have no catch-all, so that each new kind of event or fact is decided on here.

use crate::{
    ANONYMOUS, CREDENTIAL_PREFIX, Caller, Event, Header,
    facts::{Credential, Fact, Issuer, PlaceRef},
    fingerprint::Fingerprinter,
    is_named_by_credential,
};
use anyhow::Result;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// This many users, and this many hosts, are numbered. Further names get a keyed fingerprint, and no number.
const MAX_NUMBERED: usize = 1 << 16;
/// A longer JSON-RPC id is no counter, and may identify a client.
const MAX_PLAIN_ID_DIGITS: usize = 7;
const PACKAGES: &str = "node_modules/";

/// The pseudonyms that have been given out in one trace.
pub struct Pseudonyms {
    fingerprinter: Fingerprinter,
    root: Option<String>,
    users: FxHashMap<Arc<str>, Arc<str>>,
    hosts: FxHashMap<Arc<str>, Arc<str>>,
}

fn number(known: &mut FxHashMap<Arc<str>, Arc<str>>, name: &str, kind: &str) -> Option<Arc<str>> {
    if !known.contains_key(name) && known.len() < MAX_NUMBERED {
        known.insert(name.into(), format!("{kind}-{}", known.len() + 1).into());
    }
    known.get(name).cloned()
}

impl Pseudonyms {
    /// Takes the names out of the header.
    pub fn new(header: &mut Header) -> Result<Self> {
        let (users, hosts) = Default::default();
        let root = header.root.take().map(|root| root + "/");
        let pseudonyms = Self { fingerprinter: Fingerprinter::new()?, root, users, hosts };
        header.script = header.script.as_deref().map(|script| pseudonyms.file(script).into());
        header.target.command = format!("node {}", header.script.as_deref().unwrap_or_default());
        (header.keep_values, header.pseudonymized) = (false, true);
        (header.target.host, header.target.name) = (None, None);
        Ok(pseudonyms)
    }

    pub fn user(&mut self, name: &str) -> Arc<str> {
        if name == ANONYMOUS {
            return name.into();
        }
        // The rules treat users who are known only by a token differently.
        let kind = if is_named_by_credential(name) { CREDENTIAL_PREFIX } else { "user" };
        number(&mut self.users, name, kind).unwrap_or_else(|| self.fingerprinter.label(kind, name))
    }

    /// Returns whether the event is to be kept.
    pub fn apply(&mut self, event: &mut Event) -> bool {
        match event {
            Event::Request(request) => {
                self.caller(&mut request.caller);
                (request.traceparent, request.tracestate) = (None, None);
                self.request_id(&mut request.request_id);
                request.prompt =
                    request.prompt.as_deref().map(|prompt| self.without_users(prompt).into());
                request.tool = request.tool.as_deref().map(|tool| self.without_users(tool).into());
                let id = &mut request.rpc_id;
                if id.len() > MAX_PLAIN_ID_DIGITS || !id.bytes().all(|byte| byte.is_ascii_digit()) {
                    *id = self.fingerprinter.label("id", id).to_string();
                }
            }
            Event::Reply(reply) => {
                self.request_id(&mut reply.request_id);
                if let Some(caller) = &mut reply.caller {
                    self.caller(caller);
                }
            }
            Event::Call(call) => call.shape = self.call(&call.shape),
            Event::Frame { frame, .. } => {
                frame.file = self.file(&frame.file).into();
                frame.function = self.without_users(&frame.function).into();
            }
            Event::Place(place) => {
                (place.path, place.file) =
                    (self.without_users(&place.path), self.file(&place.file).into());
            }
            Event::Fact(fact) => self.fact(fact),
            Event::SourceLine { .. } => return false,
            Event::HeapHistogram(histogram) => {
                histogram.files_mut().into_iter().for_each(|file| *file = self.file(file).into());
                histogram
                    .holders_mut()
                    .for_each(|holder| holder.path = self.without_users(&holder.path));
            }
            Event::Checked(results) => {
                for call in results
                    .reproductions
                    .iter_mut()
                    .flat_map(|reproduction| &mut reproduction.calls)
                {
                    call.user = self.user(&call.user);
                }
            }
            Event::Process(target) => {
                (target.command, target.host, target.name) = ("node".into(), None, None)
            }
            Event::Probes { .. }
            | Event::Cost { .. }
            | Event::Slice { .. }
            | Event::GcPause { .. }
            | Event::Stack { .. }
            | Event::Random(_)
            | Event::Sample(_)
            | Event::WorkerSample(_)
            | Event::In { .. }
            | Event::Size { .. }
            | Event::Bytes { .. }
            | Event::Memory { .. }
            | Event::MemoryBreakdown(_)
            | Event::Death { .. }
            | Event::Gap { .. }
            | Event::Skipped { .. }
            | Event::UserHint { .. }
            | Event::BlindSpot { .. }
            | Event::Export(_)
            | Event::End { .. }
            | Event::Unknown => {}
        }
        true
    }

    fn fact(&mut self, fact: &mut Fact) {
        for place in fact.places_mut() {
            let (path, file) =
                (self.without_users(&place.path).into(), self.file(&place.file).into());
            *place = Arc::new(PlaceRef { path, file, ..**place });
        }
        fact.hide_values();
        match fact {
            Fact::Upstream(call) => {
                call.host = self.host(&call.host);
                if let Credential::Of { user, .. } = &mut call.credential {
                    *user = self.user(user);
                }
            }
            Fact::Issuer(issuer) => {
                let Issuer { accepted_by, changed_by, .. } = &mut **issuer;
                accepted_by
                    .iter_mut()
                    .chain(changed_by)
                    .for_each(|tool| *tool = self.without_users(tool).into());
            }
            Fact::Personal { tool } => *tool = self.without_users(tool).into(),
            Fact::Exposure(exposure) => {
                exposure.owner = exposure.owner.as_deref().map(|owner| self.user(owner));
                exposure.other_owners.iter_mut().for_each(|owner| *owner = self.user(owner));
                exposure.call = exposure.call.as_deref().map(|call| self.call(call));
            }
            Fact::SampledOut { owner, .. } => *owner = self.user(owner),
            Fact::Tenant { user, tenant } => {
                *user = self.user(user);
                if let Some(tenant) = tenant {
                    tenant.name = self.fingerprinter.label("tenant", &tenant.name);
                }
            }
            Fact::Crossing(_)
            | Fact::Withdrawn { .. }
            | Fact::Handle { .. }
            | Fact::Overwrite(_)
            | Fact::Stray { .. }
            | Fact::Use(_)
            | Fact::Added { .. }
            | Fact::Gathers { .. }
            | Fact::Logged { .. }
            | Fact::Public { .. }
            | Fact::Ended { .. }
            | Fact::Dropped { .. }
            | Fact::Unknown => {}
        }
        for request in fact.requests_mut() {
            (request.user, request.tool) =
                (self.user(&request.user), self.without_users(&request.tool).into());
        }
    }

    /// What follows the verb of a call's shape may be a host, so it is numbered like one.
    fn call(&mut self, shape: &str) -> Arc<str> {
        match shape.split_once(' ') {
            Some((verb, target)) => format!("{verb} {}", self.host(target)).into(),
            None => shape.into(),
        }
    }

    fn host(&mut self, host: &str) -> Arc<str> {
        number(&mut self.hosts, host, "host")
            .unwrap_or_else(|| self.fingerprinter.label("host", host))
    }

    fn request_id(&self, id: &mut Option<Arc<str>>) {
        *id = id.as_deref().map(|id| self.fingerprinter.label("id", id));
    }

    fn caller(&mut self, caller: &mut Caller) {
        caller.user = self.user(&caller.user);
        caller.session =
            caller.session.as_deref().map(|session| self.fingerprinter.label("s", session));
    }

    /// A field, a function or a tool may be named after a user, as in `quotas.alice`.
    fn without_users(&self, name: &str) -> String {
        let parts = name.split('.').map(|part| self.users.get(part).map_or(part, |known| known));
        parts.collect::<Vec<_>>().join(".")
    }

    /// Folders above the application name people, teams and hosts.
    fn file<'a>(&self, file: &'a str) -> &'a str {
        let inside = self.root.as_deref().and_then(|root| file.strip_prefix(root));
        let is_absolute = file.starts_with('/') || file.contains("://");
        match inside.or(file.find(PACKAGES).map(|at| &file[at..])) {
            Some(relative) => relative,
            None if is_absolute => file.rsplit('/').next().unwrap_or_default(),
            None => file,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_lose_the_folders_above_them_and_fields_their_users() {
        let mut header = Header { root: Some("/home/ann/app".into()), ..Header::default() };
        let mut pseudonyms = Pseudonyms::new(&mut header).unwrap();
        let files = [
            "/home/ann/app/src/a.js",
            "/home/ann/node_modules/b/c.js",
            "/home/ann/d.js",
            "node:fs",
        ];
        assert_eq!(
            files.map(|file| pseudonyms.file(file)),
            ["src/a.js", "node_modules/b/c.js", "d.js", "node:fs"]
        );
        assert_eq!(
            ["ann", "cred-9f", "ann"].map(|name| pseudonyms.user(name).to_string()),
            ["user-1", "cred-2", "user-1"]
        );
        assert_eq!(pseudonyms.without_users("quotas.ann.annual"), "quotas.user-1.annual");
    }
}
