//! Where the memory went, in sentences.

pub mod json;
pub mod tables;

use skillspy_analysis::{
    model::{
        Model, StateRow,
        memory::{Deadline, Limit, Memory, Outlook, Part},
    },
    words::{self, bytes, count, plain},
};
use skillspy_event::{
    Origin,
    memory::{Anchor, Holder, MemoryBreakdown},
};
use std::cmp::Reverse;

/// A holder is the whole answer if it has this share of the part, or of its growth.
const NOTABLE_SHARE: f64 = 0.15;
/// From this many child processes on, they are mentioned even where they are not the answer.
const MANY_CHILDREN: u32 = 10;
/// How many further processes get a sentence.
const MAX_OTHERS: usize = 16;
/// A collection climbs if it never shrank, and gained so many entries in so many readings.
const MIN_CLIMB: u64 = 20;
const MIN_STEPS: usize = 4;
const NO_GROWTH: &str = "No steady growth showed";
pub const NOT_MEASURED: &str = "Memory was not measured";

/// Which part of the memory matters most, and what holds it.
pub struct Answer<'a> {
    /// The part that grows fastest, or else the largest.
    pub part: Part,
    pub holder: Option<&'a Holder>,
    pub outlook: Outlook,
    /// Safe to print. The first is the answer.
    pub sentences: Vec<String>,
}

pub fn name(part: Part) -> &'static str {
    match part {
        Part::Heap => "the JavaScript heap",
        Part::External => "Buffers and other external memory",
        Part::Workers => "Worker threads",
        Part::Native => "native memory",
        Part::Children => "child processes",
    }
}

pub fn describe(holder: &Holder) -> String {
    let place = words::location(&holder.location());
    let place = if holder.file.is_empty() { String::new() } else { format!(" ({place})") };
    let callback = holder.function.as_ref().map(|frame| {
        format!(" that call{} {}", if holder.count == 1 { "s" } else { "" }, words::frame(frame))
    });
    match holder.from {
        Anchor::Timer => {
            format!("{}{}", count(holder.count, "timer"), callback.unwrap_or_default())
        }
        Anchor::Listener => format!(
            "{} on {}{}",
            count(holder.count, "listener"),
            holder.path,
            callback.unwrap_or(place)
        ),
        Anchor::Module | Anchor::Runtime => {
            format!("{} × {} at {}{place}", holder.count, holder.kind, holder.path)
        }
    }
}

fn children(breakdown: &MemoryBreakdown) -> String {
    let children = &breakdown.children;
    let program =
        children.commonest.as_ref().map(|name| format!(", mostly {name}")).unwrap_or_default();
    let orphans = if children.orphans > 0 {
        format!(", {} of them orphaned", children.orphans)
    } else {
        String::new()
    };
    format!(
        "{} child process{}{orphans}{program}",
        children.count,
        if children.count == 1 { "" } else { "es" }
    )
}

fn deadline(deadline: &Deadline) -> String {
    let limit = match deadline.limit {
        Limit::Heap => "the heap's limit is reached",
        Limit::Cgroup => "the cgroup's limit is reached",
        Limit::Machine => "the machine's memory is used up",
    };
    let [likely, earliest, latest] =
        [deadline.seconds, deadline.earliest_seconds, deadline.latest_seconds].map(words::roughly);
    format!("At this rate {limit} in about {likely} ({earliest} to {latest}).")
}

/// Starts the sentence about the part that has `size`, and names what is larger and holds no data.
fn largest_part(breakdown: &MemoryBreakdown, size: u64) -> String {
    let fixed =
        [("code", Some(breakdown.code_bytes)), ("native memory", Part::Native.bytes(breakdown))];
    let larger = fixed.into_iter().filter_map(|(name, other)| {
        Some(format!("{name} ({})", bytes(other.filter(|&other| other > size)?)))
    });
    match words::list(larger, fixed.len()) {
        larger if larger.is_empty() => "The largest part is".into(),
        larger => {
            format!("Apart from {larger}, most of which any Node process has, the largest part is")
        }
    }
}

/// The holder that explains a part, with its bytes there or its gain.
fn holder_in(memory: &Memory, part: Part, is_growing: bool) -> Option<(&Holder, u64)> {
    let share = |holder: &Holder| match part {
        Part::Heap => holder.heap_bytes,
        Part::External => holder.external_bytes,
        Part::Workers if holder.worker.is_some() => holder.bytes(),
        _ => 0,
    };
    let before = |holder| memory.holder_then(holder).filter(|_| is_growing).map_or(0, share);
    let all = memory
        .histogram
        .as_ref()?
        .holders
        .iter()
        .map(|holder| (holder, share(holder).saturating_sub(before(holder))));
    all.min_by_key(|&(_, bytes)| Reverse(bytes)).filter(|&(_, bytes)| bytes > 0)
}

impl<'a> Answer<'a> {
    /// As `of`. A collection may climb by too little to show in the totals, and is then named.
    pub fn of_trace(model: &'a Model) -> Option<Self> {
        let mut answer = Self::of(&model.memory)?;
        let rows = model.state.rows().into_iter().filter(|row| {
            let is_own = row.process == 0 && row.place.origin == Origin::App && !row.place.is_weak;
            is_own
                && row.history.len() >= MIN_STEPS
                && row.history.is_sorted_by_key(|point| point.1)
        });
        let gain = |row: &StateRow| row.size_last().saturating_sub(row.size_first());
        let climbing = rows.max_by_key(|row| gain(row)).filter(|row| gain(row) >= MIN_CLIMB);
        let steady = answer.sentences.iter_mut().find(|sentence| sentence.starts_with(NO_GROWTH));
        if let Some((sentence, row)) = steady.zip(climbing) {
            let size = row.bytes.map(|size| format!(", to {}", bytes(size))).unwrap_or_default();
            *sentence = format!(
                "{} climbed by {} entries{size}. That is too little so far to show in the process's memory as a whole.",
                plain(&row.place.path),
                gain(row)
            );
        }
        Some(answer)
    }

    pub fn of(memory: &'a Memory) -> Option<Self> {
        let (breakdown, outlook) = (memory.breakdown()?, memory.outlook());
        let growing = outlook.growing.first().copied();
        // Garbage and what the runtime starts with are no answer.
        let weight = |part: &Part| match (part, &memory.histogram) {
            (Part::Heap, Some(histogram)) if breakdown.worker_bytes == 0 => {
                part.bytes(breakdown).map(|used| used.min(histogram.heap_bytes.saturating_mul(2)))
            }
            (Part::Native, _) => part.bytes(breakdown).map(|bytes| bytes / 2),
            _ => part.bytes(breakdown),
        };
        let part =
            growing.map(|(part, _)| part).or(Part::ALL.into_iter().rev().max_by_key(weight))?;
        let size = part.bytes(breakdown).unwrap_or(0);
        let side = if matches!(part, Part::Heap | Part::Workers) {
            "in"
        } else {
            "outside the JavaScript heap, in"
        };
        let mut first = match growing {
            Some((_, slope)) => format!(
                "The growth is {side} {}: {} a minute, and now {}.",
                name(part),
                bytes((60.0 * slope.rate) as u64),
                bytes(size)
            ),
            None if breakdown.in_use_bytes().is_none() => format!(
                "{} are resident, and this build's V8 does not say how they are split.",
                bytes(breakdown.rss_bytes)
            ),
            None => {
                format!("{} {side} {}: {}.", largest_part(breakdown, size), name(part), bytes(size))
            }
        };
        let seen = memory
            .first_histogram
            .as_ref()
            .zip(memory.histogram.as_ref())
            .map(|(first, last)| last.at_ns.saturating_sub(first.at_ns) as f64 / 1e9);
        let whole = growing
            .zip(seen)
            .map_or(size as f64, |((_, slope), seconds)| slope.rate * seconds.min(slope.seconds));
        let (holder, held) = holder_in(memory, part, growing.is_some()).unzip();
        let is_notable = held.unwrap_or(0) as f64 >= NOTABLE_SHARE * whole;
        let holder = holder.filter(|holder| is_notable || holder.from != Anchor::Runtime);
        first += &match (holder, part) {
            (Some(holder), _) if is_notable => {
                format!(" {} is in {}.", bytes(holder.bytes()), describe(holder))
            }
            (Some(holder), _) => format!(
                " No one piece of state holds much of it: the most is {} in {}.",
                bytes(holder.bytes()),
                describe(holder)
            ),
            (None, Part::Children) if breakdown.children.count > 0 => {
                format!(" It has {}.", children(breakdown))
            }
            (None, Part::Native) => {
                " V8 does not count it: look at addons, zlib and TLS streams, and the allocator."
                    .into()
            }
            (None, Part::Heap | Part::External) if memory.histogram.is_some() => {
                " No one piece of state holds much of it.".into()
            }
            _ => String::new(),
        };
        let mut answer = Self { part, holder, outlook, sentences: vec![first] };
        answer.add_details(memory, breakdown);
        answer.sentences.iter_mut().for_each(|sentence| *sentence = plain(sentence).into_owned());
        Some(answer)
    }

    fn add_details(&mut self, memory: &Memory, breakdown: &MemoryBreakdown) {
        let Self { outlook, sentences, .. } = self;
        sentences.extend(memory.death.map(|oom_kill| {
            let cause = match oom_kill {
                Some(true) => "its cgroup counted an OOM kill",
                Some(false) => "its cgroup counted no OOM kill",
                None => "whether its cgroup counted an OOM kill could not be read",
            };
            format!("The process has exited, and {cause}. This is its last memory breakdown.")
        }));
        sentences.extend(outlook.growing.iter().skip(1).map(|(part, slope)| {
            format!(
                "There is also growth in {}: {} a minute.",
                name(*part),
                bytes((60.0 * slope.rate) as u64)
            )
        }));
        sentences.extend(outlook.deadline.as_ref().map(deadline));
        if outlook.unchecked_gain > 0.0 {
            sentences.push(format!(
                "The heap and external memory rose by {}, which may be garbage: it takes a second heap histogram to tell, so record for longer, with --no-probes.",
                bytes(outlook.unchecked_gain as u64)
            ));
        } else if outlook.growing.is_empty() {
            let but = match outlook.unsteady_gain as u64 {
                0 if outlook.has_garbage => ", beyond garbage that awaits collection".into(),
                0 => String::new(),
                gain => format!(", but live objects gained {}", bytes(gain)),
            };
            sentences.push(match memory.ledgers.len() {
                1 => "One reading shows no growth: compare a later dump with --since, or record with --no-probes.".into(),
                _ => format!("{NO_GROWTH} in {}{but}.", words::roughly(memory.seconds())),
            });
        }
        sentences.extend(
            (self.part != Part::Children && breakdown.children.count >= MANY_CHILDREN)
                .then(|| format!("It has {}.", children(breakdown))),
        );
        if let Some((histogram, share)) = memory.histogram.as_ref().zip(memory.named_share()) {
            let of_rss = words::percent(
                (histogram.named_bytes as f64 / breakdown.rss_bytes.max(1) as f64).min(1.0),
            );
            sentences.push(format!("Named state explains {}: {} of the heap and external memory, and {of_rss} of what is resident.", bytes(histogram.named_bytes), words::percent(share)));
        }
    }
}

/// The first sentence for each further process, the largest first.
pub fn of_others(model: &Model) -> Vec<String> {
    let mut others = Vec::from_iter(&model.others);
    others.sort_by_key(|other| (other.memory.death != Some(Some(true)), Reverse(other.rss_bytes)));
    let answers = others.into_iter().take(MAX_OTHERS).filter_map(|other| {
        let sentences = Answer::of(&other.memory)?.sentences;
        let told = &sentences[..1 + usize::from(other.memory.death.is_some())];
        Some(format!("Process {}: {}", plain(&words::process(&other.target)), told.join(" ")))
    });
    answers.collect()
}
