//! The settings of pooled connections, and the statements whose answers depend on them.

use super::{
    affinity::Affinity,
    origins::Origin,
    outbound::{Naming, Outbound, Position, Slot},
    privacy::question_of,
    terms::{Term, term_of},
};
use crate::taint::calls::{Call, Calls};
use crate::wire::databases::{DatabaseCall, Effect, SlotKind};
use rustc_hash::FxBuildHasher;
use skillspy_event::{
    Nanos,
    bounded::{BoundedMap, BoundedQueue},
    calls::Protocol,
    facts::RequestRef,
};
use std::{hash::BuildHasher, sync::Arc};

const MAX_CONNECTIONS: usize = 1 << 12;
const MAX_SETTINGS: usize = 8;
const MAX_NAMES: usize = 256;
const MAX_STATEMENTS: usize = 1 << 12;
const MAX_QUESTIONS: usize = 1 << 13;
const MAX_SETTERS: usize = 1 << 12;
const MAX_SERVED: usize = 1 << 14;
const MAX_USERS: usize = 8;
const MAX_UNUSED: usize = 256;
/// Under load, a pool hands a connection with a fresh setting to any statement. It is no chance if
/// that happens this often and in most runs of a statement,
const MIN_RUNS_IF_MOST: u64 = 3;
/// or this often and to no fewer of its runs than of the others'.
const MIN_RUNS_IF_FEW: u64 = 10;
/// Settings that choose whose data a connection sees. An application's own have a dot in their names.
const SELECTING: [&str; 5] = ["role", "search_path", "database", "session_authorization", "schema"];

#[derive(Clone)]
pub struct Setting {
    pub name: Arc<str>,
    value: String,
    pub set_ns: Nanos,
    is_local: bool,
    /// No statement has run since it was set.
    pub is_first_use: bool,
}

#[derive(Default)]
struct Connection {
    settings: BoundedQueue<Setting, MAX_SETTINGS>,
    /// Until it has made a setting, it may have any from before the trace.
    has_set: bool,
    is_in_transaction: bool,
    users: BoundedQueue<Arc<str>, MAX_USERS>,
}

/// How a call used its connection.
pub struct Use {
    pub connection: u64,
    /// The call made a setting.
    pub sets: bool,
    /// The lasting settings that its statement may depend on.
    pub settings: Vec<Setting>,
    /// It may have run under a setting that is not among its slots.
    pub has_unknown_setting: bool,
    /// The hash of all that it returned, or `None` if that was nothing.
    answer: Option<u64>,
}

/// How often statements have run, and how often right after a setting was made.
#[derive(Default)]
struct Runs {
    all: u64,
    after_setting: u64,
}

#[derive(Default)]
struct Statement {
    runs: Runs,
    /// It has run right after a setting that its own request must have made.
    follows_setting: bool,
    /// It has had a lasting setting among its slots.
    has_lasting_setting: bool,
    /// It has given one answer under two settings.
    ignores_settings: bool,
}

#[derive(Default)]
pub struct Connections {
    open: BoundedMap<u64, Connection, MAX_CONNECTIONS>,
    /// For each setting, its first value and whether it has had another.
    names: BoundedMap<Arc<str>, (Term, bool), MAX_NAMES>,
    statements: BoundedMap<u64, Statement, MAX_STATEMENTS>,
    runs: Runs,
    /// For each statement and its parameters, the last settings and the last answer.
    answers: BoundedMap<u64, (u64, u64), MAX_QUESTIONS>,
    pub affinity: Affinity,
    /// For each setting and user, the first value that they were served under, and whether there was another.
    served: BoundedMap<(Arc<str>, Arc<str>), (Term, bool), MAX_SERVED>,
    /// The request behind each setting, by its connection and its time.
    setters: BoundedMap<(u64, Nanos), RequestRef, MAX_SETTERS>,
    /// The latest lasting settings, with their connections, but for those that were used at once.
    unused: BoundedQueue<(u64, Setting), MAX_UNUSED>,
}

fn may_select_data(name: &str) -> bool {
    let naming = Naming::of(name);
    SELECTING.contains(&name)
        || naming > Naming::Other
        || (naming == Naming::Other && (name.contains('.') || name.starts_with('@')))
}

impl Setting {
    pub fn term(&self) -> Term {
        term_of(&self.value)
    }

    pub fn slot(&self) -> Slot {
        Slot::new(Position::Setting, &self.name, &self.value)
    }
}

impl Runs {
    fn add(&mut self, is_after_setting: bool) {
        self.all += 1;
        self.after_setting += u64::from(is_after_setting);
    }

    fn share(&self) -> f64 {
        self.after_setting as f64 / self.all as f64
    }

    /// A write returns no one else's rows, so less evidence is not worth the risk of blaming it.
    fn is_no_chance(&self, overall: &Self, is_read: bool) -> bool {
        (self.after_setting >= MIN_RUNS_IF_MOST && self.share() >= 0.5)
            || (is_read && self.after_setting >= MIN_RUNS_IF_FEW && self.share() >= overall.share())
    }
}

impl Connections {
    /// Applies a call to its connection. A statement gets the settings that it depends on as slots.
    pub fn apply(&mut self, call: &DatabaseCall, outbound: &mut Outbound, calls: &Calls) -> Use {
        let connection = self.open.get_or_insert_with(call.connection, Connection::default);
        let cells = call.reply.iter().map(|cell| &cell.text);
        let answer =
            cells.fold(None, |hash: Option<u64>, text| Some(FxBuildHasher.hash_one((hash, text))));
        let mut used = Use {
            connection: call.connection,
            sets: false,
            settings: Vec::new(),
            has_unknown_setting: false,
            answer,
        };
        match &call.effect {
            Effect::Set | Effect::SetLocal if !call.failed => {
                let is_local = call.effect == Effect::SetLocal;
                let settings = call.slots.iter().filter(|slot| slot.kind == SlotKind::Setting);
                for slot in settings.filter(|slot| may_select_data(&slot.name)) {
                    connection.has_set = true;
                    let (name, value) = (slot.name.clone(), slot.value.clone());
                    connection
                        .settings
                        .retain(|old| old.name != name || (is_local && !old.is_local));
                    // An empty value is the usual way to reset a setting of the application's.
                    if !value.is_empty() {
                        let known = self
                            .names
                            .get_or_insert_with(name.clone(), || (term_of(&value), false));
                        known.1 |= known.0 != term_of(&value);
                        let setting = Setting {
                            name,
                            value,
                            set_ns: call.start_ns,
                            is_local,
                            is_first_use: true,
                        };
                        if !is_local {
                            self.unused.push((call.connection, setting.clone()));
                        }
                        connection.settings.push(setting);
                        used.sets = true;
                    }
                }
            }
            Effect::Reset(name) => connection
                .settings
                .retain(|old| name.as_ref().is_some_and(|name| *name != old.name)),
            Effect::Begin => connection.is_in_transaction = true,
            Effect::End => {
                connection.is_in_transaction = false;
                connection.settings.retain(|old| !old.is_local);
            }
            Effect::Read | Effect::Write => {
                let statement =
                    self.statements.get_or_insert_with(call.statement, Statement::default);
                let settings = &connection.settings;
                let fresh = settings.iter().find(|setting| setting.is_first_use);
                statement.runs.add(fresh.is_some());
                self.runs.add(fresh.is_some());
                let is_one_tools = |fresh: &Setting| {
                    let mut tools = calls.during(fresh.set_ns, call.start_ns).map(Call::tool);
                    tools.next().is_none_or(|first| tools.all(|tool| tool == first))
                };
                statement.follows_setting = statement.follows_setting
                    || settings.iter().any(|setting| setting.is_local)
                    || fresh.is_some_and(is_one_tools);
                // A few early runs may look like no chance, so the counts are judged anew each time.
                let follows_setting = statement.follows_setting
                    || statement.runs.is_no_chance(&self.runs, call.effect == Effect::Read);
                let is_shadowed = |setting: &Setting| {
                    !setting.is_local
                        && settings.iter().any(|other| other.is_local && other.name == setting.name)
                };
                if follows_setting || call.protocol == Protocol::Redis {
                    for setting in settings.iter().filter(|setting| !is_shadowed(setting)) {
                        outbound.slots.push(setting.slot());
                        used.settings.extend((!setting.is_local).then(|| setting.clone()));
                    }
                }
                used.has_unknown_setting =
                    !connection.has_set || !(follows_setting || settings.is_empty());
                statement.has_lasting_setting |= !used.settings.is_empty();
                for setting in used.settings.iter().filter(|setting| setting.is_first_use) {
                    let made = (call.connection, setting.set_ns);
                    self.unused.retain(|(on, other)| (*on, other.set_ns) != made);
                }
                connection.settings.iter_mut().for_each(|setting| setting.is_first_use = false);
                if !connection.is_in_transaction {
                    connection.settings.retain(|old| !old.is_local);
                }
            }
            Effect::Set | Effect::SetLocal | Effect::Pushed | Effect::Other => {}
        }
        used
    }

    /// Learns from a call that was made for this request.
    pub fn on_link(&mut self, used: &Use, origin: &Origin, call: &Call) {
        let (request, began_ns) = (&call.start.at(origin.start_ns, None), call.start.at_ns);
        if used.sets {
            self.setters.insert((used.connection, origin.start_ns), request.clone());
            return;
        }
        for setting in &used.settings {
            let value = setting.term();
            let served = self
                .served
                .get_or_insert_with((setting.name.clone(), request.user.clone()), || {
                    (value, false)
                });
            served.1 |= served.0 != value;
            // A `SET` returns nothing to link it by, but the statement after it does.
            if setting.set_ns >= began_ns && setting.is_first_use {
                self.setters.get_or_insert_with((used.connection, setting.set_ns), || {
                    request.at(setting.set_ns, None)
                });
            }
        }
        if let Some(connection) = self.open.get_mut(&used.connection) {
            connection.users.try_push_unique(request.user.clone());
        }
        // Equal counts and flags are chance, so only an answer with values in it counts.
        let Some(answer) = used.answer.filter(|_| origin.values > 0) else { return };
        let settings = question_of(origin, &[Position::Setting]);
        let question = question_of(origin, &[Position::Parameter]);
        if !used.has_unknown_setting {
            if let Some((last_settings, last_answer)) = self.answers.get(&question)
                && let Some(statement) = self.statements.get_mut(&origin.statement)
            {
                statement.ignores_settings |= *last_answer == answer && *last_settings != settings;
            }
            self.answers.insert(question, (settings, answer));
        }

        // An argument may choose the database.
        let arguments: Vec<&String> =
            call.arguments.iter().filter(|argument| **argument != *request.user).collect();
        let question = FxBuildHasher.hash_one((question, settings, arguments));
        self.affinity.add(origin.statement, question, used.connection, answer, &request.user);
    }

    pub fn setter(&self, connection: u64, setting: &Setting) -> Option<&RequestRef> {
        self.setters.get(&(connection, setting.set_ns))
    }

    /// The other values that a setting was given between the two times, on any connection, and that the
    /// next statement there did not use. A request that sets a pool, and not one connection, leaves such.
    pub fn unused_values(&self, setting: &Setting, from_ns: Nanos, to_ns: Nanos) -> Vec<Term> {
        let made =
            self.unused.iter().map(|(_, other)| other).filter(|other| {
                other.name == setting.name && (from_ns..to_ns).contains(&other.set_ns)
            });
        made.map(Setting::term).filter(|value| *value != setting.term()).collect()
    }

    /// Whether a statement's answer to this user may depend on who made a setting.
    pub fn matters(&self, statement: u64, name: &Arc<str>, user: &Arc<str>) -> bool {
        // With a pool for each tenant, the setting varies, and each user is always served under the same.
        let is_suspect = match self.names.get(name) {
            Some((_, true)) => {
                self.served.get(&(name.clone(), user.clone())).is_some_and(|served| served.1)
            }
            _ => Naming::of(name) > Naming::Other,
        };
        is_suspect && self.statements.get(&statement).is_none_or(|known| !known.ignores_settings)
    }

    /// Whether a call only seems to have no scope, because the setting that it ran under is not known.
    pub fn hides_scope(&self, origin: &Origin) -> bool {
        let statement = self.statements.get(&origin.statement);
        origin.has_unknown_setting
            && statement.is_some_and(|known| known.has_lasting_setting && !known.ignores_settings)
    }

    /// Some of the users whom a connection has served.
    pub fn users(&self, connection: u64) -> impl Iterator<Item = &Arc<str>> {
        self.open.get(&connection).into_iter().flat_map(|known| known.users.iter())
    }
}
