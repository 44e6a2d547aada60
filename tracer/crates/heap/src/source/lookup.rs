//! Finds a script's source map: in the script, or in a file of the target's.

use super::{
    ascii,
    files::Files,
    map::{Map, Names},
    original_paths::Base,
};
use crate::v8::scripts::{Lines, file_of};
use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use percent_encoding::percent_decode_str;
use std::{io::ErrorKind, path::Path};

/// A larger map or script is not read, which bounds the tracer's memory.
const MAX_BYTES: u64 = 64 << 20;
const MARK: &str = "//# sourceMappingURL=";
/// Only other comments may follow the one with the URL, and they are short.
const MAX_TRAILER_BYTES: usize = 512;

/// Where the `sourceMappingURL` comment starts, and its URL.
fn comment(text: &str) -> Option<(usize, &str)> {
    let at = memchr::memmem::rfind(text.as_bytes(), MARK.as_bytes())?;
    let rest = &text[at + MARK.len()..];
    let (url, trailer) = rest.split_once(['\r', '\n']).unwrap_or((rest, ""));
    let is_last = trailer.len() <= MAX_TRAILER_BYTES
        && trailer.lines().all(|line| line.trim().is_empty() || line.trim().starts_with("//"));
    // With a quote after it, the text is in a string: this is code that writes such a comment.
    (is_last && !url.contains(['"', '\'', '`'])).then_some((at, url.trim()))
}

pub fn without_comment(text: &str) -> &str {
    comment(text).map_or(text, |(at, _)| &text[..at])
}

fn inline(url: &str) -> Result<Vec<u8>, String> {
    let decoded = url.split_once(',').and_then(|(kind, data)| match kind.ends_with(";base64") {
        true => STANDARD_NO_PAD.decode(data.trim_end_matches('=')).ok(),
        false => Some(percent_decode_str(data).collect()),
    });
    decoded.ok_or_else(|| "its data URL is damaged".into())
}

/// `None` if the script names no map, and has none beside it. An error says why its map is of no use.
pub fn find(
    files: &dyn Files,
    file: &str,
    text: &str,
    lines: &Lines,
) -> Result<Option<(Map, Names)>, String> {
    let folder = Path::new(file).parent().unwrap_or(Path::new("/"));
    let url = comment(text).map(|(_, url)| url);
    let exists = &|path: &Path| files.is_file(path);
    if let Some(data) = url.filter(|url| url.starts_with("data:")) {
        return Map::parse(&inline(data)?, &Base { folder, exists }, lines).map(Some);
    }
    let beside = Path::new(&format!("{file}.map")).to_owned();
    let named = url.and_then(|url| match url.split_once("://") {
        None => Some(folder.join(&*percent_decode_str(url.split('?').next()?).decode_utf8_lossy())),
        Some(("file", _)) => Some(file_of(url).into()),
        // skillspy fetches nothing.
        Some(_) => None,
    });
    let path = named.unwrap_or(beside);
    let json = match files.read(&path, MAX_BYTES) {
        Ok(json) => json,
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.to_string()),
        Err(_) => return url.map_or(Ok(None), |_| Err("it is missing".into())),
    };
    let on_disk = files.read(Path::new(file), MAX_BYTES).ok();
    if on_disk.is_some_and(|bytes| ascii(&String::from_utf8_lossy(&bytes)).trim() != text.trim()) {
        return Err("the script on disk is not the one that runs".into());
    }
    Map::parse(&json, &Base { folder: path.parent().unwrap_or(folder), exists }, lines).map(Some)
}
