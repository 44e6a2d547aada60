//! Gathers the evidence that Math.random made one kind of handle.

use crate::taint::{
    draws::{Draw, Draws, Ingredients, Match, PossibleHash, best_match},
    waits::SECOND,
};
use rustc_hash::FxHashMap;
use skillspy_event::{
    Nanos,
    facts::{Drawn, RequestRef},
};

/// Math.random made the handles once its matches are worth this much. Chance alone gathers that in about
/// one of a trillion tries.
const MIN_RANDOM_BITS: f64 = 40.0;
/// Without this, rare chance matches would add up over a long trace.
const BITS_LOST_PER_MISS: f64 = 4.0;
/// A test is expensive, so after this many an issuer's handles are tested only now and then.
const EAGER_TESTS: u32 = 24;
const TEST_INTERVAL_NS: Nanos = SECOND;
/// A search for a hash costs far more. After this many, each waits twice as long as the one before.
const EAGER_SEARCHES: u32 = 4;
/// That makes at least one search in about four minutes.
const MAX_DOUBLINGS: u32 = 8;

/// A handle, with what is known of the request that made it.
pub struct Specimen<'a> {
    pub text: &'a str,
    /// The request, at the time when the handle went out.
    pub issued: &'a RequestRef,
    /// Its numbers were drawn no earlier than this.
    pub from_ns: Nanos,
    pub arguments: &'a [String],
}

#[derive(Default)]
pub struct Randomness {
    /// What the matches are worth, by the stack of the Math.random call. Misses empty it.
    bits: FxHashMap<u32, f64>,
    tests: u32,
    next_test_ns: Nanos,
    searches: u32,
    next_search_ns: Nanos,
}

impl Randomness {
    /// Returns the draw, once the handles so far prove that they are made from such.
    pub fn test(&mut self, handle: &Specimen, draws: &mut Draws) -> Option<Drawn> {
        let now_ns = handle.issued.at_ns;
        if now_ns < self.next_test_ns {
            return None;
        }
        let drawn = draws.between(handle.from_ns, now_ns);
        if drawn.is_empty() {
            return None;
        }
        self.tests = self.tests.saturating_add(1);
        if self.tests > EAGER_TESTS {
            self.next_test_ns = now_ns + TEST_INTERVAL_NS;
        }
        let found = self.add_match(best_match(handle.text, &drawn));
        let Match { draw, form, bits, .. } =
            found.or_else(|| self.search(handle, &drawn, draws))?;
        let by = handle.issued.at(draw.at_ns, Some(draw.stack));
        Some(Drawn { by, form: form.into(), bits: bits as u32 })
    }

    fn add_match(&mut self, found: Option<Match>) -> Option<Match> {
        self.bits.retain(|stack, bits| {
            if found.as_ref().is_some_and(|found| found.draw.stack == *stack) {
                return true;
            }
            *bits -= BITS_LOST_PER_MISS;
            *bits > 0.0
        });
        found.filter(|found| {
            let bits = self.bits.entry(found.draw.stack).or_default();
            *bits += found.worth;
            *bits >= MIN_RANDOM_BITS
        })
    }

    /// One matching hash is proof.
    fn search(&mut self, handle: &Specimen, drawn: &[Draw], draws: &mut Draws) -> Option<Match> {
        let now_ns = handle.issued.at_ns;
        let hash = PossibleHash::of(handle.text).filter(|_| now_ns >= self.next_search_ns)?;
        if !draws.allow_search(now_ns) {
            return None;
        }
        self.searches = self.searches.saturating_add(1);
        if let Some(doublings) = self.searches.checked_sub(EAGER_SEARCHES) {
            self.next_search_ns = now_ns + (SECOND << doublings.min(MAX_DOUBLINGS));
        }
        let arguments = handle.arguments.iter().map(String::as_str);
        let texts = [&*handle.issued.user].into_iter().chain(arguments).collect();
        let ingredients = Ingredients { origin_unix_ms: draws.origin_unix_ms(), texts };
        hash.find(drawn, &ingredients).map(|(draw, form)| Match::of_hash(draw, form))
    }
}
