//! Keys and changes of size.
//!
//! They are read on a thread of their own, because crossterm spins for ever on a terminal that has
//! hung up, and a dropped connection must still end the trace.

use ratatui::crossterm::event::{self, Event};
use std::{
    io,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, sync_channel},
    },
    thread,
    time::Duration,
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_QUEUED: usize = 256;

pub struct Keyboard {
    events: Receiver<Event>,
    /// The thread ends once this is dropped.
    _is_wanted: Arc<()>,
}

impl Keyboard {
    pub fn open() -> io::Result<Self> {
        let ((sender, events), is_wanted) = (sync_channel(MAX_QUEUED), Arc::new(()));
        let wanted = Arc::downgrade(&is_wanted);
        // The first poll starts to listen for changes of size.
        event::poll(Duration::ZERO)?;
        thread::Builder::new().name("keyboard".into()).spawn(move || {
            while wanted.strong_count() > 0
                && let Ok(is_ready) = event::poll(POLL_INTERVAL)
            {
                if is_ready && !event::read().is_ok_and(|event| sender.send(event).is_ok()) {
                    return;
                }
            }
        })?;
        Ok(Self { events, _is_wanted: is_wanted })
    }

    /// Fails once the terminal has gone.
    pub fn next(&self, patience: Duration) -> io::Result<Option<Event>> {
        match self.events.recv_timeout(patience) {
            Ok(event) => Ok(Some(event)),
            Err(RecvTimeoutError::Timeout) if rustix::termios::isatty(io::stdin()) => Ok(None),
            Err(_) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }
}
