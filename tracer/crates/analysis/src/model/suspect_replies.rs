//! Every reply that may have had another user's data, in order. The rules decide which ones did.

use super::Requests;
use skillspy_event::{
    Seq,
    bounded::BoundedMap,
    exposure::Exposure,
    facts::{Fact, RequestRef},
};
use std::{collections::BTreeMap, sync::Arc};

/// Of each kind, at about 300 bytes each. A model that keeps few requests keeps fewer of these too.
pub const MAX_LISTED: usize = 100_000;
const LISTED_PER_KEPT_REQUEST: usize = 2;
const MAX_TOOLS: usize = 4096;

/// What ties a request to the team's logs.
#[derive(Clone, Default)]
pub struct LogIds {
    pub request_id: Option<Arc<str>>,
    pub trace_id: Option<Arc<str>>,
}

/// A reply that lineage has no exposure for.
#[derive(Clone)]
pub struct Unjudged {
    pub reader: RequestRef,
    pub owner: Arc<str>,
    /// The value that crossed. `None` if the whole reply was meant for the owner.
    pub value: Option<u64>,
    pub ids: LogIds,
}

#[derive(Clone)]
pub struct SuspectReplies {
    limit: usize,
    /// By the exposure's id.
    pub exposures: BTreeMap<u64, (Exposure, LogIds)>,
    pub unjudged: Vec<Unjudged>,
    /// The tools of which some were only counted.
    overflowed: BoundedMap<Arc<str>, (), MAX_TOOLS>,
}

impl LogIds {
    pub fn of(request: Seq, requests: &Requests) -> Self {
        requests.get(request).map_or_else(Self::default, |row| Self {
            request_id: row.request.request_id.clone(),
            trace_id: row.request.trace_id().map(Arc::from),
        })
    }
}

impl SuspectReplies {
    pub fn new(retention: usize) -> Self {
        let limit = MAX_LISTED.min(retention.saturating_mul(LISTED_PER_KEPT_REQUEST));
        let (exposures, unjudged, overflowed) = Default::default();
        Self { limit, exposures, unjudged, overflowed }
    }

    pub fn apply(&mut self, fact: &Fact, requests: &Requests) {
        let (reader, owner, value) = match fact {
            Fact::Exposure(exposure) => return self.add_exposure(exposure, requests),
            Fact::Withdrawn { exposure } => return drop(self.exposures.remove(exposure)),
            Fact::Stray { sent_to, meant_for } => (sent_to, &meant_for.user, None),
            Fact::SampledOut { reader, owner, value } => (reader, owner, Some(*value)),
            _ => return,
        };
        if self.unjudged.len() == self.limit {
            return self.overflow(reader);
        }
        let ids = LogIds::of(reader.request, requests);
        self.unjudged.push(Unjudged { reader: reader.clone(), owner: owner.clone(), value, ids });
    }

    /// Whether all of this tool's are listed.
    pub fn has_all_of(&self, tool: &str) -> bool {
        !self.overflowed.is_full() && !self.overflowed.contains_key(tool)
    }

    fn add_exposure(&mut self, exposure: &Exposure, requests: &Requests) {
        // A revision may come when its request is no longer kept.
        let ids = match self.exposures.remove(&exposure.id) {
            Some((_, ids)) => ids,
            None if self.exposures.len() == self.limit => return self.overflow(&exposure.reader),
            None => LogIds::of(exposure.reader.request, requests),
        };
        self.exposures.insert(exposure.id, (exposure.clone(), ids));
    }

    fn overflow(&mut self, reader: &RequestRef) {
        self.overflowed.try_get_or_insert_with(reader.tool.clone(), || ());
    }
}
