//! Signals that end or suspend a command, which first gives back its probes and its terminal.

use anyhow::Result;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGXFSZ},
    flag,
    low_level::emulate_default_handler,
};
use skillspy_live::trace::Interrupts;
use std::{
    sync::atomic::Ordering,
    thread,
    time::{Duration, Instant},
};

const ENDING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
/// A command that is still there this long after a signal is taken to be blocked on its output.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Signals {
    /// Else signals and the terminal are those of a command that skillspy has started.
    pub is_in_charge: bool,
    pub interrupts: Interrupts,
}

/// The first signal lets the output be completed. A later one ends a command that cannot complete it.
fn exit_on_repeated_signal() -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new(ENDING)?;
    thread::Builder::new().name("signals".into()).spawn(move || {
        let mut first = None;
        for signal in signals.forever() {
            if first.get_or_insert_with(Instant::now).elapsed() >= TIMEOUT {
                let _ = emulate_default_handler(signal);
            }
        }
    })?;
    Ok(())
}

impl Signals {
    pub fn catch() -> Result<Self> {
        let signals = Self { is_in_charge: true, ..Self::beside_a_command()? };
        for signal in ENDING {
            flag::register(signal, signals.interrupts.stop.clone())?;
        }
        exit_on_repeated_signal().map(|()| signals)
    }

    pub fn beside_a_command() -> Result<Self> {
        let signals = Self::default();
        flag::register(SIGXFSZ, signals.interrupts.stop.clone())?;
        flag::register(SIGTSTP, signals.interrupts.suspend.clone())?;
        Ok(signals)
    }

    /// For a command that ignores Ctrl-Z.
    pub fn without_suspension(&self) -> Interrupts {
        Interrupts { stop: self.interrupts.stop.clone(), ..Interrupts::default() }
    }

    pub fn interrupt(&self) {
        self.interrupts.stop.store(true, Ordering::Relaxed);
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupts.stop.load(Ordering::Relaxed)
    }

    /// Answers Ctrl-Z, and returns once this process is continued.
    pub fn stop_this_process(&self) {
        self.interrupts.suspend.store(false, Ordering::Relaxed);
        let _ = emulate_default_handler(SIGTSTP);
    }
}
