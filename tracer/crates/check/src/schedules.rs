//! The orders of calls that bring each kind of fault out.

use crate::{
    connection::{Connection, Revision},
    discovery::Issued,
    driver::{Driver, Source, Step},
};
use skillspy_event::names::Name;
use std::time::Duration;
use tokio::time::Instant;

/// The shares of the whole time by which discovery, the schedules and the logouts must have ended. The
/// rest is for reproductions.
const DISCOVERY_ENDS: f64 = 0.4;
const SCHEDULES_END: f64 = 0.8;
const LOGOUTS_END: f64 = 0.95;
/// All schedules are run this often, which also issues enough ids to show a pattern in them.
const CYCLES: usize = 3;
const FLOWS_IN_A_CYCLE: usize = 4;
const MAX_SHARED_PARAMETERS: usize = 4;
const MAX_OVERLAPPING_USERS: usize = 4;
/// A second call starts after these shares of the first one's usual time.
const STAGGERS: [f64; 3] = [0.0, 0.2, 0.5];
const MAX_SESSION_TAKERS: usize = 6;
const SIDE_SESSION_TIMEOUT: Duration = Duration::from_secs(2);

impl Driver {
    /// Runs every schedule but the logouts. `workflows` has the tools that must come in a certain order.
    pub async fn run(&self, workflows: &[Vec<String>]) {
        self.allow_until(DISCOVERY_ENDS);
        self.discover(&self.callable(false)).await;
        self.allow_until(SCHEDULES_END);
        let working = || {
            Vec::from_iter(
                self.callable(false).into_iter().filter(|&operation| self.answers(operation)),
            )
        };
        let least_end = self.started + self.limits.least_duration;
        for cycle in 0.. {
            let (working, calls_before) = (working(), self.log.borrow().len());
            let (owner, stranger) = self.pair(cycle);
            self.write_then_read(&working, owner, stranger).await;
            for &operation in &working {
                self.same_arguments(operation, owner, stranger).await;
                self.overlap(operation, &working).await;
                self.flows(operation, owner, stranger, workflows).await;
            }
            if cycle == 0 {
                self.offer_sessions(&working, owner, stranger).await;
            }
            let is_enough =
                cycle + 1 >= CYCLES.max(self.users.len()) && Instant::now() >= least_end;
            if is_enough || !self.goes_on() || self.log.borrow().len() == calls_before {
                break;
            }
        }
    }

    /// Uses ids after a logout. Returns whether the server has one.
    pub async fn run_logouts(&self) -> bool {
        self.allow_until(LOGOUTS_END);
        let logouts = self.callable(true);
        self.discover(&logouts).await;
        for (&logout, user) in logouts.iter().flat_map(|logout| [(logout, 0), (logout, 1)]) {
            self.start_round("a handle is used after its logout");
            let (recipe, mut issued) = (self.recipe(logout), Issued::new());
            // A logout that takes no id may end those that a login has issued.
            let is_login = |issuer: usize| Name::of(&self.operations[issuer].name).is_login();
            let is_ended = |issuer: &usize| {
                recipe.needs.iter().any(|need| need.issuer == *issuer) || is_login(*issuer)
            };
            let mut takers = Vec::from_iter(
                (0..self.operations.len()).filter(is_ended).flat_map(|issuer| self.takers(issuer)),
            );
            takers.retain(|&taker| !self.operations[taker].is_closing());
            for &operation in takers.iter().chain([&logout]).chain(&takers) {
                self.call_with(user, operation, &mut issued).await;
            }
        }
        !logouts.is_empty()
    }

    fn callable(&self, are_logouts: bool) -> Vec<usize> {
        let all = self.operations.iter().enumerate();
        all.filter(|(_, operation)| {
            operation.skipped.is_none() && operation.is_logout() == are_logouts
        })
        .map(|(index, _)| index)
        .collect()
    }

    /// Each user has a turn, with a stranger from another tenant if there is one.
    fn pair(&self, turn: usize) -> (usize, usize) {
        let (count, owner) = (self.users.len(), turn % self.users.len());
        let tenant = &self.users[owner].tenant;
        let mut others = (1..count).map(|step| (owner + step) % count);
        let stranger =
            others.find(|&other| tenant.is_none() || self.users[other].tenant != *tenant);
        (owner, stranger.unwrap_or((owner + 1) % count))
    }

    /// Calls an operation with the ids that have been issued, and with no earlier step.
    async fn call_with(&self, user: usize, operation: usize, issued: &mut Issued) -> Option<usize> {
        let recipe = self.recipe(operation);
        self.issue(user, &recipe, issued).await?;
        self.call(self.step(user, operation, &recipe, issued)).await
    }

    async fn call_ready(&self, user: usize, operation: usize) -> Option<usize> {
        self.call(self.ready(user, operation).await?).await
    }

    /// One user calls everything, and then another. In one of the two orders, the second user reads before
    /// their own write has replaced the first's.
    async fn write_then_read(&self, operations: &[usize], writer: usize, reader: usize) {
        let backwards = Vec::from_iter(operations.iter().rev().copied());
        for reads in [operations, &backwards] {
            self.start_round("one user writes, and another reads");
            for (user, order) in [(writer, operations), (reader, reads)] {
                for &operation in order {
                    self.call_ready(user, operation).await;
                }
            }
        }
    }

    /// All arguments are the same, and then one at a time, since a cache's key may have only some.
    async fn same_arguments(&self, operation: usize, first: usize, second: usize) -> Option<()> {
        let parameters = &self.operations[operation].parameters;
        let texts = Vec::from_iter(
            parameters
                .iter()
                .filter(|parameter| parameter.is_text)
                .map(|parameter| &parameter.name),
        );
        let alone = texts.iter().take(if texts.len() > 1 { MAX_SHARED_PARAMETERS } else { 0 });
        for shared in [None].into_iter().chain(alone.map(Some)) {
            self.start_round("two users send the same arguments");
            let step = self.ready(first, operation).await?;
            let call = self.call(step.clone()).await?;
            let mut same = Step { variant: step.variant, ..self.ready(second, operation).await? };
            // Ids stay each user's own here. `flows` gives them to a stranger.
            let is_id = |name: &String| step.copied.iter().any(|copied| copied.0 == *name);
            let sent = Vec::from_iter(self.log.borrow()[call].arguments.keys().cloned());
            let names = sent
                .into_iter()
                .filter(|name| !is_id(name) && shared.is_none_or(|shared| *shared == name));
            same.copied.extend(
                names.map(|name| (name.clone(), Source::Argument { call, parameter: name })),
            );
            self.call(same).await;
        }
        Some(())
    }

    /// Others call while the first call waits. In the last round they call something else.
    async fn overlap(&self, operation: usize, all: &[usize]) -> Option<()> {
        let took = self.histories.borrow()[operation].took?;
        let other = self.random.borrow_mut().choice(all).copied()?;
        for (stagger, later) in
            STAGGERS.map(|stagger| (stagger, operation)).into_iter().chain([(STAGGERS[1], other)])
        {
            self.start_round("calls overlap");
            let mut users = Vec::from_iter(0..self.users.len());
            self.random.borrow_mut().shuffle(&mut users);
            let mut steps = Vec::new();
            for (position, user) in users.into_iter().take(MAX_OVERLAPPING_USERS).enumerate() {
                let step = self.ready(user, if position == 0 { operation } else { later }).await?;
                steps.push((took.mul_f64(stagger * (position as f64).sqrt()), step));
            }
            self.call_together(steps).await;
        }
        Some(())
    }

    /// Takes the ids that an operation issues through the tools that take them.
    async fn flows(&self, issuer: usize, owner: usize, stranger: usize, workflows: &[Vec<String>]) {
        let mut takers = self.takers(issuer);
        takers.retain(|&taker| self.answers(taker) && !self.operations[taker].is_logout());
        let position = |taker: usize| {
            workflows.iter().find_map(|steps| {
                steps.iter().position(|step| **step == *self.operations[taker].name)
            })
        };
        takers.sort_by_key(|&taker| {
            (position(taker).is_none() && self.operations[taker].is_closing(), position(taker))
        });
        let Some((_, before_last)) = takers.split_last() else { return };

        let in_order = std::iter::repeat_n(None, FLOWS_IN_A_CYCLE);
        for (turn, left_out) in in_order.chain(before_last.iter().map(Some)).enumerate() {
            self.start_round("a workflow is run in order, and with a step left out");
            let (user, mut issued) = ([owner, stranger][turn % 2], Issued::new());
            // The first tool comes once more, when the id should have ended.
            let again = takers.first().filter(|_| turn == 0);
            for taker in takers.iter().filter(|&taker| Some(taker) != left_out).chain(again) {
                self.call_with(user, *taker, &mut issued).await;
            }
        }
        // The owner's call may use the id up, so the stranger also comes first.
        for (&taker, users) in
            takers.iter().flat_map(|taker| [(taker, [owner, stranger]), (taker, [stranger, owner])])
        {
            self.start_round("an id is used by its owner and by a stranger");
            let Some(step) = self.ready(owner, taker).await else { continue };
            for user in users {
                self.call(Step { user, ..step.clone() }).await;
            }
        }
    }

    /// Offers a session id that the server never issued: to the transport, and to the tools that take one.
    async fn offer_sessions(
        &self,
        operations: &[usize],
        planter: usize,
        victim: usize,
    ) -> Option<()> {
        const SCHEDULE: &str = "a made-up session id is offered";
        self.start_round(SCHEDULE);
        let planted = self.markers.borrow_mut().next(planter);
        for user in [planter, victim].into_iter().filter(|&user| {
            self.connections[user].revision == Revision::Streamable && self.goes_on()
        }) {
            self.await_turn(4).await;
            let opened = Connection::open_as(
                Revision::Streamable,
                &self.http,
                &self.endpoint,
                &self.users[user],
                Some(&planted),
            )
            .await;
            if let Ok(connection) = opened {
                let _ = connection
                    .request(
                        "tools/list",
                        serde_json::json!({}),
                        (self.next_wire_id(), "check-session"),
                        SIDE_SESSION_TIMEOUT,
                    )
                    .await;
                connection.close().await;
            }
        }

        let takers = operations.iter().filter_map(|&operation| {
            let mut parameters = self.operations[operation].parameters.iter();
            Some((
                operation,
                &parameters
                    .find(|parameter| parameter.is_text && Name::of(&parameter.name).is_session())?
                    .name,
            ))
        });
        let (logins, others): (Vec<_>, Vec<_>) = takers
            .take(MAX_SESSION_TAKERS)
            .partition(|(operation, _)| Name::of(&self.operations[*operation].name).is_login());
        let turns = [(planter, &others), (planter, &logins), (victim, &logins), (planter, &others)];
        self.start_round(SCHEDULE);
        let mut first: Option<Source> = None;
        for (user, &(operation, parameter)) in turns
            .into_iter()
            .flat_map(|(user, takers)| takers.iter().map(move |taker| (user, taker)))
        {
            let mut step = self.ready(user, operation).await?;
            step.copied.retain(|copied| copied.0 != *parameter);
            step.copied.extend(first.clone().map(|source| (parameter.clone(), source)));
            let call = self.call(Step { with_optional: true, ..step }).await?;
            first.get_or_insert(Source::Argument { call, parameter: parameter.clone() });
        }
        Some(())
    }
}
