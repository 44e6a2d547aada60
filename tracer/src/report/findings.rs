//! A finding in words, for the text report and the TUI.

use super::{
    Analysis, blind_spots,
    words::{self, plain},
};
use crate::{model::Model, rules::Finding};

const MAX_FRAMES: usize = 2;

pub fn place(finding: &Finding) -> String {
    match (&finding.function, &finding.state) {
        (Some(frame), _) => words::frame(frame),
        (None, Some(spot)) => format!("{} ({})", spot.path, words::location(&spot.file, spot.line)),
        (None, None) => finding.tools.iter().map(|tool| &**tool).collect::<Vec<_>>().join(", "),
    }
}

/// What to say when there is no finding.
pub fn none(analysis: &Analysis) -> String {
    match blind_spots::too_little_seen(analysis.model, &analysis.users) {
        Some(reason) => format!("None, but that does not mean clean: {reason}"),
        None => "None in what was seen. Coverage says what was not".into(),
    }
}

/// Lines that are safe to print, with its best example.
pub fn describe(model: &Model, finding: &Finding) -> Vec<String> {
    let (severity, confidence) =
        (words::variant(finding.severity).to_uppercase(), words::variant(finding.confidence));
    let mut lines = vec![
        format!("{severity} {} at {}, {confidence}", finding.rule.id, place(finding)),
        format!("  {}", finding.summary),
    ];
    for evidence in finding.examples.iter().take(1).flatten() {
        let Some(party) = &evidence.party else { continue };
        lines.push(format!(
            "  {:>8.3} s  {} in {} #{} {}",
            party.at_ns as f64 / 1e9,
            party.user,
            party.tool,
            party.request,
            evidence.what
        ));
        let frames = party.stack.into_iter().flat_map(|stack| model.profile.frames(stack).rev());
        lines.extend(
            frames
                .filter(|frame| !frame.file.starts_with("node:"))
                .take(MAX_FRAMES)
                .map(|frame| format!("{:16}at {}", "", words::frame(frame))),
        );
    }
    lines.push(format!("  Fix: {}", finding.rule.fix));
    lines.iter().map(|line| plain(line).into_owned()).collect()
}
