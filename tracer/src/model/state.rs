//! Each piece of state, and its size over time.

use crate::event::{Kind, Nanos, Origin, Place};
use std::{cmp::Reverse, collections::BTreeMap};

const MAX_PLACES: usize = 1 << 18;
/// A longer history is thinned to half.
const MAX_HISTORY: usize = 256;

pub struct StateRow {
    pub place: Place,
    pub kind: Kind,
    /// A point for each change, and never empty once the place is measured.
    pub history: Vec<(Nanos, u64)>,
    /// `None` until it has been weighed.
    pub bytes: Option<u64>,
}

#[derive(Default)]
pub struct State(BTreeMap<u32, StateRow>);

impl StateRow {
    pub fn size_first(&self) -> u64 {
        self.history.first().map_or(0, |point| point.1)
    }

    pub fn size_last(&self) -> u64 {
        self.history.last().map_or(0, |point| point.1)
    }

    pub fn growth(&self) -> u64 {
        self.size_last().saturating_sub(self.size_first())
    }
}

impl State {
    pub fn define(&mut self, place: Place) {
        if self.0.len() < MAX_PLACES {
            self.0.insert(
                place.id,
                StateRow { place, kind: Kind::Value, history: Vec::new(), bytes: None },
            );
        }
    }

    pub fn resize(&mut self, place: u32, at_ns: Nanos, kind: Kind, size: u64) {
        let Some(row) = self.0.get_mut(&place) else { return };
        if row.history.len() == MAX_HISTORY {
            row.history = row.history.iter().copied().step_by(2).collect();
        }
        row.kind = kind;
        row.history.push((at_ns, size));
    }

    pub fn weigh(&mut self, place: u32, bytes: u64) {
        if let Some(row) = self.0.get_mut(&place) {
            row.bytes = Some(bytes);
        }
    }

    /// What grows comes first, then the application's own, then the rest by weight.
    pub fn rows(&self) -> Vec<&StateRow> {
        let mut rows: Vec<&StateRow> = self.0.values().collect();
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
