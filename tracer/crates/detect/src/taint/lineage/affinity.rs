//! Finds the statements whose answers follow the connection, and not the caller. That is all there is to
//! see of a setting that was made before the trace.

use rustc_hash::FxBuildHasher;
use skillspy_event::bounded::{BoundedMap, BoundedQueue};
use std::{hash::BuildHasher, sync::Arc};

const MAX_STATEMENTS: usize = 1 << 10;
const MAX_PAIRS: usize = 256;
const MAX_QUESTIONS: usize = 1 << 13;
const MAX_CONNECTIONS: usize = 16;
const MAX_USES: usize = 1 << 14;
/// A row that changed in between explains one or two differences.
const MIN_DIFFERENCES: u32 = 3;
/// Connections must have repeated their own answers this often, and this many times for each change.
const MIN_REPEATS: u32 = 3;
const REPEATS_PER_CHANGE: u32 = 10;

#[derive(Default)]
struct Agreement {
    same: u32,
    different: u32,
}

#[derive(Default)]
struct Statement {
    within_connections: Agreement,
    /// By the two connections, the lower first.
    between_connections: BoundedMap<(u64, u64), Agreement, MAX_PAIRS>,
}

#[derive(Default)]
pub struct Affinity {
    statements: BoundedMap<u64, Statement, MAX_STATEMENTS>,
    /// Each connection's last answer to a question.
    answers: BoundedMap<u64, BoundedQueue<(u64, u64), MAX_CONNECTIONS>, MAX_QUESTIONS>,
    /// Each is the hash of a user, a statement and a connection that ran it for them.
    uses: BoundedMap<u64, (), MAX_USES>,
}

impl Agreement {
    fn add(&mut self, is_same: bool) {
        let count = if is_same { &mut self.same } else { &mut self.different };
        *count = count.saturating_add(1);
    }
}

impl Affinity {
    /// `question` stands for the statement with all else that its answer may depend on.
    pub fn add(&mut self, id: u64, question: u64, connection: u64, answer: u64, user: &Arc<str>) {
        self.uses.insert(FxBuildHasher.hash_one((user, id, connection)), ());
        let answers = self.answers.get_or_insert_with(question, BoundedQueue::default);
        for &(other, others_answer) in answers.iter() {
            let statement = self.statements.get_or_insert_with(id, Statement::default);
            let agreement = if other == connection {
                &mut statement.within_connections
            } else {
                let pair = (other.min(connection), other.max(connection));
                statement.between_connections.get_or_insert_with(pair, Agreement::default)
            };
            agreement.add(others_answer == answer);
        }
        answers.retain(|known| known.0 != connection);
        answers.push((connection, answer));
    }

    /// Whether this user has been served by this connection, and by another that never agrees with it.
    /// With a pool for each tenant the connections disagree too, but each user keeps to one side.
    pub fn follows_connection(&self, id: u64, connection: u64, user: &Arc<str>) -> bool {
        let Some(statement) = self.statements.get(&id) else { return false };
        let Agreement { same: repeats, different: changes } = statement.within_connections;
        let has_used = |connection: u64| {
            self.uses.contains_key(&FxBuildHasher.hash_one((user, id, connection)))
        };
        repeats >= MIN_REPEATS.max(changes.saturating_mul(REPEATS_PER_CHANGE))
            && statement.between_connections.iter().any(|(&(one, other), agreement)| {
                (one == connection || other == connection)
                    && agreement.same == 0
                    && agreement.different >= MIN_DIFFERENCES
                    && has_used(one)
                    && has_used(other)
            })
    }
}
