//! Attribution: which async context the traced thread works for. `docs/owners.md` explains the method.
//!
//! An *owner* here is the token of an async context, which only userspace can tie to a request. The hits
//! cut the thread's time into *stretches*. Each hit ends one, and *books* what was registered in it (async
//! ids, microtasks, a promise reaction): it records that these belong to the owner that ran the stretch.
//! Then the hit looks up who runs next in those records.

mod async_ids;
mod microtasks;
mod reactions;
mod switches;

use crate::{
    bpf::{Global, Hit},
    elsewhere,
    layout::node::BASE_OBJECT_REALM,
    meter, output, parse,
    target::{self, build, word},
};
use async_ids::{AsyncIds, Execution, Reading};
use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use microtasks::Microtasks;
use reactions::Reactions;
use skillspy_abi::{
    Header, group, kind,
    owner::{BETWEEN, FIRST_TOKEN, FROM_HTTP, NOBODY, UNSURE, UNWATCHED},
    point, slot,
};
use switches::Switches;

/// An owner, and the window of the attribution probes in which that was learnt.
#[repr(C)]
#[derive(Clone, Copy)]
struct Booking {
    owner: u64,
    window: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Tracker {
    window: u64,
    tokens_issued: u64,
    /// Who ran at the last hit, and under which execution id.
    owner: u64,
    execution_id: u64,
    /// The one owner whose ticks may be waiting since the event loop last called out, or `UNSURE`.
    sole_owner: u64,
    /// The read whose body `sole_owner` is the parse of. The two are one request.
    sole_read: u64,
    in_microtask: bool,
    microtask_owner: u64,
    microtask_execution_id: u64,
    switches: Switches,
    reactions: Reactions,
    microtasks: Microtasks,
    ids: AsyncIds,
}

// SAFETY: integers and booleans only.
static TRACKER: Global<Tracker> = unsafe { Global::zeroed() };

/// The tracker, while the attribution probes are on.
///
/// # Safety
/// Call it in the traced thread only, while no earlier result is in use.
#[inline(always)]
unsafe fn tracker() -> Option<&'static mut Tracker> {
    let window = meter::window(group::OWNERS);
    if window == 0 {
        return None;
    }
    // SAFETY: the caller's promise.
    let tracker = unsafe { TRACKER.get() };
    if tracker.window != window {
        tracker.start_window(window);
    }
    Some(tracker)
}

#[uprobe]
fn owners(context: ProbeContext) -> u32 {
    meter::on_probe(group::OWNERS, &context, on_hit, elsewhere::ignore)
}

#[inline(always)]
fn on_hit(hit: Hit) {
    // SAFETY: entry points run in the traced thread, and do not call each other.
    if let Some(tracker) = unsafe { tracker() } {
        tracker.on_hit(&hit);
    }
}

/// The owner now. It books nothing, so a sample may ask in the middle of any operation.
#[inline(always)]
pub fn current() -> u64 {
    // SAFETY: entry points run in the traced thread, and do not call each other.
    let Some(tracker) = (unsafe { tracker() }) else {
        return UNWATCHED;
    };
    let owner = tracker.owner_of(tracker.ids.read().execution);
    if owner >= FIRST_TOKEN {
        tracker.switches.announce(owner, true);
    }
    owner
}

/// Bytes that may be a request arrive. They get a new owner, and so do the callbacks of `wrap`.
#[inline(always)]
pub fn on_inbound(wrap: u64, http: bool) -> u64 {
    // SAFETY: entry points run in the traced thread, and do not call each other.
    let Some(tracker) = (unsafe { tracker() }) else {
        return NOBODY;
    };
    let token = tracker.new_token(if http { FROM_HTTP } else { 0 });
    tracker.ids.assign(wrap_id(wrap), token);
    token
}

/// A socket's reads belong to its last writer, which makes pooled connections come out right.
#[inline(always)]
pub fn on_write(wrap: u64) -> u64 {
    // SAFETY: entry points run in the traced thread, and do not call each other.
    let Some(tracker) = (unsafe { tracker() }) else {
        return NOBODY;
    };
    let execution = tracker.ids.read().execution;
    let owner = tracker.owner_of(execution);
    let socket = wrap_id(wrap);
    if socket != execution.id {
        tracker.ids.assign(socket, owner);
    }
    owner
}

/// An HTTP/2 stream is being made. A client's request gets a new owner, and the target's own keeps the
/// one that makes it.
#[inline(always)]
pub fn on_http2_stream(session: u64, id: u32, is_request: bool) -> u64 {
    // SAFETY: entry points run in the traced thread, and do not call each other.
    let Some(tracker) = (unsafe { tracker() }) else {
        return NOBODY;
    };
    let Reading { execution, counter } = tracker.ids.read();
    let owner = if is_request { tracker.new_token(FROM_HTTP) } else { tracker.owner_of(execution) };
    // The stream's constructor is about to take the next async id.
    tracker.ids.assign(counter + 1, owner);
    tracker.ids.assign(http2_key(wrap_id(session), id), owner);
    owner
}

/// Node delivers the headers of all streams in callbacks of their session. So the session takes the
/// owner of the stream whose frame has just been read.
#[inline(always)]
pub fn on_http2_frame(session: u64, id: u32) -> u64 {
    // SAFETY: entry points run in the traced thread, and do not call each other.
    let Some(tracker) = (unsafe { tracker() }) else {
        return NOBODY;
    };
    let session = wrap_id(session);
    let owner = tracker.ids.owner(http2_key(session, id), NOBODY);
    tracker.ids.assign(session, owner);
    owner
}

/// Stands for an HTTP/2 stream among the async ids, none of which has the top bit.
#[inline(always)]
fn http2_key(session_async_id: u64, id: u32) -> u64 {
    (1 << 63) | (session_async_id << u32::BITS) | u64::from(id)
}

/// The owner of the callbacks of `wrap`.
#[inline(always)]
pub fn of_wrap(wrap: u64) -> u64 {
    // SAFETY: entry points run in the traced thread, and do not call each other.
    let Some(tracker) = (unsafe { tracker() }) else {
        return NOBODY;
    };
    tracker.ids.owner(wrap_id(wrap), NOBODY)
}

#[inline(always)]
pub fn on_objects_moved() {
    // SAFETY: entry points run in the traced thread, and do not call each other.
    if let Some(tracker) = unsafe { tracker() } {
        tracker.reactions.follow_moves();
    }
}

#[inline(always)]
fn wrap_id(wrap: u64) -> u64 {
    target::async_id(word(wrap + build!(wrap_async_id)))
}

impl Tracker {
    #[inline(always)]
    fn start_window(&mut self, window: u64) {
        self.window = window;
        self.owner = NOBODY;
        self.sole_owner = UNSURE;
        self.in_microtask = false;
        self.switches.reset();
        self.reactions.reset(window);
        self.microtasks.reset();
        self.ids.reset(window);
        output::wake_with_next();
        output::send(&output::header(kind::WINDOW, 0), size_of::<Header>(), slot::LOST_OTHER);
    }

    #[inline(always)]
    fn new_token(&mut self, flags: u64) -> u64 {
        self.tokens_issued += 1;
        (FIRST_TOKEN + 2 * self.tokens_issued) | flags
    }

    #[inline(always)]
    fn on_hit(&mut self, hit: &Hit) {
        let starts_microtask = hit.point == point::MICROTASK;
        let ends_microtasks = hit.point == point::MICROTASKS_DONE || hit.point == point::LOOP_IDLE;
        let opens_scope = (point::SCOPE_ARG_3..=point::SCOPE_OPAQUE).contains(&hit.point);
        let opened = if opens_scope { self.opened_scope(hit) } else { Reading::NONE.execution };
        let is_running = starts_microtask || (self.in_microtask && !ends_microtasks);
        // Within a microtask's own work, who ran does not depend on Node's async state.
        let is_plain = self.in_microtask && self.owner == self.microtask_owner;
        let early = if is_plain { Reading::NONE } else { self.ids.read() };
        let ran = if is_plain { self.owner } else { self.stretch_owner(early.execution) };

        if starts_microtask {
            self.microtasks.locate(hit.regs.microtask_queue());
        }
        let then = self.reactions.book_expected();
        self.microtasks.book_new(ran, then, is_running);
        let mut task_owner = NOBODY;
        if starts_microtask {
            let task = hit.regs.numbered(build!(task_register));
            let task_type = hit.regs.numbered(build!(task_type_register));
            task_owner = self.microtasks.owner_of(task, task_type, &mut self.reactions);
            // The commonest hit of all. The ids that were allocated can wait for the next one.
            if is_plain && task_owner == ran && self.execution_id == self.microtask_execution_id {
                return self.switches.announce(ran, false);
            }
        }
        let Reading { mut execution, counter } = if is_plain { self.ids.read() } else { early };
        if self.ids.book_new(counter, ran) {
            self.note_rival(ran);
        }

        let from_event_loop = opens_scope && execution.id == 0 && !self.in_microtask;
        if starts_microtask {
            self.microtask_owner = task_owner;
            self.microtask_execution_id = execution.id;
            self.in_microtask = true;
        } else if ends_microtasks {
            self.in_microtask = false;
        } else if opens_scope {
            execution = opened;
        }

        let between_callbacks = execution.id == 0 && !self.in_microtask;
        if from_event_loop || hit.point == point::LOOP_IDLE {
            self.sole_owner = UNSURE;
        }
        let mut owner = self.owner_of(execution);
        if from_event_loop && !between_callbacks {
            (self.sole_owner, self.sole_read) = (owner, owner);
        }

        if hit.point == point::JSON_PARSE {
            owner = self.start_parsed_owner(owner, hit.regs.arg::<1>(), execution);
        } else if hit.point == point::PERFORM_THEN {
            let is_pending = hit.regs.is_promise_pending();
            self.reactions.expect_at_once(hit.regs.stub_arg::<0>(), is_pending, owner);
        } else if hit.point == point::PROTOTYPE_THEN {
            let [receiver] = hit.regs.js_args();
            self.reactions.expect(receiver, owner);
        } else if hit.point == point::AWAIT_VALUE {
            self.reactions.expect_settled(owner);
        }

        // Remembered for what this callback registers after its last hit, and for when it recurs.
        let is_new_callback = execution.id != self.execution_id && !self.in_microtask;
        if execution.id != 0 && (is_new_callback || hit.point == point::JSON_PARSE) {
            self.ids.assign(execution.id, owner);
        }
        // A microtask counts only once it allocates an id, since its end is always seen.
        if !between_callbacks && (!self.in_microtask || hit.point == point::JSON_PARSE) {
            self.note_rival(owner);
        }
        self.owner = owner;
        self.execution_id = execution.id;

        let shown = match hit.point {
            point::LOOP_IDLE => NOBODY,
            _ if between_callbacks && self.sole_owner == UNSURE => BETWEEN,
            _ => owner,
        };
        self.switches.announce(shown, !starts_microtask && !opens_scope);
    }

    /// The async context of the callback scope that this hit opens. An `Option` would hold
    /// uninitialized words, whose copying the verifier refuses.
    #[inline(always)]
    fn opened_scope(&mut self, hit: &Hit) -> Execution {
        let second = hit.regs.arg::<1>();
        let (env, context) = match hit.point {
            point::SCOPE_ARG_3 => (second, hit.regs.arg::<3>()),
            point::SCOPE_ARG_4 => (second, hit.regs.arg::<4>()),
            point::SCOPE_WRAP => {
                let env = word(word(second + BASE_OBJECT_REALM) + build!(realm_env));
                (env, second + build!(wrap_async_id))
            }
            _ => (second, 0),
        };
        self.ids.locate(env);
        Execution::at(context)
    }

    #[inline(always)]
    fn note_rival(&mut self, owner: u64) {
        if owner != self.sole_owner && owner != self.sole_read {
            self.sole_owner = UNSURE;
        }
    }

    /// Who ran since the last hit. Timers, ticks and immediates start without a hit, so outside
    /// microtasks that is known only if the callback is still the same, or there was no one else.
    #[inline(always)]
    fn stretch_owner(&self, execution: Execution) -> u64 {
        let same_callback = execution.id != 0 && execution.id == self.execution_id;
        if same_callback || (self.in_microtask && self.owner == self.microtask_owner) {
            self.owner
        } else {
            self.sole_owner
        }
    }

    #[inline(always)]
    fn owner_of(&self, execution: Execution) -> u64 {
        let fallback = if self.in_microtask { self.microtask_owner } else { self.sole_owner };
        if execution.id == 0 || (self.in_microtask && execution.id == self.microtask_execution_id) {
            return if !self.in_microtask && fallback == UNSURE { NOBODY } else { fallback };
        }
        let unbooked = self.stretch_owner(execution);
        let booked = self.ids.owner(execution.id, unbooked);
        // With promise hooks each microtask has an id, whose trigger is the promise that it waited
        // for, which may be someone else's.
        if self.in_microtask && booked < FIRST_TOKEN && fallback != UNSURE {
            return fallback;
        }
        if booked != UNSURE || execution.trigger == 0 {
            return booked;
        }
        self.ids.owner(execution.trigger, unbooked)
    }

    /// Gives each parsed message an owner of its own, which splits lines that share one read.
    #[inline(always)]
    fn start_parsed_owner(&mut self, parent: u64, arguments: u64, execution: Execution) -> u64 {
        let from_http = parent >= FIRST_TOKEN && parent & FROM_HTTP != 0;
        let token = self.new_token(if from_http { FROM_HTTP } else { 0 });
        parse::report(arguments, token, parent);
        // A read and its first message are one request, so no one else has run yet.
        if self.sole_owner == parent && (from_http || parent == self.sole_read) {
            self.sole_owner = token;
        }
        let nested = execution.id != self.microtask_execution_id && parent != self.microtask_owner;
        if self.in_microtask && !nested {
            self.microtask_owner = token;
        }
        token
    }
}
