//! Blocks a thread on several descriptors at once.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{os::fd::BorrowedFd, time::Duration};

/// Returns which of the descriptors are readable. A signal may end the wait early, with none.
pub fn until_readable<const N: usize>(descriptors: [BorrowedFd; N], limit: Duration) -> [bool; N] {
    let mut watched = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let limit = Timespec::try_from(limit).unwrap_or_default();
    match poll(&mut watched, Some(&limit)) {
        Ok(_) => watched.map(|fd| !fd.revents().is_empty()),
        Err(_) => [false; N],
    }
}
