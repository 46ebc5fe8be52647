//! The targets' CPUs, and the other processes that run on them.

use crate::capture::{Aspect, Gauge};
use crate::collect::files::unpadded;
use crate::collect::output::Output;
use crate::process::procfs;
use rustc_hash::FxHashSet;
use stalltrace_common::records::{LOST_STACK, Sum, SumKey};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

const MOST_NEIGHBOURS: usize = 200;
const MOST_PIDS: usize = 1000;
const OTHERS: &str = "other processes";

#[derive(Default)]
struct Neighbour {
    cpu_ns: u64,
    pids: FxHashSet<u32>,
    /// One that runs another program than the targets and we do.
    stranger: Option<u32>,
    /// What `cpu_ns` was when it was last reported.
    reported_ns: Option<u64>,
}

pub struct Neighbours {
    /// Those that a target may run on.
    pub cpus: BTreeSet<u32>,
    /// All that were online at the start, and so have our perf events.
    online: Vec<u32>,
    /// Those that the targets run, and ours.
    programs: BTreeSet<PathBuf>,
    by_name: BTreeMap<String, Neighbour>,
}

impl Neighbours {
    pub fn of(pids: &[u32]) -> Neighbours {
        let with_ours = pids.iter().copied().chain([std::process::id()]);
        Neighbours {
            cpus: pids.iter().flat_map(|pid| procfs::allowed_cpus(*pid)).collect(),
            online: aya::util::online_cpus().unwrap_or_default(),
            programs: with_ours.filter_map(procfs::program).collect(),
            by_name: BTreeMap::new(),
        }
    }

    /// A CPU that goes offline loses its perf events, and one that comes online has none.
    pub fn check_cpus(&mut self, out: &mut Output) {
        let Ok(now) = aya::util::online_cpus() else { return };
        self.online.retain(|cpu| now.contains(cpu));
        for cpu in now.iter().filter(|cpu| !self.online.contains(cpu)) {
            let why = format!(
                "CPU {cpu} came online during the recording, so its samples, page faults and new \
                 code are missing. Record again"
            );
            out.blind(Aspect::Cpu, why);
        }
    }

    pub fn add(&mut self, key: &SumKey, sum: Sum) {
        if !self.cpus.contains(&key.cpu.into()) {
            return;
        }
        let padded = [key.stack, key.class.object].map(u64::to_ne_bytes).concat();
        let (name, pid) = (&*unpadded(&padded), key.who.pid);
        let has_room = self.by_name.len() < MOST_NEIGHBOURS || self.by_name.contains_key(name);
        let name = if has_room && key.stack != LOST_STACK { name } else { OTHERS };
        let neighbour = self.by_name.entry(name.to_owned()).or_default();
        neighbour.cpu_ns += sum.value;
        let is_new = neighbour.pids.len() < MOST_PIDS && neighbour.pids.insert(pid);
        if is_new && neighbour.stranger.is_none() {
            // The pid may be of another namespace than ours, or have been taken again.
            let own_name = procfs::thread_name(pid, pid).unwrap_or_default();
            let is_other = procfs::program(pid).is_some_and(|own| !self.programs.contains(&own));
            neighbour.stranger = (is_other && own_name == name).then_some(pid);
        }
    }

    /// Reports those that have run since the last report, which was at `before_ns`.
    pub fn report(&mut self, before_ns: u64, at_ns: u64, out: &mut Output) {
        for (name, neighbour) in &mut self.by_name {
            match neighbour.reported_ns.replace(neighbour.cpu_ns) {
                Some(cpu_ns) if cpu_ns == neighbour.cpu_ns => continue,
                Some(_) => {}
                None => out.gauge(Gauge::NEIGHBOUR_CPU_NS, name, before_ns, 0),
            }
            out.gauge(Gauge::NEIGHBOUR_CPU_NS, name, at_ns, neighbour.cpu_ns);
            out.gauge(Gauge::NEIGHBOUR_PROCESSES, name, at_ns, neighbour.pids.len() as u64);
            if let Some(pid) = neighbour.stranger {
                out.gauge(Gauge::NEIGHBOUR_PID, name, at_ns, pid.into());
            }
        }
    }
}
