//! How each kind of value in the config file is read, and what is suggested for a misspelt one.

use super::shapes::{FromTable, FromText, optional, strings};
use clap::ValueEnum;
use serde::{Deserialize, de::IgnoredAny};
use skillspy_analysis::{
    policy::{Silence, Workflow},
    rules::{RULES, Severity},
};
use skillspy_detect::wire::users::Source;
use skillspy_event::{Nanos, gaps::GapCode, text::shorten};

/// A message quotes no more of a word than this, so that it fits a line.
const MAX_QUOTED: usize = 64;
const UNITS: [&str; 10] =
    ["ms", "s", "m", "h", "d", "seconds", "minutes", "hours", "days", "weeks"];

/// The id of a rule that exists, in the rule's own letter case.
#[derive(Debug)]
pub struct RuleId(pub &'static str);

/// How long a handle may stay valid.
#[derive(Debug)]
pub struct Age(pub Nanos);

fn nearest<'a>(word: &str, valid: impl IntoIterator<Item = &'a str>) -> &'a str {
    valid
        .into_iter()
        .min_by_key(|name| strsim::damerau_levenshtein(&word.to_lowercase(), &name.to_lowercase()))
        .unwrap_or_default()
}

/// The message for a `word` that is none of the `valid` ones.
pub fn unknown<'a>(kind: &str, word: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let word = shorten(word, MAX_QUOTED);
    format!("unknown {kind} `{word}`. Did you mean `{}`?", nearest(word, valid))
}

impl FromText for String {
    fn from_text(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }
}

impl FromText for Source {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|advice| format!("unknown user source: {advice}"))
    }
}

impl FromText for RuleId {
    fn from_text(text: &str) -> Result<Self, String> {
        let ids = RULES.iter().map(|rule| rule.id);
        let found = ids.clone().find(|id| id.eq_ignore_ascii_case(text.trim()));
        found.map(Self).ok_or_else(|| unknown("rule", text, ids))
    }
}

impl FromText for Severity {
    fn from_text(text: &str) -> Result<Self, String> {
        Self::from_str(text, true)
            .map_err(|_| unknown("severity", text, ["critical", "high", "medium", "low", "info"]))
    }
}

impl FromText for GapCode {
    fn from_text(text: &str) -> Result<Self, String> {
        let codes = <Self as strum::VariantArray>::VARIANTS.iter().copied();
        let found = codes.clone().find(|code| code.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| unknown("gap", text, codes.map(Self::name)))
    }
}

impl FromText for Age {
    const EXPECTED: &str = "a time in quotes, such as \"15m\"";

    fn from_text(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(time) => Ok(Self(time.as_nanos().try_into().unwrap_or(Nanos::MAX))),
            Err(_) => Err(unknown("duration", text, [nearest_duration(text).as_str()])),
        }
    }
}

/// Keeps the number and corrects the unit. What is missing comes from the example, `15m`.
fn nearest_duration(text: &str) -> String {
    let number: String = text.chars().take_while(char::is_ascii_digit).take(9).collect();
    let number = if number.is_empty() { "15" } else { &number };
    let unit = shorten(text.trim_start_matches(|letter: char| !letter.is_alphabetic()), MAX_QUOTED);
    let unit = nearest(if unit.is_empty() { "m" } else { unit }, UNITS);
    format!("{number}{unit}")
}

/// The keys of a `[[workflow]]`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WorkflowKeys {
    /// The name is only for those who read the file.
    #[serde(rename = "name")]
    _name: IgnoredAny,
    #[serde(deserialize_with = "strings")]
    steps: Vec<String>,
}

impl FromTable for Workflow {
    type Keys = WorkflowKeys;

    fn from_keys(keys: WorkflowKeys) -> Result<Self, String> {
        if keys.steps.len() < 2 {
            return Err("this must be a workflow with at least two `steps`".into());
        }
        Ok(Self { steps: keys.steps })
    }
}

/// The keys of a `[[silence]]`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SilenceKeys {
    #[serde(deserialize_with = "optional")]
    rule: Option<RuleId>,
    #[serde(deserialize_with = "optional")]
    state: Option<String>,
    #[serde(deserialize_with = "optional")]
    tool: Option<String>,
    #[serde(deserialize_with = "optional")]
    reason: Option<String>,
}

impl FromTable for Silence {
    type Keys = SilenceKeys;

    fn from_keys(keys: SilenceKeys) -> Result<Self, String> {
        let RuleId(rule) = keys.rule.ok_or("this must be a silence with a `rule`")?;
        let reason = keys.reason.filter(|reason| !reason.trim().is_empty());
        let reason = reason.ok_or("this must be a silence with a `reason`")?;
        Ok(Self { rule, state: keys.state, tool: keys.tool, reason })
    }
}
