//! The words that a script uses as names. A word that is only a key of a declared table is not among
//! them: nothing refers to it by name, so it may be data, such as an API key.

use oxc_ast::ast::{
    ArrowFunctionExpression, BindingIdentifier, FunctionBody, IdentifierName, IdentifierReference,
    ObjectProperty, PrivateIdentifier, Program, PropertyKey, VariableDeclarator,
};
use oxc_ast_visit::{Visit, walk};
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::hash::BuildHasher;

/// A set of words, kept as hashes so that it holds no secret.
#[derive(Clone, Default)]
pub struct Words(FxHashSet<u64>);

impl Words {
    /// Further words are left out, and so count as data.
    const MAX: usize = 1 << 20;

    pub fn used_as_names(program: &Program) -> Self {
        let mut finder = Finder { words: Self::default(), is_in_table: true };
        finder.visit_program(program);
        finder.words
    }

    pub fn add(&mut self, word: &[u8]) {
        self.0.extend((self.0.len() < Self::MAX).then(|| FxBuildHasher.hash_one(word)));
    }

    pub fn add_all(&mut self, others: &Self) {
        self.0.extend(others.0.iter().take(Self::MAX.saturating_sub(self.0.len())));
    }

    pub fn contains(&self, word: &str) -> bool {
        self.0.contains(&FxBuildHasher.hash_one(word.as_bytes()))
    }
}

struct Finder {
    words: Words,
    /// An object here is at the top level or initializes a variable. Any other is a record that a function builds.
    is_in_table: bool,
}

impl Finder {
    fn within(&mut self, is_in_table: bool, walk: impl FnOnce(&mut Self)) {
        let outer = std::mem::replace(&mut self.is_in_table, is_in_table);
        walk(self);
        self.is_in_table = outer;
    }
}

impl<'a> Visit<'a> for Finder {
    fn visit_function_body(&mut self, body: &FunctionBody<'a>) {
        self.within(false, |finder| walk::walk_function_body(finder, body));
    }

    fn visit_arrow_function_expression(&mut self, arrow: &ArrowFunctionExpression<'a>) {
        self.within(false, |finder| walk::walk_arrow_function_expression(finder, arrow));
    }

    fn visit_variable_declarator(&mut self, declarator: &VariableDeclarator<'a>) {
        self.within(true, |finder| walk::walk_variable_declarator(finder, declarator));
    }

    fn visit_identifier_name(&mut self, name: &IdentifierName<'a>) {
        self.words.add(name.name.as_bytes());
    }

    fn visit_identifier_reference(&mut self, name: &IdentifierReference<'a>) {
        self.words.add(name.name.as_bytes());
    }

    fn visit_binding_identifier(&mut self, name: &BindingIdentifier<'a>) {
        self.words.add(name.name.as_bytes());
    }

    fn visit_private_identifier(&mut self, name: &PrivateIdentifier<'a>) {
        self.words.add(name.name.as_bytes());
    }

    fn visit_object_property(&mut self, property: &ObjectProperty<'a>) {
        match property.key {
            PropertyKey::StaticIdentifier(_)
                if self.is_in_table && !property.value.is_function() =>
            {
                self.visit_expression(&property.value)
            }
            _ => walk::walk_object_property(self, property),
        }
    }
}

#[test]
fn the_keys_of_records_are_names_and_those_of_tables_only_if_they_are_used() {
    let source =
        "const keys = { hunter: { calls: 0 } }, add = (id) => all.set(id, { contact: id });
        function main() { const more = { swordfish: 1 }; keys[more].calls++; }";
    let words = super::syntax::with_program(source, "", |program, _| Words::used_as_names(program))
        .unwrap();
    assert_eq!(
        ["calls", "contact", "hunter", "swordfish"].map(|word| words.contains(word)),
        [true, true, false, false]
    );
}
