//! What the kernel side and userspace agree on.
#![no_std]

/// Declares a `repr(C)` struct that userspace may cast from bytes.
macro_rules! shared {
    ($(#[$doc:meta])* pub struct $name:ident $fields:tt) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        #[cfg_attr(not(target_arch = "bpf"), derive(Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable))]
        pub struct $name $fields
    };
}

/// The default size of the ring buffer of records. A longer write than this is lost, and counted.
pub const RING_BYTES: u32 = 16 << 20;
/// The size of the ring buffer that says when a group was cut off. The loader rounds it up to a page.
pub const ALARM_BYTES: u32 = 4096;
/// A record of the traced thread that comes this long after the one before it wakes userspace, which
/// therefore need not poll an idle target. It bounds such wake-ups to four a second.
pub const WAKE_UP_AFTER_NS: u64 = 250_000_000;
/// Wire bytes travel in pieces of at most this size.
pub const PIECE_BYTES: usize = 16 << 10;
/// How much of a `JSON.parse` argument is sent, to be checked against inbound messages.
pub const PARSE_PREFIX_BYTES: usize = 256;
pub const MAX_FRAMES: usize = 128;
/// Of a `Math.random` call in a thread that is not the traced one.
pub const FRAMES_ELSEWHERE: usize = 12;
/// A write of such a thread travels in pieces of this size.
pub const BYTES_ELSEWHERE: usize = 2048;
/// The size of the `TRACED_THREADS` map: the main thread, and the Workers that may have traces.
pub const MAX_TRACED_THREADS: u32 = 17;
/// An address in user space has at most this many bits: 47 on x86-64, and 48 on arm64.
pub const ADDRESS_BITS: u32 = 48;
/// Both sides keep a table of this many stacks of `Math.random` calls, indexed by their ids.
pub const KNOWN_STACKS: usize = 4096;
/// A cookie has its `point` or its watch slot below this bit, and from there what its trap costs in ns.
pub const TRAP_SHIFT: u32 = 32;
/// In a record of `kind::HTTP2`, `Wire::fd` has the stream's id below this bit, and its step from there.
pub const HTTP2_STEP_SHIFT: u32 = 32;
/// Stands in `Wire::queued_ns` for a write, and where the kernel keeps no time of arrival.
pub const NOT_MEASURED: u64 = u64::MAX;
/// A shorter garbage collection is not reported. A busy server has hundreds a second.
pub const MIN_GC_PAUSE_NS: u64 = 2_000_000;
/// The `WATCH_TARGETS` array has the processor's watchpoints first, and then the watched Maps.
pub const WATCHPOINTS: u32 = 4;
pub const WATCHED_MAPS: u32 = 8;
/// A watch target reports no more accesses than this each time that it is set.
pub const MAX_HITS_PER_TARGET: u64 = 400;

/// The kernel side names each async context by a token, its *owner*. Only userspace can tie one to a request.
pub mod owner {
    /// Work that no request caused, or that was registered before the probes came on.
    pub const NOBODY: u64 = 0;
    /// Work of some request, and the probes cannot tell which.
    pub const UNSURE: u64 = 1;
    /// Only in `Switch`: callbacks are being dispatched, and none has shown itself yet.
    pub const BETWEEN: u64 = 2;
    /// The attribution probes are off.
    pub const UNWATCHED: u64 = 3;
    /// Tokens count up from here in steps of two.
    pub const FIRST_TOKEN: u64 = 4;
    /// Set in tokens that descend from a read of the HTTP server.
    pub const FROM_HTTP: u64 = 1;
}

/// Attach cookies: which instruction a program was called for.
pub mod point {
    pub const HTTP_READ: u64 = 1;
    pub const STREAM_READ: u64 = 2;
    pub const STREAM_WRITE: u64 = 3;
    pub const TLS_WRITE: u64 = 4;
    pub const STREAM_GONE: u64 = 5;
    pub const FILE_WRITE: u64 = 6;
    pub const FILE_OPEN: u64 = 7;
    pub const FILE_CLOSE: u64 = 8;

    pub const MICROTASK: u64 = 10;
    /// At its branch on the promise's status, where the flags or a register say whether it is pending.
    pub const PERFORM_THEN: u64 = 11;
    pub const PROTOTYPE_THEN: u64 = 12;
    /// A callback scope opens, with its async context behind argument 3 or 4 (`this` is 0), or in an
    /// `AsyncWrap`.
    pub const SCOPE_ARG_3: u64 = 13;
    pub const SCOPE_ARG_4: u64 = 14;
    pub const SCOPE_WRAP: u64 = 15;
    /// A callback scope opens, and its async context is in registers that BPF cannot read.
    pub const SCOPE_OPAQUE: u64 = 16;
    pub const MICROTASKS_DONE: u64 = 17;
    pub const LOOP_IDLE: u64 = 18;
    pub const JSON_PARSE: u64 = 19;
    /// Tells nothing itself, but shortens the stretch between two hits.
    pub const WAYPOINT: u64 = 20;
    /// `await` of a plain value, which queues its job without a promise.
    pub const AWAIT_VALUE: u64 = 21;

    pub const MATH_RANDOM: u64 = 30;

    pub const SCAVENGE: u64 = 40;
    pub const FULL_GC: u64 = 41;
    pub const GC_BEGIN: u64 = 42;
    pub const GC_END: u64 = 43;

    pub const MAP_SET: u64 = 50;
    pub const MAP_DELETE: u64 = 51;
    pub const MAP_FIND: u64 = 52;
    pub const WATCHPOINT: u64 = 53;

    /// This and all later points are those of HTTP/2.
    pub const HTTP2_STREAM: u64 = 60;
    pub const HTTP2_FIELD: u64 = 61;
    pub const HTTP2_FRAME: u64 = 62;
    pub const HTTP2_DATA: u64 = 63;
    pub const HTTP2_REQUEST: u64 = 64;
    pub const HTTP2_RESPONSE: u64 = 65;
    pub const HTTP2_WRITE: u64 = 66;
    pub const HTTP2_SHUTDOWN: u64 = 67;
}

/// What a record of `kind::HTTP2` stands for, in the order of `observation::Http2Step`.
pub mod http2_step {
    pub const ACCEPTED: u32 = 0;
    pub const OPENED: u32 = 1;
    pub const FIELD_READ: u32 = 2;
    pub const HEAD_READ: u32 = 3;
    pub const DATA_READ: u32 = 4;
    pub const END_READ: u32 = 5;
    pub const RESET: u32 = 6;
    pub const FIELDS_SENT: u32 = 7;
    pub const HEAD_SENT: u32 = 8;
    pub const LAST_HEAD_SENT: u32 = 9;
    pub const DATA_SENT: u32 = 10;
    pub const END_SENT: u32 = 11;
}

/// Values of `Header::kind`.
pub mod kind {
    pub const HTTP_READ: u32 = 1;
    pub const READ: u32 = 2;
    pub const WRITE: u32 = 3;
    pub const CLOSED: u32 = 4;
    pub const SWITCH: u32 = 5;
    pub const PARSE: u32 = 6;
    pub const DRAW: u32 = 7;
    pub const SAMPLE: u32 = 8;
    pub const FULL_GC: u32 = 9;
    pub const FILE_WRITE: u32 = 10;
    /// For writing. The record's `stream` has the flags, and its bytes the path.
    pub const FILE_OPEN: u32 = 11;
    pub const ACCESS: u32 = 12;
    pub const FILE_CLOSE: u32 = 13;
    /// The attribution probes start over, with empty tables.
    pub const WINDOW: u32 = 14;
    /// Of a thread other than the traced one. It may be out of order, and so may its loss counters.
    pub const WORKER_SAMPLE: u32 = 15;
    pub const HTTP2: u32 = 16;
    pub const GC_PAUSE: u32 = 17;
    /// Only the start of a read or a write, on a stream whose verdict is `DROP`.
    pub const START_OF_READ: u32 = 18;
    pub const START_OF_WRITE: u32 = 19;
    /// Like `WORKER_SAMPLE`, these come from a thread that is not the traced one.
    pub const DRAW_ELSEWHERE: u32 = 20;
    pub const WRITE_ELSEWHERE: u32 = 21;
    pub const OPEN_ELSEWHERE: u32 = 22;
    pub const CLOSE_ELSEWHERE: u32 = 23;
    pub const FULL_GC_ELSEWHERE: u32 = 24;
}

/// Whether the bytes of a file or a stream are wanted. A record of `kind::FILE_WRITE` has the verdict
/// that was in force in its `stream`.
pub mod verdict {
    pub const NONE: u64 = 0;
    pub const KEEP: u64 = 1;
    pub const DROP: u64 = 2;

    /// The `VERDICTS` array has the streams in its first half, and the files in its second.
    pub const SLOTS: u32 = 512;

    #[inline(always)]
    pub fn slot_of_stream(stream: u64) -> u32 {
        (stream.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32 % (SLOTS / 2)
    }

    #[inline(always)]
    pub fn slot_of_file(fd: i64) -> u32 {
        SLOTS / 2 + fd as u32 % (SLOTS / 2)
    }
}

/// Indexes into the `METERS` and `GRANTS` arrays, in the order of `event::Group`.
pub mod group {
    pub const WIRE: u32 = 0;
    pub const GC: u32 = 1;
    pub const OWNERS: u32 = 2;
    pub const RANDOM: u32 = 3;
    pub const SAMPLES: u32 = 4;
    pub const MAPS: u32 = 5;
    pub const WATCHPOINTS: u32 = 6;
    pub const COUNT: u32 = 7;
}

/// Indexes into the one entry of `COUNTERS`.
pub mod slot {
    pub const LOST_WIRE: u32 = 0;
    pub const LOST_OTHER: u32 = 1;
    /// Signs of JavaScript in threads that have no trace.
    pub const OTHER_THREAD_HITS: u32 = 2;
    /// Records of other threads that found the ring full.
    pub const LOST_ELSEWHERE: u32 = 3;
    /// Reads of an HTTP server in a thread that has no trace.
    pub const OTHER_THREAD_REQUESTS: u32 = 4;
    /// The thread of the latest such read, as `serving_thread` packs it.
    pub const SERVING_THREAD: u32 = 5;
    pub const COUNT: u32 = 6;
}

/// A thread's id and its stack pointer share one word, so that two threads cannot mix theirs.
pub mod serving_thread {
    /// `PID_MAX_LIMIT` is 2 to this power.
    const ID_BITS: u32 = 22;
    /// The low bits of the stack pointer that are left out.
    const STACK_SHIFT: u32 = 8;

    #[inline(always)]
    pub fn pack(id: u32, stack_pointer: u64) -> u64 {
        stack_pointer >> STACK_SHIFT << ID_BITS | u64::from(id)
    }

    pub fn unpack(word: u64) -> (u32, u64) {
        (word as u32 & ((1 << ID_BITS) - 1), word >> ID_BITS << STACK_SHIFT)
    }
}

shared! {
    /// What userspace allows a group.
    pub struct Grant {
        /// 0 while the group is off, and a new number each time that it comes on.
        pub window: u64,
        /// The group is cut off once its meter reaches this.
        pub limit_ns: u64,
    }
}

shared! {
    /// What userspace has made of a file or a stream.
    pub struct Verdict {
        /// A descriptor, or a stream's address.
        pub subject: u64,
        /// The time of the record that was judged.
        pub as_of_ns: u64,
        pub verdict: u64,
    }
}

shared! {
    /// What a group has cost the target since it was loaded. Only the kernel side writes it.
    pub struct Meter {
        pub own_thread_ns: u64,
        pub other_threads_ns: u64,
        pub hits: u64,
        /// The last window that reached its limit, and when.
        pub cut_window: u64,
        pub cut_at_ns: u64,
    }
}

shared! {
    /// Facts about the target's build, fixed at load time. Offsets are in bytes.
    pub struct Build {
        /// `JSFunction::shared`.
        pub function_shared: u64,
        /// The numbers of the registers with a microtask, and with its instance type, as it starts.
        pub task_register: u64,
        pub task_type_register: u64,
        /// On arm64, the number of the register with the promise's status at `point::PERFORM_THEN`.
        pub status_register: u64,
        /// The native context's `math_random_index`; the state and the cache follow it.
        pub random_index: u64,
        /// Instance types.
        pub promise_reaction_type: u64,
        pub first_job_type: u64,
        /// The `Environment`'s pointer to its execution id, trigger id and id counter.
        pub env_async_ids: u64,
        /// The `Realm`'s pointer to its `Environment`.
        pub realm_env: u64,
        /// `AsyncWrap::async_id_`; the trigger id follows it.
        pub wrap_async_id: u64,
        /// Where the stream or listener part starts in these classes.
        pub libuv_stream_part: u64,
        pub tls_stream_part: u64,
        pub parser_listener_part: u64,
        /// What has been taken from `this` by the time of the probe on the parser's reads.
        pub parser_adjustment: u64,
        /// The address of `TLSWrap::OnStreamRead`, as its listener's vtable has it.
        pub tls_read: u64,
        /// The same for `Http2Session::OnStreamRead`, if HTTP/2 has its own probes.
        pub http2_read: u64,
        /// Where the stream part starts in an `Http2Stream`.
        pub http2_stream_part: u64,
        /// As `parser_adjustment`, for the probes on that class's `DoWrite` and `DoShutdown`.
        pub http2_write_adjustment: u64,
        pub http2_shutdown_adjustment: u64,
        /// Where the listener part starts in a `TLSWrap` and in an `Http2Session`.
        pub tls_listener_part: u64,
        pub http2_listener_part: u64,
        pub kernel: Kernel,
        pub thread: Thread,
    }
}

shared! {
    /// The thread that is traced.
    pub struct Thread {
        /// A Worker's id in the target's own PID namespace, or 0 for the main thread.
        pub id: u64,
        /// That namespace, as the kernel numbers its device and its inode.
        pub namespace_device: u64,
        pub namespace_inode: u64,
    }
}

shared! {
    /// A thread that is not the traced one has written to, opened or closed a file.
    pub struct FileElsewhere {
        pub header: Header,
        pub fd: i64,
        /// The verdict that was in force for a write, or the flags of an open.
        pub detail: u64,
        /// How many of the bytes that follow are valid.
        pub length: u64,
    }
}

shared! {
    /// The offsets on the way from a descriptor to the time at which its socket last got data.
    pub struct Kernel {
        /// The length of a jiffy. It is 0 if the offsets are not known, and no kernel memory is read then.
        pub jiffy_ns: u64,
        pub task_files: u64,
        pub files_table: u64,
        pub table_files: u64,
        pub file_socket: u64,
        pub socket_file: u64,
        pub socket_sock: u64,
        pub sock_protocol: u64,
        pub sock_received: u64,
    }
}

shared! {
    /// A garbage collection has ended.
    pub struct GcPause {
        pub header: Header,
        pub wall_ns: u64,
    }
}

shared! {
    /// Starts every record.
    pub struct Header {
        pub kind: u32,
        /// Low bits of the loss counters, so that a gap is noticed exactly where it is.
        pub lost_wire: u16,
        pub lost_other: u16,
        pub at_ns: u64,
        pub owner: u64,
    }
}

shared! {
    /// A read, a write or the end of a stream. The bytes follow.
    pub struct Wire {
        pub header: Header,
        pub stream: u64,
        /// The descriptor, or -1 where it is not known.
        pub fd: i64,
        /// How long what was read had been in the socket, or `NOT_MEASURED`.
        pub queued_ns: u64,
    }
}

shared! {
    /// The traced thread starts to work for `header.owner`.
    pub struct Switch {
        pub header: Header,
        /// The thread's CPU clock.
        pub cpu_ns: u64,
        /// Not 0 if the owner was found at work, so that it began some time before.
        pub late: u64,
    }
}

shared! {
    /// `JSON.parse` starts the new owner `header.owner`. The start of its argument follows.
    pub struct Parse {
        pub header: Header,
        pub parent: u64,
        /// Of the whole argument, in UTF-16 units.
        pub length: u32,
        pub two_byte: u32,
    }
}

shared! {
    /// A `Math.random` call, an access or a CPU sample. Its frames follow, innermost first.
    pub struct Stack {
        pub header: Header,
        /// It is valid only if the innermost function has no frame of its own.
        pub return_address: u64,
        /// The interpreter's registers, which are newer than its frame.
        pub bytecode_array: u64,
        pub bytecode_offset: u64,
        /// The CPU time that a sample stands for.
        pub period_ns: u64,
        /// Of a call's frames. They are left out if the table of known stacks has this id.
        pub id: u64,
        pub generator: Generator,
        pub access: Access,
    }
}

shared! {
    /// `Math.random`'s state as the call finds it.
    pub struct Generator {
        /// Numbers left in the cache.
        pub index: u64,
        /// The bits of the next of them.
        pub cached: u64,
        pub state: [u64; 2],
    }
}

shared! {
    /// One frame of a stack.
    pub struct Frame {
        pub pc: u64,
        /// The `SharedFunctionInfo`, or 0. In native frames this and the rest are noise.
        pub shared: u64,
        pub bytecode_array: u64,
        pub bytecode_offset: u64,
    }
}

shared! {
    /// A word or a Map to report accesses to.
    pub struct WatchTarget {
        /// The word's address, or 0 for a Map.
        pub word: u64,
        /// The tagged object that has the word, or the Map. 0 if this slot is not in use.
        pub holder: u64,
        /// The holder's first word, which changes when a collection moves it.
        pub holder_map: u64,
        /// The id of the place.
        pub place: u64,
        /// Counts up to `MAX_HITS_PER_TARGET`. Userspace starts it higher to get fewer reports.
        pub hits: u64,
    }
}

shared! {
    /// A read or a write of a watch target.
    pub struct Access {
        /// The id of the place.
        pub place: u64,
        /// Which `point` saw it.
        pub point: u64,
        pub key: u64,
        /// What a Map is given, or what a watched word holds afterwards.
        pub value: u64,
    }
}
