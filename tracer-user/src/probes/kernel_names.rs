//! The names of the kernel's functions.

use super::{Maps, Programs, kernel};
use crate::binary::{KernelSymbols, without_suffixes};
use crate::sys::{self, link::Attachment};
use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

pub enum KernelNames {
    /// The kernel names each address on request.
    Asked { program: OwnedFd, maps: Arc<Maps> },
    /// Before Linux 5.13 it can only list them all, which takes it 50 ms or more.
    Listed(KernelSymbols),
}

impl KernelNames {
    /// A kernel that is set to hide its symbols is not asked for them in another way.
    pub fn new(programs: &mut Programs) -> KernelNames {
        if kernel::hides_addresses() {
            return KernelNames::Listed(KernelSymbols::default());
        }
        match programs.owned("name_address", Attachment::RawTracepoint) {
            Ok(program) => KernelNames::Asked { program, maps: programs.maps.clone() },
            Err(_) => KernelNames::Listed(KernelSymbols::parse(
                &std::fs::read_to_string("/proc/kallsyms").unwrap_or_default(),
            )),
        }
    }

    pub fn at(&self, address: u64) -> Option<Arc<str>> {
        match self {
            KernelNames::Listed(symbols) => symbols.name_at(address).map(Arc::from),
            KernelNames::Asked { program, maps } => {
                sys::bpf::run(program.as_fd(), &[address]).ok()?;
                let answer = maps.kernel_name();
                // Such as `ext4_sync.cold [ext4]`, or the address itself if it has no name.
                let name = CStr::from_bytes_until_nul(&answer).ok()?.to_str().ok()?;
                let name = name.split(' ').next().filter(|name| !name.starts_with("0x"))?;
                Some(without_suffixes(name).into())
            }
        }
    }
}
