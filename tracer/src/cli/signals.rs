//! Signals that end or suspend a command, which first gives back its probes and its terminal.

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGXFSZ};
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

#[derive(Clone, Default)]
pub struct Signals {
    /// Else signals and the terminal are those of a command that skillspy has started.
    pub is_in_charge: bool,
    interrupted: Arc<AtomicBool>,
    suspended: Arc<AtomicBool>,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        let signals = Self { is_in_charge: true, ..Self::beside_a_command()? };
        for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
            signal_hook::flag::register(signal, signals.interrupted.clone())?;
        }
        Ok(signals)
    }

    pub fn beside_a_command() -> Result<Self> {
        let signals = Self::default();
        signal_hook::flag::register(SIGXFSZ, signals.interrupted.clone())?;
        signal_hook::flag::register(SIGTSTP, signals.suspended.clone())?;
        Ok(signals)
    }

    pub fn interrupt(&self) {
        self.interrupted.store(true, Ordering::Relaxed);
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    /// Whether Ctrl-Z has been pressed since the last call.
    pub fn should_suspend(&self) -> bool {
        self.suspended.swap(false, Ordering::Relaxed)
    }
}

/// Returns once this process is continued.
pub fn stop_this_process() {
    let _ = signal_hook::low_level::emulate_default_handler(SIGTSTP);
}
