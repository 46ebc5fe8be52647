//! Where each architecture keeps things in `struct pt_regs`, as indices of words.

pub use this::*;

/// The `futex_wait` of Linux 6.7, which has one number everywhere.
pub const FUTEX2_WAIT: u32 = 455;

#[cfg(bpf_target_arch = "x86_64")]
mod this {
    use crate::task::kernel;
    use stalltrace_common::unwind::Arch;

    pub const ARCH: Arch = Arch::X86_64;
    pub const WORDS: usize = 20;
    /// Few of the words before this are wanted.
    pub const FIRST_SAVED: usize = 4;
    pub const PC: usize = 16;
    pub const SP: usize = 19;
    pub const FP: usize = 4;
    pub const EXTRA: usize = 5;
    pub const ARGUMENTS: [usize; 3] = [14, 13, 12];
    pub const RESULT: usize = 10;
    pub const CALL: usize = 15;
    pub const CALL_ARGUMENTS: [usize; 3] = [14, 13, 12];
    /// From the stack pointer at a `ret` to the caller's.
    pub const RETURN_ADDRESS_BYTES: u64 = 8;
    pub const FUTEX: u32 = 202;
    pub const FCNTL: u32 = 72;
    pub const FLOCK: u32 = 73;
    pub const RESTART: u32 = 219;

    /// Whether a system call reads, writes, flushes or resizes the file of its first argument.
    #[inline(always)]
    pub const fn is_file_call(call: u32) -> bool {
        matches!(call, 0 | 1 | 17..=20 | 74 | 75 | 77 | 277 | 285 | 295 | 296 | 327 | 328)
    }

    /// The function that the direct call which ends at an address calls.
    #[inline(always)]
    pub fn callee(return_address: u64) -> Option<u64> {
        const CALL_RELATIVE: u8 = 0xe8;
        let distance = kernel::<i32>(return_address - 4);
        (kernel::<u8>(return_address - 5) == CALL_RELATIVE)
            .then(|| return_address.wrapping_add_signed(distance.into()))
    }
}

#[cfg(bpf_target_arch = "aarch64")]
mod this {
    use crate::task::kernel;
    use stalltrace_common::unwind::Arch;

    pub const ARCH: Arch = Arch::Arm64;
    pub const WORDS: usize = 36;
    pub const FIRST_SAVED: usize = 29;
    pub const PC: usize = 32;
    pub const SP: usize = 31;
    pub const FP: usize = 29;
    pub const EXTRA: usize = 30;
    pub const ARGUMENTS: [usize; 3] = [0, 1, 2];
    pub const RESULT: usize = 0;
    pub const CALL: usize = 35;
    pub const CALL_ARGUMENTS: [usize; 3] = [34, 1, 2];
    pub const RETURN_ADDRESS_BYTES: u64 = 0;
    pub const FUTEX: u32 = 98;
    pub const FCNTL: u32 = 25;
    pub const FLOCK: u32 = 32;
    pub const RESTART: u32 = 128;

    #[inline(always)]
    pub const fn is_file_call(call: u32) -> bool {
        matches!(call, 46 | 47 | 63..=70 | 82..=84 | 286 | 287)
    }

    #[inline(always)]
    pub fn callee(return_address: u64) -> Option<u64> {
        const BRANCH_AND_LINK: u32 = 0b10_0101;
        let word = kernel::<u32>(return_address - 4);
        let distance = i64::from((word << 6) as i32 >> 4);
        (word >> 26 == BRANCH_AND_LINK).then(|| (return_address - 4).wrapping_add_signed(distance))
    }
}

use stalltrace_common::unwind::Registers;

/// The registers that unwinding starts from, given a reader of `pt_regs` words.
#[inline(always)]
pub fn registers(word: impl Fn(usize) -> u64) -> Registers {
    Registers { pc: word(PC), sp: word(SP), fp: word(FP), extra: word(EXTRA), returned: 0 }
}
