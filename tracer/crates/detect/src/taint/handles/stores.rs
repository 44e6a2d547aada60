//! Ties handles to the state behind them, by the entries that come and change.

use super::candidates::MIN_UNNAMED_BYTES;
use crate::taint::TaintTracker;
use skillspy_event::{
    Nanos,
    facts::{Carrier, Class, RequestRef},
};
use skillspy_observation::Form;
use std::sync::Arc;

/// An entry may be made this long after the reply that issued its handle.
const AFTERMATH_NS: Nanos = 200_000_000;
/// Among an entry's values, only a handle this long is surely itself.
const UNMISTAKABLE_BYTES: usize = 10;
/// An entry was read within this long before the time of its sighting.
const READING_NS: Nanos = 500_000;
const MAX_HANDLES_PER_ENTRY: usize = 16;

impl TaintTracker {
    /// Takes the number of an entry in the mirror.
    pub(in crate::taint) fn tie_handles(&mut self, number: u64) -> Option<()> {
        let state_entry = &self.shadow_state.get(number)?.state_entry;
        let in_key: Option<Arc<str>> = self.handles.any_in(&state_entry.key).next();
        let in_text =
            self.handles.any_in(&state_entry.text).filter(|text| text.len() >= UNMISTAKABLE_BYTES);
        for text in in_text.take(MAX_HANDLES_PER_ENTRY).collect::<Vec<_>>() {
            let handle = self.handles.table.get(&text)?;
            let is_born_with_it = |(_, issued): &&(u32, RequestRef)| {
                let since_ns = state_entry.since_ns.filter(|&since_ns| since_ns <= issued.at_ns);
                (state_entry.form == Form::Keyed
                    || (state_entry.form == Form::List && state_entry.site.is_own))
                    && state_entry.at_ns >= handle.made_from_ns
                    && since_ns.is_some()
            };
            if let Some((issuer, _)) = handle.origin.as_ref().filter(is_born_with_it) {
                self.handles.issuers.get(*issuer)?.issuer.is_remembered = true;
            }
        }

        // An id out of a catalogue may pass for issued until the catalogue has been read.
        let text = in_key.filter(|text| {
            text.len() < MIN_UNNAMED_BYTES || !self.shadow_state.had_at_attach(text)
        })?;
        // Under its user's name, an id means nothing to anyone else.
        let names = self.values.find(&state_entry.key).into_iter();
        if names
            .filter(|value| value.class == Class::Identity && !value.is_public)
            .any(|name| !text.contains(&*name.text))
        {
            return None;
        }
        // A small number may be a key anywhere by chance.
        let issuer = self.handles.table.get(&text)?.origin.as_ref().map(|(issuer, _)| *issuer);
        let store = issuer.and_then(|issuer| self.handles.issuers.store_of(issuer));
        if text.len() < MIN_UNNAMED_BYTES
            && store.is_some_and(|store| *store != state_entry.site.spot)
            && state_entry.form == Form::Keyed
        {
            return None;
        }
        let (since_ns, at_ns, is_new_key) =
            (state_entry.since_ns?, state_entry.at_ns, state_entry.is_new_key);
        let (site, is_clock) = (
            state_entry.site.clone(),
            state_entry.text.len() == 13 && state_entry.text.parse::<u64>().is_ok(),
        );
        let handle = self.handles.table.get(&text)?;
        let calls: Vec<_> =
            handle.recent_calls.iter().filter_map(|&request| self.calls.get(request)).collect();
        let mut causes = calls.iter().filter(|call| call.overlaps(since_ns, at_ns));
        let (cause, is_sole_cause) = (causes.next(), causes.next().is_none());

        let Some((issuer, issued)) = handle.origin.clone() else {
            let first = cause
                .filter(|call| is_new_key && (call.accepted || call.end_ns.is_none()))?
                .party
                .clone();
            let issuer = self.adopt(&text, &first, Carrier::Reply)?;
            self.handles.issuers.get(issuer)?.issuer.store.get_or_insert(site.spot.clone());
            return Some(());
        };
        let is_birth =
            is_new_key && at_ns >= handle.made_from_ns && since_ns <= issued.at_ns + AFTERMATH_NS;
        let changer = cause
            .filter(|call| is_sole_cause && call.accepted && call.party.request != issued.request);
        let is_at_rest =
            !calls.iter().any(|call| call.overlaps(at_ns.saturating_sub(READING_NS), at_ns));
        let done = calls.iter().filter(|call| {
            call.accepted && call.party.request != issued.request && call.party.at_ns < at_ns
        });
        let mut steps: Vec<&Arc<str>> = done.map(|call| &call.party.tool).collect();
        steps.dedup();
        let kind = self.handles.issuers.get(issuer)?;
        if is_at_rest && site.is_own && !is_clock && kind.issuer.carrier == Carrier::Reply {
            kind.stages.add(site.id, &steps, state_entry.traits);
        }
        if is_birth && changer.is_none() && (site.is_own || text.len() >= UNMISTAKABLE_BYTES) {
            kind.offer_store(&site);
        }
        // A transport's own entry changes with every call.
        let is_plumbing = kind.issuer.carrier == Carrier::Transport
            && kind.issuer.store.as_ref().is_none_or(|store| *store == site.spot);
        if let Some(call) = changer.filter(|_| !is_plumbing && !is_clock) {
            kind.on_change(&call.party.tool);
        }
        Some(())
    }
}
