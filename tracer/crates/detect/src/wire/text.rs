//! Gathers bytes into whole texts, up to a limit: bodies, lines and server-sent events.

use skillspy_event::{Skip, text::decode};
use std::borrow::Cow;

/// A whole text, or why it could not be read.
pub type Text<'a> = Result<Cow<'a, str>, Skip>;

/// Gathers one text.
pub struct Buffer {
    bytes: Result<Vec<u8>, Skip>,
    limit: usize,
}

impl Buffer {
    pub fn new(limit: usize) -> Self {
        Self { bytes: Ok(Vec::new()), limit }
    }

    /// Keeps nothing more, and gives `reason` for its text.
    pub fn refuse(&mut self, reason: Skip) {
        self.bytes = Err(reason);
    }

    pub fn buffered(&self) -> usize {
        self.bytes.as_ref().map_or(0, Vec::len)
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.as_ref().is_ok_and(Vec::is_empty)
    }

    pub fn push(&mut self, more: &[u8]) {
        match &mut self.bytes {
            Ok(bytes) if bytes.len() + more.len() <= self.limit => bytes.extend_from_slice(more),
            Ok(_) => self.bytes = Err(Skip::TooLarge),
            Err(_) => {}
        }
    }

    pub fn bytes(&self) -> Result<&[u8], Skip> {
        self.bytes.as_deref().map_err(|reason| *reason)
    }

    pub fn text(&self) -> Text<'_> {
        self.bytes().map(decode)
    }

    fn clear(&mut self) {
        self.bytes = Ok(Vec::new());
    }
}

/// Cuts a stream into lines.
pub struct Lines(Buffer);

impl Lines {
    pub fn new(limit: usize) -> Self {
        Self(Buffer::new(limit))
    }

    pub fn buffered(&self) -> usize {
        self.0.buffered()
    }

    pub fn is_between_lines(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives each line without its `\n`.
    pub fn feed(&mut self, mut bytes: &[u8], mut line: impl FnMut(Text)) {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            self.0.push(&bytes[..end]);
            line(self.0.text());
            self.0.clear();
            bytes = &bytes[end + 1..];
        }
        self.0.push(bytes);
    }
}

/// A `text/event-stream`.
pub struct Events {
    lines: Lines,
    data: Buffer,
}

impl Events {
    pub fn new(limit: usize) -> Self {
        Self { lines: Lines::new(limit), data: Buffer::new(limit) }
    }

    pub fn buffered(&self) -> usize {
        self.lines.buffered() + self.data.buffered()
    }

    /// Gives the data of each event that has some.
    pub fn feed(&mut self, bytes: &[u8], mut event: impl FnMut(Text)) {
        let data = &mut self.data;
        self.lines.feed(bytes, |line| {
            match line.as_deref().map(|line| line.trim_end_matches('\r')) {
                Err(&reason) => data.bytes = Err(reason),
                Ok("") if !data.is_empty() => {
                    event(data.text());
                    data.clear();
                }
                Ok(line) => {
                    if let Some(value) = line.strip_prefix("data:") {
                        data.push(if data.is_empty() { b"" } else { b"\n" });
                        data.push(value.strip_prefix(' ').unwrap_or(value).as_bytes());
                    }
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::{pieces, seeded};

    fn events(limit: usize, pieces: &[&[u8]]) -> Vec<Result<String, Skip>> {
        let (mut stream, mut found) = (Events::new(limit), Vec::new());
        for piece in pieces {
            stream.feed(piece, |data| found.push(data.map(Cow::into_owned)));
        }
        found
    }

    #[test]
    fn an_event_past_the_limit_spoils_no_other() {
        let found = events(12, &[b"data: 123456789\n\n: comment\n\ndata: ok\n\n"]);
        assert_eq!(found, [Err(Skip::TooLarge), Ok("ok".into())]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn events_survive_any_split(
            sent in prop::collection::vec("[a-zé😀:]{1,9}(\n[a-z ]{1,9})?", 1..5),
            newline in "\r?\n",
            cuts in prop::collection::vec(any::<usize>(), 0..20),
        ) {
            let encode = |data: &String| format!("event: message\ndata: {}\n\n", data.replace('\n', "\ndata: "));
            let text = sent.iter().map(encode).collect::<String>().replace('\n', &newline);
            let expected: Vec<_> = sent.into_iter().map(Ok).collect();
            prop_assert_eq!(events(99, &pieces(text.as_bytes(), &cuts)), expected);
        }
    }
}
