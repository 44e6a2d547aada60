//! The terminal UI. `app` says what is shown, `pages` draw the model, and `chrome` what is around them.

mod app;
mod chrome;
mod keyboard;
mod lanes;
mod list;
mod page;
mod pages;
mod prose;
#[cfg(test)]
mod screen_tests;
#[cfg(test)]
mod tests;
mod theme;

pub use app::{Action, App, Source};

use anyhow::{Context, Result};
use keyboard::Keyboard;
use ratatui::{
    DefaultTerminal,
    crossterm::{
        event::Event,
        execute,
        terminal::{EnterAlternateScreen, enable_raw_mode},
    },
};
use rustix::termios::{Winsize, tcgetwinsize, tcsetwinsize};
use skillspy_analysis::Analysis;
use std::{
    io,
    mem::ManuallyDrop,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

/// Holds the terminal, and gives it back when dropped or on a panic.
pub struct Screen {
    /// It is never dropped, since ratatui's drop panics on a terminal that has hung up.
    terminal: ManuallyDrop<DefaultTerminal>,
    keyboard: Keyboard,
    pub app: App,
}

/// A serial console says that it has no size, and would stay blank.
fn assume_a_size() {
    if tcgetwinsize(io::stdout()).is_ok_and(|size| size.ws_col == 0 || size.ws_row == 0) {
        let size = Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        let _ = tcsetwinsize(io::stdout(), size);
    }
}

impl Screen {
    /// Ctrl-C sets `interrupted`.
    pub fn open(source: Source, interrupted: Arc<AtomicBool>) -> Result<Self> {
        const UNUSABLE: &str = "cannot use this terminal. Use `skillspy record`";
        let keyboard = Keyboard::open(interrupted).context(UNUSABLE)?;
        assume_a_size();
        let terminal = ManuallyDrop::new(ratatui::try_init().context(UNUSABLE)?);
        Ok(Self { terminal, keyboard, app: App::new(source) })
    }

    pub fn draw(&mut self, analysis: &Analysis) -> io::Result<()> {
        self.terminal.draw(|frame| {
            self.app.draw(frame, analysis);
            theme::honour_no_color(frame.buffer_mut());
        })?;
        Ok(())
    }

    /// Answers one key or change of size, if one comes within `timeout`.
    pub fn listen(&mut self, analysis: &Analysis, timeout: Duration) -> io::Result<Option<Action>> {
        let Some(event) = self.keyboard.next(timeout)? else { return Ok(None) };
        let action = match event {
            Event::Key(key) => self.app.on_key(key, analysis),
            _ => Action::Stay,
        };
        // A page knows its rows by its last drawing, so each key needs a fresh one.
        self.draw(analysis)?;
        Ok(Some(action))
    }

    /// Restores the terminal while `work` runs. If it has hung up, the next drawing fails.
    pub fn put_away_for(&mut self, work: &dyn Fn()) {
        let _ = (ratatui::try_restore(), self.terminal.show_cursor());
        work();
        let _ = (
            enable_raw_mode(),
            execute!(io::stdout(), EnterAlternateScreen),
            self.terminal.size().and_then(|size| self.terminal.resize(size.into())),
        );
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // This fails if the terminal has hung up, and then nothing is left to restore.
        let _ = (ratatui::try_restore(), self.terminal.show_cursor());
    }
}
