//! The walk over a script's syntax tree that makes its outline.

use super::{
    Declaration, Import, Outline, Usage, idioms,
    routines::{Routine, Routines, Variable},
};
use crate::source::map::{Map, Names};
use oxc_ast::ast::{
    Argument, ArrowFunctionExpression, AssignmentExpression, AssignmentTarget,
    AssignmentTargetMaybeDefault, AssignmentTargetPropertyIdentifier, BindingIdentifier,
    CallExpression, Class, ExportDefaultDeclaration, Expression, FormalParameters, Function,
    ObjectExpression, StringLiteral, TemplateElement, VariableDeclarator,
};
use oxc_ast_visit::{Visit, walk};
use oxc_span::{GetSpan, Span};
use oxc_syntax::scope::{ScopeFlags, ScopeId};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::Origin;
use std::cell::Cell;

const MAX_LITERAL_BYTES: usize = 1 << 20;

/// A name, and where it stands.
type Name<'a> = (&'a str, u32);

/// An assignment to a variable or a field, or to an entry of either.
struct Write<'a> {
    routine: usize,
    name: Name<'a>,
    is_field: bool,
    is_entry: bool,
}

pub struct Collector<'a, 'm> {
    map: Option<(&'m Map, &'m Names)>,
    outline: Outline,
    routines: Routines<'a>,
    current: usize,
    depth: u32,
    writes: Vec<Write<'a>>,
    /// Of the declaration that is being walked.
    import: Option<Import>,
    /// The variable that the function or class with this span initializes.
    initializer: Option<(Span, Name<'a>)>,
    class: Option<Name<'a>>,
    /// A bundler's helpers that wrap modules, and the variables that load those modules.
    wrappers: FxHashSet<Variable<'a>>,
    loaders: FxHashMap<Variable<'a>, Import>,
}

fn name_of<'a>(binding: &BindingIdentifier<'a>) -> Name<'a> {
    (binding.name.as_str(), binding.span.start)
}

impl<'a, 'm> Collector<'a, 'm> {
    pub fn new(map: Option<(&'m Map, &'m Names)>) -> Self {
        let (outline, writes, wrappers, loaders) = Default::default();
        Self {
            map,
            outline,
            routines: Routines::new(),
            current: 0,
            depth: 0,
            writes,
            import: None,
            initializer: None,
            class: None,
            wrappers,
            loaders,
        }
    }

    pub fn finish(mut self) -> Outline {
        let started = self.routines.at_startup();
        self.outline.startup_ends =
            started.iter().map(|&index| self.routines.all[index].end).collect();
        let (mut reassigned, mut indexed) = (FxHashSet::default(), FxHashSet::default());
        for Write { routine, name: (name, position), is_field, is_entry } in
            std::mem::take(&mut self.writes)
        {
            let variable = self.routines.resolve(routine, name).filter(|_| !is_field);
            let (part, original) =
                (self.part_at(position), self.original(position).unwrap_or(name));
            if is_entry {
                indexed.extend(variable);
                self.outline.indexed.insert((part, original.into()));
            } else if !started.contains(&routine) && !self.routines.all[routine].is_constructor {
                reassigned.extend(variable);
                let dot = if is_field { "." } else { "" };
                self.outline
                    .reassigned
                    .extend(variable.is_none().then(|| (part, format!("{dot}{name}").into())));
            }
        }
        for (name, declarations) in &mut self.outline.declarations {
            declarations.shrink_to_fit();
            for declaration in declarations {
                let variable = (declaration.routine, &**name);
                declaration.usage.is_reassigned = reassigned.contains(&variable);
                declaration.usage.is_indexed = indexed.contains(&variable);
            }
        }
        self.outline
    }

    fn original(&self, position: u32) -> Option<&'m str> {
        self.map?.1.at(position)
    }

    fn part_at(&self, position: u32) -> u32 {
        self.map.map_or(0, |(map, _)| map.part_at(position))
    }

    fn is_application(&self, position: u32) -> bool {
        self.map.is_none_or(|(map, _)| map.origin_at(position) == Origin::App)
    }

    fn add_literal(&mut self, text: &str, span: Span) {
        if self.outline.literals.len() < MAX_LITERAL_BYTES && self.is_application(span.start) {
            self.outline.literals.extend([text, "\n"]);
        }
    }

    fn declare(&mut self, (name, position): Name<'a>) -> Option<&mut Declaration> {
        let declaration = Declaration {
            position,
            import: self.import,
            original: self.original(position).map(Box::from),
            is_from_bundler: false,
            usage: Usage { part: self.part_at(position), ..Usage::default() },
            depth: self.depth,
            routine: self.current,
        };
        self.routines.declared.insert((self.current, name));
        let namesakes = self.outline.declarations.entry(name.into()).or_default();
        namesakes.push(declaration);
        namesakes.last_mut()
    }

    fn assigned_name(&self, span: Span) -> Option<Name<'a>> {
        self.initializer.filter(|found| found.0 == span).map(|found| found.1)
    }

    fn in_function(
        &mut self,
        span: Span,
        own_name: Option<Name<'a>>,
        walk: impl FnOnce(&mut Self),
    ) {
        let assigned = self.assigned_name(span);
        if let Some(original) =
            own_name.or(assigned).and_then(|(_, position)| self.original(position))
        {
            self.outline.function_names.insert(span.end, original.into());
        }
        let (name, always_starts) =
            (assigned.or(own_name).map(|name| name.0), self.outline.is_module(span.end));
        self.routines.all.push(Routine {
            parent: self.current,
            end: span.end,
            name,
            always_starts,
            ..Routine::default()
        });
        let outer = std::mem::replace(&mut self.current, self.routines.all.len() - 1);
        walk(self);
        self.current = outer;
    }

    /// The walk is in the function that a module wrapper returns.
    fn note_wrapper(&mut self) {
        let helper = &self.routines.all[self.routines.all[self.current].parent];
        self.wrappers.extend(helper.name.map(|name| (helper.parent, name)));
    }

    fn note_module(&mut self, loader: &'a str, init: &Expression<'a>) -> Option<()> {
        let (_, function) = idioms::wrapped_function(init)
            .filter(|(helper, _)| self.wrappers.contains(&(self.current, *helper)))?;
        self.outline.module_ends.insert(function.end);
        let is_application = self.is_application(function.start + function.size() / 2);
        self.loaders.insert(
            (self.current, loader),
            if is_application { Import::Local } else { Import::Package },
        );
        Some(())
    }

    fn add_write(&mut self, name: &'a str, span: Span, is_field: bool, is_entry: bool) {
        self.writes.push(Write {
            routine: self.current,
            name: (name, span.start),
            is_field,
            is_entry,
        });
    }
}

impl<'a> Visit<'a> for Collector<'a, '_> {
    fn enter_scope(&mut self, _: ScopeFlags, _: &Cell<Option<ScopeId>>) {
        self.depth += 1;
    }

    fn leave_scope(&mut self) {
        self.depth -= 1;
    }

    fn visit_binding_identifier(&mut self, binding: &BindingIdentifier<'a>) {
        self.declare(name_of(binding));
    }

    fn visit_formal_parameters(&mut self, parameters: &FormalParameters<'a>) {
        if !self.outline.is_module(self.routines.all[self.current].end) {
            return walk::walk_formal_parameters(self, parameters);
        }
        let bindings = parameters
            .items
            .iter()
            .filter_map(|parameter| parameter.pattern.get_binding_identifier());
        for (binding, original) in bindings.zip(["exports", "module"]) {
            if let Some(declaration) = self.declare(name_of(binding)) {
                (declaration.original, declaration.is_from_bundler) = (Some(original.into()), true);
            }
        }
    }

    fn visit_export_default_declaration(&mut self, export: &ExportDefaultDeclaration<'a>) {
        self.declare(("default", export.span.start));
        walk::walk_export_default_declaration(self, export);
    }

    fn visit_variable_declarator(&mut self, declarator: &VariableDeclarator<'a>) {
        let bundled =
            |name: &str| self.loaders.get(&self.routines.resolve(self.current, name)?).copied();
        let import = declarator.init.as_ref().and_then(|init| idioms::import_in(init, &bundled));
        self.import = import;
        self.visit_binding_pattern(&declarator.id);
        self.import = None;
        let Some(init) = &declarator.init else { return };
        if let Some(name) = declarator.id.get_binding_identifier().map(name_of) {
            let kept = if let Expression::CallExpression(call) = init {
                idioms::kept_name(call)
            } else {
                None
            };
            self.initializer = Some((kept.map_or(init.span(), |(function, _)| function), name));
            self.note_module(name.0, init);
        }
        self.visit_expression(init);
    }

    fn visit_assignment_expression(&mut self, assignment: &AssignmentExpression<'a>) {
        if let Some(member) = assignment.left.as_member_expression()
            && let Some(name) = member.static_property_name()
            && let Some(holder) = idioms::namespace(member.object())
            // TypeScript first sets all exports to `void 0`.
            && !idioms::is_void(&assignment.right)
        {
            self.outline
                .assignments
                .entry(format!("{holder}.{name}"))
                .or_insert(assignment.span.start);
        }
        match &assignment.left {
            AssignmentTarget::AssignmentTargetIdentifier(variable) => {
                self.add_write(variable.name.as_str(), variable.span, false, false);
                // A bundler declares the variables of a module that loads late outside it.
                if self.map.is_some() {
                    self.initializer = Some((
                        assignment.right.span(),
                        (variable.name.as_str(), variable.span.start),
                    ));
                }
            }
            AssignmentTarget::StaticMemberExpression(member) => {
                let field = member.property.name.as_str();
                self.add_write(field, member.property.span, true, false);
                // V8 would name it after the minified variable too.
                if self.map.is_some() && assignment.right.is_anonymous_function_definition() {
                    self.outline.function_names.insert(assignment.right.span().end, field.into());
                }
            }
            AssignmentTarget::ComputedMemberExpression(member) => match &member.object {
                Expression::Identifier(variable) => {
                    self.add_write(variable.name.as_str(), variable.span, false, true)
                }
                Expression::StaticMemberExpression(field) => {
                    self.add_write(field.property.name.as_str(), field.property.span, true, true)
                }
                _ => {}
            },
            _ => {}
        }
        walk::walk_assignment_expression(self, assignment);
    }

    /// A part of `[first, second] = pair`, or of `({ first: one } = record)`.
    fn visit_assignment_target_maybe_default(&mut self, part: &AssignmentTargetMaybeDefault<'a>) {
        let target = match part {
            AssignmentTargetMaybeDefault::AssignmentTargetWithDefault(with) => Some(&with.binding),
            _ => part.as_assignment_target(),
        };
        match target {
            Some(AssignmentTarget::AssignmentTargetIdentifier(variable)) => {
                self.add_write(variable.name.as_str(), variable.span, false, false)
            }
            Some(AssignmentTarget::StaticMemberExpression(member)) => {
                self.add_write(member.property.name.as_str(), member.property.span, true, false)
            }
            _ => {}
        }
        walk::walk_assignment_target_maybe_default(self, part);
    }

    /// A part of `({ first } = record)`.
    fn visit_assignment_target_property_identifier(
        &mut self,
        part: &AssignmentTargetPropertyIdentifier<'a>,
    ) {
        self.add_write(part.binding.name.as_str(), part.binding.span, false, false);
        walk::walk_assignment_target_property_identifier(self, part);
    }

    fn visit_string_literal(&mut self, literal: &StringLiteral<'a>) {
        self.add_literal(&literal.value, literal.span);
    }

    fn visit_template_element(&mut self, element: &TemplateElement<'a>) {
        self.add_literal(&element.value.raw, element.span);
    }

    fn visit_object_expression(&mut self, object: &ObjectExpression<'a>) {
        if idioms::is_new_module(object) {
            self.note_wrapper();
        }
        walk::walk_object_expression(self, object);
    }

    fn visit_class(&mut self, class: &Class<'a>) {
        let name = class.id.as_ref().map(name_of).or(self.assigned_name(class.span));
        let outer = std::mem::replace(&mut self.class, name);
        walk::walk_class(self, class);
        self.class = outer;
    }

    fn visit_function(&mut self, function: &Function<'a>, flags: ScopeFlags) {
        let name = function.id.as_ref().map(name_of);
        self.routines
            .declared
            .extend(name.filter(|_| function.is_declaration()).map(|name| (self.current, name.0)));
        self.in_function(
            function.span,
            name.or(self.class.filter(|_| flags.is_constructor())),
            |collector| {
                let routine = &mut collector.routines.all[collector.current];
                routine.is_constructor = flags.is_constructor();
                walk::walk_function(collector, function, flags)
            },
        );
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
        let caller = &mut self.routines.all[self.current];
        caller.always_starts |= idioms::last_name(&call.callee) == Some("listen");
        match callee {
            Some(Expression::Identifier(callee)) => caller.called_names.push(callee.name.as_str()),
            Some(callee) if callee.is_function() => caller.called_ends.push(callee.span().end),
            _ => {}
        }
        if idioms::runs_once(call) {
            self.note_wrapper();
        }
        self.outline
            .function_names
            .extend(idioms::kept_name(call).map(|(function, name)| (function.end, name.into())));
        walk::walk_call_expression(self, call);
    }
}
