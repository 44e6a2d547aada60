//! What only the source can tell: where variables are declared and how they are used, which are
//! imports, and which functions run at startup.

pub mod caps;
mod collector;
mod idioms;
mod routines;

use super::{
    map::{Map, Names},
    names::Words,
    syntax::with_program,
};
use collector::Collector;
use oxc_ast::ast::Program;
use oxc_ast_visit::Visit;
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::redact::looks_generated;
use std::ops::Range;

/// What a variable imports, if it is only an import.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Import {
    /// `require` of a relative path.
    Local,
    Package,
}

/// Where and how a variable is declared.
#[derive(Clone, Debug)]
pub struct Declaration {
    pub position: u32,
    pub import: Option<Import>,
    /// Its name before it was minified.
    pub original: Option<Box<str>>,
    /// It is `exports`, `module` or `require`, as a bundler hands them to a module.
    pub is_from_bundler: bool,
    pub usage: Usage,
    depth: u32,
    routine: usize,
}

/// How a variable is written to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Code that runs after startup assigns to it.
    pub is_reassigned: bool,
    /// It is written to as `name[key] = value`.
    pub is_indexed: bool,
    /// Identifies the file that it is in, among those of a bundle.
    pub part: u32,
}

/// What a script's syntax says about its variables and functions. A function is known by the offset
/// of its end.
#[derive(Default)]
pub struct Outline {
    declarations: FxHashMap<Box<str>, Vec<Declaration>>,
    /// The first assignment to each `exports.name`, `globalThis.name` and `process.env.name`.
    assignments: FxHashMap<String, u32>,
    /// The end of each function that the top level runs, directly or through others of them.
    startup_ends: FxHashSet<u32>,
    /// The end of each function that a bundler has wrapped a module in.
    module_ends: FxHashSet<u32>,
    /// The original names of the functions that V8 knows by another name, or by none.
    function_names: FxHashMap<u32, Box<str>>,
    /// The fields, with their dot, and the undeclared variables that are assigned to after startup,
    /// each with its `Usage::part`.
    reassigned: FxHashSet<(u32, Box<str>)>,
    /// The variables and fields that are written to as `name[key] = value`, each with its
    /// `Usage::part`.
    indexed: FxHashSet<(u32, Box<str>)>,
    /// The application's strings, a line each.
    pub literals: String,
    pub names: Words,
    pub caps: caps::Caps,
}

impl Outline {
    /// Empty for a source that is too large or does not parse.
    pub fn of(source: &str) -> Self {
        Self::through(source, None)
    }

    /// Without `literals` and `names`, which only the application's sources need.
    pub fn of_library(source: &str) -> Self {
        let outline = with_program(source, "", |program, _| Self::collect(program, None));
        Self { literals: String::new(), ..outline.unwrap_or_default() }
    }

    pub(super) fn through(source: &str, map: Option<(&Map, &Names)>) -> Self {
        let outline = with_program(source, "", |program, _| Self {
            names: Words::used_as_names(program),
            ..Self::collect(program, map)
        });
        outline.unwrap_or_default()
    }

    fn collect<'a>(program: &Program<'a>, map: Option<(&'a Map, &'a Names)>) -> Self {
        let mut collector = Collector::new(map);
        collector.visit_program(program);
        Self { caps: caps::find(program, &|position| map?.1.at(position)), ..collector.finish() }
    }

    /// The outermost declaration of `name` within a scope's range.
    pub fn declaration(&self, name: &str, scope: &Range<u32>) -> Option<&Declaration> {
        let all = self.declarations.get(name)?.iter();
        all.filter(|found| scope.contains(&found.position)).min_by_key(|found| found.depth)
    }

    /// The last declaration of `name` up to a position, as that of a class is for its constructor.
    pub fn declared_before(&self, name: &str, position: u32) -> Option<&Declaration> {
        let all = self.declarations.get(name)?.iter();
        all.filter(|found| found.position <= position).max_by_key(|found| found.position)
    }

    pub fn assignment(&self, path: &str) -> Option<u32> {
        self.assignments.get(path).copied()
    }

    pub fn is_reassigned(&self, part: u32, name: &str) -> bool {
        self.reassigned.contains(&(part, name.into()))
    }

    pub fn is_indexed(&self, part: u32, name: &str) -> bool {
        self.indexed.contains(&(part, name.into()))
    }

    pub fn runs_at_startup(&self, function_end: u32) -> bool {
        self.startup_ends.contains(&function_end)
    }

    pub fn is_module(&self, function_end: u32) -> bool {
        self.module_ends.contains(&function_end)
    }

    pub fn function_name(&self, function_end: u32) -> Option<&str> {
        self.function_names
            .get(&function_end)
            .map(|name| &**name)
            .filter(|name| !looks_generated(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn declared(source: &str, name: &str) -> Declaration {
        Outline::of(source).declaration(name, &(0..source.len() as u32)).unwrap().clone()
    }

    #[test]
    fn finds_the_outermost_declaration_and_not_a_lookalike() {
        let source =
            "// let cache\nfunction f() { let cache; }\nconst s = 'let cache', { a: cache } = {};";
        assert_eq!(declared(source, "cache").position as usize, source.rfind("cache").unwrap());
    }

    #[test]
    fn tells_imports_from_state() {
        let source =
            "const a = require('./a').b, z = __importStar(require('zod')), m = wrap(require('x'));";
        let imports = ["a", "z", "m"].map(|name| declared(source, name).import);
        assert_eq!(imports, [Some(Import::Local), Some(Import::Package), None]);
    }

    #[test]
    fn a_minified_name_means_the_nearest_declaration() {
        let source = "let a,b;function f(){let a;a=1;b=2}function g(){function h(){}};const h=()=>{};h();serve(f)";
        assert_eq!(
            ["a", "b"].map(|name| declared(source, name).usage.is_reassigned),
            [false, true]
        );
        let starts =
            |end: &str| Outline::of(source).runs_at_startup(source.find(end).unwrap() as u32);
        assert_eq!([starts("};const"), starts(";h();")], [false, true]);
    }

    #[test]
    fn destructuring_assigns_to_its_targets_only() {
        let source = "let a, b, c, d, e; serve(() => { [a, b = e] = e; ({ c, e: d } = e); });";
        let are_assigned =
            ["a", "b", "c", "d", "e"].map(|name| declared(source, name).usage.is_reassigned);
        assert_eq!(are_assigned, [true, true, true, true, false]);
    }

    #[test]
    fn follows_calls_from_the_top_level_only() {
        let source = "function perRequest() {}; const main = async () => { serve(() => perRequest()) }; main().catch(log);";
        let outline = Outline::of(source);
        assert!(outline.runs_at_startup(source.find("; main()").unwrap() as u32));
        assert!(!outline.runs_at_startup(source.find("; const").unwrap() as u32));
    }
}
