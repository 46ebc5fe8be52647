//! Has the kernel name one of its own addresses, which is far cheaper than to list them all.

use crate::lifecycle::argument;
use crate::maps;
use aya_ebpf::helpers::generated::bpf_snprintf;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

static FORMAT: [u8; 4] = *b"%ps\0";

/// Run on request. It loads from Linux 5.13 on.
#[raw_tracepoint]
fn name_address(context: RawTracePointContext) -> u32 {
    let (name, mut address) = (maps::kernel_name(), argument(&context, 0));
    let (into, size) = (name.as_mut_ptr().cast(), name.len() as u32);
    // SAFETY: the verifier checks the format, and the sizes of both buffers.
    unsafe { bpf_snprintf(into, size, FORMAT.as_ptr().cast(), &raw mut address, 8) };
    0
}
