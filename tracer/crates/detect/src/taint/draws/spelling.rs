//! Numbers as JavaScript writes them.

/// What follows `0.` in `number.toString(radix)`: the fewest digits that tell it from its neighbours.
pub fn fraction_digits(number: f64, radix: u32) -> String {
    if !(f64::MIN_POSITIVE..1.0).contains(&number) {
        return String::new();
    }
    if radix == 10 {
        return number.to_string().split_off("0.".len());
    }
    let mut digits = Vec::new();
    let mut rest = number;
    let mut precision = (number.next_up() - number) / 2.0;
    while rest >= precision {
        rest *= f64::from(radix);
        precision *= f64::from(radix);
        let digit = rest as u32;
        rest = rest.fract();
        digits.push(digit);
        let is_nearer_to_next = rest > 0.5 || (rest == 0.5 && digit % 2 == 1);
        if is_nearer_to_next && rest + precision > 1.0 {
            while digits.pop_if(|last| *last + 1 == radix).is_some() {}
            digits.last_mut().into_iter().for_each(|last| *last += 1);
            break;
        }
    }
    digits.into_iter().filter_map(|digit| char::from_digit(digit, radix)).collect()
}

/// As `integer.toString(radix)`, but empty for 0.
pub fn spell(mut integer: u64, radix: u32) -> String {
    let digits = std::iter::from_fn(|| {
        if integer == 0 {
            return None;
        }
        let digit = char::from_digit((integer % u64::from(radix)) as u32, radix);
        integer /= u64::from(radix);
        digit
    });
    digits.collect::<Vec<char>>().into_iter().rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use skillspy_testing::Script;

    #[test]
    #[ignore = "needs Node or root: run `cargo xtask test`"]
    fn fractions_are_spelt_as_node_does() {
        let source = "for (let n = 1; n <= 500; n++) {
            const x = Math.abs(Math.sin(n)); console.log(x, x.toString(16), x.toString(36));
        }";
        let mut script = Script::start("24", source);
        for _ in 0..500 {
            let line = script.line();
            let number: f64 = line.split(' ').next().unwrap().parse().unwrap();
            let spelt = [10, 16, 36].map(|radix| format!("0.{}", fraction_digits(number, radix)));
            assert_eq!(spelt.join(" "), line.trim());
        }
    }
}
