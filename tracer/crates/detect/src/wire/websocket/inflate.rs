//! Undoes `permessage-deflate`, which RFC 7692 describes.
//!
//! A message may copy from those before it, and these may be older than the trace. So the window starts
//! out full of zeroes, which JSON never has, and a message with a zero in it is refused.

use crate::wire::text::Buffer;
use flate2::{Decompress, FlushDecompress, Status};
use skillspy_event::Skip;

const WINDOW_BYTES: u16 = 32 << 10;
/// The sender takes this off the end of each message.
const TAIL: [u8; 4] = [0, 0, 0xff, 0xff];
const STEP_BYTES: usize = 4096;

/// Decompresses the messages of one direction.
pub struct Inflater {
    state: Decompress,
    /// The rest of this message is skipped, and the next starts with an unknown window.
    has_stopped: bool,
}

impl Inflater {
    /// The window and the tables.
    pub const BYTES: usize = 48 << 10;

    pub fn new() -> Self {
        let mut inflater = Self { state: Decompress::new(false), has_stopped: false };
        let stored_block = [&[0][..], &WINDOW_BYTES.to_le_bytes(), &(!WINDOW_BYTES).to_le_bytes()];
        let mut zeroes = stored_block.concat();
        zeroes.resize(zeroes.len() + usize::from(WINDOW_BYTES), 0);
        inflater.push(&zeroes, &mut Buffer::new(WINDOW_BYTES.into()));
        inflater
    }

    pub fn push(&mut self, mut input: &[u8], text: &mut Buffer) {
        let mut step = [0; STEP_BYTES];
        while !self.has_stopped {
            let before = (self.state.total_in(), self.state.total_out());
            let status = self.state.decompress(input, &mut step, FlushDecompress::None);
            let taken = (self.state.total_in() - before.0) as usize;
            let made = (self.state.total_out() - before.1) as usize;
            input = &input[taken..];
            text.push(&step[..made]);
            if status.is_err() {
                text.refuse(Skip::Compressed);
            }
            self.has_stopped = text.bytes().is_err() || matches!(status, Ok(Status::StreamEnd));
            if taken + made == 0 {
                break;
            }
        }
    }

    /// The message has ended.
    pub fn finish(&mut self, text: &mut Buffer) {
        self.push(&TAIL, text);
        if self.has_stopped {
            *self = Self::new();
        }
        if text.bytes().is_ok_and(|bytes| bytes.contains(&0)) {
            text.refuse(Skip::Compressed);
        }
    }
}
