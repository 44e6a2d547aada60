//! Picks the place behind each crossing. Several may hold a value, so a tool's crossings vote.

use super::{Confidence, Finding, Rule, Severity};
use crate::model::facts::Facts;
use skillspy_event::facts::{Basis, Class, Crossing, Holder, PlaceRef, Shape, Sink};
use std::collections::{BTreeMap, BTreeSet};

/// A slot whose occupant the replies name this often, and this reliably, is where the name is from.
const CONVINCING_CROSSINGS: usize = 5;
const CONVINCING_SHARE: f64 = 0.7;
/// A place that was never seen being read must explain this share of its tool's crossings.
const MIN_SHARE: f64 = 0.25;

#[derive(Clone, Copy)]
pub struct Leak<'a> {
    pub crossing: &'a Crossing,
    pub holder: &'a Holder,
    /// The place has provenance, and not only a run of coincidences.
    pub is_certain: bool,
}

#[derive(Default)]
pub struct Blame<'a> {
    pub leaks: Vec<Leak<'a>>,
    /// Replies that name one other user, out of state that has held that name since before attach.
    pub prefilled: Vec<Leak<'a>>,
    /// Of tools for which no place was found.
    pub unplaced: Vec<&'a Crossing>,
}

#[derive(Default)]
struct Votes<'a> {
    is_witnessed: bool,
    is_fresh: bool,
    weight: u32,
    sole_names: usize,
    writers: BTreeSet<&'a str>,
}

pub fn data_of(class: Class) -> &'static str {
    match class {
        Class::Result => "results",
        Class::Identity => "identity",
        Class::Sent => "data",
        Class::Credential => "credential",
    }
}

pub fn reached(crossing: &Crossing, class: Class, owner: &str) -> String {
    let (data, shown) = (
        data_of(class),
        crossing.shown.as_ref().map(|value| format!(" ({value})")).unwrap_or_default(),
    );
    match crossing.sink {
        Sink::Reply => format!("got {owner}'s {data} in the reply{shown}"),
        Sink::Upstream => format!("called upstream with {owner}'s {data}{shown}"),
    }
}

impl<'a> Blame<'a> {
    pub fn of(facts: &'a Facts) -> Self {
        let mut blame = Self::default();
        for group in facts.crossings.values() {
            let crossings: Vec<&Crossing> =
                group.iter().filter(|crossing| !facts.public.contains(&crossing.value)).collect();
            let leaks = vote(&crossings, facts);
            if !leaks.is_empty() {
                blame.leaks.extend(leaks);
                continue;
            }
            let prefilled = crossings
                .iter()
                .filter(|crossing| crossing.names_writer_alone && crossing.sink == Sink::Reply)
                .filter_map(|crossing| {
                    let is_store = |holder: &&Holder| {
                        holder.basis == Basis::Initial
                            && holder.class.is_own()
                            && holder.shape != Shape::Accumulated
                    };
                    let holder = crossing
                        .holders
                        .iter()
                        .filter(is_store)
                        .max_by_key(|holder| (holder.read.is_some(), holder.covers))?;
                    Some(Leak { crossing, holder, is_certain: false })
                });
            let prefilled: Vec<Leak> = prefilled.collect();
            let best = prefilled
                .iter()
                .max_by_key(|leak| (leak.holder.read.is_some(), leak.holder.covers))
                .map(|leak| &leak.holder.spot);
            blame.prefilled.extend(prefilled.iter().filter(|leak| Some(&leak.holder.spot) == best));
            blame.unplaced.extend(
                crossings
                    .into_iter()
                    .filter(|crossing| best.is_none() || crossing.class == Class::Credential),
            );
        }
        blame
    }

    /// A call that is the reader's only by the owner probes' word convicts no state.
    pub fn shaped(&self, shape: Shape) -> impl Iterator<Item = &Leak<'a>> + Clone {
        let counts = move |leak: &&Leak| {
            leak.holder.shape == shape
                && leak.crossing.is_reader_sure
                && (leak.crossing.sink == Sink::Reply || shape != Shape::Accumulated)
        };
        self.leaks.iter().filter(counts)
    }
}

/// A cache had more of what crossed than this place, or as much and from the reader's own tool.
fn is_bystander(crossing: &Crossing, holder: &Holder) -> bool {
    let fit = |holder: &Holder| (holder.covers, holder.write.tool == crossing.reader.tool);
    let explains_it = |cache: &Holder| {
        cache.shape == Shape::ByArgument && cache.basis >= Basis::Fresh && fit(cache) > fit(holder)
    };
    holder.read.is_none() && crossing.holders.iter().any(explains_it)
}

fn vote<'a>(crossings: &[&'a Crossing], facts: &Facts) -> Vec<Leak<'a>> {
    // An array passes for a list until it has been seen to be replaced whole, and a store for a
    // cache until its keys are known as handles.
    let spots = |shape: Shape| -> BTreeSet<&PlaceRef> {
        let holders = crossings.iter().flat_map(|crossing| &crossing.holders);
        holders.filter(|holder| holder.shape == shape).map(|holder| &*holder.spot).collect()
    };
    let (slots, stores) = (&spots(Shape::Slot), &spots(Shape::ByHandle));
    let candidates = |crossing: &'a Crossing| {
        let is_harmless = move |holder: &Holder| {
            (holder.shape == Shape::Accumulated && !holder.class.is_own())
                || (holder.shape != Shape::Slot && slots.contains(&*holder.spot))
                || (holder.shape == Shape::ByArgument && stores.contains(&*holder.spot))
        };
        crossing.holders.iter().filter(move |holder| {
            holder.basis > Basis::Initial
                && !is_harmless(holder)
                && !is_bystander(crossing, holder)
                && !facts.public.contains(&holder.value)
        })
    };
    let mut votes: BTreeMap<&PlaceRef, Votes> = BTreeMap::new();
    for (crossing, holder) in crossings
        .iter()
        .flat_map(|crossing| candidates(crossing).map(move |holder| (crossing, holder)))
    {
        let (votes, is_slot) =
            (votes.entry(&holder.spot).or_default(), holder.shape == Shape::Slot);
        let is_one_name_of_many =
            holder.class == Class::Identity && holder.covers == 1 && !crossing.names_writer_alone;
        votes.is_witnessed |= holder.basis == Basis::Witnessed;
        votes.is_fresh |= holder.basis == Basis::Fresh && !is_one_name_of_many;
        // Polls miss many of a slot's values, and few of a collection's.
        votes.weight =
            votes.weight.saturating_add(holder.covers.saturating_mul(if is_slot { 5 } else { 2 }));
        votes.sole_names += usize::from(is_slot && crossing.names_writer_alone);
        votes.writers.insert(&holder.write.user);
    }
    let sole_names = crossings.iter().filter(|crossing| crossing.names_writer_alone).count();
    votes.retain(|_, votes| {
        let is_regular = votes.sole_names >= CONVINCING_CROSSINGS
            && votes.sole_names as f64 >= CONVINCING_SHARE * sole_names as f64;
        votes.is_witnessed || votes.is_fresh || (is_regular && votes.writers.len() > 1)
    });

    let leaks = crossings.iter().filter_map(|&crossing| {
        let ranked =
            candidates(crossing).filter_map(|holder| Some((holder, votes.get(&*holder.spot)?)));
        let (holder, votes) = ranked.max_by_key(|(holder, votes)| {
            (holder.read.is_some(), votes.is_witnessed, votes.weight)
        })?;
        Some(Leak { crossing, holder, is_certain: votes.is_witnessed || votes.is_fresh })
    });
    let leaks: Vec<Leak> = leaks.collect();
    let leader = votes
        .iter()
        .max_by_key(|(_, votes)| (votes.is_witnessed, votes.weight))
        .map(|(spot, _)| *spot);
    let stands = |leak: &&Leak| {
        let spot = &*leak.holder.spot;
        let share = leaks.iter().filter(|other| *other.holder.spot == *spot).count() as f64
            / leaks.len() as f64;
        let is_slot_led = leaks
            .iter()
            .any(|other| Some(&*other.holder.spot) == leader && other.holder.shape == Shape::Slot);
        Some(spot) == leader
            || votes.get(spot).is_some_and(|votes| votes.is_witnessed)
            || (share >= MIN_SHARE && !is_slot_led)
    };
    // An old entry, whose request is forgotten, may not show that it is a cache's.
    let mut as_cache: BTreeMap<&PlaceRef, isize> = BTreeMap::new();
    for Leak { holder, .. } in &leaks {
        *as_cache.entry(&holder.spot).or_default() +=
            if holder.shape == Shape::ByArgument { 1 } else { -1 };
    }
    let is_misread =
        |leak: &&Leak| leak.holder.shape == Shape::Accumulated && as_cache[&*leak.holder.spot] > 0;
    leaks.iter().filter(stands).filter(|leak| !is_misread(leak)).copied().collect()
}

impl Leak<'_> {
    /// With the evidence of both sides.
    pub fn finding(&self, rule: &'static Rule, severity: Severity, summary: &str) -> Finding {
        let Self { crossing, holder, is_certain } = *self;
        let confidence = match holder.basis {
            Basis::Initial => Confidence::Suspected,
            _ if is_certain && holder.class.is_own() => Confidence::Proven,
            _ => Confidence::Observed,
        };
        let (path, data) = (&holder.spot.path, data_of(holder.class));
        let wrote = match holder.basis {
            Basis::Initial => format!("had their {data} in {path} before the trace began"),
            _ => format!("put their {data} in {path}"),
        };
        let mut finding =
            Finding::new(rule, severity, confidence, summary.into()).seen(&holder.write, wrote);
        if let Some(read) = &holder.read {
            finding = finding.seen(read, format!("read it from {path}"));
        }
        let finding =
            finding.seen(&crossing.reader, reached(crossing, holder.class, &holder.write.user));
        finding
            .in_state(Some(&holder.spot))
            .times(crossing.count)
            .between(&holder.write, &crossing.reader)
            .handed(
                Some(&holder.write).filter(|_| holder.basis > Basis::Initial),
                holder.read.as_ref().unwrap_or(&crossing.reader),
            )
    }
}
