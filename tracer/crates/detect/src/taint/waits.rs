//! How long each kind of evidence waits before it is judged, and how long it is kept.
//!
//! Traffic is seen as it happens, but state is polled, so its changes come late. The heap reader rests
//! each place in proportion to what its poll costs, and polls sooner on a `PollRequest`. These waits
//! must grow if polls become rarer.

use skillspy_event::Nanos;

pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1000 * MILLISECOND;

/// A handle is stored before the reply that issues it, so a new state entry waits for that reply.
pub const NEW_ENTRY_NS: Nanos = 400 * MILLISECOND;
/// An output waits up to this long for calls that a newly joined connection holds back.
pub const HELD_CALLS_NS: Nanos = SECOND;
/// An output is first judged once the calls around it have been linked.
pub const FIRST_VERDICT_NS: Nanos = 250 * MILLISECOND;
/// If the polls have shown no holder of a crossing's values by now, the whole heap is searched.
pub const BEFORE_SEARCH_NS: Nanos = 400 * MILLISECOND;
/// A crossing waits up to this long for that search.
pub const SEARCH_NS: Nanos = 4 * SECOND;
/// A crossing waits for the poll that it asks for, and for the entries that this poll finds to be read.
pub const CROSSING_NS: Nanos = 1200 * MILLISECOND;
/// A handle is often logged before it is issued, or before the poll that shows the server adopting it.
pub const LOG_LINE_NS: Nanos = 1500 * MILLISECOND;
/// An upstream call waits until the requests around it have had time to end.
pub const UPSTREAM_CALL_NS: Nanos = 500 * MILLISECOND;
/// It waits up to this long while its own request is open.
pub const UPSTREAM_CALL_OF_OPEN_REQUEST_NS: Nanos = 5 * SECOND;
/// A request may still write to state this long after its reply, as from a `then` or a `finally`.
pub const WRITE_AFTER_REPLY_NS: Nanos = 200 * MILLISECOND;

/// A request that has a crossing is kept this long after its reply, however many others follow it.
pub const KEEP_ENDED_CALL_NS: Nanos = 7 * SECOND;
/// A state entry is kept this long after it has gone, since it may have gone early in a slow request.
pub const KEEP_GONE_ENTRY_NS: Nanos = 8 * SECOND;

const _: () = {
    assert!(NEW_ENTRY_NS < CROSSING_NS && NEW_ENTRY_NS < LOG_LINE_NS);
    assert!(
        CROSSING_NS + SEARCH_NS < KEEP_ENDED_CALL_NS && KEEP_ENDED_CALL_NS < KEEP_GONE_ENTRY_NS
    );
};

/// A large table that is half full lets its least recently used entries go at this age. The tracer's memory
/// is then level within minutes, and the other half is left for a server that is busier.
pub const UNUSED_NS: Nanos = 240 * SECOND;
