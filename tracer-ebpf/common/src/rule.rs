//! Unwind rules, packed into one word, and the table rows that hold them.

use bytemuck::{Pod, Zeroable};

/// How to find a frame's CFA: the stack pointer as it was before the call that made the frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum RuleKind {
    /// No unwind entry covers the address.
    Gap = 0,
    /// The outermost frame of a thread.
    Root = 1,
    /// An entry covers the address, in terms that no other kind can express.
    Unsupported = 2,
    /// `CFA = sp + cfa_offset`.
    Sp = 3,
    /// `CFA = fp + cfa_offset`.
    Fp = 4,
    /// An x86-64 PLT: `CFA = sp + 8`, and 8 more once `pc & 15 >= cfa_offset`.
    Plt = 5,
    /// A signal trampoline: the interrupted registers are in the kernel's frame at `sp`.
    Signal = 6,
    /// A realigned x86-64 frame: `CFA = *(fp + cfa_offset)`, and the caller's fp is `*fp`.
    FpIndirect = 7,
    /// `CFA = *(sp + cfa_offset) + 8`, as in hand-written x86-64 cryptography.
    SpIndirect = 8,
    /// Code with no table, such as a JIT's: `fp` points at the caller's fp and return address.
    FramePointer = 9,
    /// `CFA = rbx + cfa_offset`, as in the x86-64 loader's lazy binding.
    Bx = 10,
    /// Go's call of C, on the thread's own stack. The goroutine is at `sp + fp_offset`, and the depth of
    /// its stack at `sp + ra_offset`. The frame that was left there has `cfa_offset` bytes.
    Goroutine = 11,
}

/// One step of unwinding. Offsets are in bytes; those of saved registers are from the CFA.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Rule(pub u64);

const KIND_BITS: u32 = 4;
const CFA_BITS: u32 = 24;
/// The places of saved registers are packed as words.
const SAVED_BITS: u32 = 15;
const FP_SHIFT: u32 = KIND_BITS + CFA_BITS;
const RA_SHIFT: u32 = FP_SHIFT + SAVED_BITS;
/// The rest is 0 if `rbx` is not followed, or else 1 more than its distance in words below the CFA.
const BX_SHIFT: u32 = RA_SHIFT + SAVED_BITS;

impl Rule {
    pub const GAP: Rule = Rule(RuleKind::Gap as u64);
    pub const ROOT: Rule = Rule(RuleKind::Root as u64);
    pub const UNSUPPORTED: Rule = Rule(RuleKind::Unsupported as u64);
    pub const SIGNAL: Rule = Rule(RuleKind::Signal as u64);
    pub const FRAME_POINTER: Rule = Rule(RuleKind::FramePointer as u64);

    /// The `fp_offset` of a frame that has overwritten the caller's fp beyond recovery.
    pub const FP_LOST: i64 = 8 * ((1 << (SAVED_BITS - 1)) - 1);

    /// An offset of 0 says that the register still holds its value: fp, or arm64's link
    /// register. Offsets that cannot be packed give [`Rule::UNSUPPORTED`].
    pub const fn new(kind: RuleKind, cfa_offset: i64, fp_offset: i64, ra_offset: i64) -> Rule {
        let rule = Rule(
            kind as u64
                | pack(cfa_offset, KIND_BITS, CFA_BITS)
                | pack(fp_offset / 8, FP_SHIFT, SAVED_BITS)
                | pack(ra_offset / 8, RA_SHIFT, SAVED_BITS),
        );
        let fits = rule.cfa_offset() == cfa_offset
            && rule.fp_offset() == fp_offset
            && rule.ra_offset() == ra_offset;
        if fits { rule } else { Rule::UNSUPPORTED }
    }

    /// Also tells where the caller's `rbx` is, if that can be packed. 0 says that it is unchanged.
    pub const fn with_bx(self, offset: i64) -> Rule {
        let fits = offset <= 0 && offset > -8 * ((1 << (64 - BX_SHIFT)) - 1) && offset % 8 == 0;
        if fits { Rule(self.0 | ((1 - offset / 8) as u64) << BX_SHIFT) } else { self }
    }

    #[inline(always)]
    pub const fn bx_offset(self) -> Option<i64> {
        match self.0 >> BX_SHIFT {
            0 => None,
            words => Some(8 - 8 * words as i64),
        }
    }

    /// Whether it is of the sort that nearly all frames have.
    #[inline(always)]
    pub const fn is_plain(self) -> bool {
        (self.is(RuleKind::Sp) || self.is(RuleKind::Fp)) && self.bx_offset().is_none()
    }

    /// A test and not a getter: a `match` on the kind could become a jump table, which BPF lacks.
    #[inline(always)]
    pub const fn is(self, kind: RuleKind) -> bool {
        self.0 & ((1 << KIND_BITS) - 1) == kind as u64
    }

    #[inline(always)]
    pub const fn cfa_offset(self) -> i64 {
        unpack(self.0, KIND_BITS, CFA_BITS)
    }

    #[inline(always)]
    pub const fn fp_offset(self) -> i64 {
        8 * unpack(self.0, FP_SHIFT, SAVED_BITS)
    }

    #[inline(always)]
    pub const fn ra_offset(self) -> i64 {
        8 * unpack(self.0, RA_SHIFT, SAVED_BITS)
    }
}

impl core::fmt::Debug for Rule {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let kind = self.0 & ((1 << KIND_BITS) - 1);
        let (cfa, fp, ra) = (self.cfa_offset(), self.fp_offset(), self.ra_offset());
        write!(f, "Rule(kind {kind}, cfa {cfa}, fp {fp}, ra {ra}, bx {:?})", self.bx_offset())
    }
}

const fn pack(value: i64, shift: u32, bits: u32) -> u64 {
    (value as u64 & ((1 << bits) - 1)) << shift
}

#[inline(always)]
const fn unpack(word: u64, shift: u32, bits: u32) -> i64 {
    (word << (64 - shift - bits)) as i64 >> (64 - bits)
}

/// A rule, and the ELF address from which it holds until the next row's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    pub address: u32,
    // Halves keep a row at 12 bytes.
    rule: [u32; 2],
}

impl Row {
    pub const fn new(address: u32, rule: Rule) -> Row {
        Row { address, rule: [rule.0 as u32, (rule.0 >> 32) as u32] }
    }

    #[inline(always)]
    pub const fn rule(&self) -> Rule {
        Rule(self.rule[0] as u64 | (self.rule[1] as u64) << 32)
    }
}

/// The rule at an ELF address, in rows sorted by address.
pub fn rule_at(rows: &[Row], address: u64) -> Rule {
    let after = rows.partition_point(|row| u64::from(row.address) <= address);
    rows[..after].last().map_or(Rule::GAP, Row::rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_survive_a_row() {
        let rule = Row::new(7, Rule::new(RuleKind::Fp, 8_000_000, -131_072, -8)).rule();
        assert!(rule.is(RuleKind::Fp));
        let offsets = (rule.cfa_offset(), rule.fp_offset(), rule.ra_offset());
        assert_eq!(offsets, (8_000_000, -131_072, -8));
    }

    #[test]
    fn an_offset_that_does_not_fit_is_unsupported() {
        assert_eq!(Rule::new(RuleKind::Sp, 1 << 23, 0, -8), Rule::UNSUPPORTED);
        assert_eq!(Rule::new(RuleKind::Sp, 8, -131_080, -8), Rule::UNSUPPORTED);
        assert_eq!(Rule::new(RuleKind::Sp, 8, -12, -8), Rule::UNSUPPORTED);
    }

    #[test]
    fn the_place_of_rbx_is_kept_or_left_out() {
        let kept = |offset| Rule::new(RuleKind::Sp, 8, 0, -8).with_bx(offset).bx_offset();
        assert_eq!([0, -56, -496].map(kept), [Some(0), Some(-56), Some(-496)]);
        assert_eq!([8, -4, -504].map(kept), [None; 3]);
    }

    #[test]
    fn a_row_holds_until_the_next() {
        let rows = [Row::new(16, Rule::ROOT), Row::new(32, Rule::SIGNAL)];
        let found = [15, 16, 31, 32].map(|address| rule_at(&rows, address));
        assert_eq!(found, [Rule::GAP, Rule::ROOT, Rule::ROOT, Rule::SIGNAL]);
    }
}
