//! Finds collections that grow with traffic and do not level off. Two rules report them.

use super::{Confidence, Finding, Rule, Severity};
use crate::{
    model::{Model, StateRow, UserRow},
    words,
};
use skillspy_event::{
    Group, Nanos, Origin, RulesVersion,
    facts::{PlaceRef, RequestRef},
};
use std::sync::Arc;
use tracing::debug;

const SECOND: Nanos = 1_000_000_000;
/// Sizes are polled twice a second. Those in libraries are polled seldom until they have changed.
const POLL_INTERVAL_NS: Nanos = SECOND / 2;
/// A shorter rise than 20 s may be a cache that is warming up. The polls may miss one interval of it.
const MIN_RISE_NS: Nanos = 20 * SECOND - POLL_INTERVAL_NS;
/// Fewer entries may be requests in flight, or a small bounded history.
const MIN_GAIN: u64 = 20;
/// Losing more than one entry in this many at once is a sweep of expired entries, not ordinary turnover.
const SWEEP_DIVISOR: u64 = 4;
/// The traffic is cut into this many parts, and a collection must grow in each.
const QUARTERS: usize = 4;
/// Each quarter must add a tenth of the gain. An even rise adds a quarter, so this allows for bursts.
const QUARTER_GAIN_DIVISOR: u64 = 10;
/// Requests this soon after the peak do not count against growth: the polls may not have caught up.
const PEAK_LAG_NS: Nanos = 2 * SECOND;
/// A collection has levelled off if the requests since its peak should have added more entries than this.
const MAX_MISSING_ENTRIES: u64 = 10;
/// A gain of up to this many entries for each user is taken to be state for each user, which is bounded.
const ENTRIES_PER_USER: u64 = 2;
/// If this many users arrive in the second half of a rise, they may explain the growth of nested state.
const MIN_NEW_USERS: usize = 4;
/// With no probes the requests are not seen. This many evenly spaced times stand in for them.
const EVEN_STEPS: u64 = 100;
/// A cache or a history that is still filling has mostly levelled off after this long. A rise that
/// has not is medium, and only then is its rate held against the memory that is left.
const LONG_RISE_NS: Nanos = 600 * SECOND;
const MINUTES_IN_A_DAY: f64 = 1440.0;
/// A rise that would gain this much in a day is medium at once.
const MUCH_BYTES_A_DAY: f64 = 1e9;
/// Collections are not measured at the same moment, so an index may lead by one entry in this many.
const INDEX_LEAD_DIVISOR: u64 = 10;
/// A finding names at most this many other collections that grow with its own.
const MAX_NAMED_OTHERS: usize = 3;
/// Paths that start with these name a variable only together with their next part.
const NAMESPACES: [&str; 2] = ["globalThis.", "exports."];
/// V8's largest default heap, which is the limit where no cgroup is tighter.
const HEAP_LIMIT_BYTES: u64 = 4 << 30;

/// A collection that keeps growing.
pub struct Growth<'a> {
    pub place: Arc<PlaceRef>,
    row: &'a StateRow,
    start_ns: Nanos,
    rise_ns: Nanos,
    gain: u64,
    ever_shrank: bool,
    /// How much more memory its process may take.
    free_bytes: u64,
    /// Its recording is too old to say whether it has a cap, so any rise is medium, as it was then.
    is_ungraded: bool,
    /// The other collections that grow with it under the same variable.
    others: Vec<Growth<'a>>,
}

/// A collection's sizes since its last sweep. What came before that says nothing about now.
struct Rise<'a> {
    row: &'a StateRow,
    history: &'a [(Nanos, u64)],
    start_ns: Nanos,
    /// The first size that showed a gain, and its time.
    first_gain: (Nanos, u64),
    peak_ns: Nanos,
    gain: u64,
}

impl<'a> Rise<'a> {
    fn of(row: &'a StateRow) -> Option<Self> {
        let sweep = row.history.windows(2).rposition(|pair| {
            let (before, after) = (pair[0].1, pair[1].1);
            before >= MIN_GAIN && after < before - before / SWEEP_DIVISOR
        });
        let history = &row.history[sweep.map_or(0, |at| at + 1)..];
        let &(first_ns, base) = history.first()?;
        let &(peak_ns, peak) = history.iter().rev().max_by_key(|(_, size)| *size)?;
        let &(gain_ns, size) = history.iter().find(|(_, size)| *size > base)?;
        // A library's first gain is seen late, and is taken to have come at the later rate.
        let mut unseen_ns = POLL_INTERVAL_NS;
        if row.place.origin != Origin::App && peak > size {
            let share = (size - base) as f64 / (peak - size) as f64;
            let needed_ns = (peak_ns.saturating_sub(gain_ns) as f64 * share) as Nanos;
            unseen_ns = unseen_ns.max(needed_ns.min(gain_ns.saturating_sub(first_ns)));
        }
        let (start_ns, gain) =
            (gain_ns.saturating_sub(unseen_ns), row.size_last().checked_sub(base)?);
        Some(Self { row, history, start_ns, first_gain: (gain_ns, size), peak_ns, gain })
    }

    /// Before the first gain was seen, it is estimated.
    fn size_at(&self, at_ns: Nanos) -> u64 {
        let ((first_ns, base), (gain_ns, size)) = (self.history[0], self.first_gain);
        if !(self.start_ns..gain_ns).contains(&at_ns) {
            return self.row.size_at(first_ns.max(at_ns));
        }
        let share = (at_ns - self.start_ns) as f64 / (gain_ns - self.start_ns) as f64;
        base.saturating_add(((size - base) as f64 * share) as u64)
    }

    fn duration_ns(&self) -> Nanos {
        self.peak_ns.saturating_sub(self.start_ns)
    }

    /// When the requests since the start of the rise began. Growth is measured against these and not
    /// against time, so that a pause in the traffic does not look like a plateau.
    fn request_times(&self, model: &Model) -> Vec<Nanos> {
        let process = self.row.process;
        if model.coverage_of(process).windows(Group::Wire) == 0
            && let Some(breakdown) = model.memory_of(process).breakdown()
        {
            let step_ns = breakdown.at_ns.saturating_sub(self.start_ns) / EVEN_STEPS;
            return (0..EVEN_STEPS).map(|step| self.start_ns + step * step_ns).collect();
        }
        let mut times = model.requests.starts(process);
        times.split_off(times.partition_point(|&at_ns| at_ns < self.start_ns))
    }

    fn is_steady(&self, requests: &[Nanos]) -> bool {
        let mut sizes = vec![self.history[0].1];
        for quarter in 1..QUARTERS {
            let Some(&at_ns) = requests.get(requests.len() * quarter / QUARTERS) else {
                return false;
            };
            sizes.push(self.size_at(at_ns));
        }
        sizes.push(self.row.size_last());
        let min_gain = self.gain / QUARTER_GAIN_DIVISOR;
        sizes.windows(2).all(|pair| pair[1].saturating_sub(pair[0]) >= min_gain)
    }

    fn has_levelled_off(&self, requests: &[Nanos]) -> bool {
        let settled_ns = self.peak_ns.saturating_add(PEAK_LAG_NS);
        let since_peak = requests.iter().rev().take_while(|&&at_ns| at_ns > settled_ns).count();
        // The gain is capped so that the product cannot overflow.
        since_peak as u64 * self.gain.min(u32::MAX.into())
            > MAX_MISSING_ENTRIES * requests.len() as u64
    }

    fn follows_users(&self, users: &[UserRow]) -> bool {
        let people = users.iter().filter(|user| user.calls_mcp && !user.is_channel());
        let halfway_ns = self.start_ns.saturating_add(self.duration_ns() / 2);
        let new_users = people.clone().filter(|user| user.first_ns > halfway_ns).count();
        self.gain <= ENTRIES_PER_USER * people.count() as u64
            || (new_users >= MIN_NEW_USERS && self.row.place.path.contains("[*]"))
    }

    /// The reason why this rise is not reported, if there is one.
    fn why_harmless(&self, model: &Model, users: &[UserRow]) -> Option<&'static str> {
        if self.duration_ns() < MIN_RISE_NS || self.gain < MIN_GAIN {
            return Some("the rise is too short or too small");
        }
        let requests = self.request_times(model);
        if !self.is_steady(&requests) {
            Some("it did not grow in each quarter of the traffic")
        } else if self.has_levelled_off(&requests) {
            Some("it has levelled off")
        } else if self.follows_users(users) {
            Some("it grows with the number of users")
        } else {
            None
        }
    }
}

/// How much more memory the process may take.
fn free_bytes(model: &Model, process: u32) -> u64 {
    let (limit, rss) = match model.memory_of(process).breakdown() {
        Some(breakdown) => (breakdown.limit_bytes, Some(breakdown.rss_bytes)),
        None => (model.limit_bytes, model.rss_bytes),
    };
    limit.unwrap_or(u64::MAX).min(HEAP_LIMIT_BYTES).saturating_sub(rss.unwrap_or(0))
}

fn growth_of<'a>(model: &Model, row: &'a StateRow, users: &[UserRow]) -> Option<Growth<'a>> {
    let rise = Rise::of(row)?;
    if let Some(reason) = rise.why_harmless(model, users) {
        debug!(place = row.place.id, gain = rise.gain, "growth not reported: {reason}");
        return None;
    }
    Some(Growth {
        place: Arc::new(row.place()),
        row,
        start_ns: rise.start_ns,
        rise_ns: rise.duration_ns(),
        gain: rise.gain,
        ever_shrank: rise.history.windows(2).any(|pair| pair[1].1 < pair[0].1),
        free_bytes: free_bytes(model, row.process),
        is_ungraded: model.header.rules < RulesVersion::CAPS,
        others: Vec::new(),
    })
}

/// The growing collections, one for each variable that holds some. Those that are still filling up to
/// a cap are left out, and so are those that grow only as a part of another.
pub fn find<'a>(model: &'a Model, users: &[UserRow]) -> Vec<Growth<'a>> {
    let rows =
        model.state.rows().into_iter().filter(|row| {
            row.growth() > 0 && !row.place.is_weak && row.place.origin != Origin::Node
        });
    let mut all: Vec<Growth> = rows.filter_map(|row| growth_of(model, row, users)).collect();
    all.sort_by_key(|growth| growth.place.path.matches(['.', '[']).count());
    let mut distinct: Vec<Growth> = Vec::new();
    for growth in all {
        if !distinct.iter().any(|known| known.explains(&growth)) {
            distinct.push(growth);
        }
    }

    if model.header.rules < RulesVersion::CAPS {
        return distinct;
    }
    let (capped, mut open): (Vec<_>, Vec<_>) =
        distinct.into_iter().partition(Growth::has_harmless_cap);
    open.retain(|growth| !capped.iter().any(|capped| capped.has_index(growth)));
    // The collection that the most is known about stands for those that grow with it.
    open.sort_by_key(|growth| {
        let place = Some(&*growth.place);
        let is_store = model.facts.issuers.values().any(|issuer| issuer.store.as_deref() == place);
        (growth.gathered(model).is_none(), !is_store)
    });
    let mut groups: Vec<Growth> = Vec::new();
    for growth in open {
        match groups.iter_mut().find(|first| first.grows_with(&growth)) {
            Some(first) => first.others.push(growth),
            None => groups.push(growth),
        }
    }
    groups
}

impl Growth<'_> {
    /// Whether `other` grows only because this does. That is so for what is inside this collection's
    /// entries. If this collection is a field of a nested object, it is also so for that object's deeper
    /// tables.
    fn explains(&self, other: &Self) -> bool {
        let inside = |prefix: &str| other.place.path.strip_prefix(prefix).unwrap_or_default();
        let parent = self
            .place
            .path
            .rsplit_once('.')
            .map(|(parent, _)| parent)
            .filter(|parent| parent.contains('.'));
        let is_inner_table = parent.is_some_and(|parent| {
            inside(parent).starts_with('.') && inside(parent)[1..].contains('.')
        });
        self.place.file == other.place.file
            && (inside(&self.place.path).starts_with("[*]") || is_inner_table)
    }

    /// The variable that its path starts with. One of a function that ran at startup has that
    /// function's name instead, and is told apart by its line.
    fn variable(&self) -> &str {
        let path = &*self.place.path;
        let namespace = NAMESPACES.iter().find(|namespace| path.starts_with(**namespace));
        let skipped = namespace.map_or(0, |namespace| namespace.len());
        &path[..path[skipped..].find(['.', '[']).map_or(path.len(), |end| skipped + end)]
    }

    /// Whether one variable holds both, and they rise at the same time.
    fn grows_with(&self, other: &Self) -> bool {
        let holder =
            |growth: &Self| (growth.row.process, growth.row.place.worker, growth.place.location());
        let end_ns = |growth: &Self| growth.start_ns.saturating_add(growth.rise_ns);
        holder(self) == holder(other)
            && self.variable() == other.variable()
            && self.start_ns.max(other.start_ns) < end_ns(self).min(end_ns(other))
    }

    /// Whether `other` is in the same object and gains no more entries, as a cache's list of keys does.
    fn has_index(&self, other: &Self) -> bool {
        let owner = self.place.path.rfind(['.', '[']).map(|end| &self.place.path[..end]);
        let inside = owner.and_then(|owner| other.place.path.strip_prefix(owner));
        self.grows_with(other)
            && inside.is_some_and(|inside| inside.starts_with(['.', '[']))
            && other.gain <= self.gain.saturating_add(self.gain / INDEX_LEAD_DIVISOR)
    }

    /// Whether it will stop at a cap before the memory runs out.
    fn has_harmless_cap(&self) -> bool {
        self.row.cap.is_some_and(|cap| {
            let entries_left = cap.saturating_sub(self.row.size_last());
            entries_left as f64 * self.entry_bytes().unwrap_or(0.0) < self.free_bytes as f64
        })
    }

    /// The requests that added their users' own data, if there were several users.
    pub fn gathered<'m>(&self, model: &'m Model) -> Option<&'m [RequestRef]> {
        let gathered = model.facts.gathered.get(&self.place).filter(|gathered| gathered.count > 1);
        gathered.filter(|_| self.row.cap.is_none()).map(|gathered| &gathered.examples[..])
    }

    fn entry_bytes(&self) -> Option<f64> {
        Some(self.row.bytes? as f64 / self.row.size_last() as f64)
    }

    /// Together with the others.
    fn bytes_a_minute(&self) -> Option<f64> {
        let rates = [self].into_iter().chain(&self.others).filter_map(|growth| {
            let gained = growth.entry_bytes()? * growth.gain as f64;
            Some(gained * (60 * SECOND) as f64 / growth.rise_ns as f64)
        });
        rates.reduce(|sum, rate| sum + rate)
    }

    /// The severity, and what the summary says of it.
    fn outlook(&self) -> (Severity, String) {
        let bytes_a_day = self.bytes_a_minute().map(|rate| rate * MINUTES_IN_A_DAY);
        let gains = |bytes: f64| bytes_a_day.is_some_and(|gained| gained >= bytes);
        let is_long = self.rise_ns >= LONG_RISE_NS;
        match self.row.cap {
            Some(cap) => {
                (Severity::Low, format!(", and the memory may not last until its cap of {cap}"))
            }
            None if is_long && gains(self.free_bytes as f64) => {
                (Severity::High, ", and would use up the memory within a day".into())
            }
            None if self.is_ungraded || is_long || gains(MUCH_BYTES_A_DAY) => {
                (Severity::Medium, String::new())
            }
            None => (Severity::Low, String::new()),
        }
    }

    pub fn finding(&self, rule: &'static Rule, summary: &str) -> Finding {
        let time = words::duration(self.rise_ns);
        let gain = self.gain;
        let course = if self.ever_shrank { "no plateau" } else { "never smaller" };
        let rate = self
            .bytes_a_minute()
            .map(|rate| format!(", about {} a minute", words::bytes(rate as u64)))
            .unwrap_or_default();
        let seen = format!("{course} in {time}, +{gain} entries{rate}");
        let (severity, outlook) = self.outlook();
        let finding = Finding::new(
            rule,
            severity,
            Confidence::Suspected,
            format!("{summary}: {seen}{outlook}"),
        );
        let finding = Finding {
            processes: [self.row.process].into(),
            ..finding.in_state(Some(&self.place)).noted(seen)
        };
        self.others.iter().take(MAX_NAMED_OTHERS).fold(finding, |finding, other| {
            finding.noted(format!("{} grows with it, +{} entries", other.place.path, other.gain))
        })
    }
}
