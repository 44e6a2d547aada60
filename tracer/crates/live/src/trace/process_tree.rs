//! The traces of a process and of those below it, as one stream of events.

use super::{
    Ready, SharedContext, Trace,
    child_watcher::{ChildWatcher, News},
};
use crate::{clock::monotonic_ns, target::Process};
use anyhow::Result;
use skillspy_event::{EndReason, Event, fingerprint::Fingerprinter, merge::Merger};
use std::{
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    time::Duration,
};

/// Keeps a busy trace from starving the others.
const MAX_BATCHES_AT_ONCE: usize = 16;

/// Ends the wait in `ProcessTree::next`. Each trace has a queue of its own, so that a busy one cannot
/// fill the others', and this lets one thread wait for them all.
#[derive(Clone)]
pub(super) struct TreeWaker(SyncSender<()>);

impl TreeWaker {
    /// Never blocks. If the tree is not waiting, its next wait ends at once.
    pub fn wake(&self) {
        // It fails only if a wake-up is pending already, or the tree is gone.
        let _ = self.0.try_send(());
    }
}

/// A running trace of a process, and of any that are traced with it.
pub struct ProcessTree {
    /// Each trace, with the number that its process or its Worker has in the events.
    members: Vec<(u32, Trace)>,
    child_watcher: ChildWatcher,
    merger: Merger,
    /// The trace lasts as long as any of these does.
    heads: Vec<Arc<Process>>,
    origin_ns: u64,
    waker: TreeWaker,
    wake_ups: Receiver<()>,
    is_stopping: bool,
    has_ended: bool,
}

impl ProcessTree {
    /// `siblings` are traced beside the first. Returns once all that there are now are traced.
    pub fn start(first: Ready, siblings: Vec<Process>) -> Result<Self> {
        let (waker, wake_ups) = sync_channel(1);
        let waker = TreeWaker(waker);
        let shared_context = SharedContext {
            tree_waker: waker.clone(),
            origin_ns: monotonic_ns(),
            fingerprinter: first
                .options
                .fingerprinter
                .clone()
                .map_or_else(Fingerprinter::new, Ok)?,
            parents_forwarded_identities: None,
        };
        let options = first.options.clone();
        let origin_ns = shared_context.origin_ns;
        let trace = first.start(shared_context.clone())?;
        let heads: Vec<Arc<Process>> = [trace.context.process.clone()]
            .into_iter()
            .chain(siblings.into_iter().map(Arc::new))
            .collect();
        Ok(Self {
            merger: Merger::keeping_first(),
            child_watcher: ChildWatcher::start(&trace, &heads[1..], options, shared_context)?,
            members: vec![(0, trace)],
            heads,
            origin_ns,
            waker,
            wake_ups,
            is_stopping: false,
            has_ended: false,
        })
    }

    /// The probes come off, and the last events follow.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.child_watcher.stop();
        for (_, trace) in &self.members {
            trace.stop();
        }
    }

    /// Runs `work` with every probe off.
    pub fn paused(&mut self, work: impl FnOnce()) {
        let _no_new_traces = self.child_watcher.hold();
        let news = self.child_watcher.peek();
        let newcomers = news
            .iter()
            .filter_map(|news| if let News::Traced(_, trace) = news { Some(trace) } else { None });
        let traces = self.members.iter().map(|(_, trace)| trace).chain(newcomers);
        for trace in traces.clone() {
            trace.set_paused(true);
        }
        work();
        for trace in traces {
            trace.set_paused(false);
        }
    }

    /// The next events, or none if `timeout` runs out. `None` after the `End` event.
    pub fn next(&mut self, timeout: Duration) -> Result<Option<Vec<Event>>> {
        if self.has_ended {
            return Ok(None);
        }
        // Whether it was woken or the time ran out, everything is looked at.
        let _ = self.wake_ups.recv_timeout(timeout);
        let is_watching_children = self.child_watcher.is_at_work();
        let mut events = Vec::new();
        let have_exited = self.heads.iter().all(|head| head.has_exited());
        for news in self.child_watcher.take() {
            match news {
                News::Traced(target, trace) => {
                    self.members.push((self.merger.introduce(target, &mut events), trace))
                }
                News::Missed(code, text) => events.push(Event::blind_spot(code, text)),
            }
        }
        for (number, mut trace) in std::mem::take(&mut self.members) {
            if self.take_from(number, &mut trace, &mut events)? {
                self.members.push((number, trace));
            }
        }
        if self.is_stopping || have_exited || self.members.is_empty() {
            self.stop();
        }
        if self.members.is_empty() && !is_watching_children {
            let reason = if have_exited { EndReason::TargetExited } else { EndReason::Stopped };
            events.push(Event::End { at_ns: monotonic_ns() - self.origin_ns, reason });
            self.has_ended = true;
        }
        Ok(Some(events))
    }

    /// Returns whether the trace goes on.
    fn take_from(
        &mut self,
        number: u32,
        trace: &mut Trace,
        events: &mut Vec<Event>,
    ) -> Result<bool> {
        for _ in 0..MAX_BATCHES_AT_ONCE {
            match trace.next(Duration::ZERO)? {
                None => {
                    self.merger.forget(number);
                    return Ok(false);
                }
                Some(batch) if batch.is_empty() => return Ok(true),
                Some(batch) => {
                    batch.into_iter().for_each(|event| self.merger.add(number, event, events))
                }
            }
        }
        // More batches may be queued, and their wake-ups are spent.
        self.waker.wake();
        Ok(true)
    }
}
