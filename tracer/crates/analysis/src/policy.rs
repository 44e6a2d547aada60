//! What a team has said about its server, as far as that bears on findings. The config file fills it.

use crate::rules::{Finding, Severity};
use skillspy_event::{Nanos, gaps::GapCode};
use std::sync::Arc;
use tracing::debug;

const ANY_TOOL: &str = "*";

/// The settings that change findings. `docs/config.md` explains each.
#[derive(Debug, Default)]
pub struct Policy {
    /// Tools that log a user in, though their names do not say so.
    pub logins: Vec<String>,
    pub workflows: Vec<Workflow>,
    pub accept_gaps: Vec<GapCode>,
    /// Tools whose replies are only for the user who asked.
    pub private_tools: Vec<String>,
    /// Tools whose answers users share on purpose.
    pub shared_tools: Vec<String>,
    /// The paths of state that users share on purpose.
    pub shared_state: Vec<String>,
    /// For each issuing tool, how long its handles may work.
    pub handle_ages: Vec<(String, Nanos)>,
    /// For each rule id, the severity that replaces its own.
    pub severities: Vec<(&'static str, Severity)>,
    pub silences: Vec<Silence>,
}

/// Tools that must be called on a handle in this order.
#[derive(Debug)]
pub struct Workflow {
    pub steps: Vec<String>,
}

/// Silences a rule's findings: all of them, or those about some state or tool.
#[derive(Debug)]
pub struct Silence {
    pub rule: &'static str,
    pub state: Option<String>,
    pub tool: Option<String>,
    pub reason: String,
}

/// A path names its state, and whatever is inside that.
fn covers(pattern: &str, path: &str) -> bool {
    path.strip_prefix(pattern).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

impl Policy {
    pub fn is_private(&self, tool: &str) -> bool {
        self.private_tools.iter().any(|private| private == tool)
    }

    /// How long the handles that this tool issues may work.
    pub fn max_age(&self, tool: &str) -> Option<Nanos> {
        [tool, ANY_TOOL]
            .iter()
            .find_map(|tool| self.handle_ages.iter().find(|(name, _)| name == tool))
            .map(|(_, age_ns)| *age_ns)
    }

    /// Applies the severities and the silences.
    pub fn adjust(&self, finding: &mut Finding) {
        let id = finding.rule.id;
        let request = finding.first_request();
        let severities = self.severities.iter().filter(|(rule, _)| finding.rule.answers_to(rule));
        if let Some(&(_, severity)) = severities.min_by_key(|(rule, _)| *rule != id) {
            debug!(rule = id, request, ?severity, "severity set by the config");
            finding.severity = severity;
        }
        let is_in = |pattern: &String| {
            finding.state.as_ref().is_some_and(|place| covers(pattern, &place.path))
        };
        let silence = self.silences.iter().find(|silence| {
            finding.rule.answers_to(silence.rule)
                && silence.state.as_ref().is_none_or(is_in)
                && silence.tool.as_ref().is_none_or(|tool| finding.tools.contains(tool.as_str()))
        });
        // Sharing explains a crossing. It excuses neither growth nor a weak handle.
        let is_shared = finding.rests_on.is_some() && self.shared_state.iter().any(is_in);
        let is_shared_tool =
            |tool: &Arc<str>| self.shared_tools.iter().any(|shared| **shared == **tool);
        let is_shared =
            is_shared || (finding.may_be_sharing() && finding.readers.iter().all(is_shared_tool));
        finding.silenced = silence
            .map(|silence| silence.reason.clone())
            .or(is_shared.then(|| "shared on purpose".to_owned()));
        if finding.silenced.is_some() {
            debug!(rule = id, request, is_shared, "finding silenced by the config");
        }
    }
}
