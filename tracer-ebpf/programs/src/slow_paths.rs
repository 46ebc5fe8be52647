//! Probes on functions that are timed. While a probe is steady each entry and exit is an event,
//! which userspace pairs. In a window only the entry is armed, and calls are counted.

use crate::probe::{Hit, by_cookie, on_entry, on_exit};
use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use stalltrace_common::control::Probe;
use stalltrace_common::records::sum_kind;

#[inline(always)]
fn begin(hit: &mut Hit) {
    if hit.probe == Probe::Consolidate {
        hit.control.consolidations += 1;
    }
    let has_length = matches!(hit.probe, Probe::Mmap | Probe::Munmap | Probe::Madvise);
    let size_bytes = if has_length { hit.argument(1) } else { 0 };
    let taken = hit.take_stack();
    if hit.window == 0 {
        hit.report_entry(&taken, size_bytes, hit.argument(0));
    } else {
        hit.add(sum_kind::SLOW_PATH, 0, taken.stack, size_bytes, false);
    }
}

#[expect(clippy::redundant_closure, reason = "only a closure can be forced inline")]
#[inline(always)]
pub fn enter(context: &ProbeContext, probe: Probe) -> u32 {
    on_entry(
        context,
        probe,
        #[inline(always)]
        |hit| begin(hit),
    )
}

#[uprobe]
fn exit_slow_path(context: ProbeContext) -> u32 {
    let Some(probe) = by_cookie(&context) else { return 0 };
    on_exit(&context, probe)
}

macro_rules! timed {
    ($($probe:ident: $enter:ident, $exit:ident;)*) => {$(
        #[uprobe]
        fn $enter(context: ProbeContext) -> u32 {
            enter(&context, Probe::$probe)
        }

        #[uprobe]
        fn $exit(context: ProbeContext) -> u32 {
            on_exit(&context, Probe::$probe)
        }
    )*};
}

timed! {
    Consolidate: enter_malloc_consolidate, exit_malloc_consolidate;
    Trim: enter_malloc_trim, exit_malloc_trim;
    Brk: enter_brk, exit_brk;
    Mmap: enter_mmap, exit_mmap;
    Munmap: enter_munmap, exit_munmap;
    Madvise: enter_madvise, exit_madvise;
}
