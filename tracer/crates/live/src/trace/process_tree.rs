//! The traces of a process and of those below it, as one stream of events.

use super::{
    Ready, SharedContext, Trace,
    child_watcher::{ChildWatcher, News},
};
use crate::{clock::monotonic_ns, target::Process};
use anyhow::Result;
use skillspy_event::{EndReason, Event, fingerprint::Fingerprinter, merge::Merger};
use std::{sync::Arc, thread, time::Duration};

/// With several traces, none is waited on.
const POLL_INTERVAL: Duration = Duration::from_millis(4);
const MAX_BATCHES_AT_ONCE: usize = 16;

/// A running trace of a process, and of any that are traced with it.
pub struct ProcessTree {
    /// Each trace, with the number that its process has in the events.
    members: Vec<(u32, Trace)>,
    child_watcher: ChildWatcher,
    /// `None` for a single process, whose numbers can stay.
    merger: Option<Merger>,
    /// The trace lasts as long as any of these does.
    heads: Vec<Arc<Process>>,
    origin_ns: u64,
    is_stopping: bool,
    has_ended: bool,
}

impl ProcessTree {
    /// `siblings` are traced beside the first. Returns once all that there are now are traced.
    pub fn start(first: Ready, siblings: Vec<Process>) -> Result<Self> {
        let shared_context = SharedContext {
            origin_ns: monotonic_ns(),
            fingerprinter: Fingerprinter::new()?,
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
            merger: options.subprocesses.then(Merger::default),
            child_watcher: ChildWatcher::start(&trace, &heads[1..], options, shared_context)?,
            members: vec![(0, trace)],
            heads,
            origin_ns,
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
        let is_watching_children = self.child_watcher.is_at_work();
        let mut events = Vec::new();
        let have_exited = self.heads.iter().all(|head| head.has_exited());
        for news in self.child_watcher.take() {
            match (news, &mut self.merger) {
                (News::Traced(target, trace), Some(merger)) => {
                    self.members.push((merger.introduce(target, &mut events), trace))
                }
                (News::Traced(..), None) => {}
                (News::Missed(code, text), _) => events.push(Event::blind_spot(code, text)),
            }
        }
        if self.is_stopping || have_exited || self.members.is_empty() {
            self.stop();
        }
        let is_alone = self.members.len() == 1;
        for (number, mut trace) in std::mem::take(&mut self.members) {
            if self.take_from(
                number,
                &mut trace,
                if is_alone { timeout } else { Duration::ZERO },
                &mut events,
            )? {
                self.members.push((number, trace));
            }
        }
        if self.members.is_empty() && !is_watching_children {
            let reason = if have_exited { EndReason::TargetExited } else { EndReason::Stopped };
            events.push(Event::End { at_ns: monotonic_ns() - self.origin_ns, reason });
            let had_ended = std::mem::replace(&mut self.has_ended, true);
            return Ok((!had_ended).then_some(events));
        }
        if events.is_empty() && !is_alone {
            thread::sleep(POLL_INTERVAL.min(timeout));
        }
        Ok(Some(events))
    }

    /// Returns whether the trace goes on.
    fn take_from(
        &mut self,
        number: u32,
        trace: &mut Trace,
        mut timeout: Duration,
        events: &mut Vec<Event>,
    ) -> Result<bool> {
        for _ in 0..MAX_BATCHES_AT_ONCE {
            match (trace.next(std::mem::take(&mut timeout))?, &mut self.merger) {
                (None, merger) => {
                    if let Some(merger) = merger {
                        merger.forget(number);
                    }
                    return Ok(false);
                }
                (Some(batch), _) if batch.is_empty() => break,
                (Some(batch), Some(merger)) => {
                    for event in batch {
                        merger.add(number, event, events);
                    }
                }
                (Some(batch), None) => events.extend(batch),
            }
        }
        Ok(true)
    }
}
