//! Undoes a body's `Content-Encoding`, as its bytes come.

use super::http::Head;
use brotli_decompressor::DecompressorWriter;
use flate2::write::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use skillspy_event::Skip;
use std::io::{self, Write};

/// HTTP limits zstd's window to 8 MiB.
const MAX_WINDOW_BITS: u32 = 23;
/// The largest window of any coding, which is brotli's.
const MAX_WINDOW_BYTES: usize = 16 << 20;
const STATE_BYTES: usize = 64 << 10;
const BROTLI_BUFFER_BYTES: usize = 4096;
/// The first byte of a brotli stream whose window may be a gigabyte, which HTTP does not allow.
const LARGE_WINDOW: u8 = 0x11;

/// A sink that takes no more than `room` bytes, so that a small body cannot expand without end.
struct Output {
    bytes: Vec<u8>,
    room: usize,
    is_full: bool,
}

impl Write for Output {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        self.is_full |= self.bytes.len() + more.len() > self.room;
        if self.is_full {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.extend_from_slice(more);
        Ok(more.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

trait Inflater: Write + Send {
    fn output(&mut self) -> &mut Output;
}

macro_rules! inflaters {
    ($($decoder:ty),*) => {
        $(impl Inflater for $decoder {
            fn output(&mut self) -> &mut Output {
                self.get_mut()
            }
        })*
    };
}

inflaters!(
    MultiGzDecoder<Output>,
    ZlibDecoder<Output>,
    DeflateDecoder<Output>,
    DecompressorWriter<Output>,
    zstd::stream::write::Decoder<'static, Output>
);

/// Decompresses one body.
pub struct Decoder {
    coding: String,
    limit: usize,
    /// Made at the first byte, which tells the two kinds of `deflate` apart.
    inflater: Option<Result<Box<dyn Inflater>, Skip>>,
    expanded: usize,
}

fn inflater(coding: &str, first: u8, output: Output) -> Option<Box<dyn Inflater>> {
    Some(match coding {
        "gzip" | "x-gzip" => Box::new(MultiGzDecoder::new(output)),
        "deflate" if first & 0x0f == 8 => Box::new(ZlibDecoder::new(output)),
        "deflate" => Box::new(DeflateDecoder::new(output)),
        "br" if first != LARGE_WINDOW => {
            Box::new(DecompressorWriter::new(output, BROTLI_BUFFER_BYTES))
        }
        "zstd" => {
            let mut decoder = zstd::stream::write::Decoder::new(output).ok()?;
            decoder.window_log_max(MAX_WINDOW_BITS).ok()?;
            Box::new(decoder)
        }
        _ => return None,
    })
}

impl Decoder {
    /// `None` for a body that is not compressed. No piece may expand to more than `limit`.
    pub fn of(head: &Head, limit: usize) -> Option<Self> {
        let coding = head.header("content-encoding")?.trim().to_ascii_lowercase();
        (!matches!(&*coding, "identity" | "")).then_some(Self {
            coding,
            limit,
            inflater: None,
            expanded: 0,
        })
    }

    pub fn buffered(&self) -> usize {
        STATE_BYTES + self.expanded.min(MAX_WINDOW_BYTES)
    }

    pub fn decode(&mut self, piece: &[u8]) -> Result<Vec<u8>, Skip> {
        let Some(&first) = piece.first() else { return Ok(Vec::new()) };
        let output = || Output { bytes: Vec::new(), room: self.limit, is_full: false };
        let state = self
            .inflater
            .get_or_insert_with(|| inflater(&self.coding, first, output()).ok_or(Skip::Compressed));
        let inflater = state.as_mut().map_err(|reason| *reason)?;
        if inflater.write_all(piece).and_then(|()| inflater.flush()).is_err() {
            let reason = if inflater.output().is_full { Skip::TooLarge } else { Skip::Compressed };
            *state = Err(reason);
            return Err(reason);
        }
        let bytes = std::mem::take(&mut inflater.output().bytes);
        self.expanded = self.expanded.saturating_add(bytes.len());
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use flate2::{Compression, write::GzEncoder};
    use proptest::prelude::*;
    use skillspy_testing::{pieces, seeded};

    fn decode(coding: &str, pieces: &[&[u8]]) -> Result<Vec<u8>, Skip> {
        let head =
            Head { headers: vec![("content-encoding".into(), coding.into())], ..Head::default() };
        let mut decoder = Decoder::of(&head, 1 << 16).unwrap();
        pieces
            .iter()
            .map(|piece| decoder.decode(piece))
            .collect::<Result<Vec<_>, _>>()
            .map(|parts| parts.concat())
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn a_bomb_and_an_unknown_coding_are_refused() {
        let zeroes = vec![0; 8 << 20];
        assert_eq!(decode("gzip", &[&gzip(&zeroes)]), Err(Skip::TooLarge));
        assert_eq!(
            decode("zstd", &[&zstd::encode_all(&zeroes[..], 1).unwrap()]),
            Err(Skip::TooLarge)
        );
        assert_eq!(decode("compress", &[b"x"]), Err(Skip::Compressed));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_body_is_whole_however_it_is_cut(body: Vec<u8>, cuts in prop::collection::vec(any::<usize>(), 0..6)) {
            prop_assert_eq!(&decode("GZIP", &pieces(&gzip(&body), &cuts)).unwrap(), &body);
            prop_assert_eq!(&decode("zstd", &pieces(&zstd::encode_all(&body[..], 1).unwrap(), &cuts)).unwrap(), &body);
        }

        #[test]
        fn noise_stays_within_the_limit(noise: Vec<u8>, coding in "gzip|deflate|br|zstd") {
            prop_assert!(decode(&coding, &[&noise]).map_or(0, |bytes| bytes.len()) <= 1 << 16);
        }
    }
}
