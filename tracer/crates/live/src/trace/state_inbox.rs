//! What the other threads have asked of the state thread, kept until it gets to each request.

use super::{
    inbox::Inbox,
    messages::{Cadence, Search, StateMessage},
    source_lines::SourceLineQueue,
};
use skillspy_observation::{PollRequest, Suspicion};
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// The state thread's inbox, with the latest of each kind of message.
pub struct StateInbox {
    inbox: Inbox<StateMessage>,
    pub cadence: Cadence,
    pub is_watching: bool,
    /// The latest list, until it is taken. The most deserving place is first.
    pub suspects: Option<Vec<(u64, Suspicion)>>,
    pub personal_slots: Vec<u64>,
    pub has_prime_suspect: bool,
    pub is_searching: bool,
    /// The widest request since the last was taken.
    pub poll_request: Option<PollRequest>,
    /// The oldest is first. `Detection` limits how many are unanswered.
    pub searches: VecDeque<Search>,
    pub source_lines: SourceLineQueue,
    pub is_stopping: bool,
    pub wants_last_poll: bool,
    pub is_drained: bool,
}

impl StateInbox {
    pub fn new(inbox: Inbox<StateMessage>) -> Self {
        Self {
            inbox,
            cadence: Cadence::default(),
            is_watching: false,
            suspects: None,
            personal_slots: Vec::new(),
            has_prime_suspect: false,
            is_searching: false,
            poll_request: None,
            searches: VecDeque::new(),
            source_lines: SourceLineQueue::default(),
            is_stopping: false,
            wants_last_poll: false,
            is_drained: false,
        }
    }

    /// Takes in the messages that are waiting.
    pub fn read(&mut self) {
        while let Some(message) = self.inbox.try_next() {
            self.take_in(message);
        }
    }

    /// Takes in messages until `is_done`, or for `limit`.
    pub fn wait_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + limit;
        while !is_done(self)
            && let Some(message) = self.inbox.next_before(deadline)
        {
            self.take_in(message);
        }
    }

    /// Only the end of the trace cuts this short.
    pub fn rest(&mut self, duration: Duration) {
        self.wait_until(duration, |inbox| inbox.is_stopping);
    }

    /// Blocks until any message comes, or for `limit`.
    pub fn wait(&mut self, limit: Duration) {
        if let Some(message) = self.inbox.next_before(Instant::now() + limit) {
            self.take_in(message);
        }
    }

    fn take_in(&mut self, message: StateMessage) {
        match message {
            StateMessage::Stop => self.is_stopping = true,
            StateMessage::Cadence(cadence) => self.cadence = cadence,
            StateMessage::Probes(status) => self.is_watching = status.is_watching,
            StateMessage::Watch(plan) => {
                self.suspects = Some(plan.suspects);
                self.personal_slots = plan.personal_slots;
                self.has_prime_suspect = plan.has_prime_suspect;
                self.is_searching = plan.is_searching;
            }
            StateMessage::Poll(request) => self.poll_request = self.poll_request.max(Some(request)),
            StateMessage::Search(search) => self.searches.push_back(search),
            StateMessage::SourceLines(lines) => self.source_lines.want(lines),
            StateMessage::LastPoll => self.wants_last_poll = true,
            StateMessage::Drained(lines) => {
                self.source_lines.want(lines);
                self.is_drained = true;
            }
        }
    }
}
