//! The config file. `docs/config.md` describes its keys.

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use skillspy_analysis::{
    policy::{Policy, Silence, Workflow},
    rules::{RULES, Severity},
};
use skillspy_detect::wire::users::Source;
use skillspy_event::{Nanos, gaps::GapCode};
use std::{fs::File, io::Read, path::Path};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

const MAX_BYTES: u64 = 1 << 20;
const KEYS: [&str; 11] = [
    "accept_gaps",
    "user_from",
    "private_tools",
    "shared_state",
    "sessions",
    "logins",
    "fail_on",
    "workflow",
    "handle_ages",
    "severity",
    "silence",
];
const UNITS: [&str; 10] =
    ["ms", "s", "m", "h", "d", "seconds", "minutes", "hours", "days", "weeks"];

#[derive(Debug, Default)]
pub struct Config {
    pub user_from: Vec<Source>,
    pub sessions: Vec<String>,
    pub fail_on: Option<Severity>,
    pub policy: Policy,
}

/// Where in the file, and what.
type Parsed<T> = Result<T, (usize, String)>;
type Value<'a> = Spanned<DeValue<'a>>;

fn nearest<'a>(word: &str, valid: impl IntoIterator<Item = &'a str>) -> &'a str {
    valid
        .into_iter()
        .min_by_key(|name| strsim::damerau_levenshtein(&word.to_lowercase(), &name.to_lowercase()))
        .unwrap_or_default()
}

fn unknown<'a>(
    kind: &str,
    word: &str,
    at: usize,
    valid: impl IntoIterator<Item = &'a str>,
) -> (usize, String) {
    let word = skillspy_event::text::shorten(word, 64);
    (at, format!("unknown {kind} `{word}`. Did you mean `{}`?", nearest(word, valid)))
}

fn expected<T>(found: Option<T>, value: &Value, what: &str) -> Parsed<T> {
    found.ok_or_else(|| (value.span().start, format!("this must be {what}")))
}

fn text<'a>(value: &'a Value) -> Parsed<&'a str> {
    expected(value.get_ref().as_str(), value, "a string in quotes")
}

/// One item may stand without its brackets.
fn items<'a, 'b>(value: &'a Value<'b>) -> Vec<&'a Value<'b>> {
    value.get_ref().as_array().map_or(vec![value], |array| array.iter().collect())
}

fn texts(value: &Value) -> Parsed<Vec<String>> {
    items(value).into_iter().map(|item| text(item).map(str::to_owned)).collect()
}

fn table<'a, 'b>(value: &'a Value<'b>) -> Parsed<&'a DeTable<'b>> {
    expected(value.get_ref().as_table(), value, "a table")
}

fn check_keys(table: &DeTable, valid: &[&'static str]) -> Parsed<()> {
    let stranger = table.keys().find(|key| !valid.contains(&&**key.get_ref()));
    stranger.map_or(Ok(()), |key| {
        Err(unknown("key", key.get_ref(), key.span().start, valid.iter().copied()))
    })
}

fn rule(id: &str, at: usize) -> Parsed<&'static str> {
    let ids = RULES.iter().map(|rule| rule.id);
    ids.clone()
        .find(|known| known.eq_ignore_ascii_case(id.trim()))
        .ok_or_else(|| unknown("rule", id, at, ids))
}

fn severity(value: &Value) -> Parsed<Severity> {
    let name = text(value)?;
    Severity::from_str(name, true).map_err(|_| {
        unknown("severity", name, value.span().start, ["critical", "high", "medium", "low", "info"])
    })
}

fn gap_code(value: &Value) -> Parsed<GapCode> {
    let name = text(value)?;
    let codes = <GapCode as strum::VariantArray>::VARIANTS.iter().copied();
    let found = codes.clone().find(|code| code.name().eq_ignore_ascii_case(name.trim()));
    found.ok_or_else(|| unknown("gap", name, value.span().start, codes.map(GapCode::name)))
}

fn duration(value: &Value) -> Parsed<Nanos> {
    let written = expected(value.get_ref().as_str(), value, "a time in quotes, such as \"15m\"")?;
    humantime::parse_duration(&written.to_lowercase())
        .map(|time| time.as_nanos().try_into().unwrap_or(Nanos::MAX))
        .map_err(|_| {
            let unit = skillspy_event::text::shorten(
                written.trim_start_matches(|letter: char| !letter.is_alphabetic()),
                64,
            );
            let number: String = written.chars().take_while(char::is_ascii_digit).take(9).collect();
            let guess = format!(
                "{}{}",
                if number.is_empty() { "15" } else { &number },
                nearest(if unit.is_empty() { "m" } else { unit }, UNITS)
            );
            unknown("duration", written, value.span().start, [guess.as_str()])
        })
}

fn workflow(value: &Value) -> Parsed<Workflow> {
    let table = table(value)?;
    check_keys(table, &["name", "steps"])?;
    let steps = table.get("steps").map(texts).transpose()?.filter(|steps| steps.len() > 1);
    Ok(Workflow { steps: expected(steps, value, "a workflow with at least two `steps`")? })
}

fn silence(value: &Value) -> Parsed<Silence> {
    let table = table(value)?;
    check_keys(table, &["rule", "state", "tool", "reason"])?;
    let field =
        |name: &str| table.get(name).map(|value| text(value).map(str::to_owned)).transpose();
    let id = expected(table.get("rule"), value, "a silence with a `rule`")?;
    let rule = rule(text(id)?, id.span().start)?;
    let reason = expected(
        field("reason")?.filter(|reason| !reason.trim().is_empty()),
        value,
        "a silence with a `reason`",
    )?;
    Ok(Silence { rule, state: field("state")?, tool: field("tool")?, reason })
}

impl Config {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let (shown, mut bytes) = (path.display(), Vec::new());
        let read =
            File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        read.map_err(|error| {
            anyhow!("cannot read {shown}: {error}. Check the path given to --config")
        })?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "{shown} is larger than 1 MiB. Is it the config file?"
        );
        let source = String::from_utf8(bytes)
            .map_err(|_| anyhow!("{shown} is not UTF-8 text. Save it as UTF-8"))?;
        Self::parse(&source).map_err(|error| anyhow!("{shown}, {error}"))
    }

    fn parse(source: &str) -> Result<Self, String> {
        let source = source.strip_prefix('\u{feff}').unwrap_or(source);
        let document = DeTable::parse(source).map_err(|error| {
            (
                error.span().map_or(0, |span| span.start),
                format!("this is not TOML: {}", error.message()),
            )
        });
        document.and_then(|document| Self::of(document.get_ref())).map_err(|(at, message)| {
            format!(
                "line {}: {message}",
                1 + source.bytes().take(at).filter(|&byte| byte == b'\n').count()
            )
        })
    }

    fn of(document: &DeTable) -> Parsed<Self> {
        check_keys(document, &KEYS)?;
        let list = |key: &str| document.get(key).map(items).unwrap_or_default().into_iter();
        let names = |key: &str| document.get(key).map_or(Ok(Vec::new()), texts);
        let pairs = |key: &str| Ok(document.get(key).map(table).transpose()?.into_iter().flatten());
        let source = |value: &Value| {
            text(value)?
                .parse()
                .map_err(|advice| (value.span().start, format!("unknown user source: {advice}")))
        };
        let policy = Policy {
            accept_gaps: list("accept_gaps").map(gap_code).collect::<Parsed<_>>()?,
            logins: names("logins")?,
            workflows: list("workflow").map(workflow).collect::<Parsed<_>>()?,
            private_tools: names("private_tools")?,
            shared_state: names("shared_state")?,
            handle_ages: pairs("handle_ages")?
                .map(|(tool, age)| Ok((tool.get_ref().to_string(), duration(age)?)))
                .collect::<Parsed<_>>()?,
            severities: pairs("severity")?
                .map(|(id, value)| Ok((rule(id.get_ref(), id.span().start)?, severity(value)?)))
                .collect::<Parsed<_>>()?,
            silences: list("silence").map(silence).collect::<Parsed<_>>()?,
        };
        Ok(Self {
            user_from: list("user_from").map(source).collect::<Parsed<_>>()?,
            sessions: names("sessions")?,
            fail_on: document.get("fail_on").map(severity).transpose()?,
            policy,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    const EXAMPLE: &str = "fail_on = 'HIGH'\nuser_from = 'header:X-Org'\n[handle_ages]\n'*' = '15M'\n[severity]\nspy-handle-002 = 'Low'\n\
        [[workflow]]\nsteps = ['a', 'b']\n[[silence]]\nrule = 'sa-skl-mem-004'\nreason = 'known'\n";

    #[test]
    fn reads_a_file_as_people_save_it() {
        let config = Config::parse(&format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"))).unwrap();
        assert_eq!(
            (config.fail_on, config.policy.max_age("any")),
            (Some(Severity::High), Some(900_000_000_000))
        );
        assert_eq!(
            (config.policy.severities, config.policy.silences[0].rule),
            (vec![("SPY-HANDLE-002", Severity::Low)], "SA-SKL-MEM-004")
        );
    }

    #[test]
    fn names_the_line_and_the_nearest_valid_word() {
        for (right, wrong, message) in [
            (
                "user_from",
                "users_from",
                "line 2: unknown key `users_from`. Did you mean `user_from`?",
            ),
            ("steps", "stesp", "line 8: unknown key `stesp`. Did you mean `steps`?"),
            (
                "mem-004",
                "mem-04",
                "line 10: unknown rule `sa-skl-mem-04`. Did you mean `SA-SKL-MEM-004`?",
            ),
            ("15M", "15 minuts", "line 4: unknown duration `15 minuts`. Did you mean `15minutes`?"),
            ("HIGH", "hihg", "line 1: unknown severity `hihg`. Did you mean `high`?"),
            ("reason = 'known'", "", "line 9: this must be a silence with a `reason`"),
        ] {
            assert_eq!(Config::parse(&EXAMPLE.replace(right, wrong)).unwrap_err(), message);
        }
    }

    #[test]
    fn gaps_are_accepted_by_their_codes() {
        let accepted =
            Config::parse("accept_gaps = ['Lost-Events', 'http2']").unwrap().policy.accept_gaps;
        assert_eq!(accepted, [GapCode::LostEvents, GapCode::Http2]);
        assert_eq!(
            Config::parse("accept_gaps = ['lost_event']").unwrap_err(),
            "line 1: unknown gap `lost_event`. Did you mean `lost-events`?"
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_damage_is_read_or_refused_with_a_line(at in 0..EXAMPLE.len(), noise in "[\\[\\]'=\n.é0-9a-z]{0,4}") {
            let damaged = format!("{}{noise}{}", &EXAMPLE[..at], &EXAMPLE[at + 1..]);
            prop_assert!(Config::parse(&damaged).err().is_none_or(|message| message.starts_with("line ")));
        }
    }
}
