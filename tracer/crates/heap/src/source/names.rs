//! The words that a script uses as names. A word that is only a key in an object literal is not among
//! them: nothing refers to it by name, so it may be data, such as an API key.

use oxc_ast::ast::{
    BindingIdentifier, IdentifierName, IdentifierReference, ObjectProperty, PrivateIdentifier,
    Program, PropertyKey,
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
        let mut words = Self::default();
        words.visit_program(program);
        words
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

impl<'a> Visit<'a> for Words {
    fn visit_identifier_name(&mut self, name: &IdentifierName<'a>) {
        self.add(name.name.as_bytes());
    }

    fn visit_identifier_reference(&mut self, name: &IdentifierReference<'a>) {
        self.add(name.name.as_bytes());
    }

    fn visit_binding_identifier(&mut self, name: &BindingIdentifier<'a>) {
        self.add(name.name.as_bytes());
    }

    fn visit_private_identifier(&mut self, name: &PrivateIdentifier<'a>) {
        self.add(name.name.as_bytes());
    }

    fn visit_object_property(&mut self, property: &ObjectProperty<'a>) {
        match property.key {
            PropertyKey::StaticIdentifier(_) if !property.value.is_function() => {
                self.visit_expression(&property.value)
            }
            _ => walk::walk_object_property(self, property),
        }
    }
}
