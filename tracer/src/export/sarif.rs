//! Findings as SARIF 2.1.0, for code scanning.

use crate::{
    event::{Frame, Location, facts::Party},
    model::Model,
    report::{
        Analysis, blind_spots, caveat, findings,
        words::{self, plain},
    },
    rules::{Evidence, Finding, RULES, Rule, Severity},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use std::{
    io::{Result, Write},
    sync::Arc,
};

const SCHEMA: &str =
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
const NOT_IN_A_PATH: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'@');

struct Log<'a> {
    model: &'a Model,
    /// Ends with a slash.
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
        .chain(blind_spots::list(model, &analysis.users));
    let notes: Vec<Value> =
        notes.map(|note| json!({ "level": "note", "message": message(&note) })).collect();
    let results = analysis.findings.iter().chain(&analysis.silenced);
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
        "results": results.map(|finding| log.result(finding)).collect::<Vec<_>>(),
    });
    let document = json!({ "$schema": SCHEMA, "version": "2.1.0", "runs": [run] });
    serde_json::to_writer_pretty(&mut *out, &document)?;
    writeln!(out)
}

/// A rule is as grave as its gravest finding.
fn describe(rule: &Rule, findings: &[Finding]) -> Value {
    let own = findings.iter().filter(|finding| finding.rule.id == rule.id);
    let (level, score) =
        grade(own.map(|finding| finding.severity).max().unwrap_or(Severity::Medium));
    json!({
        "id": rule.id,
        "name": rule.name,
        "shortDescription": message(rule.name),
        "fullDescription": message(&format!("{}. {}", rule.name, rule.fix)),
        "help": message(rule.fix),
        "defaultConfiguration": { "level": level },
        "properties": { "tags": ["security"], "security-severity": score },
    })
}

impl Log<'_> {
    fn uri(&self, file: &str) -> String {
        let file = self.root.as_deref().and_then(|root| file.strip_prefix(root)).unwrap_or(file);
        let scheme = if file.starts_with('/') { "file://" } else { "" };
        format!("{scheme}{}", utf8_percent_encode(file, NOT_IN_A_PATH))
    }

    fn location(&self, place: Option<&Location>) -> Value {
        let Some(Location { file, line, column }) = place else { return json!({}) };
        let mut physical = json!({ "artifactLocation": { "uri": self.uri(file) } });
        if let Some(line) = line.filter(|&line| line > 0) {
            physical["region"] = json!({ "startLine": line });
            if let Some(column) = column.filter(|&column| column > 0) {
                physical["region"]["startColumn"] = column.into();
            }
        }
        json!({ "physicalLocation": physical })
    }

    fn frame_of(&self, party: &Party) -> Option<Location> {
        findings::frames(self.model, party).next().map(Frame::location)
    }

    fn result(&self, finding: &Finding) -> Value {
        // Code scanning drops a result that has no file.
        let script: Option<Arc<str>> = self.model.header.script.as_deref().map(Into::into);
        let mut parties = finding.examples.iter().flatten().flat_map(|evidence| &evidence.party);
        let place = findings::location(finding)
            .or_else(|| parties.find_map(|party| self.frame_of(party)))
            .or(script.map(|file| Location { file, line: Some(1), column: None }));
        let place = place.as_ref();
        let step = |evidence: &Evidence| {
            let party = evidence.party.as_ref();
            let mut location =
                self.location(party.and_then(|party| self.frame_of(party)).as_ref().or(place));
            let who = party.map(|party| findings::who(party) + " ").unwrap_or_default();
            location["message"] = message(&format!("{who}{}", evidence.what));
            json!({ "location": location })
        };
        let flows = finding.examples.iter().filter(|example| !example.is_empty());
        let flows = flows.map(|example| json!({ "threadFlows": [{ "locations": example.iter().map(step).collect::<Vec<_>>() }] }));
        // Without a line, so that an alert survives an edit above it.
        let name = finding
            .function
            .as_ref()
            .map(|frame| &frame.function)
            .or(finding.state.as_ref().map(|spot| &spot.path));
        let file = place.map(|place| self.uri(&place.file)).unwrap_or_default();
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
            "message": message(&format!("{}: {}. {}", findings::place(finding), finding.summary, finding.rule.fix)),
            "locations": [self.location(place)],
            "codeFlows": flows.collect::<Vec<_>>(),
            "occurrenceCount": finding.count.max(1),
            "partialFingerprints": { "place/v1": &identity.to_hex()[..32] },
            "suppressions": suppressions.collect::<Vec<_>>(),
            "properties": { "severity": finding.severity, "confidence": finding.confidence, "users": finding.users, "tools": finding.tools },
        })
    }
}
