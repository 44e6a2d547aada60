//! Whether the code that runs is the file's. Uprobes sit in files, and V8 copies code around.
//!
//! Each new isolate maps V8's builtins from the binary once more. Where it cannot open the binary it
//! copies them from memory, breakpoints included, and the next hit in that copy kills the process.

use super::{Binary, Mapping, Process};
use crate::v8::Memory;
use anyhow::Result;

pub(super) const BUILTINS: &str = "v8_Default_embedded_blob_code_";
/// The builtins start on a page, and no probe point is this early in them.
const SIGNATURE_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blindness {
    /// No uprobe can fire.
    TextCopied,
    /// Probes on builtins would not fire, and a Worker would copy them.
    BuiltinsCopied,
    /// A Worker would copy the probes on builtins.
    BinaryGone,
}

impl Blindness {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::TextCopied => {
                "Node runs from a copy of its code (--use-largepages), where no probe can fire: \
                 requests, owners and Math.random are not seen. Restart it without that flag"
            }
            Self::BuiltinsCopied => {
                "V8 runs its builtins from an anonymous copy, as it does when the node binary was \
                 deleted before it started: owners and Math.random are not seen. Restart the \
                 target from a binary that is on disk"
            }
            Self::BinaryGone => {
                "the node binary was deleted or replaced, and with probes on its builtins a new \
                 Worker would kill the target: owners and Math.random are not seen. Restart the \
                 target on the new binary"
            }
        }
    }
}

pub fn check(process: &Process, binary: &Binary) -> Result<Option<Blindness>> {
    let mappings = process.mappings()?;
    let Some(builtins) = binary.symbols.named(BUILTINS).map(|symbol| symbol.address) else {
        // No probe is on a builtin then.
        return Ok(None);
    };
    let loaded_at = builtins.wrapping_add(binary.bias);
    let original = mappings.iter().find(|mapping| mapping.contains(loaded_at));
    if original.is_none_or(|mapping| mapping.path != binary.mapping.path) {
        return Ok(Some(Blindness::TextCopied));
    }

    let signature = binary.elf.bytes(builtins, SIGNATURE_BYTES as u64).unwrap_or_default();
    let is_copy = |mapping: &Mapping| {
        let mut found = [0; SIGNATURE_BYTES];
        process.read(mapping.start, &mut found) && found[..] == signature
    };
    if mappings
        .iter()
        .any(|mapping| mapping.executable && mapping.path.is_none() && is_copy(mapping))
    {
        return Ok(Some(Blindness::BuiltinsCopied));
    }
    Ok(None)
}
