//! Makes a finding's calls once more, with new strings, and puts them into words.

use crate::driver::{Driver, Source, Step};
use serde_json::Value;
use skillspy_event::check::ReproducedCall;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// A longer sequence is no help to a reader.
const MAX_CALLS: usize = 24;

/// Calls that were made once more, by their indexes in the log.
pub struct Replay {
    pub calls: Vec<usize>,
    /// Each succeeded or failed as it had the first time.
    pub went_alike: bool,
}

impl Driver {
    /// These calls, and those that their arguments came from, in their order.
    pub fn with_sources(&self, calls: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let log = self.log.borrow();
        let (mut pending, mut all) = (Vec::from_iter(calls), BTreeSet::new());
        while let Some(index) = pending.pop() {
            if let Some(call) = log.get(index).filter(|_| all.insert(index)) {
                pending.extend(call.step.copied.iter().map(|copied| copied.1.call()));
            }
        }
        all.into_iter().collect()
    }

    /// As `with_sources`, with the calls that came just before the last in its round.
    pub fn with_round(&self, calls: &[usize]) -> Vec<usize> {
        let (log, last) = (self.log.borrow(), calls.last().copied().unwrap_or(0));
        let round = (0..last).rev().take_while(|&index| log[index].round == log[last].round);
        self.with_sources(round.take(MAX_CALLS / 2).chain(calls.iter().copied()))
    }

    /// The latest call of a tool that succeeded.
    pub fn latest_call_of(&self, tool: &str) -> Option<usize> {
        self.log.borrow().iter().rposition(|call| {
            call.outcome.is_success() && *self.operations[call.step.operation].name == *tool
        })
    }

    /// Splits calls into the groups that were open together, with each one's delay.
    fn overlapping(&self, calls: &[usize]) -> Vec<Vec<(Duration, usize)>> {
        let log = self.log.borrow();
        let groups = calls.chunk_by(|&earlier, &later| log[later].started < log[earlier].ended);
        groups
            .map(|group| {
                group
                    .iter()
                    .map(|&call| (log[call].started - log[group[0]].started, call))
                    .collect()
            })
            .collect()
    }

    /// `None` if they could not all be made.
    pub async fn replay(&self, calls: &[usize]) -> Option<Replay> {
        self.allow_until(1.0);
        self.start_round("reproducing the findings");
        let mut again: BTreeMap<usize, usize> = BTreeMap::new();
        for group in
            self.overlapping(Some(calls).filter(|calls| (1..=MAX_CALLS).contains(&calls.len()))?)
        {
            let steps = group.iter().map(|&(delay, call)| {
                let mut step = self.log.borrow()[call].step.clone();
                for (_, Source::Reply { call, .. } | Source::Argument { call, .. }) in
                    &mut step.copied
                {
                    *call = *again.get(call)?;
                }
                Some((delay, step))
            });
            let made = self.call_together(steps.collect::<Option<Vec<(Duration, Step)>>>()?).await;
            for ((_, old), new) in group.into_iter().zip(made) {
                again.insert(old, new?);
            }
        }
        let went_alike = again
            .iter()
            .all(|(&old, &new)| self.outcome(old).is_success() == self.outcome(new).is_success());
        Some(Replay { calls: again.into_values().collect(), went_alike })
    }

    /// What came from the server or from the users file may be a secret, and is replaced by its source.
    pub fn describe(&self, calls: &[usize]) -> Vec<ReproducedCall> {
        let calls = &calls[calls.len().saturating_sub(MAX_CALLS)..];
        let log = self.log.borrow();
        let number = |call: &usize| {
            calls.iter().position(|known| known == call).map_or(0, |index| index + 1)
        };
        let described = calls.iter().enumerate().map(|(position, &index)| {
            let (call, before) =
                (&log[index], position.checked_sub(1).map(|position| &log[calls[position]]));
            let (operation, mut arguments) =
                (&self.operations[call.step.operation], call.arguments.clone());
            for (name, value) in &mut arguments {
                match call
                    .step
                    .copied
                    .iter()
                    .find(|copied| copied.0 == *name)
                    .map(|copied| &copied.1)
                {
                    Some(Source::Reply { call, .. }) => {
                        *value = format!("<from the reply to call {}>", number(call)).into()
                    }
                    Some(Source::Argument { call, .. }) => {
                        *value = format!("<as in call {}>", number(call)).into()
                    }
                    None if operation.given.iter().any(|given| given.contains_key(name)) => {
                        *value = "<from its [[call]]>".into()
                    }
                    None => {}
                }
            }
            ReproducedCall {
                user: self.users[call.step.user].name.clone(),
                tool: operation.label(),
                arguments: Value::Object(arguments),
                overlaps_after_ms: before
                    .filter(|before| call.started < before.ended)
                    .map(|before| (call.started - before.started).as_millis() as u64),
            }
        });
        described.collect()
    }
}
