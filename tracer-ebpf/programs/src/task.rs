//! Reading a `task_struct`, and finding our records of it.

use crate::maps::{
    self, COSTS, PROCESSES, THREADS, element, entry, offset, thread_slot, watch_flag,
};
use crate::saved::Typed;
use aya_ebpf::EbpfContext;
use aya_ebpf::cty::c_void;
use aya_ebpf::helpers::{self, generated};
use core::hint::cold_path;
use stalltrace_common::control::Control;
use stalltrace_common::records::{Process, Thread, Who};
use stalltrace_common::shared::{WATCH_TARGET, WATCH_WAIT_EVENTS};

const PF_EXITING: u32 = 4;
const UPID_BYTES: u64 = 16;

/// A value from kernel memory, or zero.
#[inline(always)]
pub fn kernel<T: Default>(address: u64) -> T {
    let mut value = T::default();
    let size = size_of::<T>() as u32;
    // SAFETY: the helper checks the source, and clears the destination if it is bad.
    unsafe { generated::bpf_probe_read_kernel((&raw mut value).cast(), size, address as _) };
    value
}

/// A value from the running process's memory, if its page is resident.
#[inline(always)]
pub fn user<T>(address: u64) -> Option<T> {
    // SAFETY: the helper checks the source, and we read only integers.
    unsafe { helpers::bpf_probe_read_user(address as *const T) }.ok()
}

/// A thread's ids in the tracer's pid namespace; 0 if it has none there.
#[derive(Clone, Copy)]
pub struct Ids {
    pub tid: u32,
    pub pid: u32,
}

impl Ids {
    #[inline(always)]
    pub fn from_word(word: u64) -> Ids {
        Ids { tid: word as u32, pid: (word >> 32) as u32 }
    }

    #[inline(always)]
    pub fn word(self) -> u64 {
        u64::from(self.pid) << 32 | u64::from(self.tid)
    }

    #[inline(always)]
    pub fn current() -> Ids {
        if offset!(has_host_pids) != 0 {
            Ids::from_word(helpers::bpf_get_current_pid_tgid())
        } else {
            Ids::from_word(nested_ids(Task::current().0))
        }
    }

    /// False for nearly every task that is not traced, at the cost of one load.
    #[inline(always)]
    pub fn watched(self) -> bool {
        self.pid != 0 && *watch_flag(self.pid) != 0
    }

    /// The same, and false for those that are only followed.
    #[inline(always)]
    pub fn may_be_target(self) -> bool {
        self.pid != 0 && *watch_flag(self.pid) & WATCH_TARGET != 0
    }

    #[inline(always)]
    pub fn may_have_wait_events(self) -> bool {
        *watch_flag(self.pid) & WATCH_WAIT_EVENTS != 0
    }

    #[inline(always)]
    pub fn process(self) -> Option<&'static mut Process> {
        if !self.watched() {
            return None;
        }
        entry(&PROCESSES, &self.pid).filter(|process| process.born_ns != 0)
    }

    #[inline(always)]
    pub fn watched_thread(self) -> Option<&'static mut Thread> {
        self.record().filter(|thread| thread.who.pid == self.pid)
    }

    #[inline(always)]
    fn record(self) -> Option<&'static mut Thread> {
        let thread = thread_slot(self.tid);
        if thread.who.tid == self.tid {
            return Some(thread);
        }
        cold_path();
        entry(&THREADS, &{ self.tid })
    }

    #[inline(always)]
    pub fn forget_thread(self) {
        match thread_slot(self.tid) {
            thread if thread.who.tid == self.tid => thread.who.tid = 0,
            _ => drop(THREADS.remove(self.tid)),
        }
    }

    #[inline(always)]
    pub fn who(self, process: &Process) -> Who {
        Who { born_ns: process.born_ns, tid: self.tid, pid: self.pid }
    }

    /// The record of a watched thread, made now if its process is traced.
    #[inline(always)]
    pub fn thread_or_new(self, task: impl FnOnce() -> Task) -> Option<&'static mut Thread> {
        if let Some(thread) = self.watched_thread() {
            return Some(thread);
        }
        cold_path();
        add_thread(self.tid, self.pid, self.process()?.born_ns, task().0);
        self.watched_thread()
    }
}

#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would take up stack")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_thread(tid: u32, pid: u32, born_ns: u64, task: u64) -> u32 {
    let (control, slot, task) = (maps::control(), thread_slot(tid), Task(task));
    if task.is_exiting() {
        return 0;
    }
    let thread = if slot.who.tid == 0 || slot.who.tid == tid {
        // Taken first, so that a thread on another CPU sees at once that it is.
        maps::store(&mut slot.who.tid, tid);
        let words = core::ptr::from_mut(slot).cast::<u64>();
        for word in size_of::<Who>() / 8..size_of::<Thread>() / 8 {
            // SAFETY: the word is inside the record, which holds only integers.
            unsafe { words.add(word).write_volatile(0) };
        }
        Some(slot)
    } else {
        THREADS.insert(tid, &BLANK_THREAD, 0).ok().and_then(|()| entry(&THREADS, &tid))
    };
    match (thread, element(&COSTS, maps::cpu())) {
        (Some(thread), _) => {
            (thread.who, thread.registers_at) =
                (Who { born_ns, tid, pid }, task.registers_at(control));
            thread.unhooked = u32::from(control.hooked == 0);
            (thread.thread_pointer, thread.task) = (task.thread_pointer(), task.0);
        }
        (None, Some(costs)) => {
            // A thread without a record comes here at each of its switches, so few are logged.
            costs.dropped_threads += 1;
            if offset!(is_verbose) != 0 && costs.dropped_threads.is_power_of_two() {
                aya_log_ebpf::warn!(&(), "no room for thread {} of process {}", tid, pid);
            }
        }
        (None, None) => {}
    }
    0
}

// SAFETY: the structure holds only integers. It is too large for the BPF stack.
static BLANK_THREAD: Thread = unsafe { core::mem::zeroed() };

/// Both ids of a task, for a tracer that is itself in a pid namespace.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn nested_ids(task: u64) -> u64 {
    let control = maps::control();
    let number = |task: u64| {
        let pid: u64 = kernel(task + offset!(task_thread_pid));
        let level: u32 = kernel(pid + offset!(pid_level));
        let [number, namespace]: [u64; 2] = kernel(upid(pid, control.namespace_level));
        let visible = u64::from(level) >= control.namespace_level && namespace == control.namespace;
        if visible { u64::from(number as u32) } else { 0 }
    };
    number(task) | number(kernel(task + offset!(task_group_leader))) << 32
}

/// The address of a `struct pid`'s number and namespace at one level.
#[inline(always)]
pub fn upid(pid: u64, level: u64) -> u64 {
    pid + offset!(pid_numbers) + level * UPID_BYTES
}

/// How often a task has left the CPU.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Switches {
    pub sleeps: u64,
    preemptions: u64,
}

impl Switches {
    #[inline(always)]
    pub fn all(self) -> u32 {
        (self.sleeps + self.preemptions) as u32
    }
}

/// From a `struct sched_info`. Its times are on the scheduler's clock.
#[derive(Clone, Copy, Default)]
pub struct SchedInfo {
    pub arrivals: u64,
    /// Without the wait that it is in now.
    pub queued_ns: u64,
    pub arrived_ns: u64,
    /// 0 unless it is in a queue.
    pub queued_since_ns: u64,
}

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Task {
        // SAFETY: the helper takes no arguments.
        Task(unsafe { generated::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn ids(self) -> Ids {
        Ids::from_word(if offset!(has_host_pids) != 0 {
            kernel(self.0 + offset!(task_pid))
        } else {
            nested_ids(self.0)
        })
    }

    #[inline(always)]
    pub fn state(self) -> u32 {
        kernel(self.0 + offset!(task_state))
    }

    #[inline(always)]
    pub fn switches(self) -> Switches {
        kernel(self.0 + offset!(task_sleeps))
    }

    /// Its time on the CPU since it last arrived there, as of the kernel's latest update.
    #[inline(always)]
    pub fn run_ns(self) -> u64 {
        kernel::<u64>(self.0 + offset!(task_ran)) - kernel::<u64>(self.0 + offset!(task_ran_before))
    }

    /// All zero if the kernel keeps none.
    #[inline(always)]
    pub fn sched_info(self) -> SchedInfo {
        match offset!(task_sched_info) {
            0 => SchedInfo::default(),
            at => {
                let [arrivals, queued_ns] = kernel(self.0 + at);
                let [arrived_ns, queued_since_ns] = kernel(self.0 + offset!(task_arrived));
                SchedInfo { arrivals, queued_ns, arrived_ns, queued_since_ns }
            }
        }
    }

    /// The system calls by which it has read or written, or 0 if the kernel does not count them.
    #[inline(always)]
    pub fn io_calls(self) -> u32 {
        match offset!(task_reads) {
            0 => 0,
            at => {
                let [reads, writes]: [u64; 2] = kernel(self.0 + at);
                reads.wrapping_add(writes) as u32
            }
        }
    }

    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        kernel::<u32>(self.0 + offset!(task_flags)) & PF_EXITING != 0
    }

    #[inline(always)]
    pub fn kernel_stack(self) -> u64 {
        kernel(self.0 + offset!(task_stack))
    }

    #[inline(always)]
    pub fn thread_pointer(self) -> u64 {
        kernel(self.0 + offset!(task_thread_pointer))
    }

    /// Where the task saves its user registers on entering the kernel.
    #[inline(always)]
    pub fn registers_at(self, control: &Control) -> u64 {
        self.kernel_stack() + control.registers_offset
    }
}

/// A task that is an argument of a typed tracepoint. Its fields can be loaded without a helper,
/// which matters in code that runs at every switch on the host.
#[derive(Clone, Copy)]
pub struct TaskArgument {
    typed: u64,
    /// Where the context holds it.
    at: u64,
}

impl TaskArgument {
    #[inline(always)]
    pub fn of<const INDEX: u64>(context: &impl EbpfContext) -> TaskArgument {
        let context = context.as_ptr() as u64;
        let typed;
        // SAFETY: the verifier counts the arguments. Older ones refuse a load through a sum,
        // which the compiler would share with `at`.
        unsafe {
            core::arch::asm!("{0} = *(u64 *)({1} + {2})", out(reg) typed, in(reg) context, const 8 * INDEX);
        }
        TaskArgument { typed, at: context + 8 * INDEX }
    }

    /// An iterator's task is null at its end.
    #[inline(always)]
    pub fn typed(self) -> Option<*mut c_void> {
        (self.typed != 0).then_some(self.typed as _)
    }

    #[inline(always)]
    fn field(self, offset: u64) -> u32 {
        // SAFETY: the verifier checks the load against the kernel's types.
        unsafe { (self.typed.wrapping_add(offset) as *const u32).read_volatile() }
    }

    /// Its plain address, which the verifier lets us pass around.
    #[inline(always)]
    pub fn task(self) -> Task {
        Task(kernel(self.at))
    }

    #[inline(always)]
    pub fn ids(self) -> Ids {
        if offset!(has_host_pids) != 0 {
            let at = offset!(task_pid);
            Ids { tid: self.field(at), pid: self.field(at + 4) }
        } else {
            cold_path();
            Ids::from_word(nested_ids(self.task().0))
        }
    }

    /// `None` before Linux 5.15. The verifier drops the branch that is not taken.
    #[inline(always)]
    pub fn saved_registers(self) -> Option<Typed> {
        // SAFETY: the verifier checks the argument's type.
        (offset!(has_task_pt_regs) != 0).then(
            #[inline(always)]
            || Typed(unsafe { generated::bpf_task_pt_regs(self.typed as _) } as _),
        )
    }

    #[inline(always)]
    pub fn state(self) -> u32 {
        self.field(offset!(task_state))
    }
}
