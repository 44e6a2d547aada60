//! Decodes a source map's `mappings`. The parsers in libraries refuse a whole map for one bad segment.

const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
/// The bit of a base64 VLQ digit that says that another digit follows.
const CONTINUES: i64 = 32;
/// Seven digits hold any 32-bit number with its sign.
const MAX_SHIFT: u32 = 30;

/// A position in the script and where it came from. Lines and columns count from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub line: u32,
    pub column: u32,
    /// The index of a source, and a line in it.
    pub original: Option<(u32, u32)>,
    pub name: Option<u32>,
}

/// A segment's numbers, and how many it has.
fn numbers(segment: &str) -> Option<([i64; 5], usize)> {
    let (mut numbers, mut count, mut value, mut shift) = ([0; 5], 0, 0, 0);
    for byte in segment.bytes() {
        let digit = memchr::memchr(byte, DIGITS).filter(|_| shift <= MAX_SHIFT)? as i64;
        (value, shift) = (value | (digit % CONTINUES) << shift, shift + 5);
        if digit < CONTINUES {
            *numbers.get_mut(count)? = if value & 1 == 1 { -(value >> 1) } else { value >> 1 };
            (count, value, shift) = (count + 1, 0, 0);
        }
    }
    (shift == 0 && matches!(count, 1 | 4 | 5)).then_some((numbers, count))
}

/// Gives `None` for a segment that cannot be read.
pub fn decode(mappings: &str, mut take: impl FnMut(Option<Token>)) {
    // Each number is a step from the one before.
    let mut sums = [0i64; 5];
    for (text, line) in mappings.split(';').zip(0..) {
        sums[0] = 0;
        for segment in text.split(',').filter(|segment| !segment.is_empty()) {
            take(numbers(segment).and_then(|(steps, count)| {
                sums.iter_mut().zip(steps).for_each(|(sum, step)| *sum = sum.saturating_add(step));
                let [column, source, source_line, _, name] =
                    sums.map(|sum| u32::try_from(sum).ok());
                let original = if count > 1 { Some(source.zip(source_line)?) } else { None };
                Some(Token { line, column: column?, original, name: name.filter(|_| count == 5) })
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    fn encoded(number: i64) -> String {
        let (mut rest, mut text) = (number.abs() << 1 | i64::from(number < 0), String::new());
        while rest >= CONTINUES {
            text.push(DIGITS[(rest % CONTINUES + CONTINUES) as usize].into());
            rest /= CONTINUES;
        }
        text + &char::from(DIGITS[rest as usize]).to_string()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn segments_are_read_on_both_sides_of_a_bad_one(column: u32, first: u32, second: u32, bad in "!|AA|g|AAAAAA|g{9}A") {
            let step = encoded(i64::from(second) - i64::from(first));
            let text = format!("AA{}A,{bad};{}A{step}A", encoded(first.into()), encoded(column.into()));
            let mut tokens = Vec::new();
            decode(&text, |token| tokens.push(token));
            let token = |line, column, source_line| Some(Token { line, column, original: Some((0, source_line)), name: None });
            prop_assert_eq!(tokens, [token(0, 0, first), None, token(1, column, second)]);
        }
    }
}
