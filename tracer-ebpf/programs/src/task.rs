//! Reading a `task_struct`, and finding our records of it.

use crate::arch;
use crate::maps::{self, COSTS, PROCESSES, THREADS, WATCHED, element, entry, offset, opaque};
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::{self, generated};
use stalltrace_common::control::Control;
use stalltrace_common::records::{self, Process, Thread, Who};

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
    fn from_word(word: u64) -> Ids {
        Ids { tid: word as u32, pid: (word >> 32) as u32 }
    }

    #[inline(always)]
    pub fn current(control: &Control) -> Ids {
        if control.namespace_level == 0 {
            Ids::from_word(helpers::bpf_get_current_pid_tgid())
        } else {
            Ids::from_word(nested_ids(Task::current().0))
        }
    }

    /// False for nearly every task that is not traced, at the cost of one load.
    #[inline(always)]
    pub fn watched(self) -> bool {
        watch_flag(self.pid).is_some_and(|flag| *flag != 0)
    }

    #[inline(always)]
    pub fn process(self) -> Option<&'static mut Process> {
        if !self.watched() {
            return None;
        }
        entry(&PROCESSES, &self.pid).filter(|process| process.born_ns != 0)
    }

    #[inline(always)]
    pub fn thread(self) -> Option<&'static mut Thread> {
        if !self.watched() {
            return None;
        }
        entry(&THREADS, &self.tid).filter(|thread| thread.who.pid == self.pid)
    }

    #[inline(always)]
    pub fn who(self, process: &Process) -> Who {
        Who { born_ns: process.born_ns, tid: self.tid, pid: self.pid }
    }

    /// The record of a traced process's thread, made now if need be.
    #[inline(always)]
    pub fn thread_or_new(self, process: &Process, task: Task) -> Option<&'static mut Thread> {
        if let Some(thread) = entry(&THREADS, &self.tid) {
            thread.who = self.who(process);
            return Some(thread);
        }
        if task.is_exiting() {
            return None;
        }
        if THREADS.insert(self.tid, &BLANK_THREAD, BPF_NOEXIST.into()).is_err() {
            element(&COSTS, maps::cpu())?.dropped_threads += 1;
        }
        let thread = entry(&THREADS, &self.tid)?;
        thread.who = self.who(process);
        Some(thread)
    }
}

// SAFETY: the structure holds only integers. It is too large for the BPF stack.
static BLANK_THREAD: Thread = unsafe { core::mem::zeroed() };

#[inline(always)]
pub fn watch_flag(pid: u32) -> Option<&'static mut u8> {
    element(&WATCHED, 0)?.get_mut(opaque(pid.into()) as usize % records::WATCHED)
}

/// Both ids of a task, for a tracer that is itself in a pid namespace.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn nested_ids(task: u64) -> u64 {
    let Some(control) = element(&maps::CONTROL, 0) else { return 0 };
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
    pub fn ids(self, control: &Control) -> Ids {
        Ids::from_word(if control.namespace_level == 0 {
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

    /// Copies the user registers that the task saved on entering the kernel.
    #[inline(always)]
    pub fn saved_registers(self, control: &Control, into: &mut [u64; arch::WORDS]) {
        let address = self.kernel_stack() + control.registers_offset;
        let size = size_of_val(into) as u32;
        // SAFETY: the helper checks the source, and clears the destination if it is bad.
        unsafe { generated::bpf_probe_read_kernel(into.as_mut_ptr().cast(), size, address as _) };
    }
}
