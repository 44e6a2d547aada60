//! A builder that plays the part of the probes and the heap reader.
//!
//! ```text
//! let mut s = Scenario::new();
//! let last = s.variable("last");
//! let save = s.call("alice", "save", json!({ "text": NOTE }));
//! s.set(last, NOTE);
//! s.reply(save, "saved");
//! s.ask("bob", "show", json!({}), NOTE);
//! s.expect(&["SA-SKL-MEM-001 critical last"]);
//! ```
//!
//! Each step makes real observations, and takes a few milliseconds of the scenario's own clock.

mod databases;
mod events;
mod state;
mod traffic;

pub use databases::Connection;
pub use serde_json::json;
pub use state::Place;
pub use traffic::{Call, User, token_of};

use crate::pipeline::{Pipeline, describe, untrue_evidence};
use skillspy_analysis::{Analysis, policy::Policy, verdict::Verdict};
use skillspy_detect::detector::Settings;
use skillspy_event::{Event, Frame, Group, Nanos};
use skillspy_observation::{Feedback, Log, Observation, Observed};
use std::collections::BTreeSet;

/// Data that a user sends. A plain word would not be followed.
pub const NOTE: &str = "diagnosis-7f3a91c2";
pub const OTHER_NOTE: &str = "allergy-52be08d4";
/// The wall clock as a scenario starts.
pub const START_UNIX_MS: u64 = 1_800_000_000_000;

const FILE: &str = "server.mjs";
const MILLISECOND: Nanos = 1_000_000;
const STEP_MS: u64 = 5;
/// About as often as a live trace ticks while it is idle.
const TICK_MS: u64 = 50;

/// The `n`th of a series of ids that have no pattern.
pub fn random_id(n: u64) -> String {
    let mixed = (n + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    format!("k7{:016x}", (mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9))
}

pub struct Scenario {
    /// What the config file would say.
    pub policy: Policy,
    pipeline: Pipeline,
    now_ns: Nanos,
    /// Numbers streams, contexts and state entries.
    last_number: u64,
    places: Vec<state::Contents>,
    /// By the id of the stack that has only that function.
    functions: Vec<String>,
}

impl Scenario {
    pub fn new() -> Self {
        Self::with_settings(Settings::default())
    }

    pub fn with_settings(settings: Settings) -> Self {
        let mut scenario = Self {
            policy: Policy::default(),
            pipeline: Pipeline::new(Settings { origin_unix_ms: START_UNIX_MS, ..settings }),
            now_ns: 0,
            last_number: 0,
            places: Vec::new(),
            functions: Vec::new(),
        };
        for group in Group::ALL {
            scenario.event(Event::Probes { at_ns: 0, group, on: true, cut: false });
        }
        scenario.step(Observed::WindowOpened);
        scenario
    }

    pub fn wait_ms(&mut self, mut ms: u64) {
        while ms > 0 {
            let part = ms.min(TICK_MS);
            self.now_ns += part * MILLISECOND;
            self.observe(Observed::Tick);
            ms -= part;
        }
    }

    pub fn unix_ms(&self) -> u64 {
        START_UNIX_MS + self.now_ns / MILLISECOND
    }

    /// The server writes a line to a log file.
    pub fn log(&mut self, line: &str) {
        self.step(Observed::LogWrite { log: Log::File, bytes: format!("{line}\n").as_bytes() });
    }

    /// `function` calls `Math.random`. Returns the number as `toString(36).slice(2)` spells it.
    pub fn draw(&mut self, call: Call, function: &str, number: f64) -> String {
        let stack = self.stack_of(function);
        self.step(Observed::Draw { token: call.token, stack, number: Some(number) });
        let mut rest = number;
        let mut digits = String::new();
        for _ in 0..10 {
            rest *= 36.0;
            digits.extend(char::from_digit(rest as u32, 36));
            rest = rest.fract();
        }
        digits
    }

    /// The kernel drops `wire` records of traffic and `other` records. With none, the trace was paused.
    pub fn lose_events(&mut self, wire: u64, other: u64) {
        self.step(Observed::Gap { from_ns: self.now_ns, wire, other });
    }

    /// The server writes to a file that is no log.
    pub fn write_file(&mut self) {
        self.step(Observed::FileWrite);
    }

    /// Ends the trace.
    pub fn end(mut self) -> Outcome {
        self.step(Observed::ProbesOff);
        self.observe(Observed::End);
        Outcome(self)
    }

    /// Ends the trace, and checks the exact set of findings. Each is `RULE severity place`.
    #[track_caller]
    pub fn expect(self, expected: &[&str]) -> Outcome {
        let outcome = self.end();
        let found: BTreeSet<String> = outcome.analysis().findings.iter().map(describe).collect();
        let expected: BTreeSet<String> = expected.iter().map(|line| line.to_string()).collect();
        outcome.check(found == expected, &format!("the findings {expected:?}"));
        // A scenario whose traffic was misread would be quiet for the wrong reason.
        outcome.check(outcome.0.pipeline.model.requests.total() > 0, "at least one request");
        outcome.has_true_evidence();
        outcome
    }

    fn observe(&mut self, what: Observed) {
        for feedback in self.pipeline.apply(Observation::on_main_thread(self.now_ns, what)) {
            if let Feedback::Search { id, values } = feedback {
                self.search_heap(id, &values);
            }
        }
    }

    fn step(&mut self, what: Observed) {
        self.now_ns += STEP_MS * MILLISECOND;
        self.observe(what);
        self.observe(Observed::Tick);
    }

    fn event(&mut self, event: Event) {
        self.observe(Observed::Event(event));
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn stack_of(&mut self, function: &str) -> u32 {
        if let Some(id) = self.functions.iter().position(|known| known == function) {
            return id as u32;
        }
        let id = self.functions.len() as u32;
        self.functions.push(function.into());
        let frame = Frame {
            function: function.into(),
            file: FILE.into(),
            line: Some(100 + id),
            column: None,
            native: false,
        };
        self.event(Event::Frame { id, frame });
        self.event(Event::Stack { id, frames: vec![id] });
        id
    }
}

/// A scenario that has ended, for checks beyond its set of findings.
pub struct Outcome(Scenario);

impl Outcome {
    /// Checks that some finding's summary holds this text.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        let is_said = self.analysis().findings.iter().any(|finding| finding.summary.contains(text));
        self.check(is_said, &format!("a summary with {text:?}"))
    }

    /// Checks the confidence of the gravest finding.
    #[track_caller]
    pub fn confidence(&self, expected: &str) -> &Self {
        let found = self.analysis().findings.first().map(|finding| json!(finding.confidence));
        self.check(found == Some(json!(expected)), &format!("the confidence {expected}"))
    }

    /// Checks the exact codes of the gaps that can hide a leak.
    #[track_caller]
    pub fn gaps(&self, expected: &[&str]) -> &Self {
        let gaps = self.analysis().gaps;
        let found: BTreeSet<&str> =
            gaps.iter().filter(|gap| gap.hazard().is_some()).map(|gap| gap.code.name()).collect();
        self.check(found == expected.iter().copied().collect(), &format!("the gaps {expected:?}"))
    }

    #[track_caller]
    pub fn verdict(&self, start: &str) -> &Self {
        let verdict = Verdict::of(&self.analysis());
        self.check(verdict.text.starts_with(start), &format!("the verdict {start:?}"))
    }

    #[track_caller]
    pub fn users(&self, expected: &[&str]) -> &Self {
        let users = self.analysis().users;
        let found: BTreeSet<&str> = users.iter().map(|row| &*row.user).collect();
        self.check(found == expected.iter().copied().collect(), &format!("the users {expected:?}"))
    }

    /// Checks each user's tenant, as `user tenant source`.
    #[track_caller]
    pub fn tenants(&self, expected: &[&str]) -> &Self {
        let users = self.analysis().users;
        let with_tenants = users.iter().filter_map(|row| Some((&row.user, row.tenant.as_ref()?)));
        let found: BTreeSet<String> = with_tenants
            .map(|(user, tenant)| format!("{user} {} {}", tenant.name, tenant.source))
            .collect();
        self.check(
            found.iter().eq(expected),
            &format!("the tenants {expected:?}, and not {found:?}"),
        )
    }

    /// Checks how often the gravest finding happened, and to whom.
    #[track_caller]
    pub fn counts(&self, count: u64, users: &[&str]) -> &Self {
        let findings = self.analysis().findings;
        let found = findings
            .first()
            .map(|first| (first.count, Vec::from_iter(first.users.iter().map(|user| &**user))));
        self.check(
            found == Some((count, users.to_vec())),
            &format!("{count} times among {users:?}, and not {found:?}"),
        )
    }

    /// Checks that each step of evidence lies within the request that it names, and has that one's user.
    #[track_caller]
    fn has_true_evidence(&self) -> &Self {
        let untrue = untrue_evidence(&self.analysis());
        self.check(untrue.is_empty(), &format!("{untrue:?} to lie within their requests"))
    }

    pub fn analysis(&self) -> Analysis<'_> {
        Analysis::of(&self.0.pipeline.model, &self.0.policy)
    }

    #[track_caller]
    pub fn check(&self, holds: bool, expectation: &str) -> &Self {
        if holds {
            return self;
        }
        let analysis = self.analysis();
        let mut lines = vec![format!("verdict: {}", Verdict::of(&analysis).text)];
        for finding in &analysis.findings {
            let (line, confidence) = (describe(finding), finding.confidence);
            lines.push(format!("finding: {line} ({confidence:?}): {}", finding.summary));
        }
        lines.extend(analysis.users.iter().map(|row| format!("user: {}", row.user)));
        lines.extend(analysis.gaps.iter().map(|gap| format!("gap: {}", gap.sentence())));
        lines.extend(self.0.pipeline.facts.iter().map(|fact| format!("fact: {}", json!(fact))));
        panic!("expected {expectation}, but there is:\n{}", lines.join("\n"));
    }
}
