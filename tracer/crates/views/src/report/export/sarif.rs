//! Findings as SARIF 2.1.0, in the part of it that GitHub's code scanning reads.

use crate::report::{caveat, findings};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use skillspy_analysis::{
    Analysis,
    gaps::Gap,
    model::Model,
    rules::{Evidence, Finding, RULES, Rule, Severity},
    words::{self, plain},
};
use skillspy_event::{Frame, Location, facts::RequestRef};
use std::{
    collections::BTreeSet,
    io::{Result, Write},
};

const SCHEMA: &str =
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
const NOT_IN_A_PATH: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'@');
/// For a finding that has no place, in a process that has no main script.
const LAST_RESORT: &str = "package.json";

struct Log<'a> {
    model: &'a Model,
    /// The folder that files are named from. It ends with a slash.
    root: Option<String>,
}

/// In a message, brackets would make a link and braces a placeholder.
fn message(text: &str) -> Value {
    let text = plain(text).replace('\\', "\\\\").replace('[', "\\[").replace(']', "\\]");
    json!({ "text": text.replace('{', "{{").replace('}', "}}") })
}

/// SARIF's level, and the score from which GitHub takes its own.
fn grade(severity: Severity) -> (&'static str, &'static str) {
    match severity {
        Severity::Critical => ("error", "9.5"),
        Severity::High => ("error", "8.0"),
        Severity::Medium => ("warning", "5.5"),
        Severity::Low => ("note", "2.0"),
        Severity::Info => ("note", "0.5"),
    }
}

pub fn write(analysis: &Analysis, source_root: Option<&str>, out: &mut dyn Write) -> Result<()> {
    let (model, header) = (analysis.model, &analysis.model.header);
    let root = source_root
        .or(header.root.as_deref())
        .map(|root| format!("{}/", root.trim_end_matches('/')));
    let log = Log { model, root };
    let notes = caveat(header)
        .map(str::to_owned)
        .into_iter()
        .chain(analysis.gaps.iter().map(Gap::sentence))
        .chain(analysis.silenced.iter().map(|finding| {
            format!(
                "{} is silenced: {}",
                findings::headline(finding),
                finding.silenced.as_deref().unwrap_or_default()
            )
        }));
    let notes: Vec<Value> =
        notes.map(|note| json!({ "level": "note", "message": message(&note) })).collect();
    let results =
        |findings: &[Finding]| Vec::from_iter(findings.iter().map(|finding| log.result(finding)));
    let run = json!({
        "tool": { "driver": {
            "name": "skillspy",
            "version": env!("CARGO_PKG_VERSION"),
            "rules": RULES.map(|rule| describe(rule, &analysis.findings)),
        } },
        "invocations": [{
            "executionSuccessful": true,
            "startTimeUtc": words::date(header.started_unix_ms),
            "toolExecutionNotifications": notes,
        }],
        "results": results(&analysis.findings),
        // GitHub ignores `suppressions`, and would open an alert for each of these.
        "properties": { "silenced": results(&analysis.silenced) },
    });
    let document = json!({ "$schema": SCHEMA, "version": "2.1.0", "runs": [run] });
    serde_json::to_writer_pretty(&mut *out, &document)?;
    writeln!(out)
}

/// GitHub gives all of a rule's alerts the rule's score. Without one, each has its own level.
fn describe(rule: &Rule, findings: &[Finding]) -> Value {
    let of_rule = findings.iter().filter(|finding| finding.rule.id == rule.id);
    let severities: BTreeSet<Severity> = of_rule.map(|finding| finding.severity).collect();
    let (level, score) = grade(severities.first().copied().unwrap_or(Severity::Medium));
    let mut properties = json!({ "tags": ["security"] });
    if severities.len() <= 1 {
        properties["security-severity"] = score.into();
    }
    json!({
        "id": rule.id,
        "name": rule.name,
        "shortDescription": message(rule.name),
        "fullDescription": message(&format!("{}. {}", rule.name, rule.fix)),
        "help": message(rule.fix),
        "defaultConfiguration": { "level": level },
        "properties": properties,
    })
}

/// Not one of the names that stand in for a file, such as `globalThis`, `(eval)` or `node:fs`.
fn is_in_a_file(place: &Location) -> bool {
    place.line.is_some() && !place.file.starts_with(['(', '[']) && !place.file.starts_with("node:")
}

impl Log<'_> {
    fn uri(&self, file: &str) -> String {
        let file = self.root.as_deref().and_then(|root| file.strip_prefix(root)).unwrap_or(file);
        let scheme = if file.starts_with('/') { "file://" } else { "" };
        format!("{scheme}{}", utf8_percent_encode(file, NOT_IN_A_PATH))
    }

    fn location(&self, Location { file, line, column }: &Location) -> Value {
        let mut region = json!({ "startLine": line.unwrap_or(1).max(1) });
        if let Some(column) = column.filter(|&column| column > 0) {
            region["startColumn"] = column.into();
        }
        json!({ "physicalLocation": { "artifactLocation": { "uri": self.uri(file) }, "region": region } })
    }

    fn frame_of(&self, by: &RequestRef) -> Option<Location> {
        findings::frames(self.model, by).map(Frame::location).find(is_in_a_file)
    }

    /// Code scanning drops a result that has no file.
    fn place_of(&self, finding: &Finding) -> Location {
        let mut requests = finding.examples.iter().flatten().flat_map(|evidence| &evidence.by);
        let direct = findings::location(finding);
        let script = self.model.header.script.as_deref().unwrap_or(LAST_RESORT);
        direct
            .clone()
            .filter(is_in_a_file)
            .or_else(|| requests.find_map(|by| self.frame_of(by)))
            .or(direct.filter(|place| place.file.contains('/')))
            .unwrap_or_else(|| Location::of_file(script.into()))
    }

    fn result(&self, finding: &Finding) -> Value {
        let place = &self.place_of(finding);
        let step = |evidence: &Evidence| {
            let by = evidence.by.as_ref();
            let mut location =
                self.location(by.and_then(|by| self.frame_of(by)).as_ref().unwrap_or(place));
            let who = by.map(|by| findings::who(by) + " ").unwrap_or_default();
            location["message"] = message(&format!("{who}{}", evidence.what));
            json!({ "location": location })
        };
        let flows = finding.examples.iter().filter(|example| !example.is_empty());
        let flows = flows.map(|example| json!({ "threadFlows": [{ "locations": example.iter().map(step).collect::<Vec<_>>() }] }));
        // The fingerprint has no line in it, so that an alert survives an edit above it.
        let name = finding
            .function
            .as_ref()
            .map(|frame| &frame.function)
            .or(finding.state.as_ref().map(|place| &place.path));
        // State outside the process is shown at whichever line was seen, which differs between runs.
        let is_outside = finding.state.is_some() && findings::location(finding).is_none();
        let file = if is_outside { String::new() } else { self.uri(&place.file) };
        let identity = blake3::hash(
            format!("{} {file} {}", finding.rule.id, name.unwrap_or(&finding.subject)).as_bytes(),
        );
        let suppressions = finding
            .silenced
            .iter()
            .map(|reason| json!({ "kind": "external", "justification": reason }));
        json!({
            "ruleId": finding.rule.id,
            "ruleIndex": RULES.iter().position(|rule| rule.id == finding.rule.id),
            "level": grade(finding.severity).0,
            "message": message(&format!("{}: {}. {}", findings::place(finding), finding.summary, finding.advice())),
            "locations": [self.location(place)],
            "codeFlows": flows.collect::<Vec<_>>(),
            "occurrenceCount": finding.count.max(1),
            // GitHub reads only the second of these.
            "partialFingerprints": {
                "place/v1": &identity.to_hex()[..32],
                "primaryLocationLineHash": format!("{}:1", &identity.to_hex()[..16]),
            },
            "suppressions": suppressions.collect::<Vec<_>>(),
            "properties": {
                "severity": finding.severity,
                "confidence": finding.confidence,
                "users": finding.users,
                "tools": finding.tools,
                "place": finding.place(),
                "candidates": Vec::from_iter(finding.candidates.iter().map(|place| &place.path)),
            },
        })
    }
}
