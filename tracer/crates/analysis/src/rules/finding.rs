//! What a rule puts out.

use super::Rule;
use serde::Serialize;
use skillspy_event::{
    Frame,
    facts::{PlaceRef, RequestRef},
};
use std::{collections::BTreeSet, sync::Arc};

const MAX_EXAMPLES: usize = 3;
const MAX_HANDOVERS: usize = 256;
const MAX_NAMES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Info,
    Low,
    Medium,
    High,
    Critical,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Confidence {
    /// By shape or statistics.
    Suspected,
    /// The mechanism was seen.
    Observed,
    /// A user's own data crossed, with provenance, or the drawn number is in the id.
    Proven,
}

#[derive(Clone)]
pub struct Evidence {
    /// `None` for what was seen of the state alone.
    pub party: Option<RequestRef>,
    pub what: String,
}

/// A moment at which something of one user's reached another.
#[derive(Clone)]
pub struct Handover {
    /// `None` if it came before the trace, or is not known.
    pub write: Option<RequestRef>,
    pub read: RequestRef,
}

#[derive(Clone)]
pub struct Finding {
    pub rule: &'static Rule,
    pub severity: Severity,
    pub confidence: Confidence,
    pub summary: String,
    pub state: Option<Arc<PlaceRef>>,
    /// The function that calls `Math.random`.
    pub function: Option<Frame>,
    /// Stands for the place where there is neither state nor a function.
    pub subject: Arc<str>,
    pub tools: BTreeSet<Arc<str>>,
    pub users: BTreeSet<Arc<str>>,
    /// By their numbers.
    pub processes: BTreeSet<u32>,
    pub count: u64,
    /// Each is the evidence of one occurrence, in the order of events.
    pub examples: Vec<Vec<Evidence>>,
    /// A sample of them. Empty if the fault is not that something crossed.
    pub handovers: Vec<Handover>,
    /// It holds only if these are two people.
    pub rests_on: Option<(Arc<str>, Arc<str>)>,
    /// The reason that the config gives.
    pub silenced: Option<String>,
}

impl Finding {
    pub fn new(
        rule: &'static Rule,
        severity: Severity,
        confidence: Confidence,
        summary: String,
    ) -> Self {
        let (tools, users, processes, subject) = Default::default();
        let examples = vec![Vec::new()];
        Self {
            rule,
            severity,
            confidence,
            summary,
            state: None,
            function: None,
            subject,
            tools,
            users,
            processes,
            count: 1,
            examples,
            handovers: Vec::new(),
            rests_on: None,
            silenced: None,
        }
    }

    pub fn in_state(self, state: Option<&Arc<PlaceRef>>) -> Self {
        Self { state: state.cloned(), ..self }
    }

    pub fn about(self, subject: &Arc<str>) -> Self {
        Self { subject: subject.clone(), ..self }
    }

    pub fn times(self, count: u64) -> Self {
        Self { count, ..self }
    }

    pub fn between(self, one: &RequestRef, other: &RequestRef) -> Self {
        Self { rests_on: Some((one.user.clone(), other.user.clone())), ..self }
    }

    pub fn handed(mut self, write: Option<&RequestRef>, read: &RequestRef) -> Self {
        self.handovers.push(Handover { write: write.cloned(), read: read.clone() });
        self
    }

    pub fn seen(mut self, party: &RequestRef, what: impl Into<String>) -> Self {
        self.tools.insert(party.tool.clone());
        self.users.insert(party.user.clone());
        self.add(Some(party.clone()), what.into())
    }

    pub fn noted(self, what: String) -> Self {
        self.add(None, what)
    }

    fn add(mut self, party: Option<RequestRef>, what: String) -> Self {
        self.examples.last_mut().into_iter().for_each(|example| {
            example.push(Evidence { party: party.clone(), what: what.clone() })
        });
        self
    }

    /// Findings with the same key are one.
    pub fn key(&self) -> (&'static str, String) {
        let place = match (&self.function, &self.state) {
            (Some(frame), _) => format!("{}:{:?}", frame.file, (frame.line, frame.column)),
            (None, Some(spot)) => format!("{}:{}", spot.file, spot.path),
            (None, None) => self.subject.to_string(),
        };
        (self.rule.id, place)
    }

    /// The better of the two speaks first.
    pub fn absorb(&mut self, mut other: Self) {
        let rank = |finding: &Self| {
            let stacks = finding.examples.iter().take(1).flatten().filter(|evidence| {
                evidence.party.as_ref().is_some_and(|party| party.stack.is_some())
            });
            (finding.severity, finding.confidence, stacks.count())
        };
        if rank(&other) > rank(self) {
            std::mem::swap(self, &mut other);
        }
        self.count = self.count.saturating_add(other.count);
        self.state = self.state.take().or(other.state);
        self.processes.extend(other.processes);
        self.handovers.extend(other.handovers);
        self.handovers.drain(..self.handovers.len().saturating_sub(MAX_HANDOVERS));
        self.tools.extend(other.tools.into_iter().take(MAX_NAMES.saturating_sub(self.tools.len())));
        self.users.extend(other.users.into_iter().take(MAX_NAMES.saturating_sub(self.users.len())));
        // A different kind of occurrence says more than another of the same.
        let at = if other.summary == self.summary || other.severity == self.severity {
            self.examples.len()
        } else {
            1
        };
        self.examples.splice(at..at, other.examples);
        self.examples.truncate(MAX_EXAMPLES);
    }
}
