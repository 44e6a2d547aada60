//! Says when the first requests that began in a window of the owner probes have ended.

use skillspy_event::{Nanos, Seq};

const REQUESTS: usize = 8;
/// Once this many later ones have ended too, the rest of the first are not waited for.
const OVERTAKEN_BY: usize = 512;

#[derive(Default)]
pub struct WindowSample {
    begun: usize,
    ended: usize,
    open: Vec<Seq>,
    pub done_ns: Nanos,
}

impl WindowSample {
    pub fn start_over(&mut self) {
        *self = Self { done_ns: self.done_ns, ..Self::default() };
    }

    pub fn on_request(&mut self, request: Seq) {
        self.begun += 1;
        self.open.extend((self.begun <= REQUESTS).then_some(request));
    }

    pub fn on_reply(&mut self, request: Seq, is_owned: bool, at_ns: Nanos) {
        self.open.retain(|&open| open != request);
        self.ended += usize::from(is_owned);
        if self.begun > 0 && (self.open.is_empty() || self.ended > OVERTAKEN_BY) {
            self.done_ns = at_ns;
        }
    }
}
