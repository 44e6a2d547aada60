//! The users file of `skillspy check`. No message may quote a header's value, which is a credential.

use super::{
    from_toml, read_text,
    shapes::{FromTable, pairs, tables},
};
use anyhow::{Result, anyhow};
use serde::Deserialize;
use skillspy_check::{GivenCall, HeaderMap, HeaderName, HeaderValue, User};
use std::{env, path::Path};

const MAX_USERS: usize = 32;
const MAX_NAME_BYTES: usize = 64;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UsersFile {
    #[serde(deserialize_with = "tables", rename = "user")]
    pub users: Vec<User>,
    #[serde(deserialize_with = "tables", rename = "call")]
    pub calls: Vec<GivenCall>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UserKeys {
    name: String,
    tenant: Option<String>,
    #[serde(default, deserialize_with = "pairs")]
    headers: Vec<(String, String)>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallKeys {
    tool: String,
    #[serde(default)]
    arguments: serde_json::Map<String, serde_json::Value>,
}

/// Replaces each `${NAME}` by that variable.
fn expand(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<String, String> {
    let mut parts = text.split("${");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let is_name = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let (name, rest) = part
            .split_once('}')
            .filter(|(name, _)| is_name(name))
            .ok_or("a `${` starts no variable. Write it as ${NAME}")?;
        let value = variable(name).filter(|value| !value.trim().is_empty()).ok_or_else(|| {
            format!("the environment variable {name} is not set. Export it, and under sudo add --preserve-env={name}")
        })?;
        expanded.extend([value.trim(), rest]);
    }
    Ok(expanded)
}

impl FromTable for User {
    type Keys = UserKeys;

    fn from_keys(UserKeys { name, tenant, headers: given }: UserKeys) -> Result<Self, String> {
        let is_plain = |text: &str| {
            (1..=MAX_NAME_BYTES).contains(&text.len())
                && text.trim() == text
                && !text.contains(char::is_control)
        };
        if !is_plain(&name) || !tenant.as_deref().is_none_or(is_plain) {
            return Err(format!(
                "a name or a tenant must be one short line of at most {MAX_NAME_BYTES} bytes"
            ));
        }
        let mut headers = HeaderMap::new();
        for (header, value) in given {
            let header = header.parse::<HeaderName>().map_err(|_| {
                format!("{name} has a header whose name is not valid. Write it as Name = \"value\"")
            })?;
            let value = expand(&value, |name| env::var(name).ok())?;
            let mut value = HeaderValue::from_bytes(value.trim().as_bytes()).map_err(|_| {
                format!(
                    "{name}'s header {header} has a line break or the like in it. Take that out"
                )
            })?;
            value.set_sensitive(true);
            headers.insert(header, value);
        }
        Ok(Self { name: name.into(), tenant: tenant.map(Into::into), headers })
    }
}

impl FromTable for GivenCall {
    type Keys = CallKeys;

    fn from_keys(CallKeys { tool, arguments }: CallKeys) -> Result<Self, String> {
        Ok(Self { tool, arguments })
    }
}

impl UsersFile {
    pub fn load(path: &Path) -> Result<Self> {
        let source = read_text(path, "--users", "users file")?;
        Self::parse(&source).map_err(|error| anyhow!("{}, {error}", path.display()))
    }

    fn parse(source: &str) -> Result<Self, String> {
        let file: Self = from_toml(source)?;
        let count = file.users.len();
        if count < 2 {
            return Err(format!(
                "which has {count} [[user]]: isolation takes at least two users. Add one with a name and headers"
            ));
        }
        if count > MAX_USERS {
            return Err(format!(
                "which has {count} users: at most {MAX_USERS} are taken. Two to four are enough"
            ));
        }
        for (index, user) in file.users.iter().enumerate() {
            for other in &file.users[..index] {
                if other.name == user.name {
                    return Err(format!(
                        "which has two users named {}: give each a name of their own",
                        user.name
                    ));
                }
                if are_one_login(&other.headers, &user.headers) {
                    return Err(format!(
                        "in which {} and {} have the same credential: the server would take them for one user. Give each their own headers",
                        other.name, user.name
                    ));
                }
            }
        }
        Ok(file)
    }
}

/// Users may share a gateway's credential, if a header that can name a user tells them apart.
fn are_one_login(one: &HeaderMap, other: &HeaderMap) -> bool {
    let is_incidental = |name: &HeaderName| {
        skillspy_event::names::Name::of(name.as_str()).has(&[
            "accept",
            "agent",
            "language",
            "request",
            "trace",
            "correlation",
            "content",
        ])
    };
    one.keys()
        .chain(other.keys())
        .all(|name| is_incidental(name) || one.get(name) == other.get(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str =
        "[[user]]\nname = \"odile\"\nheaders = { Authorization = \"Bearer planted\" }\n";

    fn error(rest: &str) -> String {
        let error = UsersFile::parse(&format!("{FIRST}{rest}")).err().unwrap();
        assert!(!error.contains("planted"), "{error}");
        error
    }

    #[test]
    fn a_file_as_people_save_it_is_read() {
        let second = "[[user]]\nname = \"pavel\"\ntenant = \"south\"\n[user.headers]\nX-Api-Key = \"other\"\n[[call]]\ntool = \"get\"\narguments = { id = 17 }\n";
        let file =
            UsersFile::parse(&format!("\u{feff}{FIRST}{second}").replace('\n', "\r\n")).unwrap();
        assert_eq!(
            (&file.users[1].headers["x-api-key"], &file.calls[0].arguments["id"]),
            (&"other".parse().unwrap(), &17.into())
        );
    }

    #[test]
    fn each_mistake_is_named_and_no_credential_is_quoted() {
        for (rest, cause) in [
            ("", "at least two users"),
            (
                "[[user]]\nname = \"pavel\"\nheaders = { authorization = \"Bearer planted\", User-Agent = \"a\" }",
                "odile and pavel have the same credential",
            ),
            ("[[user]]\nname = \"odile\"", "two users named odile"),
            (
                "[[user]]\nname = \"pavel\"\nheaders = { A = \"planted ${SKILLSPY_UNSET}\" }",
                "SKILLSPY_UNSET is not set",
            ),
            (
                "[[user]]\nname = \"pavel\"\nheaders = \"Bearer planted\"",
                "line 6: this must be a table",
            ),
            ("[[user]]\nname = \"pavel\"\nheaders = { A = \"planted\\nB: c\" }", "line break"),
            ("[[user]]\nname = \"pavel\"\nheader = {}", "headers"),
            ("[[user]]\nname = \"pavel\"\nheaders = { A = Bearer planted }", "not TOML"),
        ] {
            assert!(error(rest).contains(cause), "{}", error(rest));
        }
    }

    #[test]
    fn variables_are_filled_in() {
        assert_eq!(
            expand("Bearer ${A}.${B}", |name| Some(format!("{name}1\n"))).unwrap(),
            "Bearer A1.B1"
        );
    }
}
