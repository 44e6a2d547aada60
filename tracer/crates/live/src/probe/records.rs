//! The records of the ring buffer, as typed views of its bytes.

use bytemuck::Pod;
use skillspy_abi::{
    FileElsewhere, Frame, GcPause, HTTP2_STEP_SHIFT, Header, NOT_MEASURED, Parse, Stack, Switch,
    Wire, http2_step, kind,
};
use skillspy_observation::{Activity, Http2Step};

/// One record, without its header.
pub enum Record<'a> {
    /// By the HTTP server's parser.
    HttpRead(Wire, &'a [u8]),
    Read(Wire, &'a [u8]),
    Write(Wire, &'a [u8]),
    Closed(Wire),
    Http2(Wire, &'a [u8]),
    FileWrite(Wire, &'a [u8]),
    FileOpen(Wire, &'a [u8]),
    FileClose(Wire),
    Window,
    Switch(Switch),
    Parse(Parse, &'a [u8]),
    /// With no frames if its stack is a known one.
    Draw(Stack, &'a [Frame]),
    Sample(Stack, &'a [Frame]),
    Access(Stack, &'a [Frame]),
    FullGc,
    GcPause(GcPause),
    Elsewhere(Elsewhere<'a>),
}

/// A record of a thread that is not the traced one. It may be out of order, and so may its loss counters.
pub enum Elsewhere<'a> {
    Sample(Stack, &'a [Frame]),
    Draw(Stack, &'a [Frame]),
    Write(FileElsewhere, &'a [u8]),
    Open(FileElsewhere, &'a [u8]),
    Close(FileElsewhere),
    FullGc,
}

impl<'a> Record<'a> {
    /// How long what was read had been in its socket, where that is known.
    pub fn queued_ns(&self) -> Option<u64> {
        let (Self::HttpRead(wire, _) | Self::Read(wire, _) | Self::Http2(wire, _)) = self else {
            return None;
        };
        (wire.queued_ns != NOT_MEASURED).then_some(wire.queued_ns)
    }

    /// Whether it may be a request: on an HTTP server's connection, or on stdin.
    pub fn is_from_client(&self) -> bool {
        match self {
            Self::HttpRead(..) | Self::Read(Wire { fd: 0, .. }, _) => true,
            Self::Http2(wire, _) => wire.fd >> HTTP2_STEP_SHIFT == i64::from(http2_step::ACCEPTED),
            _ => false,
        }
    }

    /// `None` unless it is of a stream.
    pub fn activity(&self) -> Option<Activity<'a>> {
        Some(match *self {
            Self::HttpRead(Wire { stream, .. }, bytes) => Activity::HttpRead { stream, bytes },
            Self::Read(Wire { stream, fd, .. }, bytes) => Activity::Read { stream, fd, bytes },
            Self::Write(Wire { stream, fd, .. }, bytes) => Activity::Write { stream, fd, bytes },
            Self::Closed(Wire { stream, .. }) => Activity::Closed { stream },
            Self::Http2(Wire { stream, fd, .. }, bytes) => {
                let step = *Http2Step::ALL.get((fd >> HTTP2_STEP_SHIFT) as usize)?;
                Activity::Http2 { step, object: stream, id: fd as u32, bytes }
            }
            _ => return None,
        })
    }
}

fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (fixed, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(fixed), rest))
}

fn split_stack(bytes: &[u8]) -> Option<(Stack, &[Frame])> {
    let (stack, frames) = split(bytes)?;
    Some((stack, bytemuck::try_cast_slice(frames).ok()?))
}

pub fn parse(bytes: &[u8]) -> Option<(Header, Record<'_>)> {
    let (header, _) = split::<Header>(bytes)?;
    let record = match header.kind {
        kind::HTTP_READ => split(bytes).map(|(wire, bytes)| Record::HttpRead(wire, bytes))?,
        kind::READ | kind::START_OF_READ => {
            split(bytes).map(|(wire, bytes)| Record::Read(wire, bytes))?
        }
        kind::WRITE | kind::START_OF_WRITE => {
            split(bytes).map(|(wire, bytes)| Record::Write(wire, bytes))?
        }
        kind::CLOSED => Record::Closed(split(bytes)?.0),
        kind::HTTP2 => split(bytes).map(|(wire, bytes)| Record::Http2(wire, bytes))?,
        kind::SWITCH => Record::Switch(split(bytes)?.0),
        kind::PARSE => split(bytes).map(|(parse, prefix)| Record::Parse(parse, prefix))?,
        kind::DRAW => split_stack(bytes).map(|(stack, frames)| Record::Draw(stack, frames))?,
        kind::SAMPLE => split_stack(bytes).map(|(stack, frames)| Record::Sample(stack, frames))?,
        kind::ACCESS => split_stack(bytes).map(|(stack, frames)| Record::Access(stack, frames))?,
        kind::FILE_WRITE => split(bytes).map(|(wire, bytes)| Record::FileWrite(wire, bytes))?,
        kind::FILE_OPEN => split(bytes).map(|(wire, bytes)| Record::FileOpen(wire, bytes))?,
        kind::FILE_CLOSE => Record::FileClose(split(bytes)?.0),
        kind::WINDOW => Record::Window,
        kind::FULL_GC => Record::FullGc,
        kind::GC_PAUSE => Record::GcPause(split(bytes)?.0),
        other => Record::Elsewhere(parse_elsewhere(other, bytes)?),
    };
    Some((header, record))
}

/// Some of these have a fixed size, of which only the start is valid.
fn parse_elsewhere(kind: u32, bytes: &[u8]) -> Option<Elsewhere<'_>> {
    let file = || {
        let (file, rest) = split::<FileElsewhere>(bytes)?;
        Some((file, rest.get(..file.length as usize)?))
    };
    match kind {
        kind::WORKER_SAMPLE => {
            split_stack(bytes).map(|(stack, frames)| Elsewhere::Sample(stack, frames))
        }
        kind::DRAW_ELSEWHERE => split_stack(bytes).map(|(stack, frames)| {
            let depth = frames.iter().take_while(|frame| frame.pc != 0).count();
            Elsewhere::Draw(stack, &frames[..depth])
        }),
        kind::WRITE_ELSEWHERE => file().map(|(file, bytes)| Elsewhere::Write(file, bytes)),
        kind::OPEN_ELSEWHERE => file().map(|(file, path)| Elsewhere::Open(file, path)),
        kind::CLOSE_ELSEWHERE => file().map(|(file, _)| Elsewhere::Close(file)),
        kind::FULL_GC_ELSEWHERE => Some(Elsewhere::FullGc),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytemuck::{Zeroable, bytes_of};
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    fn header(kind: u32) -> Header {
        Header { kind, at_ns: 5, owner: 6, ..Header::zeroed() }
    }

    /// The size of the part that every record of this kind has.
    fn fixed_bytes(record: &Record) -> usize {
        match record {
            Record::Window | Record::FullGc | Record::Elsewhere(Elsewhere::FullGc) => {
                size_of::<Header>()
            }
            Record::GcPause(_) => size_of::<GcPause>(),
            Record::Switch(_) => size_of::<Switch>(),
            Record::Parse(..) => size_of::<Parse>(),
            Record::Draw(..)
            | Record::Sample(..)
            | Record::Elsewhere(Elsewhere::Sample(..) | Elsewhere::Draw(..))
            | Record::Access(..) => size_of::<Stack>(),
            _ => size_of::<Wire>(),
        }
    }

    #[test]
    fn a_stack_has_whole_frames_or_is_refused() {
        let stack = Stack { header: header(kind::SAMPLE), ..Stack::zeroed() };
        let frames = [1, 2].map(|pc| Frame { pc, ..Frame::zeroed() });
        let bytes = [bytes_of(&stack), bytemuck::cast_slice(&frames)].concat();
        // The ring aligns each record to a word.
        let words: Vec<u64> =
            bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
        let bytes: &[u8] = bytemuck::cast_slice(&words);

        let Some((_, Record::Sample(_, parsed))) = parse(bytes) else { panic!("not a sample") };
        assert_eq!(parsed, frames);
        assert!(parse(&bytes[..bytes.len() - 8]).is_none());
    }

    #[test]
    fn an_unknown_kind_is_skipped() {
        assert!(parse(bytes_of(&header(kind::WINDOW))).is_some());
        assert!(parse(bytes_of(&header(0))).is_none());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_write_keeps_its_stream_and_its_bytes(stream: u64, fd: i64, sent: Vec<u8>) {
            let wire = Wire { header: header(kind::WRITE), stream, fd, queued_ns: NOT_MEASURED };
            let bytes = [bytes_of(&wire), &sent].concat();
            let (parsed, record) = parse(&bytes).unwrap();
            prop_assert_eq!(parsed, wire.header);
            let Some(Activity::Write { stream: to, fd: descriptor, bytes }) = record.activity() else {
                panic!("not a write")
            };
            prop_assert_eq!((to, descriptor, bytes), (stream, fd, &sent[..]));
        }

        #[test]
        fn no_record_is_made_of_too_few_bytes(
            kind in 0..26u32,
            mut words in prop::collection::vec(any::<u64>(), 40),
            length in 0..320usize,
        ) {
            words[0] = kind.into();
            if let Some((header, record)) = parse(&bytemuck::cast_slice(&words)[..length]) {
                prop_assert_eq!(header.kind, kind);
                prop_assert!(length >= fixed_bytes(&record));
            }
        }
    }
}
