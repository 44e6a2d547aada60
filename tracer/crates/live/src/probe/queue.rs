//! The reading end of a BPF ring buffer. aya's maps the data twice, which doubles what `top` and
//! `ps` show the tracer to hold, to spare a copy of the one record that wraps around.

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::null_mut,
    sync::atomic::{AtomicU32, AtomicUsize, Ordering},
};

const PAGE_BYTES: usize = 4096;
const HEADER_BYTES: usize = 8;
/// In a record's header, beside its length. No program discards a record.
const BUSY: u32 = 1 << 31;

struct Mapping {
    start: *mut u8,
    length: usize,
}

// SAFETY: it owns the mapping, which is not tied to a thread.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(map: BorrowedFd, offset: usize, length: usize, access: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mmap(null_mut(), length, access, MapFlags::SHARED, map, offset as u64) }?;
        Ok(Self { start: start.cast(), length })
    }

    fn position(&self) -> &AtomicUsize {
        // SAFETY: both mappings start with an aligned position that the kernel uses atomically.
        unsafe { &*self.start.cast() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing that points into the mapping outlives it.
        let _ = unsafe { munmap(self.start.cast(), self.length) };
    }
}

pub struct Queue {
    map: OwnedFd,
    consumer: Mapping,
    /// A page with the producer's position, and then the data.
    producer: Mapping,
    /// In words, so that a record in it is aligned.
    unwrapped: Vec<u64>,
}

impl Queue {
    pub fn new(map: OwnedFd, data_bytes: usize) -> io::Result<Self> {
        let consumer =
            Mapping::new(map.as_fd(), 0, PAGE_BYTES, ProtFlags::READ | ProtFlags::WRITE)?;
        let producer =
            Mapping::new(map.as_fd(), PAGE_BYTES, PAGE_BYTES + data_bytes, ProtFlags::READ)?;
        Ok(Self { map, consumer, producer, unwrapped: Vec::new() })
    }

    /// Gives the next record to `take`, and then frees its room. False if there is none.
    pub fn next(&mut self, take: impl FnOnce(&[u8])) -> bool {
        let (position, capacity) =
            (self.consumer.position().load(Ordering::Relaxed), self.producer.length - PAGE_BYTES);
        if position == self.producer.position().load(Ordering::Acquire) {
            return false;
        }
        let data = self.producer.start.wrapping_add(PAGE_BYTES);
        // SAFETY: positions are multiples of 8, so a header is aligned and inside the data.
        let header = unsafe { &*data.add(position % capacity).cast::<AtomicU32>() };
        let length = match header.load(Ordering::Acquire) {
            busy if busy & BUSY != 0 => return false,
            length => (length as usize).min(capacity),
        };
        let start = (position + HEADER_BYTES) % capacity;
        let before_end = length.min(capacity - start);
        // SAFETY: both parts are inside the data, and the kernel leaves them until the position moves.
        let (first, second) = unsafe {
            let part = |start, length| std::slice::from_raw_parts(data.add(start), length);
            (part(start, before_end), part(0, length - before_end))
        };
        if second.is_empty() {
            take(first);
        } else {
            self.unwrapped.resize(length.div_ceil(8), 0);
            let whole = &mut bytemuck::cast_slice_mut(&mut self.unwrapped)[..length];
            whole[..before_end].copy_from_slice(first);
            whole[before_end..].copy_from_slice(second);
            take(whole);
        }
        let next = position + (HEADER_BYTES + length).next_multiple_of(8);
        self.consumer.position().store(next, Ordering::Release);
        true
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}
