//! Makes the calls, within the limits, and keeps a log of them.

use crate::{
    Endpoint, GivenCall, Permission, Tap, User,
    catalogue::{self, Kind, Operation},
    connection::{self, Connection, MAX_ATTEMPTS},
    discovery::Recipe,
    http::{Failure, Http},
    ids::{self, Id},
    markers::Markers,
    schema,
};
use anyhow::Result;
use futures::future::join_all;
use serde_json::{Map, Value};
use skillspy_detect::reads_as_refusal;
use skillspy_event::check::{Reason, Untested};
use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::debug;

const MAX_CALLS: usize = 6000;
/// Once a tool's usual time is known, a call gets this many times as long, within these.
const TIMEOUT_FACTOR: u32 = 20;
const TIMEOUTS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(10)];
/// A tool that has answered before is given up on after this many timeouts.
const MAX_TIMEOUTS: u32 = 3;
/// Each 429 doubles the time between calls, up to this.
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
const STOP_POLL: Duration = Duration::from_millis(50);
const REQUEST_ID_PREFIX: &str = "check-";
/// JSON-RPC ids below this are left to rmcp's handshake.
const FIRST_WIRE_ID: u64 = 100;
/// In the strings of a `[[call]]`, this stands for a new string of the calling user's.
const MARKER_BLANK: &str = "{marker}";

/// How much traffic may be made.
pub struct Limits {
    pub duration: Duration,
    pub calls_per_second: u32,
    /// Calls go on for at least this long, so that growth can show.
    pub least_duration: Duration,
    /// Set when the run is to end early.
    pub stop: Arc<AtomicBool>,
}

/// Is told the present schedule, and the number of calls so far.
pub type Progress = Box<dyn Fn(&str, usize)>;

/// Where an argument's value is taken from. Calls are known by their index in the log.
#[derive(Clone)]
pub enum Source {
    Reply { call: usize, id: String },
    Argument { call: usize, parameter: String },
}

/// A call to make. The arguments that are not `copied` are made anew each time.
#[derive(Clone)]
pub struct Step {
    pub user: usize,
    pub operation: usize,
    /// Chooses among the tool's `[[call]]`s.
    pub variant: usize,
    pub with_optional: bool,
    pub copied: Vec<(String, Source)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    TimedOut,
    Failed,
    /// A result that reads as a refusal.
    Refused,
    /// A result with nothing in it, as both a write and a failed lookup may give.
    Empty,
    Accepted,
}

/// A call that was made.
pub struct Call {
    pub step: Step,
    /// The calls of one round belong together, and may depend on each other.
    pub round: usize,
    pub arguments: Map<String, Value>,
    pub outcome: Outcome,
    pub ids: Vec<Id>,
    pub started: Instant,
    pub ended: Instant,
}

/// What the calls so far have shown of one operation.
#[derive(Clone, Default)]
pub struct History {
    pub recipe: Recipe,
    pub best: Option<Outcome>,
    pub succeeded_for: BTreeSet<usize>,
    pub took: Option<Duration>,
    timeouts: u32,
}

/// The users' sessions, and all that has been done with them.
pub struct Driver {
    pub(crate) http: Arc<Http>,
    pub(crate) endpoint: Endpoint,
    pub(crate) users: Vec<User>,
    pub(crate) connections: Vec<Connection>,
    pub(crate) operations: Vec<Operation>,
    pub(crate) limits: Limits,
    pub(crate) histories: RefCell<Vec<History>>,
    pub(crate) log: RefCell<Vec<Call>>,
    pub(crate) markers: RefCell<Markers>,
    pub(crate) random: RefCell<fastrand::Rng>,
    pub(crate) started: Instant,
    /// No call starts after this. Each part of the run sets its own.
    pub(crate) deadline: Cell<Instant>,
    round: Cell<usize>,
    last_wire_id: Cell<u64>,
    interval: Cell<Duration>,
    next_start: Cell<Instant>,
    schedule: Cell<&'static str>,
    pub progress: Option<Progress>,
}

/// The index in the log of the call that was sent with this `X-Request-Id`.
pub fn call_of_request_id(id: &str) -> Option<usize> {
    id.strip_prefix(REQUEST_ID_PREFIX)?.parse().ok()
}

pub fn is_own_request_id(id: &str) -> bool {
    id.starts_with(REQUEST_ID_PREFIX)
}

impl Source {
    pub fn call(&self) -> usize {
        match *self {
            Self::Reply { call, .. } | Self::Argument { call, .. } => call,
        }
    }
}

impl Outcome {
    pub fn is_success(self) -> bool {
        self >= Self::Empty
    }

    fn of(result: &Result<Value, Failure>) -> Self {
        let Ok(result) = result else {
            return if *result == Err(Failure::TimedOut) { Self::TimedOut } else { Self::Failed };
        };
        match result["content"][0]["text"].as_str().map(str::trim) {
            _ if result["isError"] == true => Self::Failed,
            Some("" | "null" | "undefined" | "false" | "[]" | "{}") => Self::Empty,
            _ if reads_as_refusal(&result.to_string()) => Self::Refused,
            _ => Self::Accepted,
        }
    }
}

impl History {
    pub fn hangs(&self) -> bool {
        self.timeouts >= if self.took.is_some() { MAX_TIMEOUTS } else { 1 }
    }
}

fn fill_blanks(value: &mut Value, marker: &mut dyn FnMut() -> String) {
    match value {
        Value::String(text) if text.contains(MARKER_BLANK) => {
            *text = text.replace(MARKER_BLANK, &marker())
        }
        Value::Array(items) => items.iter_mut().for_each(|item| fill_blanks(item, marker)),
        Value::Object(fields) => fields.values_mut().for_each(|field| fill_blanks(field, marker)),
        _ => {}
    }
}

impl Driver {
    /// Talks to nobody yet. `tap` gets a copy of all traffic.
    pub fn new(
        endpoint: Endpoint,
        users: Vec<User>,
        seed: u64,
        limits: Limits,
        tap: Option<Tap>,
    ) -> Result<Self> {
        let now = Instant::now();
        Ok(Self {
            http: Arc::new(Http::new(&endpoint, tap)?),
            endpoint,
            markers: Markers::new(seed, users.len()).into(),
            random: fastrand::Rng::with_seed(!seed).into(),
            users,
            connections: Vec::new(),
            operations: Vec::new(),
            histories: RefCell::default(),
            log: RefCell::default(),
            started: now,
            deadline: (now + limits.duration).into(),
            round: 0.into(),
            last_wire_id: FIRST_WIRE_ID.into(),
            interval: (Duration::from_secs(1) / limits.calls_per_second.max(1)).into(),
            next_start: now.into(),
            schedule: "".into(),
            progress: None,
            limits,
        })
    }

    /// Connects as each user, and decides what will be called. It calls no tool. Whatever the result,
    /// `close` must follow.
    pub async fn connect(&mut self, permission: &Permission, calls: &[GivenCall]) -> Result<()> {
        for user in &self.users {
            let explain = |failure| connection::explain(&failure, &self.endpoint, user);
            self.connections
                .push(Connection::open(&self.http, &self.endpoint, user).await.map_err(explain)?);
            for kind in Kind::ALL {
                match self.connections[self.connections.len() - 1]
                    .list(kind.plural(), || self.next_wire_id())
                    .await
                {
                    Ok(listed) => catalogue::add(&mut self.operations, kind, listed),
                    // A server need not have resources or prompts.
                    Err(_) if kind != Kind::Tool => {}
                    Err(failure) => return Err(explain(failure)),
                }
            }
        }
        self.histories = vec![History::default(); self.operations.len()].into();
        catalogue::permit(&mut self.operations, permission, calls)
    }

    /// The names of the tools that will be called, and the number of resources and prompts.
    pub fn plan(&self) -> (Vec<Arc<str>>, usize) {
        let called = self.operations.iter().filter(|operation| operation.skipped.is_none());
        let (tools, others): (Vec<_>, Vec<_>) =
            called.partition(|operation| operation.kind == Kind::Tool);
        (tools.into_iter().map(Operation::label).collect(), others.len())
    }

    /// Ends every session.
    pub async fn close(&self) {
        join_all(self.connections.iter().map(Connection::close)).await;
    }

    /// The tools that succeeded for two users, and the others.
    pub fn coverage(&self) -> (Vec<Arc<str>>, Vec<Untested>) {
        let (mut tested, mut untested) = (Vec::new(), Vec::new());
        let histories = self.histories.borrow();
        for (tool, history) in self
            .operations
            .iter()
            .zip(&*histories)
            .filter(|(operation, _)| operation.kind == Kind::Tool)
        {
            let reason = tool.skipped.or(match history.succeeded_for.len() {
                2.. => None,
                _ if history.hangs() => Some(Reason::Hangs),
                _ if history.best.is_none() => Some(Reason::OutOfTime),
                1 => Some(Reason::OnlyOneUser),
                0 => Some(Reason::EveryCallFailed),
            });
            match reason {
                Some(reason) => untested.push(Untested {
                    tool: tool.label(),
                    reason,
                    call: tool.example_call(),
                }),
                None => tested.push(tool.label()),
            }
        }
        untested.sort_by_key(|untested| untested.reason);
        (tested, untested)
    }

    /// Completes once the run is to end early.
    pub async fn stopped(stop: &AtomicBool) {
        while !stop.load(Ordering::Relaxed) {
            sleep(STOP_POLL).await;
        }
    }

    pub(crate) fn goes_on(&self) -> bool {
        !self.limits.stop.load(Ordering::Relaxed)
            && Instant::now() < self.deadline.get()
            && self.log.borrow().len() < MAX_CALLS
    }

    /// Lets calls start until this share of the whole time has passed.
    pub(crate) fn allow_until(&self, share: f64) {
        self.deadline.set(self.started + self.limits.duration.mul_f64(share));
    }

    pub(crate) fn start_round(&self, schedule: &'static str) {
        self.round.set(self.round.get() + 1);
        self.schedule.set(schedule);
    }

    pub(crate) fn next_wire_id(&self) -> u64 {
        self.last_wire_id.replace(self.last_wire_id.get() + 1)
    }

    pub(crate) fn outcome(&self, call: usize) -> Outcome {
        self.log.borrow()[call].outcome
    }

    /// Returns the call's index in the log, or `None` if it was not made.
    pub(crate) async fn call(&self, step: Step) -> Option<usize> {
        self.call_together(vec![(Duration::ZERO, step)]).await.pop()?
    }

    /// Starts each call after its delay. They all have one JSON-RPC id, so they must be of different users.
    pub(crate) async fn call_together(&self, steps: Vec<(Duration, Step)>) -> Vec<Option<usize>> {
        self.await_turn(steps.len() as u32).await;
        let wire_id = self.next_wire_id();
        // They enter the log in their order, so that a seed gives the same strings whatever the timing.
        let calls =
            Vec::from_iter(steps.into_iter().map(|(delay, step)| Some((delay, self.enter(step)?))));
        let sent = calls.into_iter().map(async |entered| {
            let (delay, call) = entered?;
            if !delay.is_zero() {
                sleep(delay).await;
            }
            self.send(call, wire_id).await;
            Some(call)
        });
        join_all(sent).await
    }

    pub(crate) async fn await_turn(&self, calls: u32) {
        if self.goes_on() {
            sleep_until(self.next_start.get().min(self.deadline.get())).await;
            self.next_start.set(
                self.next_start.get().max(Instant::now() - self.interval.get() / 2)
                    + self.interval.get() * calls,
            );
        }
    }

    fn enter(&self, step: Step) -> Option<usize> {
        let is_callable = self.operations[step.operation].skipped.is_none()
            && !self.histories.borrow()[step.operation].hangs();
        let arguments = (is_callable && self.goes_on()).then(|| self.arguments(&step))??;
        let (mut log, now) = (self.log.borrow_mut(), Instant::now());
        log.push(Call {
            step,
            round: self.round.get(),
            arguments,
            outcome: Outcome::Failed,
            ids: Vec::new(),
            started: now,
            ended: now,
        });
        self.progress.iter().for_each(|progress| progress(self.schedule.get(), log.len()));
        Some(log.len() - 1)
    }

    /// `None` if a reply lacks an id that is to be copied from it.
    pub(crate) fn arguments(&self, step: &Step) -> Option<Map<String, Value>> {
        let (operation, log) = (&self.operations[step.operation], self.log.borrow());
        let marker = &mut || self.markers.borrow_mut().next(step.user);
        let mut arguments =
            schema::arguments(&operation.schema, step.with_optional, marker).unwrap_or_default();
        if let Some(given) =
            step.variant.checked_rem(operation.given.len()).map(|index| &operation.given[index])
        {
            for (name, mut value) in given.clone() {
                fill_blanks(&mut value, marker);
                arguments.insert(name, value);
            }
        }
        for (name, source) in &step.copied {
            let value = match source {
                Source::Reply { call, id } => {
                    &log[*call].ids.iter().find(|found| found.0 == *id)?.1
                }
                Source::Argument { call, parameter } => log[*call].arguments.get(parameter)?,
            };
            let is_text = operation
                .parameters
                .iter()
                .any(|parameter| parameter.name == *name && parameter.is_text);
            let value = match value {
                Value::Number(number) if is_text => number.to_string().into(),
                Value::String(text) if !is_text && matches!(source, Source::Reply { .. }) => {
                    text.parse::<i64>().ok()?.into()
                }
                other => other.clone(),
            };
            arguments.insert(name.clone(), value);
        }
        Some(arguments)
    }

    async fn send(&self, index: usize, wire_id: u64) {
        let (Step { user, operation: number, .. }, arguments) = {
            let call = &self.log.borrow()[index];
            (call.step.clone(), call.arguments.clone())
        };
        let (operation, request_id) =
            (&self.operations[number], format!("{REQUEST_ID_PREFIX}{index}"));
        let usual = self.histories.borrow()[number].took;
        let limit = usual
            .map_or(TIMEOUTS[1], |took| (took * TIMEOUT_FACTOR).clamp(TIMEOUTS[0], TIMEOUTS[1]));
        let (mut result, mut started) = (Err(Failure::NoReply), Instant::now());
        for attempt in 0..MAX_ATTEMPTS {
            started = Instant::now();
            let params = operation.params(&arguments);
            result = self.connections[user]
                .request(operation.kind.method(), params, (wire_id, &request_id), limit)
                .await;
            let Err(Failure::TooManyRequests(retry_after)) = result else { break };
            self.interval
                .set((2 * self.interval.get()).min(LONGEST_INTERVAL).max(self.interval.get()));
            self.next_start.set(Instant::now() + connection::backoff(retry_after, attempt));
            debug!(call = index, attempt, "the server asks for fewer calls");
            self.await_turn(1).await;
            if !self.goes_on() {
                break;
            }
        }
        let (outcome, ended) = (Outcome::of(&result), Instant::now());
        let sent = Value::from(arguments).to_string();
        let ids = result
            .iter()
            .filter(|_| outcome.is_success())
            .flat_map(|result| ids::in_result(result, &sent));
        let call = &mut self.log.borrow_mut()[index];
        (call.outcome, call.ids, call.started, call.ended) =
            (outcome, ids.collect(), started, ended);
        let history = &mut self.histories.borrow_mut()[number];
        history.best = history.best.max(Some(outcome));
        history.timeouts += u32::from(outcome == Outcome::TimedOut);
        if outcome.is_success() {
            history.succeeded_for.insert(user);
            history.took = Some(
                history.took.map_or(ended - started, |took| (3 * took + (ended - started)) / 4),
            );
        }
    }
}
