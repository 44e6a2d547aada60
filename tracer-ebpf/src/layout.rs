//! The offsets and tags that are the same in every supported Node. Those that differ are in `Build`.
//!
//! Offsets are in bytes, for a 64-bit build without pointer compression. Each names the file that
//! defines it, in the repository of its project.

/// In github.com/v8/v8.
pub mod v8 {
    /// `kHeapObjectTag` in `include/v8-internal.h`. A pointer to an object is its address plus this.
    pub const HEAP_OBJECT_TAG: u64 = 1;
    /// `kSmiTagSize + kSmiShiftSize` in the same file. A small integer is the upper half of its word.
    pub const SMI_SHIFT: u64 = 32;

    /// `kHeapObjectMapOffset` in the same file.
    pub const OBJECT_MAP: u64 = 0;
    /// `Map::instance_type` in `src/objects/map.tq`, which has 16 bits.
    pub const MAP_INSTANCE_TYPE: u64 = 12;
    pub const INSTANCE_TYPE_MASK: u64 = 0xffff;

    /// `JSCollection::table` in `src/objects/js-collection.h`, the first field after `JSObject`'s.
    pub const COLLECTION_TABLE: u64 = 24;
    /// Where the elements of a `ByteArray` or a `FixedDoubleArray` start, after the map and the length:
    /// `kFixedArrayHeaderSize` in `include/v8-internal.h`.
    pub const ARRAY_ELEMENTS: u64 = 16;

    /// `JSPromise::reactions_or_result` in `src/objects/js-promise.tq`. `flags` follows it.
    pub const PROMISE_REACTIONS: u64 = 24;
    /// `JSPromiseFlags::status` in the same file. It is 0 while the promise is pending.
    pub const PROMISE_STATUS_MASK: u64 = 3;
    /// The fulfill and the reject job of `src/objects/promise.tq`. Their instance types start at
    /// `Build::first_job_type`.
    pub const REACTION_JOB_TYPES: u64 = 2;

    /// `MicrotaskQueue::size_` in `src/execution/microtask-queue.h`. `capacity_`, `start_`,
    /// `ring_buffer_` and `finished_microtask_count_` follow it.
    pub const MICROTASK_QUEUE_SIZE: u64 = 8;

    /// The fields are in `src/objects/string.tq`, and the tags in `src/objects/instance-type.h`.
    pub mod string {
        /// The word whose upper half is `String::length`. The lower is the hash.
        pub const HASH_AND_LENGTH: u64 = 8;
        /// `SeqOneByteString::chars` and `SeqTwoByteString::chars`.
        pub const CHARS: u64 = 16;
        /// `ConsString::first`, `ThinString::actual` and `SlicedString::parent`.
        pub const FIRST_PART: u64 = 16;
        /// `SlicedString::offset`.
        pub const SLICE_OFFSET: u64 = 24;
        /// `ExternalString::resource_data`.
        pub const EXTERNAL_DATA: u64 = 24;

        /// `FIRST_NONSTRING_TYPE`.
        pub const FIRST_NON_STRING_TYPE: u64 = 0x80;
        /// `kStringRepresentationMask`, and three values of `StringRepresentationTag`.
        pub const REPRESENTATION: u64 = 7;
        pub const SEQUENTIAL: u64 = 0;
        pub const EXTERNAL: u64 = 2;
        pub const SLICED: u64 = 3;
        /// `kOneByteStringTag`.
        pub const ONE_BYTE: u64 = 8;
    }
}

/// In github.com/nodejs/node.
pub mod node {
    /// `BaseObject::realm_` in `src/base_object.h`, after the vtable and `persistent_handle_`.
    pub const BASE_OBJECT_REALM: u64 = 16;
    /// `StreamListener::stream_` in `src/stream_base.h`, after the vtable.
    pub const LISTENER_STREAM: u64 = 8;
    /// `StreamListener::OnStreamRead` in its vtable, after two destructors and `OnStreamAlloc`.
    pub const VTABLE_ON_STREAM_READ: u64 = 24;
    /// How far `HandleWrap::handle_` (`src/handle_wrap.h`) is before the stream part of a
    /// `LibuvStreamWrap` (`src/stream_wrap.h`). That part starts with a vtable and `listener_`.
    pub const HANDLE_BEFORE_STREAM: u64 = 8;
}

/// In github.com/libuv/libuv, whose ABI is stable.
pub mod uv {
    /// `uv_stream_t::io_watcher.fd` in `include/uv/unix.h`.
    pub const STREAM_FD: u64 = 184;
    /// The size of a `uv_buf_t` in the same file: an address and a length.
    pub const BUF_BYTES: u64 = 16;
}

/// In github.com/nghttp2/nghttp2. All but `RCBUF_BASE` are in its public `nghttp2.h`.
pub mod nghttp2 {
    /// `nghttp2_frame_hd::stream_id`, which has 32 bits. `type` and `flags` follow it, a byte each.
    pub const FRAME_ID: u64 = 8;
    /// Values of `nghttp2_frame_type`.
    pub const HEADERS: u8 = 1;
    pub const RST_STREAM: u8 = 3;
    /// The last frame type whose flags may have `END_STREAM`. The only one before it is `DATA`.
    pub const WITH_END_STREAM: u8 = HEADERS;
    /// `NGHTTP2_FLAG_END_STREAM`.
    pub const END_STREAM: u8 = 1;
    /// `NGHTTP2_HCAT_REQUEST`.
    pub const REQUEST_CATEGORY: u32 = 0;
    /// The size of an `nghttp2_nv`: a name, a value, their lengths, and flags.
    pub const FIELD_BYTES: u64 = 40;
    /// `nghttp2_rcbuf::base` in `lib/nghttp2_rcbuf.h`. `len` follows it, as in a `uv_buf_t`.
    pub const RCBUF_BASE: u64 = 16;
}
