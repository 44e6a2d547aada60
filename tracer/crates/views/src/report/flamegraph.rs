//! Folded stacks, and those as an SVG: of one recording, or of one against another.

use super::{
    Options, caveat,
    stacks::{Label, Scope, wording},
};
use anyhow::{Context, Result, ensure};
use inferno::flamegraph;
use skillspy_analysis::{
    model::Model,
    words::{self, plain},
};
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

/// Two recordings have other users, and perhaps other line numbers.
fn comparable_name(label: &Label) -> Option<String> {
    match label {
        Label::User(_) => None,
        Label::Frame(frame) if !frame.native => {
            Some(format!("{} ({})", frame.function, words::short_file(&frame.file)))
        }
        Label::State(place) => Some(format!("{} ({})", place.path, words::short_file(&place.file))),
        _ => Some(label.name()),
    }
}

fn counts(
    model: &Model,
    scope: &Scope,
    name: fn(&Label) -> Option<String>,
) -> BTreeMap<String, u64> {
    let mut counts: BTreeMap<String, u64> = BTreeMap::new();
    for stack in scope.stacks(model) {
        let names: Vec<String> =
            stack.labels().iter().filter_map(name).map(|name| frame_name(&name)).collect();
        let total = counts.entry(names.join(";")).or_default();
        *total = total.saturating_add(stack.count);
    }
    counts
}

fn seconds(model: &Model) -> f64 {
    model.now_ns.min(*model.focus.end()).saturating_sub(*model.focus.start()).max(1) as f64 / 1e9
}

/// With a base, each line has its count before and after. `base_factor` scales the first.
fn lines(model: &Model, options: &Options, base_factor: f64) -> Vec<String> {
    let Some((base, base_users)) = options.base else {
        let counts = counts(model, &options.scope, |label| Some(label.name())).into_iter();
        return counts.map(|(stack, count)| format!("{stack} {count}")).collect();
    };
    let before =
        counts(base, &Scope { users: base_users.into(), ..options.scope.clone() }, comparable_name);
    let mut after = counts(model, &options.scope, comparable_name);
    before.keys().for_each(|stack| _ = after.entry(stack.clone()).or_default());
    let line = |(stack, count): (String, u64)| {
        let before = before.get(&stack).map_or(0.0, |&count| count as f64 * base_factor);
        format!("{stack} {} {count}", before.round() as u64)
    };
    after.into_iter().map(line).collect()
}

pub fn folded(model: &Model, options: &Options, out: &mut dyn Write) -> Result<()> {
    // Not every reader of this format knows comments, so only the warning is worth one.
    let warning =
        caveat(&model.header).filter(|_| model.header.keep_values).map(|text| format!("# {text}"));
    Ok(warning
        .iter()
        .chain(&lines(model, options, 1.0))
        .try_for_each(|line| writeln!(out, "{line}"))?)
}

pub fn svg(model: &Model, options: &Options, out: &mut dyn Write) -> Result<()> {
    let scope = &options.scope;
    let lines =
        lines(model, options, options.base.map_or(1.0, |(base, _)| seconds(model) / seconds(base)));
    ensure!(
        lines.iter().any(|line| !line.ends_with(" 0")),
        "the recording has {}. Record while there is traffic, or narrow it less",
        scope.why_empty(model)
    );
    // inferno adds counts up as signed words.
    let total = lines
        .iter()
        .flat_map(|line| line.rsplit(' ').take(2))
        .filter_map(|count| count.parse::<u64>().ok());
    ensure!(
        total.fold(0, u64::saturating_add) < 1 << 48,
        "the recording is damaged: its counts cannot be. Copy it again"
    );

    let (target, (subject, unit)) = (&model.header.target, wording(scope.measure));
    let mut drawing = flamegraph::Options::default();
    drawing.title = match options.base {
        Some(_) => {
            format!("{subject} by tool: red is more each second than in the base, and blue less")
        }
        None => format!("{subject} by user and tool"),
    };
    drawing.title.extend(caveat(&model.header).map(|text| format!(" ({text})")));
    let limits = scope.limits(model).map(|limits| format!("only {limits}; ")).unwrap_or_default();
    drawing.subtitle = Some(format!("{limits}process {}: {}", target.pid, plain(&target.command)));
    drawing.text_truncate_direction = flamegraph::TextTruncateDirection::Right;
    (drawing.count_name, drawing.deterministic) = (unit.into(), true);
    // inferno hides the kind of a write error, which tells a closed pipe from a full disk.
    let mut svg = Vec::new();
    flamegraph::from_lines(&mut drawing, lines.iter().map(String::as_str), &mut svg)?;
    let drawn = svg.trim_ascii_end().strip_suffix(b"</svg>").context("the SVG has no end")?;
    out.write_all(drawn)?;
    Ok(writeln!(out, "<script><![CDATA[{}]]></script></svg>", include_str!("html/search.js"))?)
}
