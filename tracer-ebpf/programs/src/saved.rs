//! The user registers that a task saved on entering the kernel.

use crate::arch::{self, FIRST_SAVED, WORDS};
use crate::task::kernel;
use aya_ebpf::helpers::generated;
use core::mem::MaybeUninit;
use stalltrace_common::unwind::Registers;

/// A `struct pt_regs`.
pub trait Saved {
    fn word(&self, index: usize) -> u64;

    /// The system call.
    fn call(&self) -> u32;

    #[inline(always)]
    fn registers(&self) -> Registers {
        arch::registers(
            #[inline(always)]
            |index| self.word(index),
        )
    }
}

/// A copy of the part that we use, which fits on the BPF stack.
pub struct Copied {
    address: u64,
    words: MaybeUninit<[u64; WORDS - FIRST_SAVED]>,
}

impl Copied {
    #[inline(always)]
    pub fn of(address: u64) -> Copied {
        let mut copy = Copied { address, words: MaybeUninit::uninit() };
        let (from, size) = (address + 8 * FIRST_SAVED as u64, size_of_val(&copy.words) as u32);
        // SAFETY: the helper checks the source, and clears the destination if it is bad.
        unsafe {
            generated::bpf_probe_read_kernel(copy.words.as_mut_ptr().cast(), size, from as _)
        };
        copy
    }
}

impl Saved for Copied {
    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        match index.checked_sub(FIRST_SAVED) {
            // SAFETY: the helper has written all of them.
            Some(index) => unsafe { self.words.assume_init_ref()[index] },
            None => kernel(self.address + 8 * index as u64),
        }
    }

    #[inline(always)]
    fn call(&self) -> u32 {
        self.word(arch::CALL) as u32
    }
}

/// A pointer whose type the verifier knows, so that it can be read without a helper.
pub struct Typed(pub *const u64);

impl Saved for Typed {
    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        // SAFETY: the verifier checks the load against the kernel's types.
        unsafe { self.0.add(index).read_volatile() }
    }

    #[inline(always)]
    fn call(&self) -> u32 {
        // SAFETY: as above. On arm64 the member is only this wide.
        unsafe { self.0.add(arch::CALL).cast::<u32>().read_volatile() }
    }
}
