//! arm64, with the AAPCS64 calling convention.

pub mod code;
mod instruction;
pub mod processor;
#[cfg(target_arch = "aarch64")]
pub mod trap_sites;

pub const NAME: &str = "arm64";
pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_AARCH64;
/// The length that the kernel expects of a hardware breakpoint.
pub const BREAKPOINT_BYTES: u64 = 4;

pub static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/aarch64.bpf.o");
pub static OBJECT_WITHOUT_LOOP_HELPER: &[u8] =
    aya::include_bytes_aligned!("../../../bpf/aarch64-no-loop-helper.bpf.o");
