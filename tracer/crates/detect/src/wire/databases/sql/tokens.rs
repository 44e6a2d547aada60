//! Cuts SQL into tokens. It takes any text, and what is quoted as a string never becomes a word.

use std::borrow::Cow;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Postgres,
    Mysql,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Token<'a> {
    /// A keyword or a name, in lower case.
    Word(Cow<'a, str>),
    /// A name in quotes.
    Quoted(String),
    /// A string or a number.
    Literal(String),
    /// Counted from 0.
    Parameter(usize),
    Symbol(&'a str),
}

impl Token<'_> {
    /// The text of a word or a symbol, and else nothing.
    pub fn bare(&self) -> &str {
        match self {
            Self::Word(word) => word,
            Self::Symbol(symbol) => symbol,
            _ => "",
        }
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Word(word) => Some(word),
            Self::Quoted(name) => Some(name),
            _ => None,
        }
    }
}

/// The bare text of the token at an index that may be out of range.
pub fn bare_at<'a>(tokens: &'a [Token], index: usize) -> &'a str {
    tokens.get(index).map_or("", Token::bare)
}

/// Each comes before those that it starts with.
const OPERATORS: [&str; 16] = [
    "->>", "#>>", "<=>", "->", "#>", "::", ":=", "<=", ">=", "<>", "!=", "@>", "<@", "&&", "||",
    "~*",
];

pub struct Tokens<'a> {
    rest: &'a str,
    dialect: Dialect,
    question_marks: usize,
    /// A minus sign after a value subtracts, and any other belongs to its number.
    is_after_value: bool,
}

fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '$') || !character.is_ascii()
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_digit())
}

impl<'a> Tokens<'a> {
    pub fn new(sql: &'a str, dialect: Dialect) -> Self {
        Self { rest: sql, dialect, question_marks: 0, is_after_value: false }
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        taken
    }

    /// Takes `skipped` bytes, and then all characters that are wanted.
    fn take_while(&mut self, skipped: usize, is_wanted: impl Fn(char) -> bool) -> &'a str {
        let length = self.rest[skipped..].find(|character| !is_wanted(character));
        self.take(length.map_or(self.rest.len(), |length| skipped + length))
    }

    fn skip_blanks(&mut self) {
        loop {
            self.rest = self.rest.trim_ascii_start();
            let is_hash_comment = self.dialect == Dialect::Mysql && self.rest.starts_with('#');
            if self.rest.starts_with("--") || is_hash_comment {
                self.take_while(0, |character| character != '\n');
            } else if self.rest.starts_with("/*") {
                self.skip_block_comment();
            } else {
                return;
            }
        }
    }

    fn skip_block_comment(&mut self) {
        let (mut at, mut depth) = (2, 1);
        while depth > 0 && at < self.rest.len() {
            match &self.rest.as_bytes()[at..] {
                [b'*', b'/', ..] => (at, depth) = (at + 2, depth - 1),
                [b'/', b'*', ..] if self.dialect == Dialect::Postgres => {
                    (at, depth) = (at + 2, depth + 1)
                }
                _ => at += 1,
            }
        }
        self.take(at);
    }

    fn quoted(&mut self, quote: char, has_escapes: bool) -> String {
        let (mut text, mut characters) = (String::new(), self.rest[1..].chars());
        while let Some(character) = characters.next() {
            match character {
                '\\' if has_escapes => {
                    text.extend(characters.next().map(|escaped| match escaped {
                        'n' => '\n',
                        'r' => '\r',
                        't' => '\t',
                        '0' => '\0',
                        other => other,
                    }))
                }
                _ if character != quote => text.push(character),
                _ if characters.as_str().starts_with(quote) => text.extend(characters.next()),
                _ => break,
            }
        }
        self.rest = characters.as_str();
        text
    }

    /// A parameter, or a string between two tags such as `$body$`.
    fn after_dollar(&mut self) -> Token<'a> {
        if starts_with_digit(&self.rest[1..]) {
            let digits = &self.take_while(1, |digit| digit.is_ascii_digit())[1..];
            return Token::Parameter(digits.parse().unwrap_or(0usize).wrapping_sub(1));
        }
        let start = self.take_while(1, |letter| letter != '$' && is_in_word(letter));
        let Some(rest) = self.rest.strip_prefix('$') else { return Token::Symbol("$") };
        let (text, rest) = rest.split_once(&format!("{start}$")).unwrap_or((rest, ""));
        self.rest = rest;
        Token::Literal(text.into())
    }

    fn number(&mut self) -> Token<'a> {
        Token::Literal(self.take_while(1, |digit| is_in_word(digit) || digit == '.').into())
    }

    fn word(&mut self, skipped: usize) -> Token<'a> {
        let word = self.take_while(skipped, is_in_word);
        // A letter before a string says how it is written.
        if word.len() == 1 && self.rest.starts_with('\'') {
            let has_escapes = self.dialect == Dialect::Mysql || word.eq_ignore_ascii_case("e");
            return Token::Literal(self.quoted('\'', has_escapes));
        }
        let has_capitals = word.bytes().any(|letter| letter.is_ascii_uppercase());
        Token::Word(if has_capitals { word.to_ascii_lowercase().into() } else { word.into() })
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        self.skip_blanks();
        let is_mysql = self.dialect == Dialect::Mysql;
        let token = match self.rest.chars().next()? {
            '\'' => Token::Literal(self.quoted('\'', is_mysql)),
            '"' if is_mysql => Token::Literal(self.quoted('"', true)),
            quote @ ('"' | '`') => Token::Quoted(self.quoted(quote, false)),
            '$' if !is_mysql => self.after_dollar(),
            '?' if is_mysql => {
                self.take(1);
                self.question_marks += 1;
                Token::Parameter(self.question_marks - 1)
            }
            '@' if is_mysql => self.word(if self.rest.starts_with("@@") { 2 } else { 1 }),
            '0'..='9' => self.number(),
            '-' if !self.is_after_value && starts_with_digit(&self.rest[1..]) => self.number(),
            first if is_in_word(first) => self.word(0),
            _ => {
                let operator = OPERATORS.iter().find(|operator| self.rest.starts_with(**operator));
                Token::Symbol(self.take(operator.map_or(1, |operator| operator.len())))
            }
        };
        self.is_after_value = !matches!(token, Token::Symbol(symbol) if symbol != ")");
        Some(token)
    }
}
