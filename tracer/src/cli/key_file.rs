//! The file of `--fingerprint-key`, which makes fingerprints the same in every recording.

use crate::live::destination::{Destination, hand_over};
use anyhow::{Context, Result, anyhow, ensure};
use skillspy_event::fingerprint::Fingerprinter;
use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::Path,
};

/// A shorter key could be guessed, and with it the credentials that are guessable.
const MIN_BYTES: usize = 32;
const MAX_BYTES: u64 = 4096;
const BOM: &[u8] = b"\xef\xbb\xbf";

fn parse(content: &[u8]) -> Result<Fingerprinter> {
    ensure!(
        content.len() as u64 <= MAX_BYTES,
        "it is longer than {MAX_BYTES} bytes, so it is no key. Check the path"
    );
    // An editor, or a secret store, may change these and nothing else.
    let mut secret = content.strip_prefix(BOM).unwrap_or(content).trim_ascii().to_vec();
    if secret.iter().all(u8::is_ascii_hexdigit) {
        secret.make_ascii_lowercase();
    }
    // Random bytes may begin or end like white space.
    let length =
        if content.is_ascii() || content.starts_with(BOM) { secret.len() } else { content.len() };
    ensure!(
        length >= MIN_BYTES,
        "it is too short: it has {length} bytes, and a key needs {MIN_BYTES}. Make one with `openssl rand -hex 32`"
    );
    Ok(Fingerprinter::from_secret(&secret))
}

pub fn read(path: &Path) -> Result<Fingerprinter> {
    let mut content = Vec::new();
    let result =
        File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut content));
    result
        .map_err(|error| {
            anyhow!(
                "{error}. Give the file that the traces were made with, and check who may read it"
            )
        })
        .and_then(|_| parse(&content))
        .with_context(|| format!("cannot use the fingerprint key {}", path.display()))
}

/// The file takes its name only once it is whole, and of two tracers that start together one wins.
fn create(path: &Path) -> Result<()> {
    let destination = Destination::of(path)?;
    let mut draft = destination.draft()?;
    writeln!(draft, "{}", Fingerprinter::new_secret()?)?;
    draft.as_file().sync_all()?;
    hand_over(draft.as_file(), None);
    match destination.create_from(draft) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn read_or_create(path: &Path) -> Result<Fingerprinter> {
    if fs::symlink_metadata(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
        create(path).map_err(|error| {
            anyhow!(
                "cannot create the fingerprint key {}: {error}. Give a path in a writable folder",
                path.display()
            )
        })?;
    }
    read(path)
}

#[test]
fn a_key_is_the_same_as_an_editor_saves_it_and_a_short_one_is_refused() {
    let label = |content: &str| parse(content.as_bytes()).map(|key| key.label("cred", "token"));
    let hex = "0123456789abcdef".repeat(4);
    assert_eq!(
        label(&format!("\u{feff}{}\r\n", hex.to_uppercase())).unwrap(),
        label(&hex).unwrap()
    );
    assert_ne!(label(&hex[1..]).unwrap(), label(&hex).unwrap());
    for bad in ["", &format!("{}\n", &hex[..31]), &" ".repeat(64), &hex.repeat(65)] {
        assert!(label(bad).is_err(), "{bad:?}");
    }
}
