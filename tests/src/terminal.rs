//! A real terminal: a tmux server of the test's own.

use crate::{skillspy::stdout_of, wait_for};
use std::process::Command;
use tempfile::TempDir;

pub struct Terminal(TempDir);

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

    pub fn screen(&self) -> String {
        stdout_of(&mut self.tmux(&["capture-pane", "-p"]))
    }

    /// Waits for a line that has all of these words.
    pub fn expect(&self, words: &[&str]) {
        let has_words = |line: &str| words.iter().all(|word| line.contains(word));
        wait_for(&format!("{words:?} on the screen"), || {
            self.screen().lines().any(has_words).then_some(())
        });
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
