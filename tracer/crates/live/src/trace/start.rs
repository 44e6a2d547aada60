//! Starts the threads of a trace, in the order in which they depend on each other.

use super::{
    Options, Ready, SharedContext, Trace,
    context::TraceContext,
    control::{Control, Terms},
    detection::Detection,
    drain::Drain,
    forwarding::ForwardedIdentities,
    heap_budget::{HeapBudget, Work},
    inbox::Inbox,
    memory_poller::MemoryPoller,
    messages::{self, ControlMessage, MemoryMessage},
    poller::StatePoller,
    state_thread, unix_ms,
};
use crate::{
    probe::Probes,
    resolve::{Resolver, stacks::Stacks},
    target::{
        Blindness, Mapping, Target, breakdown::MemoryReader, builtins, presence::Presence,
        symbolizer::Symbolizer,
    },
};
use anyhow::{Context, Result};
use skillspy_detect::detector::{Detector, Settings};
use skillspy_event::Group;
use skillspy_heap::{
    frames::FrameReader,
    state::{StateReader, contents::Contents},
};
use std::sync::Arc;

impl Ready {
    /// Returns once the probes are live and the first sizes are taken.
    pub(super) fn start(self, shared: SharedContext) -> Result<Trace> {
        let Self { target, thread, worker, options, probes, mut state, load, survey_ns, .. } = self;
        let share =
            options.budget.map(|all| all / worker.as_ref().map_or(1, |it| it.serving) as f64);
        let budget = HeapBudget::new(share, survey_ns, state.heap_bytes());
        let (mail, inboxes) = messages::channels().context("cannot start a thread")?;
        let (process, interrupts) = (target.process.clone(), options.interrupts.clone());
        let roster = worker.map(|worker| worker.roster).unwrap_or_default();
        if state.has_workers() {
            roster.note_workers();
        }
        let (context, events) =
            TraceContext::new(process, thread, roster, &shared, interrupts, mail);
        let (read_memory, isolate) =
            memory_thread(&target, &state, &options, budget, inboxes.memory, context.clone());
        let new_trace = |forwarded_identities, context: &TraceContext| Trace {
            forwarded_identities,
            context: context.handle(),
            events,
            threads: Vec::new(),
        };

        let Some((mut probes, ring)) = probes else {
            state_thread::first(&mut state, &context);
            context.report_probes_off();
            let mut trace = new_trace(None, &context);
            let poller = StatePoller::without_probes(budget);
            trace.spawn("state", move || {
                state_thread::run(state, poller, inboxes.state, &context)
            })?;
            read_memory.map_or(Ok(()), |work| trace.spawn("memory", work))?;
            return Ok(trace);
        };

        let mut presence = Presence::of(&target);
        let blindness = target.blindness(&mut presence)?;
        let builtins = match (blindness, isolate) {
            (Some(Blindness::Overlay), Some(isolate)) => builtins::in_use(&target, isolate),
            _ => None,
        };
        if let Some(builtins) = &builtins {
            probes.use_hardware_for_random(builtins, &builtins::original(&target, builtins));
        }
        let children = options.subprocesses.then(Arc::<ForwardedIdentities>::default);
        let detection = new_detection(&options, shared, children.clone(), &context)?;
        let contents = Contents::new(target.environ());
        let resolver = new_resolver(target, &state, &probes, builtins, isolate, &context);
        state_thread::first(&mut state, &context);

        // The probes come on here. Their thread starts first, so that they can come off at any time.
        let terms = Terms {
            budget: options.budget,
            load,
            is_alone: !options.is_one_of_many && context.is_main(),
            worker: state.only_worker(),
        };
        let control =
            Control::start(probes, presence, blindness, &terms, inboxes.control, context.clone())?;
        let mut trace = new_trace(children, &context);
        trace.spawn("control", move || control.run())?;

        // The state is read only now, so that whatever it gains later was seen on the wire.
        let (poller, changes) = StatePoller::start(contents, budget, &state, &context);
        let drain = Drain::new(
            ring,
            resolver,
            detection,
            changes,
            inboxes.drain,
            context.clone(),
            options.is_one_of_many,
        );
        trace.spawn("drain", move || drain.run())?;
        trace.spawn("state", move || state_thread::run(state, poller, inboxes.state, &context))?;
        read_memory.map_or(Ok(()), |work| trace.spawn("memory", work))?;
        if terms.delays_attribution() {
            trace.context.ask_control(ControlMessage::AllowAttribution);
        }
        Ok(trace)
    }
}

/// Reads the first memory breakdown. Returns the memory thread's work, which a Worker's trace lacks, and
/// the address of the traced thread's isolate.
fn memory_thread(
    target: &Target,
    state: &StateReader,
    options: &Options,
    budget: HeapBudget,
    inbox: Inbox<MemoryMessage>,
    context: TraceContext,
) -> (Option<impl FnOnce() + Send + use<>>, Option<u64>) {
    let reader = MemoryReader::new(target);
    let heap_walker = state.heap_walker(reader.gauge.map(|gauge| gauge.heap_offset));
    let isolate = heap_walker.isolates().first().copied();
    if !context.is_main() {
        return (None, isolate);
    }
    let poller = MemoryPoller::open(reader, budget, &heap_walker, &context);
    // With no probes nothing is polled, and the histograms are what the trace is for.
    let work =
        if options.no_probes && !options.is_one_of_many { Work::Polls } else { Work::Histograms };
    (Some(move || poller.run(heap_walker, work, &inbox, &context)), isolate)
}

fn new_detection(
    options: &Options,
    shared: SharedContext,
    children: Option<Arc<ForwardedIdentities>>,
    context: &TraceContext,
) -> Result<Detection> {
    let settings = Settings {
        origin_unix_ms: unix_ms().saturating_sub(context.now() / 1_000_000),
        user_from: options.user_from.clone(),
        tenant_from: options.tenant_from.clone(),
        refusal_phrases: options.refusal_phrases.clone(),
        session_names: options.session_names.clone(),
        keep_values: options.keep_values,
        has_children: options.subprocesses,
    };
    #[cfg(feature = "capture")]
    crate::capture::start(&settings)?;
    let detector = Detector::new(settings, shared.fingerprinter);
    Ok(Detection::new(detector, context.clone(), children, shared.parents_forwarded_identities))
}

/// `builtins` is where V8 runs its builtins from, if that may be a copy.
fn new_resolver(
    target: Target,
    state: &StateReader,
    probes: &Probes,
    builtins: Option<Mapping>,
    isolate: Option<u64>,
    context: &TraceContext,
) -> Resolver {
    let heap = target.heap();
    let frames = FrameReader::new(target.heap(), state.script_cache().clone());
    let symbolizer = Symbolizer::new(target.process.clone(), target.binary, builtins);
    let sees_collections = !probes.plan.missing.contains(&Group::Gc);
    let stacks = Stacks::new(symbolizer, frames, sees_collections);
    Resolver::new(context.origin_ns(), target.process, heap, stacks, isolate, context.is_main())
}
