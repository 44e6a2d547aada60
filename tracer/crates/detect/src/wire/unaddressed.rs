//! Judges messages whose receiver is not known, such as those on a stream from before the trace.
//!
//! None of them can show a leak. Most cannot hide one either, and a gap for each would make nearly every
//! late attach say that it saw too little.

use super::Unit;
use skillspy_event::{bounded::BoundedMap, gaps::GapCode};
use skillspy_observation::json::Json;
use std::sync::Arc;

/// As many as there may be connections.
const MAX_STREAMS: usize = 1 << 15;
const GAP: &str = "a user's data went out to a client whose user is not known, on a stream from before the trace or through a gateway";

/// A message to a client whose user is not known.
pub struct Unaddressed<'a> {
    /// The stream that it went out on, unless that is a gateway's.
    pub stream: Option<Unit>,
    pub payload: Json<'a>,
    /// The users for whom the server may be working.
    pub served: Vec<Arc<str>>,
}

/// Whose data each such stream has carried.
#[derive(Default)]
pub struct UnknownReceivers {
    users: BoundedMap<Unit, Arc<str>, MAX_STREAMS>,
    streams: BoundedMap<Arc<str>, Unit, MAX_STREAMS>,
}

impl UnknownReceivers {
    /// `owners` are the users whose own data the message holds. It is no gap if that is one user who is
    /// being served, and if all of their data and no one else's goes out on this stream.
    pub fn gap(
        &mut self,
        message: &Unaddressed,
        owners: &[Arc<str>],
    ) -> Option<(GapCode, &'static str)> {
        let (owner, others) = owners.split_first()?;
        let mut is_usual =
            others.iter().all(|other| other == owner) && message.served.contains(owner);
        if let Some(stream) = message.stream {
            is_usual &= self.users.get_or_insert_with(stream, || owner.clone()) == owner;
            is_usual &= *self.streams.get_or_insert_with(owner.clone(), || stream) == stream;
        }
        (!is_usual).then_some((GapCode::UnknownReceiver, GAP))
    }
}
