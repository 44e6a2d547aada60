//! Finds the fewest calls that show each finding again.
//!
//! The calls in a finding's evidence are made once more by themselves. If that does not show it, they are
//! made with the calls that came before them.

use super::{SETTLING, observer::Observer};
use skillspy_analysis::{
    Analysis,
    policy::Policy,
    rules::{Finding, Severity},
};
use skillspy_check::{Driver, Replay, call_of_request_id};
use skillspy_event::check::Reproduction;
use std::sync::Arc;

/// Bounds the time for a server with very many findings. The most severe come first.
const MAX_REPLAYED: usize = 24;

/// The replays so far, each with the id of the finding that it was made for.
#[derive(Default)]
pub struct Reproductions(Vec<(Arc<str>, Replay)>);

/// The calls of the shortest example. Growth has none, and any call that adds to it will do.
fn calls_of(finding: &Finding, analysis: &Analysis, driver: &Driver) -> Vec<usize> {
    let call_of =
        |seq| call_of_request_id(analysis.model.requests.get(seq)?.request.request_id.as_deref()?);
    // The first example is of the most severe kind, and one with fewer steps may be of a milder one.
    let least_steps = finding.examples.first().map_or(0, Vec::len);
    let examples = finding.clearest_first().into_iter().filter(|steps| steps.len() >= least_steps);
    let examples = examples.map(|steps| {
        driver.with_sources(steps.iter().filter_map(|step| call_of(step.by.as_ref()?.request)))
    });
    examples.filter(|calls| !calls.is_empty()).min_by_key(Vec::len).unwrap_or_else(|| {
        driver.with_sources(finding.tools.iter().find_map(|tool| driver.latest_call_of(tool)))
    })
}

impl Reproductions {
    /// The shortest replay that has shown a finding. Where replies are wrong, one of its own must be.
    /// Any other fault is in how the server answers, so the same answers show it again.
    fn confirming(&self, finding: &Finding, analysis: &Analysis) -> Option<&Replay> {
        let wrong = analysis.wrong_replies.rows.iter().filter(|row| row.finding == finding.id);
        let wrong = Vec::from_iter(
            wrong.filter_map(|row| call_of_request_id(row.ids.request_id.as_deref()?)),
        );
        let confirming = self.0.iter().filter(|(id, replay)| match wrong.is_empty() {
            true => *id == finding.id && replay.went_alike && !finding.is_growth(),
            false => *id == finding.id && replay.calls.iter().any(|call| wrong.contains(call)),
        });
        confirming.map(|(_, replay)| replay).min_by_key(|replay| replay.calls.len())
    }

    /// Replays the findings that have been seen and not confirmed.
    pub async fn replay(&mut self, driver: &Driver, observer: &Observer, policy: &Policy) {
        for with_round in [false, true] {
            tokio::time::sleep(SETTLING).await;
            let due: Vec<(Arc<str>, Vec<usize>)> = {
                let seen = observer.seen();
                let analysis = Analysis::of(&seen.model, policy);
                let alarms = analysis
                    .findings
                    .iter()
                    .filter(|finding| finding.severity >= Severity::Medium && !finding.is_growth());
                let unconfirmed = alarms
                    .take(MAX_REPLAYED)
                    .filter(|finding| self.confirming(finding, &analysis).is_none());
                unconfirmed
                    .map(|finding| (finding.id.clone(), calls_of(finding, &analysis, driver)))
                    .collect()
            };
            if due.is_empty() {
                return;
            }
            for (id, calls) in due {
                let is_tried = self.0.iter().any(|(known, _)| *known == id);
                let calls = if with_round && is_tried { driver.with_round(&calls) } else { calls };
                self.0.extend(driver.replay(&calls).await.map(|replay| (id, replay)));
            }
        }
    }

    /// One for each finding that has calls, from the final analysis.
    pub fn describe(&self, driver: &Driver, analysis: &Analysis) -> Vec<Reproduction> {
        let described = analysis.findings.iter().map(|finding| {
            let replay = self.confirming(finding, analysis);
            let calls = replay
                .map_or_else(|| calls_of(finding, analysis, driver), |replay| replay.calls.clone());
            Reproduction {
                finding: finding.id.clone(),
                is_confirmed: replay.is_some(),
                calls: driver.describe(&calls),
            }
        });
        described.filter(|reproduction| !reproduction.calls.is_empty()).collect()
    }
}
