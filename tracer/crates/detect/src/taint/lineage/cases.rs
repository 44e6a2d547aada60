//! Outputs and calls that may be wrong. Each is judged again as the scopes are learnt, and its exposure
//! is revised or withdrawn.

use super::{
    connections::Setting,
    origins::{OriginId, Origins},
    terms::Term,
};
use crate::taint::waits::{self, SECOND};
use skillspy_event::{
    Nanos,
    bounded::BoundedQueue,
    exposure::Exposure,
    facts::{Class, Fact, RequestRef},
};
use std::{iter::from_fn, sync::Arc};
use tracing::debug;

const MAX_NEW: usize = 1 << 13;
const MAX_DOUBTFUL: usize = 1 << 12;
const MAX_LEARNING: usize = 1 << 10;
const MAX_OWNER_UNKNOWN: usize = 1 << 11;
/// This many older cases of each kind are judged again in one pass, which bounds its cost.
const JUDGED_PER_PASS: usize = 128;
/// Every hit of a warm cache is such a case, and nearly all are harmless.
const OWNER_UNKNOWN_PER_PASS: usize = 24;
/// A call that shows whose an old entry is, is waited for this long.
const MAX_OWNER_UNKNOWN_NS: Nanos = 120 * SECOND;
/// A scope that has not shown by now is not waited for.
const MAX_LEARNING_NS: Nanos = 30 * SECOND;
/// A case that has waited this long for its reader's scope is a gap, though it is still kept.
const MAX_UNDECIDED_NS: Nanos = 60 * SECOND;
/// An exposure can be withdrawn for this long.
const MAX_AGE_NS: Nanos = 600 * SECOND;

/// A value in an output that some call had returned.
pub struct FetchedValue {
    pub term: Term,
    pub text: Arc<str>,
    pub is_telling: bool,
    /// The server had it before any such call, in its state or in an output.
    pub predates: bool,
    /// Only a cache had returned it, from an entry that was filled before the trace or by another process.
    pub is_from_old_entry: bool,
    /// The calls that had returned it by then, the latest first.
    pub origins: Vec<OriginId>,
}

/// A value in an output that another user supplied.
pub struct OwnValue {
    pub id: u64,
    pub term: Term,
    pub text: Arc<str>,
    pub class: Class,
    pub writer: RequestRef,
    /// When its owner first sent it.
    pub sent_ns: Nanos,
    pub argument: Option<u64>,
    pub is_concurrent: bool,
    /// It may have come back from storage that is not read.
    pub is_stored: bool,
    pub origins: Vec<OriginId>,
}

pub enum Subject {
    /// `unknown` counts the telling values in the output that came from nowhere that was seen.
    Output { fetched: Vec<FetchedValue>, own: Vec<OwnValue>, unknown: usize },
    /// A call carried the request's own input.
    SentOut(OriginId),
    /// A statement ran under a setting that its request may not have made. If the setting is newer than
    /// the request, `in_place_of` has the values that were set meanwhile and left unused.
    Inherited {
        origin: OriginId,
        setting: Setting,
        setter: Option<RequestRef>,
        in_place_of: Option<Vec<Term>>,
    },
    /// A statement's answer followed the connection with this number.
    FollowsConnection(OriginId, u64),
}

pub struct Case {
    pub reader: RequestRef,
    /// When the reader's request began.
    pub began_ns: Nanos,
    pub subject: Subject,
    /// The last exposure that was found, and whether it has been put out.
    exposure: Option<(Exposure, bool)>,
    is_counted_as_gap: bool,
}

pub enum Verdict {
    Explained,
    /// It came from an old entry of a cache, and a later call may show whose it is.
    OwnerUnknown,
    /// It is harmless by what is known, and a scope may yet be learnt that says otherwise.
    Learning,
    /// It has a tenant's data, and the reader's own tenant is not known.
    Undecided,
    /// With the values whose place in the heap is to be found.
    Exposed(Box<Exposure>, Vec<Arc<str>>),
}

/// Fetched values that have crossed, and that the process must have kept somewhere.
pub struct Lead {
    pub reader: RequestRef,
    pub writer: RequestRef,
    pub values: Vec<Arc<str>>,
}

#[derive(Default)]
pub struct Cases {
    new: BoundedQueue<Case, MAX_NEW>,
    doubtful: BoundedQueue<Case, MAX_DOUBTFUL>,
    learning: BoundedQueue<Case, MAX_LEARNING>,
    owner_unknown: BoundedQueue<Case, MAX_OWNER_UNKNOWN>,
    last_id: u64,
    undecided: u64,
    dropped: u64,
    pub facts: Vec<Fact>,
    pub leads: Vec<Lead>,
}

impl Case {
    pub fn new(reader: RequestRef, began_ns: Nanos, subject: Subject) -> Self {
        Self { reader, began_ns, subject, exposure: None, is_counted_as_gap: false }
    }

    /// What was found when the requests around it were still known.
    pub fn earlier_exposure(&self) -> Option<&Exposure> {
        self.exposure.as_ref().map(|known| &known.0)
    }

    pub fn origins(&self) -> Vec<OriginId> {
        match &self.subject {
            Subject::Output { fetched, own, .. } => {
                let lists = fetched
                    .iter()
                    .map(|value| &value.origins)
                    .chain(own.iter().map(|value| &value.origins));
                lists.flatten().copied().collect()
            }
            Subject::SentOut(origin)
            | Subject::Inherited { origin, .. }
            | Subject::FollowsConnection(origin, _) => {
                vec![*origin]
            }
        }
    }
}

impl Cases {
    pub fn open(&mut self, case: Case, origins: &mut Origins) {
        case.origins().into_iter().for_each(|id| origins.retain(id));
        if let Some(oldest) = self.new.push(case) {
            self.dropped += 1;
            self.close(oldest, origins);
        }
    }

    /// The new cases from before `until_ns`, and the older ones whose turn it is. At `Nanos::MAX`, all.
    pub fn take_due(&mut self, until_ns: Nanos) -> Vec<Case> {
        let limit = |limit| if until_ns == Nanos::MAX { usize::MAX } else { limit };
        let mut due = Vec::new();
        due.extend(from_fn(|| self.doubtful.remove(0)).take(limit(JUDGED_PER_PASS)));
        due.extend(from_fn(|| self.learning.remove(0)).take(limit(JUDGED_PER_PASS)));
        due.extend(from_fn(|| self.owner_unknown.remove(0)).take(limit(OWNER_UNKNOWN_PER_PASS)));
        due.extend(from_fn(|| self.new.pop_front_if(|case| case.reader.at_ns <= until_ns)));
        due
    }

    /// Acts on a verdict, and keeps the case for as long as that may change.
    pub fn settle(
        &mut self,
        mut case: Case,
        verdict: Verdict,
        now_ns: Nanos,
        origins: &mut Origins,
    ) {
        let age_ns = now_ns.saturating_sub(case.reader.at_ns);
        if !matches!(verdict, Verdict::Exposed(..))
            && let Some((exposure, _)) = case.exposure.take()
        {
            debug!(
                request = case.reader.request,
                "an exposure is withdrawn: later calls explain it"
            );
            self.facts.push(Fact::Withdrawn { exposure: exposure.id });
        }
        let closed = match verdict {
            Verdict::Learning if age_ns < MAX_LEARNING_NS => self.learning.push(case),
            Verdict::OwnerUnknown if age_ns < MAX_OWNER_UNKNOWN_NS => self.owner_unknown.push(case),
            Verdict::Explained | Verdict::Learning | Verdict::OwnerUnknown => Some(case),
            Verdict::Undecided => {
                if age_ns >= MAX_UNDECIDED_NS
                    && !std::mem::replace(&mut case.is_counted_as_gap, true)
                {
                    self.undecided += 1;
                }
                if age_ns < MAX_AGE_NS { self.doubtful.push(case) } else { Some(case) }
            }
            Verdict::Exposed(exposure, values) => {
                self.expose(&mut case, *exposure, values);
                // Its place comes with its crossing, so the two go out together.
                if age_ns >= waits::CROSSING_NS {
                    self.report(&mut case);
                }
                if age_ns < MAX_AGE_NS { self.doubtful.push(case) } else { Some(case) }
            }
        };
        if let Some(case) = closed {
            self.close(case, origins);
        }
    }

    /// Traffic was missed, so nothing later may explain or accuse what came before.
    pub fn close_all(&mut self, origins: &mut Origins) {
        for case in self.take_due(Nanos::MAX) {
            self.close(case, origins);
        }
    }

    /// How many cases could not be decided, since the last call.
    pub fn take_undecided(&mut self) -> u64 {
        std::mem::take(&mut self.undecided)
    }

    /// How many cases had no room to wait for their first verdict, since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    fn expose(&mut self, case: &mut Case, mut exposure: Exposure, values: Vec<Arc<str>>) {
        let Some((known, is_reported)) = &mut case.exposure else {
            self.last_id += 1;
            exposure.id = self.last_id;
            if let Some(writer) = exposure.writer.clone().filter(|_| !values.is_empty()) {
                self.leads.push(Lead { reader: case.reader.clone(), writer, values });
            }
            case.exposure = Some((exposure, false));
            return;
        };
        exposure.id = known.id;
        *is_reported &= *known == exposure;
        *known = exposure;
    }

    fn report(&mut self, case: &mut Case) {
        if let Some((exposure, is_reported)) = &mut case.exposure
            && !std::mem::replace(is_reported, true)
        {
            self.facts.push(Fact::Exposure(Box::new(exposure.clone())));
        }
    }

    fn close(&mut self, mut case: Case, origins: &mut Origins) {
        self.report(&mut case);
        for id in case.origins() {
            origins.release(id);
        }
    }
}
