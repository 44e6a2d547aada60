//! Each piece of state, and its size over time.

use super::{NO_STACK, Root};
use rustc_hash::FxHashMap;
use skillspy_event::{
    Kind, Nanos, Origin, Place,
    facts::{PlaceRef, RequestRef},
};
use std::{cmp::Reverse, collections::BTreeMap, ops::RangeInclusive, sync::Arc};

/// These two bound what a damaged or hostile recording can make the model allocate.
const MAX_PLACES: usize = 1 << 18;
const MAX_ADDERS: usize = 1 << 15;
/// A longer history is thinned to half.
const MAX_HISTORY: usize = 256;

/// A place, with the history of its size.
#[derive(Clone)]
pub struct StateRow {
    pub place: Place,
    pub process: u32,
    pub kind: Kind,
    /// A point for each change, and never empty once the place is measured.
    pub history: Vec<(Nanos, u64)>,
    /// Its reachable size, once that has been measured.
    pub bytes: Option<u64>,
    /// The size that it cannot pass, if the heap showed one at its last change.
    pub cap: Option<u64>,
}

/// All places, and the requests that add to each.
#[derive(Clone, Default)]
pub struct State {
    rows: BTreeMap<u32, StateRow>,
    adders: FxHashMap<Arc<PlaceRef>, Adders>,
    adder_count: usize,
}

/// How many entries a collection gained, by user and tool and by stack.
pub type Adders = BTreeMap<(Root, u32), u64>;

impl StateRow {
    pub fn size_first(&self) -> u64 {
        self.history.first().map_or(0, |point| point.1)
    }

    pub fn size_last(&self) -> u64 {
        self.history.last().map_or(0, |point| point.1)
    }

    pub fn size_at(&self, at_ns: Nanos) -> u64 {
        let after = self.history.partition_point(|point| point.0 <= at_ns);
        self.history.get(after.saturating_sub(1)).map_or(0, |point| point.1)
    }

    pub fn change_in(&self, span: &RangeInclusive<Nanos>) -> i128 {
        i128::from(self.size_at(*span.end())) - i128::from(self.size_at(*span.start()))
    }

    pub fn place(&self) -> PlaceRef {
        PlaceRef::new(&self.place.path, self.place.location())
    }

    pub fn growth(&self) -> u64 {
        self.size_last().saturating_sub(self.size_first())
    }
}

impl State {
    pub fn define(&mut self, place: Place, process: u32) {
        if self.rows.len() < MAX_PLACES {
            self.rows.insert(
                place.id,
                StateRow {
                    place,
                    process,
                    kind: Kind::Value,
                    history: Vec::new(),
                    bytes: None,
                    cap: None,
                },
            );
        }
    }

    pub fn resize(&mut self, place: u32, at_ns: Nanos, kind: Kind, size: u64, cap: Option<u64>) {
        let Some(row) = self.rows.get_mut(&place) else { return };
        if row.history.len() == MAX_HISTORY {
            row.history = row.history.iter().copied().step_by(2).collect();
        }
        (row.kind, row.cap) = (kind, cap);
        row.history.push((at_ns, size));
    }

    pub fn weigh(&mut self, place: u32, bytes: u64) {
        if let Some(row) = self.rows.get_mut(&place) {
            row.bytes = Some(bytes);
        }
    }

    pub fn add(&mut self, place: Arc<PlaceRef>, by: Option<RequestRef>, count: u64) {
        let key = by.map_or((Root::Unknown, NO_STACK), |by| {
            (Root::Request { user: by.user, operation: by.tool }, by.stack.unwrap_or(NO_STACK))
        });
        let is_new = self.adders.get(&place).is_none_or(|adders| !adders.contains_key(&key));
        if !is_new || self.adder_count < MAX_ADDERS {
            self.adder_count += usize::from(is_new);
            let total = self.adders.entry(place).or_default().entry(key).or_default();
            *total = total.saturating_add(count);
        }
    }

    pub fn adders(&self, row: &StateRow) -> Option<&Adders> {
        self.adders.get(&row.place())
    }

    /// What grows comes first, then the application's own, then the rest by size.
    pub fn rows(&self) -> Vec<&StateRow> {
        let mut rows: Vec<&StateRow> = self.rows.values().collect();
        rows.sort_by_key(|row| {
            let is_hidden = row.place.origin == Origin::Node;
            (
                is_hidden,
                row.growth() == 0,
                row.place.origin,
                Reverse(row.growth()),
                row.kind == Kind::Value,
                Reverse(row.bytes),
            )
        });
        rows
    }
}
