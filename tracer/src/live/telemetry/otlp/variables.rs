//! Reads `OTEL_*` variables. As the specification says, one with a bad value is warned of and ignored.

use percent_encoding::percent_decode_str;
use std::{
    collections::{BTreeMap, BTreeSet},
    env,
};

/// The `OTEL_*` variables, and the warnings that reading them has caused.
pub struct Variables {
    values: BTreeMap<String, String>,
    /// No warning repeats a value, since headers and URLs hold keys.
    pub warnings: BTreeSet<String>,
}

/// Parses `key=value,key=value`, whose parts are percent-encoded.
pub fn pairs(list: &str) -> Option<Vec<(String, String)>> {
    let decode = |part: &str| percent_decode_str(part.trim()).decode_utf8_lossy().into_owned();
    let pairs = list.split(',').filter(|pair| !pair.trim().is_empty());
    pairs
        .map(|pair| pair.split_once('=').map(|(key, value)| (decode(key), decode(value))))
        .collect()
}

impl Variables {
    pub fn new(values: impl IntoIterator<Item = (String, String)>) -> Self {
        Self { values: values.into_iter().collect(), warnings: BTreeSet::new() }
    }

    pub fn from_environment() -> Self {
        let texts = env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self::new(texts.filter(|(name, _)| name.starts_with("OTEL_")))
    }

    /// An empty variable counts as not set.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// Takes the first of these variables whose value `parse` accepts. `expected` describes such a
    /// value, for the warning.
    pub fn read<T>(
        &mut self,
        names: &[String],
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        names.iter().find_map(|name| {
            let parsed = parse(self.get(name)?);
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
