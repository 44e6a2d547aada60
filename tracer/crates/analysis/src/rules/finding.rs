//! What a rule puts out.

use super::{Rule, wrong_replies::Sources};
use crate::words;
use serde::Serialize;
use skillspy_event::{
    Frame, Seq,
    facts::{PlaceRef, RequestRef},
};
use std::{collections::BTreeSet, sync::Arc};

/// A reader needs only a few occurrences to understand a finding. The rest are counted.
const MAX_EXAMPLES: usize = 3;
const MAX_CANDIDATES: usize = 8;
const MAX_NAMED_TOOLS: usize = 3;
/// Enough to mark a timeline. The latest are kept.
const MAX_HANDOVERS: usize = 256;
/// Bounds a finding's lists of tools and of users, since clients choose those names.
const MAX_NAMES: usize = 64;

/// How much harm a finding stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Info,
    Low,
    Medium,
    High,
    Critical,
}

/// How strong a finding's evidence is, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Confidence {
    /// Only a pattern or a statistic points to the fault.
    Suspected,
    /// The mechanism was seen.
    Observed,
    /// A user's own data crossed, with provenance, or the drawn number is in the id.
    Proven,
}

/// One step of an occurrence: which request did what.
#[derive(Clone)]
pub struct Evidence {
    /// `None` for an observation of state that no request is tied to.
    pub by: Option<RequestRef>,
    pub what: String,
}

/// A moment at which something of one user's reached another.
#[derive(Clone)]
pub struct Handover {
    /// `None` if it came before the trace, or is not known.
    pub write: Option<RequestRef>,
    pub read: RequestRef,
}

/// A fault at one place, with the evidence of its occurrences.
#[derive(Clone)]
pub struct Finding {
    /// The same for one rule and place in every recording. It is set once findings are merged.
    pub id: Arc<str>,
    pub rule: &'static Rule,
    pub severity: Severity,
    pub confidence: Confidence,
    pub summary: String,
    pub state: Option<Arc<PlaceRef>>,
    /// Other places that held the data too, and may be at fault in its stead.
    pub candidates: Vec<Arc<PlaceRef>>,
    /// The function that calls `Math.random`.
    pub function: Option<Frame>,
    /// A tool or a log. It identifies the finding if there is neither state nor a function.
    pub subject: Arc<str>,
    pub tools: BTreeSet<Arc<str>>,
    pub users: BTreeSet<Arc<str>>,
    /// The numbers of the processes in which it was seen.
    pub processes: BTreeSet<u32>,
    pub count: u64,
    /// Nothing was sampled or left out of `count`.
    pub count_is_exact: bool,
    /// Each is the evidence of one occurrence, in the order of events.
    pub examples: Vec<Vec<Evidence>>,
    /// A sample of the handovers. It is empty for a fault in which nothing crosses between users.
    pub handovers: Vec<Handover>,
    /// The tools that got another user's data.
    pub readers: BTreeSet<Arc<str>>,
    /// How many exposures it accounts for, beside its own occurrences.
    pub(super) exposures: u64,
    pub(super) sources: Sources,
    /// The finding holds only if these two users are different people.
    pub rests_on: Option<(Arc<str>, Arc<str>)>,
    /// The reason that the config gives for silencing it.
    pub silenced: Option<String>,
}

impl Finding {
    pub fn new(
        rule: &'static Rule,
        severity: Severity,
        confidence: Confidence,
        summary: String,
    ) -> Self {
        Self {
            id: Arc::default(),
            count_is_exact: true,
            sources: Sources::default(),
            rule,
            severity,
            confidence,
            summary,
            state: None,
            candidates: Vec::new(),
            function: None,
            subject: Arc::default(),
            tools: BTreeSet::new(),
            users: BTreeSet::new(),
            processes: BTreeSet::new(),
            count: 1,
            examples: vec![Vec::new()],
            handovers: Vec::new(),
            readers: BTreeSet::new(),
            exposures: 0,
            rests_on: None,
            silenced: None,
        }
    }

    /// Sets the place that is at fault.
    pub fn in_state(self, state: Option<&Arc<PlaceRef>>) -> Self {
        Self { state: state.cloned(), ..self }
    }

    /// What people are shown of `state`: the application's variable that leads there.
    pub fn place(&self) -> Option<&str> {
        self.state.as_deref().map(PlaceRef::variable)
    }

    /// Sets the subject.
    pub fn about(self, subject: &Arc<str>) -> Self {
        Self { subject: subject.clone(), ..self }
    }

    /// Sets how many occurrences it stands for.
    pub fn times(self, count: u64) -> Self {
        Self { count, ..self }
    }

    /// Says that the finding holds only if the users of these requests are different people.
    pub fn between(self, one: &RequestRef, other: &RequestRef) -> Self {
        Self { rests_on: Some((one.user.clone(), other.user.clone())), ..self }
    }

    /// Adds a handover.
    pub fn handed(mut self, write: Option<&RequestRef>, read: &RequestRef) -> Self {
        self.readers.insert(read.tool.clone());
        self.handovers.push(Handover { write: write.cloned(), read: read.clone() });
        self
    }

    /// Says that `reader`'s reply had data of `owner`'s. It stands for as many replies as the finding does.
    pub fn replied(mut self, owner: &Arc<str>, reader: &RequestRef) -> Self {
        self.sources.add_reply(owner, reader, self.count);
        self
    }

    /// The rule's fix, with this finding's own names in it where it has a place.
    pub fn advice(&self) -> String {
        let function = self.function.as_ref().map(|frame| &*frame.function);
        let place = function.or(self.place());
        if self.tools.is_empty() || (place.is_none() && self.rule.advice.contains("{place}")) {
            return self.rule.fix.to_owned();
        }
        let field = if self.rule.advice.contains("{readers}") { "{readers}" } else { "{tools}" };
        let has_readers = field == "{readers}" && !self.readers.is_empty();
        let tools = if has_readers { &self.readers } else { &self.tools };
        let tools = words::list(tools, MAX_NAMED_TOOLS);
        // A name may itself have braces in it, so each part is filled in once.
        let parts = self.rule.advice.split("{place}").map(|part| part.replace(field, &tools));
        Vec::from_iter(parts).join(place.unwrap_or_default())
    }

    /// The examples, with first any in which a request is interrupted and goes on, since that shows a
    /// whole race. Last come those whose cause was seen only after its effect.
    pub fn clearest_first(&self) -> Vec<&[Evidence]> {
        let is_interrupted = |steps: &&[Evidence]| {
            let requests = steps.iter().filter_map(|step| Some(step.by.as_ref()?.request));
            let mut requests = Vec::from_iter(requests);
            requests.dedup();
            requests.len() > 2 && requests.first() == requests.last()
        };
        let mut examples = Vec::from_iter(self.examples.iter().map(Vec::as_slice));
        let is_in_order = |steps: &[Evidence]| {
            steps.iter().filter_map(|step| Some(step.by.as_ref()?.at_ns)).is_sorted()
        };
        examples.sort_by_key(|steps| (!is_interrupted(steps), !is_in_order(steps)));
        examples
    }

    /// Adds evidence of what a request did.
    pub fn seen(mut self, by: &RequestRef, what: impl Into<String>) -> Self {
        self.tools.insert(by.tool.clone());
        self.users.insert(by.user.clone());
        self.add(Some(by.clone()), what.into())
    }

    /// Adds users and a tool that the evidence may not show.
    pub fn involve<'a>(&mut self, users: impl Iterator<Item = &'a Arc<str>>, tool: &Arc<str>) {
        self.users.extend(users.take(MAX_NAMES.saturating_sub(self.users.len())).cloned());
        self.tools.extend((self.tools.len() < MAX_NAMES).then(|| tool.clone()));
    }

    /// Adds evidence that no request is tied to.
    pub fn noted(self, what: String) -> Self {
        self.add(None, what)
    }

    fn add(mut self, by: Option<RequestRef>, what: String) -> Self {
        if let Some(example) = self.examples.last_mut() {
            example.push(Evidence { by, what });
        }
        self
    }

    /// Identifies the occurrence in the debug log, which names no user.
    pub(crate) fn first_request(&self) -> Option<Seq> {
        self.examples.iter().flatten().find_map(|evidence| Some(evidence.by.as_ref()?.request))
    }

    /// Findings with the same key are merged into one.
    pub fn key(&self) -> (&'static str, String) {
        let place = match (&self.function, &self.state) {
            (Some(frame), _) => format!("{}:{:?}", frame.file, (frame.line, frame.column)),
            (None, Some(state)) => format!("{}:{}", state.file, state.path),
            (None, None) => self.subject.to_string(),
        };
        (self.rule.id, place)
    }

    /// Merges another finding into this one. The more severe or better proven one gives the summary.
    pub fn absorb(&mut self, mut other: Self) {
        let rank =
            |finding: &Self| {
                let stacks =
                    finding.examples.iter().take(1).flatten().filter(|evidence| {
                        evidence.by.as_ref().is_some_and(|by| by.stack.is_some())
                    });
                (finding.severity, finding.confidence, stacks.count())
            };
        if rank(&other) > rank(self) {
            std::mem::swap(self, &mut other);
        }
        self.count = self.count.saturating_add(other.count);
        self.state = self.state.take().or(other.state);
        self.processes.extend(other.processes);
        self.readers.extend(other.readers);
        self.sources.absorb(other.sources);
        for candidate in other.candidates {
            if !self.candidates.contains(&candidate) && self.candidates.len() < MAX_CANDIDATES {
                self.candidates.push(candidate);
            }
        }
        // Once a read was seen, no other place is in question.
        if self.confidence == Confidence::Proven {
            self.candidates.clear();
        }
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
