//! Detection with no probes: the clients' own traffic goes through the detector as if the server's
//! probes had seen it.

use hyper::{
    HeaderMap, Request,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
    http::response::Parts,
};
use skillspy_abi::owner;
use skillspy_detect::detector::{Detector, Settings};
use skillspy_event::{EndReason, Event, Group, Nanos, fingerprint::Fingerprinter, gaps::GapCode};
use skillspy_observation::{Activity, Change, Feedback, Observation, Observed};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{Receiver, Sender, channel},
    },
    thread,
    time::{Duration, Instant},
};

const TICK: Duration = Duration::from_millis(20);
/// It must be none of stdio's.
const DESCRIPTOR: i64 = 20;
const UNSEEN: &str = "only the clients' own view was used. It cannot name a variable or a line, and cannot show Math.random, growth, logs, a session id that the server takes on, or what the server fetched for whom. Add --pid for those";

enum Step {
    Sent(Vec<u8>),
    Received(Vec<u8>),
    Closed,
}

/// Copies the clients' traffic to a `ClientView`.
#[derive(Clone)]
pub struct Tap {
    steps: Sender<(Instant, u64, Step)>,
    streams: Arc<AtomicU64>,
}

/// One request and its response, on a stream of their own.
pub struct Exchange {
    tap: Tap,
    stream: u64,
}

/// The body's framing is written anew, since the client has taken the original off.
fn head(first_line: String, headers: &HeaderMap, framing: &str) -> Vec<u8> {
    let mut head = first_line.into_bytes();
    for (name, value) in
        headers.iter().filter(|(name, _)| ![CONTENT_LENGTH, TRANSFER_ENCODING].contains(name))
    {
        head.extend([b"\r\n", name.as_str().as_bytes(), b": ", value.as_bytes()].concat());
    }
    head.extend(format!("\r\n{framing}\r\n\r\n").bytes());
    head
}

impl Tap {
    pub(crate) fn request<B>(&self, request: &Request<B>, body: &[u8]) -> Exchange {
        let exchange =
            Exchange { tap: self.clone(), stream: self.streams.fetch_add(1, Ordering::Relaxed) };
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let first_line = format!("{} {path} HTTP/1.1", request.method());
        let head = head(first_line, request.headers(), &format!("content-length: {}", body.len()));
        exchange.send(Step::Sent([&head, body].concat()));
        exchange
    }
}

impl Exchange {
    fn send(&self, step: Step) {
        // The view may have ended.
        let _ = self.tap.steps.send((Instant::now(), self.stream, step));
    }

    pub fn response(&self, response: &Parts) {
        let first_line = format!("HTTP/1.1 {}", response.status);
        self.send(Step::Received(head(
            first_line,
            &response.headers,
            "transfer-encoding: chunked",
        )));
    }

    pub fn chunk(&self, chunk: &[u8]) {
        if !chunk.is_empty() {
            self.send(Step::Received(
                [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat(),
            ));
        }
    }

    pub fn end(&self) {
        self.send(Step::Received(b"0\r\n\r\n".into()));
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.send(Step::Closed);
    }
}

/// Turns what a `Tap` copies into events.
pub struct ClientView {
    detector: Detector,
    steps: Receiver<(Instant, u64, Step)>,
    started: Instant,
    /// Observations must come in the order of their times.
    now_ns: Nanos,
    events: Vec<Event>,
}

impl ClientView {
    pub fn new(settings: Settings, fingerprinter: Fingerprinter) -> (Self, Tap) {
        let (sender, steps) = channel();
        let events = vec![
            Event::Probes { at_ns: 0, group: Group::Wire, on: true, cut: false },
            Event::blind_spot(GapCode::ClientView, UNSEEN),
        ];
        let detector = Detector::new(settings, fingerprinter);
        let view = Self { detector, steps, started: Instant::now(), now_ns: 0, events };
        (view, Tap { steps: sender, streams: Arc::default() })
    }

    /// Waits a moment, and returns the events since the last call.
    pub fn next_events(&mut self) -> Vec<Event> {
        thread::sleep(TICK);
        while let Ok((at, stream, step)) = self.steps.try_recv() {
            let activity = match &step {
                Step::Sent(bytes) => Activity::HttpRead { stream, bytes },
                Step::Received(bytes) => Activity::Write { stream, fd: DESCRIPTOR, bytes },
                Step::Closed => Activity::Closed { stream },
            };
            self.observe(at, Observed::Stream { token: owner::UNWATCHED, activity, log: None });
        }
        self.observe(Instant::now(), Observed::Tick);
        std::mem::take(&mut self.events)
    }

    pub fn finish(mut self) -> Vec<Event> {
        self.events = self.next_events();
        self.observe(Instant::now(), Observed::ProbesOff);
        self.observe(Instant::now(), Observed::End);
        self.events.push(Event::End { at_ns: self.now_ns, reason: EndReason::Stopped });
        self.events
    }

    fn observe(&mut self, at: Instant, what: Observed) {
        self.now_ns =
            self.now_ns.max(at.saturating_duration_since(self.started).as_nanos() as Nanos);
        let output = self.detector.apply(Observation::on_main_thread(self.now_ns, what));
        self.events.extend(output.events);
        for feedback in output.feedback {
            if let Feedback::Search { id, .. } = feedback {
                self.observe(
                    at,
                    Observed::StateChange(Change::Searched {
                        id,
                        holders: Vec::new(),
                        is_whole: false,
                    }),
                );
            }
        }
    }
}
