//! CPU samples and page faults, both from perf's software events.

use crate::maps::{self, offset};
use crate::saved::{Copied, Saved};
use crate::task::{Ids, Task, kernel, user};
use crate::walk::{self, Walker};
use crate::{arch, files, output};
use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_get_prandom_u32;
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use stalltrace_common::control::{Control, LONGEST_FAULT_PERIOD, Work};
use stalltrace_common::events::{CpuSample, kind};
use stalltrace_common::records::{Process, SumKey, WaitClass, Who, sum_kind};
use stalltrace_common::requests::NO_REQUEST;

/// A walker at the running thread's user registers, its process and its system call, if it is traced.
#[inline(always)]
fn begin(control: &Control, context: u32) -> Option<(Walker, &'static Process, u32)> {
    let ids = Ids::current();
    let process = ids.process()?;
    let mut walker = Walker::of(context)?;
    walker.begin(ids.who(process), process.image);
    let saved = Copied::of(Task::current().registers_at(control));
    walker.scratch.stack.registers = saved.registers();
    Some((walker, process, saved.call()))
}

/// One program serves both events, so that the walker is verified once. Their periods tell them apart.
#[perf_event]
fn sample(context: PerfEventContext) -> u32 {
    // SAFETY: the context is a `bpf_perf_event_data`.
    let period = unsafe { (&raw const (*context.ctx).sample_period).read_volatile() };
    if period > LONGEST_FAULT_PERIOD { cpu_sample(&context) } else { page_fault(&context) }
}

#[inline(always)]
fn cpu_sample(context: &PerfEventContext) -> u32 {
    let at_ns = maps::now_ns();
    let Some(control) = maps::recording() else { return 0 };
    if let Some((mut walker, process, call)) = begin(control, walk::INTERRUPTS_OFF) {
        walker.add_kernel_frames(context.as_ptr());
        // An exiting thread may have lost its memory.
        let exiting = Task::current().is_exiting();
        let stack = if exiting { walker.finish_without_user_frames() } else { walker.finish() };
        let request = walker.request(process);
        let who = walker.scratch.stack.who;
        let (kind, period_ns) = (kind::CPU_SAMPLE, control.cpu_period_ns);
        let in_window = control.window_armed as u32;
        let task = Task::current();
        let descriptor = kernel(task.registers_at(control) + 8 * arch::CALL_ARGUMENTS[0] as u64);
        let (file, sleeps) =
            (files::of_call(task, call, descriptor), kernel(task.0 + offset!(task_sleeps)));
        let pc: u64 = kernel(task.registers_at(control) + 8 * arch::PC as u64);
        output::send(&CpuSample {
            kind,
            who,
            stack,
            request,
            at_ns,
            call,
            in_window,
            period_ns,
            file,
            sleeps,
            io_calls: task.io_calls().into(),
            code: user(pc.wrapping_sub(4)).unwrap_or(0),
            argument: kernel(task.registers_at(control) + 8 * arch::ARGUMENTS[0] as u64),
        });
        note_traced(if process.is_followed == 0 { at_ns } else { 0 });
        output::charge(Work::CpuSamples, maps::now_ns() - at_ns);
    } else if bpf_get_current_pid_tgid() != 0 {
        note_traced(0);
        count_neighbour();
    }
    0
}

#[inline(always)]
fn note_traced(at_ns: u64) {
    if let Some(costs) = maps::element(&maps::COSTS, maps::cpu()) {
        costs.activity.traced_ns = at_ns;
    }
}

/// Adds a sample to the process that has this CPU. The CPU is in the key, so no other adds there.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_neighbour() -> u32 {
    let leader: u64 = kernel(Task::current().0 + offset!(task_group_leader));
    let name: [u64; 2] = kernel(leader + offset!(task_comm));
    let mut key = SumKey {
        who: Who { pid: (bpf_get_current_pid_tgid() >> 32) as u32, ..Who::default() },
        stack: name[0],
        request: NO_REQUEST,
        class: WaitClass { object: name[1], ..WaitClass::default() },
        window: 0,
        cpu: maps::cpu() as u16,
        kind: sum_kind::NEIGHBOUR,
        bucket: 0,
    };
    let control = maps::control();
    if let Some(sum) = output::sum(control, &mut key) {
        sum.value += control.cpu_period_ns;
    }
    0
}

/// Clearing a breakpoint unmaps its page, and the next fetch of code from there faults.
#[inline(always)]
fn is_ours(context: &PerfEventContext, control: &Control, pc: u64, now_ns: u64) -> bool {
    const REFAULT_NS: u64 = 5_000_000;
    // SAFETY: the context is a `bpf_perf_event_data`.
    let address = unsafe { (&raw const (*context.ctx).addr).read_volatile() };
    (address ^ pc) >> 12 == 0
        && (control.window_armed != 0 || now_ns < control.window_close_ns + REFAULT_NS)
}

/// Counts a fault. If its stack is to be taken, gives the number of faults that this stands for.
/// Half of those are yet to come, or every burst would lose its end.
#[inline(always)]
fn count_fault(control: &Control, now_ns: u64) -> Option<u64> {
    let costs = maps::element(&maps::COSTS, maps::cpu())?;
    costs.work[Work::FaultCounting as usize].hits += 1;
    if !Ids::current().watched() || now_ns >= control.faults_until_ns {
        return None;
    }
    let (weight, half) = (control.fault_weight as i64, (control.fault_spacing / 2) as i64);
    costs.stackless_faults += weight;
    // The coin keeps samples from falling into step with a loop.
    // SAFETY: the helper takes no arguments.
    let is_due =
        half == 0 || (costs.stackless_faults >= half && unsafe { bpf_get_prandom_u32() } & 1 == 0);
    is_due
        .then(|| (core::mem::replace(&mut costs.stackless_faults, -half) + half).max(weight) as u64)
}

#[inline(always)]
fn page_fault(context: &PerfEventContext) -> u32 {
    let began_ns = maps::now_ns();
    let Some(control) = maps::recording() else { return 0 };
    let Some(faults) = count_fault(control, began_ns) else { return 0 };
    if let Some((mut walker, process, _)) = begin(control, walk::PAGE_FAULT)
        && !is_ours(context, control, walker.scratch.stack.registers.pc, began_ns)
    {
        let mut key = SumKey {
            who: walker.scratch.stack.who,
            stack: walker.finish(),
            request: walker.request(process),
            class: WaitClass::default(),
            window: 0,
            cpu: 0,
            kind: sum_kind::PAGE_FAULT,
            bucket: 0,
        };
        if let Some(sum) = output::sum(control, &mut key) {
            sum.count += 1;
            sum.value += faults;
        }
    }
    output::charge(Work::PageFaults, maps::now_ns() - began_ns);
    0
}
