//! Lines of source that are safe to record. Keys are often written into code, so only code is kept.

use super::syntax::with_program;
use oxc_ast::ast::{BigIntLiteral, NumericLiteral, RegExpLiteral, StringLiteral, TemplateElement};
use oxc_ast_visit::Visit;
use oxc_span::Span;

const MAX_LINE_CHARS: usize = 160;
const MAX_NUMBER_CHARS: u32 = 4;
/// Stands for a byte that is left out. The source is ASCII.
const HIDDEN: u8 = 0xff;

struct Censor(Vec<u8>);

impl Censor {
    fn fill(&mut self, range: Span, with: u8) {
        let bytes = self.0.get_mut(range.start as usize..range.end as usize).unwrap_or_default();
        bytes
            .iter_mut()
            .filter(|byte| !matches!(byte, b'\n' | b'\r'))
            .for_each(|byte| *byte = with);
    }
}

impl<'a> Visit<'a> for Censor {
    fn visit_string_literal(&mut self, literal: &StringLiteral<'a>) {
        self.fill(literal.span.shrink(1), HIDDEN);
    }

    fn visit_template_element(&mut self, element: &TemplateElement<'a>) {
        self.fill(element.span, HIDDEN);
    }

    fn visit_reg_exp_literal(&mut self, literal: &RegExpLiteral<'a>) {
        self.fill(literal.span.shrink_left(1), HIDDEN);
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

/// Those of `wanted` that the source has, counted from 1. None at all if it does not parse.
pub fn lines(source: &str, wanted: &[u32]) -> Vec<(u32, String)> {
    let censored = with_program(source, |program, is_whole| {
        let mut censor = Censor(source.as_bytes().to_vec());
        censor.visit_program(program);
        let comments = program.comments.iter().map(|comment| comment.span);
        comments
            .chain(program.hashbang.iter().map(|line| line.span))
            .for_each(|span| censor.fill(span, b' '));
        is_whole.then_some(censor.0)
    });
    let censored = censored.flatten().unwrap_or_default();
    let lines = (1..).zip(censored.split(|&byte| byte == b'\n'));
    let lines =
        lines.filter(|(number, line)| wanted.contains(number) && !line.trim_ascii().is_empty());
    lines.map(|(number, line)| (number, shown(line.trim_ascii()))).collect()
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
    use crate::testing::seeded;
    use proptest::prelude::*;

    #[test]
    fn only_code_is_kept() {
        let source = "let key = 'sk-1', pin = 123456; // or sk-2\r\n  f(`a${x + 36}\nsk-3`, /sk-4/g, { 'sk-5': 1n });\n/*\nsk-6 */";
        let texts: Vec<String> =
            lines(source, &[1, 2, 3, 5, 9]).into_iter().map(|line| line.1).collect();
        assert_eq!(texts, ["let key = '…', pin = …;", "f(`…${x + 36}", "…`, /…, { '…': … });"]);
        assert_eq!(lines("let key = 'sk-1", &[1]), []);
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
