//! The server's upstream calls, counted by their shape and listed under their request.

use super::Requests;
use skillspy_event::{
    Nanos, Seq,
    bounded::{BoundedMap, BoundedQueue},
    calls::{Protocol, UpstreamTiming},
};
use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

/// A server has a few hundred statements at most. Calls of further shapes are counted together.
const MAX_SHAPES: usize = 1024;
/// Enough to show a query in a loop for what it is. A request's further calls are only counted.
const MAX_PER_REQUEST: usize = 256;
/// Keeps the lists of all requests to about 25 MB. Those of the oldest requests go first.
const MAX_LISTED: usize = 1 << 18;

/// What the calls of one shape add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub calls: u64,
    pub failed: u64,
    pub wall_ns: Nanos,
    pub slowest_ns: Nanos,
}

impl Totals {
    pub fn mean_ns(&self) -> Nanos {
        self.wall_ns / self.calls.max(1)
    }

    fn add(&mut self, call: &UpstreamTiming) {
        self.calls += 1;
        self.failed += u64::from(call.failed);
        self.wall_ns = self.wall_ns.saturating_add(call.wall_ns);
        self.slowest_ns = self.slowest_ns.max(call.wall_ns);
    }
}

/// What calls have in common when only their parameters differ.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shape {
    pub protocol: Protocol,
    pub text: Arc<str>,
}

/// The calls of one shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShapeRow<'a> {
    /// `None` stands for all the shapes that found no room.
    pub shape: Option<&'a Shape>,
    pub totals: Totals,
}

/// The calls that are known to have been made for one request.
#[derive(Clone, Default)]
struct RequestCalls {
    /// The first of them, in the order in which they ended.
    listed: BoundedQueue<UpstreamTiming, MAX_PER_REQUEST>,
    unlisted: u64,
}

#[derive(Clone, Default)]
pub struct Calls {
    pub total: u64,
    /// The calls that could not be tied to one request.
    pub untied: u64,
    shapes: BoundedMap<Shape, Totals, MAX_SHAPES>,
    /// Those whose shape found no room.
    other_shapes: Totals,
    by_request: BTreeMap<Seq, RequestCalls>,
    listed: usize,
}

impl Calls {
    pub fn add(&mut self, mut call: UpstreamTiming, requests: &Requests) {
        self.total += 1;
        self.untied += u64::from(call.request.is_none());
        let key = Shape { protocol: call.protocol, text: call.shape.clone() };
        // Each event read from a recording has its own copy of the text, and one copy is enough.
        if let Some((known, _)) = self.shapes.get_key_value(&key) {
            call.shape = known.text.clone();
        }
        let totals = self.shapes.try_get_or_insert_with(key, Totals::default);
        totals.unwrap_or(&mut self.other_shapes).add(&call);

        let Some(seq) = call.request.filter(|&seq| requests.get(seq).is_some()) else { return };
        let of_request = self.by_request.entry(seq).or_default();
        match of_request.listed.try_push(call) {
            true => self.listed += 1,
            false => of_request.unlisted += 1,
        }
        self.forget_oldest(requests);
    }

    fn forget_oldest(&mut self, requests: &Requests) {
        while let Some(oldest) = self.by_request.first_entry()
            && (self.listed > MAX_LISTED || requests.get(*oldest.key()).is_none())
        {
            self.listed -= oldest.remove().listed.len();
        }
    }

    /// The most frequent first, and last the row for those that found no room.
    pub fn shapes(&self) -> Vec<ShapeRow<'_>> {
        let rows =
            self.shapes.iter().map(|(shape, &totals)| ShapeRow { shape: Some(shape), totals });
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|row| (Reverse(row.totals.calls), row.shape));
        let others = ShapeRow { shape: None, totals: self.other_shapes };
        rows.extend((others.totals.calls > 0).then_some(others));
        rows
    }

    /// A request's calls, in the order in which they went out.
    pub fn listed(&self, seq: Seq) -> Vec<&UpstreamTiming> {
        let of_request = self.by_request.get(&seq).into_iter();
        let mut calls = Vec::from_iter(of_request.flat_map(|calls| calls.listed.iter()));
        calls.sort_by_key(|call| call.at_ns);
        calls
    }

    /// How many more calls the request made than are listed.
    pub fn unlisted(&self, seq: Seq) -> u64 {
        self.by_request.get(&seq).map_or(0, |calls| calls.unlisted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    fn call(shape: &str, at_ns: Nanos, wall_ns: Nanos, request: Option<Seq>) -> UpstreamTiming {
        let (protocol, shape) = (Protocol::Postgres, shape.into());
        UpstreamTiming { protocol, shape, at_ns, wall_ns, queued_ns: 0, request, failed: false }
    }

    fn add_request(requests: &mut Requests, seq: Seq) {
        let request = json!({
            "seq": seq, "at_ns": 0, "rpc_id": "1", "method": "ping", "transport": "stdio",
            "user": "ann", "user_source": "header",
        });
        requests.add(from_value(request).unwrap(), 0);
    }

    #[test]
    fn calls_add_up_by_shape_with_the_most_frequent_first() {
        let (mut calls, requests) = (Calls::default(), Requests::new(1));
        calls.add(call("BEGIN", 0, 1, None), &requests);
        calls.add(call("SELECT invoices", 1, 30, None), &requests);
        calls.add(
            UpstreamTiming { failed: true, ..call("SELECT invoices", 2, 10, None) },
            &requests,
        );
        let rows = calls.shapes();
        assert_eq!(&*rows[0].shape.unwrap().text, "SELECT invoices");
        assert_eq!(rows[0].totals, Totals { calls: 2, failed: 1, wall_ns: 40, slowest_ns: 30 });
        assert_eq!((rows.len(), calls.total), (2, 3));
    }

    #[test]
    fn shapes_past_the_limit_share_the_last_row() {
        let (mut calls, requests) = (Calls::default(), Requests::new(1));
        for table in 0..MAX_SHAPES + 7 {
            calls.add(call(&format!("SELECT t{table}"), 0, 1, None), &requests);
        }
        let rows = calls.shapes();
        assert_eq!(rows.len(), MAX_SHAPES + 1);
        assert_eq!((rows[MAX_SHAPES].shape, rows[MAX_SHAPES].totals.calls), (None, 7));
    }

    #[test]
    fn a_request_lists_its_calls_as_they_went_out_and_counts_the_surplus() {
        let (mut calls, mut requests) = (Calls::default(), Requests::new(1));
        add_request(&mut requests, 1);
        for at_ns in (0..MAX_PER_REQUEST as Nanos + 3).rev() {
            calls.add(call("SELECT lines", at_ns, 1, Some(1)), &requests);
        }
        assert!(calls.listed(1).is_sorted_by_key(|call| call.at_ns));
        assert_eq!((calls.listed(1).len(), calls.unlisted(1)), (MAX_PER_REQUEST, 3));
    }

    #[test]
    fn a_list_goes_with_its_request() {
        let (mut calls, mut requests) = (Calls::default(), Requests::new(2));
        for seq in 1..=3 {
            add_request(&mut requests, seq);
            calls.add(call("BEGIN", 0, 1, Some(seq)), &requests);
        }
        calls.add(call("BEGIN", 0, 1, Some(99)), &requests);
        assert_eq!([1, 2, 3, 99].map(|seq| calls.listed(seq).len()), [0, 1, 1, 0]);
        assert_eq!((calls.listed, calls.total), (2, 4));
    }

    #[test]
    fn the_oldest_lists_make_room() {
        let (mut calls, mut requests) = (Calls::default(), Requests::new(usize::MAX));
        let last = (MAX_LISTED / MAX_PER_REQUEST + 1) as Seq;
        for seq in 1..=last {
            add_request(&mut requests, seq);
            (0..MAX_PER_REQUEST).for_each(|_| calls.add(call("BEGIN", 0, 1, Some(seq)), &requests));
        }
        assert_eq!((calls.listed, calls.listed(1).len()), (MAX_LISTED, 0));
        assert_eq!(calls.listed(last).len(), MAX_PER_REQUEST);
    }
}
