//! Bounded queues of messages between the threads of a trace. Each thread reads one.

use rustix::event::{EventfdFlags, eventfd};
use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, TrySendError, sync_channel},
    },
    time::Instant,
};

/// An inbox fills only while its thread is in a long task. Senders then keep their latest values.
const CAPACITY: usize = 64;

/// The receiving end.
pub struct Inbox<M>(Receiver<M>);

/// The sending end.
pub struct Mailbox<M>(SyncSender<M>);

pub fn channel<M>() -> (Mailbox<M>, Inbox<M>) {
    let (sender, receiver) = sync_channel(CAPACITY);
    (Mailbox(sender), Inbox(receiver))
}

impl<M> Inbox<M> {
    pub fn try_next(&self) -> Option<M> {
        self.0.try_recv().ok()
    }

    /// Blocks until there is a message. Returns `None` at the deadline.
    pub fn next_before(&self, deadline: Instant) -> Option<M> {
        self.0.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok()
    }
}

impl<M> Mailbox<M> {
    /// Never blocks. It gives the message back if the inbox is full, and drops it if the thread has ended.
    pub fn offer(&self, message: M) -> Result<(), M> {
        match self.0.try_send(message) {
            Err(TrySendError::Full(message)) => Err(message),
            Ok(()) | Err(TrySendError::Disconnected(_)) => Ok(()),
        }
    }

    /// Waits for room, so the control thread must not call it.
    pub fn send(&self, message: M) {
        // A thread that has ended has no use for the message.
        let _ = self.0.send(message);
    }

    /// Sends a request, and returns once it has been answered or the thread has ended.
    pub fn ask(&self, request: fn(Reply) -> M, waker: &Waker) {
        let (reply, answer) = sync_channel(1);
        self.send(request(Reply(reply)));
        waker.wake();
        // An inbox that is dropped drops its requests, which ends this wait too.
        let _ = answer.recv();
    }
}

/// Tells the sender of a request that it has been carried out.
pub struct Reply(SyncSender<()>);

impl Reply {
    /// Never blocks.
    pub fn send(self) {
        let _ = self.0.try_send(());
    }
}

/// Ends the wait of a thread that blocks in `poll`, which a message alone does not.
#[derive(Clone)]
pub struct Waker(Arc<OwnedFd>);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    /// Never blocks.
    pub fn wake(&self) {
        // It fails only if the counter is full, and then the descriptor is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Call it before reading the inbox, so that no later message is slept through.
    pub fn reset(&self) {
        // It fails only if nobody has called `wake`.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What another thread was last told of a value. Both threads start from the default.
#[derive(Default)]
pub struct LastSent<T>(T);

impl<T: Clone + PartialEq> LastSent<T> {
    /// Sends `value` if it is news, and returns whether it did. It never blocks: call it in each round,
    /// and a value that found the inbox full is sent later.
    pub fn update<M>(&mut self, value: &T, to: &Mailbox<M>, message: fn(T) -> M) -> bool {
        let is_sent = *value != self.0 && to.offer(message(value.clone())).is_ok();
        if is_sent {
            self.0 = value.clone();
        }
        is_sent
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wait::until_readable;
    use std::{convert::identity, iter, thread, time::Duration};

    #[test]
    fn a_value_is_sent_only_when_it_changes() {
        let (mailbox, inbox) = channel();
        let mut last = LastSent::default();
        for value in [0, 1, 1, 0, 0] {
            last.update(&value, &mailbox, identity);
        }
        assert_eq!(iter::from_fn(|| inbox.try_next()).collect::<Vec<u8>>(), [1, 0]);
    }

    #[test]
    fn a_value_that_finds_the_inbox_full_is_sent_later() {
        let (mailbox, inbox) = channel();
        while mailbox.offer(0).is_ok() {}
        let mut last = LastSent::default();
        assert!(!last.update(&7, &mailbox, identity));

        assert_eq!(iter::from_fn(|| inbox.try_next()).count(), CAPACITY);
        assert!(last.update(&7, &mailbox, identity));
        assert_eq!(inbox.try_next(), Some(7));
    }

    #[test]
    fn a_request_that_is_never_read_ends_with_its_inbox() {
        let (mailbox, inbox) = channel::<Reply>();
        let waker = Waker::new().unwrap();
        thread::scope(|scope| {
            let asker = scope.spawn(|| mailbox.ask(identity, &waker));
            assert_eq!(until_readable([waker.as_fd()], Duration::from_secs(60)), [true]);
            assert!(!asker.is_finished());
            drop(inbox);
        });
    }

    #[test]
    fn a_waker_stays_readable_until_it_is_reset() {
        let waker = Waker::new().unwrap();
        waker.wake();
        waker.wake();
        assert_eq!(until_readable([waker.as_fd()], Duration::ZERO), [true]);
        waker.reset();
        assert_eq!(until_readable([waker.as_fd()], Duration::ZERO), [false]);
    }
}
