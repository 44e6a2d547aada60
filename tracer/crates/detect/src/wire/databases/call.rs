//! One statement or command and its reply, in the same form for every database.

use skillspy_event::{Nanos, Seq, calls::Protocol};
use std::sync::Arc;

/// A call to a database that has ended. All but `shape` is plaintext.
#[derive(Clone, Debug, PartialEq)]
pub struct DatabaseCall {
    pub protocol: Protocol,
    /// Numbers the connection. No number is used twice.
    pub connection: u64,
    pub start_ns: Nanos,
    pub end_ns: Nanos,
    /// The request that the main thread worked for as it went out, if that is known.
    pub context: Option<Seq>,
    /// Such as `SELECT invoices` or `GET order:*`. It is shown, so it has no parameter, literal or key.
    pub shape: Arc<str>,
    /// The same for calls that differ only in the values of their slots.
    pub statement: u64,
    pub effect: Effect,
    pub slots: Vec<Slot>,
    /// The values that came back, as text. A value that is itself JSON is left whole.
    pub reply: Vec<Cell>,
    /// The reply was too large for all its values to be here.
    pub is_reply_cut: bool,
    pub failed: bool,
}

/// What a call does.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// It reads, or its statement is not known.
    Read,
    Write,
    /// It changes the connection's settings, which are its slots, until they are changed again.
    Set,
    /// The same, until the transaction ends. Outside of one, it holds only for this call.
    SetLocal,
    /// It resets the setting with this name, or all of them.
    Reset(Option<Arc<str>>),
    Begin,
    /// A commit or a rollback.
    End,
    /// The server sent it unasked, such as a message on a channel. It has no duration.
    Pushed,
    Other,
}

/// A named value that a call carries.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub kind: SlotKind,
    /// The same wherever the value has the same meaning: `invoices.tenant_id`, the position in a key's
    /// shape such as `order:*:* 1`, or a setting's name such as `app.tenant`.
    pub name: Arc<str>,
    pub value: String,
}

/// The part that a slot plays in its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SlotKind {
    /// It selects data: a compared column, a part of a key, or a parameter whose use is not known.
    Filter,
    /// It is stored: an inserted or assigned column, or the value under a key.
    Stored,
    /// A setting of the connection. A role, a schema and a database are `role`, `search_path` and
    /// `database`.
    Setting,
}

/// One value of a reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Cell {
    /// Its column or field, or empty.
    pub name: Arc<str>,
    pub text: String,
}
