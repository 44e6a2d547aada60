//! Signals that end or suspend a command, which must first take its probes off and restore the terminal.

use crate::runtime;
use anyhow::Result;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGXFSZ},
    flag,
    low_level::emulate_default_handler,
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

const ENDING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
/// A command that still runs this long after a signal is taken to be blocked on its output.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

/// What signals have asked of this process.
#[derive(Clone, Default)]
pub struct Signals {
    /// False under `record -- COMMAND`, where the terminal and the ending signals are the command's.
    pub owns_terminal: bool,
    /// The signal handlers themselves set both flags, so no blocked thread can delay that.
    pub stop: Arc<AtomicBool>,
    pub suspend: Arc<AtomicBool>,
    /// When the first ending signal came.
    first_ending: watch::Sender<Option<Instant>>,
}

impl Signals {
    /// The first ending signal lets the command complete its output. One that comes after the grace
    /// period ends the process at once.
    pub fn catch() -> Result<Self> {
        let signals = Self { owns_terminal: true, ..Self::catch_for_launch()? };
        let runtime = runtime::handle()?;
        let _context = runtime.enter();
        for number in ENDING {
            flag::register(number, signals.stop.clone())?;
            let mut arrivals = signal(SignalKind::from_raw(number))?;
            let first_ending = signals.first_ending.clone();
            runtime.spawn(async move {
                while arrivals.recv().await.is_some() {
                    let first = *first_ending.borrow();
                    match first {
                        None => _ = first_ending.send_replace(Some(Instant::now())),
                        Some(at) if at.elapsed() >= GRACE_PERIOD => {
                            let _ = emulate_default_handler(number);
                        }
                        Some(_) => {}
                    }
                }
            });
        }
        Ok(signals)
    }

    /// Leaves the ending signals alone, so that they can be passed on to a launched command.
    pub fn catch_for_launch() -> Result<Self> {
        let signals = Self::default();
        flag::register(SIGXFSZ, signals.stop.clone())?;
        flag::register(SIGTSTP, signals.suspend.clone())?;
        Ok(signals)
    }

    /// Completes once a signal has asked the process to end.
    pub async fn ending_signal(&self) {
        // It fails only when the sender has gone, and `self` holds that.
        let _ = self.first_ending.subscribe().wait_for(Option::is_some).await;
    }

    pub fn interrupt(&self) {
        self.stop.store(true, Ordering::Relaxed);
    }

    pub fn is_interrupted(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    pub fn should_suspend(&self) -> bool {
        self.suspend.load(Ordering::Relaxed)
    }

    /// Answers Ctrl-Z, and returns once this process is continued.
    pub fn suspend_this_process(&self) {
        self.suspend.store(false, Ordering::Relaxed);
        let _ = emulate_default_handler(SIGTSTP);
    }
}
