//! A bounded queue for one signal, and the task that sends it in batches.

use super::{
    client::{Answer, Client},
    settings::SignalEnvNames,
};
use crate::{live::telemetry::lock, runtime};
use anyhow::Result;
use opentelemetry_proto::tonic::resource::v1::Resource;
use skillspy_event::Delivery;
use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Mutex},
    time::{Duration, UNIX_EPOCH},
};
use tokio::{
    sync::Notify,
    task::{self, JoinHandle},
    time::{self, Instant},
};

/// The wait before a retry doubles from the first of these to the second.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A collector that says `Retry-After: 0` must not cause a busy loop.
const MIN_PAUSE: Duration = Duration::from_millis(100);
/// A batch is given up after this long. It is also the longest pause that a collector can ask for.
const RETRY_LIMIT: Duration = Duration::from_secs(300);

/// A kind of telemetry, as OpenTelemetry calls it: spans or log records.
pub trait Signal: Sized + Send + 'static {
    const ENV_NAMES: SignalEnvNames;
    fn encode(groups: Vec<(Resource, Vec<Self>)>) -> Vec<u8>;
    /// How many items the collector's answer says that it did not take.
    fn rejected(answer: &[u8]) -> Option<i64>;
}

type Item<T> = (Arc<Resource>, T);

struct State<T> {
    waiting: VecDeque<Item<T>>,
    /// The size of the batch that is being sent.
    in_flight: u64,
    delivery: Delivery,
    is_closing: bool,
}

/// Every item that is offered ends up counted, as sent or as dropped.
pub struct Queue<T> {
    client: Arc<Client>,
    state: Mutex<State<T>>,
    /// Wakes the sender when a batch is full or the queue closes.
    changed: Notify,
    sender: Mutex<Option<JoinHandle<()>>>,
}

impl<T: Signal> Queue<T> {
    pub fn start(client: Client) -> Result<Arc<Self>> {
        let state = State {
            waiting: VecDeque::new(),
            in_flight: 0,
            delivery: Delivery::default(),
            is_closing: false,
        };
        let queue = Arc::new(Self {
            client: Arc::new(client),
            state: Mutex::new(state),
            changed: Notify::new(),
            sender: Mutex::default(),
        });
        *lock(&queue.sender) = Some(runtime::handle()?.spawn(queue.clone().send_batches()));
        Ok(queue)
    }

    /// Never waits for the collector. If there is no room, it counts a drop and does not call `make`.
    pub fn offer(&self, resource: &Arc<Resource>, make: impl FnOnce() -> T) {
        let settings = &self.client.settings;
        let mut state = lock(&self.state);
        if state.waiting.len() >= settings.max_queued {
            state.delivery.dropped += 1;
            state.delivery.problem.get_or_insert_with(|| "the collector does not keep up".into());
            return;
        }
        state.waiting.push_back((resource.clone(), make()));
        if state.waiting.len() == settings.max_batch {
            self.changed.notify_one();
        }
    }

    pub fn delivery(&self) -> Delivery {
        lock(&self.state).delivery.clone()
    }

    /// Sends what is queued. What has not gone out by the deadline counts as dropped.
    pub async fn close(&self, deadline: Instant) {
        lock(&self.state).is_closing = true;
        self.changed.notify_one();
        let sender = lock(&self.sender).take();
        if let Some(mut sender) = sender {
            let _ = time::timeout_at(deadline, &mut sender).await;
            sender.abort();
        }
        let mut state = lock(&self.state);
        let left = mem::take(&mut state.waiting).len() as u64 + mem::take(&mut state.in_flight);
        if left > 0 {
            state.delivery.dropped += left;
            state
                .delivery
                .problem
                .get_or_insert_with(|| "the collector is too slow to answer".into());
        }
    }

    async fn wait_at_most(&self, limit: Duration, is_done: impl Fn(&State<T>) -> bool) {
        let done = async {
            while !is_done(&lock(&self.state)) {
                self.changed.notified().await;
            }
        };
        let _ = time::timeout(limit, done).await;
    }

    async fn send_batches(self: Arc<Self>) {
        while let Some(batch) = self.next_batch().await {
            let client = self.client.clone();
            let body = task::spawn_blocking(move || client.compress(T::encode(by_resource(batch))));
            let accepted = match body.await {
                Ok(body) => self.send(body.into()).await,
                Err(_) => None,
            };
            let mut state = lock(&self.state);
            let count = mem::take(&mut state.in_flight);
            let dropped = accepted.map_or(count, |accepted| accepted.rejected.min(count));
            state.delivery.dropped += dropped;
            state.delivery.sent += count - dropped;
        }
    }

    /// Waits for a full batch or for the schedule's delay. Returns `None` once closed and empty.
    async fn next_batch(&self) -> Option<Vec<Item<T>>> {
        let settings = &self.client.settings;
        let is_due =
            |state: &State<T>| state.is_closing || state.waiting.len() >= settings.max_batch;
        loop {
            self.wait_at_most(settings.delay, is_due).await;
            let mut state = lock(&self.state);
            let count = state.waiting.len().min(settings.max_batch);
            if count > 0 {
                state.in_flight = count as u64;
                return Some(state.waiting.drain(..count).collect());
            }
            if state.is_closing {
                return None;
            }
        }
    }

    /// Retries where OTLP allows it. Returns `None` if the whole batch is lost.
    async fn send(&self, body: Arc<[u8]>) -> Option<Accepted> {
        let started = Instant::now();
        let mut backoff = FIRST_BACKOFF;
        let note = |problem: String| lock(&self.state).delivery.problem = Some(problem);
        loop {
            let is_last_attempt = lock(&self.state).is_closing;
            let client = self.client.clone();
            let body = body.clone();
            match task::spawn_blocking(move || client.post(&body)).await.ok()? {
                Answer::Accepted(answer) => {
                    let rejected = T::rejected(&answer).unwrap_or(0).max(0) as u64;
                    if rejected > 0 {
                        note("the collector rejects some of them".into());
                    }
                    return Some(Accepted { rejected });
                }
                Answer::Refused(cause) => {
                    note(cause);
                    return None;
                }
                // A pause that the collector asks for is kept, even while the queue closes.
                Answer::Retry { cause, after: Some(pause) } => {
                    note(cause);
                    time::sleep(pause.clamp(MIN_PAUSE, RETRY_LIMIT)).await;
                }
                Answer::Retry { cause, after: None } => {
                    note(cause);
                    if is_last_attempt {
                        return None;
                    }
                    self.wait_at_most(with_jitter(backoff), |state| state.is_closing).await;
                }
            }
            if started.elapsed() >= RETRY_LIMIT {
                return None;
            }
            backoff = (2 * backoff).min(MAX_BACKOFF);
        }
    }
}

/// The collector took a batch, except for some of its items.
struct Accepted {
    rejected: u64,
}

/// Gives between half and all of `pause`, so that many tracers do not come back at once.
fn with_jitter(pause: Duration) -> Duration {
    let noise = UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros() % 1000;
    pause.mul_f64(0.5 + f64::from(noise) / 2000.0)
}

fn by_resource<T>(batch: Vec<Item<T>>) -> Vec<(Resource, Vec<T>)> {
    let mut groups: Vec<(Arc<Resource>, Vec<T>)> = Vec::new();
    for (resource, item) in batch {
        match groups.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &resource)) {
            Some((_, items)) => items.push(item),
            None => groups.push((resource, vec![item])),
        }
    }
    groups.into_iter().map(|(resource, items)| (Arc::unwrap_or_clone(resource), items)).collect()
}
