//! Finds the offsets of a few fields of the running kernel, in the types that it publishes as BTF.
//!
//! The format is in the kernel's `Documentation/bpf/btf.rst`. aya parses it too, but does not give out
//! the members of a struct.

use rustix::time::{ClockId, clock_getres};
use skillspy_abi::Kernel;
use std::{fs, sync::LazyLock};

const MAGIC: [u8; 2] = 0xeb9f_u16.to_ne_bytes();
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPE_BYTES: usize = 12;
const MEMBER_BYTES: usize = 12;
/// Structs and unions with no name are entered this deep.
const MAX_DEPTH: usize = 4;

/// All zeroes if the kernel has no BTF, or lacks one of the fields.
pub static KERNEL: LazyLock<Kernel> = LazyLock::new(|| {
    let bytes = fs::read("/sys/kernel/btf/vmlinux").unwrap_or_default();
    Types::parse(&bytes).and_then(|types| types.kernel()).unwrap_or_else(bytemuck::Zeroable::zeroed)
});

struct Types<'a> {
    types: &'a [u8],
    names: &'a [u8],
    /// Where each type starts. Types are numbered from 1.
    starts: Vec<usize>,
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// A type's kind, and how many members, values or parameters follow it.
fn kind_and_count(types: &[u8], start: usize) -> Option<(u32, usize)> {
    let info = word(types, start + 4)?;
    Some((info >> 24 & 0x1f, info as u16 as usize))
}

impl<'a> Types<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let body = bytes.starts_with(&MAGIC).then(|| bytes.get(word(bytes, 4)? as usize..))??;
        let section =
            |at| body.get(word(bytes, at)? as usize..)?.get(..word(bytes, at + 4)? as usize);
        let (types, names) = (section(8)?, section(16)?);
        let (mut starts, mut at) = (Vec::new(), 0);
        while let Some((kind, count)) = kind_and_count(types, at) {
            starts.push(at);
            at += TYPE_BYTES
                + match kind {
                    2 | 7..=12 | 16 | 18 => 0,
                    1 | 14 | 17 => 4,
                    3 => 12,
                    6 | 13 => 8 * count,
                    STRUCT | UNION | 15 | 19 => 12 * count,
                    // The size of a newer kind is not known, so nothing after it can be found.
                    _ => break,
                };
        }
        Some(Self { types, names, starts })
    }

    /// Whether the type or the member that starts here has this name.
    fn is_named(&self, at: usize, name: &str) -> bool {
        let rest = word(self.types, at).and_then(|start| self.names.get(start as usize..));
        rest.and_then(|rest| rest.strip_prefix(name.as_bytes())?.first()) == Some(&0)
    }

    /// The offset in bytes of a member, and the start of its type.
    fn member(&self, start: usize, name: &str, depth: usize) -> Option<(u64, usize)> {
        let (STRUCT | UNION, count) = kind_and_count(self.types, start)? else { return None };
        (0..count).map(|index| start + TYPE_BYTES + index * MEMBER_BYTES).find_map(|at| {
            let inner = *self.starts.get((word(self.types, at + 4)? as usize).checked_sub(1)?)?;
            // The top byte may hold the width of a bit field.
            let offset = u64::from(word(self.types, at + 8)? & 0xff_ffff) / 8;
            if self.is_named(at, name) {
                return Some((offset, inner));
            }
            let is_entered = self.is_named(at, "") && depth < MAX_DEPTH;
            let (further, found) = is_entered.then(|| self.member(inner, name, depth + 1))??;
            Some((offset + further, found))
        })
    }

    /// `path` is a struct's name and then members, such as `task_struct.files`.
    fn offset(&self, path: &str) -> Option<u64> {
        let (name, members) = path.split_once('.')?;
        let mut named = self.starts.iter().filter(|&&start| self.is_named(start, name));
        named.find_map(|&start| {
            let end = members.split('.').try_fold((0, start), |(offset, start), member| {
                self.member(start, member, 0).map(|(further, inner)| (offset + further, inner))
            });
            end.map(|(offset, _)| offset)
        })
    }

    fn kernel(&self) -> Option<Kernel> {
        Some(Kernel {
            // The coarse clock moves once a jiffy.
            jiffy_ns: clock_getres(ClockId::MonotonicCoarse).tv_nsec as u64,
            task_files: self.offset("task_struct.files")?,
            files_table: self.offset("files_struct.fdt")?,
            table_files: self.offset("fdtable.fd")?,
            file_socket: self.offset("file.private_data")?,
            socket_file: self.offset("socket.file")?,
            socket_sock: self.offset("socket.sk")?,
            sock_protocol: self.offset("sock.sk_protocol")?,
            sock_received: self.offset("inet_connection_sock.icsk_ack.lrcvtime")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    /// `struct outer { int first; union { int inner; }; }`, with the union at byte 16.
    fn sample() -> Vec<u8> {
        let names = b"\0outer\0first\0inner\0";
        let int = [0, 1 << 24, 4, 32];
        let union = [0, UNION << 24 | 1, 4, 13, 1, 0];
        let outer = [1, STRUCT << 24 | 2, 24, 7, 1, 64, 0, 2, 128];
        let types = [&int[..], &union, &outer].concat();
        let length = 4 * types.len() as u32;
        let head = [0xeb9f, 24, 0, length, length, names.len() as u32];
        [bytemuck::cast_slice(&head), bytemuck::cast_slice(&types), &names[..]].concat()
    }

    #[test]
    fn a_member_is_found_also_in_a_union_with_no_name() {
        let bytes = sample();
        let types = Types::parse(&bytes).unwrap();
        let offsets = ["outer.first", "outer.inner", "outer.in", "other.first"];
        assert_eq!(offsets.map(|path| types.offset(path)), [Some(8), Some(16), None, None]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn damage_never_gives_an_offset_past_the_format(at: prop::sample::Index, byte: u8) {
            let mut bytes = sample();
            *at.get_mut(&mut bytes) = byte;
            let offset = Types::parse(&bytes).and_then(|types| types.offset("outer.inner"));
            prop_assert!(offset < Some(1 << 24));
        }
    }
}
