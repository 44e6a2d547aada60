//! Names each value of a statement after the column that it is compared with or stored in.
//!
//! Commas and keywords divide a statement into expressions. One that has a column and a comparison
//! names its values. Any other hands its column and its values to the expression around its
//! parentheses. So `id IN ($1, $2)`, `lower(email) = lower($1)` and `$1 = ANY(members)` need no rules
//! of their own.

use super::{
    MAX_DEPTH, Source, Template,
    settings::Setting,
    tables::{Query, Tables, dotted_name, starts_query},
    tokens::{Token, bare_at},
};
use crate::wire::databases::SlotKind;

/// Names are made for each value, so a long one would be copied many times.
pub const MAX_NAME_BYTES: usize = 128;
const COMPARISONS: [&str; 20] = [
    "=", "<>", "!=", "<", ">", "<=", ">=", "<=>", "@>", "<@", "&&", "~", "~*", "?", "like",
    "ilike", "in", "between", "is", "regexp",
];
/// Words inside an expression that are no columns.
const KEYWORDS: [&str; 17] = [
    "not",
    "null",
    "true",
    "false",
    "any",
    "all",
    "array",
    "interval",
    "distinct",
    "exists",
    "binary",
    "default",
    "case",
    "end",
    "by",
    "current_date",
    "current_timestamp",
];

#[derive(Clone, Copy, PartialEq)]
enum Clause {
    /// The list of columns of an insert.
    Columns,
    /// Between the rows of an insert.
    Rows,
    /// The values of one row, or the list of a `SELECT` that gives an insert its rows.
    Row,
    Assignments,
    Other,
}

#[derive(Default)]
struct Expression {
    column: Option<String>,
    is_comparison: bool,
    /// The next `AND` belongs to a `BETWEEN`.
    is_in_range: bool,
    /// The indexes of the tokens that have no name yet.
    values: Vec<usize>,
}

/// What is known inside one pair of parentheses.
struct Level {
    query: Query,
    /// The query that it began with, whose table is the one that is written to.
    first_query: Query,
    clause: Clause,
    /// How many commas the clause has had.
    position: usize,
    /// `INSERT` was seen, and its rows have not begun.
    awaits_rows: bool,
    expression: Expression,
}

struct Walk<'a> {
    tokens: &'a [Token<'a>],
    tables: &'a Tables<'a>,
    level: Level,
    outer: Vec<Level>,
    inserted_columns: Vec<&'a str>,
    /// By the index of the value's token.
    names: Vec<Option<(SlotKind, String)>>,
}

fn is_json_field(tokens: &[Token], index: usize) -> bool {
    matches!(bare_at(tokens, index.wrapping_sub(1)), "->" | "->>" | "#>" | "#>>")
}

/// Whether a literal names a JSON field or a setting, and so is no value.
pub fn is_part_of_name(tokens: &[Token], index: usize) -> bool {
    matches!(tokens[index], Token::Literal(_))
        && (is_json_field(tokens, index)
            || matches!(bare_at(tokens, index.wrapping_sub(2)), "current_setting" | "set_config"))
}

fn short(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

/// A template for each value outside of `settings`. Those with no column are numbered after `unnamed`.
pub fn templates(
    tokens: &[Token],
    tables: &Tables,
    settings: &[Setting],
    unnamed: &str,
) -> Vec<Template> {
    let mut walk = Walk {
        tokens,
        tables,
        level: Level::new(0, Clause::Other),
        outer: Vec::new(),
        inserted_columns: Vec::new(),
        names: vec![None; tokens.len()],
    };
    let mut index = 0;
    while index < tokens.len() && walk.outer.len() < MAX_DEPTH {
        index = walk.step(index);
    }
    walk.end_expression();

    let (mut templates, mut unnamed_count) = (Vec::new(), 0);
    for (index, name) in walk.names.into_iter().enumerate() {
        let Some(source) = Source::of(&tokens[index]) else { continue };
        if is_part_of_name(tokens, index) || settings.iter().any(|set| set.tokens.contains(&index))
        {
            continue;
        }
        let (kind, name) = name.unwrap_or_else(|| {
            unnamed_count += 1;
            (SlotKind::Filter, format!("{unnamed} {unnamed_count}"))
        });
        templates.push(Template { kind, name: name.into(), source });
    }
    templates
}

impl Level {
    fn new(query: Query, clause: Clause) -> Self {
        Self {
            query,
            first_query: query,
            clause,
            position: 0,
            awaits_rows: false,
            expression: Expression::default(),
        }
    }
}

impl Walk<'_> {
    /// Returns the index of the next token to look at.
    fn step(&mut self, index: usize) -> usize {
        let before = bare_at(self.tokens, index.wrapping_sub(1));
        match self.tokens[index].bare() {
            "(" | "[" => self.open(index),
            ")" | "]" => {
                self.end_expression();
                if let Some(outer) = self.outer.pop() {
                    self.level = outer;
                }
            }
            "," => {
                self.end_expression();
                self.level.position += 1;
            }
            "and" if self.level.expression.is_in_range => self.level.expression.is_in_range = false,
            "and" | "or" | "when" | "then" | "else" => self.end_expression(),
            "insert" | "replace" if bare_at(self.tokens, index + 1) != "(" => {
                self.start(Clause::Other);
                self.level.awaits_rows = true;
                self.inserted_columns.clear();
            }
            "values" | "value" if self.level.awaits_rows => self.start(Clause::Rows),
            "select" => {
                self.start(if self.level.awaits_rows { Clause::Row } else { Clause::Other });
                if self.tables.has_query(index) {
                    self.level.query = index;
                }
            }
            word @ ("set" | "update") if word == "set" || before == "key" => {
                self.start(Clause::Assignments);
                self.level.query = self.level.first_query;
            }
            "from" if before == "distinct" => {}
            "from" | "where" | "on" | "join" | "having" | "group" | "order" | "limit"
            | "offset" | "returning" | "union" | "using" => self.start(Clause::Other),
            word if COMPARISONS.contains(&word) => {
                self.level.expression.is_comparison = true;
                self.level.expression.is_in_range |= word == "between";
            }
            word if KEYWORDS.contains(&word) || matches!(before, "::" | "as") => {}
            _ => return self.operand(index),
        }
        index + 1
    }

    fn open(&mut self, index: usize) {
        let is_query = starts_query(bare_at(self.tokens, index + 1));
        let clause = match self.level.clause {
            _ if is_query => Clause::Other,
            Clause::Rows => Clause::Row,
            _ if self.level.awaits_rows => Clause::Columns,
            _ => Clause::Other,
        };
        let inner = Level::new(if is_query { index + 1 } else { self.level.query }, clause);
        self.outer.push(std::mem::replace(&mut self.level, inner));
    }

    fn start(&mut self, clause: Clause) {
        self.end_expression();
        (self.level.clause, self.level.position, self.level.awaits_rows) = (clause, 0, false);
    }

    fn operand(&mut self, index: usize) -> usize {
        let expression = &mut self.level.expression;
        let Some((qualifier, name, after)) = dotted_name(self.tokens, index) else {
            match (&self.tokens[index], &mut expression.column) {
                (Token::Literal(field), Some(column)) if is_json_field(self.tokens, index) => {
                    *column = short(&format!("{column}.{field}")).into();
                }
                (Token::Literal(_) | Token::Parameter(_), _) => expression.values.push(index),
                _ => {}
            }
            return index + 1;
        };
        if self.level.clause == Clause::Columns {
            self.inserted_columns.push(name);
        } else if expression.column.is_none() && bare_at(self.tokens, after) != "(" {
            let table = self.tables.owner(qualifier, self.level.query);
            expression.column = Some(format!("{table}.{}", short(name)));
        }
        after
    }

    fn end_expression(&mut self) {
        let Expression { column, is_comparison, values, .. } =
            std::mem::take(&mut self.level.expression);
        let name = match (self.level.clause, column) {
            (Clause::Row, _) => (SlotKind::Stored, self.inserted_column()),
            (Clause::Assignments, Some(column)) => (SlotKind::Stored, column),
            (_, Some(column)) if is_comparison => (SlotKind::Filter, column),
            (_, column) => {
                // A subquery's columns and values say nothing of the expression around it.
                if let Some(outer) = self.outer.last_mut()
                    && outer.query == self.level.query
                {
                    outer.expression.values.extend(values);
                    outer.expression.column = outer.expression.column.take().or(column);
                }
                return;
            }
        };
        for index in values {
            self.names[index] = Some(name.clone());
        }
    }

    fn inserted_column(&self) -> String {
        let (table, position) =
            (self.tables.owner(None, self.level.first_query), self.level.position);
        match self.inserted_columns.get(position) {
            Some(column) => format!("{table}.{}", short(column)),
            None => format!("{table}.{}", position + 1),
        }
    }
}
