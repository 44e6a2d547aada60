//! A bounded queue for one signal, and the thread that sends it in batches.

use super::{
    client::{Answer, Client},
    settings::SignalEnvNames,
};
use crate::telemetry::lock;
use anyhow::{Context, Result};
use opentelemetry_proto::tonic::resource::v1::Resource;
use skillspy_event::Delivery;
use skillspy_live::clock::monotonic_ns;
use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

/// A wait doubles from the first of these to the second.
const BACKOFF: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// For one batch, and the longest that a collector can ask for.
const RETRY_LIMIT: Duration = Duration::from_secs(300);

pub trait Signal: Sized + Send + 'static {
    const SPELLING: SignalEnvNames;
    fn encode(groups: Vec<(Resource, Vec<Self>)>) -> Vec<u8>;
    /// How many a collector's answer says that it did not take.
    fn rejected(answer: &[u8]) -> Option<i64>;
}

struct State<T> {
    waiting: VecDeque<(Arc<Resource>, T)>,
    in_flight: u64,
    delivery: Delivery,
    is_closing: bool,
}

pub struct Queue<T> {
    client: Client,
    state: Mutex<State<T>>,
    changed: Condvar,
}

impl<T: Signal> Queue<T> {
    pub fn start(client: Client) -> Result<Arc<Self>> {
        let state = State {
            waiting: VecDeque::new(),
            in_flight: 0,
            delivery: Delivery::default(),
            is_closing: false,
        };
        let queue = Arc::new(Self { client, state: Mutex::new(state), changed: Condvar::new() });
        let own = queue.clone();
        thread::Builder::new()
            .name("otlp".into())
            .spawn(move || own.run())
            .context("cannot start a thread")?;
        Ok(queue)
    }

    /// `make` is not called if there is no room.
    pub fn offer(&self, resource: &Arc<Resource>, make: impl FnOnce() -> T) {
        let (mut state, settings) = (lock(&self.state), &self.client.settings);
        if state.waiting.len() >= settings.max_queued {
            state.delivery.dropped += 1;
            state.delivery.problem.get_or_insert_with(|| "the collector does not keep up".into());
            return;
        }
        state.waiting.push_back((resource.clone(), make()));
        if state.waiting.len() == settings.max_batch {
            self.changed.notify_all();
        }
    }

    pub fn delivery(&self) -> Delivery {
        lock(&self.state).delivery.clone()
    }

    pub fn close(&self) {
        lock(&self.state).is_closing = true;
        self.changed.notify_all();
    }

    /// What has not gone out by then counts as dropped.
    pub fn await_end(&self, deadline: Instant) {
        let patience = deadline.saturating_duration_since(Instant::now());
        let mut state =
            self.wait(patience, |state| state.waiting.is_empty() && state.in_flight == 0);
        let left =
            std::mem::take(&mut state.waiting).len() as u64 + std::mem::take(&mut state.in_flight);
        state.delivery.dropped += left;
        if left > 0 {
            state
                .delivery
                .problem
                .get_or_insert_with(|| "the collector is too slow to answer".into());
        }
    }

    fn wait(
        &self,
        patience: Duration,
        is_over: impl Fn(&State<T>) -> bool,
    ) -> MutexGuard<'_, State<T>> {
        self.changed
            .wait_timeout_while(lock(&self.state), patience, |state| !is_over(state))
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }

    fn run(&self) {
        let settings = &self.client.settings;
        loop {
            let mut state = self.wait(settings.delay, |state| {
                state.is_closing || state.waiting.len() >= settings.max_batch
            });
            let count = state.waiting.len().min(settings.max_batch);
            match count {
                0 if state.is_closing => return,
                0 => continue,
                _ => state.in_flight = count as u64,
            }
            let batch: Vec<_> = state.waiting.drain(..count).collect();
            drop(state);
            let mut groups: Vec<(Arc<Resource>, Vec<T>)> = Vec::new();
            for (resource, item) in batch {
                match groups.iter_mut().find(|group| Arc::ptr_eq(&group.0, &resource)) {
                    Some(group) => group.1.push(item),
                    None => groups.push((resource, vec![item])),
                }
            }
            let groups =
                groups.into_iter().map(|(resource, items)| (Arc::unwrap_or_clone(resource), items));
            let rejected = self.deliver(&self.client.encode(T::encode(groups.collect())));
            let mut state = lock(&self.state);
            let count = std::mem::take(&mut state.in_flight);
            state.delivery.dropped += rejected.min(count);
            state.delivery.sent += count.saturating_sub(rejected);
            self.changed.notify_all();
        }
    }

    /// Returns how many were not taken.
    fn deliver(&self, body: &[u8]) -> u64 {
        let (started, mut backoff) = (Instant::now(), BACKOFF[0]);
        let note = |problem: String| lock(&self.state).delivery.problem = Some(problem);
        loop {
            let is_last_chance = lock(&self.state).is_closing;
            let asked = match self.client.post(body) {
                Answer::Taken(answer) => {
                    let rejected = T::rejected(&answer).unwrap_or(0).max(0) as u64;
                    (rejected > 0).then(|| note("the collector rejects some of them".into()));
                    return rejected;
                }
                Answer::Refused(cause) => {
                    note(cause);
                    return u64::MAX;
                }
                Answer::Later(cause, asked) => {
                    note(cause);
                    asked
                }
            };
            // Between half and all of it, so that a fleet does not come back at once.
            let jittered = backoff.mul_f64(0.5 + (monotonic_ns() % 1000) as f64 / 2000.0);
            let pause = asked.unwrap_or(jittered).clamp(BACKOFF[0] / 10, RETRY_LIMIT);
            // The end of the trace cuts a pause short, unless the collector has asked for it.
            drop(self.wait(pause, |state| {
                state.is_closing && (asked.is_none() || state.in_flight == 0)
            }));
            if (is_last_chance && asked.is_none())
                || started.elapsed() >= RETRY_LIMIT
                || lock(&self.state).in_flight == 0
            {
                return u64::MAX;
            }
            backoff = (2 * backoff).min(BACKOFF[1]);
        }
    }
}
