//! Attributes an upstream call that has no async context, where only one tool ever calls its endpoint.

use crate::{
    taint::calls::{Call, Calls},
    wire::http::Head,
};
use rustc_hash::FxBuildHasher;
use skillspy_event::{
    Nanos,
    bounded::BoundedMap,
    facts::{Credential, RequestRef},
};
use std::{hash::BuildHasher, sync::Arc};

const MAX_ENDPOINTS: usize = 1024;
/// An endpoint is a tool's after this many calls. Once or twice, a tool may have been open by chance.
const MIN_CALLS: u32 = 3;

#[derive(Clone)]
enum Usage {
    /// A request for this tool was open during every call. This many calls fitted only one request.
    OneTool {
        tool: Arc<str>,
        calls: u32,
    },
    Mixed,
}

/// Who calls each host and path.
#[derive(Default)]
pub struct Endpoints(BoundedMap<u64, Usage, MAX_ENDPOINTS>);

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
        let bearer = if let Credential::Of { user, .. } = credential { Some(user) } else { None };
        let (tool, earlier_calls) = match self.0.refresh(&endpoint).cloned() {
            Some(Usage::OneTool { tool, calls }) => (Some(tool), calls),
            None if bearer.is_some() => (None, 0),
            Some(Usage::Mixed) | None => return None,
        };
        let fits = |call: &&Call| {
            bearer.is_none_or(|user| user == call.user())
                && tool.as_ref().is_none_or(|tool| tool == call.tool())
        };
        let mut open = calls.during(at_ns, at_ns).filter(fits);
        let Some(call) = open.next() else {
            self.0.insert(endpoint, Usage::Mixed);
            return None;
        };
        if open.next().is_some() {
            return None;
        }
        if bearer.is_some() {
            let calls = earlier_calls.saturating_add(1);
            self.0.insert(endpoint, Usage::OneTool { tool: call.tool().clone(), calls });
        }
        (earlier_calls >= MIN_CALLS).then(|| call.start.at(at_ns, None))
    }
}
