//! Evicted values, kept as hashes in 24 bytes each. When one turns up in a text again, its plaintext is
//! taken from that text.

use super::{
    leaves::MIN_VALUE_BYTES,
    values::stands_alone,
    waits::{MILLISECOND, SECOND},
};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use skillspy_event::{
    Nanos, Seq,
    facts::{Class, Privacy, RequestRef},
    gaps::VALUE_AGE_SECONDS,
};
use std::{hash::BuildHasher, sync::Arc};

/// What a hash table of 2^20 slots holds, in 26 MB. It is 15,000 new values a second.
const MAX_DIGESTS: usize = 7 << 17;
/// Up to this many, digests are kept whatever their age. It fills a table of 2^17 slots.
const AGELESS_DIGESTS: usize = 7 << 14;
const MAX_CALLERS: usize = 1 << 17;
const MAX_AGE_MS: u32 = 1000 * VALUE_AGE_SECONDS as u32;
/// A sweep for old digests reads the whole table, so it is rare.
const SWEEP_INTERVAL_NS: Nanos = 2 * SECOND;

/// What is kept of a value beside its owner.
#[derive(Clone, Copy)]
pub struct Flags {
    pub class: Class,
    pub fetched: Option<Privacy>,
    pub is_stored_outside: bool,
    pub came_from_upstream: bool,
}

struct Digest {
    /// The low bits of the request and of the time. The latest of each gives the high bits.
    request: u32,
    at_ms: u32,
    caller: u32,
    flags: Flags,
}

/// A user and a tool.
type Caller = (Arc<str>, Arc<str>);

/// The digests, with an index for finding their values in text.
#[derive(Default)]
pub struct Digests {
    by_key: FxHashMap<u64, Digest>,
    /// For each bucket of first bytes, a bit for each length that a value in it has.
    lengths: Vec<[u64; 4]>,
    caller_ids: FxHashMap<Caller, u32>,
    callers: FxHashMap<u32, Caller>,
    last_caller: u32,
    last_request: Seq,
    now_ns: Nanos,
    next_sweep_ns: Nanos,
    evicted: u64,
    expired: u64,
}

fn bucket_of(text: &[u8]) -> Option<u16> {
    let start: &[u8; MIN_VALUE_BYTES] = text.first_chunk()?;
    Some((FxBuildHasher.hash_one(start) >> 48) as u16)
}

/// The bucket and the length are part of the key, so that `lengths` can be made again from the keys.
fn key_of(text: &[u8], bucket: u16) -> u64 {
    FxBuildHasher.hash_one(text) << 24 | (text.len() as u64 & 0xff) << 16 | u64::from(bucket)
}

fn mark(lengths: &mut [[u64; 4]], key: u64) {
    let length = usize::from((key >> 16) as u8);
    lengths[usize::from(key as u16)][length / 64] |= 1 << (length % 64);
}

fn marked(bits: [u64; 4]) -> impl Iterator<Item = usize> {
    bits.into_iter().enumerate().flat_map(|(index, word)| {
        let rest = std::iter::successors(Some(word), |word| Some(word & word.wrapping_sub(1)));
        rest.take_while(|&word| word != 0)
            .map(move |word| 64 * index + word.trailing_zeros() as usize)
    })
}

/// The number with these low bits that is nearest below `latest`.
fn widened(low_bits: u32, latest: u64) -> u64 {
    latest.saturating_sub((latest as u32).wrapping_sub(low_bits).into())
}

impl Digests {
    /// With the same counts, and no digests.
    pub fn emptied(&self) -> Self {
        Self { evicted: self.evicted, expired: self.expired, ..Self::default() }
    }

    /// How many values were forgotten before `VALUE_AGE_SECONDS`, since the last call.
    pub fn take_evicted(&mut self) -> u64 {
        std::mem::take(&mut self.evicted)
    }

    /// How many older values were forgotten, since the last call.
    pub fn take_expired(&mut self) -> u64 {
        std::mem::take(&mut self.expired)
    }

    pub fn note_time(&mut self, at_ns: Nanos) {
        self.now_ns = self.now_ns.max(at_ns);
    }

    /// `latest` is the last request of the value's owner that had it.
    pub fn add(&mut self, text: &str, latest: &RequestRef, flags: Flags) {
        self.note_time(latest.at_ns);
        self.last_request = self.last_request.max(latest.request);
        if self.by_key.len() >= AGELESS_DIGESTS && self.now_ns >= self.next_sweep_ns {
            self.sweep();
        }
        let at_ms = (latest.at_ns / MILLISECOND) as u32;
        let has_room = self.by_key.len() < MAX_DIGESTS && self.callers.len() < MAX_CALLERS;
        let (true, Some(bucket)) = (has_room, bucket_of(text.as_bytes())) else {
            let is_old = self.now_ms().wrapping_sub(at_ms) > MAX_AGE_MS;
            *if is_old { &mut self.expired } else { &mut self.evicted } += 1;
            return;
        };
        let caller = (latest.user.clone(), latest.tool.clone());
        let caller = *self.caller_ids.entry(caller).or_insert_with_key(|caller| {
            self.last_caller = self.last_caller.wrapping_add(1);
            self.callers.insert(self.last_caller, caller.clone());
            self.last_caller
        });
        let key = key_of(text.as_bytes(), bucket);
        self.lengths.resize(1 << u16::BITS, [0; 4]);
        mark(&mut self.lengths, key);
        self.by_key.insert(key, Digest { request: latest.request as u32, at_ms, caller, flags });
    }

    /// Removes and returns the values that start at a word of `text`.
    pub fn take_from<'a>(&mut self, text: &'a str) -> Vec<(&'a str, RequestRef, Flags)> {
        let bytes = text.as_bytes();
        let mut found = Vec::new();
        if self.by_key.is_empty() {
            return found;
        }
        let starts_word = |&start: &usize| start == 0 || !bytes[start - 1].is_ascii_alphanumeric();
        for start in (0..bytes.len()).filter(starts_word) {
            let Some(bucket) = bucket_of(&bytes[start..]) else { break };
            for length in marked(self.lengths[usize::from(bucket)]) {
                let range = start..start + length;
                if let Some(value) = text.get(range.clone())
                    && stands_alone(bytes, &range)
                    && let Some(digest) = self.by_key.remove(&key_of(value.as_bytes(), bucket))
                    && let Some(latest) = self.request_of(&digest)
                {
                    found.push((value, latest, digest.flags));
                }
            }
        }
        found
    }

    fn now_ms(&self) -> u32 {
        (self.now_ns / MILLISECOND) as u32
    }

    fn request_of(&self, digest: &Digest) -> Option<RequestRef> {
        let (user, tool) = self.callers.get(&digest.caller)?.clone();
        let request = widened(digest.request, self.last_request);
        let at_ns = widened(digest.at_ms, self.now_ns / MILLISECOND) * MILLISECOND;
        Some(RequestRef { request, user, tool, at_ns, stack: None })
    }

    fn sweep(&mut self) {
        self.next_sweep_ns = self.now_ns + SWEEP_INTERVAL_NS;
        let before = self.by_key.len();
        let now_ms = self.now_ms();
        self.by_key.retain(|_, digest| now_ms.wrapping_sub(digest.at_ms) <= MAX_AGE_MS);
        if self.by_key.len() == before {
            return;
        }
        self.expired += (before - self.by_key.len()) as u64;
        self.lengths.fill([0; 4]);
        let mut in_use = FxHashSet::default();
        for (&key, digest) in &self.by_key {
            mark(&mut self.lengths, key);
            in_use.insert(digest.caller);
        }
        self.caller_ids.retain(|_, id| in_use.contains(id));
        self.callers.retain(|id, _| in_use.contains(id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::{request_by, seeded};

    const SENT: Flags = Flags {
        class: Class::Sent,
        fetched: None,
        is_stored_outside: false,
        came_from_upstream: false,
    };

    fn filled(count: usize, per_second: u64) -> Digests {
        let mut digests = Digests::default();
        let mut latest = request_by("ann");
        for number in 0..count as u64 {
            (latest.request, latest.at_ns) = (number, number * 1_000_000_000 / per_second);
            digests.add(&format!("value-{number:08}"), &latest, SENT);
        }
        digests
    }

    #[test]
    fn a_busy_server_loses_values_only_by_age() {
        let mut digests = filled(400_000, 5000);
        assert!(digests.evicted == 0 && digests.expired > 0);
        assert!(digests.take_from("value-00000007").is_empty());
        assert_eq!(digests.take_from("value-00100001")[0].1.request, 100_001);
    }

    #[test]
    fn a_flood_counts_what_had_no_room() {
        let digests = filled(MAX_DIGESTS + 5, 1_000_000);
        assert_eq!((digests.evicted, digests.expired), (5, 0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

        #[test]
        fn a_value_comes_back_from_any_text(value in ".{8,50}", before in ".{0,20}", after in ".{0,20}") {
            let mut digests = Digests::default();
            digests.add(&value, &request_by("ann"), SENT);
            let text = format!("{before} {value} {after}");
            prop_assert_eq!(Vec::from_iter(digests.take_from(&text).into_iter().map(|found| found.0)), [&value]);
        }
    }
}
