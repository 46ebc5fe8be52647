//! Keeping the tables of processes and threads true, from the attach on.

use crate::arch;
use crate::classify::note_registers;
use crate::files;
use crate::maps::{self, PROCESSES, load, offset, store, watch_flag};
use crate::off_cpu::sum_up;
use crate::output;
use crate::saved::Copied;
use crate::task::{Ids, Task, kernel, upid};
use crate::walk::Walker;
use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::bpf_get_task_stack;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use stalltrace_common::control::Work;
use stalltrace_common::records::{NO_STACK, Process, WaitClass};

#[inline(always)]
fn argument(context: &RawTracePointContext, index: usize) -> u64 {
    // SAFETY: the context is the tracepoint's arguments, which the verifier counts.
    unsafe { context.as_ptr().cast::<u64>().add(index).read_volatile() }
}

/// Learns, from one marked system call of the tracer's, what 5.10 has no helper for.
#[raw_tracepoint(tracepoint = "sys_enter")]
fn calibrate(context: RawTracePointContext) -> u32 {
    let control = maps::control();
    let registers = argument(&context, 0);
    if kernel::<u64>(registers + arch::CALL_ARGUMENTS[1] as u64 * 8) == control.calibration_mark {
        let task = Task::current();
        let pid: u64 = kernel(task.0 + offset!(task_thread_pid));
        control.namespace_level = kernel::<u32>(pid + offset!(pid_level)).into();
        control.namespace = kernel(upid(pid, control.namespace_level) + 8);
        control.registers_offset = registers - task.kernel_stack();
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn sched_process_fork(context: RawTracePointContext) -> u32 {
    let control = maps::control();
    let child = Task(argument(&context, 1)).ids();
    let parent = Ids::current().process();
    if parent.is_some() {
        output::charge(Work::Forks, 0);
    }
    if child.tid != child.pid {
        return 0;
    }
    match parent.filter(|_| control.follow_children != 0) {
        Some(parent) => {
            let process = Process { born_ns: maps::now_ns(), ..*parent };
            if PROCESSES.insert(child.pid, process, 0).is_err() {
                if let Some(costs) = maps::element(&maps::COSTS, maps::cpu()) {
                    costs.dropped_processes += 1;
                }
                aya_log_ebpf::warn!(&context, "no room for process {}", child.pid);
            } else {
                *watch_flag(child.pid) |= process.watch_flags();
            }
        }
        // The pid may have been a traced process's until a moment ago.
        None if child.watched() => drop(PROCESSES.remove(child.pid)),
        None => {}
    }
    0
}

#[inline(always)]
fn end_thread(ids: Ids) {
    if let (Some(control), Some(thread)) = (maps::recording(), ids.thread()) {
        sum_up(control, thread.who, &mut thread.unsummed[0]);
        sum_up(control, thread.who, &mut thread.unsummed[1]);
    }
    ids.forget_thread();
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn sched_process_exec(_: RawTracePointContext) -> u32 {
    let ids = Ids::current();
    if let Some(process) = maps::entry(&PROCESSES, &{ ids.pid }) {
        *process = Process { born_ns: maps::now_ns(), ..Process::default() };
        // The caller has taken over the first thread's id, and may have had another.
        end_thread(ids);
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn sched_process_exit(_: RawTracePointContext) -> u32 {
    let ids = Ids::current();
    if ids.watched() {
        end_thread(ids);
    }
    0
}

/// Begins a wait for each traced thread that is asleep at the attach, and saves its registers.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn find_sleepers(context: *const u64) -> u32 {
    // SAFETY: the context is a `bpf_iter__task`, whose second member is the task or null.
    let task = unsafe { context.add(1).read_volatile() };
    if task == 0 || maps::recording().is_none() {
        return 0;
    }
    let Some(walker) = Walker::claim(u32::MAX) else {
        aya_log_ebpf::warn!(&context, "no free work area: a sleeping thread may be missed");
        return 0;
    };
    // A trip through map memory turns the typed pointer into a plain address.
    store(&mut walker.scratch.salt, task);
    let (typed, task) = (task, Task(load(&walker.scratch.salt)));
    let (ids, state) = (task.ids(), task.state());
    if state != 0
        && ids.process().is_some()
        && let Some(thread) = ids.thread_or_new(|| task)
        && load(&thread.last_switch_ns) == 0
    {
        let argument = note_registers(thread, &Copied::of(thread.registers_at), state);
        if thread.class.has(WaitClass::UNINTERRUPTIBLE) {
            files::add_to(&mut thread.class, task, argument);
            // A sleeping task's stack omits the scheduler's functions, and those of the kernel's
            // locks count as such. The call that its innermost frame is in tells which it was.
            let mut innermost = 0u64;
            // SAFETY: the verifier checks the task's type, and the buffer's size.
            unsafe { bpf_get_task_stack(typed as _, (&raw mut innermost).cast(), 8, 0) };
            thread.hidden_function = arch::callee(innermost).unwrap_or(0);
        }
        (thread.stack, thread.odds) = (NO_STACK, 1);
        if task.state() != 0 {
            store(&mut thread.since_ns, maps::now_ns());
        }
    }
    walker.release();
    0
}
