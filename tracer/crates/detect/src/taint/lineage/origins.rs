//! The calls that values came from, and the index from each value to them.

use super::{
    outbound::{Audience, Naming, Position},
    terms::Term,
};
use crate::taint::waits::{SECOND, UNUSED_NS};
use skillspy_event::{
    Nanos, Seq,
    bounded::{BoundedMap, BoundedQueue},
    calls::Protocol,
    facts::RequestRef,
    gaps::VALUE_AGE_SECONDS,
};
use std::sync::Arc;

const MAX_ORIGINS: usize = 1 << 16;
const MAX_TERMS: usize = 1 << 18;
const MAX_FIELDS: usize = 1 << 12;
const MAX_RECENT: usize = 1 << 12;
/// Enough for a write, a cache, and calls under two scopes.
const ORIGINS_PER_TERM: usize = 4;
/// A field holds common words once this many of its values, and one in so many, came under several scopes.
const MIN_COMMON_VALUES: u32 = 2;
const VALUES_PER_COMMON_VALUE: u32 = 20;

/// Calls are numbered from 1.
pub type OriginId = u32;

/// A slot without its plaintext.
#[derive(Clone, Copy)]
pub struct HashedSlot {
    pub id: u64,
    pub value: Term,
    pub position: Position,
    pub naming: Naming,
    /// The request's arguments gave it, so it says nothing of who asked.
    pub is_argument: bool,
    /// It is short enough to equal an unrelated value.
    pub is_small: bool,
}

/// A user's or a tenant's own name or credential, in the slot with this index.
pub struct Bearer {
    pub slot: usize,
    pub user: Arc<str>,
    pub kind: BearerKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BearerKind {
    Credential,
    Name,
    /// The name of the user's tenant.
    Tenant,
}

/// What is kept of a call.
pub struct Origin {
    pub protocol: Protocol,
    pub shape: Arc<str>,
    pub statement: u64,
    /// The same for calls of one statement whose slots differ only by arguments.
    pub key: u64,
    pub start_ns: Nanos,
    pub end_ns: Nanos,
    pub context: Option<Seq>,
    /// The request that it was made for, once that is known.
    pub request: Option<RequestRef>,
    /// No other user's request was open between that one's start and the call, so no race chose its scope.
    pub is_alone: bool,
    pub slots: Vec<HashedSlot>,
    /// As in `connections::Use`.
    pub has_unknown_setting: bool,
    pub bearers: Vec<Bearer>,
    pub audience: Audience,
    /// How many values it returned, and whether only a sample of them is followed.
    pub values: usize,
    pub is_sampled: bool,
}

/// A call that had a value.
#[derive(Clone, Copy, Default)]
struct Mention {
    origin: OriginId,
    /// The call stored the value, where others returned it.
    is_write: bool,
}

struct Fetched {
    mentions: [Mention; ORIGINS_PER_TERM],
    field: u64,
    /// Calls under unrelated scopes have returned it.
    is_common: bool,
}

struct Kept {
    origin: Origin,
    /// One for each mention, and one until it is linked.
    references: u32,
}

#[derive(Default)]
struct Field {
    values: u32,
    common_values: u32,
}

#[derive(Default)]
pub struct Origins {
    last_id: OriginId,
    now_ns: Nanos,
    kept: BoundedMap<OriginId, Kept, MAX_ORIGINS>,
    terms: BoundedMap<Term, Fetched, MAX_TERMS>,
    /// The columns and the fields of replies.
    fields: BoundedMap<u64, Field, MAX_FIELDS>,
    /// The key and the start of each of the latest calls.
    recent: BoundedQueue<(u64, Nanos), MAX_RECENT>,
    evicted: u64,
}

impl Origin {
    /// A cache only repeats what it was given, so it makes no value public.
    pub fn is_cache(&self) -> bool {
        self.protocol == Protocol::Redis
    }

    /// Whether it ran wholly between the two times.
    pub fn is_within(&self, from_ns: Nanos, to_ns: Nanos) -> bool {
        from_ns <= self.start_ns && self.end_ns <= to_ns
    }
}

impl Origins {
    pub fn is_empty(&self) -> bool {
        self.last_id == 0
    }

    /// The origin stays until `release` is called for it, and for as long as a value leads to it.
    pub fn add(&mut self, origin: Origin) -> OriginId {
        self.last_id = self.last_id.checked_add(1).unwrap_or(1);
        self.now_ns = self.now_ns.max(origin.end_ns);
        self.recent.push((origin.key, origin.start_ns));
        if let Some(oldest) = self.kept.insert(self.last_id, Kept { origin, references: 1 }) {
            self.count_eviction(&oldest.origin);
        }
        while self.kept.len() > MAX_ORIGINS / 2
            && let Some((&id, oldest)) = self.kept.front()
            && oldest.origin.end_ns + UNUSED_NS < self.now_ns
        {
            self.kept.remove(&id);
        }
        if self.kept.len() >= MAX_ORIGINS / 2 {
            self.forget_values_without_calls();
        }
        self.last_id
    }

    pub fn get(&self, id: OriginId) -> Option<&Origin> {
        self.kept.get(&id).map(|kept| &kept.origin)
    }

    pub fn get_mut(&mut self, id: OriginId) -> Option<&mut Origin> {
        self.kept.get_mut(&id).map(|kept| &mut kept.origin)
    }

    /// Returns the origin if nothing needs it any more.
    pub fn release(&mut self, id: OriginId) -> Option<Origin> {
        let kept = self.kept.get_mut(&id)?;
        kept.references -= 1;
        if kept.references > 0 { None } else { self.kept.remove(&id).map(|kept| kept.origin) }
    }

    pub fn retain(&mut self, id: OriginId) {
        if let Some(kept) = self.kept.get_mut(&id) {
            kept.references += 1;
        }
    }

    pub fn has(&self, term: Term) -> bool {
        self.terms.contains_key(&term)
    }

    /// Notes that a call returned a value in this field, or else stored it.
    pub fn mention(&mut self, term: Term, field: u64, origin: OriginId, is_write: bool) {
        let Some(key) = self.get(origin).map(|origin| origin.key) else { return };
        self.retain(origin);
        if !self.has(term) {
            let values = &mut self.fields.get_or_insert_with(field, Field::default).values;
            *values = values.saturating_add(1);
            let new = Fetched { mentions: Default::default(), field, is_common: false };
            for mention in self.terms.insert(term, new).into_iter().flat_map(|old| old.mentions) {
                if let Some(forgotten) = self.release(mention.origin) {
                    self.count_eviction(&forgotten);
                }
            }
        }
        let Some(fetched) = self.terms.refresh(&term) else { return };
        // The latest comes first, and takes the place of one that says the same, or else of the oldest.
        let is_alike = |known: &Mention| {
            known.is_write == is_write
                && self.kept.get(&known.origin).is_some_and(|kept| kept.origin.key == key)
        };
        let index = fetched.mentions.iter().position(is_alike).unwrap_or(ORIGINS_PER_TERM - 1);
        let replaced =
            std::mem::replace(&mut fetched.mentions[index], Mention { origin, is_write });
        fetched.mentions[..=index].rotate_right(1);
        self.release(replaced.origin);
    }

    /// Keeps a value that is still in use from being evicted.
    pub fn touch(&mut self, term: Term) {
        let Some(fetched) = self.terms.refresh(&term) else { return };
        for mention in fetched.mentions {
            self.kept.refresh(&mention.origin);
        }
    }

    /// The calls that returned a value, the latest first.
    pub fn readers(&self, term: Term) -> impl Iterator<Item = (OriginId, &Origin)> + Clone {
        self.mentions(term, false)
    }

    pub fn writers(&self, term: Term) -> impl Iterator<Item = (OriginId, &Origin)> + Clone {
        self.mentions(term, true)
    }

    pub fn note_common(&mut self, term: Term) {
        if let Some(fetched) = self.terms.get_mut(&term)
            && !std::mem::replace(&mut fetched.is_common, true)
            && let Some(field) = self.fields.get_mut(&fetched.field)
        {
            field.common_values = field.common_values.saturating_add(1);
        }
    }

    pub fn is_common(&self, term: Term) -> bool {
        self.terms.get(&term).is_some_and(|fetched| fetched.is_common)
    }

    /// Whether many values of its field are common, as the names of products are.
    pub fn is_in_common_field(&self, term: Term) -> bool {
        let field = self.terms.get(&term).and_then(|fetched| self.fields.get(&fetched.field));
        field.is_some_and(|field| {
            field.common_values >= MIN_COMMON_VALUES.max(field.values / VALUES_PER_COMMON_VALUE)
        })
    }

    /// How many calls with this key began between the two times.
    pub fn count_alike(&self, key: u64, from_ns: Nanos, to_ns: Nanos) -> usize {
        self.recent
            .iter()
            .filter(|call| call.0 == key && (from_ns..=to_ns).contains(&call.1))
            .count()
    }

    /// How many calls were forgotten before `VALUE_AGE_SECONDS`, since the last call.
    pub fn take_evicted(&mut self) -> u64 {
        std::mem::take(&mut self.evicted)
    }

    fn mentions(
        &self,
        term: Term,
        is_write: bool,
    ) -> impl Iterator<Item = (OriginId, &Origin)> + Clone {
        let mentions = self.terms.get(&term).into_iter().flat_map(|fetched| &fetched.mentions);
        mentions
            .filter(move |mention| mention.is_write == is_write)
            .filter_map(|mention| Some((mention.origin, self.get(mention.origin)?)))
    }

    /// They lead nowhere, and would go on filling their table long after that of the calls is full.
    fn forget_values_without_calls(&mut self) {
        while let Some((&term, oldest)) = self.terms.front()
            && !oldest.mentions.iter().any(|mention| self.kept.contains_key(&mention.origin))
        {
            self.terms.remove(&term);
        }
    }

    fn count_eviction(&mut self, origin: &Origin) {
        self.evicted += u64::from(origin.end_ns + VALUE_AGE_SECONDS * SECOND > self.now_ns);
    }
}

#[test]
fn a_value_goes_with_the_last_call_that_had_it() {
    let mut origins = Origins::default();
    let term = |number: usize| super::terms::term_of(&format!("value-{number}"));
    for number in 0..MAX_ORIGINS + 10 {
        let id = origins.add(Origin {
            protocol: Protocol::Redis,
            shape: "GET".into(),
            statement: 0,
            key: 0,
            start_ns: 0,
            end_ns: 0,
            context: None,
            request: None,
            is_alone: false,
            slots: Vec::new(),
            has_unknown_setting: false,
            bearers: Vec::new(),
            audience: Audience::default(),
            values: 1,
            is_sampled: false,
        });
        origins.mention(term(number), 0, id, false);
        origins.release(id);
    }
    assert_eq!([9, 10].map(|number| origins.has(term(number))), [false, true]);
}
