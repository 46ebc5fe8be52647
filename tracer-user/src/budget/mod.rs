//! Decides what is sampled: costs go in, and one [`Settings`] comes out. Nothing here does I/O or
//! reads a clock. `docs/overhead.md` has the reasoning.

mod allowance;
mod bucket;
mod cadence;
mod costs;
mod cpu_period;
mod duty_cycle;
mod estimate;
mod fault_counting;
mod functions;
mod hooking;
mod pacer;
mod parts;
mod plan;
#[cfg(test)]
mod tests;
mod thinning;

pub use allowance::{Allowance, TURN_NS};
pub use cadence::{Cadence, FIRST_SLICE_NS};
pub use costs::{Costs, ProbeCosts};
pub use cpu_period::CpuPeriod;
pub use estimate::{Activity, CpuWindow, Observed, Period, TrapCosts, Window};
pub use fault_counting::Counting;
pub use functions::FunctionBudget;
pub use hooking::{HookCosts, Hooked, Hooking};
pub use parts::{HEAP_SURVEYS, MEMORY_READINGS, SOCKETS};
pub use plan::{LONGEST_WINDOW_NS, Plan, SHORTEST_WINDOW_NS};
pub use thinning::THINNEST;

use fault_counting::FaultCounting;
use pacer::Pacer;
use stalltrace_common::control::Work;

pub const DEFAULT_BUDGET: f64 = 0.02;

/// Sleepers are sought at every tick, so this catches each wait that is reported on its own.
pub const YOUNGEST_SLEEPER_NS: u64 = 12_000_000;
/// Thinning leaves a few CPU samples in a stall of 100 ms.
const COARSEST_THINNED_NS: u64 = 20_120_000;
/// A sum is booked to the time at which its waits ended, so none may be much longer than a slice.
const LONGEST_SUMMED_NS: u64 = 500_000_000;

/// How densely to sample, but for the uprobes, which the [`Plan`] schedules. A spacing of 0 takes
/// every event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    /// What the rates of sampling have been divided by.
    pub thinning: u64,
    /// The share of a CPU that the uprobes leave to the windows of the scheduler's hooks.
    pub spare_share: f64,
    pub cpu_period_ns: u64,
    /// Between the stacks of one thread's waits.
    pub stack_gap_ns: u64,
    /// Between the instants at which waits have their wakers taken.
    pub wake_gap_ns: u64,
    /// A thread that has slept this long without a stack has it read from userspace.
    pub sleeper_age_ns: u64,
    /// Added to the length from which a wait that is not for a lock is reported on its own.
    pub longer_wait_ns: u64,
    /// Page faults for each stack.
    pub fault_spacing: u64,
    pub fault_counting: Counting,
}

impl Settings {
    /// Everything begins exact.
    pub fn initial(cpu_period_ns: u64) -> Settings {
        Settings {
            thinning: 1,
            spare_share: 0.0,
            cpu_period_ns,
            stack_gap_ns: 0,
            wake_gap_ns: 0,
            sleeper_age_ns: YOUNGEST_SLEEPER_NS,
            longer_wait_ns: 0,
            fault_spacing: 0,
            fault_counting: Counting::Always,
        }
    }
}

/// The samplers that only a budget restrains.
struct Pacers {
    wait_stacks: Pacer,
    waker_stacks: Pacer,
    page_faults: Pacer,
    fault_counting: FaultCounting,
}

pub struct Budget {
    pub plan: Plan,
    /// The period of CPU samples before thinning.
    pub cpu_period_ns: u64,
    /// The share of a CPU that the start and the stop take, spread over the recording.
    pub reserved: f64,
    /// `None` under `--exact`.
    pacers: Option<Pacers>,
    sleepers: Pacer,
    settings: Settings,
}

impl Budget {
    /// `share` is the allowed slowdown, or `None` for no limit.
    pub fn new(share: Option<f64>, pair_calls: bool, cpu_period_ns: u64, seed: u64) -> Budget {
        let pacers = |share: f64| Pacers {
            wait_stacks: Pacer::new(parts::WAIT_STACKS * share, (100_000, 32_000_000_000)),
            waker_stacks: Pacer::new(parts::WAKER_STACKS * share, (100_000, 8_000_000_000)),
            page_faults: Pacer::new(parts::FAULT_STACKS * share, (4, 1 << 16)),
            fault_counting: FaultCounting::new(share, !seed),
        };
        Budget {
            plan: Plan::new(share.unwrap_or(f64::INFINITY), pair_calls, seed),
            cpu_period_ns,
            reserved: 0.0,
            pacers: share.map(pacers),
            sleepers: Pacer::new(
                parts::SLEEPERS * share.unwrap_or(1.0),
                (10_000_000, 2_000_000_000),
            ),
            settings: Settings::initial(cpu_period_ns),
        }
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// The first moments of a limited recording, when costs are to be booked often.
    pub fn is_opening(&self) -> bool {
        self.pacers.is_some() && self.plan.is_opening()
    }

    /// The next time at which a window or a pause begins or ends.
    pub fn due_ns(&self) -> Option<u64> {
        let faults_ns = self.pacers.as_ref().and_then(|pacers| pacers.fault_counting.due_ns());
        [self.plan.next_window_ns(), self.plan.period_end_ns(), faults_ns]
            .into_iter()
            .flatten()
            .min()
    }

    /// Leaves out a time in which the tracer was paused.
    pub fn skip(&mut self, paused_ns: u64) {
        self.plan.skip(paused_ns);
        if let Some(pacers) = &mut self.pacers {
            self.settings.fault_counting = pacers.fault_counting.skip(paused_ns);
        }
    }

    /// Books the costs of the last `elapsed_ns`. `sleepers_ns` is the part of the tracer's own
    /// time that went into long waits.
    pub fn account(&mut self, now_ns: u64, elapsed_ns: f64, costs: &Costs, sleepers_ns: f64) {
        let (thinning, settings) = (self.plan.thinning(), &mut self.settings);
        let earning_ns = elapsed_ns / thinning as f64;
        // When reading sleepers' stacks costs too much, they must sleep longer first. Waits that are
        // not for a lock must then be longer to be reported on their own, or they would lack a stack.
        let extra_age_ns = self.sleepers.account(elapsed_ns, sleepers_ns);
        let late_ns = cadence::tick_ns(thinning) - cadence::tick_ns(1);
        settings.sleeper_age_ns = YOUNGEST_SLEEPER_NS + extra_age_ns;
        settings.longer_wait_ns = (extra_age_ns + late_ns).min(LONGEST_SUMMED_NS);

        let Some(pacers) = &mut self.pacers else { return };
        self.plan.charge_window(costs.arming_ns);
        // What is reserved is measured in full, and so needs no margin.
        let other_ns = costs.other_ns() + parts::PLANNED * self.reserved * elapsed_ns;
        self.plan.account(now_ns, elapsed_ns, &costs.probes_ns, other_ns);
        (settings.thinning, settings.spare_share) = (thinning, self.plan.spare_share());
        settings.cpu_period_ns =
            match self.plan.thinning.is_lifted() || self.plan.is_in_young_burst(now_ns) {
                true => self.cpu_period_ns / THINNEST,
                false => {
                    (self.cpu_period_ns * thinning).min(self.cpu_period_ns.max(COARSEST_THINNED_NS))
                }
            };
        settings.stack_gap_ns = pacers.wait_stacks.account(earning_ns, costs.of(Work::WaitStacks));
        settings.wake_gap_ns = pacers.waker_stacks.account(earning_ns, costs.of(Work::WakerStacks));
        settings.fault_spacing = pacers.page_faults.account(earning_ns, costs.of(Work::PageFaults));
        let counting_ns = costs.of(Work::FaultCounting);
        settings.fault_counting =
            pacers.fault_counting.account(now_ns, elapsed_ns, counting_ns, thinning);
    }
}
