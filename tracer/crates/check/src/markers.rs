//! The strings that users send. Each is new, and starts with a marker of its user's.

use fastrand::Rng;

const MARKER_LETTERS: usize = 5;

/// Makes the same strings for the same seed.
pub struct Markers {
    random: Rng,
    of_users: Vec<String>,
}

impl Markers {
    pub fn new(seed: u64, users: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let of_users =
            (0..users).map(|_| (0..MARKER_LETTERS).map(|_| random.lowercase()).collect()).collect();
        Self { random, of_users }
    }

    /// It has only lower-case letters and digits, and a digit among its first six.
    pub fn next(&mut self, user: usize) -> String {
        format!(
            "{}{}{:011x}",
            self.of_users[user],
            self.random.digit(10),
            self.random.u64(..1 << 44)
        )
    }
}
