//! Finds the request that a call was made for, from the wire alone.
//!
//! Links teach the scopes, so a doubtful call stays unlinked.

use super::{
    connections::Use,
    origins::{BearerKind, Origin, OriginId},
    outbound::Naming,
    terms::Term,
};
use crate::taint::{
    calls::{Call, Calls},
    waits::SECOND,
};
use rustc_hash::FxHashSet;
use skillspy_event::{Nanos, Seq, bounded::BoundedQueue};
use std::sync::Arc;

const MAX_UNLINKED: usize = 1 << 12;
/// With more requests open than this, one more says nothing.
const MAX_CANDIDATES: usize = 256;
/// A call waits this long for the replies to the requests that were open during it.
const MAX_WAIT_NS: Nanos = 3 * SECOND;
/// Servers often pass on only a few fields, so this many of a call's values are as good as half of them.
const ENOUGH_VALUES: usize = 3;
/// A shorter argument equals some parameter of any call.
const MIN_TELLING_ARGUMENT_BYTES: usize = 3;

/// A call that waits for the requests around it to end.
pub struct Unlinked {
    pub origin: OriginId,
    pub end_ns: Nanos,
    /// It is one event of a stream, and no call of its own.
    pub is_part: bool,
    pub failed: bool,
    pub is_refused: bool,
    /// The values of its slots, in order.
    pub slots: Vec<String>,
    /// Some of the values that it returned.
    pub values: Vec<Term>,
    /// Its reply has a field that is named like a user's own.
    pub is_personal: bool,
    /// The results of earlier replies that it returned again.
    pub results: Vec<Arc<str>>,
    /// The requests whose own input it carries.
    pub senders: Vec<Seq>,
    /// The requests that were open for all of it, each with whether its output has the call's values.
    pub candidates: Vec<(Seq, bool)>,
    pub on_connection: Option<Use>,
}

#[derive(Default)]
pub struct Linker {
    waiting: BoundedQueue<Unlinked, MAX_UNLINKED>,
}

pub fn open_during(start_ns: Nanos, end_ns: Nanos, calls: &Calls) -> impl Iterator<Item = &Call> {
    let is_open =
        move |call: &&Call| call.is_named() && call.end_ns.is_none_or(|ended| ended >= end_ns);
    calls.during(start_ns, start_ns).filter(is_open).take(MAX_CANDIDATES)
}

/// Whether a request's arguments gave this value, as it is or as part of a pattern such as `%word%`.
pub fn is_argument(value: &str, naming: Naming, request: &Call) -> bool {
    let is_short = value.len() < MIN_TELLING_ARGUMENT_BYTES;
    // A tenant's small number equals a page's or a row's by chance.
    if is_short && naming == Naming::Tenant && !request.has_tenant_argument {
        return false;
    }
    let bare = value.trim_matches(['%', '*', ' ']);
    request.arguments.iter().any(|argument| {
        argument.trim().eq_ignore_ascii_case(bare)
            || (argument.len() >= MIN_TELLING_ARGUMENT_BYTES
                && naming <= Naming::Other
                && value.contains(argument.as_str()))
    })
}

impl Linker {
    /// Returns a call that had to make room.
    pub fn add(&mut self, call: Unlinked) -> Option<Unlinked> {
        self.waiting.push(call)
    }

    /// `terms` are those of a request's output.
    pub fn on_output(&mut self, request: Seq, terms: &FxHashSet<Term>) {
        for Unlinked { candidates, values, .. } in self.waiting.iter_mut() {
            if let Some((_, has_values)) = candidates.iter_mut().find(|known| known.0 == request) {
                let found = values.iter().filter(|value| terms.contains(value)).count();
                *has_values |= found >= ENOUGH_VALUES || 2 * found > values.len();
            }
        }
    }

    /// The calls that have nothing more to wait for, in order.
    pub fn take_due(&mut self, now_ns: Nanos, calls: &Calls) -> Vec<Unlinked> {
        let is_open = |(request, _): &(Seq, bool)| {
            calls.get(*request).is_some_and(|call| call.end_ns.is_none())
        };
        let mut due = Vec::new();
        for call in std::mem::take(&mut self.waiting) {
            if call.end_ns.saturating_add(MAX_WAIT_NS) > now_ns
                && call.candidates.iter().any(is_open)
            {
                self.waiting.push(call);
            } else {
                due.push(call);
            }
        }
        due
    }
}

impl Unlinked {
    /// The requests that fit the call best: by its values, then its credential, then its arguments.
    pub fn best_fits<'a>(&self, origin: &Origin, calls: &'a Calls) -> Vec<&'a Call> {
        let mut fits: Vec<(&Call, bool)> = self
            .candidates
            .iter()
            .filter_map(|&(request, has_values)| Some((calls.get(request)?, has_values)))
            .collect();
        let mut narrow = |test: &dyn Fn(&Call, bool) -> bool| {
            if fits.len() > 1 && fits.iter().any(|&(call, has_values)| test(call, has_values)) {
                fits.retain(|&(call, has_values)| test(call, has_values));
            }
        };
        narrow(&|_, has_values| has_values);
        narrow(&|call, _| {
            let mut bearers = origin.bearers.iter();
            bearers
                .any(|bearer| bearer.kind == BearerKind::Credential && bearer.user == *call.user())
        });
        narrow(&|call, _| self.senders.contains(&call.seq()));
        narrow(&|call, _| {
            let mut telling =
                self.slots.iter().filter(|value| value.len() >= MIN_TELLING_ARGUMENT_BYTES);
            telling.any(|value| call.arguments.contains(value))
        });
        fits.into_iter().map(|(call, _)| call).collect()
    }
}
