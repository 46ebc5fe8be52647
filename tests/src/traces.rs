//! What a tracer could leave behind, in its target and in the kernel.

use crate::{command, run};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

/// The code of each file that a process maps, breakpoints and all, by its address.
#[derive(PartialEq)]
pub struct Text(BTreeMap<u64, Vec<u8>>);

impl Text {
    pub fn of(pid: u32) -> Self {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
        let read = |line: &str| {
            let mut bounds =
                line.split([' ', '-']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
            let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            memory.read_exact_at(&mut bytes, start).unwrap();
            (start, bytes)
        };
        let code = maps.lines().filter(|line| line.contains(" r-xp ") && line.contains(" /"));
        Self(code.map(read).collect())
    }

    /// The addresses at which the process's code is now another.
    pub fn changes(&self, pid: u32) -> Vec<u64> {
        let (now, mut changes) = (Self::of(pid), Vec::new());
        for (start, old) in self.0.iter().filter(|(start, old)| now.0[start] != **old) {
            let bytes = (*start..).zip(old.iter().zip(&now.0[start]));
            changes.extend(bytes.filter(|(_, (old, new))| old != new).map(|(address, _)| address));
        }
        changes
    }
}

/// The ids of the BPF programs that a process has open.
pub fn bpf_programs(pid: u32) -> Vec<String> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
    let infos: String = descriptors.filter_map(|fd| fs::read_to_string(fd.path()).ok()).collect();
    infos.lines().filter_map(|line| Some(line.strip_prefix("prog_id:")?.trim().into())).collect()
}

pub fn is_any_loaded(programs: &[String]) -> bool {
    let loaded = run(&mut command("/usr/sbin/bpftool", ["prog", "list"]));
    let mut ids = loaded.lines().filter_map(|line| Some(line.split_once(':')?.0));
    ids.any(|id| programs.iter().any(|program| program == id))
}

pub fn bpf_pins() -> usize {
    fs::read_dir("/sys/fs/bpf").map_or(0, Iterator::count)
}
