//! Cuts one direction of an HTTP/1 connection into heads and bodies, however its bytes are split.

mod head;

pub use head::{Head, MAX_HEADERS, Side};

use skillspy_event::Skip;

/// Node accepts 16 KiB over HTTP/1 and 64 KiB over HTTP/2, unless it is told otherwise.
pub const MAX_HEAD_BYTES: usize = 128 << 10;
const USUAL_HEAD_BYTES: usize = 512;
const MAX_CHUNK_LINE_BYTES: usize = 16 << 10;
const MAX_METHOD_BYTES: usize = 16;
/// Binary data almost always has a control character within this many bytes.
const SNIFFED_BYTES: usize = 64;

/// A piece of an HTTP message.
#[derive(Debug, PartialEq)]
pub enum Part<'a> {
    /// The first byte of a message.
    Start,
    Head(Head),
    Body(&'a [u8]),
    End,
    /// The message cannot be read. Nothing more comes until a piece starts a new one.
    Broken(Skip),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Lost,
    Head,
    Sized(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    UntilClose,
}

/// The parser for one direction of a connection.
pub struct Framer {
    side: Side,
    state: State,
    /// A head or a line that is not complete.
    partial: Vec<u8>,
}

/// Whether `bytes` could be the start of a message.
pub fn starts_message(side: Side, bytes: &[u8]) -> bool {
    if side == Side::Response {
        return bytes.iter().zip(b"HTTP/1.").all(|(found, wanted)| found == wanted);
    }
    let letters =
        bytes.iter().take_while(|byte| byte.is_ascii_uppercase() || **byte == b'-').count();
    (1..=MAX_METHOD_BYTES).contains(&letters) && bytes.get(letters).is_none_or(|&next| next == b' ')
}

impl Framer {
    pub fn new(side: Side) -> Self {
        Self { side, state: State::Idle, partial: Vec::new() }
    }

    /// For a response whose head came before the probes.
    pub fn between_chunks() -> Self {
        Self { state: State::ChunkSize, ..Self::new(Side::Response) }
    }

    pub fn buffered(&self) -> usize {
        self.partial.len()
    }

    /// Whether the message's body ends with the connection.
    pub fn reads_until_close(&self) -> bool {
        self.state == State::UntilClose
    }

    /// For the response to `HEAD`, whose head describes a body that it does not have.
    pub fn skip_body(&mut self) {
        self.state = State::Sized(0);
    }

    /// Takes the next part from `input`. Call it until it gives `None`.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Option<Part<'a>> {
        loop {
            match self.state {
                State::Sized(0) => return Some(self.end()),
                State::Chunk(0) => self.state = State::ChunkEnd,
                _ if input.is_empty() => return None,
                State::Idle if matches!(input[0], b'\r' | b'\n') => *input = &input[1..],
                State::Idle | State::Lost if starts_message(self.side, input) => {
                    self.state = State::Head;
                    return Some(Part::Start);
                }
                State::Idle => {
                    // Text is most likely the rest of a message that began before the probes.
                    let is_text = input
                        .iter()
                        .take(SNIFFED_BYTES)
                        .all(|&byte| byte >= b' ' || byte.is_ascii_whitespace());
                    return Some(
                        self.fail(input, if is_text { Skip::Partial } else { Skip::Malformed }),
                    );
                }
                State::Lost => *input = &[],
                State::UntilClose => return Some(Part::Body(std::mem::take(input))),
                State::Sized(left) | State::Chunk(left) => {
                    let (body, rest) =
                        input.split_at(input.len().min(left.try_into().unwrap_or(usize::MAX)));
                    let left = left - body.len() as u64;
                    let is_chunk = matches!(self.state, State::Chunk(_));
                    self.state = if is_chunk { State::Chunk(left) } else { State::Sized(left) };
                    *input = rest;
                    return Some(Part::Body(body));
                }
                State::Head | State::ChunkSize | State::ChunkEnd | State::Trailers => {
                    if let Some(part) = self.next_line(input) {
                        return Some(part);
                    }
                }
            }
        }
    }

    fn next_line<'a>(&mut self, input: &mut &'a [u8]) -> Option<Part<'a>> {
        let end = memchr::memchr(b'\n', input);
        let (line, rest) = input.split_at(end.map_or(input.len(), |at| at + 1));
        let limit = if self.state == State::Head { MAX_HEAD_BYTES } else { MAX_CHUNK_LINE_BYTES };
        if self.partial.len() + line.len() > limit {
            return Some(self.fail(input, Skip::TooLarge));
        }
        self.partial.extend_from_slice(line);
        *input = rest;
        end?;

        if self.state == State::Head {
            let is_whole = self.partial.ends_with(b"\n\r\n") || self.partial.ends_with(b"\n\n");
            return is_whole.then(|| self.finish_head(input));
        }
        let is_blank = self.partial.trim_ascii().is_empty();
        let size = httparse::parse_chunk_size(&self.partial);
        self.partial.clear();
        self.state = match (self.state, size) {
            (State::Trailers, _) if is_blank => return Some(self.end()),
            (State::Trailers, _) => State::Trailers,
            (State::ChunkEnd, _) if is_blank => State::ChunkSize,
            (State::ChunkSize, Ok(httparse::Status::Complete((_, 0)))) => State::Trailers,
            (State::ChunkSize, Ok(httparse::Status::Complete((_, size)))) => State::Chunk(size),
            _ => return Some(self.fail(input, Skip::Malformed)),
        };
        None
    }

    fn finish_head<'a>(&mut self, input: &mut &'a [u8]) -> Part<'a> {
        let head = Head::parse(self.side, &self.partial);
        self.partial.clear();
        self.partial.shrink_to(USUAL_HEAD_BYTES);
        let Some(head) = head else {
            return self.fail(input, Skip::Malformed);
        };
        self.state = match head.header("content-length").map(|length| length.trim().parse()) {
            _ if matches!(head.status, 100 | 102..200 | 204 | 304) => State::Sized(0),
            _ if head.says("transfer-encoding", "chunked") => State::ChunkSize,
            Some(Ok(length)) => State::Sized(length),
            Some(Err(_)) => return self.fail(input, Skip::Malformed),
            None if self.side == Side::Request => State::Sized(0),
            None => State::UntilClose,
        };
        Part::Head(head)
    }

    fn end(&mut self) -> Part<'static> {
        self.state = State::Idle;
        Part::End
    }

    fn fail(&mut self, input: &mut &[u8], reason: Skip) -> Part<'static> {
        (self.state, self.partial, *input) = (State::Lost, Vec::new(), &[]);
        Part::Broken(reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::{pieces, seeded};

    /// The body of each whole message, and how many were broken.
    fn frame(side: Side, pieces: &[&[u8]]) -> (Vec<Vec<u8>>, usize) {
        let (mut framer, mut bodies, mut body, mut broken) =
            (Framer::new(side), Vec::new(), Vec::new(), 0);
        for mut piece in pieces.iter().copied() {
            while let Some(part) = framer.next(&mut piece) {
                match part {
                    Part::Start | Part::Head(_) => body.clear(),
                    Part::Body(bytes) => body.extend_from_slice(bytes),
                    Part::End => bodies.push(body.clone()),
                    Part::Broken(_) => broken += 1,
                }
            }
        }
        (bodies, broken)
    }

    fn request(body: &[u8], chunked: bool) -> Vec<u8> {
        if !chunked {
            return [
                format!("POST / HTTP/1.1\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(),
                body,
            ]
            .concat();
        }
        let mut bytes = b"POST / HTTP/1.1\r\nTransfer-Encoding: Chunked\r\n\r\n".to_vec();
        for chunk in body.chunks(11) {
            bytes
                .extend([format!("{:X};x=1\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        }
        [&bytes[..], b"0\r\nTrailer: 1\r\n\r\n"].concat()
    }

    #[test]
    fn finds_the_next_message_after_a_start_that_it_missed() {
        let whole = request(b"next", false);
        assert_eq!(
            frame(Side::Request, &[b"\"rest\"}", b"more", &whole]),
            (vec![b"next".to_vec()], 1)
        );
    }

    #[test]
    fn interim_and_empty_responses_have_no_body() {
        let responses = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n";
        assert_eq!(frame(Side::Response, &[responses]), (vec![vec![], vec![]], 0));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn bodies_survive_any_split(
            messages in prop::collection::vec((prop::collection::vec(any::<u8>(), 0..80), any::<bool>()), 1..4),
            cuts in prop::collection::vec(any::<usize>(), 0..30),
        ) {
            let bytes: Vec<u8> = messages.iter().flat_map(|(body, chunked)| request(body, *chunked)).collect();
            let bodies: Vec<Vec<u8>> = messages.into_iter().map(|(body, _)| body).collect();
            prop_assert_eq!(frame(Side::Request, &pieces(&bytes, &cuts)), (bodies, 0));
        }

        #[test]
        fn damage_yields_no_more_bytes_than_came_in(at in any::<prop::sample::Index>(), byte in any::<u8>(), chunked in any::<bool>()) {
            let mut bytes = request(&[b'x'; 40], chunked);
            *at.get_mut(&mut bytes) = byte;
            prop_assert!(frame(Side::Request, &[&bytes]).0.concat().len() < bytes.len());
        }
    }
}
