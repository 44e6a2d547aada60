//! The config file. `docs/config.md` describes its keys.

mod shapes;
#[cfg(test)]
mod tests;
pub mod users;
mod values;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use shapes::{optional, pairs, strings, tables};
use skillspy_analysis::{
    policy::{Policy, Silence, Workflow},
    rules::Severity,
};
use skillspy_detect::wire::users::Source;
use skillspy_event::gaps::GapCode;
use std::{fs::File, io::Read, mem::take, path::Path};
use toml::de::{DeTable, Deserializer};
use values::{Age, RuleId, unknown};

/// A larger file is most likely the wrong file, such as a recording.
const MAX_BYTES: u64 = 1 << 20;

/// What the file says. Each field but `policy` is a key, and "did you mean" learns the keys from here.
///
/// The private fields are for the rules, and `take_policy` moves them into `policy`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "strings")]
    accept_gaps: Vec<GapCode>,
    #[serde(deserialize_with = "strings")]
    pub user_from: Vec<Source>,
    #[serde(deserialize_with = "strings")]
    pub tenant_from: Vec<Source>,
    #[serde(deserialize_with = "strings")]
    pub refusal_phrases: Vec<String>,
    #[serde(deserialize_with = "strings")]
    shared_tools: Vec<String>,
    #[serde(deserialize_with = "strings")]
    private_tools: Vec<String>,
    #[serde(deserialize_with = "strings")]
    shared_state: Vec<String>,
    #[serde(deserialize_with = "strings")]
    pub sessions: Vec<String>,
    #[serde(deserialize_with = "strings")]
    logins: Vec<String>,
    #[serde(deserialize_with = "optional")]
    pub fail_on: Option<Severity>,
    #[serde(deserialize_with = "tables")]
    workflow: Vec<Workflow>,
    #[serde(deserialize_with = "pairs")]
    handle_ages: Vec<(String, Age)>,
    #[serde(deserialize_with = "pairs")]
    severity: Vec<(RuleId, Severity)>,
    #[serde(deserialize_with = "tables")]
    silence: Vec<Silence>,
    #[serde(skip)]
    pub policy: Policy,
}

impl Config {
    /// With no path, every key has its default.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let source = read_text(path, "--config", "config file")?;
        Self::parse(&source).map_err(|error| anyhow!("{}, {error}", path.display()))
    }

    fn parse(source: &str) -> Result<Self, String> {
        let mut config: Self = from_toml(source)?;
        config.policy = config.take_policy();
        Ok(config)
    }

    fn take_policy(&mut self) -> Policy {
        Policy {
            accept_gaps: take(&mut self.accept_gaps),
            logins: take(&mut self.logins),
            workflows: take(&mut self.workflow),
            private_tools: take(&mut self.private_tools),
            shared_tools: take(&mut self.shared_tools),
            shared_state: take(&mut self.shared_state),
            handle_ages: self.handle_ages.drain(..).map(|(tool, age)| (tool, age.0)).collect(),
            severities: self.severity.drain(..).map(|(id, level)| (id.0, level)).collect(),
            silences: take(&mut self.silence),
        }
    }
}

/// `flag` has named the file, which should be a `kind`.
fn read_text(path: &Path, flag: &str, kind: &str) -> Result<String> {
    let shown = path.display();
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| anyhow!("cannot read {shown}: {error}. Check the path given to {flag}"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{shown} is larger than 1 MiB. Is it the {kind}?");
    String::from_utf8(bytes).map_err(|_| anyhow!("{shown} is not UTF-8 text. Save it as UTF-8"))
}

/// An error starts with its line.
fn from_toml<T: DeserializeOwned>(source: &str) -> Result<T, String> {
    let source = source.strip_prefix('\u{feff}').unwrap_or(source);
    let with_line = |error: &toml::de::Error, message: String| {
        let start = error.span().map_or(0, |span| span.start);
        let line = 1 + source.bytes().take(start).filter(|&byte| byte == b'\n').count();
        format!("line {line}: {message}")
    };
    let document = DeTable::parse(source)
        .map_err(|error| with_line(&error, format!("this is not TOML: {}", error.message())))?;
    T::deserialize(Deserializer::from(document))
        .map_err(|error| with_line(&error, reword(error.message())))
}

/// Turns serde's messages into advice. `toml` passes them on only as text.
fn reword(message: &str) -> String {
    let Some((problem, expected)) = message.rsplit_once(", expected ") else {
        return message.into();
    };
    if let Some(key) = problem.strip_prefix("unknown field `") {
        // The valid keys are listed in backticks.
        let valid = expected.split('`').skip(1).step_by(2);
        unknown("key", key.strip_suffix('`').unwrap_or(key), valid)
    } else if problem.starts_with("invalid type: ") {
        format!("this must be {expected}")
    } else {
        message.into()
    }
}
