//! What one trace adds to the metrics.

use super::{Labels, Metrics, gauges};
use crate::live::telemetry::lock;
use skillspy_analysis::{
    Analysis,
    model::Model,
    rules::Finding,
    words::{plain, variant},
};
use skillspy_event::{Event, Outcome, Reply, Request, Skip, facts::Fact};
use std::sync::{Arc, atomic::Ordering};

/// Names beyond these limits are labelled `OTHER`, so that the number of series is bounded.
const MAX_SKILLS: usize = 64;
const MAX_OPERATIONS: usize = 256;
const OTHER: &str = "(other)";
const UNREAD: [Skip; 4] = [Skip::Malformed, Skip::TooLarge, Skip::Compressed, Skip::Http2];
const TOOL_CALL: &str = "tools/call";

/// Updates the shared metrics for one trace. Its gauges go when it is dropped.
pub struct Meter {
    metrics: Arc<Metrics>,
    number: u64,
}

/// Whether `name` has the user as a whole word. A label must not name a user.
fn names_user(name: &str, user: &str) -> bool {
    let is_boundary = |letter: Option<char>| letter.is_none_or(|letter| !letter.is_alphanumeric());
    name.match_indices(user).any(|(at, _)| {
        is_boundary(name[..at].chars().next_back())
            && is_boundary(name[at + user.len()..].chars().next())
    })
}

impl Meter {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { number: metrics.next_meter.fetch_add(1, Ordering::Relaxed), metrics }
    }

    fn skill(&self, model: &Model, process: u32) -> Labels {
        let name = plain(model.target_of(process).name.as_deref().unwrap_or("node"));
        let mut known = lock(&self.metrics.skills);
        if known.len() < MAX_SKILLS && !known.contains(&*name) {
            known.insert(name.to_string());
        }
        vec![("skill", known.get(&*name).map_or(OTHER, |name| name).into())]
    }

    /// A client can send any name, so one becomes a label only once the server has served it.
    pub fn on_reply(&self, model: &Model, request: &Request, reply: &Reply) {
        let skill = self.skill(model, model.current_process());
        let operation = |method: &str, tool: &str| {
            [skill.clone(), vec![("method", plain(method).into()), ("tool", plain(tool).into())]]
                .concat()
        };
        let tool = request.tool.as_deref().unwrap_or_default();
        let mut labels = operation(&request.method, tool);
        let mut known = lock(&self.metrics.operations);
        if !known.contains(&labels) {
            let user = &reply.caller.as_ref().unwrap_or(&request.caller).user;
            if reply.outcome == Outcome::Ok
                && known.len() < MAX_OPERATIONS
                && !names_user(request.tool.as_ref().unwrap_or(&request.method), user)
            {
                known.insert(labels.clone());
            } else {
                labels = if &*request.method == TOOL_CALL {
                    operation(TOOL_CALL, OTHER)
                } else {
                    operation(OTHER, "")
                };
            }
        }
        drop(known);
        self.metrics
            .durations
            .get_or_create(&labels)
            .observe(reply.at_ns.saturating_sub(request.at_ns) as f64 / 1e9);
        labels.push(("outcome", variant(reply.outcome)));
        self.metrics.requests.get_or_create(&labels).inc();
    }

    pub fn on_event(&self, model: &Model, event: &Event) {
        let (counters, count, reason) = match *event {
            Event::Gap { wire, other, .. } => (&self.metrics.lost, wire + other, None),
            Event::Skipped { reason, count } if UNREAD.contains(&reason) => {
                (&self.metrics.unread, count, Some(reason))
            }
            Event::Fact(Fact::Dropped { table, count }) if table.code().hides_leaks() => {
                (&self.metrics.dropped_evidence, count, None)
            }
            Event::Death { oom_kill: Some(true), .. } => (&self.metrics.oom_kills, 1, None),
            _ => return,
        };
        let mut labels = self.skill(model, model.current_process());
        labels.extend(reason.map(|reason| ("reason", variant(reason))));
        counters.get_or_create(&labels).inc_by(count);
    }

    pub fn on_finding(&self, model: &Model, finding: &Finding) {
        let skill = self.skill(model, finding.processes.first().copied().unwrap_or(0));
        self.metrics.findings.get_or_create(&[skill, gauges::labels_of(finding)].concat()).inc();
    }

    pub fn publish(&self, analysis: &Analysis) {
        let skill = |process| self.skill(analysis.model, process);
        // `increase` misses the first step of a counter that it has not seen at 0.
        let Metrics { lost, dropped_evidence, oom_kills, unread, .. } = &*self.metrics;
        for labels in analysis.model.processes().map(skill) {
            for counters in [lost, dropped_evidence, oom_kills] {
                counters.get_or_create(&labels).inc_by(0);
            }
            for reason in UNREAD {
                let labels = [labels.clone(), vec![("reason", variant(reason))]].concat();
                unread.get_or_create(&labels).inc_by(0);
            }
        }
        let readings = gauges::read(analysis, &skill);
        lock(&self.metrics.readings).insert(self.number, readings);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        lock(&self.metrics.readings).remove(&self.number);
    }
}

#[test]
fn a_user_is_found_in_a_name_only_as_a_whole_word() {
    assert!(names_user("notes_of_al", "al") && names_user("al.notes", "al"));
    assert!(!names_user("recall", "al") && !names_user("alert", "al"));
}
