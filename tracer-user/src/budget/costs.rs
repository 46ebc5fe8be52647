//! What tracing has taken from the target.

use super::Activity;
use serde::{Deserialize, Serialize};
use stalltrace_common::control::{PROBES, WORKS, Work};

/// Nanoseconds, or shares of a CPU, for each kind of uprobe.
pub type ProbeCosts = [f64; PROBES];

/// The costs of some span of time. Those of the kernel programs are taken on the CPU where they
/// were highest, so the budget holds for the thread that suffers most.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Costs {
    pub probes_ns: ProbeCosts,
    pub work_ns: [f64; WORKS],
    /// The tracer's own CPU time, divided by the number of CPUs.
    pub own_ns: f64,
    pub arming_ns: f64,
    /// The time for which windows were armed.
    pub armed_ns: u64,
    /// What the targets did while `malloc` needed windows.
    pub activity: Activity,
    /// Some page faults went by without a stack of their own.
    pub faults_estimated: bool,
}

impl Costs {
    pub fn of(&self, work: Work) -> f64 {
        self.work_ns[work as usize]
    }

    /// All but the uprobes and their arming.
    pub fn other_ns(&self) -> f64 {
        self.work_ns.iter().sum::<f64>() + self.own_ns
    }

    pub fn total_ns(&self) -> f64 {
        self.probes_ns.iter().sum::<f64>() + self.arming_ns + self.other_ns()
    }

    pub fn add(&mut self, later: &Costs) {
        let sums = self.probes_ns.iter_mut().chain(&mut self.work_ns);
        sums.zip(later.probes_ns.iter().chain(&later.work_ns)).for_each(|(sum, ns)| *sum += ns);
        self.own_ns += later.own_ns;
        self.arming_ns += later.arming_ns;
        self.armed_ns += later.armed_ns;
        self.activity.add(later.activity);
        self.faults_estimated |= later.faults_estimated;
    }

    /// The total by the names that `overhead_parts` has.
    pub fn parts_ns(&self) -> [(&'static str, f64); 7] {
        let sum = |works: &[Work]| works.iter().map(|work| self.of(*work)).sum();
        [
            ("uprobes", self.probes_ns.iter().sum()),
            ("arming", self.arming_ns),
            ("switches", self.of(Work::Switches)),
            ("wait-stacks", sum(&[Work::WaitStacks, Work::WakerStacks])),
            ("samples", sum(&[Work::CpuSamples, Work::PageFaults, Work::FaultCounting])),
            ("forks", self.of(Work::Forks)),
            ("tracer", self.own_ns),
        ]
    }
}
