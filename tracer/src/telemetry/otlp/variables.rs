//! Reads `OTEL_*` variables. As the specification says, one with a bad value is warned of and ignored.

use percent_encoding::percent_decode_str;
use std::{collections::BTreeSet, env};

#[derive(Default)]
pub struct Variables {
    /// None repeats a value, since headers and URLs hold keys.
    pub warnings: BTreeSet<String>,
}

/// An empty one counts as not set.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// `key=value,key=value`, percent-encoded.
pub fn pairs(list: &str) -> Option<Vec<(String, String)>> {
    let decode = |part: &str| percent_decode_str(part.trim()).decode_utf8_lossy().into_owned();
    let pairs = list.split(',').filter(|pair| !pair.trim().is_empty());
    pairs
        .map(|pair| pair.split_once('=').map(|(key, value)| (decode(key), decode(value))))
        .collect()
}

impl Variables {
    /// The first of these variables that has a value which `parse` takes. `expected` describes such a value.
    pub fn read<T>(
        &mut self,
        names: &[String],
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        names.iter().find_map(|name| {
            let parsed = parse(&variable(name)?);
            if parsed.is_none() {
                self.warnings.insert(format!("{name} is ignored, since it is not {expected}"));
            }
            parsed
        })
    }

    pub fn number(&mut self, names: &[String]) -> Option<u64> {
        self.read(names, "a whole number", |text| text.parse().ok())
    }

    pub fn choice<T: Copy>(&mut self, names: &[String], choices: &[(&str, T)]) -> Option<T> {
        let words: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
        let find = |text: &str| choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(text));
        self.read(names, &words.join(" or "), |text| find(text).map(|choice| choice.1))
    }
}
