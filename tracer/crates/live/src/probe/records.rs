//! The records of the ring buffer, as typed views of its bytes.

use bytemuck::Pod;
use skillspy_abi::{Frame, Header, Parse, Stack, Switch, Wire, kind};
use skillspy_observation::Activity;

pub enum Record<'a> {
    /// By the HTTP server's parser.
    HttpRead(Wire, &'a [u8]),
    Read(Wire, &'a [u8]),
    Write(Wire, &'a [u8]),
    Closed(Wire),
    FileWrite(Wire, &'a [u8]),
    FileOpen(Wire, &'a [u8]),
    FileClose(Wire),
    Window,
    Switch(Switch),
    Parse(Parse, &'a [u8]),
    /// With no frames if its stack is a known one.
    Draw(Stack, &'a [Frame]),
    Sample(Stack, &'a [Frame]),
    WorkerSample(Stack, &'a [Frame]),
    Access(Stack, &'a [Frame]),
    FullGc,
}

impl<'a> Record<'a> {
    /// `None` unless it is of a stream.
    pub fn activity(&self) -> Option<Activity<'a>> {
        Some(match *self {
            Self::HttpRead(Wire { stream, .. }, bytes) => Activity::HttpRead { stream, bytes },
            Self::Read(Wire { stream, fd, .. }, bytes) => Activity::Read { stream, fd, bytes },
            Self::Write(Wire { stream, fd, .. }, bytes) => Activity::Write { stream, fd, bytes },
            Self::Closed(Wire { stream, .. }) => Activity::Closed { stream },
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
        kind::READ => split(bytes).map(|(wire, bytes)| Record::Read(wire, bytes))?,
        kind::WRITE => split(bytes).map(|(wire, bytes)| Record::Write(wire, bytes))?,
        kind::CLOSED => Record::Closed(split(bytes)?.0),
        kind::SWITCH => Record::Switch(split(bytes)?.0),
        kind::PARSE => split(bytes).map(|(parse, prefix)| Record::Parse(parse, prefix))?,
        kind::DRAW => split_stack(bytes).map(|(stack, frames)| Record::Draw(stack, frames))?,
        kind::SAMPLE => split_stack(bytes).map(|(stack, frames)| Record::Sample(stack, frames))?,
        kind::WORKER_SAMPLE => {
            split_stack(bytes).map(|(stack, frames)| Record::WorkerSample(stack, frames))?
        }
        kind::ACCESS => split_stack(bytes).map(|(stack, frames)| Record::Access(stack, frames))?,
        kind::FILE_WRITE => split(bytes).map(|(wire, bytes)| Record::FileWrite(wire, bytes))?,
        kind::FILE_OPEN => split(bytes).map(|(wire, bytes)| Record::FileOpen(wire, bytes))?,
        kind::FILE_CLOSE => Record::FileClose(split(bytes)?.0),
        kind::WINDOW => Record::Window,
        kind::FULL_GC => Record::FullGc,
        _ => return None,
    };
    Some((header, record))
}
