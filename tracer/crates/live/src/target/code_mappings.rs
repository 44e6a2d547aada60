//! Whether the code that runs is the file's. Uprobes sit in files, and V8 copies code around.
//!
//! A new isolate may map V8's builtins from the binary once more. Where V8 cannot open the binary, or
//! takes it for another file, it copies them from memory, breakpoints included. The next hit in that
//! copy kills the process.

use super::{Binary, Mapping, Process, builtins, presence::Presence};
use anyhow::Result;
use skillspy_event::gaps::GapCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blindness {
    /// No uprobe can fire.
    TextCopied,
    /// Probes on builtins would not fire, and a Worker would copy them.
    BuiltinsCopied,
    /// A Worker would copy the probes on builtins.
    BinaryGone,
    /// A Worker would copy them, since the target cannot open its binary again.
    OutOfReach,
    /// A Worker would copy them, since the binary's path and its mapping differ in device or inode.
    Overlay,
}

impl Blindness {
    pub fn code(self) -> GapCode {
        if self == Self::TextCopied {
            GapCode::MissingWireProbes
        } else {
            GapCode::MissingOwnerProbes
        }
    }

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
            Self::OutOfReach => {
                "the target cannot open its own binary or /proc/self/maps, and with probes on V8's \
                 builtins a new Worker would kill it: owners and Math.random are not seen. Let \
                 its user read the node binary, and mount /proc in its root"
            }
            Self::Overlay => {
                "the node binary is on a filesystem, such as overlayfs or btrfs, where V8 copies \
                 its builtins, and with probes on them a new Worker would kill the target: owners \
                 and accesses to Maps are not seen, and Math.random is seen only through a debug \
                 register. Run Node from a volume on ext4, XFS or tmpfs, or use Linux 6.8 or later \
                 with all layers on one filesystem"
            }
        }
    }
}

pub fn check(
    process: &Process,
    binary: &Binary,
    presence: &mut Presence,
) -> Result<Option<Blindness>> {
    let mappings = process.mappings()?;
    let Some(code) = binary.symbols.named(builtins::CODE).map(|symbol| symbol.address) else {
        // No probe is on a builtin then.
        return Ok(presence.is_gone().then_some(Blindness::BinaryGone));
    };
    let original = mappings.iter().find(|mapping| mapping.contains(code.wrapping_add(binary.bias)));
    let Some(original) = original.filter(|mapping| mapping.path == binary.mapping.path) else {
        return Ok(Some(Blindness::TextCopied));
    };
    let is_copy = |mapping: &Mapping| {
        mapping.executable
            && mapping.path.is_none()
            && builtins::start_at(process, binary, mapping.start)
    };
    let is_gone = presence.is_gone();
    let causes = [
        (!is_gone && !presence.is_known_as(original), Blindness::Overlay),
        (!is_gone && !presence.is_in_reach(), Blindness::OutOfReach),
        (mappings.iter().any(is_copy), Blindness::BuiltinsCopied),
        (is_gone, Blindness::BinaryGone),
    ];
    Ok(causes.into_iter().find_map(|(holds, cause)| holds.then_some(cause)))
}
