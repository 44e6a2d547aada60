//! Reads each output as it goes out, and opens a case if not all of it is explained at once.

use super::{
    Lineage,
    cases::{Case, FetchedValue, OwnValue, Subject, Verdict},
    fetched::Source,
    judge::Judge,
    origins::OriginId,
    scopes::Relation,
    terms::{Piece, Term, pieces_of, term_of, values_of},
};
use crate::taint::{calls::Call, leaves::Leaf, provenance::Evidence, values::Value, waits};
use rustc_hash::FxHashSet;
use skillspy_event::{
    Nanos,
    calls::Protocol,
    exposure::Route,
    facts::{Class, RequestRef},
};
use std::{cmp::Reverse, sync::Arc};

/// A case keeps this many values of each kind, which is enough to judge it and to find its place.
const MAX_FETCHED_VALUES: usize = 16;
const MAX_OWN_VALUES: usize = 4;
/// A longer output does not wait for calls that are held back, which bounds the memory of those that do.
const MAX_EARLY_BYTES: usize = 16 << 10;

/// An output that waits for calls that came before it.
pub struct EarlyOutput {
    reader: RequestRef,
    leaves: Vec<Leaf>,
    found: Vec<Arc<str>>,
}

impl Lineage {
    /// A newly joined connection holds its first calls back, until it is clear which reply is whose.
    /// Outputs then wait for them.
    pub fn wait_for_calls(&mut self, are_calls_held: bool, now_ns: Nanos, evidence: Evidence) {
        self.are_calls_held = false;
        let is_due = |output: &mut EarlyOutput| {
            !are_calls_held || output.reader.at_ns + waits::HELD_CALLS_NS <= now_ns
        };
        while let Some(EarlyOutput { reader, leaves, found }) =
            self.early_outputs.pop_front_if(is_due)
        {
            self.on_output(&reader, &leaves, &found, evidence);
        }
        self.are_calls_held = are_calls_held;
    }

    /// `found` are the values in the output that taint tracking knows. Returns whether it seems to have
    /// a stranger's fetched data, which the heap may hold only for a moment longer.
    pub fn on_output(
        &mut self,
        reader: &RequestRef,
        output: &[Leaf],
        found: &[Arc<str>],
        evidence: Evidence,
    ) -> bool {
        let is_short =
            || output.iter().map(|leaf| leaf.text.len()).sum::<usize>() <= MAX_EARLY_BYTES;
        if self.are_calls_held && !self.early_outputs.is_full() && is_short() {
            self.early_outputs.push(EarlyOutput {
                reader: reader.clone(),
                leaves: output.to_vec(),
                found: found.to_vec(),
            });
            return false;
        }
        let Some(request) = evidence.calls.get(reader.request) else { return false };
        let (fetched, unknown) = self.fetched_in(reader, request, output, evidence);
        let verdict = self.judge(reader, request, evidence).fetched_values(&fetched, unknown);
        let was_kept = matches!(verdict, Verdict::Exposed(_, values) if !values.is_empty());
        let own = self.own_data_in(reader, request, found, evidence);
        if !fetched.is_empty() || !own.is_empty() {
            let case = Case::new(
                reader.clone(),
                request.start.at_ns,
                Subject::Output { fetched, own, unknown },
            );
            self.cases.open(case, &mut self.origins);
        }
        was_kept
    }

    /// Whether the wire or the source explains a value in an output, so that no place in the heap is to blame.
    pub fn explains(&self, value: &Value, reader: &RequestRef, evidence: Evidence) -> bool {
        let Some(request) = evidence.calls.get(reader.request) else { return false };
        if !value.is_name_or_credential() && self.literals.explain(&value.text, request) {
            return true;
        }
        let judge = self.judge(reader, request, evidence);
        if value.class == Class::Result {
            let (mut known, mut explained) = (0, 0);
            values_of(&value.text, &mut |piece| {
                let origins = self.readers_of(piece.term);
                let mut calls = origins.iter().filter_map(|id| self.origins.get(*id));
                let is_explained = calls.any(|origin| judge.is_during_request(origin))
                    || matches!(
                        judge.source(piece.term, &origins),
                        Source::Own | Source::Common | Source::Undecided(_)
                    );
                known += usize::from(!origins.is_empty());
                explained += usize::from(is_explained);
            });
            return known > 0 && explained == known;
        }
        let own = self.own_value(value, reader, request, evidence);
        let mut calls = own.origins.iter().filter_map(|id| self.origins.get(*id));
        if own.origins.is_empty() || value.class == Class::Credential {
            return false;
        }
        // Teammates may race on a variable, which the rules then tell from sharing.
        let are_teammates =
            self.scopes.relation(&reader.user, value.owner()) == Relation::Teammates;
        calls.any(|origin| judge.is_during_request(origin))
            || match judge.own_value(&own) {
                Verdict::Explained | Verdict::Learning if value.class == Class::Identity => {
                    !own.is_concurrent
                }
                Verdict::Explained | Verdict::Learning => !(are_teammates && own.is_concurrent),
                Verdict::Undecided | Verdict::OwnerUnknown => true,
                Verdict::Exposed(exposure, _) => {
                    !matches!(exposure.route, Route::Unseen | Route::Storage)
                }
            }
    }

    fn judge<'a>(
        &'a self,
        reader: &'a RequestRef,
        request: &Call,
        evidence: Evidence<'a>,
    ) -> Judge<'a> {
        let Evidence { calls, values, .. } = evidence;
        Judge { lineage: self, calls, values, reader, began_ns: request.start.at_ns }
    }

    fn readers_of(&self, term: Term) -> Vec<OriginId> {
        self.origins.readers(term).map(|(id, _)| id).collect()
    }

    /// The fetched values that are not explained at once, and the count of telling values from nowhere.
    fn fetched_in(
        &mut self,
        reader: &RequestRef,
        request: &Call,
        output: &[Leaf],
        evidence: Evidence,
    ) -> (Vec<FetchedValue>, usize) {
        if self.origins.is_empty() {
            return (Vec::new(), 0);
        }
        let (mut terms, mut pieces, mut unknown) = (FxHashSet::default(), Vec::new(), 0);
        for leaf in output {
            pieces_of(&leaf.text, &mut |piece| {
                let is_sent = || {
                    self.inputs.has_sent(&reader.user, piece.term) || request.has_sent(piece.text)
                };
                if !self.origins.has(piece.term) {
                    unknown += usize::from(piece.is_telling && leaf.name.is_some() && !is_sent());
                } else if terms.insert(piece.term) && !is_sent() {
                    pieces.push(piece);
                }
            });
        }
        self.linker.on_output(reader.request, &terms);
        for &term in &terms {
            self.origins.touch(term);
        }

        let judge = self.judge(reader, request, evidence);
        let (mut common, mut doubtful, mut old) = (Vec::new(), Vec::new(), Vec::new());
        for piece in pieces {
            // Own data is judged as such.
            if evidence.values.get(piece.text).is_some_and(Value::is_own_data) {
                continue;
            }
            let origins = self.readers_of(piece.term);
            let rank = match judge.source(piece.term, &origins) {
                Source::Common => {
                    common.push(piece.term);
                    continue;
                }
                // Only a cache has returned it, from an entry that is older than the trace.
                Source::Unknown | Source::ForeignLater(..) => {
                    old.push((piece, origins));
                    continue;
                }
                Source::Own => continue,
                Source::Unscoped(origin) if !self.privacy.is_learning(origin) => continue,
                Source::Unscoped(_) => 0,
                Source::Undecided(_) => 1,
                Source::Foreign(..) => 2,
            };
            doubtful.push((rank, piece, origins));
        }
        doubtful.sort_by_key(|(rank, piece, _)| Reverse((*rank, piece.is_telling)));
        old.sort_by_key(|(piece, _)| !piece.is_telling);
        let room = MAX_FETCHED_VALUES.saturating_sub(doubtful.len()).min(old.len());
        unknown += old.drain(room..).filter(|(piece, _)| piece.is_telling).count();
        // Both counts shrink alike, so that a large leak still outweighs what is unknown.
        let unknown = unknown * MAX_FETCHED_VALUES / doubtful.len().max(MAX_FETCHED_VALUES);
        let kept = doubtful.into_iter().take(MAX_FETCHED_VALUES);
        let kept = kept.filter(|(_, piece, _)| !self.literals.explain(piece.text, request));
        let mut fetched: Vec<FetchedValue> = kept
            .map(|(_, piece, origins)| self.fetched_value(piece, origins, reader, evidence))
            .collect();
        fetched.extend(old.into_iter().map(|(piece, origins)| FetchedValue {
            is_from_old_entry: true,
            ..self.fetched_value(piece, origins, reader, evidence)
        }));
        for term in common {
            self.origins.note_common(term);
        }
        (fetched, unknown)
    }

    fn fetched_value(
        &self,
        piece: Piece,
        origins: Vec<OriginId>,
        reader: &RequestRef,
        evidence: Evidence,
    ) -> FetchedValue {
        let first_call = origins
            .iter()
            .filter_map(|id| self.origins.get(*id))
            .min_by_key(|origin| origin.start_ns);
        // An HTTP server may only echo what this one has made.
        let is_echo = first_call.is_some_and(|origin| {
            let shown = evidence.values.get(piece.text).map(|value| &value.first);
            origin.protocol == Protocol::Http
                && shown
                    .is_some_and(|shown| shown.user == reader.user && shown.at_ns < origin.start_ns)
        });
        let predates = is_echo || evidence.state.had_at_attach(piece.text);
        FetchedValue {
            term: piece.term,
            text: piece.text.into(),
            is_telling: piece.is_telling,
            predates,
            is_from_old_entry: false,
            origins,
        }
    }

    fn own_data_in(
        &self,
        reader: &RequestRef,
        request: &Call,
        found: &[Arc<str>],
        evidence: Evidence,
    ) -> Vec<OwnValue> {
        let found = || found.iter().filter_map(|text| evidence.values.get(text));
        let is_foreign = |value: &&Value| value.class.is_own() && value.is_foreign_to(&reader.user);
        // A directory lists others beside the caller, and a leak shows one in the caller's place.
        let is_only_name = |value: &Value| {
            found().all(|other| !other.is_user_name() || other.owner() == value.owner())
        };
        let is_unexplained = |value: &&Value| match value.class {
            Class::Credential => true,
            _ if evidence.state.had_at_attach(&value.text)
                && !self.origins.has(term_of(&value.text)) =>
            {
                false
            }
            Class::Identity => is_only_name(value),
            Class::Sent | Class::Result => !self.literals.explain(&value.text, request),
        };
        let mut foreign: Vec<&Value> = found().filter(is_foreign).collect();
        foreign.sort_by_key(|value| {
            let is_teammates =
                self.scopes.relation(&reader.user, value.owner()) == Relation::Teammates;
            Reverse((
                value.class == Class::Credential,
                !is_teammates,
                value.class,
                value.latest.at_ns,
            ))
        });
        // Each owner's first value comes before anyone's second, so that all owners are named.
        let mut owners = FxHashSet::default();
        let (firsts, others): (Vec<&Value>, Vec<&Value>) =
            foreign.into_iter().partition(|value| owners.insert((value.owner(), value.class)));
        let limit = firsts.len().clamp(MAX_OWN_VALUES, MAX_FETCHED_VALUES);
        // The limit comes first too, since a search of the literals is slow.
        let all = firsts.into_iter().chain(others).take(MAX_FETCHED_VALUES);
        let kept = all.filter(is_unexplained).take(limit);
        kept.map(|value| self.own_value(value, reader, request, evidence)).collect()
    }

    fn own_value(
        &self,
        value: &Value,
        reader: &RequestRef,
        request: &Call,
        evidence: Evidence,
    ) -> OwnValue {
        let supplier = evidence.calls.get(value.latest.request);
        // A name comes with every request, so any that overlaps may have supplied it.
        let concurrent = match value.class {
            Class::Sent => supplier.filter(|supplier| supplier.is_concurrent_with(request)),
            _ => (evidence.calls.during(request.start.at_ns, reader.at_ns))
                .find(|other| other.user() == value.owner() && other.tool() == request.tool()),
        };
        let has_written_file = supplier.is_some_and(|supplier| {
            let until_ns =
                supplier.end_ns.unwrap_or(reader.at_ns).saturating_add(waits::WRITE_AFTER_REPLY_NS);
            self.has_file_write(supplier.start.at_ns, until_ns)
        });
        let term = term_of(&value.text);
        OwnValue {
            id: value.id,
            term,
            text: value.text.clone(),
            class: value.class,
            writer: concurrent.map_or(&value.latest, |call| &call.start).clone(),
            sent_ns: value.first.at_ns,
            argument: value.argument,
            is_concurrent: concurrent.is_some(),
            is_stored: value.is_stored_outside || (has_written_file && concurrent.is_none()),
            origins: self.readers_of(term),
        }
    }
}
