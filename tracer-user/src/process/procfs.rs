//! What `/proc` says about a process. One that has gone yields nothing.

use rustc_hash::FxHashMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// Lossy, because a process may put any bytes into its name.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

fn numbered_entries(directory: &str) -> Vec<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn pids() -> Vec<u32> {
    numbered_entries("/proc")
}

pub fn tids(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

pub fn thread_name(pid: u32, tid: u32) -> Option<String> {
    let name = read(format!("/proc/{pid}/task/{tid}/comm"))?;
    Some(name.strip_suffix('\n').unwrap_or(&name).to_owned())
}

/// The file that a process or thread runs. `None` for a thread of the kernel.
pub fn program(id: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{id}/exe")).ok()
}

pub struct Stat {
    pub parent: u32,
    pub is_zombie: bool,
    /// By a signal or a debugger.
    pub is_stopped: bool,
    pub is_held_by_debugger: bool,
    pub is_kernel_thread: bool,
    /// Up to 10 ms too high.
    pub age_ns: u64,
    /// Processes that were forked from one `exec` have the same.
    pub stack_start: u64,
}

pub fn stat(tid: u32) -> Option<Stat> {
    const PF_KTHREAD: u64 = 0x20_0000;
    let text = read(format!("/proc/{tid}/task/{tid}/stat"))?;
    let fields: Vec<&str> = text.rsplit_once(") ")?.1.split(' ').collect();
    Some(Stat {
        is_zombie: matches!(*fields.first()?, "Z" | "X"),
        is_stopped: matches!(*fields.first()?, "T" | "t"),
        is_held_by_debugger: *fields.first()? == "t",
        parent: fields.get(1)?.parse().ok()?,
        is_kernel_thread: fields.get(6)?.parse::<u64>().ok()? & PF_KTHREAD != 0,
        stack_start: fields.get(25)?.parse().ok()?,
        age_ns: {
            let tick_ns = 1_000_000_000 / rustix::param::clock_ticks_per_second();
            crate::sys::uptime_ns().saturating_sub(fields.get(19)?.parse::<u64>().ok()? * tick_ns)
        },
    })
}

/// Those that a thread has forked, the youngest last.
pub fn children(pid: u32, tid: u32) -> Vec<u32> {
    let list = read(format!("/proc/{pid}/task/{tid}/children")).unwrap_or_default();
    list.split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// A process, its parent, and so on.
pub fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(pid), |own| Some(stat(*own)?.parent).filter(|parent| *parent != 0))
}

pub fn has_ended(pid: u32) -> bool {
    stat(pid).is_none_or(|stat| stat.is_zombie && tids(pid).len() <= 1)
}

/// Whether it was sent SIGKILL. That stays pending until it has been reaped.
pub fn was_killed(pid: u32) -> bool {
    let status = read(format!("/proc/{pid}/status")).unwrap_or_default();
    let pending = word_in(&status, "ShdPnd").and_then(|mask| u64::from_str_radix(mask, 16).ok());
    pending.is_some_and(|mask| mask >> (libc::SIGKILL - 1) & 1 != 0)
}

/// The last word on a line of a thread's `status`.
pub fn word_in<'a>(status: &'a str, key: &str) -> Option<&'a str> {
    let line = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    line.split_whitespace().next_back()
}

fn number_in<T: FromStr>(status: &str, key: &str) -> Option<T> {
    word_in(status, key)?.parse().ok()
}

pub fn status_number(tid: u32, key: &str) -> Option<u32> {
    number_in(&read(format!("/proc/{tid}/status"))?, key)
}

/// The process that debugs it, if one does.
pub fn debugger(pid: u32) -> Option<u32> {
    status_number(pid, "TracerPid").filter(|debugger| *debugger != 0)
}

pub fn is_32_bit(tid: u32) -> bool {
    let mut start = [0; 5];
    let read =
        fs::File::open(format!("/proc/{tid}/exe")).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == *b"\x7fELF\x01"
}

/// The address at which its program began to run.
pub fn entry_point(tid: u32) -> Option<u64> {
    let words: Vec<u64> =
        bytemuck::pod_collect_to_vec(&fs::read(format!("/proc/{tid}/auxv")).ok()?);
    words.chunks_exact(2).find(|pair| pair[0] == libc::AT_ENTRY).map(|pair| pair[1])
}

/// How often a thread has left the CPU.
pub fn switches(tid: u32) -> u64 {
    let status = read(format!("/proc/{tid}/status")).unwrap_or_default();
    let keys = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
    keys.into_iter().filter_map(|key| number_in::<u64>(&status, key)).sum()
}

/// How often a thread has got a CPU.
pub fn arrivals(tid: u32) -> Option<u64> {
    read(format!("/proc/{tid}/schedstat"))?.split_whitespace().nth(2)?.parse().ok()
}

/// How many of these CPUs are online, and how long they have had nothing to run, in all.
pub fn idle_ns(cpus: &[u32]) -> (usize, u64) {
    let stat = read("/proc/stat").unwrap_or_default();
    let idle_ticks = |line: &str| {
        let mut numbers = line.strip_prefix("cpu")?.split(' ').map(|word| word.parse::<u64>().ok());
        numbers.next()?.filter(|cpu| cpus.contains(&(*cpu as u32)))?;
        // The second of these is idle while a task waits for the disk.
        numbers.skip(3).take(2).sum::<Option<u64>>()
    };
    let each: Vec<u64> = stat.lines().filter_map(idle_ticks).collect();
    let tick_ns = 1_000_000_000 / rustix::param::clock_ticks_per_second();
    (each.len(), each.iter().sum::<u64>() * tick_ns)
}

/// The CPUs that a thread may run on.
pub fn allowed_cpus(tid: u32) -> Vec<u32> {
    let status = read(format!("/proc/{tid}/status")).unwrap_or_default();
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    let online = aya::util::online_cpus().unwrap_or_default();
    let ranges = word_in(&status, "Cpus_allowed_list").unwrap_or_default().split(',');
    ranges.filter_map(range).flatten().filter(|cpu| online.contains(cpu)).collect()
}

/// A thread's id as its own pid namespace knows it.
pub fn own_id(tid: u32) -> u32 {
    status_number(tid, "NSpid").unwrap_or(tid)
}

/// The processes and all their descendants, parents first.
pub fn with_descendants(roots: &[u32]) -> Vec<u32> {
    let mut children: FxHashMap<u32, Vec<u32>> = FxHashMap::default();
    for pid in pids() {
        if let Some(stat) = stat(pid).filter(|_| !roots.contains(&pid)) {
            children.entry(stat.parent).or_default().push(pid);
        }
    }
    let (mut found, mut next) = (roots.to_vec(), 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found
}

/// An executable mapping.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CodeMapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub device: (u32, u32),
    pub inode: u64,
    pub path: String,
}

pub fn code_mappings(tid: u32) -> Vec<CodeMapping> {
    code_of(tid).0
}

/// The same, and then the code that is not of a file and follows the start of one, with that start.
pub fn code_of(tid: u32) -> (Vec<CodeMapping>, Vec<(CodeMapping, CodeMapping)>) {
    let maps = read(format!("/proc/{tid}/maps")).unwrap_or_default();
    let pairs = maps.lines().zip(maps.lines().skip(1));
    let after_files = pairs
        .filter_map(|(before, line)| Some((code_mapping(line)?, mapping(before, 'r')?)))
        .filter(|(code, file)| {
            file.inode != 0
                && file.offset == 0
                && file.end == code.start
                && file.inode != code.inode
        });
    (maps.lines().filter_map(code_mapping).collect(), after_files.collect())
}

/// The writable ranges that no file backs.
pub fn anonymous_ranges(tid: u32) -> Vec<std::ops::Range<u64>> {
    let maps = read(format!("/proc/{tid}/maps")).unwrap_or_default();
    let writable = maps.lines().filter_map(|line| mapping(line, 'w'));
    writable
        .filter(|mapping| mapping.inode == 0)
        .map(|mapping| mapping.start..mapping.end)
        .collect()
}

fn code_mapping(line: &str) -> Option<CodeMapping> {
    mapping(line, 'x')
}

fn mapping(line: &str, right: char) -> Option<CodeMapping> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    fields.next().filter(|access| access.contains(right))?;
    let offset = hex(fields.next()?)?;
    let (major, minor) = fields.next()?.split_once(':')?;
    Some(CodeMapping {
        start: hex(start)?,
        end: hex(end)?,
        offset,
        device: (hex(major)? as u32, hex(minor)? as u32),
        inode: fields.next()?.parse().ok()?,
        path: fields.next().unwrap_or_default().trim_start().to_owned(),
    })
}

/// The names of a sleeping thread's kernel frames, innermost first.
pub fn kernel_frames(tid: u32) -> Vec<String> {
    let text = read(format!("/proc/{tid}/stack")).unwrap_or_default();
    let name = |line: &str| Some(line.split_once("] ")?.1.split(['+', '.']).next()?.to_owned());
    text.lines().filter_map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_shows_from_the_signal_on() {
        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        let before = was_killed(child.id());
        child.kill().unwrap();
        let after = was_killed(child.id());
        child.wait().unwrap();
        assert_eq!((before, after), (false, true));
    }

    #[test]
    fn only_executable_lines_are_code_and_paths_keep_their_spaces() {
        let line = "7f10-7f20 r-xp 00026000 fe:01 42      /opt/my lib.so (deleted)";
        let path = "/opt/my lib.so (deleted)".to_owned();
        let expected = CodeMapping {
            start: 0x7f10,
            end: 0x7f20,
            offset: 0x26000,
            device: (254, 1),
            inode: 42,
            path,
        };
        assert_eq!(code_mapping(line), Some(expected));
        assert_eq!(code_mapping(&line.replace("r-xp", "rw-p")), None);
        assert_eq!(code_mapping("10-20 rwxp 00000000 00:00 0 ").unwrap().path, "");
    }
}
