//! The state that is worth a watchpoint, and whose turn it is.

use crate::state::contents::Site;
use rustc_hash::FxHashMap;
use std::sync::Arc;

const MAX_SUSPECTS: usize = 4096;
/// Once it has been caught this often, the case against it is made and others need the turns more.
const ENOUGH_CATCHES: u32 = 6;

/// Each gets this many turns for one of the least suspect.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suspicion {
    Changes = 1,
    HoldsUserData = 4,
    HeldWhatCrossed = 12,
}

struct Suspect {
    site: Arc<Site>,
    suspicion: Suspicion,
    /// Grows with each turn of others, and is spent on its own.
    credit: u64,
    catches: u32,
}

#[derive(Default)]
pub struct Suspects(FxHashMap<u64, Suspect>);

impl Suspects {
    pub fn raise(&mut self, site: &Arc<Site>, suspicion: Suspicion) {
        if self.0.len() < MAX_SUSPECTS || self.0.contains_key(&site.id) {
            let suspect = self.0.entry(site.id).or_insert_with(|| Suspect {
                site: site.clone(),
                suspicion,
                credit: 0,
                catches: 0,
            });
            suspect.suspicion = suspect.suspicion.max(suspicion);
        }
    }

    /// A probe saw it hand one user's value to another.
    pub fn note_catch(&mut self, id: u64) {
        self.0.entry(id).and_modify(|suspect| suspect.catches = suspect.catches.saturating_add(1));
    }

    pub fn site(&self, id: u64) -> Option<Arc<Site>> {
        self.0.get(&id).map(|suspect| suspect.site.clone())
    }

    /// `seated` have had a turn. Returns all, in the order in which they should get the next.
    pub fn rotate(&mut self, seated: &[u64]) -> Vec<u64> {
        for (id, suspect) in &mut self.0 {
            let suspicion = if suspect.catches < ENOUGH_CATCHES {
                suspect.suspicion
            } else {
                Suspicion::Changes
            };
            suspect.credit =
                if seated.contains(id) { 0 } else { suspect.credit } + suspicion as u64;
        }
        let mut order: Vec<(u64, u64)> =
            self.0.iter().map(|(id, suspect)| (suspect.credit, *id)).collect();
        order.sort_unstable_by(|left, right| right.cmp(left));
        order.into_iter().map(|(_, id)| id).collect()
    }
}
