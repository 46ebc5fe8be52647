//! Runs the call frame instructions of one entry. It follows only the CFA, the frame pointer,
//! the return address and `rbx`, and runs a common entry's instructions once. gimli's rows follow
//! every register and take 1.8 times as long, which start-up would wait for. The tests compare
//! both, and `docs/unwinding.md` has the figures.

#[cfg(test)]
mod tests;

use super::Span;
use super::cfi::Bytes;
use gimli::{
    CallFrameInstruction as Step, CallFrameInstructionIter, CommonInformationEntry, Register,
    UnwindExpression, UnwindSection,
};
use stalltrace_common::rule::{Rule, RuleKind};
use stalltrace_common::unwind::Arch;
use std::ops::Range;

const MAX_REMEMBERED: usize = 64;
const MAX_SPANS_IN_ENTRY: usize = 1 << 20;

#[derive(Clone, Copy, Default)]
enum Cfa {
    #[default]
    Unknown,
    Register(Register),
    /// An expression that one kind of rule stands for, with that rule's offset.
    Known(RuleKind, i64),
}

/// Where the caller's value of a register is.
#[derive(Clone, Copy, Default, PartialEq)]
enum Saved {
    #[default]
    Unchanged,
    Undefined,
    At(i64),
    AtFramePointer,
    Elsewhere,
}

#[derive(Clone, Copy, Default)]
pub struct State {
    cfa: Cfa,
    cfa_offset: i64,
    fp: Saved,
    ra: Saved,
    bx: Saved,
}

/// What the entries of one file have in common.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub arch: Arch,
    /// Whether rules are to say where `rbx` is, which makes them slower to apply.
    pub follows_bx: bool,
}

pub struct Program<'a, S> {
    arch: Arch,
    follows_bx: bool,
    section: &'a S,
    sp: Register,
    fp: Register,
    ra: Register,
    code_factor: u64,
    data_factor: i64,
    initial: State,
    state: State,
    remembered: Vec<State>,
}

impl<'a, 'b, S: UnwindSection<Bytes<'b>>> Program<'a, S> {
    pub fn new(
        Dialect { arch, follows_bx }: Dialect,
        section: &'a S,
        cie: &CommonInformationEntry<Bytes<'b>>,
        initial: State,
    ) -> Self {
        let (sp, fp) = match arch {
            Arch::X86_64 => (gimli::X86_64::RSP, gimli::X86_64::RBP),
            Arch::Arm64 => (gimli::AArch64::SP, gimli::AArch64::X29),
        };
        let ra = cie.return_address_register();
        // Some arm64 assembly returns through another register, which no rule can name.
        let is_elsewhere = arch == Arch::Arm64 && ra != gimli::AArch64::X30;
        let ra_saved = if is_elsewhere && initial.ra == Saved::Unchanged {
            Saved::Elsewhere
        } else {
            initial.ra
        };
        Program {
            arch,
            follows_bx,
            section,
            sp,
            fp,
            ra,
            code_factor: cie.code_alignment_factor(),
            data_factor: cie.data_alignment_factor(),
            initial,
            state: State { ra: ra_saved, ..initial },
            remembered: Vec::new(),
        }
    }

    pub fn initial_state(
        mut self,
        mut steps: CallFrameInstructionIter<'_, Bytes<'b>>,
    ) -> Option<State> {
        while let Some(step) = steps.next().ok()? {
            self.apply(step)?;
        }
        Some(self.state)
    }

    /// Covers all of `range`: what follows a damaged instruction is unsupported.
    pub fn run(
        mut self,
        mut steps: CallFrameInstructionIter<'_, Bytes<'b>>,
        range: &Range<u64>,
        spans: &mut Vec<Span>,
    ) {
        let (mut at, first) = (range.start, spans.len());
        while at < range.end {
            let (rule, end) = match self.next_row(&mut steps, at) {
                Some(end) if spans.len() - first < MAX_SPANS_IN_ENTRY => {
                    (self.rule(), end.min(range.end))
                }
                _ => (Rule::UNSUPPORTED, range.end),
            };
            match spans[first..].last_mut() {
                Some(last) if last.rule == rule => last.end = end,
                _ if end > at => spans.push(Span::new(at..end, rule)),
                _ => {}
            }
            at = end;
        }
    }

    /// Applies instructions until one moves on, and returns where it moves to.
    fn next_row(
        &mut self,
        steps: &mut CallFrameInstructionIter<'_, Bytes<'b>>,
        at: u64,
    ) -> Option<u64> {
        loop {
            match steps.next().ok()? {
                None => return Some(u64::MAX),
                Some(Step::SetLoc { address }) => return (address >= at).then_some(address),
                Some(Step::AdvanceLoc { delta }) => {
                    return at.checked_add(u64::from(delta).checked_mul(self.code_factor)?);
                }
                Some(step) => self.apply(step)?,
            }
        }
    }

    fn apply(&mut self, step: Step<usize>) -> Option<()> {
        let factor = self.data_factor;
        let state = &mut self.state;
        match step {
            Step::DefCfa { register, offset } => {
                (state.cfa, state.cfa_offset) = (Cfa::Register(register), offset as i64);
            }
            Step::DefCfaSf { register, factored_offset } => {
                state.cfa = Cfa::Register(register);
                state.cfa_offset = factored_offset.checked_mul(factor)?;
            }
            Step::DefCfaRegister { register } => state.cfa = Cfa::Register(register),
            Step::DefCfaOffset { offset } => state.cfa_offset = offset as i64,
            Step::DefCfaOffsetSf { factored_offset } => {
                state.cfa_offset = factored_offset.checked_mul(factor)?;
            }
            Step::DefCfaExpression { expression } => {
                self.state.cfa = self.cfa_expression(expression).unwrap_or_default();
            }
            Step::Undefined { register } => self.save(register, Saved::Undefined),
            Step::SameValue { register } => self.save(register, Saved::Unchanged),
            Step::Offset { register, factored_offset } => {
                self.save(register, Saved::At((factored_offset as i64).checked_mul(factor)?));
            }
            Step::OffsetExtendedSf { register, factored_offset } => {
                self.save(register, Saved::At(factored_offset.checked_mul(factor)?));
            }
            Step::Expression { register, expression } => {
                let is_at_fp = self.bytes(expression)? == [RBP_PLUS, 0];
                self.save(
                    register,
                    if is_at_fp { Saved::AtFramePointer } else { Saved::Elsewhere },
                );
            }
            Step::Register { dest_register: register, src_register } => {
                self.save(
                    register,
                    if register == src_register { Saved::Unchanged } else { Saved::Elsewhere },
                );
            }
            Step::ValOffset { register, .. }
            | Step::ValOffsetSf { register, .. }
            | Step::ValExpression { register, .. } => self.save(register, Saved::Elsewhere),
            Step::Restore { register } if register == self.fp => state.fp = self.initial.fp,
            Step::Restore { register } if register == self.ra => state.ra = self.initial.ra,
            Step::Restore { register } => self.save(register, self.initial.bx),
            Step::RememberState if self.remembered.len() == MAX_REMEMBERED => return None,
            Step::RememberState => self.remembered.push(*state),
            Step::RestoreState => *state = self.remembered.pop()?,
            // That includes whether the return address is signed: the walker always strips it.
            _ => {}
        }
        Some(())
    }

    fn save(&mut self, register: Register, saved: Saved) {
        if register == self.fp {
            self.state.fp = saved;
        } else if register == self.ra {
            self.state.ra = saved;
        } else if register == RBX {
            self.state.bx = saved;
        }
    }

    fn bytes(&self, expression: UnwindExpression<usize>) -> Option<&'b [u8]> {
        Some(expression.get(self.section).ok()?.0.slice())
    }

    fn cfa_expression(&self, expression: UnwindExpression<usize>) -> Option<Cfa> {
        (self.arch == Arch::X86_64).then_some(())?;
        let (kind, offset) = match self.bytes(expression)? {
            // rsp + 8 + ((rip & 15) >= N) << 3
            [RSP_PLUS, 8, 0x80, 0, 0x3f, 0x1a, literal @ 0x30..=0x3f, 0x2a, 0x33, 0x24, 0x22] => {
                (RuleKind::Plt, i64::from(literal - 0x30))
            }
            [RBP_PLUS, offset @ .., DEREFERENCE] => (RuleKind::FpIndirect, whole_number(offset)?),
            [RSP_PLUS, offset @ .., DEREFERENCE, PLUS, 8] => {
                (RuleKind::SpIndirect, whole_number(offset)?)
            }
            _ => return None,
        };
        Some(Cfa::Known(kind, offset))
    }

    fn rule(&self) -> Rule {
        let state = &self.state;
        let ra_offset = match state.ra {
            Saved::Undefined => return Rule::ROOT,
            Saved::At(offset) if offset != 0 => offset,
            Saved::Unchanged if self.arch == Arch::Arm64 => 0,
            _ => return Rule::UNSUPPORTED,
        };
        let (kind, cfa_offset) = match state.cfa {
            Cfa::Register(register) if register == self.sp => (RuleKind::Sp, state.cfa_offset),
            Cfa::Register(register) if register == self.fp => (RuleKind::Fp, state.cfa_offset),
            Cfa::Register(RBX) if self.arch == Arch::X86_64 => (RuleKind::Bx, state.cfa_offset),
            Cfa::Known(kind, offset) => (kind, offset),
            _ => return Rule::UNSUPPORTED,
        };
        let fp_offset = match (state.fp, kind) {
            (Saved::AtFramePointer, RuleKind::FpIndirect) => 0,
            (Saved::At(offset), _) if offset != 0 => offset,
            (Saved::Unchanged, kind) if kind != RuleKind::FpIndirect => 0,
            _ => Rule::FP_LOST,
        };
        let rule = Rule::new(kind, cfa_offset, fp_offset, ra_offset);
        match state.bx {
            Saved::Unchanged if self.follows_bx => rule.with_bx(0),
            Saved::At(offset) if self.follows_bx && offset != 0 => rule.with_bx(offset),
            _ => rule,
        }
    }
}

const RBX: Register = gimli::X86_64::RBX;
const RBP_PLUS: u8 = gimli::DW_OP_breg6.0;
const RSP_PLUS: u8 = gimli::DW_OP_breg7.0;
const DEREFERENCE: u8 = gimli::DW_OP_deref.0;
const PLUS: u8 = gimli::DW_OP_plus_uconst.0;

/// The LEB128 number that takes up exactly these bytes.
fn whole_number(bytes: &[u8]) -> Option<i64> {
    let mut reader = Bytes::new(bytes, gimli::LittleEndian);
    gimli::Reader::read_sleb128(&mut reader).ok().filter(|_| reader.is_empty())
}
