//! What the tracer could see, and when.

use skillspy_event::{Delivery, Event, Group, Nanos, Skip, gaps::GapCode};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
};

/// These two bound the memory of a trace that runs for days.
const MAX_SPANS: usize = 1 << 16;
const MAX_NOTES: usize = 256;

/// Stretches of time, in order.
#[derive(Clone, Default)]
struct Spans(VecDeque<Range<Nanos>>);

impl Spans {
    /// When there are too many, the two oldest become one.
    fn add(&mut self, span: Range<Nanos>) {
        match self.0.back_mut() {
            Some(last) if span.start <= last.end => {
                *last = last.start.min(span.start)..last.end.max(span.end)
            }
            _ => self.0.push_back(span),
        }
        if self.0.len() > MAX_SPANS
            && let (Some(oldest), Some(next)) = (self.0.pop_front(), self.0.front_mut())
        {
            next.start = oldest.start;
        }
    }

    fn touch(&self, from: Nanos, to: Nanos) -> bool {
        let first = self.0.partition_point(|span| span.end < from);
        self.0.get(first).is_some_and(|span| span.start <= to)
    }
}

/// When one group of probes was on and off.
#[derive(Clone, Default)]
struct GroupHistory {
    off: Spans,
    on_since: Option<Nanos>,
    off_since: Nanos,
    on_ns: Nanos,
    windows: u64,
    cuts: u64,
}

/// When each group of probes was on, and what was lost or skipped.
#[derive(Clone, Default)]
pub struct Coverage {
    groups: BTreeMap<Group, GroupHistory>,
    gaps: Spans,
    /// The times of Math.random calls that could not be attributed to a request.
    doubts: Spans,
    pub unsure_draws: u64,
    pub lost_wire: u64,
    pub lost_other: u64,
    pub pauses: u64,
    pub skipped: BTreeMap<Skip, u64>,
    pub hints: BTreeMap<String, u64>,
    /// The gaps that the tracer has put into words.
    pub notes: BTreeSet<(GapCode, String)>,
    /// Requests whose reply may have gone out unread, though no event was lost.
    pub unread_replies: u64,
    pub export: Option<Delivery>,
}

impl Coverage {
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Probes { at_ns, group, on, cut } => {
                let history = self.groups.entry(group).or_default();
                history.windows += u64::from(on);
                history.cuts += u64::from(cut);
                match (on, history.on_since.take()) {
                    (true, since) => {
                        history.on_since = since.or(Some(at_ns));
                        history.off.add(history.off_since..since.unwrap_or(at_ns));
                    }
                    (false, since) => {
                        history.on_ns = history
                            .on_ns
                            .saturating_add(at_ns.saturating_sub(since.unwrap_or(at_ns)));
                        history.off_since = at_ns;
                    }
                }
            }
            Event::Gap { from_ns, at_ns, wire, other } => {
                self.gaps.add(from_ns..at_ns);
                self.pauses += u64::from(wire == 0 && other == 0);
                self.lost_wire = self.lost_wire.saturating_add(wire);
                self.lost_other = self.lost_other.saturating_add(other);
            }
            Event::Skipped { reason, count } => {
                let total = self.skipped.entry(reason).or_default();
                *total = total.saturating_add(count);
            }
            Event::UserHint { field, values }
                if self.hints.len() < MAX_NOTES || self.hints.contains_key(&field) =>
            {
                self.hints.insert(field, values);
            }
            Event::Export(delivery) => self.export = Some(delivery),
            // However many there are, each kind gets its first.
            Event::BlindSpot { code, text }
                if self.notes.len() < MAX_NOTES || self.notes.iter().all(|note| note.0 != code) =>
            {
                self.notes.insert((code, text));
            }
            _ => {}
        }
    }

    pub fn add_doubt(&mut self, at_ns: Nanos) {
        self.unsure_draws += 1;
        self.doubts.add(at_ns..at_ns);
    }

    pub fn has_doubt(&self, from: Nanos, to: Nanos) -> bool {
        self.doubts.touch(from, to)
    }

    pub fn has_gap(&self, from: Nanos, to: Nanos) -> bool {
        self.gaps.touch(from, to)
    }

    pub fn was_on(&self, group: Group, from: Nanos, to: Nanos) -> bool {
        let Some(history) = self.groups.get(&group) else { return false };
        (history.on_since.is_some() || to < history.off_since) && !history.off.touch(from, to)
    }

    pub fn saw_owners(&self, from: Nanos, to: Nanos) -> bool {
        self.was_on(Group::Owners, from, to)
            && self.was_on(Group::Random, from, to)
            && !self.has_gap(from, to)
    }

    pub fn lost_events(&self) -> u64 {
        self.lost_wire.saturating_add(self.lost_other)
    }

    /// The groups that were ever on.
    pub fn groups(&self) -> impl Iterator<Item = Group> {
        self.groups.keys().copied()
    }

    pub fn is_on(&self, group: Group) -> bool {
        self.groups.get(&group).is_some_and(|history| history.on_since.is_some())
    }

    /// How often a group came on.
    pub fn windows(&self, group: Group) -> u64 {
        self.groups.get(&group).map_or(0, |history| history.windows)
    }

    /// How often the kernel side cut it off.
    pub fn cuts(&self, group: Group) -> u64 {
        self.groups.get(&group).map_or(0, |history| history.cuts)
    }

    /// For how long a group has been on, up to `now_ns`.
    pub fn on_ns(&self, group: Group, now_ns: Nanos) -> Nanos {
        let Some(history) = self.groups.get(&group) else { return 0 };
        history.on_ns.saturating_add(now_ns.saturating_sub(history.on_since.unwrap_or(now_ns)))
    }
}
