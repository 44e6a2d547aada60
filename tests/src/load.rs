//! Clients that call one tool over and over, and check that each call is served.

use crate::{
    client::Client,
    isolation::{self, Isolation},
    server::Server,
    skillspy::items,
    wait_for,
};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

const CLIENTS: usize = 8;

/// Each client numbers its calls in turn, so a gap in the ids is a call that the report lacks.
pub fn seen_share(report: &Value) -> f64 {
    let mut ids: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
    for request in items(report, "requests") {
        let (user, id) = (request["user"].as_str().unwrap(), request["rpc_id"].as_str().unwrap());
        if user.starts_with("load-") {
            ids.entry(user).or_default().push(id.parse().unwrap());
        }
    }
    assert_eq!(ids.len(), CLIENTS);
    let made: u64 = ids.values().map(|ids| ids[ids.len() - 1] - ids[0] + 1).sum();
    ids.values().map(Vec::len).sum::<usize>() as f64 / made as f64
}

#[derive(Default)]
struct Shared {
    served: AtomicU64,
    is_leaving: AtomicBool,
    /// Of calls at a rate, in seconds from when each was due.
    latencies: Mutex<Vec<f64>>,
}

pub struct Load {
    shared: Arc<Shared>,
    clients: Vec<JoinHandle<()>>,
    _isolation: Option<Isolation>,
}

impl Load {
    /// Each client calls again as soon as it has its reply. The tool must return its `text`.
    pub fn saturating(server: &Server, tool: &'static str) -> Self {
        Self::start(server, tool, None)
    }

    /// Calls arrive at random, this many a second, however long the replies take.
    pub fn at_rate(server: &Server, tool: &'static str, rate: f64) -> Self {
        Self::start(server, tool, Some(CLIENTS as f64 / rate))
    }

    fn start(server: &Server, tool: &'static str, mean_pause: Option<f64>) -> Self {
        let isolation = mean_pause.is_none().then(isolation::saturating);
        let shared = Arc::new(Shared::default());
        let clients = (0..CLIENTS).map(|user| {
            let (client, shared) = (server.client(&format!("load-{user}")), shared.clone());
            thread::spawn(move || shared.keep_calling(client, tool, mean_pause))
        });
        Self { clients: clients.collect(), shared, _isolation: isolation }
    }

    pub fn served(&self) -> u64 {
        self.shared.served.load(Ordering::Relaxed)
    }

    /// Returns once this many more calls have been served.
    pub fn await_calls(&self, count: u64) {
        let wanted = self.served() + count;
        wait_for("calls to be served", || (self.served() >= wanted).then_some(()));
    }

    /// Since this was last called.
    pub fn take_latencies(&self) -> Vec<f64> {
        std::mem::take(&mut self.shared.latencies.lock().unwrap())
    }

    /// Panics if a call was not served.
    pub fn stop(mut self) {
        self.shared.is_leaving.store(true, Ordering::Relaxed);
        self.clients.drain(..).for_each(|client| client.join().expect("a call failed"));
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.is_leaving.store(true, Ordering::Relaxed);
    }
}

impl Shared {
    fn keep_calling(&self, mut client: Client, tool: &str, mean_pause: Option<f64>) {
        let mut due = Instant::now();
        while !self.is_leaving.load(Ordering::Relaxed) {
            let pause = |mean: f64| Duration::from_secs_f64(-mean * (1.0 - fastrand::f64()).ln());
            due = mean_pause.map_or_else(Instant::now, |mean| due + pause(mean));
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let text = format!("message {:016x}", fastrand::u64(..));
            assert_eq!(client.call(tool, json!({ "text": text })), text);
            self.latencies.lock().unwrap().extend(mean_pause.map(|_| due.elapsed().as_secs_f64()));
            self.served.fetch_add(1, Ordering::Relaxed);
        }
    }
}
