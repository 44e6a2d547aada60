//! Each page as it is drawn, against `snapshots/`. After a change that is meant, run
//! `INSTA_UPDATE=always cargo test -p skillspy-views` and read the diff.

use super::{Action, App, Source};
use crate::testing::{DEMO, FROZEN_DEMO, demo_with_name, model, place, with_calls};
use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode};
use skillspy_analysis::{Analysis, model::Model, policy::Policy};
use skillspy_event::Tenant;
use std::sync::LazyLock;

static MODEL: LazyLock<Model> = LazyLock::new(|| model(FROZEN_DEMO));

/// The UI on a recording, with no terminal.
struct Viewer<'a> {
    app: App,
    analysis: Analysis<'a>,
    size: (u16, u16),
}

impl<'a> Viewer<'a> {
    fn of(model: &'a Model) -> Self {
        let analysis = Analysis::of(model, &Policy::default());
        Self { app: App::new(Source::Recording), analysis, size: (80, 24) }
    }

    fn screen(&mut self) -> String {
        let mut terminal = Terminal::new(TestBackend::new(self.size.0, self.size.1)).unwrap();
        terminal.draw(|frame| self.app.draw(frame, &self.analysis)).unwrap();
        let rows = terminal.backend().buffer().content.chunks(self.size.0.into());
        let lines = rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>());
        lines.map(|line| format!("{}\n", line.trim_end())).collect()
    }

    /// Takes the names that tmux has for keys, and returns what the last one asks for.
    fn press(&mut self, keys: &str) -> Action {
        let mut action = Action::Stay;
        for name in keys.split_whitespace() {
            let key = match name {
                "Enter" => KeyCode::Enter,
                "Tab" => KeyCode::Tab,
                "Down" => KeyCode::Down,
                "Right" => KeyCode::Right,
                "PgDn" => KeyCode::PageDown,
                "BSpace" => KeyCode::Backspace,
                "Space" => KeyCode::Char(' '),
                letter => KeyCode::Char(letter.parse().unwrap()),
            };
            // A page knows its rows from its last drawing.
            self.screen();
            action = self.app.on_key(key.into(), &self.analysis);
        }
        action
    }

    fn assert_shows(&mut self, snapshot: &str) {
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(snapshot, self.screen());
        });
    }
}

#[test]
fn a_walk_through_every_page_leads_back_to_the_first() {
    let mut viewer = Viewer::of(&MODEL);
    let first = viewer.screen();
    for (keys, snapshot) in [
        ("", "findings"),
        ("j j Down Enter", "evidence"),
        ("e PgDn", "evidence-expanded"),
        ("t", "leak"),
        ("Enter", "trace"),
        ("Tab", "users"),
        ("Enter s s s s s", "slowest-requests"),
        ("Right / b o b Space p a y Enter r", "filtered-requests"),
        ("Tab", "timeline"),
        ("g + Right", "timeline-zoomed"),
        ("Tab", "state"),
        ("l", "random"),
        ("l", "flamegraph"),
        ("j l j Enter", "flamegraph-zoomed"),
        ("BSpace m m", "flamegraph-of-growth"),
        ("8", "coverage"),
        ("?", "help"),
    ] {
        viewer.press(keys);
        viewer.assert_shows(snapshot);
    }
    viewer.press("1 BSpace BSpace BSpace g");
    assert_eq!(viewer.screen(), first);
}

#[test]
fn the_findings_fit_each_size() {
    let mut viewer = Viewer::of(&MODEL);
    let first = viewer.screen();
    for (size, snapshot) in [((132, 36), "wide"), ((48, 14), "narrow"), ((20, 5), "too-small")] {
        viewer.size = size;
        viewer.assert_shows(snapshot);
    }
    viewer.size = (80, 24);
    assert_eq!(viewer.screen(), first);
}

#[test]
fn the_memory_page_shows_the_breakdown() {
    let model = model(DEMO);
    let mut viewer = Viewer::of(&model);
    viewer.app.show_memory();
    viewer.assert_shows("memory");
}

#[test]
fn a_shape_of_call_leads_to_the_request_that_waited_longest_for_it() {
    let model = with_calls(MODEL.clone(), "SELECT invoices");
    let mut viewer = Viewer::of(&model);
    for (keys, snapshot) in [("3 c", "calls"), ("Enter", "trace-with-calls")] {
        viewer.press(keys);
        viewer.assert_shows(snapshot);
    }
}

#[test]
fn tenants_and_candidates_are_shown() {
    let mut viewer = Viewer::of(&MODEL);
    let Analysis { users, findings, .. } = &mut viewer.analysis;
    users[0].tenant = Some(Tenant { name: "north".into(), source: "jwt:org_id".into() });
    findings[0].state = Some(place("redis order:*", ""));
    findings[0].candidates = vec![place("invoiceCache.#p", "cache.ts")];
    for (keys, snapshot) in [("", "candidates"), ("2", "tenants")] {
        viewer.press(keys);
        viewer.assert_shows(snapshot);
    }
}

#[test]
fn keys_are_commands_except_in_a_filter() {
    let mut viewer = Viewer::of(&MODEL);
    let actions = ["w", "q", "/ w", "q", "Enter q"].map(|keys| viewer.press(keys));
    assert_eq!(actions, [Action::Save, Action::Leave, Action::Stay, Action::Stay, Action::Leave]);
}

#[test]
fn control_characters_in_names_are_spelt_out() {
    let model = demo_with_name("\x1b[2J\x1b]0;a title\x07");
    let mut viewer = Viewer::of(&model);
    viewer.size = (132, 36);
    for key in ["1", "2", "3", "4", "5", "7"] {
        viewer.press(key);
        let screen = viewer.screen();
        assert!(screen.contains(r"\u{1b}[2J"), "{screen}");
        assert!(!screen.contains(['\x1b', '\x07']), "{screen:?}");
    }
}
