//! x86-64, with the System V calling convention.

pub mod code;
pub mod processor;
pub mod trap_sites;

pub const NAME: &str = "x86-64";
pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_X86_64;
/// The length that the kernel expects of a hardware breakpoint.
pub const BREAKPOINT_BYTES: u64 = 8;

pub static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/x86_64.bpf.o");
pub static OBJECT_WITHOUT_LOOP_HELPER: &[u8] =
    aya::include_bytes_aligned!("../../../bpf/x86_64-no-loop-helper.bpf.o");
