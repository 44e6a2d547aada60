//! Cuts text into terms: the words and short runs of words by which a value is recognized later.

use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;

/// The hash of a word, or of a run of words without what stands between them.
pub type Term = u64;

/// Shorter words are the same in two users' data too often.
const MIN_WORD_BYTES: usize = 6;
/// A word of letters alone is followed from this length on, since no language has many such.
const MIN_LETTERS_ALONE: usize = 24;
const MIN_PHRASE_BYTES: usize = 10;
const MAX_RUN_WORDS: usize = 4;
/// Amounts and row numbers with fewer digits recur by chance in a large table.
const MIN_TELLING_DIGITS: usize = 9;

/// A part of a text that can be followed.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub term: Term,
    pub text: &'a str,
    /// It looks like an id, a token or an address. Plain words and short numbers recur by chance.
    pub is_telling: bool,
}

#[derive(Clone, Copy)]
struct Word {
    start: usize,
    end: usize,
    hash: u64,
}

fn words(text: &str) -> impl Iterator<Item = Word> {
    let is_inner = |letter: char| matches!(letter, '_' | '@' | '.' | '+' | '-');
    let parts = text.split(move |letter: char| !letter.is_alphanumeric() && !is_inner(letter));
    parts.map(move |part| part.trim_matches(is_inner)).filter(|word| !word.is_empty()).map(|word| {
        let start = word.as_ptr().addr() - text.as_ptr().addr();
        Word { start, end: start + word.len(), hash: FxBuildHasher.hash_one(word) }
    })
}

fn extend(term: Term, word: &Word) -> Term {
    FxBuildHasher.hash_one((term, word.hash))
}

fn run_of<'a>(text: &'a str, words: &[Word]) -> Option<Piece<'a>> {
    let (first, rest) = words.split_first()?;
    let text = &text[first.start..rest.last()?.end];
    let is_phrase = text.len() >= MIN_PHRASE_BYTES && text.bytes().any(|byte| byte > b'Z');
    is_phrase.then(|| Piece { term: rest.iter().fold(first.hash, extend), text, is_telling: false })
}

/// The term of a whole text.
pub fn term_of(text: &str) -> Term {
    let mut words = words(text);
    let first = words.next().map_or(0, |word| word.hash);
    words.fold(first, |term, word| extend(term, &word))
}

fn is_time_or_version(word: &str) -> bool {
    let is_among = |text: &str, others: &[u8]| {
        text.bytes().all(|byte| byte.is_ascii_digit() || others.contains(&byte))
    };
    let whole = word.split('.').next().unwrap_or_default();
    let is_date = matches!(word.as_bytes(), [b'1' | b'2', _, _, _, b'-', _, _, b'-', ..]);
    let is_seconds =
        whole.len() == 2 && (word.contains(['Z', '+']) || word.len() == "00.000".len());
    let is_unix_time = word.starts_with('1') && [10, 13].contains(&whole.len());
    ((is_date || is_seconds) && is_among(word, b"-+.TZ"))
        || (is_unix_time && is_among(word, b"."))
        || (word.matches('.').count() >= 2 && is_among(word, b".v"))
}

fn word_piece<'a>(text: &'a str, word: &Word) -> Option<Piece<'a>> {
    let text = &text[word.start..word.end];
    if text.len() < MIN_WORD_BYTES {
        return None;
    }
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    let is_number = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let is_followed = if digits == 0 {
        // Scripts without spaces give one long word for a whole sentence.
        text.contains('@') || (text.len() >= MIN_LETTERS_ALONE && !text.contains(['_', '.']))
    } else {
        let is_round = is_number && text.trim_end_matches(['0', '.']).len() <= 3;
        !is_round && !is_time_or_version(text)
    };
    let is_telling = !is_number || digits >= MIN_TELLING_DIGITS;
    is_followed.then_some(Piece { term: word.hash, text, is_telling })
}

/// What to follow of a fetched string: its words that can be followed, and its first and last few words.
pub fn values_of<'a>(text: &'a str, out: &mut impl FnMut(Piece<'a>)) {
    let words: Vec<Word> = words(text).collect();
    words.iter().filter_map(|word| word_piece(text, word)).for_each(&mut *out);
    let opening = &words[..words.len().min(MAX_RUN_WORDS)];
    let closing = words.last_chunk::<MAX_RUN_WORDS>().filter(|_| words.len() > MAX_RUN_WORDS);
    let runs = [opening].into_iter().chain(closing.map(|run| &run[..]));
    runs.filter_map(|run| run_of(text, run)).for_each(out);
}

/// All that could match a followed value, so that one is found inside a longer text.
pub fn pieces_of<'a>(text: &'a str, out: &mut impl FnMut(Piece<'a>)) {
    let mut window: Vec<Word> = Vec::with_capacity(MAX_RUN_WORDS);
    for word in words(text) {
        if window.len() == MAX_RUN_WORDS {
            window.remove(0);
        }
        window.push(word);
        let runs = (0..window.len() - 1).filter_map(|start| run_of(text, &window[start..]));
        word_piece(text, &word).into_iter().chain(runs).for_each(&mut *out);
    }
}

/// Whether a text that a user sent is unlikely to stand anywhere else by chance.
pub fn is_distinctive(text: &str) -> bool {
    let is_telling = |word: Word| word_piece(text, &word).is_some_and(|piece| piece.is_telling);
    words(text).any(is_telling) || words(text).count() >= MAX_RUN_WORDS
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    fn followed(text: &str) -> Vec<&str> {
        let mut found = Vec::new();
        values_of(text, &mut |piece| found.push(piece.text));
        found
    }

    #[test]
    fn times_versions_and_round_numbers_are_not_followed() {
        for text in ["2026-01-02T03:04:05.678Z", "1790000000000", "v22.13.1", "2500000", "shipped"]
        {
            assert_eq!(followed(text), [""; 0], "{text}");
        }
        for text in ["INV-20417", "ann@example.test", "Maria Gonzalez", "48211.75"] {
            assert_eq!(followed(text), [text]);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_value_is_found_inside_a_longer_text(text in "[a-zé0-9@ ,.-]{0,60}", around in "\\PC{0,12}") {
            let (longer, mut found, mut wanted) = (format!("{around} {text} {around}"), Vec::new(), Vec::new());
            pieces_of(&longer, &mut |piece| found.push(piece.term));
            values_of(&text, &mut |piece| wanted.push(piece));
            for piece in wanted {
                prop_assert!(found.contains(&piece.term) && piece.term == term_of(piece.text));
            }
        }
    }
}
