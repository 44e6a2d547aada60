//! Where the memory went, in sentences.

pub mod json;
pub mod tables;

use skillspy_analysis::{
    model::{
        Model,
        memory::{
            Climb, Deadline, Limit, Memory, NOTABLE_LIVE_GAIN, Outlook, Part, PilingClosures,
        },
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
const NO_GROWTH: &str = "No steady growth showed";
const TOO_EARLY: &str = "It is too early to tell a leak from a warm-up, in which native memory may rise for minutes: record for 2 minutes or more, with --no-probes.";
pub const NOT_MEASURED: &str = "Memory was not measured";

/// Which part of the memory matters most, and what holds it.
pub struct Answer<'a> {
    /// The part that grows fastest, or else the largest.
    pub part: Part,
    pub holder: Option<&'a Holder>,
    pub outlook: Outlook,
    pub closures: Option<PilingClosures<'a>>,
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

fn declaration(holder: &Holder) -> String {
    if holder.file.is_empty() {
        String::new()
    } else {
        format!(" ({})", words::location(&holder.location()))
    }
}

pub fn describe(holder: &Holder) -> String {
    let place = declaration(holder);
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

/// The holder that explains a part, with its bytes there or its gain. One histogram shows no gain.
fn holder_in(memory: &Memory, part: Part, has_risen: bool) -> Option<(&Holder, u64)> {
    let share = |holder: &Holder| match part {
        Part::Heap => holder.heap_bytes,
        Part::External => holder.external_bytes,
        Part::Workers if holder.worker.is_some() => holder.bytes(),
        _ => 0,
    };
    let before = |holder| memory.holder_then(holder).filter(|_| has_risen).map_or(0, share);
    let histogram =
        memory.histogram.as_ref().filter(|_| !has_risen || memory.first_histogram.is_some())?;
    let all = histogram
        .holders
        .iter()
        .map(|holder| (holder, share(holder).saturating_sub(before(holder))));
    all.min_by_key(|&(_, bytes)| Reverse(bytes)).filter(|&(_, bytes)| bytes > 0)
}

fn climb(Climb { row, gained_bytes }: &Climb) -> String {
    let gained =
        row.bytes.map(|size| format!(" and about {}, to {}", bytes(*gained_bytes), bytes(size)));
    format!(
        "{} climbed by {} entries{}.",
        words::place(&row.place()),
        row.growth(),
        gained.unwrap_or_default()
    )
}

fn piling(PilingClosures { rise, seconds, requests, tool }: &PilingClosures) -> String {
    let calls = tool.as_ref().map_or("requests".into(), |tool| format!("calls of {tool}"));
    let outcome = match rise.holder.from {
        Anchor::Listener => "Each is a listener that was never removed",
        _ => {
            "Each holds the one before, and a call through them all will overflow the stack in the end"
        }
    };
    format!(
        "Closures of {} rise in step with the requests: {} more in {}, during {requests} {calls}. They are held by {}{}. {outcome}.",
        words::frame(&rise.function),
        rise.gained,
        words::roughly(*seconds),
        rise.holder.path,
        declaration(&rise.holder)
    )
}

/// The start of the answer: which part matters, and why.
fn headline(memory: &Memory, breakdown: &MemoryBreakdown, outlook: &Outlook, part: Part) -> String {
    let size = part.bytes(breakdown).unwrap_or(0);
    let side = if matches!(part, Part::Heap | Part::Workers) {
        "in"
    } else {
        "outside the JavaScript heap, in"
    };
    match outlook.growing.first() {
        Some((Part::Native, slope)) if outlook.is_too_early => format!(
            "Memory rose {side} {}: by {} in {}, and now {}.",
            name(part),
            bytes(slope.gain() as u64),
            words::roughly(slope.seconds),
            bytes(size)
        ),
        Some((_, slope)) => format!(
            "The growth is {side} {}: {} a minute, and now {}.",
            name(part),
            bytes((60.0 * slope.rate) as u64),
            bytes(size)
        ),
        None if outlook.unsteady_part.is_some() => format!(
            "Live objects gained {} in {}, {side} {}.",
            bytes(outlook.unsteady_gain as u64),
            words::roughly(memory.seconds()),
            name(part)
        ),
        None if breakdown.in_use_bytes().is_none() => format!(
            "{} are resident, and this build's V8 does not say how they are split.",
            bytes(breakdown.rss_bytes)
        ),
        None => {
            format!("{} {side} {}: {}.", largest_part(breakdown, size), name(part), bytes(size))
        }
    }
}

/// Garbage and what the runtime starts with are no answer.
fn heaviest_part(memory: &Memory, breakdown: &MemoryBreakdown) -> Option<Part> {
    let weight = |part: &Part| match (part, &memory.histogram) {
        (Part::Heap, Some(histogram)) if breakdown.worker_bytes == 0 => {
            part.bytes(breakdown).map(|used| used.min(histogram.heap_bytes.saturating_mul(2)))
        }
        (Part::Native, _) => part.bytes(breakdown).map(|bytes| bytes / 2),
        _ => part.bytes(breakdown),
    };
    Part::ALL.into_iter().rev().max_by_key(weight)
}

/// What to say of a part that no holder explains. `most` holds more of it than any other.
fn without_a_holder(
    memory: &Memory,
    breakdown: &MemoryBreakdown,
    part: Part,
    most: Option<&Holder>,
    has_risen: bool,
) -> String {
    match (most, part) {
        (Some(holder), _) => format!(
            " No one piece of state holds much of it: the most is {} in {}.",
            bytes(holder.bytes()),
            describe(holder)
        ),
        (None, Part::Children) if breakdown.children.count > 0 => {
            format!(" It has {}.", children(breakdown))
        }
        (None, Part::Native) => {
            " V8 does not count it: look at addons, zlib and TLS streams, and the allocator.".into()
        }
        (None, Part::Heap | Part::External) if has_risen && memory.first_histogram.is_none() => {
            " It takes a second heap histogram to tell what has grown.".into()
        }
        (None, Part::Heap | Part::External) if memory.histogram.is_some() => {
            " No one piece of state holds much of it.".into()
        }
        _ => String::new(),
    }
}

fn no_growth(memory: &Memory, outlook: &Outlook) -> String {
    let but = match outlook.warm_up_gain as u64 {
        0 if outlook.has_garbage => ", beyond garbage that awaits collection".into(),
        0 => String::new(),
        gain => {
            format!(". Native memory rose by {} and has slowed down, as in a warm-up", bytes(gain))
        }
    };
    match memory.ledgers.len() {
        1 => "One reading shows no growth: compare a later dump with --since, or record with --no-probes.".into(),
        _ => format!("{NO_GROWTH} in {}{but}.", words::roughly(memory.seconds())),
    }
}

impl<'a> Answer<'a> {
    /// As `of`, with what the sizes of collections and the requests add.
    pub fn of_trace(model: &'a Model) -> Option<Self> {
        Self::new(&model.memory, model.climb(), model.piling_closures())
    }

    pub fn of(memory: &'a Memory) -> Option<Self> {
        Self::new(memory, None, None)
    }

    fn new(
        memory: &'a Memory,
        climbing: Option<Climb>,
        closures: Option<PilingClosures<'a>>,
    ) -> Option<Self> {
        let (breakdown, mut outlook) = (memory.breakdown()?, memory.outlook());
        let growing = outlook.growing.first().copied();
        let risen = growing.map(|(part, _)| part).or(outlook.unsteady_part);
        let part = risen.or(heaviest_part(memory, breakdown))?;
        let seen = memory.histogram.as_ref().zip(memory.first_histogram.as_ref());
        let seen = seen.map(|(last, first)| last.at_ns.saturating_sub(first.at_ns) as f64 / 1e9);
        let whole = match (growing, risen) {
            (Some((_, slope)), _) => slope.rate * seen.unwrap_or(f64::MAX).min(slope.seconds),
            (None, Some(_)) => outlook.unsteady_gain,
            (None, None) => part.bytes(breakdown).unwrap_or(0) as f64,
        };
        let (holder, held) = holder_in(memory, part, risen.is_some()).unzip();
        let is_notable = held.unwrap_or(0) as f64 >= NOTABLE_SHARE * whole;
        let mut holder = holder.filter(|holder| is_notable || holder.from != Anchor::Runtime);
        let (large_climb, small_climb) = match climbing {
            Some(large) if large.gained_bytes as f64 >= NOTABLE_LIVE_GAIN => (Some(large), None),
            small => (None, small.filter(|small| small.row.place.origin == Origin::App)),
        };

        let mut first = headline(memory, breakdown, &outlook, part);
        match (holder, &large_climb) {
            (Some(holder), _) if is_notable && (risen.is_some() || large_climb.is_none()) => {
                first += &format!(" {} is in {}.", bytes(holder.bytes()), describe(holder))
            }
            // The collection shows what the histograms could not, and it is no garbage.
            (_, Some(large)) if risen.is_none() || matches!(part, Part::Heap | Part::External) => {
                first = if risen.is_some() {
                    format!("{first} {}", climb(large))
                } else {
                    climb(large)
                };
                (holder, outlook.unchecked_gain, outlook.has_garbage) = (None, 0.0, false);
            }
            _ => first += &without_a_holder(memory, breakdown, part, holder, risen.is_some()),
        }
        let has_risen = risen.is_some() || large_climb.is_some();
        let mut sentences = vec![first];
        if let Some(closures) = &closures {
            sentences.insert(usize::from(has_risen), piling(closures));
            holder = if has_risen { holder } else { Some(&closures.rise.holder) };
        }
        let steady = match small_climb {
            _ if has_risen || closures.is_some() => None,
            Some(small) if outlook.warm_up_gain > 0.0 => {
                Some(format!("{} {}", no_growth(memory, &outlook), climb(&small)))
            }
            Some(small) => Some(format!(
                "{} That is too little so far to show in the process's memory as a whole.",
                climb(&small)
            )),
            None => Some(no_growth(memory, &outlook)),
        };
        let mut answer = Self { part, holder, outlook, closures, sentences };
        answer.add_details(memory, breakdown, steady);
        answer.sentences.iter_mut().for_each(|sentence| *sentence = plain(sentence).into_owned());
        Some(answer)
    }

    /// `steady` is what to say if nothing has grown much.
    fn add_details(
        &mut self,
        memory: &Memory,
        breakdown: &MemoryBreakdown,
        steady: Option<String>,
    ) {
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
        sentences.extend(outlook.is_too_early.then(|| TOO_EARLY.into()));
        if outlook.unchecked_gain > 0.0 {
            sentences.push(format!(
                "The heap and external memory rose by {}, which may be garbage: it takes a second heap histogram to tell, so record for longer, with --no-probes.",
                bytes(outlook.unchecked_gain as u64)
            ));
        } else {
            sentences.extend(steady);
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
    let mut others = Vec::from_iter(model.other_processes());
    others.sort_by_key(|other| (other.memory.death != Some(Some(true)), Reverse(other.rss_bytes)));
    let answers = others.into_iter().take(MAX_OTHERS).filter_map(|other| {
        let sentences = Answer::of(&other.memory)?.sentences;
        let told = &sentences[..1 + usize::from(other.memory.death.is_some())];
        Some(format!("Process {}: {}", plain(&words::process(&other.target)), told.join(" ")))
    });
    answers.collect()
}
