//! One decoded instruction, and what it does to the general registers.

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{self, InstDecoder, Opcode, Operand, SIMDSizeCode, SizeCode};

pub const INSTRUCTION_BYTES: u64 = 4;
/// As a base address this number is the stack pointer, and in most other places it is zero.
pub const SP: u16 = 31;
pub const FP: u16 = 29;
pub const LINK: u16 = 30;
/// `adrp` drops these bits of its own address, whatever the size of a page.
const ADRP_MASK: u64 = 0xfff;

/// The decoder gives an alias as what it stands for: `mov` as `ORR` or `ADD`, and `cmp` as `SUBS`.
#[derive(Clone, Copy)]
pub struct Instruction {
    pub address: u64,
    pub opcode: Opcode,
    pub operands: [Operand; 4],
}

/// A register that is filled from a constant offset of another.
#[derive(Clone, Copy)]
pub struct Load {
    pub target: u16,
    pub is_vector: bool,
    pub base: u16,
    pub offset: i64,
}

/// The number of a general register that is not the zero register.
pub fn general(operand: Operand) -> Option<u16> {
    match operand {
        Operand::Register(_, number) if number != SP => Some(number),
        Operand::RegisterOrSP(_, number) => Some(number),
        _ => None,
    }
}

/// The size of a register operand.
pub fn bytes_of(operand: Operand) -> Option<usize> {
    Some(match operand {
        Operand::Register(size, _) | Operand::RegisterOrSP(size, _) => match size {
            SizeCode::W => 4,
            SizeCode::X => 8,
        },
        Operand::SIMDRegister(size, _) => match size {
            SIMDSizeCode::B => 1,
            SIMDSizeCode::H => 2,
            SIMDSizeCode::S => 4,
            SIMDSizeCode::D => 8,
            SIMDSizeCode::Q => 16,
        },
        _ => return None,
    })
}

pub fn immediate(operand: Operand) -> Option<u64> {
    match operand {
        Operand::Immediate(value) => Some(value.into()),
        Operand::Imm64(value) => Some(value),
        Operand::Imm16(value) => Some(value.into()),
        Operand::ImmShift(value, shift) => u64::from(value).checked_shl(shift.into()),
        _ => None,
    }
}

impl Instruction {
    pub fn decode(address: u64, bytes: &[u8]) -> Option<Self> {
        let a64::Instruction { opcode, operands } =
            InstDecoder::default().decode(&mut U8Reader::new(bytes)).ok()?;
        Some(Self { address, opcode, operands })
    }

    pub fn is_branch(&self) -> bool {
        use Opcode::*;
        matches!(self.opcode, B | BL | Bcc(_) | CBZ | CBNZ | TBZ | TBNZ | BR | BLR | RET)
    }

    /// Whether the kernel simulates it under a uprobe. It single-steps all others.
    pub fn is_simulated(&self) -> bool {
        self.is_branch() || matches!(self.opcode, Opcode::ADR | Opcode::ADRP)
    }

    /// The address that it names relative to its own.
    pub fn relative_target(&self) -> Option<u64> {
        let base =
            if self.opcode == Opcode::ADRP { self.address & !ADRP_MASK } else { self.address };
        self.operands.iter().find_map(|operand| match operand {
            Operand::PCOffset(offset) => Some(base.wrapping_add_signed(*offset)),
            _ => None,
        })
    }

    /// Whether it has no effect that a probe could see: `nop`, `bti`, or the signing of x30.
    pub fn is_hint(&self) -> bool {
        matches!(self.opcode, Opcode::HINT | Opcode::PACIASP | Opcode::AUTIASP)
    }

    pub fn is_store(&self) -> bool {
        use Opcode::*;
        matches!(self.opcode, STR | STUR | STP | STRB | STURB | STRH | STURH | STLR | STLRB | STLRH)
    }

    /// The general registers that it may change. The decoder does not list them, so an instruction that is
    /// not named here counts as changing each register among its operands.
    pub fn written(&self) -> impl Iterator<Item = u16> {
        use Opcode::*;
        let count = match self.opcode {
            _ if self.is_store() || self.is_branch() || matches!(self.opcode, CCMP | CCMN) => 0,
            ADD | ADDS | SUB | SUBS | AND | ANDS | ORR | EOR | UBFM | SBFM | CSEL | CSINC
            | MADD => 1,
            _ => self.operands.len(),
        };
        let bases = self.operands.into_iter().filter_map(|operand| match operand {
            Operand::RegPreIndex(base, _, true)
            | Operand::RegPostIndex(base, _)
            | Operand::RegPostIndexReg(base, _) => Some(base),
            _ => None,
        });
        let link = matches!(self.opcode, BL | BLR).then_some(LINK);
        self.operands.into_iter().take(count).filter_map(general).chain(bases).chain(link)
    }

    pub fn writes_any(&self, registers: &[u16]) -> bool {
        self.written().any(|register| registers.contains(&register))
    }

    /// The whole words or vectors that it loads.
    pub fn loads(&self) -> Vec<Load> {
        let (targets, place) = match self.opcode {
            Opcode::LDR | Opcode::LDUR => (&self.operands[..1], self.operands[1]),
            Opcode::LDP => (&self.operands[..2], self.operands[2]),
            _ => return Vec::new(),
        };
        let Operand::RegPreIndex(base, offset, _) = place else { return Vec::new() };
        let loads = targets.iter().zip(0..).filter_map(|(&operand, index)| {
            let offset = i64::from(offset) + index * bytes_of(operand).filter(|&n| n >= 8)? as i64;
            match operand {
                Operand::Register(_, target) => {
                    Some(Load { target, is_vector: false, base, offset })
                }
                Operand::SIMDRegister(_, target) => {
                    Some(Load { target, is_vector: true, base, offset })
                }
                _ => None,
            }
        });
        loads.collect()
    }
}
