//! The evidence that what a statement returns under one scope is not for others.

use super::{
    linking::Unlinked,
    origins::Origin,
    outbound::{Audience, Naming, Position},
    scopes::Owner,
    terms::Term,
};
use rustc_hash::FxBuildHasher;
use skillspy_event::{
    bounded::{BoundedMap, BoundedQueue},
    calls::Protocol,
    exposure::Reason,
};
use std::hash::BuildHasher;

const MAX_STATEMENTS: usize = 1 << 12;
const MAX_QUESTIONS: usize = 1 << 12;
const MAX_ANSWERS: usize = 4;
/// After this many linked calls, a statement that has shown no scope is taken to have none.
const ENOUGH_LINKS: u32 = 128;

struct Answer {
    /// The hash of the headers and credentials that it was asked with.
    asker: u64,
    values: Vec<Term>,
    is_refused: bool,
}

#[derive(Default)]
struct Statement {
    links: u32,
    has_refused_others: bool,
    differs_between_askers: bool,
    /// One asker has had the same answer twice, or the answer is about a person.
    is_steady: bool,
    /// One asker has had two answers, so time alone may explain a difference.
    is_volatile: bool,
}

#[derive(Default)]
pub struct Privacy {
    statements: BoundedMap<u64, Statement, MAX_STATEMENTS>,
    /// By the statement and its parameters.
    answers: BoundedMap<u64, BoundedQueue<Answer, MAX_ANSWERS>, MAX_QUESTIONS>,
}

/// The hash of a call's statement, and of its slots in these positions.
pub fn question_of(origin: &Origin, positions: &[Position]) -> u64 {
    let slots = origin.slots.iter().filter(|slot| positions.contains(&slot.position));
    slots.fold(origin.statement, |hash, slot| FxBuildHasher.hash_one((hash, slot.value)))
}

impl Privacy {
    pub fn add(&mut self, origin: &Origin, call: &Unlinked) {
        let statement = self.statements.get_or_insert_with(origin.statement, Statement::default);
        statement.links = statement.links.saturating_add(origin.request.is_some().into());
        if origin.protocol != Protocol::Http || call.is_part || (call.failed && !call.is_refused) {
            return;
        }
        let scopes = origin.slots.iter().filter(|slot| {
            slot.position == Position::Credential
                || slot.position == Position::Host
                || (slot.position == Position::Header && slot.naming > Naming::Other)
        });
        let asker = scopes.fold(0, |hash, slot| FxBuildHasher.hash_one((hash, slot.value)));
        let new = Answer { asker, values: call.values.clone(), is_refused: call.is_refused };
        let question = question_of(origin, &[Position::Parameter]);
        let answers = self.answers.get_or_insert_with(question, BoundedQueue::default);
        for old in answers.iter() {
            let shared = old.values.iter().filter(|value| new.values.contains(value)).count();
            let are_alike = 2 * shared > old.values.len().min(new.values.len());
            if old.is_refused || new.is_refused {
                statement.has_refused_others |=
                    old.is_refused != new.is_refused && old.asker != asker;
            } else if old.values.is_empty() || new.values.is_empty() {
                continue;
            } else if old.asker == asker {
                statement.is_steady |= are_alike;
                statement.is_volatile |= shared == 0;
            } else {
                statement.differs_between_askers |= !are_alike;
            }
        }
        statement.is_steady |= call.is_personal;
        answers.retain(|old| old.asker != asker);
        answers.push(new);
    }

    /// Whether one of the statement's slots may yet turn out to be a scope.
    pub fn is_learning(&self, origin: &Origin) -> bool {
        let has_candidate = origin.slots.iter().any(|slot| !slot.is_argument);
        has_candidate
            && self.statements.get(&origin.statement).is_none_or(|known| known.links < ENOUGH_LINKS)
    }

    /// Why what a call fetched for this owner is private. `None` if upstream said that it is not.
    pub fn reason(&self, origin: &Origin, owner: Owner) -> Option<Reason> {
        let statement = self.statements.get(&origin.statement);
        let says = |test: fn(&Statement) -> bool| statement.is_some_and(test);
        Some(match (origin.audience, owner.position) {
            (Audience::Public, _) => return None,
            (Audience::Private, _) => Reason::SaidPrivate,
            (_, Position::Parameter | Position::Setting)
                if !owner.is_credential || origin.protocol != Protocol::Http =>
            {
                Reason::ScopeSelects
            }
            _ if says(|known| known.has_refused_others) => Reason::OthersRefused,
            _ if says(|known| {
                known.differs_between_askers && known.is_steady && !known.is_volatile
            }) =>
            {
                Reason::AnswersDiffer
            }
            _ => Reason::Scoped,
        })
    }
}
