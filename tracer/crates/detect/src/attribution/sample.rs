//! Says when the first requests that began in a window of the attribution probes have ended. The governor
//! keeps a window open until then, so that it follows some requests from start to end.

use skillspy_event::{Nanos, Seq};

/// A few requests show more than one, and waiting for many would keep windows open for long.
const SAMPLED_REQUESTS: usize = 8;
/// Once this many requests have ended, the sampled ones that are still open are taken to be long-lived,
/// and are not waited for.
const MAX_ENDED: usize = 512;

/// The first requests of the current window.
#[derive(Default)]
pub struct WindowSample {
    begun: usize,
    ended: usize,
    open: Vec<Seq>,
    done_ns: Nanos,
}

impl WindowSample {
    /// The time of the latest reply at which a window's sample was complete.
    pub fn done_ns(&self) -> Nanos {
        self.done_ns
    }

    pub fn start_over(&mut self) {
        *self = Self { done_ns: self.done_ns, ..Self::default() };
    }

    pub fn on_request(&mut self, request: Seq) {
        self.begun += 1;
        if self.begun <= SAMPLED_REQUESTS {
            self.open.push(request);
        }
    }

    pub fn on_reply(&mut self, request: Seq, is_attributed: bool, at_ns: Nanos) {
        self.open.retain(|&open| open != request);
        self.ended += usize::from(is_attributed);
        if self.begun > 0 && (self.open.is_empty() || self.ended > MAX_ENDED) {
            self.done_ns = at_ns;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_requests(count: usize) -> WindowSample {
        let mut sample = WindowSample::default();
        for request in 1..=count {
            sample.on_request(request as Seq);
        }
        sample
    }

    #[test]
    fn only_the_first_requests_are_waited_for() {
        let mut sample = with_requests(SAMPLED_REQUESTS + 3);
        for request in 1..=SAMPLED_REQUESTS as Seq {
            assert_eq!(sample.done_ns(), 0);
            sample.on_reply(request, true, 70);
        }
        assert_eq!(sample.done_ns(), 70);
    }

    #[test]
    fn a_long_lived_request_is_given_up_on() {
        let mut sample = with_requests(MAX_ENDED + 2);
        for request in 2..=MAX_ENDED as Seq + 2 {
            assert_eq!(sample.done_ns(), 0);
            sample.on_reply(request, true, 70);
        }
        assert_eq!(sample.done_ns(), 70);
    }

    #[test]
    fn a_reply_from_an_earlier_window_completes_nothing() {
        let mut sample = with_requests(1);
        sample.on_reply(1, true, 10);
        sample.on_request(2);
        sample.start_over();
        sample.on_reply(2, true, 20);
        assert_eq!(sample.done_ns(), 10);
    }
}
