//! Finds the steps that change the state behind a handle, when workflows go by faster than the polls.
//!
//! Each polled entry shows one workflow at one stage. A step changes state if all entries after it have
//! a trait that none had before it, or the reverse. So no step has to fall between two polls.

use rustc_hash::FxBuildHasher;
use skillspy_event::bounded::BoundedMap;
use std::{hash::BuildHasher, sync::Arc};

const MAX_STAGES: usize = 512;
/// A stage counts once this many entries were seen at it. Fewer may share a trait by chance.
const MIN_ENTRIES: u32 = 6;

#[derive(Clone)]
struct Stage {
    /// The stage before, and the step from there.
    after: Option<(u64, Arc<str>)>,
    entries: u32,
    /// The traits that all of its entries had, and those that any had.
    in_all: u128,
    in_any: u128,
}

/// By place, and by the steps that have succeeded.
#[derive(Default)]
pub struct Stages(BoundedMap<(u64, u64), Stage, MAX_STAGES>);

impl Stages {
    pub fn add(&mut self, place: u64, steps: &[&Arc<str>], traits: u128) {
        let key = (place, FxBuildHasher.hash_one(steps));
        let new = || Stage {
            after: steps
                .split_last()
                .map(|(last, before)| (FxBuildHasher.hash_one(before), Arc::clone(last))),
            entries: 0,
            in_all: traits,
            in_any: 0,
        };
        if let Some(stage) = self.0.try_get_or_insert_with(key, new) {
            stage.entries = stage.entries.saturating_add(1);
            stage.in_all &= traits;
            stage.in_any |= traits;
        }
    }

    pub fn changing_steps(&self) -> impl Iterator<Item = &Arc<str>> {
        let known = || self.0.iter().filter(|(_, stage)| stage.entries >= MIN_ENTRIES);
        known().filter_map(move |(&(place, _), stage)| {
            let (earlier, step) = stage.after.as_ref()?;
            let differs = match self.0.get(&(place, *earlier)) {
                Some(before) => {
                    before.entries >= MIN_ENTRIES
                        && (stage.in_all & !before.in_any) | (before.in_all & !stage.in_any) != 0
                }
                // Polls saw workflows at that stage, and never in this collection.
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
        for workflow in 0..8 {
            let incidental = 1 << (8 + workflow % 3);
            stages.add(1, &[], incidental | 1);
            stages.add(1, &[&view], incidental | 1);
            stages.add(1, &[&view, &pay], incidental | 2);
        }
        assert_eq!(stages.changing_steps().collect::<Vec<_>>(), [&pay]);
    }
}
