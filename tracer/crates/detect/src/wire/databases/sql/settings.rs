//! The statements and the function that change a connection's settings.

use super::{
    Dialect, Source, Statement,
    tokens::{Token, bare_at},
};
use crate::wire::databases::{
    Effect, SlotKind, pairs::Weight, reader::hash_of, values::Slots, words::shown_name,
};
use std::ops::Range;

/// Of one statement. PostgREST, which sets the most, sets about ten.
pub const MAX_SETTINGS: usize = 64;
/// Of one call of `set_config`, with its casts.
const MAX_CALL_TOKENS: usize = 64;

pub struct Setting {
    name: Source,
    /// `None` puts back the default.
    value: Option<Source>,
    is_local: Source,
    /// Where a call of `set_config` stands in its statement.
    pub tokens: Range<usize>,
}

impl Setting {
    fn new(name: &str, value: Option<Source>, is_local: bool) -> Self {
        let is_local = Source::Text(is_local.to_string());
        Self { name: Source::Text(name.into()), value, is_local, tokens: 0..0 }
    }
}

impl Weight for Setting {
    fn weight(&self) -> usize {
        [&self.name, &self.is_local].into_iter().chain(&self.value).map(Source::weight).sum()
    }
}

/// The one name of a setting that has several.
fn usual_name(name: &str) -> &str {
    match name {
        "authorization" | "session_authorization" => "role",
        "schema" => "search_path",
        "time" => "timezone",
        _ => name.trim_start_matches("@@").trim_start_matches("session."),
    }
}

/// The name at the front, and the tokens after it.
fn split_name<'a>(tokens: &'a [Token<'a>]) -> (String, &'a [Token<'a>]) {
    let mut length = 1;
    while bare_at(tokens, length) == "." {
        length += 2;
    }
    let (name, rest) = tokens.split_at(length.min(tokens.len()));
    let name = name.iter().filter_map(Token::name).collect::<Vec<_>>().join(".");
    (usual_name(&name.to_ascii_lowercase()).into(), rest)
}

/// The first parameter, or else the words and literals as a list.
fn value_of(tokens: &[Token]) -> Option<Source> {
    let mut parts = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        match token {
            Token::Parameter(index) => return Some(Source::Parameter(*index)),
            Token::Literal(text) => parts.push(text.as_str()),
            _ if matches!(token.bare(), "default" | "none" | "null" | "as") => {}
            _ if matches!(bare_at(tokens, index.wrapping_sub(1)), "::" | "as") => {}
            _ if bare_at(tokens, index + 1) == "(" => {}
            _ => parts.extend(token.name()),
        }
    }
    (!parts.is_empty()).then(|| Source::Text(parts.join(", ")))
}

/// Divides at the commas outside of parentheses.
fn split_list<'a>(tokens: &'a [Token<'a>]) -> impl Iterator<Item = &'a [Token<'a>]> {
    let mut depth = 0;
    tokens.split(move |token| {
        depth += i32::from(token.bare() == "(") - i32::from(token.bare() == ")");
        depth == 0 && token.bare() == ","
    })
}

fn without_scope<'a>(mut tokens: &'a [Token<'a>]) -> &'a [Token<'a>] {
    while matches!(bare_at(tokens, 0), "local" | "session") && bare_at(tokens, 1) != "." {
        tokens = &tokens[1..];
    }
    tokens
}

/// What follows `SET`.
fn assignment(tokens: &[Token], dialect: Dialect) -> Option<Setting> {
    // MySQL's `LOCAL` means the session.
    let is_local = dialect == Dialect::Postgres && bare_at(tokens, 0) == "local";
    let (name, rest) = split_name(without_scope(tokens));
    let is_no_setting = matches!(
        name.split('.').next()?,
        "" | "transaction" | "constraints" | "characteristics" | "password" | "global" | "persist"
    );
    let has_sign = matches!(bare_at(rest, 0), "=" | ":=" | "to" | "zone");
    (!is_no_setting)
        .then(|| Setting::new(&name, value_of(&rest[usize::from(has_sign)..]), is_local))
}

/// `SET`, `RESET`, `DISCARD ALL` or `USE`.
pub fn statement(tokens: &[Token], dialect: Dialect) -> Option<Statement> {
    let (verb, rest) = tokens.split_first()?;
    let settings: Vec<Setting> = match (verb.bare(), dialect) {
        ("reset" | "discard", Dialect::Postgres) if bare_at(rest, 0) == "all" => {
            let shape = format!("{} ALL", verb.bare().to_ascii_uppercase());
            return Some(Statement::new(shape.clone(), hash_of(shape), Effect::Reset(None)));
        }
        ("reset", Dialect::Postgres) => {
            vec![Setting::new(&split_name(without_scope(rest)).0, None, false)]
        }
        ("set", Dialect::Postgres) => vec![assignment(rest, dialect)?],
        ("set", Dialect::Mysql) => split_list(rest)
            .filter_map(|part| assignment(part, dialect))
            .take(MAX_SETTINGS)
            .collect(),
        ("use", _) => vec![Setting::new("database", value_of(rest), false)],
        _ => return None,
    };
    let names: Vec<&str> = settings.iter().filter_map(|setting| setting.name.value(&[])).collect();
    let shape = match (verb.bare(), names.first()?) {
        ("use", _) => "USE".into(),
        (verb, name) => {
            format!("{} {}", verb.to_ascii_uppercase(), shown_name(name.trim_start_matches('@')))
        }
    };
    let id = hash_of((&shape, names));
    Some(Statement { settings, ..Statement::new(shape, id, Effect::Set) })
}

pub fn calls_of_set_config(tokens: &[Token]) -> Vec<Setting> {
    let call_at = |index: usize| {
        let mut depth = 0;
        let length = tokens[index + 1..].iter().take(MAX_CALL_TOKENS).position(|token| {
            depth += i32::from(token.bare() == "(") - i32::from(token.bare() == ")");
            depth == 0
        })?;
        let inside = index + 2..index + 1 + length;
        let mut arguments = split_list(tokens.get(inside.clone())?).map(value_of);
        let (name, value, is_local) = (arguments.next()??, arguments.next()?, arguments.next()??);
        Some(Setting { name, value, is_local, tokens: inside })
    };
    let starts = (0..tokens.len()).filter(|&index| tokens[index].bare() == "set_config");
    starts.take(MAX_SETTINGS).filter_map(call_at).collect()
}

/// Adds a slot for each setting, and returns their effect. An empty value is how a custom setting is reset.
pub fn bind(
    settings: &[Setting],
    parameters: &[Option<String>],
    slots: &mut Slots,
) -> Option<Effect> {
    let mut effect = None;
    for setting in settings {
        let Some(name) = setting.name.value(parameters) else { continue };
        let name = name[..name.floor_char_boundary(super::columns::MAX_NAME_BYTES)].to_lowercase();
        let value = setting.value.as_ref().and_then(|value| value.value(parameters)).unwrap_or("");
        let is_local = setting.is_local.value(parameters).is_some_and(|flag| {
            ["t", "true", "1", "on"].iter().any(|yes| flag.eq_ignore_ascii_case(yes))
        });
        if value.is_empty() && !is_local && settings.len() == 1 {
            return Some(Effect::Reset(Some(usual_name(&name).into())));
        }
        slots.add(SlotKind::Setting, usual_name(&name), value);
        let is_all_local = is_local && effect != Some(Effect::Set);
        effect = Some(if is_all_local { Effect::SetLocal } else { Effect::Set });
    }
    effect
}
