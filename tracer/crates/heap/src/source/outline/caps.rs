//! Finds where a script keeps a collection below a size, as in `if (log.length > 1000) log.shift()`.
//!
//! It goes by names, so it may be wrong. A cap counts only while the collection is seen to obey it.

use oxc_ast::ast::{
    ArrowFunctionExpression, AssignmentExpression, AssignmentTarget, BindingIdentifier,
    CallExpression, ConditionalExpression, Expression, Function, IfStatement, LogicalExpression,
    MemberExpression, ObjectExpression, Program, PropertyDefinition, ReturnStatement,
    ThrowStatement, UnaryExpression, VariableDeclarator, WhileStatement,
};
use oxc_ast_visit::{Visit, walk};
use oxc_syntax::{
    operator::{BinaryOperator, UnaryOperator},
    scope::ScopeFlags,
};
use rustc_hash::FxHashMap;
use skillspy_event::bounded::BoundedQueue;

/// Further caps of one script are left out.
const MAX_CAPS: usize = 4096;
/// The methods that a check of the size may guard: they take entries out, or put them in.
const CHANGING_METHODS: [&str; 9] =
    ["shift", "pop", "splice", "delete", "clear", "push", "unshift", "set", "add"];
/// A function with one of these in its name is taken to remove entries.
const REMOVING_WORDS: [&str; 7] = ["evict", "prune", "trim", "drop", "remove", "delete", "flush"];
/// What caches call their cap, in lower case and with no punctuation.
const CAP_NAMES: [&str; 8] =
    ["max", "maxsize", "maxentries", "maxitems", "maxkeys", "maxlength", "cachesize", "capacity"];

/// Whether an option or a field with this name is a cache's cap.
pub fn is_cap_name(name: &str) -> bool {
    let letters: String = name.chars().filter(char::is_ascii_alphabetic).collect();
    CAP_NAMES.iter().any(|known| known.eq_ignore_ascii_case(&letters))
}

/// What a cap applies to, given the variable or field that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Itself,
    /// Each collection that is one of its entries.
    Entries,
    /// The collections inside it. It is an object that was made with the cap as an option.
    Inside,
}

/// How the source gives a cap.
#[derive(Clone, Debug, PartialEq)]
pub enum Bound {
    Number(f64),
    /// A variable or `this`, and the fields that lead from it to the number.
    Names(Vec<Box<str>>),
}

/// A limit on the size of a collection.
#[derive(Clone, Debug, PartialEq)]
pub struct Cap {
    /// A variable or a field, without any `#`.
    pub name: Box<str>,
    pub reach: Reach,
    pub bound: Bound,
}

pub type Caps = BoundedQueue<Cap, MAX_CAPS>;

/// What a function's own variable is known to hold.
#[derive(Clone, Copy)]
enum Local<'a> {
    Collection(&'a str, Reach),
    Number(f64),
    Other,
}

/// `original` gives the name that the variable at a position had before it was minified.
pub fn find<'a>(program: &Program<'a>, original: &dyn Fn(u32) -> Option<&'a str>) -> Caps {
    let mut finder = Finder { caps: Caps::default(), functions: Vec::new(), original };
    finder.visit_program(program);
    finder.caps
}

struct Finder<'a, 'o> {
    caps: Caps,
    /// The variables of each function that the walk is in.
    functions: Vec<FxHashMap<&'a str, Local<'a>>>,
    original: &'o dyn Fn(u32) -> Option<&'a str>,
}

fn field_name<'a>(member: &MemberExpression<'a>) -> Option<&'a str> {
    match member {
        MemberExpression::StaticMemberExpression(field) => Some(field.property.name.as_str()),
        MemberExpression::PrivateFieldExpression(field) => Some(field.field.name.as_str()),
        MemberExpression::ComputedMemberExpression(_) => None,
    }
}

/// The object and the name of the method that is called.
fn method_of<'e, 'a>(call: &'e CallExpression<'a>) -> Option<(&'e Expression<'a>, &'a str)> {
    let member = call.callee.as_member_expression()?;
    Some((member.object(), field_name(member)?))
}

fn argument<'e, 'a>(call: &'e CallExpression<'a>, index: usize) -> Option<&'e Expression<'a>> {
    call.arguments.get(index)?.as_expression()
}

impl<'a> Finder<'a, '_> {
    fn local(&self, name: &str) -> Option<Local<'a>> {
        self.functions.last()?.get(name).copied()
    }

    fn variable(&self, name: &'a str, position: u32) -> Option<(&'a str, Reach)> {
        match self.local(name) {
            None => Some(((self.original)(position).unwrap_or(name), Reach::Itself)),
            Some(Local::Collection(name, reach)) => Some((name, reach)),
            // It ends with the call.
            Some(_) => None,
        }
    }

    fn member(&self, member: &MemberExpression<'a>) -> Option<(&'a str, Reach)> {
        match field_name(member) {
            Some(name) => Some((name, Reach::Itself)),
            None => Some((self.collection(member.object())?.0, Reach::Entries)),
        }
    }

    /// The collection that an expression stands for.
    fn collection(&self, expression: &Expression<'a>) -> Option<(&'a str, Reach)> {
        match expression {
            Expression::Identifier(found) => self.variable(found.name.as_str(), found.span.start),
            Expression::LogicalExpression(either) => self.collection(&either.left),
            Expression::AssignmentExpression(assignment) => self.target(&assignment.left),
            Expression::CallExpression(call) => match method_of(call)? {
                (map, "get") => Some((self.collection(map)?.0, Reach::Entries)),
                (object, "keys") if object.is_specific_id("Object") => {
                    self.collection(argument(call, 0)?)
                }
                _ => None,
            },
            _ => self.member(expression.as_member_expression()?),
        }
    }

    fn target(&self, target: &AssignmentTarget<'a>) -> Option<(&'a str, Reach)> {
        match target {
            AssignmentTarget::AssignmentTargetIdentifier(found) => {
                self.variable(found.name.as_str(), found.span.start)
            }
            _ => self.member(target.as_member_expression()?),
        }
    }

    /// The collection whose size an expression gives.
    fn sized(&self, expression: &Expression<'a>) -> Option<(&'a str, Reach)> {
        let (object, name) = match expression {
            Expression::CallExpression(call) => method_of(call)?,
            _ => expression
                .as_member_expression()
                .and_then(|member| Some((member.object(), field_name(member)?)))?,
        };
        matches!(name, "length" | "size" | "push" | "unshift").then(|| self.collection(object))?
    }

    fn bound(&self, expression: &Expression<'a>) -> Option<Bound> {
        match expression {
            Expression::NumericLiteral(number) => Some(Bound::Number(number.value)),
            Expression::BinaryExpression(binary) => {
                let (Bound::Number(left), Bound::Number(right)) =
                    (self.bound(&binary.left)?, self.bound(&binary.right)?)
                else {
                    return None;
                };
                let number = match binary.operator {
                    BinaryOperator::Multiplication => left * right,
                    BinaryOperator::Exponential => left.powf(right),
                    BinaryOperator::ShiftLeft => left * right.exp2(),
                    _ => return None,
                };
                Some(Bound::Number(number))
            }
            Expression::ThisExpression(_) => Some(Bound::Names(vec!["this".into()])),
            Expression::Identifier(variable) => match self.local(variable.name.as_str()) {
                Some(Local::Number(number)) => Some(Bound::Number(number)),
                _ => Some(Bound::Names(vec![variable.name.as_str().into()])),
            },
            _ => {
                let member = expression.as_member_expression()?;
                let Bound::Names(mut names) = self.bound(member.object())? else { return None };
                names.push(field_name(member)?.into());
                Some(Bound::Names(names))
            }
        }
    }

    fn add(&mut self, (name, reach): (&str, Reach), bound: &Expression<'a>) -> Option<()> {
        // Checks for an empty collection are everywhere, and are no caps.
        let is_cap = |bound: &Bound| !matches!(bound, Bound::Number(number) if *number < 2.0);
        let bound = self.bound(bound).filter(is_cap)?;
        self.caps.try_push(Cap { name: name.into(), reach, bound }).then_some(())
    }

    /// Adds the sizes that `test` compares, if `guarded` walks code that acts on the result.
    fn add_checks(&mut self, test: &Expression<'a>, guarded: &dyn Fn(&mut Reaction<'_, 'a, '_>)) {
        match test {
            Expression::LogicalExpression(both) => {
                self.add_checks(&both.left, guarded);
                self.add_checks(&both.right, guarded);
            }
            Expression::BinaryExpression(binary)
                if binary.operator.is_compare() || binary.operator.is_equality() =>
            {
                for (size, bound) in [(&binary.left, &binary.right), (&binary.right, &binary.left)]
                {
                    let Some(collection) = self.sized(size) else { continue };
                    let mut reaction = Reaction { finder: self, collection, is_found: false };
                    guarded(&mut reaction);
                    if reaction.is_found {
                        self.add(collection, bound);
                    }
                }
            }
            _ => {}
        }
    }

    /// For `log.splice(100)` and `log.splice(0, log.length - 100)`.
    fn add_splice(&mut self, call: &CallExpression<'a>) -> Option<()> {
        let (array, "splice") = method_of(call)? else { return None };
        let collection = self.collection(array)?;
        match argument(call, 1) {
            None => self.add(collection, argument(call, 0)?),
            Some(Expression::BinaryExpression(excess))
                if excess.operator == BinaryOperator::Subtraction
                    && self.sized(&excess.left) == Some(collection) =>
            {
                self.add(collection, &excess.right)
            }
            Some(_) => None,
        }
    }

    /// For `log = log.slice(-100)`, `log = log.slice(0, 100)` and `cache = new Cache({ max: 100 })`.
    fn add_value(&mut self, collection: (&str, Reach), value: &Expression<'a>) -> Option<()> {
        match value {
            Expression::CallExpression(call) if method_of(call)?.1 == "slice" => {
                match argument(call, 0)? {
                    Expression::UnaryExpression(last)
                        if last.operator == UnaryOperator::UnaryNegation =>
                    {
                        self.add(collection, &last.argument)
                    }
                    _ => self.add(collection, argument(call, 1)?),
                }
            }
            Expression::NewExpression(made) => match made.arguments.first()?.as_expression()? {
                Expression::ObjectExpression(options) => self.add_option(collection.0, options),
                _ => None,
            },
            _ => None,
        }
    }

    fn add_option(&mut self, name: &str, options: &ObjectExpression<'a>) -> Option<()> {
        let mut options = options.properties.iter().filter_map(|option| option.as_property());
        let cap =
            options.find(|option| option.key.name().is_some_and(|name| is_cap_name(&name)))?;
        self.add((name, Reach::Inside), &cap.value)
    }

    fn in_function(&mut self, walk: impl FnOnce(&mut Self)) {
        self.functions.push(FxHashMap::default());
        walk(self);
        self.functions.pop();
    }

    fn declare(&mut self, name: &'a str, local: Local<'a>) {
        if let Some(locals) = self.functions.last_mut() {
            locals.insert(name, local);
        }
    }
}

impl<'a> Visit<'a> for Finder<'a, '_> {
    fn visit_function(&mut self, function: &Function<'a>, flags: ScopeFlags) {
        self.in_function(|finder| walk::walk_function(finder, function, flags));
    }

    fn visit_arrow_function_expression(&mut self, arrow: &ArrowFunctionExpression<'a>) {
        self.in_function(|finder| walk::walk_arrow_function_expression(finder, arrow));
    }

    fn visit_binding_identifier(&mut self, binding: &BindingIdentifier<'a>) {
        self.declare(binding.name.as_str(), Local::Other);
    }

    fn visit_variable_declarator(&mut self, declarator: &VariableDeclarator<'a>) {
        walk::walk_variable_declarator(self, declarator);
        let Some((variable, init)) =
            declarator.id.get_binding_identifier().zip(declarator.init.as_ref())
        else {
            return;
        };
        let name = variable.name.as_str();
        match (self.bound(init), self.collection(init)) {
            (Some(Bound::Number(number)), _) => self.declare(name, Local::Number(number)),
            (_, Some((other, reach))) => self.declare(name, Local::Collection(other, reach)),
            _ if matches!(init, Expression::NewExpression(_)) => {
                let original = (self.original)(variable.span.start);
                self.add_value((original.unwrap_or(name), Reach::Itself), init);
            }
            _ => {}
        }
    }

    fn visit_property_definition(&mut self, field: &PropertyDefinition<'a>) {
        if let Some((name, value)) = field.key.name().zip(field.value.as_ref()) {
            self.add_value((&name, Reach::Itself), value);
        }
        walk::walk_property_definition(self, field);
    }

    fn visit_assignment_expression(&mut self, assignment: &AssignmentExpression<'a>) {
        // A ring is written to as `ring[next % 100] = entry`.
        if let AssignmentTarget::ComputedMemberExpression(item) = &assignment.left
            && let Expression::BinaryExpression(index) = &item.expression
            && index.operator == BinaryOperator::Remainder
            && let Some(ring) = self.collection(&item.object)
        {
            self.add(ring, &index.right);
        } else if let Some(collection) = self.target(&assignment.left) {
            self.add_value(collection, &assignment.right);
        }
        walk::walk_assignment_expression(self, assignment);
    }

    fn visit_call_expression(&mut self, call: &CallExpression<'a>) {
        self.add_splice(call);
        // For `byUser.set(user, log.slice(-100))`.
        if let Some((map, "set")) = method_of(call)
            && let Some(((name, _), value)) = self.collection(map).zip(argument(call, 1))
        {
            self.add_value((name, Reach::Entries), value);
        }
        walk::walk_call_expression(self, call);
    }

    fn visit_if_statement(&mut self, statement: &IfStatement<'a>) {
        self.add_checks(&statement.test, &|reaction| {
            reaction.visit_statement(&statement.consequent);
            statement.alternate.iter().for_each(|alternate| reaction.visit_statement(alternate));
        });
        walk::walk_if_statement(self, statement);
    }

    fn visit_while_statement(&mut self, statement: &WhileStatement<'a>) {
        self.add_checks(&statement.test, &|reaction| reaction.visit_statement(&statement.body));
        walk::walk_while_statement(self, statement);
    }

    fn visit_logical_expression(&mut self, both: &LogicalExpression<'a>) {
        // Only the check next to the action counts, so that a long chain is not read again at each link.
        let test = match &both.left {
            Expression::LogicalExpression(before) => &before.right,
            only => only,
        };
        self.add_checks(test, &|reaction| reaction.visit_expression(&both.right));
        walk::walk_logical_expression(self, both);
    }

    fn visit_conditional_expression(&mut self, choice: &ConditionalExpression<'a>) {
        self.add_checks(&choice.test, &|reaction| {
            reaction.visit_expression(&choice.consequent);
            reaction.visit_expression(&choice.alternate);
        });
        walk::walk_conditional_expression(self, choice);
    }
}

/// Looks for code that changes a collection, or that leaves before it would. A check that only
/// logs a warning is no cap.
struct Reaction<'f, 'a, 'o> {
    finder: &'f Finder<'a, 'o>,
    collection: (&'a str, Reach),
    is_found: bool,
}

impl<'a> Reaction<'_, 'a, '_> {
    fn is_collection(&self, expression: &Expression<'a>) -> bool {
        self.finder.collection(expression) == Some(self.collection)
    }
}

impl<'a> Visit<'a> for Reaction<'_, 'a, '_> {
    fn visit_call_expression(&mut self, call: &CallExpression<'a>) {
        let (object, name) = match (method_of(call), &call.callee) {
            (Some((object, name)), _) => (Some(object), name),
            (None, Expression::Identifier(function)) => (None, function.name.as_str()),
            _ => (None, ""),
        };
        let is_own = object.is_none_or(|object| matches!(object, Expression::ThisExpression(_)));
        self.is_found |= match object.is_some_and(|object| self.is_collection(object)) {
            true => CHANGING_METHODS.contains(&name),
            false => is_own && REMOVING_WORDS.iter().any(|word| name.to_lowercase().contains(word)),
        };
        walk::walk_call_expression(self, call);
    }

    fn visit_assignment_expression(&mut self, assignment: &AssignmentExpression<'a>) {
        let of_member = assignment.left.as_member_expression().map(MemberExpression::object);
        self.is_found |= self.finder.target(&assignment.left) == Some(self.collection)
            || of_member.is_some_and(|object| self.is_collection(object));
        walk::walk_assignment_expression(self, assignment);
    }

    fn visit_unary_expression(&mut self, unary: &UnaryExpression<'a>) {
        let member = unary.argument.as_member_expression();
        self.is_found |= unary.operator == UnaryOperator::Delete
            && member.is_some_and(|member| self.is_collection(member.object()));
        walk::walk_unary_expression(self, unary);
    }

    fn visit_return_statement(&mut self, _: &ReturnStatement<'a>) {
        self.is_found = true;
    }

    fn visit_throw_statement(&mut self, _: &ThrowStatement<'a>) {
        self.is_found = true;
    }

    // What a callback returns or throws does not end the function around it.
    fn visit_function(&mut self, _: &Function<'a>, _: ScopeFlags) {}
}

#[cfg(test)]
mod tests {
    use super::{super::Outline, *};

    fn caps_in(body: &str) -> Vec<String> {
        let outline = Outline::of(&format!("function add(user, entry) {{ {body} }}"));
        let describe = |Cap { name, reach, bound }: &Cap| match bound {
            Bound::Number(number) => format!("{name} {reach:?} {number}"),
            Bound::Names(names) => format!("{name} {reach:?} {}", names.join(".")),
        };
        let mut caps: Vec<String> = outline.caps.iter().map(describe).collect();
        caps.dedup();
        caps
    }

    #[test]
    fn the_usual_ways_to_cap_a_collection_are_found() {
        for body in [
            "if (log.length > 1000) log.shift();",
            "log.push(entry) > 1e3 && log.shift();",
            "while (1000 <= log.size) log.delete(log.keys().next().value);",
            "if (!log.has(user) && log.size >= 10 * 100) evictOldest();",
            "if (Object.keys(log).length === 1000) delete log[user];",
            "if (log.length < 1000) log.push(entry);",
            "if (log.size >= 1000) throw new Error('full');",
            "if (log.length > 1000) log.length = 1000;",
            "const most = 1000, all = state.log; if (all.length > most) all.pop();",
            "log = [...log, entry].slice(-1000);",
            "log.splice(0, log.length - 1000);",
            "log.unshift(entry); log.splice(1000);",
            "log[next++ % 1000] = entry;",
        ] {
            assert_eq!(caps_in(body), ["log Itself 1000"], "{body}");
        }
    }

    #[test]
    fn a_cap_may_be_named_or_be_for_each_entry_or_be_an_option() {
        for (body, expected) in [
            ("if (this.log.size > this.options.most) this.trim();", "log Itself this.options.most"),
            (
                "const own = logs.get(user) ?? []; if (own.length > MOST) own.shift();",
                "logs Entries MOST",
            ),
            ("if (logs[user].length > 20) logs[user].shift();", "logs Entries 20"),
            ("logs.set(user, [...logs.get(user), entry].slice(-20));", "logs Entries 20"),
            ("const cache = new Cache({ ttl: 5, maxSize: 2 ** 10 });", "cache Inside 1024"),
        ] {
            assert_eq!(caps_in(body), [expected], "{body}");
        }
    }

    #[test]
    fn a_check_that_keeps_nothing_small_is_no_cap() {
        for body in [
            "if (log.length > 1000) console.warn('large');",
            "if (log.length > 1000) other.shift();",
            "if (log.length > 0) log.shift();",
            "for (let at = 0; at < log.length; at++) log.pop();",
            "const log = []; if (log.length > 1000) log.shift();",
            "return log.slice(-1000);",
        ] {
            assert_eq!(caps_in(body), [""; 0], "{body}");
        }
    }
}
