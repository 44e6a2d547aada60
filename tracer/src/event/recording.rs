//! The recording file: zstd-compressed JSON Lines, a header and then events.

use super::{Event, Header};
use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    path::Path,
};

/// Goes up only when an older reader would misread a file. A new kind of event is no such change.
pub const FORMAT: u32 = 1;
const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_EXPANDED_BYTES: u64 = 16 << 30;
const COMPRESSION_LEVEL: i32 = 1;

#[derive(Serialize, Deserialize)]
struct FirstLine<T> {
    skillspy_format: u32,
    #[serde(flatten)]
    header: T,
}

#[derive(Deserialize)]
struct Anything {}

pub struct Writer<W: Write> {
    lines: BufWriter<zstd::Encoder<'static, W>>,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W, header: &Header) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(output, COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        let mut writer = Self { lines: BufWriter::with_capacity(64 << 10, encoder) };
        writer.write_line(&FirstLine { skillspy_format: FORMAT, header })?;
        writer.flush()?;
        Ok(writer)
    }

    pub fn write(&mut self, event: &Event) -> io::Result<()> {
        self.write_line(event)
    }

    /// Makes all events so far readable, even if nothing more is ever written.
    pub fn flush(&mut self) -> io::Result<()> {
        self.lines.flush()
    }

    pub fn finish(self) -> io::Result<W> {
        self.lines.into_inner().map_err(io::IntoInnerError::into_error)?.finish()
    }

    fn write_line(&mut self, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.lines, value)?;
        self.lines.write_all(b"\n")
    }
}

pub struct Reader<R: Read> {
    lines: BufReader<zstd::Decoder<'static, BufReader<R>>>,
    line: Vec<u8>,
    line_number: u64,
    expanded_bytes: u64,
}

pub fn open(path: &Path) -> Result<(Header, Reader<File>)> {
    let shown = path.display();
    let file = File::open(path).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => anyhow!(
            "cannot read {shown}: permission denied. Recordings are private to their owner: use \
             sudo, or chown it"
        ),
        _ => anyhow!("cannot read {shown}: {error}. Check the path"),
    })?;
    Reader::new(file).with_context(|| format!("cannot read {shown}"))
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Result<(Header, Self)> {
        const NO_RECORDING: &str =
            "it is not a skillspy recording. Make one with `skillspy record --pid PID -o FILE`";
        let lines = BufReader::with_capacity(64 << 10, zstd::Decoder::new(input)?);
        let mut reader = Self { lines, line: Vec::new(), line_number: 0, expanded_bytes: 0 };
        let has_line = reader.next_line().is_ok_and(|found| found);
        let version = serde_json::from_slice::<FirstLine<Anything>>(&reader.line).ok();
        let format = version.filter(|_| has_line).context(NO_RECORDING)?.skillspy_format;
        if format > FORMAT {
            bail!(
                "it has format {format}, and this skillspy reads up to {FORMAT}. Upgrade skillspy"
            );
        }
        let first = serde_json::from_slice::<FirstLine<Header>>(&reader.line).ok();
        Ok((first.context(NO_RECORDING)?.header, reader))
    }

    /// `None` after the last whole event, also in a file that was cut off.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        if !self.next_line()? {
            return Ok(None);
        }
        // The parser's own message would quote the file.
        serde_json::from_slice(&self.line).map(Some).map_err(|_| self.damaged())
    }

    fn next_line(&mut self) -> Result<bool> {
        self.line.clear();
        self.line_number += 1;
        match self.lines.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line) {
            Ok(length) if length as u64 == MAX_LINE_BYTES => return Err(self.damaged()),
            Ok(length) => self.expanded_bytes += length as u64,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(false),
            Err(_) => return Err(self.damaged()),
        }
        if self.expanded_bytes > MAX_EXPANDED_BYTES {
            bail!("it expands to more than {} GiB. Record for less time", MAX_EXPANDED_BYTES >> 30);
        }
        Ok(self.line.ends_with(b"\n"))
    }

    fn damaged(&self) -> anyhow::Error {
        anyhow!("it is damaged at line {}. Copy it again from where it was made", self.line_number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{event::TargetInfo, testing::seeded};
    use proptest::prelude::*;

    fn header() -> Header {
        let target = TargetInfo { pid: 7, node: "24.0.0".into(), command: "node".into() };
        Header {
            tracer: "test".into(),
            started_unix_ms: 1,
            target,
            sample_hz: 499,
            keep_values: false,
            budget: None,
        }
    }

    fn events() -> Vec<Event> {
        (0..40)
            .map(|at_ns| Event::Memory { at_ns, rss_bytes: at_ns * 977, limit_bytes: None })
            .collect()
    }

    fn recorded() -> Vec<u8> {
        let mut writer = Writer::new(Vec::new(), &header()).unwrap();
        for event in events() {
            writer.write(&event).unwrap();
            writer.flush().unwrap();
        }
        writer.finish().unwrap()
    }

    fn read_all(bytes: &[u8]) -> Result<Vec<Event>> {
        let (_, mut reader) = Reader::new(bytes)?;
        std::iter::from_fn(|| reader.next_event().transpose()).collect()
    }

    fn compressed(text: &str) -> Vec<u8> {
        zstd::encode_all(text.as_bytes(), 1).unwrap()
    }

    #[test]
    fn reads_back_what_was_written() {
        assert_eq!(Reader::new(&recorded()[..]).unwrap().0, header());
        assert_eq!(read_all(&recorded()).unwrap(), events());
    }

    #[test]
    fn a_cut_file_opens_up_to_its_last_whole_event() {
        let bytes = recorded();
        for length in bytes.len() / 4..bytes.len() {
            let read = read_all(&bytes[..length]).unwrap();
            assert!(!read.is_empty() && events().starts_with(&read));
        }
    }

    #[test]
    fn a_newer_format_is_refused_and_a_newer_event_is_not() {
        let newer = read_all(&compressed("{\"skillspy_format\":2}\n")).unwrap_err();
        assert!(newer.to_string().contains("Upgrade skillspy"));
        let first =
            serde_json::to_string(&FirstLine { skillspy_format: 1, header: header() }).unwrap();
        let text = format!("{first}\n{{\"event\":\"novel\",\"x\":1}}\n");
        assert_eq!(read_all(&compressed(&text)).unwrap(), [Event::Unknown]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn damage_never_panics(at in any::<prop::sample::Index>(), byte in any::<u8>()) {
            let mut bytes = recorded();
            *at.get_mut(&mut bytes) = byte;
            if let Ok(read) = read_all(&bytes) {
                prop_assert!(read.len() <= events().len());
            }
        }
    }
}
