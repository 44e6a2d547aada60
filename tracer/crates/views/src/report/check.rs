//! What `skillspy check` adds to a report, in sentences. They are not yet safe to print.

use skillspy_analysis::{model::Model, rules::Finding, words};
use skillspy_event::check::{ReproducedCall, Reproduction};

/// Longer arguments are cut in a sentence. The JSON report has them whole.
const MAX_ARGUMENTS_WIDTH: usize = 200;

pub fn reproduction_of<'a>(model: &'a Model, finding: &Finding) -> Option<&'a Reproduction> {
    model
        .checked
        .as_ref()?
        .reproductions
        .iter()
        .find(|reproduction| reproduction.finding == finding.id)
}

/// A heading, and a line for each call.
pub fn reproduction(model: &Model, finding: &Finding) -> Option<(&'static str, Vec<String>)> {
    let Reproduction { is_confirmed, calls, .. } = reproduction_of(model, finding)?;
    let heading = match is_confirmed {
        true => "To see it again",
        false if finding.is_growth() => "To see it again, repeat",
        false => "It was seen with these calls, and not confirmed by a second try",
    };
    let lines = calls.iter().map(|ReproducedCall { user, tool, arguments, overlaps_after_ms }| {
        let when = overlaps_after_ms
            .map(|ms| format!(", {ms} ms into the call before"))
            .unwrap_or_default();
        format!(
            "{user} calls {tool} {}{when}",
            words::clip(&arguments.to_string(), MAX_ARGUMENTS_WIDTH)
        )
    });
    Some((heading, lines.collect()))
}

/// How much was tested, and how to make the same calls again.
pub fn summary(model: &Model) -> Option<String> {
    let (check, results) = (model.header.check?, model.checked.as_ref()?);
    let all = words::count((results.tested.len() + results.untested.len()) as u64, "tool");
    Some(format!(
        "{} of {all} succeeded for two users or more, with --seed {}",
        results.tested.len(),
        check.seed
    ))
}
