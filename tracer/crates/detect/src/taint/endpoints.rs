//! Tells whom an upstream call with no owner was for, where only one tool ever calls that endpoint.

use super::calls::{Call, Calls};
use crate::wire::http::Head;
use hashlink::LruCache;
use rustc_hash::FxBuildHasher;
use skillspy_event::{
    Nanos,
    facts::{Credential, RequestRef},
};
use std::{hash::BuildHasher, sync::Arc};

const MAX_ENDPOINTS: usize = 1024;
const CONVINCING_CALLS: u32 = 3;

/// By host and path: the tool, and how often it was seen. `None` once anything else has called it.
pub struct Endpoints(LruCache<u64, Option<(Arc<str>, u32)>>);

impl Default for Endpoints {
    fn default() -> Self {
        Self(LruCache::new(MAX_ENDPOINTS))
    }
}

pub fn endpoint_of(head: &Head) -> u64 {
    FxBuildHasher.hash_one((head.header("host"), head.target.split('?').next()))
}

impl Endpoints {
    /// Learns from calls with a user's credential, and never gives such a call to another user.
    pub fn caller(
        &mut self,
        endpoint: u64,
        credential: &Credential,
        calls: &Calls,
        at_ns: Nanos,
    ) -> Option<RequestRef> {
        let known = self.0.get(&endpoint).cloned();
        let bearer = if let Credential::Of { user, .. } = credential { Some(user) } else { None };
        let tool = known.as_ref().map(|known| known.as_ref().map(|(tool, _)| tool));
        (bearer.is_some() || known.is_some()).then_some(())?;
        let fits = |call: &&Call| {
            bearer.is_none_or(|user| *user == call.party.user)
                && tool.is_none_or(|tool| tool == Some(&call.party.tool))
        };
        let open: Vec<&Call> = calls.during(at_ns, at_ns).filter(fits).take(2).collect();
        let seen = known.iter().flatten().map(|(_, seen)| *seen).sum::<u32>();
        match open[..] {
            [] => _ = self.0.insert(endpoint, None),
            [call] if bearer.is_some() => {
                _ = self.0.insert(endpoint, Some((call.party.tool.clone(), seen.saturating_add(1))))
            }
            _ => {}
        }
        (open.len() == 1 && seen >= CONVINCING_CALLS).then(|| open[0].party.at(at_ns, None))
    }
}
