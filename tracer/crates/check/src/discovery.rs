//! Finds out how each operation can be made to succeed: with made-up arguments, or with another's ids.

use crate::{
    driver::{Driver, Outcome, Source, Step},
    ids::{self, Fit},
};
use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

/// A tool may work only once another has, which may come later in the list.
const PASSES: usize = 3;
/// How many ids are tried in a tool in each pass.
const MAX_TRIALS: usize = 6;
/// How many tools may have to be called, one after the other, to get an id.
const MAX_CHAIN: usize = 4;

/// Fewer ids may all differ by chance.
const MIN_ISSUED: usize = 8;

/// A parameter that takes an id from the reply of `issuer`.
#[derive(Clone, PartialEq)]
pub struct Need {
    pub parameter: String,
    pub issuer: usize,
    pub id: String,
}

/// How to call an operation.
#[derive(Clone, Default)]
pub struct Recipe {
    pub is_lean: bool,
    pub needs: Vec<Need>,
    /// The operations that must have been given the same id before.
    pub after: Vec<usize>,
}

/// For each issuer, the call whose ids are used.
pub type Issued = Vec<(usize, usize)>;

impl Driver {
    pub(crate) fn recipe(&self, operation: usize) -> Recipe {
        self.histories.borrow()[operation].recipe.clone()
    }

    /// Whether it has given a result of any kind, and so is worth calling again.
    pub(crate) fn answers(&self, operation: usize) -> bool {
        let history = &self.histories.borrow()[operation];
        history.best >= Some(Outcome::Refused) && !history.hangs()
    }

    /// The operations that take ids of `issuer`'s, with those that end an id last.
    pub(crate) fn takers(&self, issuer: usize) -> Vec<usize> {
        let all = 0..self.operations.len();
        let mut takers =
            Vec::from_iter(all.filter(|&taker| {
                self.recipe(taker).needs.iter().any(|need| need.issuer == issuer)
            }));
        takers.sort_by_key(|&taker| {
            (self.operations[taker].is_closing(), self.recipe(taker).after.len())
        });
        takers
    }

    /// The tools that write, and whose id for another tool has been new at each call.
    pub fn issuers(&self) -> Vec<Arc<str>> {
        let log = self.log.borrow();
        let needs = (0..self.operations.len()).flat_map(|taker| self.recipe(taker).needs);
        let issuers = needs.filter(|Need { issuer, id, .. }| {
            let ids =
                log.iter().filter(|call| call.step.operation == *issuer).flat_map(|call| &call.ids);
            let values =
                Vec::from_iter(ids.filter(|found| found.0 == *id).map(|found| found.1.to_string()));
            let are_new =
                values.len() >= MIN_ISSUED && BTreeSet::from_iter(&values).len() == values.len();
            are_new && !self.operations[*issuer].is_read_only
        });
        BTreeSet::from_iter(issuers.map(|need| self.operations[need.issuer].label()))
            .into_iter()
            .collect()
    }

    /// Gets the ids that a recipe needs and that `issued` lacks, as `user`.
    pub(crate) async fn issue(
        &self,
        user: usize,
        recipe: &Recipe,
        issued: &mut Issued,
    ) -> Option<()> {
        for Need { issuer, .. } in &recipe.needs {
            if issued.iter().all(|known| known.0 != *issuer) {
                let step =
                    Box::pin(self.prepare(user, *issuer, &self.recipe(*issuer), issued)).await?;
                issued.push((*issuer, self.call(step).await?));
            }
        }
        Some(())
    }

    /// The step for a recipe whose ids have all been issued.
    pub(crate) fn step(
        &self,
        user: usize,
        operation: usize,
        recipe: &Recipe,
        issued: &Issued,
    ) -> Step {
        let copied = recipe.needs.iter().filter_map(|Need { parameter, issuer, id }| {
            let call = issued.iter().find(|known| known.0 == *issuer)?.1;
            Some((parameter.clone(), Source::Reply { call, id: id.clone() }))
        });
        let variant =
            self.random.borrow_mut().usize(..self.operations[operation].given.len().max(1));
        Step { user, operation, variant, with_optional: !recipe.is_lean, copied: copied.collect() }
    }

    /// Makes all the calls that must come before an operation, and returns its own step.
    pub(crate) async fn prepare(
        &self,
        user: usize,
        operation: usize,
        recipe: &Recipe,
        issued: &mut Issued,
    ) -> Option<Step> {
        self.issue(user, recipe, issued).await?;
        for &earlier in &recipe.after {
            let recipe = self.recipe(earlier);
            self.issue(user, &recipe, issued).await?;
            self.call(self.step(user, earlier, &recipe, issued)).await?;
        }
        Some(self.step(user, operation, recipe, issued))
    }

    pub(crate) async fn ready(&self, user: usize, operation: usize) -> Option<Step> {
        self.prepare(user, operation, &self.recipe(operation), &mut Issued::new()).await
    }

    /// Returns once each operation has been tried, and has the best recipe that was found.
    pub(crate) async fn discover(&self, operations: &[usize]) {
        let mut best = vec![Outcome::TimedOut; self.operations.len()];
        for pass in 0..PASSES {
            // A tool may be for some users only.
            let user = pass % self.users.len();
            for &operation in operations {
                self.start_round("trying each tool");
                let has_optional = self.operations[operation]
                    .parameters
                    .iter()
                    .any(|parameter| !parameter.is_required);
                let plain = [false, true].into_iter().take(1 + usize::from(has_optional));
                let plain = plain.map(|is_lean| Recipe { is_lean, ..Recipe::default() });
                let with_ids =
                    if pass == 0 { Vec::new() } else { self.trials(operation, best[operation]) };
                let is_working = best[operation] == Outcome::Accepted;
                for recipe in with_ids.into_iter().chain(plain.filter(|_| !is_working)) {
                    let Some(step) =
                        self.prepare(user, operation, &recipe, &mut Issued::new()).await
                    else {
                        continue;
                    };
                    let Some(outcome) = self.call(step).await.map(|call| self.outcome(call)) else {
                        continue;
                    };
                    // Among recipes that work as well, one with real ids reaches more of the server.
                    if outcome > best[operation]
                        || (outcome == Outcome::Accepted && !recipe.needs.is_empty())
                    {
                        best[operation] = outcome;
                        self.histories.borrow_mut()[operation].recipe = recipe;
                    }
                    if outcome == Outcome::Accepted {
                        break;
                    }
                }
            }
        }
    }

    /// How many calls lead up to an operation. `None` if `avoided` is among them, which would be a cycle.
    fn chain_length(&self, operation: usize, avoided: usize) -> Option<usize> {
        let Recipe { needs, after, .. } = self.recipe(operation);
        let mut earlier = needs.iter().map(|need| need.issuer).chain(after);
        let longest = earlier.try_fold(0, |longest, earlier| {
            Some(self.chain_length(earlier, avoided)?.max(longest))
        });
        longest.filter(|_| operation != avoided).map(|longest| longest + 1)
    }

    /// Each id that a parameter might take, the likeliest first.
    fn candidates(&self, operation: usize) -> Vec<(Fit, Need)> {
        let (taker, log) = (&self.operations[operation], self.log.borrow());
        let is_open = |name: &String| taker.given.iter().all(|given| !given.contains_key(name));
        let mut candidates = Vec::new();
        for (issuer, offered) in self.operations.iter().enumerate() {
            let latest =
                log.iter().rev().find(|call| call.step.operation == issuer && !call.ids.is_empty());
            let length = self.chain_length(issuer, operation).filter(|&length| length <= MAX_CHAIN);
            let Some((call, length)) = latest.zip(length).filter(|_| !offered.is_closing()) else {
                continue;
            };
            for parameter in taker
                .parameters
                .iter()
                .filter(|parameter| parameter.may_be_id && is_open(&parameter.name))
            {
                for (id, _) in &call.ids {
                    let fit = ids::fit((&offered.name, id), (&taker.name, &parameter.name));
                    let need = Need { parameter: parameter.name.clone(), issuer, id: id.clone() };
                    candidates.extend(
                        (parameter.is_required || fit == Fit::Likely)
                            .then_some((fit, length, need)),
                    );
                }
            }
        }
        // Tools that belong together are mostly listed together, and the issuer first.
        candidates.sort_by_key(|(fit, length, need)| {
            (Reverse(*fit), *length, need.issuer > operation, need.issuer.abs_diff(operation))
        });
        candidates.into_iter().map(|(fit, _, need)| (fit, need)).collect()
    }

    /// The recipes with ids that are worth trying, for an operation that has done so well so far.
    fn trials(&self, operation: usize, best: Outcome) -> Vec<Recipe> {
        let (known, candidates) = (self.recipe(operation), self.candidates(operation));
        if best == Outcome::Accepted && !known.needs.is_empty() {
            return Vec::new();
        }
        let mut likely: Vec<Need> = Vec::new();
        for (_, need) in candidates.iter().filter(|(fit, _)| *fit == Fit::Likely) {
            likely.extend(
                likely.iter().all(|other| other.parameter != need.parameter).then(|| need.clone()),
            );
        }
        // A tool that takes anything would take any id too, which would show nothing.
        let others = candidates
            .iter()
            .filter(|(_, need)| best != Outcome::Accepted && !likely.contains(need))
            .map(|(_, need)| {
                let rest = likely.iter().filter(|other| other.parameter != need.parameter);
                rest.chain([need]).cloned().collect()
            });
        let all = [likely.clone()]
            .into_iter()
            .filter(|needs| !needs.is_empty())
            .chain(others)
            .take(MAX_TRIALS);
        let recipes = all.flat_map(|needs: Vec<Need>| {
            let mut after = self.takers(needs[needs.len() - 1].issuer);
            after.retain(|&earlier| {
                !self.operations[earlier].is_closing()
                    && self.chain_length(earlier, operation).is_some()
            });
            after.truncate(MAX_CHAIN);
            let alone =
                Recipe { is_lean: known.is_lean || !best.is_success(), needs, after: Vec::new() };
            let in_order = (!after.is_empty()).then(|| Recipe { after, ..alone.clone() });
            [Some(alone), in_order].into_iter().flatten()
        });
        recipes.collect()
    }
}
