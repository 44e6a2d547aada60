//! A finding in words.

use skillspy_analysis::{
    Analysis, gaps,
    model::{Model, suspect_replies::LogIds},
    rules::{Finding, Handover, Severity},
    words::{self, plain},
};
use skillspy_event::{Frame, Location, Nanos, Seq, facts::RequestRef};

/// The text report shows the line that did it and its caller. The JSON report has the whole stack.
const MAX_FRAMES: usize = 2;
/// Further processes are only counted.
const MAX_PROCESSES: usize = 8;
/// More would not be read. The JSON report lists them all.
const MAX_CANDIDATES: usize = 5;

/// Where a finding is, in words: its function, or its state, or else its tools.
pub fn place(finding: &Finding) -> String {
    match (&finding.function, &finding.state) {
        (Some(frame), _) => words::frame(frame),
        (None, Some(place)) => words::variable(place),
        (None, None) => finding.tools.iter().map(|tool| &**tool).collect::<Vec<_>>().join(", "),
    }
}

/// The location of a finding's function if it has one, and else of its state. State outside the
/// process has none.
pub fn location(finding: &Finding) -> Option<Location> {
    let state = finding.state.as_ref().filter(|place| !place.file.is_empty());
    finding.function.as_ref().map(Frame::location).or(state.map(|place| place.location()))
}

/// A sentence on the other places that may be at fault. `None` if there are none.
pub fn candidates(finding: &Finding) -> Option<String> {
    // Several private fields of one object have one name.
    let mut names = Vec::from_iter(finding.state.as_deref().map(words::variable));
    let named = names.len();
    for name in finding.candidates.iter().map(|place| words::variable(place)) {
        names.extend((!names.contains(&name)).then_some(name));
    }
    let others = &names[named..];
    let more = match others.len().saturating_sub(MAX_CANDIDATES) {
        0 => String::new(),
        hidden => format!(" and {hidden} more"),
    };
    let shown = others.chunks(MAX_CANDIDATES).next()?.join(", ");
    Some(format!("Other places that held the data: {shown}{more}"))
}

/// Innermost first, without Node's own. Empty where no probe saw it happen.
pub fn frames<'a>(model: &'a Model, by: &RequestRef) -> impl Iterator<Item = &'a Frame> + use<'a> {
    let frames = by.stack.into_iter().flat_map(|stack| model.profile.frames(stack).rev());
    frames.filter(|frame| !frame.file.starts_with("node:"))
}

/// The leaks of the findings at medium or above, in the order of their reads.
pub fn leaks<'a>(analysis: &'a Analysis) -> Vec<(&'a Finding, &'a Handover)> {
    let alarms = analysis.findings.iter().filter(|finding| finding.severity >= Severity::Medium);
    let mut leaks: Vec<_> = alarms
        .flat_map(|finding| finding.handovers.iter().map(move |leak| (finding, leak)))
        .collect();
    leaks.sort_by_key(|(_, leak)| leak.read.at_ns);
    leaks.dedup_by_key(|(_, leak)| (leak.read.request, leak.read.at_ns));
    leaks
}

/// `None` where only one process was traced.
pub fn processes(model: &Model, finding: &Finding) -> Option<String> {
    model.other_processes().next().and(finding.processes.first())?;
    let mut names: Vec<String> = finding
        .processes
        .iter()
        .take(MAX_PROCESSES)
        .map(|&process| words::process(model.target_of(process)))
        .collect();
    let count = finding.processes.len();
    names.extend((count > MAX_PROCESSES).then(|| "more".into()));
    Some(format!(
        "Seen in {count} of {} processes: {}",
        model.processes().count(),
        names.join(", ")
    ))
}

pub fn headline(finding: &Finding) -> String {
    format!("{} at {}: {}", finding.rule.id, place(finding), finding.summary)
}

/// Its rule and its place, with no file.
pub fn name(finding: &Finding) -> String {
    let function = finding.function.as_ref().map(|frame| &*frame.function);
    function
        .or(finding.place())
        .map_or(finding.rule.id.into(), |place| format!("{} at {place}", finding.rule.id))
}

/// When a step happened by the wall clock, and the ids by which the logs know its request.
pub fn log_reference(model: &Model, request: Seq, at_ns: Nanos) -> String {
    let LogIds { request_id, trace_id } = LogIds::of(request, &model.requests);
    let ids = [("request id", request_id), ("trace id", trace_id)];
    let ids = ids.into_iter().filter_map(|(name, id)| Some(format!(", {name} {}", id?)));
    words::utc(&model.header, at_ns) + &String::from_iter(ids)
}

pub fn who(by: &RequestRef) -> String {
    format!("{} in {} #{}", by.user, by.tool, by.request)
}

/// What to say when there is no finding.
pub fn none(analysis: &Analysis) -> String {
    match gaps::too_little_seen(&analysis.gaps) {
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
    let notes = candidates(finding).into_iter().chain(processes(model, finding));
    lines.extend(notes.map(|sentence| format!("  {sentence}")));
    for evidence in finding.clearest_first().into_iter().take(1).flatten() {
        let Some(by) = &evidence.by else {
            lines.extend(
                (evidence.what != finding.summary).then(|| format!("{:14}{}", "", evidence.what)),
            );
            continue;
        };
        lines.push(format!("  {:>10}  {} {}", words::instant(by.at_ns), who(by), evidence.what));
        for (depth, frame) in frames(model, by).take(MAX_FRAMES).enumerate() {
            lines.push(format!("{:16}at {}", "", words::frame(frame)));
            let source = model.profile.source_line(&frame.location()).filter(|_| depth == 0);
            lines.extend(source.map(|source| format!("{:19}{source}", "")));
        }
    }
    let last = finding
        .clearest_first()
        .first()
        .and_then(|steps| steps.iter().rev().find_map(|step| step.by.as_ref()));
    lines.extend(
        last.map(|by| format!("  In the logs: {}", log_reference(model, by.request, by.at_ns))),
    );
    if let Some((heading, calls)) = super::check::reproduction(model, finding) {
        lines.push(format!("  {heading}:"));
        lines.extend(calls.iter().zip(1..).map(|(call, number)| format!("    {number}. {call}")));
    }
    lines.push(format!("  Fix: {}", finding.advice()));
    lines.iter().map(|line| plain(line).into_owned()).collect()
}
