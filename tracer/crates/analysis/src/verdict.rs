//! The one line that says whether users' data is crossing.

use crate::{Analysis, gaps, rules::Severity, words::count};
use std::collections::BTreeSet;

/// The kind of verdict, which decides its colour.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// A finding of high or critical severity shows data crossing between users.
    Crossing,
    /// There is some other finding of medium severity or above.
    Faulty,
    /// No crossing was found, but a gap could have hidden one.
    Blind,
    Quiet,
}

/// The summary of a trace in one line.
#[derive(serde::Serialize)]
pub struct Verdict {
    pub level: Level,
    pub text: String,
}

impl Verdict {
    pub fn of(analysis: &Analysis) -> Self {
        let Analysis { users, findings, silenced, gaps, .. } = analysis;
        let alarms = findings.iter().filter(|finding| finding.severity >= Severity::Medium);
        let crossings = alarms.clone().filter(|finding| !finding.handovers.is_empty());
        let most_severe = crossings.clone().map(|finding| finding.severity).max();
        let (alarms, crossings) = (alarms.count() as u64, crossings.count() as u64);
        let (level, mut text) = match (most_severe, gaps::too_little_seen(gaps)) {
            (Some(Severity::Medium), _) => (
                Level::Faulty,
                format!("Data may be crossing between users: {}", count(crossings, "finding")),
            ),
            (Some(_), _) => (
                Level::Crossing,
                format!("Data is crossing between users: {}", count(crossings, "finding")),
            ),
            (None, Some(reason)) => (Level::Blind, format!("Too little seen to tell: {reason}")),
            (None, None) => (
                Level::Quiet,
                format!("No leak seen between {}", count(gaps::callers(users), "user")),
            ),
        };
        match (crossings, alarms - crossings) {
            (_, 0) => {}
            (0, others) => text += &format!(", but {}", count(others, "other finding")),
            (_, others) => text += &format!(", and {others} of another kind"),
        }
        let doubtful = findings
            .iter()
            .filter(|finding| finding.severity == Severity::Low && finding.is_unplaced_data());
        if let doubtful @ 1.. = doubtful.count() as u64 {
            text += &format!(" ({} may share data between users)", count(doubtful, "tool"));
        }
        if !silenced.is_empty() {
            text += &format!(" ({} silenced)", silenced.len());
        }
        let accepted = gaps.iter().filter(|gap| gap.is_accepted && gap.code.hides_leaks());
        let accepted: BTreeSet<_> = accepted.map(|gap| gap.code).collect();
        if !accepted.is_empty() {
            text += &format!(" ({} accepted)", count(accepted.len() as u64, "gap"));
        }
        Self {
            level: if alarms > 0 && level == Level::Quiet { Level::Faulty } else { level },
            text,
        }
    }
}
