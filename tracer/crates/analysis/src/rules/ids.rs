//! Gives each finding an id that survives new line numbers, a new folder and a new process.

use super::Finding;
use crate::words::short_file;
use skillspy_event::{Frame, redact::looks_generated};
use std::{collections::BTreeSet, sync::Arc};

const DIGITS: usize = 16;

/// A file's name without its folders, and without the hash that a bundler puts into it.
fn stable_file(file: &str) -> String {
    let name = short_file(file).rsplit('/').next().unwrap_or_default();
    Vec::from_iter(name.split(['-', '.']).filter(|part| !looks_generated(part))).join(".")
}

/// What names the place, and what tells it from another with the same name.
fn names(finding: &Finding) -> (String, String) {
    match (&finding.function, &finding.state) {
        (Some(frame), _) => {
            let is_named = &*frame.function != Frame::ANONYMOUS;
            let name = if is_named { &frame.function } else { &finding.subject };
            (format!("{name} {}", stable_file(&frame.file)), finding.subject.to_string())
        }
        (None, Some(place)) => {
            let folder = place.file.rsplit('/').nth(1).unwrap_or_default();
            let name = format!("{} {}", place.variable(), stable_file(&place.file));
            (name, format!("{} {folder}", place.path))
        }
        (None, None) => (finding.subject.to_string(), String::new()),
    }
}

fn id_of(rule: &str, name: &str) -> Arc<str> {
    blake3::hash(format!("{rule} {name}").as_bytes()).to_hex()[..DIGITS].into()
}

pub fn assign(findings: &mut [Finding]) {
    // Severities differ between traces, so their order must not decide who gets the plain id.
    let mut in_order = Vec::from_iter(findings);
    in_order.sort_by_cached_key(|finding| (names(finding), finding.key()));
    let mut taken = BTreeSet::new();
    for finding in in_order {
        let (name, detail) = names(finding);
        let longer = (0..).map(|number| format!("{name} {detail} {number}"));
        let mut ids =
            [name.clone()].into_iter().chain(longer).map(|name| id_of(finding.rule.id, &name));
        finding.id = ids.find(|id| taken.insert(id.clone())).unwrap_or_default();
    }
}
