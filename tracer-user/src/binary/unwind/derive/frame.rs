//! What is known of a stack frame at one instruction. Offsets are in bytes from the CFA.

use crate::binary::code::{Abi, Effect, Flow, Instruction, Register};
use stalltrace_common::rule::{Rule, RuleKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Content {
    /// What the caller left in the register.
    Callers,
    Stack(i64),
    Other,
}

/// A register whose value the caller needs back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Kept {
    content: Content,
    saved_at: Option<i64>,
}

impl Kept {
    const UNTOUCHED: Kept = Kept { content: Content::Callers, saved_at: None };

    /// As a rule holds it.
    fn offset(self) -> Option<i64> {
        self.saved_at.or((self.content == Content::Callers).then_some(0))
    }

    fn meet(self, other: Kept) -> Kept {
        Kept {
            content: if self.content == other.content { self.content } else { Content::Other },
            saved_at: self.saved_at.filter(|_| self.saved_at == other.saved_at),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// `None` after `alloca` or an alignment.
    sp: Option<i64>,
    fp: Kept,
    ra: Kept,
    after_system_call: bool,
}

impl Frame {
    pub fn at_entry(abi: &Abi) -> Frame {
        let (sp, ra) = match abi.link {
            Some(_) => (0, Kept::UNTOUCHED),
            None => (-8, Kept { content: Content::Other, saved_at: Some(-8) }),
        };
        Frame { sp: Some(sp), fp: Kept::UNTOUCHED, ra, after_system_call: false }
    }

    /// Whether the stack is as a return or a tail call needs it, if that is known.
    pub fn is_balanced(&self, abi: &Abi) -> Option<bool> {
        self.sp.map(|sp| Some(sp) == Frame::at_entry(abi).sp)
    }

    fn place(&self, base: Option<Register>, offset: i64, abi: &Abi) -> Option<i64> {
        let base = match (base?, self.fp.content) {
            (register, _) if register == abi.sp => self.sp?,
            (register, Content::Stack(fp)) if register == abi.fp => fp,
            _ => return None,
        };
        base.checked_add(offset).filter(|place| place.unsigned_abs() < 1 << 32)
    }

    fn kept(&mut self, register: Register, abi: &Abi) -> Option<&mut Kept> {
        if register == abi.fp {
            Some(&mut self.fp)
        } else {
            (Some(register) == abi.link).then_some(&mut self.ra)
        }
    }

    fn set(&mut self, register: Register, place: Option<i64>, abi: &Abi) {
        if register == abi.sp {
            self.sp = place;
        } else if let Some(kept) = self.kept(register, abi) {
            kept.content = place.map_or(Content::Other, Content::Stack);
        }
    }

    pub fn after(mut self, instruction: &Instruction, abi: &Abi) -> Frame {
        for effect in instruction.effects() {
            match effect {
                Effect::Set { to, from, plus } => self.set(to, self.place(from, plus, abi), abi),
                Effect::Store { from, base, offset } => {
                    let place = self.place(Some(base), offset, abi);
                    if let Some(kept) =
                        self.kept(from, abi).filter(|kept| **kept == Kept::UNTOUCHED)
                    {
                        kept.saved_at = place;
                    }
                }
                Effect::Load { to, base, offset } => {
                    let place = self.place(base, offset, abi);
                    match self.kept(to, abi) {
                        Some(kept) if place.is_some() && kept.saved_at == place => {
                            *kept = Kept::UNTOUCHED
                        }
                        _ => self.set(to, None, abi),
                    }
                }
            }
        }
        let is_call = matches!(instruction.flow, Flow::Call(_));
        let lost = instruction.clobbers | if is_call { abi.scratch } else { 0 };
        for register in [abi.sp, abi.fp].into_iter().chain(abi.link).filter(|r| lost & 1 << r != 0)
        {
            self.set(register, None, abi);
        }
        self.after_system_call |= instruction.flow == Flow::SystemCall;
        self
    }

    /// What holds on both paths. `None` if no correct function could have both.
    pub fn meet(self, other: Frame) -> Option<Frame> {
        let met = Frame {
            sp: self.sp.filter(|_| self.sp == other.sp),
            fp: self.fp.meet(other.fp),
            ra: self.ra.meet(other.ra),
            after_system_call: self.after_system_call && other.after_system_call,
        };
        let heights_differ = self.sp.zip(other.sp).is_some_and(|(mine, theirs)| mine != theirs);
        (!heights_differ || matches!(met.fp.content, Content::Stack(_))).then_some(met)
    }

    /// The rule at `instruction`, which for a call also holds while the callee runs.
    pub fn rule(&self, instruction: &Instruction, abi: &Abi) -> Rule {
        let is_call = matches!(instruction.flow, Flow::Call(_));
        let ra_offset = if is_call { self.ra.saved_at } else { self.ra.offset() };
        // Only the new thread of a `clone` gives these up without saving them.
        let is_given_up = self.sp.is_some() && (ra_offset.is_none() || self.fp.offset().is_none());
        if self.after_system_call && is_call && is_given_up {
            return Rule::ROOT;
        }
        let (kind, place) = match (self.sp, self.fp.content) {
            (Some(sp), _) if Some(sp) <= Frame::at_entry(abi).sp => (RuleKind::Sp, sp),
            (None, Content::Stack(fp)) => (RuleKind::Fp, fp),
            _ => return Rule::GAP,
        };
        let fp_offset = self.fp.offset().unwrap_or(Rule::FP_LOST);
        ra_offset.map_or(Rule::GAP, |ra_offset| Rule::new(kind, -place, fp_offset, ra_offset))
    }
}
