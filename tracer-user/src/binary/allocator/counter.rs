//! jemalloc's counts of the bytes that each thread has allocated and freed. Their places differ between
//! builds, so they are read off `malloc` and `free`, whose fast paths store to no other thread-local
//! variable by name.

use super::Role;
use crate::binary::{Binary, ElfAddress};
use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Register};
use stalltrace_common::unwind::Arch;

const FAST_PATH_BYTES: u64 = 256;

/// It is at the thread pointer, plus the word in `slot` if there is one, plus `offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteCounter {
    pub slot: Option<ElfAddress>,
    pub offset: u64,
}

impl Binary {
    /// Only on x86-64, and only if the allocator's variables lie at a fixed distance from the thread's.
    pub fn byte_counter(&self, role: Role) -> Option<ByteCounter> {
        let allocator = self.allocator().filter(|allocator| allocator.name == "jemalloc")?;
        let name = if role == Role::Free { "free" } else { "malloc" };
        let start = allocator.entries.iter().find(|entry| entry.name.ends_with(name))?.start.0;
        let code = self.elf.read_at(start, FAST_PATH_BYTES)?;
        (self.arch() == Arch::X86_64).then(|| in_fast_path(&code, start))?
    }
}

fn in_fast_path(code: &[u8], address: u64) -> Option<ByteCounter> {
    let decoder = Decoder::with_ip(64, code, address, DecoderOptions::NONE);
    let path: Vec<_> = decoder.into_iter().take_while(|step| step.code() != Code::Retnq).collect();
    let is_store = |step: &Instruction| {
        step.code() == Code::Mov_rm64_r64 && step.segment_prefix() == Register::FS
    };
    let at = path.iter().position(is_store)?;
    let (base, offset) = (path[at].memory_base(), path[at].memory_displacement64());
    if base == Register::None {
        return Some(ByteCounter { slot: None, offset });
    }
    let set = path[..at].iter().rfind(|step| step.op0_register() == base)?;
    match set.code() {
        Code::Mov_r64_rm64 if set.is_ip_rel_memory_operand() => {
            Some(ByteCounter { slot: Some(ElfAddress(set.ip_rel_memory_address())), offset })
        }
        Code::Mov_rm64_imm32 => {
            Some(ByteCounter { slot: None, offset: offset.wrapping_add(set.immediate(1)) })
        }
        _ => None,
    }
}
