//! What only the source can tell: where variables are declared and how they are used, which are
//! imports, and which functions run at startup.

use super::syntax::with_program;
use oxc_ast::ast::{
    Argument, ArrowFunctionExpression, AssignmentExpression, AssignmentTarget, BindingIdentifier,
    CallExpression, ExportDefaultDeclaration, Expression, Function, StringLiteral, TemplateElement,
    VariableDeclarator,
};
use oxc_ast_visit::{Visit, walk};
use oxc_span::{GetSpan, Span};
use oxc_syntax::scope::{ScopeFlags, ScopeId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::{cell::Cell, ops::Range};

/// Startup calls are followed this many functions deep.
const MAX_STARTUP_DEPTH: usize = 8;
const MAX_LITERAL_BYTES: usize = 1 << 20;
const GLOBAL: &str = "globalThis";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Import {
    /// `require` of a relative path.
    Local,
    Package,
}

#[derive(Clone, Copy, Debug)]
pub struct Declaration {
    pub position: u32,
    pub import: Option<Import>,
    depth: u32,
}

#[derive(Default)]
pub struct Outline {
    declarations: FxHashMap<Box<str>, Vec<Declaration>>,
    /// The first assignment to each `exports.name`, `globalThis.name` and `process.env.name`.
    assignments: FxHashMap<String, u32>,
    /// The end of each function that the top level runs, directly or through others of them.
    startup_ends: FxHashSet<u32>,
    /// Variables that are assigned to after startup, and such fields with their dot.
    reassigned: FxHashSet<Box<str>>,
    /// Variables and fields that are written to as `name[key] = value`.
    indexed: FxHashSet<Box<str>>,
    /// Its strings, a line each.
    pub literals: String,
}

impl Outline {
    /// Empty for a source that is too large or does not parse.
    pub fn of(source: &str) -> Self {
        let outline = with_program(source, |program, _| {
            let mut collector =
                Collector { functions: vec![Routine::default()], ..Collector::default() };
            collector.visit_program(program);
            collector.finish()
        });
        outline.unwrap_or_default()
    }

    /// The outermost declaration of `name` within a scope's range.
    pub fn declaration(&self, name: &str, scope: &Range<u32>) -> Option<Declaration> {
        let all = self.declarations.get(name)?.iter();
        all.filter(|found| scope.contains(&found.position)).min_by_key(|found| found.depth).copied()
    }

    pub fn assignment(&self, path: &str) -> Option<u32> {
        self.assignments.get(path).copied()
    }

    pub fn is_reassigned(&self, name: &str) -> bool {
        self.reassigned.contains(name)
    }

    pub fn is_indexed(&self, name: &str) -> bool {
        self.indexed.contains(name)
    }

    pub fn runs_at_startup(&self, function_end: u32) -> bool {
        self.startup_ends.contains(&function_end)
    }
}

#[derive(Default)]
struct Routine<'a> {
    end: u32,
    name: Option<&'a str>,
    called_names: Vec<&'a str>,
    /// The ends of the function expressions that it calls on the spot, or passes to `then`.
    called_ends: Vec<u32>,
    assigned_names: Vec<Box<str>>,
    is_constructor: bool,
    /// It starts a server, so it runs at startup even if another module calls it.
    listens: bool,
}

#[derive(Default)]
struct Collector<'a> {
    outline: Outline,
    depth: u32,
    import: Option<Import>,
    /// The first is the top level.
    functions: Vec<Routine<'a>>,
    current: usize,
    /// The variable that a function expression with this span initializes.
    initializer: Option<(Span, &'a str)>,
}

impl<'a> Collector<'a> {
    fn finish(mut self) -> Outline {
        let mut running = vec![&self.functions[0]];
        for _ in 0..MAX_STARTUP_DEPTH {
            let names: FxHashSet<&str> =
                running.iter().flat_map(|caller| &caller.called_names).copied().collect();
            let ends: FxHashSet<u32> =
                running.iter().flat_map(|caller| &caller.called_ends).copied().collect();
            let called = self.functions.iter().filter(|function| {
                function.listens
                    || ends.contains(&function.end)
                    || function.name.is_some_and(|name| names.contains(name))
            });
            running =
                called.filter(|function| self.outline.startup_ends.insert(function.end)).collect();
        }
        let later = self.functions[1..]
            .iter()
            .filter(|function| !self.outline.startup_ends.contains(&function.end));
        self.outline.reassigned = later
            .filter(|function| !function.is_constructor)
            .flat_map(|function| &function.assigned_names)
            .cloned()
            .collect();
        self.outline
    }

    fn add_literal(&mut self, text: &str) {
        if self.outline.literals.len() < MAX_LITERAL_BYTES {
            self.outline.literals.extend([text, "\n"]);
        }
    }

    fn declare(&mut self, name: &str, position: u32) {
        let declaration = Declaration { position, import: self.import, depth: self.depth };
        self.outline.declarations.entry(name.into()).or_default().push(declaration);
    }

    fn in_function(&mut self, span: Span, name: Option<&'a str>, walk: impl FnOnce(&mut Self)) {
        let assigned = self.initializer.filter(|found| found.0 == span).map(|found| found.1);
        self.functions.push(Routine {
            end: span.end,
            name: assigned.or(name),
            ..Routine::default()
        });
        let outer = std::mem::replace(&mut self.current, self.functions.len() - 1);
        walk(self);
        self.current = outer;
    }
}

impl<'a> Visit<'a> for Collector<'a> {
    fn enter_scope(&mut self, _: ScopeFlags, _: &Cell<Option<ScopeId>>) {
        self.depth += 1;
    }

    fn leave_scope(&mut self) {
        self.depth -= 1;
    }

    fn visit_binding_identifier(&mut self, binding: &BindingIdentifier<'a>) {
        self.declare(&binding.name, binding.span.start);
    }

    fn visit_export_default_declaration(&mut self, export: &ExportDefaultDeclaration<'a>) {
        self.declare("default", export.span.start);
        walk::walk_export_default_declaration(self, export);
    }

    fn visit_variable_declarator(&mut self, declarator: &VariableDeclarator<'a>) {
        self.import = declarator.init.as_ref().and_then(import_in);
        self.visit_binding_pattern(&declarator.id);
        self.import = None;
        if let Some(init) = &declarator.init {
            let name = declarator.id.get_identifier_name();
            self.initializer = name.map(|name| (init.span(), name.as_str()));
            self.visit_expression(init);
        }
    }

    fn visit_assignment_expression(&mut self, assignment: &AssignmentExpression<'a>) {
        if let Some(member) = assignment.left.as_member_expression()
            && let Some(name) = member.static_property_name()
            && let Some(holder) = namespace(member.object())
            // TypeScript first sets all exports to `void 0`.
            && !is_void(&assignment.right)
        {
            self.outline
                .assignments
                .entry(format!("{holder}.{name}"))
                .or_insert(assignment.span.start);
        }
        match &assignment.left {
            AssignmentTarget::AssignmentTargetIdentifier(variable) => {
                self.functions[self.current].assigned_names.push(variable.name.as_str().into());
            }
            AssignmentTarget::StaticMemberExpression(member) => {
                self.functions[self.current]
                    .assigned_names
                    .push(format!(".{}", member.property.name).into());
            }
            AssignmentTarget::ComputedMemberExpression(member) => {
                self.outline.indexed.extend(last_name(&member.object).map(Box::from));
            }
            _ => {}
        }
        walk::walk_assignment_expression(self, assignment);
    }

    fn visit_string_literal(&mut self, literal: &StringLiteral<'a>) {
        self.add_literal(&literal.value);
    }

    fn visit_template_element(&mut self, element: &TemplateElement<'a>) {
        self.add_literal(&element.value.raw);
    }

    fn visit_function(&mut self, function: &Function<'a>, flags: ScopeFlags) {
        let name = function.id.as_ref().map(|id| id.name.as_str());
        self.in_function(function.span, name, |collector| {
            collector.functions[collector.current].is_constructor = flags.is_constructor();
            walk::walk_function(collector, function, flags)
        });
    }

    fn visit_arrow_function_expression(&mut self, arrow: &ArrowFunctionExpression<'a>) {
        self.in_function(arrow.span, None, |collector| {
            walk::walk_arrow_function_expression(collector, arrow)
        });
    }

    fn visit_call_expression(&mut self, call: &CallExpression<'a>) {
        let callee = match &call.callee {
            Expression::StaticMemberExpression(member) if member.property.name == "then" => {
                call.arguments.first().and_then(Argument::as_expression)
            }
            Expression::StaticMemberExpression(member) if member.property.name == "call" => {
                Some(&member.object)
            }
            callee => Some(callee),
        };
        let caller = &mut self.functions[self.current];
        caller.listens |= last_name(&call.callee) == Some("listen");
        match callee {
            Some(Expression::Identifier(callee)) => caller.called_names.push(callee.name.as_str()),
            Some(callee) if callee.is_function() => caller.called_ends.push(callee.span().end),
            _ => {}
        }
        walk::walk_call_expression(self, call);
    }
}

fn last_name<'a>(expression: &Expression<'a>) -> Option<&'a str> {
    match expression {
        Expression::Identifier(variable) => Some(variable.name.as_str()),
        Expression::StaticMemberExpression(member) => Some(member.property.name.as_str()),
        _ => None,
    }
}

fn namespace(holder: &Expression) -> Option<&'static str> {
    match holder {
        _ if holder.is_specific_id(GLOBAL) || holder.is_specific_id("global") => Some(GLOBAL),
        _ if holder.is_specific_id("exports")
            || holder.is_specific_member_access("module", "exports") =>
        {
            Some("exports")
        }
        _ if holder.is_specific_member_access("process", "env") => Some("process.env"),
        _ => None,
    }
}

fn is_void(value: &Expression) -> bool {
    match value {
        Expression::AssignmentExpression(chained) => is_void(&chained.right),
        _ => value.is_void(),
    }
}

/// Recognizes `require("x")`, a member of it, and either inside a compiler's helper.
fn import_in(init: &Expression) -> Option<Import> {
    match init {
        Expression::StaticMemberExpression(member) => import_in(&member.object),
        Expression::CallExpression(call) => {
            let argument = call.arguments.first()?.as_expression()?;
            match (&call.callee, argument) {
                (callee, Expression::StringLiteral(path)) if callee.is_specific_id("require") => {
                    Some(if path.value.starts_with(['.', '/']) {
                        Import::Local
                    } else {
                        Import::Package
                    })
                }
                (Expression::Identifier(helper), _) if helper.name.starts_with('_') => {
                    import_in(argument)
                }
                _ => None,
            }
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn declared(source: &str, name: &str) -> Declaration {
        Outline::of(source).declaration(name, &(0..source.len() as u32)).unwrap()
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
    fn follows_calls_from_the_top_level_only() {
        let source = "function perRequest() {}; const main = async () => { serve(() => perRequest()) }; main().catch(log);";
        let outline = Outline::of(source);
        assert!(outline.runs_at_startup(source.find("; main()").unwrap() as u32));
        assert!(!outline.runs_at_startup(source.find("; const").unwrap() as u32));
    }
}
