//! The recording file: zstd-compressed JSON Lines, a header and then events.

use crate::{Event, Group, Header, Nanos, gaps::GapCode};
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use std::{
    cell::Cell,
    collections::BTreeMap,
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    rc::Rc,
};

/// Goes up only when an older reader would misread a file. A new kind of event is no such change.
pub const FORMAT: u32 = 1;
const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_EXPANDED_BYTES: u64 = 16 << 30;
/// Real recordings expand about 15 times. One that is made to fill memory shows itself early by this.
const MAX_EXPANSION: u64 = 500;
const FREELY_EXPANDED_BYTES: u64 = 32 << 20;
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const BOM: &[u8] = b"\xef\xbb\xbf";
pub const COMPRESSION_LEVEL: i32 = 1;

#[derive(Serialize, Deserialize)]
struct FirstLine<T> {
    skillspy_format: u32,
    #[serde(flatten)]
    header: T,
}

#[derive(Deserialize)]
struct Anything {}

/// Writes a recording.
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

/// Counts what the decoder has taken.
struct Counted<R>(BufReader<R>, Rc<Cell<u64>>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).inspect(|&length| self.1.update(|taken| taken + length as u64))
    }
}

impl<R: Read> BufRead for Counted<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.0.fill_buf()
    }

    fn consume(&mut self, length: usize) {
        self.1.update(|taken| taken + length as u64);
        self.0.consume(length);
    }
}

/// Reads a recording, which may be damaged or hostile.
pub struct Reader<'a> {
    lines: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
    line_number: u64,
    stored_bytes: Rc<Cell<u64>>,
    expanded_bytes: u64,
    /// Where a flight recording starts, and what the probes had cost by then.
    start: Option<(Nanos, BTreeMap<Group, Nanos>)>,
}

impl<'a> Reader<'a> {
    /// The input may also be decompressed, as after `zstd -dc | jq -c`.
    pub fn new(input: impl Read + 'a) -> Result<(Header, Self)> {
        const NO_RECORDING: &str =
            "it is not a skillspy recording. Make one with `skillspy record --pid PID -o FILE`";
        let stored_bytes = Rc::new(Cell::new(0));
        let mut input = Counted(BufReader::with_capacity(64 << 10, input), stored_bytes.clone());
        let start = input.fill_buf().map_err(|error| anyhow!("{error}. Check the path"))?;
        ensure!(!start.is_empty(), "it is empty, so {NO_RECORDING}");
        let is_compressed = start.starts_with(&ZSTD_MAGIC);
        let lines: Box<dyn Read> = match is_compressed {
            true => Box::new(zstd::Decoder::with_buffer(input)?),
            false => Box::new(input),
        };
        let lines = BufReader::with_capacity(64 << 10, lines);
        let mut reader = Self {
            lines,
            line: Vec::new(),
            line_number: 0,
            stored_bytes,
            expanded_bytes: 0,
            start: None,
        };
        match reader.next_line() {
            Err(error) if is_compressed && reader.line.is_empty() => return Err(error),
            Ok(false) if is_compressed && reader.line.is_empty() => {
                bail!("it is cut off before its first line. Record again, or copy it again")
            }
            _ => {}
        }
        let line = reader.line.strip_prefix(BOM).unwrap_or(&reader.line);
        let version = serde_json::from_slice::<FirstLine<Anything>>(line).ok();
        let format = version.context(NO_RECORDING)?.skillspy_format;
        ensure!(
            format <= FORMAT,
            "it has format {format}, and this skillspy reads up to {FORMAT}. Upgrade skillspy"
        );
        let first =
            serde_json::from_slice::<FirstLine<Header>>(line).map_err(|_| reader.damaged())?;
        let mut header = first.header;
        if let Some(from_ns) = header.from_ns.take() {
            header.started_unix_ms = header.started_unix_ms.saturating_add(from_ns / 1_000_000);
            reader.start = Some((from_ns, BTreeMap::new()));
        }
        Ok((header, reader))
    }

    /// `None` after the last whole event, also in a file that was cut off.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        self.line.clear();
        while self.line.trim_ascii().is_empty() {
            if !self.next_line()? {
                return Ok(None);
            }
        }
        // The parser's own message would quote the file.
        let mut event: Event = serde_json::from_slice(&self.line).map_err(|_| self.damaged())?;
        if let Event::BlindSpot { code: code @ GapCode::Other, text } = &mut event {
            *code = GapCode::of_sentence(text);
        }
        if let Some((from_ns, earlier_cost)) = &mut self.start {
            if let Event::Cost { at_ns, spent_ns, .. } = &mut event {
                if *at_ns <= *from_ns {
                    earlier_cost.clone_from(spent_ns);
                }
                spent_ns.iter_mut().for_each(|(group, spent)| {
                    *spent = spent.saturating_sub(earlier_cost.get(group).copied().unwrap_or(0))
                });
            }
            event.map_times(|at_ns| at_ns.saturating_sub(*from_ns));
        }
        Ok(Some(event))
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
        ensure!(
            self.expanded_bytes <= FREELY_EXPANDED_BYTES + MAX_EXPANSION * self.stored_bytes.get(),
            "it expands to more than {MAX_EXPANSION} times its size, which no recording does. Check where it came from"
        );
        Ok(self.line.ends_with(b"\n"))
    }

    fn damaged(&self) -> anyhow::Error {
        anyhow!("it is damaged at line {}. Copy it again from where it was made", self.line_number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TargetInfo;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    fn header() -> Header {
        let target = TargetInfo {
            pid: 7,
            node: "24.0.0".into(),
            command: "node".into(),
            host: None,
            name: None,
            worker: None,
        };
        Header { tracer: "test".into(), target, sample_hz: 499, ..Header::default() }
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

    #[test]
    fn a_decompressed_file_opens_as_an_editor_saves_it() {
        let text = String::from_utf8(zstd::decode_all(&recorded()[..]).unwrap()).unwrap();
        let saved = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
        assert_eq!(read_all(saved.as_bytes()).unwrap(), events());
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
