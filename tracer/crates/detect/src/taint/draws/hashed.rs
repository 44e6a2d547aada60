//! Recognizes an id that is the hash of a drawn number, by hashing the usual recipes.
//!
//! Whoever can predict the number can make the hash too, unless a secret goes into it. A recipe with a
//! secret is not found here, and is no fault.

use super::{
    Draw,
    spelling::{fraction_digits, spell},
};
use crate::taint::waits::MILLISECOND;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use md5::Md5;
use sha1::Sha1;
use sha2::{Digest, Sha256, Sha512};
use std::ops::RangeInclusive;

/// This many characters of the id are compared. In hex they are 64 bits, which no search here meets by
/// chance. A hash is seldom cut shorter.
const COMPARED_BYTES: usize = 16;
/// Bounds one search, at about 20 ms.
const MAX_HASHES: usize = 50_000;
/// Other requests draw numbers too. The latest this many are tried.
const MAX_DRAWS: usize = 16;
/// An id may have a prefix or two, such as `tok_live_`.
const MAX_STARTS: usize = 4;
const SEPARATORS: [&str; 6] = ["", "-", ":", "_", "|", "."];
/// How far `Date.now()` may be from the time that is worked out for the draw, which is rounded down twice.
const CLOCK_ERRORS_MS: RangeInclusive<i64> = -1..=2;

/// What else may have gone into the hash.
pub struct Ingredients<'a> {
    /// The wall clock at time 0.
    pub origin_unix_ms: u64,
    /// The user's name and the request's first arguments.
    pub texts: Vec<&'a str>,
}

#[derive(Clone, Copy)]
enum Algorithm {
    Sha256,
    Md5,
    Sha1,
    Sha512,
}

impl Algorithm {
    const ALL: [Self; 4] = [Self::Sha256, Self::Md5, Self::Sha1, Self::Sha512];

    fn form(self) -> &'static str {
        match self {
            Self::Sha256 => "hashed with SHA-256",
            Self::Md5 => "hashed with MD5",
            Self::Sha1 => "hashed with SHA-1",
            Self::Sha512 => "hashed with SHA-512",
        }
    }

    fn output_bytes(self) -> usize {
        match self {
            Self::Sha256 => 32,
            Self::Md5 => 16,
            Self::Sha1 => 20,
            Self::Sha512 => 64,
        }
    }

    fn start_of_hash(self, parts: &[&str], separator: &str) -> Option<Start> {
        fn hash<D: Digest>(parts: &[&str], separator: &str) -> Option<Start> {
            let mut hasher = D::new();
            for (index, part) in parts.iter().enumerate() {
                hasher.update(if index == 0 { "" } else { separator });
                hasher.update(part);
            }
            hasher.finalize().first_chunk().copied()
        }
        match self {
            Self::Sha256 => hash::<Sha256>(parts, separator),
            Self::Md5 => hash::<Md5>(parts, separator),
            Self::Sha1 => hash::<Sha1>(parts, separator),
            Self::Sha512 => hash::<Sha512>(parts, separator),
        }
    }
}

/// The first bytes of a hash.
type Start = [u8; COMPARED_BYTES / 2];

/// An id that may be a hash, whole or cut short.
pub struct PossibleHash {
    starts: Vec<Start>,
    /// No shorter hash could have filled it.
    min_bytes: usize,
}

impl PossibleHash {
    pub fn of(id: &str) -> Option<Self> {
        let id = percent_encoding::percent_decode_str(id).decode_utf8_lossy();
        let separators = id.match_indices(['_', '-', ':']).map(|(at, _)| at + 1);
        let bodies = [0].into_iter().chain(separators).take(MAX_STARTS).map(|start| &id[start..]);
        let (starts, lengths): (Vec<Start>, Vec<usize>) = bodies.filter_map(read_hash).unzip();
        let longest = Algorithm::Sha512.output_bytes();
        Some(Self { starts, min_bytes: lengths.into_iter().min()?.min(longest) })
    }

    /// The draw that the id was made from, and how. Simple recipes are tried for all draws first.
    pub fn find(&self, draws: &[Draw], ingredients: &Ingredients) -> Option<(Draw, &'static str)> {
        let draws = &draws[draws.len().saturating_sub(MAX_DRAWS)..];
        let mut algorithms = Vec::from(Algorithm::ALL);
        algorithms.retain(|algorithm| algorithm.output_bytes() >= self.min_bytes);
        // A hash is more often used whole than cut.
        algorithms.sort_by_key(|algorithm| algorithm.output_bytes() != self.min_bytes);
        let mut search = Search { starts: &self.starts, hashes_left: MAX_HASHES };
        let recipes = [Search::alone, Search::with_one_more, Search::with_time_and_text];
        recipes.into_iter().find_map(|recipe| {
            algorithms.iter().find_map(|&algorithm| {
                let index = (0..draws.len()).rev().find(|&index| {
                    search.hashes_left > 0
                        && recipe(&mut search, algorithm, &Parts::of(&draws[index..], ingredients))
                })?;
                Some((draws[index], algorithm.form()))
            })
        })
    }
}

/// The start of the hash that this text spells in hex or in base64, and how many bytes it spells.
fn read_hash(text: &str) -> Option<(Start, usize)> {
    // A hash may be laid out like a UUID.
    let is_hex = |letter: &char| letter.is_ascii_hexdigit() || *letter == '-';
    let hex: String = text.chars().take_while(is_hex).filter(|&letter| letter != '-').collect();
    if let Some(start) = hex.get(..COMPARED_BYTES) {
        return Some((u64::from_str_radix(start, 16).ok()?.to_be_bytes(), hex.len() / 2));
    }
    let is_base64 = |letter: &char| letter.is_ascii_alphanumeric() || "+/-_".contains(*letter);
    let base64: String = text.chars().take_while(is_base64).collect();
    let start = base64.get(..COMPARED_BYTES)?.replace('+', "-").replace('/', "_");
    Some((*URL_SAFE_NO_PAD.decode(start).ok()?.first_chunk()?, base64.len() * 3 / 4))
}

/// The texts that a recipe may join, for one draw.
struct Parts<'a> {
    number: f64,
    /// The usual spellings come first.
    numbers: Vec<String>,
    /// The same spellings of the next draw.
    next_numbers: Vec<String>,
    times_ms: Vec<u64>,
    times: Vec<String>,
    texts: &'a [&'a str],
}

/// This many spellings are also tried in the longest recipes.
const USUAL_SPELLINGS: usize = 3;

fn spellings(number: f64) -> Vec<String> {
    let [decimal, base36, hex] = [10, 36, 16].map(|radix| fraction_digits(number, radix));
    let mut all = vec![format!("0.{decimal}"), format!("0.{base36}"), base36.clone()];
    // `toString(36).substring(7)`, and slices of the usual lengths.
    let slices = [5..base36.len(), 0..8, 0..9].map(|range| base36.get(range).unwrap_or_default());
    all.extend(slices.map(str::to_owned));
    all.extend([format!("0.{hex}"), hex, decimal]);
    all.extend([1e6, 1e9].map(|scale| spell((number * scale) as u64, 10)));
    all
}

impl<'a> Parts<'a> {
    /// `draws` starts with the draw.
    fn of(draws: &[Draw], ingredients: &'a Ingredients) -> Self {
        let Draw { number, at_ns, .. } = draws[0];
        let unix_ms = ingredients.origin_unix_ms.saturating_add(at_ns / MILLISECOND);
        let times_ms: Vec<u64> =
            CLOCK_ERRORS_MS.map(|error| unix_ms.saturating_add_signed(error)).collect();
        Self {
            number,
            numbers: spellings(number),
            next_numbers: draws.get(1).map(|next| spellings(next.number)).unwrap_or_default(),
            times: times_ms.iter().map(u64::to_string).collect(),
            times_ms,
            texts: &ingredients.texts,
        }
    }
}

struct Search<'a> {
    starts: &'a [Start],
    hashes_left: usize,
}

impl Search<'_> {
    fn alone(&mut self, algorithm: Algorithm, parts: &Parts) -> bool {
        // `Date.now() + Math.random()` adds them as numbers.
        let sums = parts.times_ms.iter().map(|&ms| (ms as f64 + parts.number).to_string());
        let mut texts = parts.numbers.iter().cloned().chain(sums);
        let mut pairs = parts.numbers.iter().zip(&parts.next_numbers);
        texts.any(|text| self.is_hash_of(algorithm, &[&text], ""))
            || pairs.any(|(first, second)| self.joins(algorithm, &[first, second]))
    }

    fn with_one_more(&mut self, algorithm: Algorithm, parts: &Parts) -> bool {
        let mut others = parts.times.iter().map(String::as_str).chain(parts.texts.iter().copied());
        others.any(|other| {
            parts.numbers.iter().any(|number| {
                self.joins(algorithm, &[other, number]) || self.joins(algorithm, &[number, other])
            })
        })
    }

    fn with_time_and_text(&mut self, algorithm: Algorithm, parts: &Parts) -> bool {
        parts.numbers.iter().take(USUAL_SPELLINGS).any(|number| {
            parts.times.iter().any(|time| {
                parts.texts.iter().any(|&text| {
                    let (time, number) = (time.as_str(), number.as_str());
                    let orders = [
                        [text, time, number],
                        [text, number, time],
                        [time, text, number],
                        [time, number, text],
                        [number, time, text],
                        [number, text, time],
                    ];
                    orders.iter().any(|order| self.joins(algorithm, order))
                })
            })
        })
    }

    fn joins(&mut self, algorithm: Algorithm, parts: &[&str]) -> bool {
        SEPARATORS.iter().any(|separator| self.is_hash_of(algorithm, parts, separator))
    }

    fn is_hash_of(&mut self, algorithm: Algorithm, parts: &[&str], separator: &str) -> bool {
        let Some(left) = self.hashes_left.checked_sub(1) else { return false };
        self.hashes_left = left;
        algorithm.start_of_hash(parts, separator).is_some_and(|start| self.starts.contains(&start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::{Script, seeded};

    const NOW_MS: u64 = 1_800_000_000_000;

    fn form_of(id: &str, numbers: impl Iterator<Item = f64>) -> Option<&'static str> {
        let draws: Vec<Draw> = numbers.map(|number| Draw { number, stack: 1, at_ns: 0 }).collect();
        let ingredients = Ingredients { origin_unix_ms: NOW_MS, texts: vec!["alice"] };
        Some(PossibleHash::of(id)?.find(&draws, &ingredients)?.1)
    }

    #[test]
    #[ignore = "needs Node or root: run `cargo xtask test`"]
    fn recognizes_the_usual_recipes_and_none_with_a_secret() {
        let recipes = [
            ("h('sha256', String(r()))", Some("SHA-256")),
            ("'tok_' + h('sha256', r().toString(36)).slice(0, 24)", Some("SHA-256")),
            ("h('sha256', `${r()}${r()}`, 'base64url')", Some("SHA-256")),
            ("h('sha256', `alice:${now}:${r()}`)", Some("SHA-256")),
            ("h('md5', String(now + r()))", Some("MD5")),
            ("h('sha1', now + '-' + r().toString(36).slice(2), 'base64')", Some("SHA-1")),
            ("h('sha512', r() + 'alice').toUpperCase()", Some("SHA-512")),
            ("h('sha256', r() + crypto.randomUUID())", None),
            ("crypto.createHmac('sha256', 'secret').update(String(r())).digest('hex')", None),
        ];
        let lines = recipes.map(|(id, _)| format!("drawn = []; r(); console.log({id}, ...drawn);"));
        let source = format!(
            "const crypto = require('crypto'), now = {NOW_MS} + 1; let seed = 1, drawn;
            const r = () => (drawn.push(Math.abs(Math.sin(seed++))), drawn.at(-1));
            const h = (name, text, as = 'hex') => crypto.createHash(name).update(text).digest(as);
            {}",
            lines.concat()
        );
        let mut script = Script::start("24", &source);
        for (recipe, algorithm) in recipes {
            let line = script.line();
            let (id, numbers) = line.split_once(' ').unwrap();
            let form = form_of(id, numbers.split_whitespace().map(|text| text.parse().unwrap()));
            assert_eq!(
                form.and_then(|form| form.strip_prefix("hashed with ")),
                algorithm,
                "{recipe}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

        #[test]
        fn an_unrelated_id_is_no_hash(id in "[0-9a-f]{64}|[-_%:a-zA-Z0-9é]{0,40}", number in any::<f64>()) {
            prop_assert_eq!(form_of(&id, [number].into_iter()), None);
        }
    }
}
