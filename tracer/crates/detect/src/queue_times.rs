//! Gives requests and upstream calls the time for which their bytes had waited to be read.

use skillspy_event::{Event, Nanos, bounded::BoundedQueue};

/// A call is put out up to a few seconds after its reply, and a busy server reads thousands of times a second.
const MAX_READS: usize = 1 << 14;

/// The time of each of the latest reads, and how long its bytes had been queued.
#[derive(Default)]
pub struct QueueTimes(BoundedQueue<(Nanos, Nanos), MAX_READS>);

impl QueueTimes {
    pub fn add(&mut self, read_ns: Nanos, queued_ns: Nanos) {
        self.0.push((read_ns, queued_ns));
    }

    pub fn fill_in(&self, event: &mut Event) {
        match event {
            Event::Request(request) => request.queued_ns = self.at(request.at_ns),
            Event::Call(call) => {
                let queued_ns = self.at(call.at_ns + call.wall_ns).unwrap_or(0);
                call.queued_ns = queued_ns.min(call.wall_ns);
                call.wall_ns -= call.queued_ns;
            }
            _ => {}
        }
    }

    fn at(&self, read_ns: Nanos) -> Option<Nanos> {
        let index = self.0.binary_search_by_key(&read_ns, |read| read.0).ok()?;
        Some(self.0[index].1)
    }
}
