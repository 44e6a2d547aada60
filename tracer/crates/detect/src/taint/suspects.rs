//! The state that is worth a watchpoint, and whose turn it is.

use rustc_hash::FxHashMap;
use skillspy_event::Nanos;
use skillspy_observation::{PolledPlace, Suspicion};
use std::{cmp::Reverse, sync::Arc};

const MAX_SUSPECTS: usize = 4096;
/// Once it has been caught this often, the case against it is made and others need the turns more.
const ENOUGH_CATCHES: u32 = 6;
/// A suspicion lapses after this long with nothing new against it.
const LAPSE_NS: Nanos = 15_000_000_000;
/// After it has been watched this long in vain, it is no reason to slow a busy server.
const BENEFIT_OF_DOUBT_NS: Nanos = 10_000_000_000;

/// Long enough to learn how a slot is used.
const SLOT_TURN_NS: Nanos = 5_000_000_000;

struct Suspect {
    site: Arc<PolledPlace>,
    suspicion: Suspicion,
    /// Never, for a variable that may hold a value too briefly for any poll.
    lapses_ns: Nanos,
    /// Grows with each turn of others, and is spent on its own.
    credit: u64,
    watched_ns: Nanos,
    catches: u32,
    /// It is one variable or field, and has held a user's own data.
    is_personal_slot: bool,
}

impl Suspect {
    fn suspicion(&self) -> Suspicion {
        if self.catches < ENOUGH_CATCHES { self.suspicion } else { Suspicion::Changes }
    }
}

#[derive(Default)]
pub struct Suspects {
    by_site: FxHashMap<u64, Suspect>,
    /// When a user's own data last crossed with no place to show for it.
    unexplained_ns: Option<Nanos>,
    watched_for_that_ns: Nanos,
}

impl Suspects {
    pub fn raise(&mut self, site: &Arc<PolledPlace>, suspicion: Suspicion, at_ns: Nanos) {
        if self.by_site.len() < MAX_SUSPECTS || self.by_site.contains_key(&site.id) {
            let suspect = self.by_site.entry(site.id).or_insert_with(|| Suspect {
                site: site.clone(),
                suspicion,
                lapses_ns: 0,
                credit: 0,
                watched_ns: 0,
                catches: 0,
                is_personal_slot: false,
            });
            suspect.suspicion = suspect.suspicion.max(suspicion);
            suspect.lapses_ns = suspect.lapses_ns.max(at_ns.saturating_add(LAPSE_NS));
        }
    }

    pub fn note_personal_slot(&mut self, id: u64) {
        self.by_site.entry(id).and_modify(|suspect| suspect.is_personal_slot = true);
    }

    /// At most `seats` of the prime suspects whose accesses say something without their owners.
    pub fn personal_slots(&self, seats: usize, now_ns: Nanos) -> Vec<u64> {
        let primes =
            self.current(now_ns).filter(|suspect| suspect.suspicion() >= Suspicion::IsSharedSlot);
        let mut slots: Vec<u64> = primes
            .filter(|suspect| suspect.is_personal_slot)
            .map(|suspect| suspect.site.id)
            .collect();
        slots.sort_unstable();
        let passed =
            (seats * (now_ns / SLOT_TURN_NS) as usize).checked_rem(slots.len()).unwrap_or(0);
        slots.rotate_left(passed);
        slots.truncate(seats);
        slots
    }

    pub fn note_unexplained(&mut self, at_ns: Nanos) {
        self.unexplained_ns = Some(at_ns);
    }

    /// A probe saw it hand one user's value to another.
    pub fn note_catch(&mut self, id: u64) {
        self.by_site
            .entry(id)
            .and_modify(|suspect| suspect.catches = suspect.catches.saturating_add(1));
    }

    pub fn site(&self, id: u64) -> Option<Arc<PolledPlace>> {
        self.by_site.get(&id).map(|suspect| suspect.site.clone())
    }

    /// `seated` were watched for `watched_ns`. Between windows that is no time, and no turn.
    pub fn end_turn(&mut self, seated: &[u64], watched_ns: Nanos) {
        if watched_ns == 0 {
            return;
        }
        self.watched_for_that_ns += self.unexplained_ns.map_or(0, |_| watched_ns);
        for (id, suspect) in &mut self.by_site {
            suspect.credit += suspect.suspicion() as u64;
            if seated.contains(id) {
                suspect.credit = 0;
                suspect.watched_ns += watched_ns;
            }
        }
    }

    /// Their sites, in the order in which they should get the next turn.
    pub fn ranked(&self, now_ns: Nanos) -> Vec<(u64, Suspicion)> {
        let mut order: Vec<&Suspect> = self.current(now_ns).collect();
        order.sort_unstable_by_key(|suspect| {
            Reverse((suspect.credit + suspect.suspicion() as u64, suspect.site.id))
        });
        order.into_iter().map(|suspect| (suspect.site.id, suspect.suspicion())).collect()
    }

    /// Whether there is something to catch that is worth the whole budget.
    pub fn has_prime(&self, now_ns: Nanos) -> bool {
        let is_unexplained = self.unexplained_ns.is_some_and(|at_ns| now_ns < at_ns + LAPSE_NS);
        (is_unexplained && self.watched_for_that_ns < BENEFIT_OF_DOUBT_NS)
            || self.current(now_ns).any(|suspect| {
                suspect.suspicion() >= Suspicion::IsSharedSlot
                    && suspect.watched_ns < BENEFIT_OF_DOUBT_NS
            })
    }

    fn current(&self, now_ns: Nanos) -> impl Iterator<Item = &Suspect> {
        self.by_site.values().filter(move |suspect| now_ns < suspect.lapses_ns)
    }
}
