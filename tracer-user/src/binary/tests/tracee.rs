//! A child process under ptrace, whose stacks are unwound with our rows.

use super::fixtures::open;
use crate::binary::elf::u64_at;
use crate::binary::{Binary, ElfAddress, FileOffset};
use rustix::process::{Pid, WaitOptions, waitpid};
use stalltrace_common::rule::rule_at;
use stalltrace_common::unwind::{Arch, End, MAX_USER_FRAMES, Memory, Registers, step};
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub struct Tracee {
    child: Child,
    memory: File,
    /// Each with the bias of its file.
    mappings: Vec<(Range<u64>, u64, Binary)>,
}

impl Memory for &Tracee {
    fn word(&mut self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.memory.read_exact_at(&mut bytes, address).ok().map(|()| u64::from_le_bytes(bytes))
    }
}

fn ptrace(request: libc::c_uint, tid: i32, registers: Option<&mut libc::user_regs_struct>) {
    let data = registers.map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: the requests that use `data` get a whole register set.
    assert_eq!(unsafe { libc::ptrace(request, tid, 0usize, data) }, 0);
}

/// Whether the thread has stopped, and not ended.
fn wait(tid: i32) -> bool {
    let any_thread = WaitOptions::from_bits_retain(libc::__WALL as u32);
    matches!(waitpid(Pid::from_raw(tid), any_thread), Ok(Some((_, status))) if status.stopped())
}

fn all_registers(tid: i32) -> libc::user_regs_struct {
    // SAFETY: the struct holds only integers.
    let mut all: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    ptrace(libc::PTRACE_GETREGS, tid, Some(&mut all));
    all
}

pub fn registers(tid: i32) -> Registers {
    let all = all_registers(tid);
    Registers { pc: all.rip, sp: all.rsp, fp: all.rbp, ..Registers::default() }
}

impl Tracee {
    fn new(child: Child) -> Tracee {
        let memory = File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/{}/mem", child.id()))
            .unwrap();
        Tracee { child, memory, mappings: Vec::new() }
    }

    /// Stopped at its very first instruction.
    pub fn stopped(program: &Path) -> Tracee {
        let mut command = Command::new(program);
        // No rule can describe the frame in which the loader binds a function lazily.
        command.env_clear().env("LD_BIND_NOW", "1");
        let trace_me = || {
            ptrace(libc::PTRACE_TRACEME, 0, None);
            Ok(())
        };
        // SAFETY: the closure makes one system call, and takes no lock.
        let child = unsafe { command.pre_exec(trace_me) }.spawn().unwrap();
        assert!(wait(child.id() as i32));
        Tracee::new(child)
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Lets the loader run at full speed, up to a breakpoint at the program's entry point.
    pub fn run_to_entry(&self) {
        let vector = fs::read(format!("/proc/{}/auxv", self.pid())).unwrap();
        let mut pairs = vector.chunks(16).map(|pair| [0, 8].map(|at| u64_at(pair, at).unwrap()));
        let [_, entry] = pairs.find(|[kind, _]| *kind == libc::AT_ENTRY).unwrap();
        let original = (&mut &*self).word(entry).unwrap() as u8;
        self.memory.write_all_at(&[0xcc], entry).unwrap();
        ptrace(libc::PTRACE_CONT, self.pid(), None);
        assert!(wait(self.pid()));
        self.memory.write_all_at(&[original], entry).unwrap();
        let mut all = libc::user_regs_struct { rip: entry, ..all_registers(self.pid()) };
        ptrace(libc::PTRACE_SETREGS, self.pid(), Some(&mut all));
    }

    /// False once the program has ended.
    pub fn step(&self) -> bool {
        ptrace(libc::PTRACE_SINGLESTEP, self.pid(), None);
        wait(self.pid())
    }

    /// The stack of each thread, root first, once it has written a byte and all of them sleep.
    pub fn sleeping_stacks(program: &Path) -> Vec<(Vec<String>, End)> {
        let mut child = Command::new(program).arg("sleep").stdout(Stdio::piped()).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        let tids = loop {
            let tasks = fs::read_dir(format!("/proc/{}/task", child.id())).unwrap();
            let tids: Vec<i32> = tasks
                .map(|task| task.unwrap().file_name().to_str().unwrap().parse().unwrap())
                .collect();
            let read = |tid: &i32, file| {
                fs::read_to_string(format!("/proc/{}/task/{tid}/{file}", child.id())).unwrap()
            };
            let all_sleep = tids.iter().all(|tid| read(tid, "stat").contains(") S "));
            if all_sleep || Instant::now() > deadline {
                break tids;
            }
            std::thread::sleep(Duration::from_millis(10));
        };
        let mut tracee = Tracee::new(child);
        let stack = |tid: i32| {
            ptrace(libc::PTRACE_SEIZE, tid, None);
            ptrace(libc::PTRACE_INTERRUPT, tid, None);
            assert!(wait(tid));
            let (addresses, end) = tracee.walk(registers(tid));
            ptrace(libc::PTRACE_DETACH, tid, None);
            (addresses.iter().rev().map(|address| tracee.name_at(*address)).collect(), end)
        };
        tids.into_iter().map(stack).collect()
    }

    pub fn name_at(&mut self, address: u64) -> String {
        let function =
            self.locate(address).and_then(|(binary, address)| binary.function_at(address));
        function.and_then(|function| function.name).unwrap_or("?").into()
    }

    /// The code address of each frame, innermost first.
    pub fn walk(&mut self, mut frame: Registers) -> (Vec<u64>, End) {
        let mut addresses = Vec::new();
        while addresses.len() < MAX_USER_FRAMES {
            addresses.push(frame.code_address());
            let Some((binary, address)) = self.locate(frame.code_address()) else {
                return (addresses, End::UnknownCode);
            };
            let rule = rule_at(binary.unwind_rows(), address.0);
            match step(Arch::X86_64, rule, &frame, &mut &*self) {
                Ok(caller) => frame = caller,
                Err(end) => return (addresses, end),
            }
        }
        (addresses, End::TooDeep)
    }

    pub fn locate(&mut self, address: u64) -> Option<(&Binary, ElfAddress)> {
        if !self.mappings.iter().any(|(range, ..)| range.contains(&address)) {
            let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid())).unwrap();
            self.mappings.push(maps.lines().find_map(|line| self.mapping(line, address))?);
        }
        let (_, bias, binary) =
            self.mappings.iter().find(|(range, ..)| range.contains(&address))?;
        Some((binary, ElfAddress(address - bias)))
    }

    fn mapping(&self, line: &str, address: u64) -> Option<(Range<u64>, u64, Binary)> {
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let [range, "r-xp", offset, _, _, path] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let range = range.split_once('-').map(|(start, end)| hex(start)..hex(end))?;
        range.contains(&address).then_some(())?;
        let binary = if path == "[vdso]" {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            self.memory.read_exact_at(&mut bytes, range.start).unwrap();
            Binary::from_bytes(bytes, path).unwrap()
        } else {
            open(path)
        };
        let bias = range.start - binary.address_of_mapping(FileOffset(hex(offset))).unwrap().0;
        Some((range, bias, binary))
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // One that was stepped to its end has been reaped, and its pid is no longer ours.
        if matches!(self.child.try_wait(), Ok(None)) {
            self.child.kill().unwrap();
            self.child.wait().unwrap();
        }
    }
}
