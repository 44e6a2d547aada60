//! Secrets also stand where names do: in keys, routes, hosts and titles. This tells the two apart by
//! their shape. It is the second test: the first is always whether the text is known to be a name.

use std::borrow::Cow;

/// Stands for a part of a name that is not shown.
pub const HIDDEN: &str = "*";
/// A run of letters and digits that is shorter holds too little to be a key.
const MIN_SECRET_BYTES: usize = 8;
/// From this length on, a run must consist mostly of words to count as a name.
const LONG_RUN_BYTES: usize = 16;
/// A name stays within each of the following limits, and a random key of any length soon passes one.
const MAX_DIGITS: usize = 6;
const MAX_NUMBERS: usize = 2;
const MAX_HEX_IN_A_ROW: usize = 11;
const MAX_CONSONANTS: usize = 6;
const MAX_WORD_BYTES: usize = 24;
const MAX_ACRONYM_BYTES: usize = 8;
const MAX_FRAGMENTS_IN_A_ROW: usize = 4;
/// "Mostly words" means this share of the bytes.
const MIN_WORD_PERCENT: usize = 55;
const MAX_HOST_BYTES: usize = 128;
const SHORT_WORDS: [&str; 21] = [
    "a", "an", "as", "at", "be", "by", "db", "do", "go", "id", "if", "in", "is", "it", "my", "no",
    "of", "ok", "on", "or", "to",
];

/// `getXMLHttp2` has the pieces `get`, `XML`, `Http` and `2`.
fn pieces(run: &[u8]) -> Vec<&[u8]> {
    let starts_piece = |at: usize| {
        let (before, here, after) = (run[at - 1], run[at], run.get(at + 1));
        before.is_ascii_digit() != here.is_ascii_digit()
            || (here.is_ascii_uppercase()
                && (before.is_ascii_lowercase() || after.is_some_and(u8::is_ascii_lowercase)))
    };
    let starts = (1..run.len()).filter(|&at| starts_piece(at));
    let bounds: Vec<usize> = [0].into_iter().chain(starts).chain([run.len()]).collect();
    bounds.array_windows().map(|&[start, end]| &run[start..end]).collect()
}

fn most_consonants(piece: &[u8]) -> usize {
    let is_consonant = |byte: &u8| byte.is_ascii_alphabetic() && !b"aeiouyAEIOUY".contains(byte);
    piece.split(|byte| !is_consonant(byte)).map(<[u8]>::len).max().unwrap_or(0)
}

/// Whether a piece is a number, or letters that make no word.
fn is_fragment(piece: &[u8]) -> bool {
    let is_listed = SHORT_WORDS.iter().any(|word| piece.eq_ignore_ascii_case(word.as_bytes()));
    !is_listed
        && (piece.len() < 3 || piece[0].is_ascii_digit() || most_consonants(piece) == piece.len())
}

fn is_random(run: &[u8]) -> bool {
    let pieces = pieces(run);
    let count = |is_it: fn(&[u8]) -> bool| pieces.iter().filter(|piece| is_it(piece)).count();
    let is_word = |piece: &&&[u8]| {
        let is_shouted =
            piece.len() > MAX_ACRONYM_BYTES && piece.iter().all(u8::is_ascii_uppercase);
        !is_fragment(piece) && !is_shouted && most_consonants(piece) < MAX_CONSONANTS
    };
    let word_bytes: usize = pieces.iter().filter(is_word).map(|piece| piece.len()).sum();
    let has_few_words = (pieces.len() >= 3 && 100 * word_bytes < MIN_WORD_PERCENT * run.len())
        || (pieces.len() >= 7 && 2 * count(is_fragment) >= pieces.len());
    count(|piece| piece[0].is_ascii_digit()) > MAX_NUMBERS
        || run.split(|byte| !byte.is_ascii_hexdigit()).any(|row| row.len() > MAX_HEX_IN_A_ROW)
        || count(|piece| most_consonants(piece) > MAX_CONSONANTS || piece.len() > MAX_WORD_BYTES)
            > 0
        || pieces.split(|piece| !is_fragment(piece)).any(|row| row.len() > MAX_FRAGMENTS_IN_A_ROW)
        || (run.len() >= LONG_RUN_BYTES && has_few_words)
}

/// Whether a program made this text, as it does keys and tokens, and not a person who chose a name.
pub fn looks_generated(text: &str) -> bool {
    let mut runs = text.as_bytes().split(|byte| !byte.is_ascii_alphanumeric());
    text.bytes().filter(u8::is_ascii_digit).count() > MAX_DIGITS
        || runs.any(|run| run.len() >= MIN_SECRET_BYTES && is_random(run))
}

/// Hides each generated part of a name whose parts are joined by these separators.
pub fn without_generated<'a>(name: &'a str, separators: &[char]) -> Cow<'a, str> {
    if !looks_generated(name) {
        return name.into();
    }
    let parts = name.split_inclusive(separators).flat_map(|part| {
        let (text, separator) = part.split_at(part.trim_end_matches(separators).len());
        [if looks_generated(text) { HIDDEN } else { text }, separator]
    });
    parts.collect::<String>().into()
}

/// V8 names a function after the key that it was stored under, which may be data.
pub fn function_name(name: &str) -> String {
    without_generated(name, &['.', ' ']).into_owned()
}

/// The host and the port in a `Host` header. Some clients put a URL's password there too.
pub fn host(header: &str) -> String {
    let address = header.trim().rsplit('@').next().unwrap_or_default();
    let is_port = |text: &str| text.parse::<u16>().is_ok();
    let (name, port) = match address.rsplit_once(':').filter(|(_, port)| is_port(port)) {
        Some((name, _)) => address.split_at(name.len()),
        None => (address, ""),
    };
    let is_name = name.len() <= MAX_HOST_BYTES
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    match name.trim_matches(['[', ']']).parse::<std::net::IpAddr>() {
        Ok(_) => address.to_owned(),
        Err(_) if is_name && !name.is_empty() => {
            format!("{}{port}", without_generated(name, &['.']))
        }
        Err(_) => "unknown".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    #[test]
    fn names_that_people_choose_are_not_generated() {
        let names = "sha256WithRSAEncryption getXMLHttpRequest utf8ToUtf16le OAuth2Client catchphrase \
            UNHANDLEDREJECTION x-b3-traceid _parseV4ToV5 isUserOkToGoOn internationalization base64url";
        assert_eq!(names.split(' ').find(|name| looks_generated(name)), None);
    }

    #[test]
    fn a_hexadecimal_key_with_few_digits_is_generated() {
        assert!(["hookd1abde40018eadfc", "fadedbeefcafe"].into_iter().all(looks_generated));
    }

    #[test]
    fn a_host_loses_its_password_and_its_generated_labels() {
        let hosts = [
            "svc:hunter2@db.test",
            "9f8e7d6c5b4a.hooks.test:443",
            "[::1]:80",
            "10.100.200.250:5432",
            "svc:hunter2",
        ];
        assert_eq!(
            hosts.map(host),
            ["db.test", "*.hooks.test:443", "[::1]:80", "10.100.200.250:5432", "unknown"]
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn keys_of_the_usual_forms_are_generated(
            prefix in "(sk_live_|ghp_|key-)?",
            key in "[0-9a-f]{12,40}|[0-9a-z]{32,40}|[0-9A-Za-z]{32,48}|[A-Z2-7]{32}",
        ) {
            prop_assert_eq!(function_name(&format!("handlers.{prefix}{key}")), "handlers.*");
        }

        #[test]
        fn any_text_keeps_its_separators(text in "\\PC{0,60}") {
            prop_assert_eq!(without_generated(&text, &['.']).matches('.').count(), text.matches('.').count());
        }
    }
}
