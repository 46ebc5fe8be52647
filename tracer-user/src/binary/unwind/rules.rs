//! Turns one of gimli's rows, which follow every register, into the rule that the walker applies.

use super::cfi::Bytes;
use crate::binary::elf::Elf;
use gimli::{
    CfaRule, Register, RegisterRule, UnwindContextStorage, UnwindExpression, UnwindSection,
    UnwindTableRow,
};
use stalltrace_common::rule::{Rule, RuleKind};
use stalltrace_common::unwind::Arch;

const RBX: Register = gimli::X86_64::RBX;
const RBP_PLUS: u8 = gimli::DW_OP_breg6.0;
const RSP_PLUS: u8 = gimli::DW_OP_breg7.0;
const DEREFERENCE: u8 = gimli::DW_OP_deref.0;
const PLUS: u8 = gimli::DW_OP_plus_uconst.0;

/// Where the caller's value of a register is.
#[derive(Clone, Copy)]
enum Saved {
    Unchanged,
    Undefined,
    At(i64),
    AtFramePointer,
    Elsewhere,
}

pub struct Rules<'a, S> {
    section: &'a S,
    arch: Arch,
    sp: Register,
    fp: Register,
    /// Whether rules are to say where `rbx` is, which makes them slower to apply.
    follows_bx: bool,
}

impl<'a, 'b, S: UnwindSection<Bytes<'b>>> Rules<'a, S> {
    pub fn new(elf: &Elf, section: &'a S) -> Self {
        let (sp, fp) = match elf.arch {
            Arch::X86_64 => (gimli::X86_64::RSP, gimli::X86_64::RBP),
            Arch::Arm64 => (gimli::AArch64::SP, gimli::AArch64::X29),
        };
        // The loader finds the frame of its lazy binding through `rbx`.
        let follows_bx = elf.soname().is_some_and(|name| name.starts_with("ld-linux-x86-64"));
        Rules { section, arch: elf.arch, sp, fp, follows_bx }
    }

    /// `ra` is the register of the return address. Whether that is signed does not matter, since the
    /// walker always strips it.
    pub fn of(
        &self,
        row: &UnwindTableRow<usize, impl UnwindContextStorage<usize>>,
        ra: Register,
    ) -> Rule {
        let ra_offset = match self.saved(row, ra) {
            Saved::Undefined => return Rule::ROOT,
            Saved::At(offset) if offset != 0 => offset,
            // Some arm64 assembly returns through another register, which no rule can name.
            Saved::Unchanged if self.arch == Arch::Arm64 && ra == gimli::AArch64::X30 => 0,
            _ => return Rule::UNSUPPORTED,
        };
        let Some((kind, cfa_offset)) = self.cfa(row.cfa()) else { return Rule::UNSUPPORTED };
        let fp_offset = match (self.saved(row, self.fp), kind) {
            (Saved::AtFramePointer, RuleKind::FpIndirect) => 0,
            (Saved::At(offset), _) if offset != 0 => offset,
            (Saved::Unchanged, kind) if kind != RuleKind::FpIndirect => 0,
            _ => Rule::FP_LOST,
        };
        let rule = Rule::new(kind, cfa_offset, fp_offset, ra_offset);
        match self.follows_bx.then(|| self.saved(row, RBX)) {
            Some(Saved::Unchanged) => rule.with_bx(0),
            Some(Saved::At(offset)) if offset != 0 => rule.with_bx(offset),
            _ => rule,
        }
    }

    fn saved(
        &self,
        row: &UnwindTableRow<usize, impl UnwindContextStorage<usize>>,
        register: Register,
    ) -> Saved {
        match row.registers().find(|(own, _)| *own == register).map(|(_, rule)| rule) {
            Some(RegisterRule::Offset(offset)) => Saved::At(*offset),
            None | Some(RegisterRule::SameValue) => Saved::Unchanged,
            Some(RegisterRule::Register(other)) if *other == register => Saved::Unchanged,
            Some(RegisterRule::Undefined) => Saved::Undefined,
            Some(RegisterRule::Expression(code)) if self.bytes(code) == Some(&[RBP_PLUS, 0]) => {
                Saved::AtFramePointer
            }
            Some(_) => Saved::Elsewhere,
        }
    }

    fn cfa(&self, cfa: &CfaRule<usize>) -> Option<(RuleKind, i64)> {
        match *cfa {
            CfaRule::RegisterAndOffset { register, offset } if register == self.sp => {
                Some((RuleKind::Sp, offset))
            }
            CfaRule::RegisterAndOffset { register, offset } if register == self.fp => {
                Some((RuleKind::Fp, offset))
            }
            _ if self.arch != Arch::X86_64 => None,
            CfaRule::RegisterAndOffset { register, offset } => {
                (register == RBX).then_some((RuleKind::Bx, offset))
            }
            CfaRule::Expression(code) => known_expression(self.bytes(&code)?),
        }
    }

    fn bytes(&self, expression: &UnwindExpression<usize>) -> Option<&'b [u8]> {
        Some(expression.get(self.section).ok()?.0.slice())
    }
}

/// The kind of rule that stands for an x86-64 expression of the CFA, with its offset.
fn known_expression(code: &[u8]) -> Option<(RuleKind, i64)> {
    match code {
        // rsp + 8 + ((rip & 15) >= N) << 3
        [RSP_PLUS, 8, 0x80, 0, 0x3f, 0x1a, literal @ 0x30..=0x3f, 0x2a, 0x33, 0x24, 0x22] => {
            Some((RuleKind::Plt, i64::from(literal - 0x30)))
        }
        [RBP_PLUS, offset @ .., DEREFERENCE] => Some((RuleKind::FpIndirect, whole_number(offset)?)),
        [RSP_PLUS, offset @ .., DEREFERENCE, PLUS, 8] => {
            Some((RuleKind::SpIndirect, whole_number(offset)?))
        }
        _ => None,
    }
}

/// The LEB128 number that takes up exactly these bytes.
fn whole_number(bytes: &[u8]) -> Option<i64> {
    let mut reader = Bytes::new(bytes, gimli::LittleEndian);
    gimli::Reader::read_sleb128(&mut reader).ok().filter(|_| reader.is_empty())
}
