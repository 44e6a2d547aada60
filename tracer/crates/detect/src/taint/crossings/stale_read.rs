//! Crossings that only a watchpoint shows, since their values are no user's own.

use super::{MAX_VALUES, PendingLeaks};
use crate::taint::{
    accesses::AttributedAccess,
    calls::{Call, Calls},
    leaves::{Leaf, is_distinctive},
    lineage::Lineage,
    sampling::Clue,
    values::contains,
};
use skillspy_event::facts::{
    self, Basis, Class, Crossing, Fact, Holder, Privacy, RequestRef, Shape, Sink,
};
use tracing::debug;

impl PendingLeaks {
    /// A result out of a shared catalogue is no one's own, so only a watchpoint shows that one user's
    /// request left it behind and another's sent it out.
    pub fn notice_stale_read(
        &mut self,
        reader: &RequestRef,
        reply: &[Leaf],
        calls: &Calls,
        lineage: &Lineage,
    ) -> Option<Fact> {
        let call = calls.get(reader.request)?;
        let (read, write) = call.accesses.iter().find_map(|read| {
            let write = read.written_by.as_ref().filter(|write| write.user != reader.user)?;
            went_into_reply(read, call, reply, lineage).then_some((read, write))
        })?;
        let Some(writer) = calls.get(write.request) else {
            debug!(
                request = reader.request,
                writer = write.request,
                "a stale read is not reported: the writer's request is forgotten"
            );
            return None;
        };
        let (sink, class) = (Sink::Reply, Class::Result);
        let count = self.sampler.admit(reader, sink, class, Clue::StaleRead, self.waiting.len())?;
        let holder = Holder {
            place: read.place.reference.clone(),
            shape: Shape::Slot,
            basis: Basis::Witnessed,
            class,
            value: 0,
            covers: 1,
            order: 0,
            write: write.clone(),
            read: Some(read.by.clone()),
            overwritten: None,
            is_concurrent: writer.is_concurrent_with(call),
            was_writer_in_flight: writer.end_ns.is_none(),
            depends_on_request: writer.has_other_arguments_than(call),
            privacy: Privacy::Unknown,
        };
        Some(Fact::Crossing(Box::new(Crossing {
            reader: reader.clone(),
            writer: write.clone(),
            sink,
            class,
            value: 0,
            shown: None,
            count,
            is_reader_sure: true,
            names_writer_alone: false,
            writer_called_last: false,
            predates: false,
            misrouted: None,
            holders: vec![holder],
            lineage: Some(facts::Lineage::default()),
        })))
    }
}

/// Whether the reply has a line of what was read that the request did not bring itself.
fn went_into_reply(
    read: &AttributedAccess,
    call: &Call,
    reply: &[Leaf],
    lineage: &Lineage,
) -> bool {
    let lines = read.text.lines().filter(|line| is_distinctive(line) && !call.has_sent(line));
    lines.take(MAX_VALUES).any(|line| {
        reply.iter().any(|leaf| contains(&leaf.text, line)) && !lineage.is_literal(line, call)
    })
}
