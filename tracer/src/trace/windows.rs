//! When the dear probe groups are on, if they may be only for a share of the time.

use crate::event::Nanos;

const MIN_OPEN_NS: Nanos = 500_000_000;
const MAX_OPEN_NS: Nanos = 2_000_000_000;

pub struct Windows {
    share: f64,
    /// `None` while closed.
    opened_ns: Option<Nanos>,
    reopens_ns: Nanos,
}

impl Windows {
    pub fn new(share: f64) -> Self {
        Self { share, opened_ns: None, reopens_ns: 0 }
    }

    /// `replied_ns` is when a request that began in a window last got its reply. A window stays
    /// open until one that began in it has, and the pause after it keeps to the share.
    pub fn is_open(&mut self, now_ns: Nanos, replied_ns: Nanos) -> bool {
        if now_ns < self.reopens_ns {
            return false;
        }
        let opened_ns = *self.opened_ns.get_or_insert(now_ns);
        let open_ns = now_ns - opened_ns;
        if open_ns < MIN_OPEN_NS || (open_ns < MAX_OPEN_NS && replied_ns <= opened_ns) {
            return true;
        }
        self.opened_ns = None;
        self.reopens_ns = opened_ns.saturating_add((open_ns as f64 / self.share) as Nanos);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP_NS: Nanos = 20_000_000;

    #[test]
    fn keeps_to_its_share_with_and_without_traffic() {
        for has_traffic in [true, false] {
            let mut windows = Windows::new(0.2);
            let open = (0..5000).filter(|step| {
                windows.is_open(step * STEP_NS, if has_traffic { step * STEP_NS } else { 0 })
            });
            assert_eq!(open.count(), 1000);
        }
    }
}
