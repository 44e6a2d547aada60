//! Recognizes Math.random's numbers in an id, in the ways that programs spell them.
//!
//! A match is worth the bits that it exposes, less those that the search spent on finding it.

mod encodings;
mod hashed;
mod spelling;

pub use hashed::{Ingredients, PossibleHash};

use super::waits::MILLISECOND;
use skillspy_event::{Nanos, bounded::BoundedQueue};
use spelling::{fraction_digits, spell};

const MAX_KEPT: usize = 1 << 15;
/// Of the numbers that were drawn while an id was made, the latest this many are tried.
const MAX_TRIED: usize = 192;
const MAX_ID_BYTES: usize = 128;
/// A smaller match, under three decimal digits, occurs by chance in most ids.
const MIN_BITS: f64 = 9.0;
/// A shorter run of picks from an alphabet says too little to be tried.
const MIN_PICKS: usize = 4;
/// V8 fills the mantissa of a double with random bits.
const DOUBLE_BITS: f64 = 52.0;
/// Searches for a hash start at least this far apart, so that they take little of the detector's time.
const SEARCH_INTERVAL_NS: Nanos = 250 * MILLISECOND;
const DIGITS: &str = "0123456789";
const LOWER: &str = "abcdefghijklmnopqrstuvwxyz";
const UPPER: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";
/// Stands for a character that says too little to be compared.
const ANY: u8 = 0;

/// A number that Math.random returned.
#[derive(Clone, Copy)]
pub struct Draw {
    pub number: f64,
    pub stack: u32,
    pub at_ns: Nanos,
}

/// A number that was found in an id.
pub struct Match {
    pub draw: Draw,
    /// How the id spells it, in words for a finding.
    pub form: String,
    /// How many of the generator's bits the id exposes.
    pub bits: f64,
    /// The bits of the match, less those that the search spent.
    pub worth: f64,
}

impl Match {
    pub fn of_hash(draw: Draw, form: &str) -> Self {
        Self { draw, form: form.into(), bits: DOUBLE_BITS, worth: DOUBLE_BITS }
    }
}

/// The latest draws, in order.
#[derive(Default)]
pub struct Draws {
    latest: BoundedQueue<Draw, MAX_KEPT>,
    origin_unix_ms: u64,
    searched_ns: Option<Nanos>,
}

impl Draws {
    pub fn new(origin_unix_ms: u64) -> Self {
        Self { origin_unix_ms, ..Self::default() }
    }

    /// The wall clock at time 0.
    pub fn origin_unix_ms(&self) -> u64 {
        self.origin_unix_ms
    }

    pub fn add(&mut self, draw: Draw) {
        self.latest.push(draw);
    }

    pub fn has_any_since(&self, from_ns: Nanos) -> bool {
        self.latest.back().is_some_and(|last| last.at_ns >= from_ns)
    }

    /// Whether a search for a hash may start, for an id that was issued at this time.
    pub fn allow_search(&mut self, at_ns: Nanos) -> bool {
        let is_allowed =
            self.searched_ns.is_none_or(|last_ns| at_ns >= last_ns + SEARCH_INTERVAL_NS);
        if is_allowed {
            self.searched_ns = Some(at_ns);
        }
        is_allowed
    }

    pub fn between(&self, from_ns: Nanos, to_ns: Nanos) -> Vec<Draw> {
        let end = self.latest.partition_point(|draw| draw.at_ns <= to_ns);
        let start = self
            .latest
            .partition_point(|draw| draw.at_ns < from_ns)
            .max(end.saturating_sub(MAX_TRIED));
        self.latest.range(start.min(end)..end).copied().collect()
    }
}

/// Searches the id, and whatever is encoded in it.
pub fn best_match(id: &str, draws: &[Draw]) -> Option<Match> {
    let wrapped = encodings::wrapped_in(id).into_iter().filter_map(|(encoding, text)| {
        let found = match_in_text(&text, draws)?;
        Some(Match { form: format!("{} inside {encoding}", found.form), ..found })
    });
    let as_bytes = encodings::bytes_of(id).filter_map(|(encoding, bytes)| {
        Some(Match { form: format!("as bytes in {encoding}"), ..match_in_bytes(&bytes, draws)? })
    });
    let all = match_in_text(id, draws).into_iter().chain(wrapped).chain(as_bytes);
    all.max_by(|left, right| left.worth.total_cmp(&right.worth))
}

/// One number for each byte, as from `floor(x * 256)`.
fn match_in_bytes(bytes: &[u8], draws: &[Draw]) -> Option<Match> {
    let runs = (0..draws.len()).map(|first| {
        let fits = |(byte, draw): &(&u8, &Draw)| (draw.number * 256.0) as u8 == **byte;
        (bytes.iter().zip(&draws[first..]).take_while(fits).count(), first)
    });
    let (length, first) = runs.max().filter(|(length, _)| *length >= MIN_PICKS)?;
    let bits = 8.0 * length as f64;
    let worth = bits - (draws.len() as f64).log2();
    Some(Match { draw: draws[first], form: String::new(), bits, worth })
}

fn match_in_text(id: &str, draws: &[Draw]) -> Option<Match> {
    let id = &id[..id.floor_char_boundary(MAX_ID_BYTES)];
    let lower = id.to_ascii_lowercase();
    let spent = (draws.len() as f64).log2();
    let single = draws.iter().flat_map(|&draw| {
        let found = [fraction_in(&lower, draw.number), integer_in(&lower, draw.number)]
            .into_iter()
            .flatten();
        found.map(move |(form, bits, tries)| Match {
            draw,
            form: form.into(),
            bits,
            worth: bits - tries.log2() - spent,
        })
    });
    let best = single
        .chain(picks_in(id, draws))
        .max_by(|left, right| left.worth.total_cmp(&right.worth))?;
    // An id may be made of several numbers from one call site.
    let alike = draws
        .iter()
        .filter(|draw| draw.stack == best.draw.stack)
        .filter_map(|draw| fraction_in(&lower, draw.number));
    let total = alike.filter(|found| best.form == found.0).map(|found| found.1).sum::<f64>();
    Some(Match { bits: best.bits.max(total), ..best }).filter(|best| best.worth > 0.0)
}

fn radix_name(radix: u32) -> &'static str {
    match radix {
        10 => "in decimal",
        16 => "in hex",
        32 => "in base 32",
        _ => "in base 36",
    }
}

/// The longest run of the number's digits, as from `toString(36).slice(2)` or `floor(x * 1e6)`.
fn fraction_in(id: &str, number: f64) -> Option<(&'static str, f64, f64)> {
    let found = [36, 32, 16, 10].into_iter().filter_map(|radix: u32| {
        let digit_bits = f64::from(radix).log2();
        let digits = fraction_digits(number, radix);
        let runs = (0..digits.len()).filter_map(|start| {
            let length = (1..=digits.len() - start)
                .take_while(|length| id.contains(&digits[start..start + length]))
                .last()?;
            // Leading digits are the usual choice, and a run from the middle is one of many.
            Some((
                (length as f64 * digit_bits).min(DOUBLE_BITS),
                id.len() as f64 * if start == 0 { 4.0 } else { 40.0 },
            ))
        });
        let (bits, tries) = runs.max_by(|left, right| {
            (left.0 - left.1.log2()).total_cmp(&(right.0 - right.1.log2()))
        })?;
        Some((radix_name(radix), bits, tries))
    });
    found.filter(|found| found.1 >= MIN_BITS).max_by(|left, right| left.1.total_cmp(&right.1))
}

/// `floor(x * scale)`, perhaps with an offset that fixes its length, at the end of one of the id's words.
fn integer_in(id: &str, number: f64) -> Option<(&'static str, f64, f64)> {
    let tens = (3..=16).map(|power| 10f64.powi(power));
    let twos = [16, 24, 30, 31, 32, 40, 48, 52, 53].into_iter().map(|power| 2f64.powi(power));
    let plain = tens.clone().chain(twos).flat_map(|scale| [(scale, 0.0), (scale - 1.0, 0.0)]);
    let scales = plain.chain(tens.map(|scale| (0.9 * scale, 0.1 * scale)));
    let words: Vec<&str> = id.split(|letter: char| !letter.is_ascii_alphanumeric()).collect();
    let found = scales.flat_map(|(scale, offset)| {
        [(number * scale + offset).floor(), (number * scale + offset).round()]
            .map(|integer| (scale, integer as u64))
    });
    let spelled = found.flat_map(|(scale, integer)| {
        [10, 16, 36].map(|radix| (scale, radix, spell(integer, radix)))
    });
    let matches =
        spelled.filter(|(_, _, text)| words.iter().any(|word| word.ends_with(text.as_str())));
    let bits = matches.map(|(scale, radix, text)| {
        (radix_name(radix), scale.log2().min(text.len() as f64 * f64::from(radix).log2()))
    });
    let (form, bits) = bits.max_by(|left, right| left.1.total_cmp(&right.1))?;
    // Few spellings are as short as a short match.
    (bits >= MIN_BITS).then_some((
        form,
        bits,
        words.len() as f64 * if bits < 14.0 { 8.0 } else { 64.0 },
    ))
}

fn alphabets() -> Vec<Vec<u8>> {
    let mut all = vec![DIGITS.to_owned(), format!("{DIGITS}abcdef"), format!("{DIGITS}ABCDEF")];
    let classes = [DIGITS, LOWER, UPPER];
    for first in classes {
        all.extend((first != DIGITS).then(|| first.to_owned()));
        for second in classes.into_iter().filter(|second| *second != first) {
            let rest: String =
                classes.into_iter().filter(|third| *third != first && *third != second).collect();
            all.extend([
                [first, second].concat(),
                [first, second, &rest].concat(),
                [first, second, &rest, "\0\0"].concat(),
            ]);
        }
    }
    all.into_iter().map(String::into_bytes).collect()
}

/// One number for each character, as in UUID templates and picks from an alphabet.
fn picks_in(id: &str, draws: &[Draw]) -> Option<Match> {
    let mut letters: Vec<u8> = id.bytes().filter(u8::is_ascii_alphanumeric).collect();
    let uuid =
        id.as_bytes().windows(36).find(|part| [8, 13, 18, 23].iter().all(|&at| part[at] == b'-'));
    if let Some(uuid) = uuid {
        // The version is not drawn, and the variant keeps two bits of its number.
        letters = uuid
            .iter()
            .enumerate()
            .filter(|(at, letter)| *at != 14 && **letter != b'-')
            .map(|(at, &letter)| if at == 19 { ANY } else { letter })
            .collect();
    }
    let alphabets = alphabets();
    let mut best: Option<Match> = None;
    let spent = ((draws.len() * letters.len() * alphabets.len()) as f64).log2();
    for (first, &draw) in draws.iter().enumerate() {
        let run = || {
            draws[first..]
                .iter()
                .filter(|other| other.stack == draw.stack)
                .map(|other| other.number)
        };
        for start in 0..letters.len().saturating_sub(MIN_PICKS - 1) {
            let pairs = || letters[start..].iter().copied().zip(run());
            let known = alphabets.iter().map(|alphabet| {
                let fits = |&(letter, number): &(u8, f64)| {
                    letter == ANY
                        || alphabet.get((number * alphabet.len() as f64) as usize) == Some(&letter)
                };
                pairs().take_while(fits).filter(|pair| pair.0 != ANY).count() as f64
                    * (alphabet.len() as f64).log2()
            });
            let bits = known.fold(bits_of_order(pairs()), f64::max);
            if best.as_ref().is_none_or(|best| bits > best.bits) {
                let form =
                    if uuid.is_some() { "in a UUID template" } else { "as picks from an alphabet" };
                best = Some(Match { draw, form: form.into(), bits, worth: bits - spent });
            }
        }
    }
    best
}

/// For an alphabet that is not known: how unlikely it is that digits, and letters of each case,
/// stand in the order of their numbers for as long as they do.
fn bits_of_order(pairs: impl Iterator<Item = (u8, f64)>) -> f64 {
    let mut seen: Vec<(u8, f64)> = Vec::new();
    let mut bits = 0.0;
    for (letter, number) in pairs {
        let class = seen.iter().filter(|(other, _)| {
            (other.is_ascii_digit(), other.is_ascii_lowercase())
                == (letter.is_ascii_digit(), letter.is_ascii_lowercase())
        });
        if class
            .clone()
            .any(|&(other, earlier)| other != letter && (other < letter) != (earlier < number))
        {
            break;
        }
        let repeats = class.clone().filter(|(other, _)| *other == letter).count();
        bits += ((class.count() + 1) as f64 / (repeats + 1) as f64).log2();
        seen.push((letter, number));
    }
    bits
}

#[cfg(test)]
mod tests {
    use super::*;
    use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
    use proptest::prelude::*;
    use skillspy_testing::{Script, seeded};

    fn draws(numbers: impl IntoIterator<Item = f64>) -> Vec<Draw> {
        numbers.into_iter().map(|number| Draw { number, stack: 1, at_ns: 0 }).collect()
    }

    #[test]
    fn recognizes_digits_scaled_integers_and_picks() {
        let form = |id: &str, numbers: &[f64]| {
            best_match(id, &draws(numbers.iter().copied())).map(|found| found.form)
        };
        let number = 0.731_946_285_017_342;
        assert_eq!(form("job-731946285017", &[0.2, number]).as_deref(), Some("in decimal"));
        assert_eq!(
            form(&spell((number * 2f64.powi(48)) as u64, 16), &[number]).as_deref(),
            Some("in hex")
        );
        let letters = "qzmfkwbtxdhr";
        let picks =
            Vec::from_iter(letters.bytes().map(|byte| (f64::from(byte - b'a') + 0.5) / 26.0));
        assert_eq!(form(letters, &picks).as_deref(), Some("as picks from an alphabet"));
        assert_eq!(form("job-505050505050", &[number]), None);
    }

    #[test]
    fn a_number_in_the_payload_of_a_signed_token_is_no_match() {
        let number = 0.731_946_285_017_342;
        let payload = URL_SAFE_NO_PAD.encode(format!(r#"{{"jti":"{number}"}}"#));
        let signed = format!("{payload}.{}", URL_SAFE_NO_PAD.encode([0xf3; 32]));
        let form = |id| best_match(id, &draws([number])).map(|found| found.form);
        assert_eq!(form(&payload).as_deref(), Some("in decimal inside base64"));
        assert_eq!(form(&signed), None);
    }

    #[test]
    #[ignore = "needs Node or root: run `cargo xtask test`"]
    fn recognizes_the_usual_recipes_as_javascript_spells_them() {
        let recipes = [
            "'id_' + r().toString(36).slice(2)",
            "r().toString(36).substring(7)",
            "r().toString(16).slice(2, 10).toUpperCase()",
            "String(r())",
            "Date.now() + '-' + Math.floor(r() * 1e9).toString(36)",
            "String(Math.floor(100000 + r() * 900000))",
            "'xxxxxxxx-xxxx-4xxx-yxxx-xxxxxxxxxxxx'.replace(/[xy]/g, (c) => (c === 'x' ? (r() * 16) | 0 : ((r() * 16) & 3) | 8).toString(16))",
            "pick('ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789', 12)",
            "pick('ABCDEFGHJKMNPQRSTVWXYZ23456789', 24)",
            "btoa(String(r()))",
            "'tk_' + Buffer.from(JSON.stringify({ user: 7, id: r().toString(36) })).toString('base64url')",
            "encodeURIComponent(btoa(`alice:${btoa(r().toString(36).slice(2))}`))",
            "Buffer.from(r().toString(36).slice(2)).toString('hex')",
            "Buffer.from(Array.from({ length: 16 }, () => Math.floor(r() * 256))).toString('base64')",
            "'-'.repeat(26) + pick('0123456789', 24)",
        ];
        for recipe in recipes {
            let source = format!(
                "let seed = 1, drawn; const r = () => (drawn.push(Math.abs(Math.sin(seed++) * 1e4) % 1), drawn.at(-1));
                const pick = (from, count) => Array.from({{ length: count }}, () => from[Math.floor(r() * from.length)]).join('');
                for (let round = 0; round < 5; round++) {{ drawn = []; r(); console.log({recipe}, ...drawn); }}"
            );
            let mut script = Script::start("24", &source);
            let worth = (0..5).filter_map(|_| {
                let line = script.line();
                let (id, numbers) = line.split_once(' ').unwrap();
                best_match(
                    id,
                    &draws(numbers.split_whitespace().map(|number| number.parse().unwrap())),
                )
            });
            assert!(worth.map(|found| found.worth).sum::<f64>() > 40.0, "{recipe}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_unrelated_id_is_worth_little(id in "[0-9a-f]{8}-[0-9a-f]{24}|[0-9]{20}|.{0,40}", numbers in prop::collection::vec(0.0..1.0f64, 0..12)) {
            prop_assert!(best_match(&id, &draws(numbers)).is_none_or(|found| found.worth < 16.0));
        }
    }
}
