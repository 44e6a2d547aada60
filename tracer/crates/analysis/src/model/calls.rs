//! The server's upstream calls, counted by their shape.

use super::Requests;
use skillspy_event::calls::UpstreamTiming;

#[derive(Clone, Default)]
pub struct Calls {
    pub total: u64,
}

impl Calls {
    pub fn add(&mut self, _call: UpstreamTiming, _requests: &mut Requests) {
        self.total += 1;
    }
}
