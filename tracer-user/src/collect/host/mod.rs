//! What the targets share with others: their CPUs, and their cgroups' quotas and memory.

mod neighbours;
pub mod resources;
pub mod stops;

use super::context::Context;
use super::output::Output;
use super::schedule::Schedule;
use crate::capture::Gauge;
use crate::process::cgroup::{self, CpuQuota, MemoryLimit};
use crate::process::{Tracker, usage};
use neighbours::Neighbours;
use std::collections::{BTreeMap, BTreeSet};

/// The kernel sums a cgroup's counters up when they are read, so that is done no oftener.
const READING_GAP_NS: u64 = 1_000_000_000;
/// The processes whose CPUs and cgroups are looked up. Their children have the same, as a rule.
const MOST_SURVEYED: usize = 16;
const MOST_REVIEWED: usize = 4;

pub struct Host {
    pub schedule: Schedule,
    pub neighbours: Neighbours,
    /// Each with a process under it.
    limits: BTreeMap<MemoryLimit, u32>,
    quotas: BTreeSet<CpuQuota>,
}

impl Host {
    pub fn new(tracker: &Tracker) -> Host {
        let pids = tracker.live_pids().chain(tracker.awaited());
        let pids: Vec<u32> = pids.take(MOST_SURVEYED).collect();
        Host {
            schedule: Schedule { last_ns: 0, gap_ns: READING_GAP_NS },
            neighbours: Neighbours::of(&pids),
            limits: pids.iter().filter_map(|pid| Some((MemoryLimit::of(*pid)?, *pid))).collect(),
            quotas: pids.iter().filter_map(|pid| CpuQuota::only_one_of(*pid)).collect(),
        }
    }

    /// CPUs may come online while we record, and limits may be set.
    pub fn review(&mut self, cx: &mut Context) {
        self.neighbours.check_cpus(&mut cx.out);
        let tops = cx.tracker.targets().filter(|process| process.is_top).take(MOST_REVIEWED);
        for pid in tops.map(|process| process.pid) {
            self.limits.extend(MemoryLimit::of(pid).map(|limit| (limit, pid)));
            self.quotas.extend(CpuQuota::only_one_of(pid));
            watch_throttling(pid, cx);
        }
    }

    pub fn read(&mut self, at_ns: u64, out: &mut Output) {
        self.neighbours.report(self.schedule.restart(at_ns), at_ns, out);
        for quota in &self.quotas {
            let Some((quota_us, period_us)) = quota.read() else { continue };
            out.gauge(Gauge::CPU_QUOTA_US, &quota.file.to_string_lossy(), at_ns, quota_us);
            out.gauge(Gauge::CPU_PERIOD_US, &quota.file.to_string_lossy(), at_ns, period_us);
        }
        for (limit, pid) in &self.limits {
            let ceiling =
                usage::available_bytes().and_then(|free| MemoryLimit::ceiling(*pid, free));
            if let Some((file, bytes)) = ceiling {
                out.gauge(Gauge::MEMORY_CEILING_BYTES, &file.to_string_lossy(), at_ns, bytes);
            }
            let (usage, path) = (limit.read(), limit.directory.to_string_lossy());
            for (name, value) in [
                (Gauge::MEMORY_LIMIT_BYTES, usage.limit_bytes),
                (Gauge::MEMORY_USED_BYTES, usage.used_bytes),
                (Gauge::RECLAIMED_BYTES, usage.reclaimed_bytes),
                (Gauge::REFAULTED_BYTES, usage.refaulted_bytes),
            ] {
                value.into_iter().for_each(|value| out.gauge(name, &path, at_ns, value));
            }
        }
    }
}

/// Has the kernel programs time the throttling from now on, if a process is under a quota.
pub fn watch_throttling(pid: u32, cx: &Context) {
    let is_off = cx.probes.programs.can_see_throttling && !cx.maps.control.watches_throttling();
    if is_off && cgroup::may_be_throttled(pid) {
        cx.maps.control.watch_throttling();
    }
}
