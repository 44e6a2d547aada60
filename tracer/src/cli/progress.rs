//! Shows on stderr that long work goes on, if stderr is a terminal.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use std::{thread, time::Duration};

/// Quicker work shows nothing.
const DELAY: Duration = Duration::from_millis(300);
const TICK: Duration = Duration::from_millis(100);

/// A spinner or a bar, which is erased when it is dropped.
pub struct Progress(pub ProgressBar);

impl Progress {
    pub fn spinner(doing: &'static str) -> Self {
        Self::new(None, "{spinner} {msg} ({elapsed})", doing)
    }

    pub fn hidden() -> Self {
        Self(ProgressBar::hidden())
    }

    pub fn bar(doing: &'static str, length: u64) -> Self {
        Self::new(Some(length), "{msg} [{bar:30}] {percent}%", doing)
    }

    fn new(length: Option<u64>, template: &str, doing: &'static str) -> Self {
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(length, ProgressDrawTarget::hidden());
        let bar = bar
            .with_style(style.progress_chars("=> "))
            .with_message(doing)
            .with_finish(ProgressFinish::AndClear);
        let shown = bar.clone();
        let target = ProgressDrawTarget::stderr();
        if !target.is_hidden() {
            let _ = thread::Builder::new().name("progress".into()).spawn(move || {
                thread::sleep(DELAY);
                shown.set_draw_target(target);
                while !shown.is_finished() {
                    shown.tick();
                    thread::sleep(TICK);
                }
            });
        }
        Self(bar)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
