//! Keeping the tables of processes and threads true, from the attach on.

use crate::maps::{self, PROCESSES, offset, watch_flag};
use crate::off_cpu::{end_open_interval, sum_up};
use crate::task::{Ids, Task, kernel, upid};
use crate::{arch, census, output};
use aya_ebpf::EbpfContext;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use stalltrace_common::control::Work;
use stalltrace_common::records::{Process, RENAMING_NS};

#[inline(always)]
pub fn argument(context: &RawTracePointContext, index: usize) -> u64 {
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
    let task = Task(argument(&context, 1));
    let child = task.ids();
    let parent = Ids::current().process();
    if parent.is_some() {
        output::charge(Work::Forks, 0);
    }
    match parent.filter(|_| control.follow_children != 0) {
        _ if child.tid != child.pid => {}
        Some(parent) => {
            let process = Process { born_ns: maps::now_ns(), ..*parent };
            if PROCESSES.insert(child.pid, process, 0).is_err() {
                if let Some(costs) = maps::element(&maps::COSTS, maps::cpu()) {
                    costs.dropped_processes += 1;
                }
                if offset!(is_verbose) != 0 {
                    aya_log_ebpf::warn!(&context, "no room for process {}", child.pid);
                }
            } else {
                *watch_flag(child.pid) |= process.watch_flags();
            }
        }
        // The pid may have been a traced process's until a moment ago.
        None if child.watched() => drop(PROCESSES.remove(child.pid)),
        None => {}
    }
    census::begin_thread(child, task);
    0
}

/// For both `sched_process_exit` and `sched_process_exec`, which are then verified once.
#[raw_tracepoint]
fn end_thread(context: RawTracePointContext) -> u32 {
    let ids = Ids::current();
    if !ids.watched() {
        return 0;
    }
    if !Task::current().is_exiting() {
        let Some(process) = maps::entry(&PROCESSES, &{ ids.pid }) else { return 0 };
        let is_followed = process.is_followed;
        *process = Process { born_ns: maps::now_ns(), is_followed, ..Process::default() };
        // The caller has taken over the first thread's id, and may have had another. The exit's
        // tracepoint lacks this argument, so the verifier must not see it read.
        let old_tid: u32 = kernel(context.as_ptr() as u64 + 8);
        if offset!(has_host_pids) != 0 && old_tid != ids.tid {
            Ids { tid: old_tid, ..ids }.forget_thread();
        }
    }
    close_record(ids.word())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn close_record(ids: u64) -> u32 {
    let ids = Ids::from_word(ids);
    if let (Some(control), Some(thread)) = (maps::recording(), ids.watched_thread()) {
        end_open_interval(control, thread);
        census::end_thread(ids);
        sum_up(control, thread.who, &mut thread.unsummed[0]);
        sum_up(control, thread.who, &mut thread.unsummed[1]);
    }
    ids.forget_thread();
    0
}

/// A new time of birth keeps a thread's later sums apart from those of its old name.
#[raw_tracepoint(tracepoint = "task_rename")]
fn task_rename(context: RawTracePointContext) -> u32 {
    let (task, now_ns) = (Task(argument(&context, 0)), maps::now_ns());
    let ids = task.ids();
    if ids.watched()
        && let Some(control) = maps::recording()
        && let Some(thread) = ids.thread_or_new(|| task)
        && now_ns - thread.who.born_ns >= RENAMING_NS
    {
        // Only a thread's own events may touch its sums.
        if task.0 == Task::current().0 {
            sum_up(control, thread.who, &mut thread.unsummed[0]);
            sum_up(control, thread.who, &mut thread.unsummed[1]);
        }
        thread.who.born_ns = now_ns;
    }
    0
}

/// A debugger waits for its target to stop before it reads or writes any code. The task that it
/// attached to last is the first on its list.
#[raw_tracepoint(tracepoint = "sched_process_wait")]
fn sched_process_wait(_: RawTracePointContext) -> u32 {
    let list = Task::current().0 + offset!(task_debugs);
    let first: u64 = kernel(list);
    if first != list {
        let ids = Task(first - offset!(task_debugged_link)).ids();
        if ids.process().is_some() && maps::control().debugged == 0 {
            maps::control().debugged = ids.pid.into();
            output::wake_reader();
        }
    }
    0
}
