//! Parses the target's scripts.

use oxc_allocator::Allocator;
use oxc_ast::ast::Program;
use oxc_parser::{ParseOptions, Parser};
use oxc_span::SourceType;
use std::thread;

/// The parser recurses. V8 has accepted a script with a stack of about 1 MB, and `excerpts` limits
/// how deep another text may go.
const PARSER_STACK_BYTES: usize = 512 << 20;
/// A larger source is not parsed, since its syntax tree takes many times its size.
const MAX_SOURCE_BYTES: usize = 32 << 20;

/// Whether a file has the extension of JavaScript or TypeScript.
pub fn is_code(file: &str) -> bool {
    SourceType::from_path(file).is_ok()
}

/// `file` tells TypeScript from JavaScript. `read` also learns whether all of the source was
/// understood. `None` for one that is too large.
pub fn with_program<T: Send>(
    source: &str,
    file: &str,
    read: impl FnOnce(&Program, bool) -> T + Send,
) -> Option<T> {
    let parse = || {
        let allocator = Allocator::default();
        let options = ParseOptions {
            allow_return_outside_function: true,
            preserve_parens: false,
            ..ParseOptions::default()
        };
        let named = SourceType::from_path(file)
            .ok()
            .filter(|kind| kind.is_typescript() || file.ends_with('x'));
        let parsed = Parser::new(&allocator, source, named.unwrap_or(SourceType::unambiguous()))
            .with_options(options)
            .parse();
        read(&parsed.program, !parsed.panicked && parsed.diagnostics.is_empty())
    };
    if source.len() > MAX_SOURCE_BYTES {
        return None;
    }
    thread::scope(|scope| {
        let parser = thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        parser.spawn_scoped(scope, parse).ok()?.join().ok()
    })
}
