//! Recognizes what compilers and bundlers write.

use super::Import;
use oxc_ast::ast::{Argument, CallExpression, Expression, ObjectExpression};
use oxc_span::{GetSpan, Span};

const GLOBAL: &str = "globalThis";

pub fn last_name<'a>(expression: &Expression<'a>) -> Option<&'a str> {
    match expression {
        Expression::Identifier(variable) => Some(variable.name.as_str()),
        Expression::StaticMemberExpression(member) => Some(member.property.name.as_str()),
        _ => None,
    }
}

pub fn namespace(object: &Expression) -> Option<&'static str> {
    match object {
        _ if object.is_specific_id(GLOBAL) || object.is_specific_id("global") => Some(GLOBAL),
        _ if object.is_specific_id("exports")
            || object.is_specific_member_access("module", "exports") =>
        {
            Some("exports")
        }
        _ if object.is_specific_member_access("process", "env") => Some("process.env"),
        _ => None,
    }
}

pub fn is_void(value: &Expression) -> bool {
    match value {
        Expression::AssignmentExpression(chained) => is_void(&chained.right),
        _ => value.is_void(),
    }
}

/// Recognizes `require("x")`, a call of a bundled module, a member of either, and any of those
/// inside a compiler's helper.
pub fn import_in(init: &Expression, bundled: &impl Fn(&str) -> Option<Import>) -> Option<Import> {
    let call = match init {
        Expression::StaticMemberExpression(member) => return import_in(&member.object, bundled),
        Expression::CallExpression(call) => call,
        _ => return None,
    };
    let callee = call.callee.get_identifier_reference()?.name.as_str();
    match call.arguments.first().map(Argument::as_expression) {
        None => bundled(callee),
        Some(Some(Expression::StringLiteral(path))) if callee == "require" => {
            Some(if path.value.starts_with(['.', '/']) { Import::Local } else { Import::Package })
        }
        Some(argument) => import_in(argument.filter(|_| is_helper_name(callee))?, bundled),
    }
}

fn is_helper_name(name: &str) -> bool {
    name.starts_with('_') || name.len() <= 2
}

/// esbuild keeps a function's name as `__name(() => {}, "name")`. Returns the function and that name.
pub fn kept_name<'a>(call: &CallExpression<'a>) -> Option<(Span, &'a str)> {
    let [function, Argument::StringLiteral(name)] = &call.arguments[..] else { return None };
    let is_helper = call
        .callee
        .get_identifier_reference()
        .is_some_and(|callee| callee.name.starts_with("__name"));
    is_helper.then(|| (function.span(), name.value.as_str()))
}

/// The `{ exports: {} }` of the helper that loads a bundled CommonJS module.
pub fn is_new_module(object: &ObjectExpression) -> bool {
    let [only] = &object.properties[..] else { return false };
    only.as_property().is_some_and(|property| {
        property.key.is_specific_static_name("exports") && matches!(&property.value, Expression::ObjectExpression(empty) if empty.properties.is_empty())
    })
}

/// The `load(load = 0)` of the helper that runs a bundled ES module once.
pub fn runs_once(call: &CallExpression) -> bool {
    matches!(&call.arguments[..], [Argument::AssignmentExpression(reset)] if reset.right.is_number_0())
}

/// For `helper(() => {})` or `helper({ "file.js"() {} })`: the helper and that function.
pub fn wrapped_function<'a>(init: &Expression<'a>) -> Option<(&'a str, Span)> {
    let Expression::CallExpression(call) = init else { return None };
    let function = match &call.arguments[..] {
        [Argument::ObjectExpression(object)] if object.properties.len() == 1 => {
            &object.properties[0].as_property()?.value
        }
        [only] => only.as_expression()?,
        _ => return None,
    };
    Some((call.callee.get_identifier_reference()?.name.as_str(), function.span()))
        .filter(|_| function.is_function())
}
