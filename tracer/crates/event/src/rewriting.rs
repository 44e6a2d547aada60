//! Moves an event to another clock, or to another folder.

use crate::{
    Event, Nanos,
    facts::{Fact, PlaceRef},
};
use std::sync::Arc;

impl Event {
    pub fn map_times(&mut self, map: impl Fn(Nanos) -> Nanos) {
        let time = match self {
            Self::Gap { from_ns, at_ns, .. } => {
                *from_ns = map(*from_ns);
                at_ns
            }
            Self::Fact(fact) => {
                fact.requests_mut()
                    .into_iter()
                    .for_each(|request| request.at_ns = map(request.at_ns));
                match fact {
                    Fact::Added { at_ns, .. } | Fact::Ended { at_ns, .. } => at_ns,
                    Fact::Use(used) => &mut used.began_ns,
                    Fact::Crossing(_)
                    | Fact::SampledOut { .. }
                    | Fact::Exposure(_)
                    | Fact::Withdrawn { .. }
                    | Fact::Tenant { .. }
                    | Fact::Public { .. }
                    | Fact::Overwrite(_)
                    | Fact::Gathers { .. }
                    | Fact::Personal { .. }
                    | Fact::Stray { .. }
                    | Fact::Upstream(_)
                    | Fact::Issuer(_)
                    | Fact::Handle { .. }
                    | Fact::Logged { .. }
                    | Fact::Dropped { .. }
                    | Fact::Unknown => return,
                }
            }
            Self::Request(request) => &mut request.at_ns,
            Self::Call(call) => &mut call.at_ns,
            Self::Reply(reply) => &mut reply.at_ns,
            Self::Random(moment) | Self::Sample(moment) | Self::WorkerSample(moment) => {
                &mut moment.at_ns
            }
            Self::MemoryBreakdown(breakdown) => &mut breakdown.at_ns,
            Self::HeapHistogram(histogram) => &mut histogram.at_ns,
            Self::Probes { at_ns, .. }
            | Self::Cost { at_ns, .. }
            | Self::Slice { at_ns, .. }
            | Self::GcPause { at_ns, .. }
            | Self::Size { at_ns, .. }
            | Self::Bytes { at_ns, .. }
            | Self::Memory { at_ns, .. }
            | Self::Death { at_ns, .. }
            | Self::End { at_ns, .. } => at_ns,
            Self::Process(_)
            | Self::In { .. }
            | Self::Frame { .. }
            | Self::Stack { .. }
            | Self::SourceLine { .. }
            | Self::Place(_)
            | Self::Skipped { .. }
            | Self::UserHint { .. }
            | Self::Export(_)
            | Self::Checked(_)
            | Self::BlindSpot { .. }
            | Self::Unknown => return,
        };
        *time = map(*time);
    }

    /// `map` gives `None` for a file that stays.
    pub fn map_files(&mut self, map: impl Fn(&str) -> Option<Arc<str>>) {
        let replace = |file: &mut Arc<str>| *file = map(file).unwrap_or_else(|| file.clone());
        match self {
            Self::Frame { frame, .. } => replace(&mut frame.file),
            Self::SourceLine { file, .. } => replace(file),
            Self::Place(place) => replace(&mut place.file),
            Self::HeapHistogram(histogram) => histogram.files_mut().into_iter().for_each(replace),
            Self::Fact(fact) => fact
                .places_mut()
                .into_iter()
                .filter(|place| !place.file.is_empty())
                .for_each(|place| replace(&mut Arc::<PlaceRef>::make_mut(place).file)),
            Self::Process(_)
            | Self::In { .. }
            | Self::Probes { .. }
            | Self::Cost { .. }
            | Self::Request(_)
            | Self::Reply(_)
            | Self::Call(_)
            | Self::Slice { .. }
            | Self::GcPause { .. }
            | Self::Stack { .. }
            | Self::Random(_)
            | Self::Sample(_)
            | Self::WorkerSample(_)
            | Self::Size { .. }
            | Self::Bytes { .. }
            | Self::Memory { .. }
            | Self::MemoryBreakdown(_)
            | Self::Death { .. }
            | Self::Gap { .. }
            | Self::Skipped { .. }
            | Self::UserHint { .. }
            | Self::Export(_)
            | Self::Checked(_)
            | Self::BlindSpot { .. }
            | Self::End { .. }
            | Self::Unknown => {}
        }
    }
}
