//! The terminal UI. `app` says what is shown, `pages` draw the model, and `chrome` what is around them.

mod app;
mod chrome;
mod lanes;
mod list;
mod page;
mod pages;
mod prose;
#[cfg(test)]
mod tests;
mod theme;

pub use app::{App, Source, Wish};

use crate::report::Analysis;
use anyhow::{Context, Result};
use ratatui::{
    DefaultTerminal,
    crossterm::{
        event::{self, Event},
        execute,
        terminal::{EnterAlternateScreen, enable_raw_mode},
    },
};
use std::{io, time::Duration};

/// Holds the terminal, and gives it back when dropped or on a panic.
pub struct Screen {
    terminal: DefaultTerminal,
    pub app: App,
}

impl Screen {
    pub fn open(source: Source) -> Result<Self> {
        let terminal =
            ratatui::try_init().context("cannot use this terminal. Use `skillspy record`")?;
        Ok(Self { terminal, app: App::new(source) })
    }

    pub fn draw(&mut self, analysis: &Analysis) -> io::Result<()> {
        self.terminal.draw(|frame| {
            self.app.draw(frame, analysis);
            theme::honour_no_color(frame.buffer_mut());
        })?;
        Ok(())
    }

    /// Answers one key or change of size, if one comes within `patience`.
    pub fn listen(&mut self, analysis: &Analysis, patience: Duration) -> io::Result<Option<Wish>> {
        if !event::poll(patience)? {
            return Ok(None);
        }
        let wish = match event::read()? {
            Event::Key(key) => self.app.on_key(key, analysis),
            _ => Wish::Stay,
        };
        // A page knows its rows by its last drawing, so each key needs a fresh one.
        self.draw(analysis)?;
        Ok(Some(wish))
    }

    /// Gives the terminal back while `work` runs. One that has gone shows at the next drawing.
    pub fn put_away_for(&mut self, work: &dyn Fn()) {
        let _ = (ratatui::try_restore(), self.terminal.show_cursor());
        work();
        let _ = (
            enable_raw_mode(),
            execute!(io::stdout(), EnterAlternateScreen),
            self.terminal.clear(),
        );
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone cannot be told so either.
        let _ = ratatui::try_restore();
    }
}
