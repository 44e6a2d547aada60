//! Signals that end or suspend a command, which first gives back its probes and its terminal.

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGXFSZ};
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

#[derive(Clone, Default)]
pub struct Signals {
    interrupted: Arc<AtomicBool>,
    suspended: Arc<AtomicBool>,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        let signals = Self::default();
        for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGXFSZ] {
            signal_hook::flag::register(signal, signals.interrupted.clone())?;
        }
        signal_hook::flag::register(SIGTSTP, signals.suspended.clone())?;
        Ok(signals)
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
