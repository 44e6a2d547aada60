//! Keys and changes of size.
//!
//! They are read on a thread of their own, because crossterm spins for ever on a terminal that has
//! hung up, and a dropped connection must still end the trace.

use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, RecvTimeoutError, TrySendError, sync_channel},
    },
    thread,
    time::Duration,
};

/// How soon the thread notices that it should end.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Further keys are dropped.
const MAX_QUEUED: usize = 1 << 14;

/// The receiving end of that thread.
pub struct Keyboard {
    events: Receiver<Event>,
    /// The thread ends once this is dropped.
    _is_wanted: Arc<()>,
}

impl Keyboard {
    /// In raw mode Ctrl-C is no signal. It sets `interrupted` here, since the reader of keys may be blocked.
    pub fn open(interrupted: Arc<AtomicBool>) -> io::Result<Self> {
        let ((sender, events), is_wanted) = (sync_channel(MAX_QUEUED), Arc::new(()));
        let wanted = Arc::downgrade(&is_wanted);
        // The first poll starts to listen for changes of size.
        event::poll(Duration::ZERO)?;
        let pass_on = move |event: Event| {
            if event == Event::Key(KeyEvent::new(KeyCode::Char('c'), KeyModifiers::CONTROL)) {
                interrupted.store(true, Ordering::Relaxed);
            }
            !matches!(sender.try_send(event), Err(TrySendError::Disconnected(_)))
        };
        thread::Builder::new().name("keyboard".into()).spawn(move || {
            while wanted.strong_count() > 0
                && let Ok(is_ready) = event::poll(POLL_INTERVAL)
            {
                if is_ready && !event::read().is_ok_and(&pass_on) {
                    return;
                }
            }
        })?;
        Ok(Self { events, _is_wanted: is_wanted })
    }

    /// Fails once the terminal has gone.
    pub fn next(&self, timeout: Duration) -> io::Result<Option<Event>> {
        match self.events.recv_timeout(timeout) {
            Ok(event) => Ok(Some(event)),
            Err(RecvTimeoutError::Timeout) if rustix::termios::isatty(io::stdin()) => Ok(None),
            Err(_) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }
}
