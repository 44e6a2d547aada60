//! Picks the place that is to blame for each crossing.
//!
//! Several places may hold the value that crossed. So all crossings of one tool vote, and the places that
//! explain them best are blamed.

use super::{Confidence, Finding, Rule, Severity, exposed::Group};
use crate::model::facts::Facts;
use skillspy_event::{
    Tenant,
    facts::{Basis, Class, Crossing, Holder, PlaceRef, Shape, Sink},
};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};
use tracing::debug;

/// A variable may hold the name in a reply by chance. With no other evidence, it is blamed only if it held
/// the name in this many crossings, and in this share of the tool's crossings that name one user.
const MIN_NAME_MATCHES: usize = 5;
const MIN_NAME_MATCH_SHARE: f64 = 0.7;
/// A runner-up that was never seen being read must explain this share of its tool's crossings. Below
/// that, it more likely holds a copy of the data.
const MIN_SHARE: f64 = 0.25;
/// The votes for each value that a place held. Polls miss many of a variable's values and few of a
/// collection's, so a variable's count for more.
const VARIABLE_VOTES: u32 = 5;
const COLLECTION_VOTES: u32 = 2;

/// A crossing, with the place that is blamed for it.
#[derive(Clone, Copy)]
pub struct Leak<'a> {
    pub crossing: &'a Crossing,
    pub holder: &'a Holder,
    /// The place has provenance, and not only a run of coincidences.
    pub is_certain: bool,
}

/// All crossings, sorted by how well a place explains them.
#[derive(Default)]
pub struct Blame<'a> {
    pub leaks: Vec<Leak<'a>>,
    /// Replies that name one other user, out of state that has held that name since before attach.
    pub prefilled: Vec<Leak<'a>>,
    /// The crossings of tools for which no place was found.
    pub unplaced: Vec<&'a Crossing>,
}

/// What speaks for one place, over all crossings of one tool.
#[derive(Default)]
struct Votes<'a> {
    /// A reader was seen reading the value there.
    is_witnessed: bool,
    /// It gained a value that no state held before.
    is_fresh: bool,
    weight: u32,
    /// How often it was a variable that held the only name in the reply.
    sole_names: usize,
    /// The users who put such a name there through the reader's own tool.
    racers: BTreeSet<&'a str>,
    /// How many more such names came through that tool than through others.
    own_tool_margin: isize,
    writers: BTreeSet<&'a str>,
    /// The sum of its holders' `order`. Of equals, the one that gained the values first is blamed.
    order: u64,
}

impl Votes<'_> {
    /// The place with the highest rank is the one to blame.
    fn rank(&self) -> (bool, isize, u32) {
        (self.is_witnessed, self.own_tool_margin, self.weight)
    }
}

/// The word for a class of data in a finding's evidence.
pub fn data_of(class: Class) -> &'static str {
    match class {
        Class::Result => "results",
        Class::Identity => "identity",
        Class::Sent => "data",
        Class::Credential => "credential",
    }
}

/// The evidence on the reader's side of a crossing.
pub fn reached(crossing: &Crossing, class: Class, owner: &str) -> String {
    let data = data_of(class);
    let shown = crossing.shown.as_ref().map(|value| format!(" ({value})")).unwrap_or_default();
    match crossing.sink {
        Sink::Reply => format!("got {owner}'s {data} in the reply{shown}"),
        Sink::Upstream => format!("called upstream with {owner}'s {data}{shown}"),
    }
}

impl<'a> Blame<'a> {
    pub fn of(facts: &'a Facts, exposures: &[Group]) -> Self {
        let mut blame = Self::default();
        for ((tool, sink), group) in &facts.crossings {
            // A tenant's data that went to a user of no known tenant is a gap until lineage decides it.
            let is_undecided = |crossing: &Crossing| {
                crossing.class == Class::Result
                    && crossing.lineage.is_some_and(|lineage| lineage.was_fetched)
                    && facts.tenants.get(&crossing.writer.user).is_some_and(Tenant::is_learnt)
                    && !facts.tenants.contains_key(&crossing.reader.user)
            };
            let stands = |crossing: &&Crossing| {
                !facts.public.contains(&crossing.value) && !is_undecided(crossing)
            };
            let crossings: Vec<&Crossing> = group.iter().filter(stands).collect();
            if crossings.len() < group.len() {
                let count = group.len() - crossings.len();
                debug!(
                    count,
                    "crossings dropped: their values are public, or their reader's tenant is unknown"
                );
            }
            let mut leaks = vote(&crossings, facts, false);
            let is_decided = |exposed: &Group| exposed.tool == tool && exposed.is_decided();
            if leaks.is_empty() && *sink == Sink::Reply && exposures.iter().any(is_decided) {
                let exposed: BTreeSet<_> = exposures
                    .iter()
                    .filter(|exposed| is_decided(exposed))
                    .flat_map(Group::exposures)
                    .map(|exposure| exposure.reader.request)
                    .collect();
                let is_exposed = |crossing: &&Crossing| {
                    exposed.contains(&crossing.reader.request) && crossing.misrouted.is_none()
                };
                // A value also counts as public once a teammate has fetched it, which excuses no stranger.
                leaks = vote(&Vec::from_iter(group.iter().filter(is_exposed)), facts, true);
            }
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
                .map(|leak| &leak.holder.place);
            blame
                .prefilled
                .extend(prefilled.iter().filter(|leak| Some(&leak.holder.place) == best));
            blame.unplaced.extend(
                crossings
                    .into_iter()
                    .filter(|crossing| best.is_none() || crossing.class == Class::Credential),
            );
        }
        blame
    }

    /// The leaks from places of one shape. An upstream call that only attribution ties to its request is
    /// left out, because a queue may have run it in another request's async context.
    pub fn shaped(&self, shape: Shape) -> impl Iterator<Item = &Leak<'a>> + Clone {
        let counts = move |leak: &&Leak| {
            leak.holder.shape == shape
                && leak.crossing.is_reader_sure
                && !is_wrong_credential(leak.crossing)
                && (leak.crossing.sink == Sink::Reply || shape != Shape::Accumulated)
        };
        self.leaks.iter().filter(counts)
    }
}

/// SPY-CRED-001 reports such a crossing, at the same place.
fn is_wrong_credential(crossing: &Crossing) -> bool {
    crossing.sink == Sink::Upstream
        && crossing.class == Class::Credential
        && crossing.lineage.is_some()
}

/// Whether a cache explains the crossing better than this place: it held more of what crossed, or as much
/// and from the reader's own tool.
fn is_outranked_by_cache(crossing: &Crossing, holder: &Holder) -> bool {
    let fit = |holder: &Holder| (holder.covers, holder.write.tool == crossing.reader.tool);
    let explains_it = |cache: &Holder| {
        cache.shape == Shape::ByArgument && cache.basis >= Basis::Fresh && fit(cache) > fit(holder)
    };
    holder.read.is_none() && crossing.holders.iter().any(explains_it)
}

/// Logs why a place was not blamed. It gives the declaration, since a path may hold a user's name.
fn log_not_blamed(place: &PlaceRef, crossing: Option<&Crossing>, reason: &str) {
    let request = crossing.map(|crossing| crossing.reader.request);
    debug!(file = &*place.file, line = place.line, request, "place not blamed: {reason}");
}

/// Takes the crossings of one tool, and returns those for which a place can be blamed. If `is_decided`, the
/// wire has shown that the process kept private data, so having held it is enough.
fn vote<'a>(crossings: &[&'a Crossing], facts: &Facts, is_decided: bool) -> Vec<Leak<'a>> {
    // Early crossings may have a place's shape wrong. An array counts as a list until it is seen being
    // replaced whole, and a store counts as a cache until its keys are known to be handles.
    let places_of = |shape: Shape| -> BTreeSet<&PlaceRef> {
        let holders = crossings.iter().flat_map(|crossing| &crossing.holders);
        holders.filter(|holder| holder.shape == shape).map(|holder| &*holder.place).collect()
    };
    let slots = &places_of(Shape::Slot);
    let stores = &places_of(Shape::ByHandle);
    let why_excluded = |crossing: &Crossing, holder: &Holder| {
        if holder.basis == Basis::Initial {
            Some("it has held the value since before attach")
        } else if holder.class == Class::Identity
            && holder.shape == Shape::Accumulated
            && is_decided
        {
            Some("many collections have a user's name in them")
        } else if holder.shape == Shape::Accumulated && !holder.class.is_own() && !is_decided {
            Some("it is a collection of results, which are no user's own data")
        } else if (holder.shape != Shape::Slot && slots.contains(&*holder.place))
            || (holder.shape == Shape::ByArgument && stores.contains(&*holder.place))
        {
            Some("other crossings show it to have another shape")
        } else if is_outranked_by_cache(crossing, holder) {
            Some("a cache explains the crossing better")
        } else if facts.public.contains(&holder.value) && !is_decided {
            Some("its value turned out to be public")
        } else {
            None
        }
    };
    let candidates = |crossing: &'a Crossing| {
        crossing.holders.iter().filter(move |holder| why_excluded(crossing, holder).is_none())
    };
    if tracing::enabled!(tracing::Level::DEBUG) {
        for crossing in crossings {
            for holder in &crossing.holders {
                if let Some(reason) = why_excluded(crossing, holder) {
                    log_not_blamed(&holder.place, Some(crossing), reason);
                }
            }
        }
    }
    let sole_names = || crossings.iter().filter(|crossing| crossing.names_writer_alone);
    let is_regular = |matches: usize| {
        matches >= MIN_NAME_MATCHES
            && matches as f64 >= MIN_NAME_MATCH_SHARE * sole_names().count() as f64
    };
    // A busy event loop writes, reads and overwrites a variable between two polls, so the polls miss most
    // names. The wire still shows a race: each reply names whoever called the tool last.
    let looks_like_race =
        is_regular(sole_names().filter(|crossing| crossing.writer_called_last).count());
    let mut votes: BTreeMap<&PlaceRef, Votes> = BTreeMap::new();
    for (crossing, holder) in crossings
        .iter()
        .flat_map(|crossing| candidates(crossing).map(move |holder| (crossing, holder)))
    {
        let votes = votes.entry(&holder.place).or_default();
        let is_slot = holder.shape == Shape::Slot;
        let is_one_name_of_many =
            holder.class == Class::Identity && holder.covers == 1 && !crossing.names_writer_alone;
        votes.is_witnessed |= holder.basis == Basis::Witnessed;
        votes.is_fresh |= holder.basis == Basis::Fresh && !is_one_name_of_many;
        let per_value = if is_slot { VARIABLE_VOTES } else { COLLECTION_VOTES };
        votes.weight = votes.weight.saturating_add(holder.covers.saturating_mul(per_value));
        votes.sole_names += usize::from(is_slot && crossing.names_writer_alone);
        votes.order += u64::from(holder.order);
        votes.writers.insert(&holder.write.user);
        if looks_like_race && is_slot && crossing.names_writer_alone {
            let is_own_tool = holder.write.tool == crossing.reader.tool;
            votes.own_tool_margin += if is_own_tool { 1 } else { -1 };
            votes.racers.extend(is_own_tool.then_some(&*holder.write.user));
        }
    }
    votes.retain(|place, votes| {
        let has_evidence = is_decided
            || votes.is_witnessed
            || votes.is_fresh
            || (votes.writers.len() > 1 && is_regular(votes.sole_names))
            || votes.racers.len() > 1;
        if !has_evidence {
            log_not_blamed(place, None, "no read was seen, and the value may be from elsewhere");
        }
        has_evidence
    });

    let leaks = crossings.iter().filter_map(|&crossing| {
        let ranked =
            candidates(crossing).filter_map(|holder| Some((holder, votes.get(&*holder.place)?)));
        let (holder, votes) = ranked.max_by_key(|(holder, votes)| {
            (holder.read.is_some(), votes.rank(), Reverse(holder.order))
        })?;
        Some(Leak { crossing, holder, is_certain: votes.is_witnessed || votes.is_fresh })
    });
    let leaks: Vec<Leak> = leaks.collect();
    let leader = votes
        .iter()
        .max_by_key(|(_, votes)| (votes.rank(), Reverse(votes.order)))
        .map(|(place, _)| *place);
    let has_leader =
        |leak: &Leak<'a>| candidates(leak.crossing).any(|holder| Some(&*holder.place) == leader);
    let is_main_cause = |leak: &&Leak<'a>| {
        let place = &*leak.holder.place;
        let share = leaks.iter().filter(|other| *other.holder.place == *place).count() as f64
            / leaks.len() as f64;
        let is_slot_led = leaks
            .iter()
            .any(|other| Some(&*other.holder.place) == leader && other.holder.shape == Shape::Slot);
        Some(place) == leader
            || votes.get(place).is_some_and(|votes| votes.is_witnessed)
            || (share >= MIN_SHARE
                && !is_slot_led
                && (leak.crossing.lineage.is_none() || !has_leader(leak)))
    };
    // Once the request that filled an entry is forgotten, a cache may look like an accumulator. The shape
    // that most crossings saw decides.
    let mut as_cache: BTreeMap<&PlaceRef, isize> = BTreeMap::new();
    for Leak { holder, .. } in &leaks {
        *as_cache.entry(&holder.place).or_default() +=
            if holder.shape == Shape::ByArgument { 1 } else { -1 };
    }
    let is_misread =
        |leak: &&Leak| leak.holder.shape == Shape::Accumulated && as_cache[&*leak.holder.place] > 0;
    let mut blamed = Vec::new();
    for leak in &leaks {
        let place = &leak.holder.place;
        if !is_main_cause(&leak) {
            log_not_blamed(place, Some(leak.crossing), "another place explains more crossings");
        } else if is_misread(&leak) {
            log_not_blamed(place, Some(leak.crossing), "most crossings show it to be a cache");
        } else {
            blamed.push(*leak);
        }
    }
    blamed
}

impl Leak<'_> {
    /// Makes a finding with the evidence of the writer and of the reader.
    pub fn finding(&self, rule: &'static Rule, severity: Severity, summary: &str) -> Finding {
        let Self { crossing, holder, is_certain } = *self;
        let confidence = match holder.basis {
            Basis::Initial => Confidence::Suspected,
            Basis::Witnessed if holder.class.is_own() => Confidence::Proven,
            _ if is_certain && holder.class.is_own() && crossing.lineage.is_none() => {
                Confidence::Proven
            }
            _ => Confidence::Observed,
        };
        let path = &holder.place.path;
        let data = data_of(holder.class);
        let wrote = match holder.basis {
            Basis::Initial => format!("had their {data} in {path} before the trace began"),
            Basis::Found => format!("had their {data}, which a search found in {path}"),
            _ => format!("put their {data} in {path}"),
        };
        let mut finding =
            Finding::new(rule, severity, confidence, summary.into()).seen(&holder.write, wrote);
        if let Some(read) = &holder.read {
            finding = finding.seen(read, format!("read it from {path}"));
        }
        if holder.basis < Basis::Witnessed && crossing.lineage.is_some() {
            let others = crossing
                .holders
                .iter()
                .filter(|other| other.basis > Basis::Initial && other.place != holder.place);
            finding.candidates = others.map(|other| other.place.clone()).collect();
        }
        let mut finding = finding
            .seen(&crossing.reader, reached(crossing, holder.class, &holder.write.user))
            .in_state(Some(&holder.place))
            .times(crossing.count)
            .between(&holder.write, &crossing.reader)
            .handed(
                Some(&holder.write).filter(|_| holder.basis > Basis::Initial),
                holder.read.as_ref().unwrap_or(&crossing.reader),
            );
        if crossing.sink != Sink::Reply {
            return finding;
        }
        if !crossing.class.is_own() && severity >= Severity::Medium {
            finding.sources.results_of.insert(crossing.reader.tool.clone());
        }
        match severity >= Severity::Medium {
            true => finding.replied(&holder.write.user, &crossing.reader),
            false => finding,
        }
    }
}
