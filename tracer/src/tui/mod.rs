//! The live view: its keys and what is selected. `draw` turns that and the model into a screen.

mod draw;

use crate::{config::Config, model::Model, report::Analysis};
use anyhow::{Context, Result};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers},
    widgets::TableState,
};
use std::time::{Duration, Instant};

const REDRAW_INTERVAL: Duration = Duration::from_millis(250);
const PAGE_ROWS: u16 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum View {
    Users,
    Requests,
    State,
    Random,
    Findings,
    Coverage,
}

const VIEWS: [(View, &str); 6] = [
    (View::Users, "Users"),
    (View::Requests, "Requests"),
    (View::State, "State"),
    (View::Random, "Math.random"),
    (View::Findings, "Findings"),
    (View::Coverage, "Coverage"),
];

#[derive(Default)]
struct Cursor {
    view: usize,
    table: TableState,
}

/// Holds the terminal, and gives it back when dropped or on a panic.
pub struct Screen {
    terminal: DefaultTerminal,
    cursor: Cursor,
    drawn: Option<Instant>,
}

impl Screen {
    pub fn open() -> Result<Self> {
        let terminal =
            ratatui::try_init().context("cannot use this terminal. Use `skillspy record`")?;
        Ok(Self { terminal, cursor: Cursor::default(), drawn: None })
    }

    /// Takes the keys that are waiting, and redraws when that is due. False once the user leaves.
    pub fn update(&mut self, model: &Model, config: &Config) -> Result<bool> {
        while event::poll(Duration::ZERO)? {
            if let Event::Key(key) = event::read()?
                && !self.cursor.on_key(key)
            {
                return Ok(false);
            }
            self.drawn = None;
        }
        if self.drawn.is_none_or(|at| at.elapsed() >= REDRAW_INTERVAL) {
            self.terminal.draw(|frame| {
                draw::screen(frame, &Analysis::of(model, config), &mut self.cursor)
            })?;
            self.drawn = Some(Instant::now());
        }
        Ok(true)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone cannot be told so either.
        let _ = ratatui::try_restore();
    }
}

impl Cursor {
    fn on_key(&mut self, key: KeyEvent) -> bool {
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Tab | KeyCode::Right | KeyCode::Char('l') => self.show(self.view + 1),
            KeyCode::BackTab | KeyCode::Left | KeyCode::Char('h') => {
                self.show(self.view + VIEWS.len() - 1)
            }
            KeyCode::Down | KeyCode::Char('j') => self.table.select_next(),
            KeyCode::Up | KeyCode::Char('k') => self.table.select_previous(),
            KeyCode::PageDown => self.table.scroll_down_by(PAGE_ROWS),
            KeyCode::PageUp => self.table.scroll_up_by(PAGE_ROWS),
            KeyCode::Home | KeyCode::Char('g') => self.table.select_first(),
            KeyCode::End | KeyCode::Char('G') => self.table.select_last(),
            _ => {}
        }
        true
    }

    fn show(&mut self, view: usize) {
        *self = Self { view: view % VIEWS.len(), table: TableState::default().with_selected(0) };
    }
}
