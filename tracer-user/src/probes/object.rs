//! The committed BPF object, and what is written into its instructions before it is loaded.

use stalltrace_common::control::KernelLayout;
use stalltrace_common::shared::Shared;
use std::os::fd::{AsRawFd, BorrowedFd};

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = include_bytes!("../../bpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = include_bytes!("../../bpf/aarch64.o");

/// The opcode of a load that takes two words, each with half of the constant in its upper half.
const WIDE_LOAD: u8 = 0x18;
/// In place of the source register: the halves are a map's descriptor and an offset into its value.
const MAP_VALUE: u64 = 2 << 12;

pub fn patched(layout: &KernelLayout, shared: BorrowedFd) -> Vec<u64> {
    let mut words: Vec<u64> = bytemuck::pod_collect_to_vec(OBJECT);
    let fields: &[u64] = bytemuck::cast_slice(std::slice::from_ref(layout));
    for at in 1..words.len() {
        let (operation, offset) = (u64::from(words[at - 1] as u32), words[at - 1] >> 32);
        if operation as u8 != WIDE_LOAD {
            continue;
        }
        if words[at] == u64::from(KernelLayout::MARK) << 32 {
            (words[at - 1], words[at]) = (fields[offset as usize / 8] << 32 | operation, 0);
        } else if words[at] == u64::from(Shared::MARK) << 32 {
            words[at - 1] = (shared.as_raw_fd() as u64) << 32 | operation | MAP_VALUE;
            words[at] = offset << 32;
        }
    }
    words
}
