//! A real terminal: a tmux server of the test's own.

use crate::{root, skillspy::stdout_of, wait_for};
use rustix::process::{Pid, Signal, kill_process_group};
use std::{fs, process::Command};
use tempfile::TempDir;

pub struct Terminal(TempDir);

/// A `*` stands for any text.
fn fits(line: &str, pattern: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return line == pattern };
    line.strip_prefix(head).is_some_and(|line| {
        (0..=line.len()).any(|at| line.get(at..).is_some_and(|tail| fits(tail, rest)))
    })
}

impl Terminal {
    /// Runs a shell command at 80 by 24, and then prints its exit status.
    pub fn run(command: &str) -> Self {
        let terminal = Self(tempfile::tempdir().unwrap());
        let script = format!("{command}; echo \"exit status $?\"; read line");
        stdout_of(&mut terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "sh",
            "-c",
            &script,
        ]));
        terminal
    }

    pub fn press(&self, key: &str) {
        stdout_of(&mut self.tmux(&["send-keys", key]));
    }

    /// Takes tmux's names of keys, with spaces between them.
    pub fn press_all(&self, keys: &str) {
        keys.split_whitespace().for_each(|key| self.press(key));
    }

    pub fn resize(&self, width: u16, height: u16) {
        stdout_of(&mut self.tmux(&[
            "resize-window",
            "-x",
            &width.to_string(),
            "-y",
            &height.to_string(),
        ]));
    }

    /// Ends a program that would outlive the hangup which dropping the terminal sends.
    pub fn kill(self) {
        let group = Pid::from_raw(self.ask("#{pane_pid}").parse().unwrap()).unwrap();
        kill_process_group(group, Signal::KILL).unwrap();
    }

    /// Takes one of tmux's formats.
    pub fn ask(&self, format: &str) -> String {
        stdout_of(&mut self.tmux(&["display-message", "-p", format])).trim().into()
    }

    pub fn screen_with_styles(&self) -> String {
        stdout_of(&mut self.tmux(&["capture-pane", "-p", "-e"]))
    }

    /// Waits for the screen that the unit tests of `views` have under this name.
    pub fn expect_snapshot(&self, name: &str) {
        let path = root().join(format!("tracer/crates/views/src/tui/snapshots/{name}.snap"));
        let file = fs::read_to_string(path).unwrap();
        let (_header, snapshot) = file.split_once("\n---\n").unwrap();
        wait_for(&format!("the screen `{name}`"), || {
            (self.screen().trim_end() == snapshot.trim_end()).then_some(())
        });
    }

    /// Waits for a screen whose figures vary. It must have the lines of `tests/snapshots/NAME.txt` in
    /// their order, and a `*` in them stands for any text.
    pub fn expect_outline(&self, name: &str) {
        let outline =
            fs::read_to_string(root().join(format!("tests/snapshots/{name}.txt"))).unwrap();
        wait_for(&format!("the screen `{name}`"), || {
            let screen = self.screen();
            let mut lines = screen.lines();
            outline.lines().all(|pattern| lines.any(|line| fits(line, pattern))).then_some(())
        });
    }

    pub fn screen(&self) -> String {
        stdout_of(&mut self.tmux(&["capture-pane", "-p"]))
    }

    /// Waits for a line that has all of these words.
    pub fn expect(&self, words: &[&str]) {
        wait_for(&format!("{words:?} on the screen"), || self.shows(words).then_some(()));
    }

    /// Scrolls down until a line has all of these words.
    pub fn scroll_to(&self, words: &[&str]) {
        wait_for(&format!("{words:?} further down"), || {
            let is_shown = self.shows(words);
            if !is_shown {
                self.press("Down");
            }
            is_shown.then_some(())
        });
    }

    fn shows(&self, words: &[&str]) -> bool {
        self.screen().lines().any(|line| words.iter().all(|word| line.contains(word)))
    }

    fn tmux(&self, arguments: &[&str]) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"])
            .arg(self.0.path().join("socket"))
            .args(arguments);
        tmux
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.tmux(&["capture-pane", "-p"]).status();
        }
        let _ = self.tmux(&["kill-server"]).status();
    }
}
