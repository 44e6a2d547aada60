//! The number that a `Math.random` call is about to return.

use skillspy_abi::Generator;

/// `MathRandom::kCacheSize` (`src/numbers/math-random.h`). V8 draws this many numbers at a time,
/// and hands them out last first.
pub(super) const CACHE_SIZE: u64 = 64;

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
