//! The step from a frame to its caller's. The kernel walker and userspace both run this code.

use crate::rule::{Rule, RuleKind};
use bytemuck::{Pod, Zeroable};

/// The deepest user stack that is kept whole.
pub const MAX_USER_FRAMES: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Arm64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    /// 0 once it is unknown.
    pub fp: u64,
    /// The link register on arm64, and `rbx` on x86-64; 0 once it is unknown.
    pub extra: u64,
    /// 1 if `pc` is a return address, 0 if the thread was interrupted there.
    pub returned: u64,
}

impl Registers {
    /// An address inside the instruction that the frame is running. A return address may
    /// already lie in the next function.
    #[inline(always)]
    pub const fn code_address(&self) -> u64 {
        self.pc.wrapping_sub(self.returned)
    }
}

/// Every way in which a walk can end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum End {
    Root = 1,
    TooDeep,
    /// The address is in no mapping that the walker knows.
    UnknownCode,
    NoTable,
    UnsupportedRule,
    UnreadableStack,
    /// A step led downward or to address 0, as on a fiber or a stack being switched.
    BrokenChain,
}

impl End {
    pub fn from_code(code: u8) -> Option<End> {
        use End::*;
        [Root, TooDeep, UnknownCode, NoTable, UnsupportedRule, UnreadableStack, BrokenChain]
            .into_iter()
            .find(|end| *end as u8 == code)
    }

    /// Why the stack is incomplete, if it is.
    pub fn reason(self) -> Option<&'static str> {
        match self {
            End::Root => None,
            End::TooDeep => Some("too deep"),
            End::UnknownCode => Some("unknown code"),
            End::NoTable => Some("no unwind table"),
            End::UnsupportedRule => Some("unsupported unwind rule"),
            End::UnreadableStack => Some("unreadable stack"),
            End::BrokenChain => Some("broken frame chain"),
        }
    }
}

/// The words of a thread's stack.
pub trait Memory {
    fn word(&mut self, address: u64) -> Option<u64>;
}

/// Signed return addresses keep their signature above the 48 address bits.
const ARM64_ADDRESS_MASK: u64 = (1 << 48) - 1;

/// Where a signal frame keeps each register, from the trampoline's `sp`.
struct SignalFrame {
    pc: u64,
    sp: u64,
    fp: u64,
    extra: u64,
}

const X86_64_SIGNAL: SignalFrame = SignalFrame { pc: 168, sp: 160, fp: 120, extra: 128 };
const ARM64_SIGNAL: SignalFrame = SignalFrame { pc: 568, sp: 560, fp: 544, extra: 552 };

#[inline(always)]
fn read(memory: &mut impl Memory, base: u64, offset: i64) -> Result<u64, End> {
    memory.word(base.wrapping_add_signed(offset)).ok_or(End::UnreadableStack)
}

/// The registers of the frame that called the one in `frame`.
#[inline(always)]
pub fn step(
    arch: Arch,
    rule: Rule,
    frame: &Registers,
    memory: &mut impl Memory,
) -> Result<Registers, End> {
    let (mut fp_offset, mut ra_offset) = (rule.fp_offset(), rule.ra_offset());
    let mut fp = frame.fp;
    let cfa = if rule.is(RuleKind::Sp) {
        frame.sp.wrapping_add_signed(rule.cfa_offset())
    } else if rule.is(RuleKind::Fp) {
        frame.fp.wrapping_add_signed(rule.cfa_offset())
    } else if rule.is(RuleKind::Root) {
        return Err(End::Root);
    } else if rule.is(RuleKind::FramePointer) {
        (fp_offset, ra_offset) = (-16, -8);
        frame.fp.wrapping_add(16)
    } else if rule.is(RuleKind::Plt) {
        let pushed = (frame.pc & 15) as i64 >= rule.cfa_offset();
        frame.sp.wrapping_add(if pushed { 16 } else { 8 })
    } else if rule.is(RuleKind::Signal) {
        return interrupted(arch, frame.sp, memory);
    } else if rule.is(RuleKind::Goroutine) {
        return goroutine(arch, rule, frame.sp, memory);
    } else if rule.is(RuleKind::FpIndirect) {
        fp = read(memory, frame.fp, 0)?;
        read(memory, frame.fp, rule.cfa_offset())?
    } else if rule.is(RuleKind::SpIndirect) {
        read(memory, frame.sp, rule.cfa_offset())?.wrapping_add(8)
    } else if rule.is(RuleKind::Bx) && frame.extra != 0 {
        frame.extra.wrapping_add_signed(rule.cfa_offset())
    } else if rule.is(RuleKind::Gap) {
        return Err(End::NoTable);
    } else {
        return Err(End::UnsupportedRule);
    };
    // Only a leaf that keeps its return address in a register may have an empty frame.
    if cfa < frame.sp || (cfa == frame.sp && ra_offset != 0) {
        return Err(End::BrokenChain);
    }
    if fp_offset == Rule::FP_LOST {
        fp = 0;
    } else if fp_offset != 0 {
        fp = read(memory, cfa, fp_offset)?;
    }
    let extra = match rule.bx_offset() {
        None => 0,
        Some(0) => frame.extra,
        Some(offset) => read(memory, cfa, offset)?,
    };
    let is_in_link = arch == Arch::Arm64 && ra_offset == 0;
    let mut pc = if is_in_link { frame.extra } else { read(memory, cfa, ra_offset)? };
    if arch == Arch::Arm64 {
        pc &= ARM64_ADDRESS_MASK;
    }
    if pc == 0 {
        return Err(End::BrokenChain);
    }
    Ok(Registers { pc, sp: cfa, fp, extra, returned: 1 })
}

#[inline(always)]
fn interrupted(arch: Arch, sp: u64, memory: &mut impl Memory) -> Result<Registers, End> {
    let at = if arch == Arch::Arm64 { ARM64_SIGNAL } else { X86_64_SIGNAL };
    Ok(Registers {
        fp: read(memory, sp, at.fp as i64)?,
        extra: read(memory, sp, at.extra as i64)?,
        sp: read(memory, sp, at.sp as i64)?,
        pc: read(memory, sp, at.pc as i64)?,
        returned: 0,
    })
}

/// Go keeps the depth and not the address, since the stack may move during the call.
#[inline(always)]
fn goroutine(arch: Arch, rule: Rule, sp: u64, memory: &mut impl Memory) -> Result<Registers, End> {
    const STACK_TOP_OFFSET: i64 = 8;
    let (record, depth) =
        (read(memory, sp, rule.fp_offset())?, read(memory, sp, rule.ra_offset())?);
    let left_at = read(memory, record, STACK_TOP_OFFSET)?.wrapping_sub(depth);
    let (ra_offset, pushed) = if arch == Arch::Arm64 { (0, 0) } else { (rule.cfa_offset(), 8) };
    let pc = read(memory, left_at, ra_offset)?;
    let sp = left_at.wrapping_add_signed(rule.cfa_offset() + pushed);
    Ok(Registers { pc, sp, fp: 0, extra: 0, returned: 1 })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Words from address 0x1000 upward.
    struct Words(Vec<u64>);

    impl Memory for Words {
        fn word(&mut self, address: u64) -> Option<u64> {
            self.0.get(address.checked_sub(0x1000)? as usize / 8).copied()
        }
    }

    const FRAME: Registers = Registers { pc: 0x40b, sp: 0x1000, fp: 0x1010, extra: 0, returned: 0 };

    fn x86(rule: Rule, words: &[u64]) -> Result<(u64, u64, u64), End> {
        let caller = step(Arch::X86_64, rule, &FRAME, &mut Words(words.to_vec()))?;
        Ok((caller.pc, caller.sp, caller.fp))
    }

    #[test]
    fn each_kind_finds_its_caller() {
        let words = [0x1020, 11, 12, 13];
        assert_eq!(x86(Rule::new(RuleKind::Sp, 24, -16, -8), &words), Ok((12, 0x1018, 11)));
        assert_eq!(x86(Rule::new(RuleKind::Fp, 16, 0, -8), &words), Ok((13, 0x1020, 0x1010)));
        assert_eq!(x86(Rule::FRAME_POINTER, &words), Ok((13, 0x1020, 12)));
        assert_eq!(x86(Rule::new(RuleKind::Plt, 11, 0, -8), &words), Ok((11, 0x1010, 0x1010)));
        assert_eq!(x86(Rule::new(RuleKind::FpIndirect, -16, 0, -8), &words), Ok((13, 0x1020, 12)));
    }

    #[test]
    fn a_frame_is_found_through_rbx_only_while_that_is_known() {
        let (callee, resolver) =
            (Rule::new(RuleKind::Sp, 16, 0, -8), Rule::new(RuleKind::Bx, 8, 0, -8));
        let caller = |callee| {
            let mut words = Words(vec![0x1018, 11, 12, 13]);
            let frame = step(Arch::X86_64, callee, &FRAME, &mut words)?;
            step(Arch::X86_64, resolver, &frame, &mut words).map(|caller| caller.pc)
        };
        assert_eq!(caller(callee.with_bx(-16)), Ok(13));
        assert_eq!(caller(callee), Err(End::UnsupportedRule));
    }

    #[test]
    fn a_signal_frame_resumes_at_the_interrupted_instruction() {
        let mut words = Words((0..32).collect());
        let caller = step(Arch::X86_64, Rule::SIGNAL, &FRAME, &mut words).unwrap();
        assert_eq!((caller.code_address(), caller.sp, caller.fp), (21, 20, 15));
    }

    #[test]
    fn an_arm64_leaf_returns_through_its_signed_link_register_once() {
        let leaf = Rule::new(RuleKind::Sp, 0, 0, 0);
        let frame = Registers { extra: 0x002a_0000_0000_0400, ..FRAME };
        let caller = step(Arch::Arm64, leaf, &frame, &mut Words(vec![])).unwrap();
        assert_eq!(caller.pc, 0x400);
        assert_eq!(step(Arch::Arm64, leaf, &caller, &mut Words(vec![])), Err(End::BrokenChain));
    }

    #[test]
    fn failures_name_their_reason() {
        assert_eq!(x86(Rule::GAP, &[]), Err(End::NoTable));
        assert_eq!(x86(Rule::new(RuleKind::Sp, 8, 0, -8), &[]), Err(End::UnreadableStack));
        assert_eq!(x86(Rule::new(RuleKind::Fp, -32, 0, -8), &[1]), Err(End::BrokenChain));
    }
}
