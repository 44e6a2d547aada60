//! Reads a BPF ring buffer through its memory, as `Documentation/bpf/ringbuf.rst` describes.
//!
//! The kernel offers the data twice in a row, so that a record that wraps around is in one piece. aya
//! maps both copies, and RSS counts both. This maps only as much of the second as a record can reach.

use rustix::{
    mm::{MapFlags, ProtFlags, mmap, munmap},
    param::page_size,
};
use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr, slice,
    sync::atomic::{AtomicU32, AtomicUsize, Ordering},
};

/// No record is longer, with its header. It is a multiple of every page size.
const MAX_RECORD_BYTES: usize = 64 << 10;
const _: () = assert!(2 * skillspy_abi::PIECE_BYTES < MAX_RECORD_BYTES);
const HEADER_BYTES: usize = 8;
/// The flags in a header's length.
const IS_BUSY: u32 = 1 << 31;
const IS_DISCARDED: u32 = 1 << 30;

/// Pages of a ring, of which the first starts with a position.
struct Mapping {
    start: *mut u8,
    length: usize,
}

// SAFETY: it owns its pages, which are valid in every thread.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(ring: BorrowedFd, access: ProtFlags, offset: usize, length: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe {
            mmap(ptr::null_mut(), length, access, MapFlags::SHARED, ring, offset as u64)
        }?;
        Ok(Self { start: start.cast(), length })
    }

    fn position(&self) -> &AtomicUsize {
        // SAFETY: a page is aligned, and the kernel accesses this word only atomically.
        unsafe { AtomicUsize::from_ptr(self.start.cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: these are its own pages, and every reference into them has borrowed it.
        let _ = unsafe { munmap(self.start.cast(), self.length) };
    }
}

/// The reading end of a ring buffer.
pub struct RingMemory {
    ring: OwnedFd,
    consumer: Mapping,
    /// The producer's page, and then the data.
    producer: Mapping,
    page_bytes: usize,
    data_bytes: usize,
}

impl RingMemory {
    /// `data_bytes` must be the size that the ring was made with, which is a power of two.
    pub fn new(ring: OwnedFd, data_bytes: usize) -> io::Result<Self> {
        let page_bytes = page_size();
        let length = page_bytes + data_bytes + MAX_RECORD_BYTES;
        let consumer =
            Mapping::new(ring.as_fd(), ProtFlags::READ | ProtFlags::WRITE, 0, page_bytes)?;
        let producer = Mapping::new(ring.as_fd(), ProtFlags::READ, page_bytes, length)?;
        Ok(Self { ring, consumer, producer, page_bytes, data_bytes })
    }

    /// Gives the next record to `take`, and then frees its room. `None` if there is none yet.
    pub fn next<T>(&mut self, take: impl FnOnce(&[u8]) -> T) -> Option<T> {
        loop {
            let position = self.consumer.position().load(Ordering::Relaxed);
            if position == self.producer.position().load(Ordering::Acquire) {
                return None;
            }
            let offset = self.page_bytes + (position & (self.data_bytes - 1));
            // SAFETY: the offset is within the data, and every record starts at a multiple of 8.
            let (start, header) = unsafe {
                let start = self.producer.start.add(offset);
                (start, AtomicU32::from_ptr(start.cast()).load(Ordering::Acquire))
            };
            if header & IS_BUSY != 0 {
                return None;
            }
            let length = (header & !IS_DISCARDED) as usize;
            let end = position.wrapping_add((HEADER_BYTES + length).next_multiple_of(HEADER_BYTES));
            if header & IS_DISCARDED == 0 {
                let length = length.min(MAX_RECORD_BYTES - HEADER_BYTES);
                // SAFETY: that much is mapped behind any header. The record is complete, and the kernel
                // leaves it alone until the position has passed it.
                let taken = take(unsafe { slice::from_raw_parts(start.add(HEADER_BYTES), length) });
                self.consumer.position().store(end, Ordering::Release);
                return Some(taken);
            }
            self.consumer.position().store(end, Ordering::Release);
        }
    }
}

impl AsFd for RingMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}
