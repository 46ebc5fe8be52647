//! Perf events.

use super::shared::SharedMemory;
use super::{check, new_fd, page_bytes};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

const SOFTWARE: u32 = 1;
const TRACEPOINT: u32 = 2;

const DISABLED: u64 = 1;
const EXCLUDE_IDLE: u64 = 1 << 7;
const MMAP: u64 = 1 << 8;
const COMM: u64 = 1 << 9;
const TASK: u64 = 1 << 13;
const WATERMARK: u64 = 1 << 14;
const SAMPLE_ID_ALL: u64 = 1 << 18;
const MMAP2: u64 = 1 << 23;
const COMM_EXEC: u64 = 1 << 24;
const USE_CLOCKID: u64 = 1 << 25;
const SAMPLE_TIME: u64 = 4;

const SET_PERIOD: libc::Ioctl = 0x4008_2404;
const SET_BPF: libc::Ioctl = 0x4004_2408;

const HEAD_OFFSET: usize = 1024;
const TAIL_OFFSET: usize = 1032;

#[derive(Default)]
#[repr(C)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    sample_period: u64,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    wakeup: u32,
    unused: [u32; 10],
    clock: i32,
}

#[derive(Clone, Copy)]
pub enum Counter {
    CpuClock = 0,
    PageFaults = 2,
}

pub struct Event(OwnedFd);

impl Event {
    fn open(mut attributes: Attributes, task: i32, cpu: i32) -> io::Result<Event> {
        const CLOEXEC: u64 = 8;
        attributes.size = size_of::<Attributes>() as u32;
        let attributes = &raw const attributes;
        // SAFETY: the attributes are as long as they say.
        let fd =
            unsafe { libc::syscall(libc::SYS_perf_event_open, attributes, task, cpu, -1, CLOEXEC) };
        new_fd(fd).map(Event)
    }

    /// Sets a uprobe's breakpoints, in one task's address space or in all.
    ///
    /// The breakpoints and the program belong to the probe, so they work on every CPU although
    /// the event is disabled and bound to one. Otherwise the kernel would stop and start each
    /// event at each switch of the task, which can halve its speed.
    pub fn uprobe(id: u32, task: Option<u32>) -> io::Result<Event> {
        let attributes = Attributes {
            kind: TRACEPOINT,
            config: id.into(),
            sample_period: 1,
            flags: DISABLED,
            ..Attributes::default()
        };
        Event::open(attributes, task.map_or(-1, |task| task as i32), 0)
    }

    pub fn sampler(counter: Counter, period: u64, cpu: u32) -> io::Result<Event> {
        let (config, flags) = (counter as u64, EXCLUDE_IDLE);
        let attributes = Attributes {
            kind: SOFTWARE,
            config,
            sample_period: period,
            flags,
            ..Attributes::default()
        };
        Event::open(attributes, -1, cpu as i32)
    }

    pub fn set_program(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: the argument is a descriptor, not a pointer.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), SET_BPF, program.as_raw_fd()) }).map(drop)
    }

    pub fn set_period(&self, period: u64) -> io::Result<()> {
        // SAFETY: the argument points at the word that the kernel reads.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), SET_PERIOD, &raw const period) }).map(drop)
    }
}

/// One CPU's records of forks, execs, exits, names and code mappings. Each ends in its time.
pub struct TaskRecords {
    event: Event,
    memory: SharedMemory,
}

impl TaskRecords {
    const BYTES: usize = 256 << 10;

    pub fn open(cpu: u32) -> io::Result<TaskRecords> {
        const DUMMY: u64 = 9;
        let attributes = Attributes {
            kind: SOFTWARE,
            config: DUMMY,
            sample_type: SAMPLE_TIME,
            flags: MMAP | MMAP2 | COMM | COMM_EXEC | TASK | WATERMARK | SAMPLE_ID_ALL | USE_CLOCKID,
            wakeup: 1,
            clock: libc::CLOCK_MONOTONIC,
            ..Attributes::default()
        };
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
