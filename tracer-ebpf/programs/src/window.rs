//! How long traced threads have each CPU during a window of the uprobes.

use crate::maps::{self, COSTS, element, load};
use crate::task::TaskArgument;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use stalltrace_common::control::Activity;

const TASK_DEAD: u32 = 0x80;

/// Books the time since this CPU's last switch.
#[inline(always)]
fn add_run(activity: &mut Activity, now_ns: u64) {
    let control = maps::control();
    let since_ns = activity.switched_ns.max(load(&control.window_open_ns));
    activity.window_busy_ns += now_ns.min(load(&control.window_close_ns)).saturating_sub(since_ns);
}

/// Windows are compared with censuses, for which a thread's time ends here, before its memory is torn down.
#[inline(always)]
pub fn end_thread() {
    if let Some(costs) = element(&COSTS, maps::cpu()) {
        let now_ns = maps::now_ns();
        add_run(&mut costs.activity, now_ns);
        costs.activity.switched_ns = now_ns;
    }
}

/// Attached only for such a window.
#[btf_tracepoint(function = "sched_switch")]
fn window_switch(context: BtfTracePointContext) -> u32 {
    let Some(costs) = element(&COSTS, maps::cpu()) else { return 0 };
    costs.hook_calls += 1;
    let (control, activity, now_ns) = (maps::control(), &mut costs.activity, maps::now_ns());
    let (open_ns, close_ns) = (load(&control.window_open_ns), load(&control.window_close_ns));
    let previous = TaskArgument::of::<1>(&context);
    if previous.ids().may_be_target() && now_ns > open_ns && previous.state() & TASK_DEAD == 0 {
        add_run(activity, now_ns);
        if context.arg::<u64>(0) as u8 == 0 && previous.state() != 0 && now_ns < close_ns {
            activity.window_sleeps += 1;
        }
    }
    activity.switched_ns = now_ns;
    activity.traced_ns =
        if TaskArgument::of::<2>(&context).ids().may_be_target() { now_ns } else { 0 };
    0
}
