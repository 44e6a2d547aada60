//! Lineage: decides from the wire alone whether private data reached the wrong user. `docs/lineage.md`
//! explains the method.
//!
//! Calls come in through `fetches`, and outputs through `outputs`. What is not explained at once
//! becomes a case, which `judge` decides, again and again, by the scopes that have been learnt.

mod affinity;
mod cases;
mod connections;
mod dimensions;
mod fetched;
mod fetches;
mod inputs;
mod judge;
mod linking;
mod literals;
mod origins;
mod outbound;
mod outputs;
mod own_data;
mod privacy;
mod scopes;
mod tenants;
mod terms;
mod waiters;

pub use cases::Lead;
pub use outbound::is_tenant_name;

use super::{
    calls::{Call, Calls},
    leaves::{Leaf, MIN_VALUE_BYTES, leaves},
    values::Values,
    waits::{self, MILLISECOND},
};
use crate::wire::{
    Traffic, Unit,
    databases::DatabaseCall,
    users::{Envelope, Source, jwt_payload},
};
use cases::Cases;
use connections::Connections;
use inputs::Inputs;
use linking::Linker;
use literals::Literals;
use origins::{BearerKind, Origin, Origins};
use outbound::{Audience, Outbound, Position};
use scopes::Scopes;
use skillspy_event::{
    Nanos, Seq,
    bounded::{BoundedMap, BoundedQueue},
    calls::{Protocol, UpstreamTiming},
    facts::{Class, Fact, Privacy, RequestRef},
    fingerprint::Fingerprinter,
    gaps::Dropped,
    names::Name,
};
use skillspy_observation::identity::FieldKind;
use tenants::Tenants;

const MAX_OPEN_CALLS: usize = 4096;
const MAX_EARLY_OUTPUTS: usize = 512;
const MAX_FILE_WRITES: usize = 4096;
const MAX_CREDENTIALS: usize = 1 << 14;
/// Calls are linked and cases are judged this often.
const PASS_INTERVAL_NS: Nanos = 100 * MILLISECOND;
/// Learning reads every tally, so it rests this long for each. That keeps it near 1% of a core.
const REST_PER_TALLY_NS: Nanos = 20_000;

#[derive(Default)]
pub struct Lineage {
    // What is known.
    origins: Origins,
    inputs: Inputs,
    literals: Literals,
    scopes: Scopes,
    privacy: privacy::Privacy,
    connections: Connections,
    file_writes: BoundedQueue<Nanos, MAX_FILE_WRITES>,
    /// The hashes of the tokens whose claims are among the inputs.
    read_tokens: BoundedMap<u64, (), MAX_CREDENTIALS>,

    // What waits.
    open: BoundedMap<Unit, Outbound, MAX_OPEN_CALLS>,
    early_outputs: BoundedQueue<outputs::EarlyOutput, MAX_EARLY_OUTPUTS>,
    are_calls_held: bool,
    linker: Linker,
    cases: Cases,

    next_pass_ns: Nanos,
    next_learning_ns: Nanos,
    waiters: waiters::Waiters,
    timings: Vec<UpstreamTiming>,
}

impl Lineage {
    pub fn new(tenant_from: Vec<Source>) -> Self {
        let scopes = Scopes { tenants: Tenants::new(tenant_from), ..Scopes::default() };
        Self { scopes, ..Self::default() }
    }

    /// Takes the strings of the application's source, a line each.
    pub fn learn_literals(&mut self, literals: &str) {
        self.literals.learn(literals);
    }

    /// Takes what a request says beside its arguments.
    pub fn on_request(
        &mut self,
        start: &RequestRef,
        envelope: &Envelope,
        fingerprinter: &Fingerprinter,
    ) {
        self.cases.facts.extend(self.scopes.tenants.read_claim(
            &start.user,
            envelope,
            fingerprinter,
        ));
        if self.origins.is_empty() {
            return;
        }
        for (field, value) in
            envelope.fields.iter().filter(|(field, _)| field.place != FieldKind::Arg)
        {
            if !Name::of(&field.name).is_per_request() && value.len() >= MIN_VALUE_BYTES {
                let hash = terms::term_of(value) ^ terms::term_of(&start.user);
                if self.read_tokens.refresh(&hash).is_none() {
                    self.read_tokens.insert(hash, ());
                    self.inputs
                        .add(&start.user, &jwt_payload(value).unwrap_or_else(|| value.to_string()));
                }
            }
        }
    }

    /// Takes a user's input, after taint tracking has learnt its values.
    pub fn on_input(&mut self, by: &RequestRef, input: &[Leaf], values: &mut Values) {
        for leaf in input {
            if !self.origins.is_empty() {
                self.inputs.add(&by.user, &leaf.text);
            }
            let Some(name) = &leaf.name else { continue };
            for text in leaf.values() {
                let Some(value) = values.get_mut(text) else { continue };
                let is_theirs =
                    value.class == Class::Sent && !value.is_public && *value.owner() == by.user;
                let argument = self.inputs.count(&by.tool, name, !is_theirs);
                // A word of a sentence is no id, whatever its argument is named.
                if is_theirs
                    && (text.len() == leaf.text.len() && !text.contains(' ')
                        || !terms::is_distinctive(text))
                {
                    value.argument.get_or_insert(argument);
                }
            }
        }
    }

    /// A request has been answered without an error, so its tool exists.
    pub fn on_accepted(&mut self, request: &Call) {
        self.literals.learn_tool(request.tool());
    }

    pub fn on_file_write(&mut self, at_ns: Nanos) {
        if self.file_writes.back().is_none_or(|last_ns| last_ns + MILLISECOND <= at_ns) {
            self.file_writes.push(at_ns);
        }
    }

    /// `context` gives the request that the main thread works for.
    pub fn on_http(
        &mut self,
        traffic: &Traffic,
        context: Option<Seq>,
        at_ns: Nanos,
        values: &mut Values,
        calls: &Calls,
    ) {
        match traffic {
            Traffic::Arrived { unit, head: Some(head), text, at_ns } => {
                let body = text.as_deref().unwrap_or_default();
                self.open.insert(*unit, Outbound::of_request(head, body, context, *at_ns));
            }
            Traffic::Responding { unit, head } => {
                if let Some(call) = self.open.get_mut(unit) {
                    call.on_response(head);
                }
            }
            Traffic::Sent { unit: Some(unit), text: Ok(text) } => {
                let Some(call) = self.open.get_mut(unit) else { return };
                call.reply.extend(leaves(text));
                // The server may pass an event on before the stream has ended.
                if call.is_streamed {
                    let part = call.take_part(at_ns);
                    self.add_call(part, None, values, calls);
                }
            }
            Traffic::Ended { unit, .. } => {
                if let Some(call) = self.open.remove(unit) {
                    self.add_call(Outbound { end_ns: at_ns, ..call }, None, values, calls);
                }
            }
            _ => {}
        }
    }

    pub fn on_database_call(&mut self, call: &DatabaseCall, values: &mut Values, calls: &Calls) {
        let mut outbound = Outbound::of_database(call);
        let used = self.connections.apply(call, &mut outbound, calls);
        self.add_call(outbound, Some(used), values, calls);
    }

    /// Everything up to `now_ns` has been seen. If `is_last`, no traffic follows.
    pub fn advance(&mut self, now_ns: Nanos, is_last: bool, values: &mut Values, calls: &Calls) {
        if now_ns < self.next_pass_ns && !is_last {
            return;
        }
        self.next_pass_ns = now_ns.saturating_add(PASS_INTERVAL_NS);
        let until_ns = if is_last { Nanos::MAX } else { now_ns };
        for call in self.linker.take_due(until_ns, calls) {
            self.link(call, values, calls);
        }
        let Scopes { dimensions, tenants } = &mut self.scopes;
        if until_ns >= self.next_learning_ns && dimensions.learn() {
            self.next_learning_ns =
                now_ns.saturating_add(REST_PER_TALLY_NS * dimensions.size() as Nanos);
            tenants.report_learnt(dimensions.tenants(), &mut self.cases.facts);
        }
        let until_ns =
            if is_last { Nanos::MAX } else { now_ns.saturating_sub(waits::FIRST_VERDICT_NS) };
        for case in self.cases.take_due(until_ns) {
            let verdict = judge::judge(&case, self, values, calls);
            self.cases.settle(case, verdict, now_ns, &mut self.origins);
        }
    }

    /// Some traffic was missed, in which anyone may have fetched anything. The scopes still hold.
    pub fn start_over(&mut self, values: &mut Values, calls: &Calls) {
        for call in self.linker.take_due(Nanos::MAX, calls) {
            self.link(call, values, calls);
        }
        self.cases.close_all(&mut self.origins);
        self.origins = Origins::default();
        self.connections = Connections::default();
        self.open.clear();
        self.early_outputs.clear();
    }

    /// What the HTTP call that returned a value said of it, for a value that no scope decides.
    pub fn privacy_of(&self, text: &str) -> Option<Privacy> {
        let origin = self.origin_of(text, |origin| origin.protocol == Protocol::Http)?;
        let has_users_credential =
            origin.bearers.iter().any(|bearer| bearer.kind == BearerKind::Credential);
        // What is private to the service's own credential is the same for all its users.
        let is_services = !has_users_credential
            && origin.slots.iter().any(|slot| slot.position == Position::Credential);
        Some(match origin.audience {
            Audience::Private if !is_services => Privacy::SaidByUpstream,
            Audience::Unsaid if has_users_credential => Privacy::FetchedWithCredential,
            _ => Privacy::Unknown,
        })
    }

    pub fn are_teammates(&self, user: &str, other: &str) -> bool {
        self.scopes.relation(user, other) == scopes::Relation::Teammates
    }

    pub fn was_fetched(&self, text: &str) -> bool {
        self.origin_of(text, |_| true).is_some()
    }

    /// Whether the source or a tool's name explains a text, whoever gets it.
    pub fn is_literal(&self, text: &str, request: &Call) -> bool {
        self.literals.explain(text, request)
    }

    pub fn take_facts(&mut self) -> Vec<Fact> {
        std::mem::take(&mut self.cases.facts)
    }

    pub fn take_leads(&mut self) -> Vec<Lead> {
        std::mem::take(&mut self.cases.leads)
    }

    pub fn take_timings(&mut self) -> Vec<UpstreamTiming> {
        std::mem::take(&mut self.timings)
    }

    pub fn take_dropped(&mut self) -> [(Dropped, u64); 4] {
        [
            (Dropped::Values, self.origins.take_evicted()),
            (Dropped::OpenUpstreamCalls, self.open.take_dropped()),
            (Dropped::Facts, self.cases.take_dropped()),
            (Dropped::UndecidedOutputs, self.cases.take_undecided()),
        ]
    }

    fn origin_of(&self, text: &str, fits: impl Fn(&Origin) -> bool) -> Option<&Origin> {
        let mut found = None;
        if !self.origins.is_empty() {
            terms::values_of(text, &mut |piece| {
                found = found.or_else(|| {
                    self.origins
                        .readers(piece.term)
                        .map(|found| found.1)
                        .find(|origin| fits(origin))
                });
            });
        }
        found
    }

    fn has_file_write(&self, from_ns: Nanos, to_ns: Nanos) -> bool {
        let first = self.file_writes.partition_point(|&at_ns| at_ns < from_ns);
        self.file_writes.get(first).is_some_and(|&at_ns| at_ns <= to_ns)
    }
}
