//! Perf events.

use super::shared::SharedMemory;
use super::{check, new_fd, page_bytes};
use perf_event_open_sys::bindings::{self as abi, perf_event_attr, perf_event_mmap_page};
use perf_event_open_sys::{ioctls, perf_event_open};
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

const HEAD_OFFSET: usize = offset_of!(perf_event_mmap_page, data_head);
const TAIL_OFFSET: usize = offset_of!(perf_event_mmap_page, data_tail);

#[derive(Clone, Copy)]
pub enum Counter {
    CpuClock,
    PageFaults,
}

/// An older kernel accepts a longer structure than its own if the excess is all zeros.
fn attributes(kind: abi::perf_type_id, config: u32) -> perf_event_attr {
    let size = size_of::<perf_event_attr>() as u32;
    perf_event_attr { type_: kind, size, config: config.into(), ..Default::default() }
}

pub struct Event(OwnedFd);

impl Event {
    fn open(mut attributes: perf_event_attr, task: i32, cpu: i32) -> io::Result<Event> {
        let flags = abi::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: the attributes are as long as they say.
        new_fd(unsafe { perf_event_open(&mut attributes, task, cpu, -1, flags) }.into()).map(Event)
    }

    /// Sets a uprobe's breakpoints, in one task's address space or in all.
    ///
    /// The breakpoints and the program belong to the probe, so they work on every CPU although
    /// the event is disabled and bound to one. Otherwise the kernel would stop and start each
    /// event at each switch of the task, which can halve its speed.
    pub fn uprobe(id: u32, task: Option<u32>) -> io::Result<Event> {
        let mut attributes = attributes(abi::PERF_TYPE_TRACEPOINT, id);
        attributes.sample_period = 1;
        attributes.set_disabled(1);
        // Any CPU will do that is online, which the first need not be.
        let cpu = rustix::thread::sched_getcpu() as i32;
        Event::open(attributes, task.map_or(-1, |task| task as i32), cpu)
    }

    pub fn sampler(counter: Counter, period: u64, cpu: u32) -> io::Result<Event> {
        let config = match counter {
            Counter::CpuClock => abi::PERF_COUNT_SW_CPU_CLOCK,
            Counter::PageFaults => abi::PERF_COUNT_SW_PAGE_FAULTS,
        };
        let mut attributes = attributes(abi::PERF_TYPE_SOFTWARE, config);
        attributes.sample_period = period;
        attributes.set_exclude_idle(1);
        Event::open(attributes, -1, cpu as i32)
    }

    pub fn raw_fd(&self) -> i32 {
        self.0.as_raw_fd()
    }

    pub fn set_program(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: the argument is a descriptor, not a pointer.
        check(unsafe { ioctls::SET_BPF(self.0.as_raw_fd(), program.as_raw_fd() as u32) }).map(drop)
    }

    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        let request = if enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: the argument is a set of flags, not a pointer.
        check(unsafe { request(self.0.as_raw_fd(), 0) }).map(drop)
    }

    pub fn set_period(&self, period: u64) -> io::Result<()> {
        // The binding passes its number on as it is, and the kernel takes that for an address.
        let address = (&raw const period).expose_provenance() as u64;
        // SAFETY: the argument points at the word that the kernel reads.
        check(unsafe { ioctls::PERIOD(self.0.as_raw_fd(), address) }).map(drop)
    }
}

/// One CPU's records of forks, execs, exits, names and code mappings. Each ends in its time.
pub struct TaskRecords {
    event: Event,
    memory: SharedMemory,
}

impl TaskRecords {
    pub const BYTES: usize = 256 << 10;

    pub fn open(cpu: u32) -> io::Result<TaskRecords> {
        let mut attributes = attributes(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_DUMMY);
        attributes.set_task(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        // Each record carries a time, on the clock of the kernel programs.
        attributes.set_sample_id_all(1);
        attributes.sample_type = abi::PERF_SAMPLE_TIME.into();
        attributes.set_use_clockid(1);
        attributes.clockid = libc::CLOCK_MONOTONIC;
        // The first byte wakes the reader.
        attributes.set_watermark(1);
        attributes.wakeup_watermark = 1;
        let event = Event::open(attributes, -1, cpu as i32)?;
        let memory = SharedMemory::map(event.0.as_fd(), page_bytes() + Self::BYTES)?;
        Ok(TaskRecords { event, memory })
    }

    /// Takes all the records that wait, one after another.
    pub fn take(&mut self) -> Vec<u8> {
        let head = self.memory.word(HEAD_OFFSET).load(Ordering::Acquire);
        let tail = self.memory.word(TAIL_OFFSET).load(Ordering::Relaxed);
        let mut bytes = vec![0; (head - tail) as usize];
        if !bytes.is_empty() {
            let start = tail as usize % Self::BYTES;
            let before_end = bytes.len().min(Self::BYTES - start);
            let (first, wrapped) = bytes.split_at_mut(before_end);
            self.memory.read_into(page_bytes() + start, first);
            self.memory.read_into(page_bytes(), wrapped);
            self.memory.word(TAIL_OFFSET).store(head, Ordering::Release);
        }
        bytes
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.event.0.as_fd()
    }
}
