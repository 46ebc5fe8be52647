//! Probes on the functions of `stalltrace calls`. The stack's leaf says which place was hit.
//!
//! A wait belongs before the hit that follows it, even if the kernel has skipped the hook at its end.

use crate::off_cpu::end_open_interval;
use crate::probe::{Hit, run};
use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use stalltrace_common::control::Probe;
use stalltrace_common::events::kind;

#[uprobe]
fn enter_function(context: ProbeContext) -> u32 {
    run(&context, Probe::Function, false, |hit: &mut Hit, _| {
        end_open_interval(hit.control, hit.thread);
        let taken = hit.take_stack();
        hit.report_entry(&taken, 0, 0);
    })
}

#[uprobe]
fn exit_function(context: ProbeContext) -> u32 {
    run(&context, Probe::Function, true, |hit: &mut Hit, at_ns| {
        end_open_interval(hit.control, hit.thread);
        let taken = hit.take_stack();
        hit.report(kind::EXIT, at_ns, &taken, 0, 0);
    })
}
