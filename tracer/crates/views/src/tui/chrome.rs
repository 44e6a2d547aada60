//! What stands around every page: the header, the tabs and the keys.

use super::{
    Source,
    pages::VIEWS,
    theme::{self, ACCENT, ALARM, CHOSEN, FAINT, GOOD, PLAIN, STRONG, WARNING},
};
use ratatui::{
    Frame,
    text::{Line, Span, Text},
    widgets::{Paragraph, Wrap},
};
use skillspy_analysis::{
    Analysis,
    model::Model,
    verdict::Verdict,
    words::{self, clip, count, plain},
};
use skillspy_event::{EndReason, Nanos};
use unicode_width::UnicodeWidthStr;

/// In fewer columns or rows, the header and the keys leave no room for a page.
const LEAST_SIZE: (u16, u16) = (40, 12);
/// A live trace shows its request rate over this much of the past.
const RATE_WINDOW_NS: Nanos = 5_000_000_000;

/// Whether the terminal is too small. If so, it draws a message that says so.
pub fn is_too_small(frame: &mut Frame) -> bool {
    let (area, (width, height)) = (frame.area(), LEAST_SIZE);
    let is_too_small = area.width < width || area.height < height;
    if is_too_small {
        let advice = format!("Make this at least {width}×{height}, or press q");
        frame.render_widget(Paragraph::new(advice).wrap(Wrap { trim: true }), area);
    }
    is_too_small
}

fn rate(model: &Model, since_ns: Nanos) -> f64 {
    let recent = || {
        model.requests.rows().rev().take_while(|row| row.request.at_ns >= since_ns).count() as u64
    };
    let requests = if since_ns == 0 { model.requests.total() } else { recent() };
    requests as f64 * 1e9 / (model.now_ns - since_ns).max(1_000_000_000) as f64
}

pub fn header(analysis: &Analysis, source: Source, is_paused: bool, width: u16) -> Text<'static> {
    let (model, header) = (analysis.model, &analysis.model.header);
    let (status, status_style) = match (source, model.end) {
        _ if is_paused => ("paused", WARNING.reversed()),
        (Source::Recording, _) => ("recording", ACCENT),
        (Source::Replay, _) => ("replay", ACCENT),
        (_, None) => ("live", GOOD),
        (_, Some(EndReason::TargetExited)) => ("target exited", ALARM),
        (_, Some(EndReason::Stopped)) => ("stopped", WARNING),
    };
    let caveat = match (header.keep_values, header.pseudonymized) {
        (true, _) => " --keep-values",
        (_, true) => " pseudonymized",
        _ => "",
    };
    let target = &header.target;
    let about = format!(
        "  {}  pid {}  Node {}  {}",
        words::duration(model.now_ns),
        target.pid,
        target.node,
        target.command
    );
    let mut first = Line::from(vec![
        Span::styled(" skillspy ", STRONG),
        Span::styled(status, status_style),
        Span::styled(caveat, WARNING),
    ]);
    first.push_span(
        clip(&plain(&about), usize::from(width).saturating_sub(first.width())).into_owned(),
    );

    // While it runs, the figures are those of the last seconds.
    let is_over = model.end.is_some() || source == Source::Recording;
    let rate = rate(model, if is_over { 0 } else { model.now_ns.saturating_sub(RATE_WINDOW_NS) });
    let cost = if is_over { model.cost.share() } else { model.cost.recent_share() };
    let warn_if = |is_bad: bool| if is_bad { WARNING } else { PLAIN };
    let (users, requests, lost) =
        (analysis.users.len() as u64, model.requests.total(), model.coverage.lost_events());
    let followed = if model.requests.ended() == 0 {
        "none".into()
    } else {
        words::percent(analysis.attributed_share)
    };
    let is_partly_blind = model.coverage.notes.iter().any(|(code, _)| code.hides_leaks());
    let second = Line::from(vec![
        Span::raw(format!(
            " {}  {}  {rate:.0}/s  ",
            count(users, "user"),
            count(requests, "request")
        )),
        Span::styled(
            format!("cost {}  ", cost.map_or("?".into(), |share| format!("{:.1}%", 100.0 * share))),
            warn_if(cost.zip(header.budget).is_some_and(|(cost, budget)| cost > budget)),
        ),
        Span::raw(format!("{followed} followed  ")),
        Span::styled(format!("{lost} lost"), warn_if(lost > 0)),
        Span::styled(if is_partly_blind { "  partly blind" } else { "" }, WARNING),
    ]);

    let resident = model.rss_bytes.map_or("?".into(), words::bytes);
    let second = if header.no_probes {
        Line::raw(format!(" no probes  {resident} resident"))
    } else {
        second
    };
    let verdict = Verdict::of(analysis);
    let banner =
        format!(" {:width$}", clip(&verdict.text, usize::from(width) - 1), width = width.into());
    Text::from(vec![first, second, Line::styled(banner, theme::verdict(verdict.level))])
}

/// The names of the views. If they do not fit, the spacing shrinks, and then the first ones are
/// left out.
pub fn tabs(view: usize, width: u16) -> Line<'static> {
    let is_roomy = VIEWS.iter().map(|view| view.0.len() + 2).sum::<usize>() <= usize::from(width);
    let tab = |(index, name): (usize, &str)| {
        let (left, right) = (is_roomy || index != view + 1, is_roomy || index == view);
        let text = format!("{}{name}{}", " ".repeat(left.into()), " ".repeat(right.into()));
        Span::styled(text, if index == view { CHOSEN.bold() } else { PLAIN })
    };
    let tabs: Vec<Span> = VIEWS.iter().map(|view| view.0).enumerate().map(tab).collect();
    let fits = |first: &usize| {
        tabs[*first..=view].iter().map(Span::width).sum::<usize>() <= usize::from(width)
    };
    Line::from(tabs[(0..view).find(fits).unwrap_or(view)..].to_vec())
}

/// A rule, with the pages that are open and the filter in it.
pub fn trail(titles: &[String], filter: &str, width: u16) -> Line<'static> {
    let mut text: String = titles.iter().map(|title| format!(" › {}", plain(title))).collect();
    if !filter.is_empty() {
        text += &format!(" /{}", plain(filter));
    }
    text += if text.is_empty() { "" } else { " " };
    let rule = "─".repeat(usize::from(width).saturating_sub(text.width() + 1));
    Line::from(vec![
        Span::styled("─", FAINT),
        Span::styled(text, ACCENT),
        Span::styled(rule, FAINT),
    ])
}

pub fn prompt(filter: &str) -> Line<'static> {
    let typed = Span::raw(format!(" /{}", plain(filter)));
    Line::from(vec![
        typed,
        Span::styled(" ", CHOSEN),
        Span::styled("   Enter keeps it, Esc clears it", FAINT),
    ])
}

pub fn notice(text: &str) -> Line<'static> {
    Line::styled(format!(" {}", plain(text)), WARNING)
}

/// The hints for as many keys as fit. Help and quit are always shown.
pub fn keys(
    page_keys: &[(&'static str, &'static str)],
    has_parent: bool,
    width: u16,
) -> Line<'static> {
    const ALWAYS: [(&str, &str); 2] = [("?", "help"), ("q", "quit")];
    let first = if has_parent { ("Esc", "back") } else { ("Tab", "view") };
    let mut keys =
        [&[first], page_keys, &[("w", "save"), ("/", "filter"), ("p", "pause")]].concat();
    let width_of = |keys: &[(&str, &str)]| {
        keys.iter().map(|(key, does)| key.width() + does.width() + 3).sum::<usize>()
    };
    while width_of(&keys) + width_of(&ALWAYS) > usize::from(width) && keys.pop().is_some() {}
    let spans = keys.into_iter().chain(ALWAYS).flat_map(|(key, does)| {
        [Span::styled(format!(" {key}"), ACCENT.bold()), Span::styled(format!(" {does} "), FAINT)]
    });
    spans.collect()
}
