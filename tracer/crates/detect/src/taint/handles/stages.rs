//! Which steps change the state behind a handle, when flows go by faster than the polls.
//!
//! No two polls need enclose a step. Each sighting shows one entry at one stage of its flow, and a
//! step changes state if all entries after it have a trait that none had before it.

use rustc_hash::{FxBuildHasher, FxHashMap};
use std::{hash::BuildHasher, sync::Arc};

const MAX_STAGES: usize = 512;
const CONVINCING_SIGHTINGS: u32 = 6;

#[derive(Clone)]
struct Stage {
    /// The stage before, and the step from there.
    after: Option<(u64, Arc<str>)>,
    new_entries: u32,
    in_all: u128,
    in_any: u128,
}

/// By site, and by the steps that have succeeded.
#[derive(Default)]
pub struct Stages(FxHashMap<(u64, u64), Stage>);

impl Stages {
    pub fn add(&mut self, site: u64, steps: &[&Arc<str>], traits: u128) {
        let key = (site, FxBuildHasher.hash_one(steps));
        if self.0.len() < MAX_STAGES || self.0.contains_key(&key) {
            let after = steps
                .split_last()
                .map(|(last, before)| (FxBuildHasher.hash_one(before), Arc::clone(last)));
            let stage = self.0.entry(key).or_insert(Stage {
                after,
                new_entries: 0,
                in_all: traits,
                in_any: 0,
            });
            stage.new_entries = stage.new_entries.saturating_add(1);
            (stage.in_all, stage.in_any) = (stage.in_all & traits, stage.in_any | traits);
        }
    }

    pub fn changing_steps(&self) -> impl Iterator<Item = &Arc<str>> {
        let known = || self.0.iter().filter(|(_, stage)| stage.new_entries >= CONVINCING_SIGHTINGS);
        known().filter_map(move |(&(site, _), stage)| {
            let (earlier, step) = stage.after.as_ref()?;
            let differs = match self.0.get(&(site, *earlier)) {
                Some(before) => {
                    before.new_entries >= CONVINCING_SIGHTINGS
                        && (stage.in_all & !before.in_any) | (before.in_all & !stage.in_any) != 0
                }
                // Polls saw flows at that stage, and never in this collection.
                None => known().any(|((_, other), _)| other == earlier),
            };
            differs.then_some(step)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_changes_state_only_if_a_trait_goes_with_it() {
        let (view, pay, mut stages) = ("view".into(), "pay".into(), Stages::default());
        for taint in 0..8 {
            let of_the_taint = 1 << (8 + taint % 3);
            stages.add(1, &[], of_the_taint | 1);
            stages.add(1, &[&view], of_the_taint | 1);
            stages.add(1, &[&view, &pay], of_the_taint | 2);
        }
        assert_eq!(stages.changing_steps().collect::<Vec<_>>(), [&pay]);
    }
}
