//! The recordings that the tests draw.

use skillspy_analysis::model::Model;
use skillspy_event::{
    Event,
    calls::{Protocol, UpstreamTiming},
    facts::PlaceRef,
    recording::Reader,
};
use std::sync::Arc;

/// What `skillspy demo --replay` shows.
pub const DEMO: &[u8] = include_bytes!("../../../demo/demo.spy");
/// A recording of the demo that is never made anew, so that snapshots of it change only with the views.
pub const FROZEN_DEMO: &[u8] = include_bytes!("../../../../tests/recordings/format-1.spy");

/// More than a recording of the demo has.
const ALL_REQUESTS: usize = 100_000;

/// The model of a recording's first `events`, which keeps `retention` requests.
pub fn partial_model(recording: &[u8], events: usize, retention: usize) -> Model {
    let (header, mut reader) = Reader::new(recording).unwrap();
    let mut model = Model::new(header, retention);
    for event in std::iter::from_fn(|| reader.next_event().unwrap()).take(events) {
        model.apply(event);
    }
    model
}

pub fn model(recording: &[u8]) -> Model {
    partial_model(recording, usize::MAX, ALL_REQUESTS)
}

/// A recording's model in which the first request for `check_in` made calls, one with this shape.
pub fn with_calls(mut model: Model, shape: &str) -> Model {
    let row = model.requests.rows().find(|row| &**row.operation() == "check_in").unwrap();
    let (request, start_ns) = (Some(row.request.seq), row.request.at_ns);
    let calls = [
        (Protocol::Redis, "GET order:*", request, false),
        (Protocol::Postgres, shape, request, false),
        (Protocol::Postgres, shape, request, true),
        (Protocol::Postgres, shape, None, false),
    ];
    for (step, (protocol, shape, request, failed)) in (1..).zip(calls) {
        let (at_ns, wall_ns) = (start_ns + step * 5_000_000, step * 1_000_000);
        let shape = shape.into();
        model.apply(Event::Call(UpstreamTiming {
            protocol,
            shape,
            at_ns,
            wall_ns,
            queued_ns: 0,
            request,
            failed,
        }));
    }
    model
}

/// A place that is declared in `file`, or with an empty one a place outside the process.
pub fn place(path: &str, file: &str) -> Arc<PlaceRef> {
    let line = (!file.is_empty()).then_some(3);
    Arc::new(PlaceRef { path: path.into(), file: file.into(), line, column: None })
}

/// The demo's model, with `name` for the user dave, the tool `search` and the variable `lastSearch`.
pub fn demo_with_name(name: &str) -> Model {
    let (header, mut reader) = Reader::new(DEMO).unwrap();
    let mut model = Model::new(header, ALL_REQUESTS);
    let quoted = serde_json::to_string(name).unwrap();
    while let Some(event) = reader.next_event().unwrap() {
        let mut line = serde_json::to_string(&event).unwrap();
        for original in ["\"dave\"", "\"search\"", "\"lastSearch\""] {
            line = line.replace(original, &quoted);
        }
        model.apply(serde_json::from_str(&line).unwrap());
    }
    model
}
