//! Lines of source that are safe to record. Keys are often written into code, so only code is kept.

use super::{names::Words, syntax::with_program};
use oxc_ast::ast::{
    ArrowFunctionExpression, BigIntLiteral, FunctionBody, IdentifierName, JSXText, NumericLiteral,
    ObjectProperty, PropertyKey, RegExpLiteral, StringLiteral, TemplateElement,
};
use oxc_ast_visit::{Visit, walk};
use oxc_span::Span;
use skillspy_event::redact::looks_generated;

/// A longer excerpt is cut.
const MAX_LINE_CHARS: usize = 160;
/// How many characters of a minified line are shown before a column, and from it on.
const AROUND_A_COLUMN: (usize, usize) = (24, 72);
/// The limit for a text that V8 has not parsed, and which may therefore nest without end. Up to
/// this size, it cannot overflow the parser's stack.
const MAX_UNCHECKED_BYTES: usize = 256 << 10;
/// A longer number is hidden, since it may be a PIN or a key.
const MAX_NUMBER_CHARS: u32 = 4;
/// Stands for a byte that is left out. The source is ASCII.
const HIDDEN: u8 = 0xff;

/// Overwrites the literals in a source, and the names that may be secrets.
struct Redactor {
    text: Vec<u8>,
    names: Words,
    is_in_function: bool,
}

impl Redactor {
    fn fill(&mut self, range: Span, with: u8) {
        let bytes = self.text.get_mut(range.start as usize..range.end as usize).unwrap_or_default();
        bytes
            .iter_mut()
            .filter(|byte| !matches!(byte, b'\n' | b'\r'))
            .for_each(|byte| *byte = with);
    }
}

impl<'a> Visit<'a> for Redactor {
    fn visit_function_body(&mut self, body: &FunctionBody<'a>) {
        let outer = std::mem::replace(&mut self.is_in_function, true);
        walk::walk_function_body(self, body);
        self.is_in_function = outer;
    }

    fn visit_arrow_function_expression(&mut self, arrow: &ArrowFunctionExpression<'a>) {
        let outer = std::mem::replace(&mut self.is_in_function, true);
        walk::walk_arrow_function_expression(self, arrow);
        self.is_in_function = outer;
    }

    fn visit_identifier_name(&mut self, name: &IdentifierName<'a>) {
        if looks_generated(&name.name) {
            self.fill(name.span, HIDDEN);
        }
    }

    /// A module's tables may have secrets for keys. In a function, a key is as a rule a field of a message.
    fn visit_object_property(&mut self, property: &ObjectProperty<'a>) {
        if let PropertyKey::StaticIdentifier(key) = &property.key
            && !self.is_in_function
            && !self.names.contains(&key.name)
        {
            self.fill(key.span, HIDDEN);
        }
        walk::walk_object_property(self, property);
    }

    fn visit_string_literal(&mut self, literal: &StringLiteral<'a>) {
        self.fill(literal.span.shrink(1), HIDDEN);
    }

    fn visit_template_element(&mut self, element: &TemplateElement<'a>) {
        self.fill(element.span, HIDDEN);
    }

    fn visit_reg_exp_literal(&mut self, literal: &RegExpLiteral<'a>) {
        self.fill(literal.span.shrink_left(1), HIDDEN);
    }

    fn visit_jsx_text(&mut self, text: &JSXText<'a>) {
        self.fill(text.span, HIDDEN);
    }

    fn visit_big_int_literal(&mut self, literal: &BigIntLiteral<'a>) {
        self.fill(literal.span, HIDDEN);
    }

    fn visit_numeric_literal(&mut self, literal: &NumericLiteral<'a>) {
        if literal.span.size() > MAX_NUMBER_CHARS {
            self.fill(literal.span, HIDDEN);
        }
    }
}

/// A line and perhaps a column, both counted from 1.
pub type Wanted = (u32, Option<u32>);

/// As `lines`, for a file that a source map names.
pub fn original_lines(source: &str, file: &str, wanted: &[Wanted]) -> Vec<(Wanted, String)> {
    if source.len() > MAX_UNCHECKED_BYTES { Vec::new() } else { lines(source, file, wanted) }
}

/// Each of the `wanted` lines that the source has, redacted. There are none if it does not parse.
pub fn lines(source: &str, file: &str, wanted: &[Wanted]) -> Vec<(Wanted, String)> {
    let redacted = with_program(source, file, |program, is_whole| {
        let mut redactor = Redactor {
            text: source.as_bytes().to_vec(),
            names: Words::used_as_names(program),
            is_in_function: false,
        };
        redactor.visit_program(program);
        let comments = program.comments.iter().map(|comment| comment.span);
        comments
            .chain(program.hashbang.iter().map(|line| line.span))
            .for_each(|span| redactor.fill(span, b' '));
        is_whole.then_some(redactor.text)
    });
    let redacted = redacted.flatten().unwrap_or_default();
    let lines: Vec<&[u8]> = redacted.split(|&byte| byte == b'\n').collect();
    let excerpt = |&(number, column): &Wanted| {
        let line = lines
            .get((number as usize).checked_sub(1)?)
            .filter(|line| !line.trim_ascii().is_empty())?;
        let Some(column) = column.map(|column| column as usize) else {
            return Some(((number, None), shown(line.trim_ascii())));
        };
        let range =
            column.saturating_sub(AROUND_A_COLUMN.0)..line.len().min(column + AROUND_A_COLUMN.1);
        Some((
            (number, Some(column as u32)),
            shown(&[&[HIDDEN], line.get(range)?, &[HIDDEN]].concat()),
        ))
    };
    wanted.iter().filter_map(excerpt).collect()
}

fn shown(line: &[u8]) -> String {
    let runs = line.chunk_by(|left, right| *left == HIDDEN && *right == HIDDEN);
    let mut letters = runs.map(|run| if run[0] == HIDDEN { '…' } else { char::from(run[0]) });
    let mut shown: String = letters.by_ref().take(MAX_LINE_CHARS).collect();
    shown.extend(letters.next().map(|_| '…'));
    shown
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    fn lines(source: &str, numbers: &[u32]) -> Vec<(Wanted, String)> {
        super::lines(source, "", &Vec::from_iter(numbers.iter().map(|&number| (number, None))))
    }

    #[test]
    fn an_original_that_nests_as_deep_as_it_can_is_survived() {
        for opening in ["(", "[", "<", "{", "!", "`${"] {
            let source = format!("x={}", opening.repeat(MAX_UNCHECKED_BYTES / opening.len() - 2));
            assert_eq!(original_lines(&source, "deep.ts", &[(1, None)]), []);
        }
    }

    #[test]
    fn only_code_is_kept() {
        let source = "let key = 'sk-1', pin = 123456; // or sk-2\r\n  f(`a${x + 36}\nsk-3`, /sk-4/g, { 'sk-5': 1n });\n/*\nsk-6 */";
        let texts: Vec<String> =
            lines(source, &[1, 2, 3, 5, 9]).into_iter().map(|line| line.1).collect();
        assert_eq!(texts, ["let key = '…', pin = …;", "f(`…${x + 36}", "…`, /…, { '…': … });"]);
        assert_eq!(lines("let key = 'sk-1", &[1]), []);
        let table = "const keys = { hunter2: { calls: 0 } }; keys.k9f8e7d6c.calls++";
        assert_eq!(lines(table, &[1])[0].1, "const keys = { …: { calls: 0 } }; keys.….calls++");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

        #[test]
        fn a_literal_is_hidden_wherever_it_stands(
            before in "(a|;|\\+|\n|\\(|=| ){0,4}",
            (open, close) in prop::sample::select(vec![("'", "'"), ("`", "`"), ("/*", "*/"), ("//", "\n"), ("`${'", "'}`")]),
            after in "(b|;|\n|\\)| ){0,4}",
        ) {
            let source = format!("{before}{open}secret{close}{after}");
            prop_assert!(lines(&source, &[1, 2, 3, 4, 5]).iter().all(|line| !line.1.contains("secret")));
        }
    }
}
