//! The tables of a statement, and which of them a column belongs to.

use super::{
    MAX_DEPTH, Source, Template,
    tokens::{Token, bare_at},
};
use crate::wire::databases::{SlotKind, words::shown_name};

/// Of one statement. The columns of further tables go by their qualifiers.
const MAX_TABLES: usize = 64;
/// A word after a table that is none of these is its alias.
const AFTER_TABLE: [&str; 30] = [
    "where",
    "join",
    "inner",
    "left",
    "right",
    "full",
    "cross",
    "natural",
    "on",
    "using",
    "set",
    "values",
    "value",
    "select",
    "group",
    "order",
    "limit",
    "offset",
    "having",
    "union",
    "except",
    "intersect",
    "returning",
    "for",
    "default",
    "window",
    "fetch",
    "with",
    "to",
    "from",
];

struct Table<'a> {
    schema: Option<&'a str>,
    name: &'a str,
    shown: String,
    alias: Option<&'a str>,
    /// The query that names it.
    query: Query,
}

/// The statement itself, a subquery, or a further `SELECT` in one of them: the index of its first token.
pub type Query = usize;

#[derive(Default)]
pub struct Tables<'a> {
    tables: Vec<Table<'a>>,
    /// The names that `WITH` gives to subqueries.
    subqueries: Vec<&'a str>,
}

/// What is known inside one pair of parentheses.
#[derive(Clone, Copy, Default)]
struct Level {
    query: Query,
    /// `FROM` has other meanings in a function's arguments.
    is_query: bool,
    is_in_from: bool,
}

pub fn starts_query(word: &str) -> bool {
    matches!(word, "select" | "with" | "insert" | "update" | "delete")
}

/// The last two parts of the dotted name at an index, and the index after it.
pub fn dotted_name<'a>(
    tokens: &'a [Token],
    mut index: usize,
) -> Option<(Option<&'a str>, &'a str, usize)> {
    let (mut qualifier, mut name) = (None, tokens.get(index)?.name()?);
    while bare_at(tokens, index + 1) == "."
        && let Some(next) = tokens.get(index + 2).and_then(Token::name)
    {
        (qualifier, name, index) = (Some(name), next, index + 2);
    }
    Some((qualifier, name, index + 1))
}

impl<'a> Tables<'a> {
    pub fn of(tokens: &'a [Token]) -> Self {
        let mut found = Self::default();
        let (mut level, mut outer) = (Level { is_query: true, ..Level::default() }, Vec::new());
        for (index, token) in tokens.iter().enumerate() {
            let before = bare_at(tokens, index.wrapping_sub(1));
            let is_before_table = match token.bare() {
                "(" if outer.len() == MAX_DEPTH => break,
                "(" => {
                    outer.push(level);
                    let is_query = starts_query(bare_at(tokens, index + 1));
                    let query = if is_query { index + 1 } else { level.query };
                    if is_query && before == "as" && found.subqueries.len() < MAX_TABLES {
                        found
                            .subqueries
                            .extend(tokens.get(index.wrapping_sub(2)).and_then(Token::name));
                    }
                    level = Level { query, is_query, is_in_from: false };
                    false
                }
                ")" => {
                    level = outer.pop().unwrap_or(level);
                    false
                }
                "from" if level.is_query && before != "distinct" => {
                    level.is_in_from = true;
                    // `COPY` names a file here, and `FETCH` a cursor.
                    !matches!(bare_at(tokens, 0), "copy" | "fetch") || !outer.is_empty()
                }
                // That of an insert or of a union has tables of its own.
                "select" if found.has_query(level.query) => {
                    (level.query, level.is_in_from) = (index, false);
                    false
                }
                "," => level.is_in_from,
                "join" | "into" => true,
                "update" => matches!(before, "" | "(" | ")") && bare_at(tokens, index + 1) != "set",
                "truncate" | "table" | "copy" | "call" => index == 0,
                "where" | "group" | "order" | "limit" | "set" | "returning" | "select" | "for"
                | "window" | "conflict" | "duplicate" => {
                    level.is_in_from = false;
                    false
                }
                _ => false,
            };
            if is_before_table && found.tables.len() < MAX_TABLES {
                found.add(tokens, index + 1, level.query);
            }
        }
        found
    }

    fn add(&mut self, tokens: &'a [Token], index: usize, query: Query) {
        let has_modifier =
            matches!(bare_at(tokens, index), "only" | "lateral" | "table" | "ignore");
        let Some((schema, name, after)) = dotted_name(tokens, index + usize::from(has_modifier))
        else {
            return;
        };
        let alias = tokens.get(after + usize::from(bare_at(tokens, after) == "as"));
        let alias =
            alias.filter(|alias| !AFTER_TABLE.contains(&alias.bare())).and_then(Token::name);
        self.tables.push(Table { schema, name, shown: shown_name(name), alias, query });
    }

    pub fn has_query(&self, query: Query) -> bool {
        self.tables.iter().any(|table| table.query == query)
    }

    fn stored(&self) -> impl Iterator<Item = &Table<'a>> {
        self.tables.iter().filter(|table| !self.subqueries.contains(&table.name))
    }

    /// The table that the statement is named after.
    pub fn main(&self) -> Option<&str> {
        let own = self.stored().find(|table| table.query == 0);
        own.or_else(|| self.stored().next()).map(|table| &*table.shown)
    }

    /// The table of a column. One with no qualifier goes to the first table of its query.
    pub fn owner(&self, qualifier: Option<&str>, query: Query) -> String {
        let Some(qualifier) = qualifier else {
            let own = self.stored().find(|table| table.query == query);
            return own.map(|table| &*table.shown).or(self.main()).unwrap_or_default().into();
        };
        let named = || {
            let is_named = move |table: &&Table| table.alias.unwrap_or(table.name) == qualifier;
            self.tables.iter().filter(is_named)
        };
        let table = named().find(|table| table.query == query).or_else(|| named().next());
        table.map_or_else(|| shown_name(qualifier), |table| table.shown.clone())
    }

    /// Whether `templates` makes a slot of this name.
    pub fn is_slot(&self, name: &str) -> bool {
        let is_numbered = |table: &Table| table.name == name && table.shown != name;
        self.tables.iter().any(|table| table.schema == Some(name) || is_numbered(table))
    }

    /// A schema or a numbered table may be all that tells tenants apart.
    pub fn templates(&self) -> Vec<Template> {
        let mut slots = Vec::new();
        for table in &self.tables {
            slots.extend(table.schema.map(|schema| ("schema", schema)));
            slots.extend((table.shown != table.name).then_some((&*table.shown, table.name)));
        }
        slots.dedup();
        let template = |(name, value): (&str, &str)| Template {
            kind: SlotKind::Filter,
            name: name.into(),
            source: Source::Text(value.into()),
        };
        slots.into_iter().map(template).collect()
    }
}
