//! What SQL statements do, and what their values mean.
//!
//! It works on tokens and builds no syntax tree. A full parser refuses a statement for one clause that
//! it does not know, while this only loses the name of a value.

mod columns;
mod settings;
mod tables;
mod tokens;

pub use settings::MAX_SETTINGS;
pub use tokens::Dialect;

use super::{
    Effect, SlotKind,
    pairs::Weight,
    reader::{Asked, Origin, hash_of},
    values::{OVERHEAD_BYTES, Slots},
    words::shown_name,
};
use rustc_hash::FxHasher;
use settings::Setting;
use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};
use tables::Tables;
use tokens::{Token, Tokens, bare_at};

/// Of one query. An insert of some thousand rows fits.
const MAX_TOKENS: usize = 1 << 17;
/// Of one query. Only migrations come near it.
const MAX_STATEMENTS: usize = 1024;
/// Parentheses that are nested deeper give their values no column.
const MAX_DEPTH: usize = 64;

const READS: [&str; 11] = [
    "select", "values", "table", "show", "fetch", "declare", "call", "execute", "explain",
    "describe", "copy",
];
const WRITES: [&str; 7] = ["insert", "update", "delete", "merge", "replace", "truncate", "notify"];
/// These have no slots, since some of them carry passwords.
const OTHERS: [&str; 28] = [
    "begin",
    "start",
    "commit",
    "end",
    "rollback",
    "abort",
    "savepoint",
    "release",
    "set",
    "reset",
    "discard",
    "use",
    "create",
    "alter",
    "drop",
    "grant",
    "revoke",
    "listen",
    "unlisten",
    "prepare",
    "deallocate",
    "close",
    "lock",
    "unlock",
    "do",
    "analyze",
    "vacuum",
    "refresh",
];

/// Where a value comes from.
#[derive(Clone)]
enum Source {
    Text(String),
    Parameter(usize),
}

impl Source {
    fn of(token: &Token) -> Option<Self> {
        match token {
            Token::Literal(text) => Some(Self::Text(text.clone())),
            Token::Parameter(index) => Some(Self::Parameter(*index)),
            _ => None,
        }
    }

    fn value<'a>(&'a self, parameters: &'a [Option<String>]) -> Option<&'a str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Parameter(index) => parameters.get(*index)?.as_deref(),
        }
    }
}

/// A slot whose value may not be bound yet.
struct Template {
    kind: SlotKind,
    name: Arc<str>,
    source: Source,
}

pub struct Statement {
    shape: Arc<str>,
    id: u64,
    effect: Effect,
    templates: Vec<Template>,
    settings: Vec<Setting>,
    is_cut: bool,
    /// A stored procedure may give several results.
    pub is_procedure_call: bool,
}

/// The statements of a query, without the empty ones. `is_cut` says that its end is missing.
pub fn parse(sql: &[u8], dialect: Dialect, is_cut: bool) -> Vec<Statement> {
    let sql = String::from_utf8_lossy(sql);
    let tokens: Vec<Token> = Tokens::new(&sql, dialect).take(MAX_TOKENS).collect();
    let mut parts = tokens.split(|token| token.bare() == ";").filter(|part| !part.is_empty());
    let mut statements: Vec<_> =
        parts.by_ref().take(MAX_STATEMENTS).map(|part| Statement::of(part, dialect)).collect();
    if let Some(last) = statements.last_mut() {
        last.is_cut = is_cut || tokens.len() == MAX_TOKENS || parts.next().is_some();
    }
    statements
}

/// The verb as it is shown, and what it does. Only known verbs are shown.
fn classify(verb: &str) -> (String, Effect) {
    let effect = match verb {
        "begin" | "start" => Effect::Begin,
        "commit" | "end" | "rollback" | "abort" => Effect::End,
        _ if READS.contains(&verb) => Effect::Read,
        _ if WRITES.contains(&verb) => Effect::Write,
        _ if OTHERS.contains(&verb) => Effect::Other,
        _ => return ("OTHER".into(), Effect::Other),
    };
    (verb.to_ascii_uppercase(), effect)
}

/// The first word. After `WITH` it is the first verb that writes, if there is one.
fn verb_of<'a>(tokens: &'a [Token]) -> &'a str {
    let first = tokens.iter().map(Token::bare).find(|word| *word != "(").unwrap_or_default();
    if first != "with" {
        return first;
    }
    let writes = |pair: &&[Token]| {
        matches!(pair[0].bare(), "(" | ")")
            && matches!(pair[1].bare(), "insert" | "update" | "delete" | "merge")
    };
    tokens.windows(2).find(writes).map_or("select", |pair| pair[1].bare())
}

/// Leaves out values and schemas, which are slots, and the length of each list of values.
fn id_of(tokens: &[Token], tables: &Tables) -> u64 {
    let mut hasher = FxHasher::default();
    let mut is_in_list = false;
    for (index, token) in tokens.iter().enumerate() {
        let is_value = matches!(token, Token::Literal(_) | Token::Parameter(_));
        if is_value && columns::is_part_of_name(tokens, index) {
            token.hash(&mut hasher);
        } else if is_value || (is_in_list && token.bare() == ",") {
            if !std::mem::replace(&mut is_in_list, true) {
                hasher.write_u8(0);
            }
        } else {
            is_in_list = false;
            if !token.name().is_some_and(|name| tables.is_slot(name)) {
                token.hash(&mut hasher);
            }
        }
    }
    hasher.finish()
}

impl Statement {
    fn new(shape: String, id: u64, effect: Effect) -> Self {
        Self {
            shape: shape.into(),
            id,
            effect,
            templates: Vec::new(),
            settings: Vec::new(),
            is_cut: false,
            is_procedure_call: false,
        }
    }

    fn of(tokens: &[Token], dialect: Dialect) -> Self {
        if let Some(statement) = settings::statement(tokens, dialect) {
            return statement;
        }
        let verb = verb_of(tokens);
        let (mut shape, mut effect) = classify(verb);
        // A rollback to a savepoint stays in its transaction.
        if effect == Effect::End && (1..3).any(|index| bare_at(tokens, index) == "to") {
            effect = Effect::Other;
        }
        if !matches!(effect, Effect::Read | Effect::Write) {
            let id = hash_of(&shape);
            return Self::new(shape, id, effect);
        }
        let tables = Tables::of(tokens);
        let settings = settings::calls_of_set_config(tokens);
        match tables.main() {
            Some(table) => shape = format!("{shape} {table}"),
            None if !settings.is_empty() => shape += " set_config",
            None => {}
        }
        let id = id_of(tokens, &tables);
        let mut templates = tables.templates();
        templates.extend(columns::templates(tokens, &tables, &settings, &unnamed(&shape, id)));
        let is_procedure_call = verb == "call";
        Self { templates, settings, is_procedure_call, ..Self::new(shape, id, effect) }
    }

    /// One that was prepared before the attach. Its reply may have given its verb and its table.
    pub fn unknown(id: u64, verb: &str, table: Option<&str>, parameters: usize) -> Self {
        let (verb, effect) = match classify(&verb.to_ascii_lowercase()) {
            (verb, _) if verb == "OTHER" => ("EXECUTE".into(), Effect::Read),
            known => known,
        };
        let shape = format!("{verb} {}", table.map_or("(prepared)".into(), shown_name));
        let prefix = unnamed("prepared", id);
        let template = |index| Template {
            kind: SlotKind::Filter,
            name: format!("{prefix} {}", index + 1).into(),
            source: Source::Parameter(index),
        };
        Self { templates: (0..parameters).map(template).collect(), ..Self::new(shape, id, effect) }
    }

    /// Whether it drops the connection's prepared statements too.
    pub fn resets_everything(&self) -> bool {
        &*self.shape == "DISCARD ALL"
    }

    /// A parameter that is null gives no slot.
    pub fn bind(&self, parameters: &[Option<String>], origin: Origin) -> Asked {
        let mut slots = Slots::default();
        let effect = settings::bind(&self.settings, parameters, &mut slots);
        for Template { kind, name, source } in &self.templates {
            if let Some(value) = source.value(parameters) {
                slots.add(*kind, name.clone(), value);
            }
        }
        slots.is_cut |= self.is_cut;
        let effect = effect.unwrap_or_else(|| self.effect.clone());
        Asked { origin, shape: self.shape.clone(), statement: self.id, effect, slots }
    }
}

/// How the names of a statement's values start where they have no column.
fn unnamed(shape: &str, id: u64) -> String {
    format!("{shape} #{:08x}", id as u32)
}

impl Weight for Source {
    fn weight(&self) -> usize {
        OVERHEAD_BYTES + self.value(&[]).map_or(0, str::len)
    }
}

impl Weight for Statement {
    fn weight(&self) -> usize {
        let templates = self.templates.iter().map(|slot| slot.name.len() + slot.source.weight());
        OVERHEAD_BYTES + templates.chain(self.settings.iter().map(Setting::weight)).sum::<usize>()
    }
}
