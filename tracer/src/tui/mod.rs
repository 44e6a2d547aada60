//! The live view: its keys and what is selected. `draw` turns that and the model into a screen.

mod draw;

use crate::{config::Config, model::Model, report::Analysis};
use anyhow::{Context, Result};
use ratatui::{
    DefaultTerminal,
    crossterm::{
        event::{self, Event, KeyCode, KeyEvent, KeyModifiers},
        execute,
        terminal::{EnterAlternateScreen, enable_raw_mode},
    },
    widgets::TableState,
};
use std::{
    io,
    time::{Duration, Instant},
};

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wish {
    Stay,
    Suspend,
    Leave,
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

    /// Takes the keys that are waiting, and redraws when that is due.
    pub fn update(&mut self, model: &Model, config: &Config) -> Result<Wish> {
        while event::poll(Duration::ZERO)? {
            if let Event::Key(key) = event::read()?
                && let wish @ (Wish::Suspend | Wish::Leave) = self.cursor.on_key(key)
            {
                return Ok(wish);
            }
            self.drawn = None;
        }
        if self.drawn.is_none_or(|at| at.elapsed() >= REDRAW_INTERVAL) {
            self.terminal.draw(|frame| {
                draw::screen(frame, &Analysis::of(model, config), &mut self.cursor)
            })?;
            self.drawn = Some(Instant::now());
        }
        Ok(Wish::Stay)
    }

    /// Gives the terminal back while `work` runs. One that has gone shows at the next update.
    pub fn put_away_for(&mut self, work: &dyn Fn()) {
        let _ = (ratatui::try_restore(), self.terminal.show_cursor());
        work();
        let _ = (
            enable_raw_mode(),
            execute!(io::stdout(), EnterAlternateScreen),
            self.terminal.clear(),
        );
        self.drawn = None;
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone cannot be told so either.
        let _ = ratatui::try_restore();
    }
}

impl Cursor {
    fn on_key(&mut self, key: KeyEvent) -> Wish {
        let has_control = key.modifiers.contains(KeyModifiers::CONTROL);
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Wish::Leave,
            KeyCode::Char('c') if has_control => return Wish::Leave,
            KeyCode::Char('z') if has_control => return Wish::Suspend,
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
        Wish::Stay
    }

    fn show(&mut self, view: usize) {
        *self = Self { view: view % VIEWS.len(), table: TableState::default().with_selected(0) };
    }
}
