//! CPU samples as folded stacks, and those as an SVG.

use super::{
    VALUES_KEPT,
    words::{self, plain},
};
use crate::model::{Model, Root};
use anyhow::{Result, ensure};
use inferno::flamegraph::{self, Options};
use std::{collections::BTreeMap, io::Write};

/// A semicolon would start a new frame, and a line that starts with `#` is a comment.
fn frame_name(name: &str) -> String {
    let name = plain(name.trim()).replace(';', "\\u{3b}");
    match name.strip_prefix('#') {
        Some(rest) if rest.starts_with(' ') || rest.is_empty() => format!("\\u{{23}}{rest}"),
        _ if name.is_empty() => "(empty)".into(),
        _ => name,
    }
}

pub fn folded(model: &Model) -> Vec<String> {
    let mut counts: BTreeMap<String, u64> = BTreeMap::new();
    for ((root, stack), count) in model.profile.counts(crate::model::Measure::Cpu, &model.requests) {
        let mut names = match &root {
            Root::Request { user, operation } => vec![frame_name(user), frame_name(operation)],
            Root::Nobody => vec!["(no request)".into()],
            Root::Unknown => vec!["(unknown request)".into()],
        };
        let depth = names.len();
        names.extend(model.profile.frames(stack).map(|frame| frame_name(&words::frame(frame))));
        if names.len() == depth {
            names.push("(unknown)".into());
        }
        *counts.entry(names.join(";")).or_default() += count;
    }
    let notice = model.header.keep_values.then(|| format!("# {VALUES_KEPT}"));
    notice
        .into_iter()
        .chain(counts.into_iter().map(|(stack, count)| format!("{stack} {count}")))
        .collect()
}

pub fn svg(model: &Model, out: &mut dyn Write) -> Result<()> {
    let lines = folded(model);
    ensure!(
        lines.iter().any(|line| !line.starts_with("# ")),
        "the recording has no CPU samples: the target was idle. Record while it has traffic"
    );
    let target = &model.header.target;
    let mut options = Options::default();
    options.title = format!(
        "CPU by user and tool{}",
        if model.header.keep_values { format!(" ({VALUES_KEPT})") } else { String::new() }
    );
    options.subtitle = Some(format!("process {}: {}", target.pid, plain(&target.command)));
    options.deterministic = true;
    // inferno hides the kind of a write error, which tells a closed pipe from a full disk.
    let mut svg = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    Ok(out.write_all(&svg)?)
}
