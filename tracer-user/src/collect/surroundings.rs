//! Gauges of what the targets share with others: their CPUs, and their cgroups' memory.

use super::translate::Translator;
use crate::capture::{Aspect, Gauge};
use crate::observation::Observation;
use crate::process::cgroup::{self, CpuQuota, MemoryLimit};
use crate::process::{Tracker, procfs, usage};
use rustc_hash::FxHashSet;
use stalltrace_common::records::{LOST_STACK, Sum, SumKey};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

/// The kernel sums a cgroup's counters up when they are read, so that is done no oftener.
const READING_GAP_NS: u64 = 1_000_000_000;
/// The processes whose CPUs and cgroups are looked up. Their children have the same, as a rule.
const MOST_SURVEYED: usize = 16;
const MOST_REVIEWED: usize = 4;
const MOST_NEIGHBOURS: usize = 200;
const MOST_PIDS: usize = 1000;
const OTHERS: &str = "other processes";

#[derive(Default)]
struct Neighbour {
    cpu_ns: u64,
    pids: FxHashSet<u32>,
    /// One that runs another program than the targets and we do.
    stranger: Option<u32>,
    /// What `cpu_ns` was at its last reading.
    reported_ns: Option<u64>,
}

#[derive(Default)]
pub struct Surroundings {
    /// Those that a target may run on.
    cpus: BTreeSet<u32>,
    /// All that were online at the start, and so have our perf events.
    online: Vec<u32>,
    /// Each with a process under it.
    limits: BTreeMap<MemoryLimit, u32>,
    quotas: BTreeSet<CpuQuota>,
    /// Those that the targets run, and ours.
    programs: BTreeSet<PathBuf>,
    neighbours: BTreeMap<String, Neighbour>,
    read_ns: u64,
}

impl Surroundings {
    pub fn new(tracker: &Tracker) -> Surroundings {
        let pids = tracker.live().map(|process| process.pid).chain(tracker.awaited());
        let pids: Vec<u32> = pids.take(MOST_SURVEYED).collect();
        Surroundings {
            cpus: pids.iter().flat_map(|pid| procfs::allowed_cpus(*pid)).collect(),
            online: aya::util::online_cpus().unwrap_or_default(),
            limits: pids.iter().filter_map(|pid| Some((MemoryLimit::of(*pid)?, *pid))).collect(),
            quotas: pids.iter().filter_map(|pid| CpuQuota::only_one_of(*pid)).collect(),
            programs: pids
                .iter()
                .copied()
                .chain([std::process::id()])
                .filter_map(procfs::program)
                .collect(),
            ..Surroundings::default()
        }
    }

    /// A limit may be set while we record. Gives whether a target may be throttled now.
    pub fn review_limits(&mut self, tracker: &Tracker) -> bool {
        let tops = tracker.live().filter(|process| process.is_top).take(MOST_REVIEWED);
        let mut may_be_throttled = false;
        for pid in tops.map(|process| process.pid) {
            self.limits.extend(MemoryLimit::of(pid).map(|limit| (limit, pid)));
            self.quotas.extend(CpuQuota::only_one_of(pid));
            may_be_throttled |= cgroup::may_be_throttled(pid);
        }
        may_be_throttled
    }

    pub fn cpus(&self) -> u32 {
        self.cpus.len() as u32
    }

    /// A CPU that goes offline loses its perf events, and one that comes online has none.
    pub fn check_cpus(&mut self, translator: &mut Translator) {
        let Ok(now) = aya::util::online_cpus() else { return };
        self.online.retain(|cpu| now.contains(cpu));
        for cpu in now.iter().filter(|cpu| !self.online.contains(cpu)) {
            let why = format!(
                "CPU {cpu} came online during the recording, so its samples, page faults and new \
                 code are missing. Record again"
            );
            translator.miss(Aspect::Cpu, why);
        }
    }

    pub fn add_neighbour(&mut self, key: &SumKey, sum: &Sum) {
        if !self.cpus.contains(&key.cpu.into()) {
            return;
        }
        let padded = [key.stack, key.class.object].map(u64::to_ne_bytes).concat();
        let mut name =
            String::from_utf8_lossy(padded.split(|byte| *byte == 0).next().unwrap_or_default())
                .into_owned();
        if key.stack == LOST_STACK
            || (self.neighbours.len() >= MOST_NEIGHBOURS && !self.neighbours.contains_key(&name))
        {
            name = OTHERS.to_owned();
        }
        let (neighbour, pid) = (self.neighbours.entry(name.clone()).or_default(), key.who.pid);
        neighbour.cpu_ns += sum.value;
        let is_new = neighbour.pids.len() < MOST_PIDS && neighbour.pids.insert(pid);
        if is_new && neighbour.stranger.is_none() {
            // The pid may be of another namespace than ours, or have been taken again.
            let own_name = procfs::thread_name(pid, pid).unwrap_or_default();
            let is_other = procfs::program(pid).is_some_and(|own| !self.programs.contains(&own));
            neighbour.stranger = (is_other && own_name == name).then_some(pid);
        }
    }

    pub fn read_if_due(&mut self, at_ns: u64, out: &mut Vec<Observation>) {
        if at_ns >= self.read_ns + READING_GAP_NS {
            self.read(at_ns, out);
        }
    }

    pub fn read(&mut self, at_ns: u64, out: &mut Vec<Observation>) {
        let before_ns = std::mem::replace(&mut self.read_ns, at_ns);
        let mut report = |name: &str, subject: &str, at_ns, value| {
            out.push(Observation::Gauge {
                name: name.into(),
                subject: subject.into(),
                at_ns,
                value,
            });
        };
        for (name, neighbour) in &mut self.neighbours {
            match neighbour.reported_ns.replace(neighbour.cpu_ns) {
                Some(cpu_ns) if cpu_ns == neighbour.cpu_ns => continue,
                Some(_) => {}
                None => report(Gauge::NEIGHBOUR_CPU_NS, name, before_ns, 0),
            }
            report(Gauge::NEIGHBOUR_CPU_NS, name, at_ns, neighbour.cpu_ns);
            report(Gauge::NEIGHBOUR_PROCESSES, name, at_ns, neighbour.pids.len() as u64);
            if let Some(pid) = neighbour.stranger {
                report(Gauge::NEIGHBOUR_PID, name, at_ns, pid.into());
            }
        }
        for quota in &self.quotas {
            let Some((quota_us, period_us)) = quota.read() else { continue };
            report(Gauge::CPU_QUOTA_US, &quota.file.to_string_lossy(), at_ns, quota_us);
            report(Gauge::CPU_PERIOD_US, &quota.file.to_string_lossy(), at_ns, period_us);
        }
        for (limit, pid) in &self.limits {
            let ceiling =
                usage::available_bytes().and_then(|free| MemoryLimit::ceiling(*pid, free));
            if let Some((file, bytes)) = ceiling {
                report(Gauge::MEMORY_CEILING_BYTES, &file.to_string_lossy(), at_ns, bytes);
            }
            let (usage, path) = (limit.read(), limit.directory.to_string_lossy());
            for (name, value) in [
                (Gauge::MEMORY_LIMIT_BYTES, usage.limit_bytes),
                (Gauge::MEMORY_USED_BYTES, usage.used_bytes),
                (Gauge::RECLAIMED_BYTES, usage.reclaimed_bytes),
                (Gauge::REFAULTED_BYTES, usage.refaulted_bytes),
            ] {
                value.into_iter().for_each(|value| report(name, &path, at_ns, value));
            }
        }
    }
}
