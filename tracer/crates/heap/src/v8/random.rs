//! The number that a `Math.random` call is about to return.

use super::{Heap, ScopeKind};
use skillspy_abi::Generator;
use std::{thread, time::Duration};

/// `MathRandom::kCacheSize` (`src/numbers/math-random.h`). V8 draws this many numbers at a time,
/// and hands them out last first.
pub(super) const CACHE_SIZE: u64 = 64;

/// The first call of a trace is usually the process's own. Later ones are those of `vm` contexts, of which
/// there may be any number.
const MAX_FIRST_CALLS: u32 = 2;
/// The probe fires before V8 seeds the generator, and a busy machine may keep the target waiting.
const SEEDING_TRIES: u32 = 100;
const SEEDING_PAUSE: Duration = Duration::from_millis(1);

/// How a V8 turns the state of xorshift128+ into a double. See `MathRandom::RefillCache` in
/// `src/numbers/math-random.cc`, and the `XorShift128` and `ToDouble` that it calls.
#[derive(Clone, Copy, Debug, Default)]
pub enum Doubles {
    /// The top 52 bits of the state's first word.
    #[default]
    Top52,
    /// The top 53 bits of the same.
    Top53,
    /// The top 53 bits of the sum of both words.
    Sum53,
}

/// `None` for a process's first call, which comes before the generator is seeded.
pub fn next_number(generator: &Generator, doubles: Doubles) -> Option<f64> {
    if generator.index > 0 {
        return Some(f64::from_bits(generator.cached)).filter(|number| (0.0..1.0).contains(number));
    }
    let [mut first, mut second] = generator.state;
    if first == 0 && second == 0 {
        return None;
    }
    for _ in 0..CACHE_SIZE {
        let mixed = first ^ first << 23;
        (first, second) = (second, mixed ^ mixed >> 17 ^ second ^ second >> 26);
    }
    let (bits, width) = match doubles {
        Doubles::Top52 => (first, 52),
        Doubles::Top53 => (first, 53),
        Doubles::Sum53 => (first.wrapping_add(second), 53),
    };
    Some((bits >> (64 - width)) as f64 / (1u64 << width) as f64)
}

/// Gives the number of each call, also where the call finds the generator unseeded.
pub struct Numbers {
    isolate: Option<u64>,
    first_calls: u32,
}

impl Numbers {
    pub fn new(isolate: Option<u64>) -> Self {
        Self { isolate, first_calls: 0 }
    }

    pub fn of_call(&mut self, generator: &Generator, heap: &Heap) -> Option<f64> {
        let is_first = generator.index == 0 && generator.state == [0, 0];
        if !is_first || self.first_calls == MAX_FIRST_CALLS {
            return next_number(generator, heap.layout.doubles);
        }
        self.first_calls += 1;
        heap.refresh();
        let handles = heap.strong_handles(self.isolate?).into_iter();
        let is_native = |&handle: &u64| {
            heap.object(handle).and_then(|object| heap.scope_kind(object))
                == Some(ScopeKind::Native)
        };
        let contexts: Vec<u64> = handles.filter(is_native).collect();
        for _ in 0..SEEDING_TRIES {
            heap.refresh();
            // The generator that has just been seeded has the most numbers left.
            let filled = contexts.iter().filter_map(|&context| first_in_cache(heap, context));
            if let Some((_, number)) = filled.max_by_key(|(left, _)| *left) {
                return Some(number);
            }
            thread::sleep(SEEDING_PAUSE);
        }
        None
    }
}

/// How many numbers a native context's cache has left, and the first that it handed out. That stays there
/// until the next refill, after which this gives a later number, and no id is matched.
fn first_in_cache(heap: &Heap, native_context: u64) -> Option<(u64, f64)> {
    let (context, index) = (heap.object(native_context)?, heap.layout.random_index);
    let left = heap.count(context, index).filter(|left| (1..=CACHE_SIZE).contains(left))?;
    let cache = heap.typed_child(context, index + 16, heap.layout.types.double_array)?;
    let number = f64::from_bits(heap.element(cache, CACHE_SIZE - 1)?);
    (0.0..1.0).contains(&number).then_some((left, number))
}
