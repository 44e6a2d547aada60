//! Investigates a crossing that has waited for the polls: where its values were held, and how they got out.

use super::{PendingLeak, PendingLeaks, is_significant};
use crate::taint::{
    calls::Call,
    heap_search::Search,
    lineage::Lineage,
    provenance::{self, Evidence},
    suspects::Suspects,
    values::{Value, Values},
};
use skillspy_event::{
    facts::{self, Basis, Class, Crossing, Fact, Misrouting},
    redact::looks_generated,
};
use skillspy_observation::Suspicion;
use std::sync::Arc;
use tracing::debug;

impl PendingLeaks {
    /// Looks for where the values were held. If `is_cut_short`, the trace ended during the wait.
    pub fn settle(
        &mut self,
        leak: PendingLeak,
        is_cut_short: bool,
        evidence: Evidence,
        lineage: &Lineage,
        suspects: &mut Suspects,
    ) -> Option<Settled> {
        let request = leak.reader.request;
        let Some(reader) = evidence.calls.get(request) else {
            debug!(request, "a crossing is not reported: its request is forgotten");
            return None;
        };
        let Some(lead) = leak.values.first().and_then(|text| evidence.values.get(text)) else {
            debug!(
                request,
                "a crossing is not reported: its values are now explained or forgotten"
            );
            return None;
        };
        let found = provenance::search(&leak, reader, lead.owner(), evidence);
        let predates = found.predating.contains(&lead.text);

        for (place, holder) in &found.holders {
            if holder.basis > Basis::Initial {
                suspects.raise(place, Suspicion::HeldWhatCrossed, leak.reader.at_ns);
                if holder.read.is_some() && holder.class.is_own() {
                    suspects.note_catch(place.id);
                }
            }
        }
        if !found.holders.is_empty() {
            self.placed_tools.try_get_or_insert_with(leak.reader.tool.clone(), || ());
        } else if predates {
            debug!(request, value = lead.id, "a crossing has no place: its value predates attach");
        } else {
            let is_state_incomplete = evidence.state.is_incomplete();
            debug!(request, value = lead.id, is_state_incomplete, "a crossing has no holder");
            if lead.class.is_own() && is_significant(lead.class, leak.names_writer_alone) {
                suspects.note_unplaced_crossing(leak.reader.at_ns);
            }
            // Lineage decides what a call has returned, with or without a place. A result that the reader's
            // own call would give anyway, or that is plain text, is most likely static.
            let is_generated_result = || {
                let writer = evidence.calls.get(lead.first.request);
                looks_generated(&lead.text)
                    && !lead.text.contains([' ', '/'])
                    && writer.is_none_or(|writer| writer.tool() != reader.tool())
            };
            let could_be_leak = !lineage.was_fetched(&lead.text)
                && !lineage.are_teammates(reader.user(), lead.owner())
                && match lead.class {
                    Class::Result => is_generated_result(),
                    Class::Identity => leak.names_writer_alone,
                    Class::Sent | Class::Credential => true,
                };
            if is_state_incomplete {
                self.unplaced += u64::from(could_be_leak);
            } else if let Some(unplaced) = &mut self.unplaced_before_survey {
                *unplaced += u64::from(could_be_leak);
            }
        }

        // Once the trace has ended, a request with no reply may only be slow. A result is too weak then.
        let can_be_misrouted = lead.class.is_own() || !is_cut_short;
        let last_call = evidence.calls.last_overtaking(reader, leak.reader.at_ns);
        let crossing = Crossing {
            misrouted: if can_be_misrouted { misrouting(&leak, reader, evidence) } else { None },
            reader: leak.reader,
            writer: lead.latest.clone(),
            sink: leak.sink,
            class: lead.class,
            value: lead.id,
            shown: self.keep_values.then(|| lead.text.to_string()),
            count: leak.count,
            is_reader_sure: leak.is_reader_sure,
            names_writer_alone: leak.names_writer_alone,
            writer_called_last: last_call.is_some_and(|call| call.user() == lead.owner()),
            predates,
            holders: found.holders.into_iter().map(|(_, holder)| holder).collect(),
            lineage: Some(facts::Lineage {
                was_fetched: lineage.was_fetched(&lead.text),
                is_off_heap: leak.search == Search::FoundNothing,
            }),
        };
        Some(Settled { crossing, values: leak.values, predating: found.predating })
    }
}

/// A crossing whose investigation is done.
pub struct Settled {
    crossing: Crossing,
    values: Vec<Arc<str>>,
    predating: Vec<Arc<str>>,
}

impl Settled {
    /// Updates the values, and returns the fact unless the crossing is harmless.
    pub fn report(self, values: &mut Values) -> Option<Fact> {
        for text in &self.values {
            values.note_crossed(text, self.predating.contains(text));
        }
        let crossing = self.crossing;
        if !crossing.class.is_own() && crossing.holders.is_empty() && crossing.misrouted.is_none() {
            debug!(
                request = crossing.reader.request,
                value = crossing.value,
                "a crossing is not reported: only a result crossed, and no place held it"
            );
            return None;
        }
        Some(Fact::Crossing(Box::new(crossing)))
    }
}

/// Whether the reader got the reply of the request with the same id, and through which table.
fn misrouting(leak: &PendingLeak, reader: &Call, evidence: Evidence) -> Option<Misrouting> {
    let other = evidence.calls.get(leak.id_collision?)?;
    let is_swapped =
        reader.got_data_of.is_some() && other.got_data_of.as_ref() == Some(reader.user());
    // A request that is merely slow has no reply yet either, so it must also have supplied the value.
    let came_with_other = |value: &Value| {
        value.latest.request == other.seq()
            || (value.class == Class::Identity && value.latest.request > other.seq())
    };
    let mut values = leak.values.iter().filter_map(|text| evidence.values.get(text));
    let is_reply_lost = !other.got_reply && values.any(came_with_other);
    if !is_reply_lost && !is_swapped {
        debug!(
            request = reader.seq(),
            other = other.seq(),
            "a crossing is not put down to equal ids: no reply was lost or swapped"
        );
        return None;
    }
    let table = evidence
        .state
        .entries()
        .filter(|entry| {
            entry.key == reader.rpc_id
                && !entry.text.is_empty()
                && !entry.is_initial()
                && entry.overlaps(reader.start.at_ns, leak.reader.at_ns)
        })
        .min_by_key(|entry| (entry.is_new_key, entry.text.len()));
    Some(Misrouting { through: table.map(|entry| entry.place.reference.clone()) })
}
