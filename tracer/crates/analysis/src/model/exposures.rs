//! Keeps the latest exposures of each kind one by one, and older ones as counts.

use rustc_hash::FxHashMap;
use skillspy_event::exposure::{Exposure, Route};
use std::{collections::BTreeMap, sync::Arc};

const MAX_GROUPS: usize = 512;
const MAX_PER_GROUP: usize = 256;

/// The reader's tool, and the way that the data took.
pub type Kind = (Arc<str>, Route);

/// An exposure, with how many it stands for.
#[derive(Clone)]
pub struct Counted {
    pub exposure: Exposure,
    pub count: u64,
}

#[derive(Clone, Default)]
pub struct Exposures {
    pub groups: BTreeMap<Kind, Vec<Counted>>,
    kinds: FxHashMap<u64, Kind>,
}

impl Exposures {
    /// Returns `None` if there is no room for its kind.
    pub fn add(&mut self, exposure: Exposure) -> Option<()> {
        let mut count = self.withdraw(exposure.id).unwrap_or(1);
        let kind = (exposure.reader.tool.clone(), exposure.route.clone());
        if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(&kind) {
            return None;
        }
        self.kinds.insert(exposure.id, kind.clone());
        let group = self.groups.entry(kind).or_default();
        if group.len() == MAX_PER_GROUP {
            // One that says the same gives way first, so that every pair of users stays.
            let says_the_same = |known: &Counted| {
                let Exposure { reader, owner, reason, is_weak, .. } = &known.exposure;
                (&reader.user, owner, reason, is_weak)
                    == (&exposure.reader.user, &exposure.owner, &exposure.reason, &exposure.is_weak)
            };
            let weak = || group.iter().position(|known| known.exposure.is_weak);
            let gone =
                group.remove(group.iter().position(says_the_same).or_else(weak).unwrap_or(0));
            self.kinds.remove(&gone.exposure.id);
            if gone.exposure.is_weak == exposure.is_weak {
                count = count.saturating_add(gone.count);
            }
        }
        group.push(Counted { exposure, count });
        Some(())
    }

    /// Returns how many it stood for.
    pub fn withdraw(&mut self, id: u64) -> Option<u64> {
        let kind = self.kinds.remove(&id)?;
        let group = self.groups.get_mut(&kind)?;
        let gone = group.remove(group.iter().position(|known| known.exposure.id == id)?);
        if group.is_empty() {
            self.groups.remove(&kind);
        }
        Some(gone.count)
    }
}
