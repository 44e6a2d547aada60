//! Several recordings as one stream of events, on one clock.

use crate::{EndReason, Event, Header, Nanos, gaps::GapCode, merge::Merger, recording::Reader};
use anyhow::{Context, Result};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    sync::Arc,
};

pub const CUT_OFF: &str = "the recording was cut off: it is read up to its last whole event";
const OVERLAP: &str =
    "some recordings are of one process at one time, and what they share counts twice";
/// One recording may have this many processes. The events of further ones count as its first process's.
const MAX_PROCESSES: usize = 4096;

struct Source<'a> {
    name: String,
    header: Header,
    reader: Reader<'a>,
    offset_ns: Nanos,
    /// Its application's folder, and that of the first recording of the same application.
    moved: Option<(String, String)>,
    /// The common number of each of its processes. Empty until its first event is due.
    numbers: Vec<u32>,
    current: u32,
    next: Option<Event>,
    now_ns: Nanos,
    end: Option<EndReason>,
}

/// Reads several recordings together, in the order of their times.
pub struct Fleet<'a> {
    sources: Vec<Source<'a>>,
    /// Each source that has more, by the time of its next event.
    due: BinaryHeap<Reverse<(Nanos, usize)>>,
    merger: Merger,
    ready: VecDeque<Event>,
}

/// Identifies an application by what is the same wherever it is deployed: its script and its name.
fn application(header: &Header) -> Option<(&str, Option<&str>)> {
    Some((
        header.script.as_deref()?.strip_prefix(header.root.as_deref()?)?,
        header.target.name.as_deref(),
    ))
}

impl Source<'_> {
    fn advance(&mut self) -> Result<()> {
        self.next =
            self.reader.next_event().with_context(|| format!("cannot read {}", self.name))?;
        let Some(event) = &mut self.next else { return Ok(()) };
        event.map_times(|at_ns| at_ns.saturating_add(self.offset_ns));
        if let Some((own, common)) = &self.moved {
            event.map_files(|file| {
                Some(Arc::from(format!("{common}/{}", file.strip_prefix(own)?.strip_prefix('/')?)))
            });
        }
        self.now_ns = self.now_ns.max(event.at_ns().unwrap_or(0));
        Ok(())
    }
}

impl<'a> Fleet<'a> {
    /// Takes at least one recording, each with a name for messages. The header is the earliest one's.
    pub fn new(mut recordings: Vec<(String, Header, Reader<'a>)>) -> Result<(Header, Self)> {
        recordings.sort_by_key(|(_, header, _)| header.started_unix_ms);
        let headers: Vec<Header> = recordings.iter().map(|(_, header, _)| header.clone()).collect();
        let common = Header {
            keep_values: headers.iter().any(|header| header.keep_values),
            pseudonymized: headers.iter().all(|header| header.pseudonymized),
            no_probes: headers.iter().all(|header| header.no_probes),
            budget: headers
                .iter()
                .filter(|header| !header.no_probes)
                .map(|header| header.budget)
                .reduce(|left, right| Some(left?.max(right?)))
                .flatten(),
            is_merged: true,
            ..headers.first().context("no recording was given")?.clone()
        };
        let mut fleet = Self {
            sources: Vec::new(),
            due: BinaryHeap::new(),
            merger: Merger::default(),
            ready: VecDeque::new(),
        };
        for (index, (name, header, reader)) in recordings.into_iter().enumerate() {
            let model = headers.iter().find(|other| {
                application(other).is_some() && application(other) == application(&header)
            });
            let moved = header
                .root
                .clone()
                .zip(model.and_then(|model| model.root.clone()))
                .filter(|(own, common)| own != common);
            let offset_ns =
                (header.started_unix_ms - common.started_unix_ms).saturating_mul(1_000_000);
            fleet.sources.push(Source {
                name,
                header,
                reader,
                offset_ns,
                moved,
                numbers: Vec::new(),
                current: 0,
                next: None,
                now_ns: offset_ns,
                end: None,
            });
            fleet.due.push(Reverse((offset_ns, index)));
        }
        Ok((common, fleet))
    }

    pub fn next_event(&mut self) -> Result<Option<Event>> {
        while self.ready.is_empty()
            && let Some(Reverse((_, index))) = self.due.pop()
        {
            let mut out = Vec::new();
            self.take(index, &mut out);
            let source = &mut self.sources[index];
            source.advance()?;
            if source.next.is_some() {
                self.due.push(Reverse((source.now_ns, index)));
            } else {
                source.numbers.iter().for_each(|&process| self.merger.forget(process));
                out.extend(source.end.is_none().then(|| {
                    let pid = source.header.target.pid;
                    Event::blind_spot(GapCode::CutRecording, format!("process {pid}: {CUT_OFF}"))
                }));
                out.extend(
                    self.due
                        .is_empty()
                        .then_some(Event::End { at_ns: source.now_ns, reason: EndReason::Stopped }),
                );
            }
            self.ready.extend(out);
        }
        Ok(self.ready.pop_front())
    }

    fn take(&mut self, index: usize, out: &mut Vec<Event>) {
        let (earlier, [source, ..]) = self.sources.split_at_mut(index) else { return };
        match source.next.take() {
            None => {
                let is_same = |other: &Source| {
                    other.header.target == source.header.target && other.next.is_some()
                };
                out.extend(
                    earlier
                        .iter()
                        .any(is_same)
                        .then(|| Event::blind_spot(GapCode::OverlappingRecordings, OVERLAP)),
                );
                source.current = if index == 0 {
                    0
                } else {
                    self.merger.introduce(source.header.target.clone(), out)
                };
                source.numbers.push(source.current);
            }
            Some(Event::Process(target)) if source.numbers.len() < MAX_PROCESSES => {
                source.numbers.push(self.merger.introduce(target, out))
            }
            Some(Event::Process(_)) => {}
            Some(Event::In { process }) => {
                source.current = *source.numbers.get(process as usize).unwrap_or(&source.numbers[0])
            }
            Some(Event::End { reason, .. }) => source.end = Some(reason),
            Some(event) => self.merger.add(source.current, event, out),
        }
    }
}
