//! What tracing costs and loses, by the driver's notices and the kernel programs' counters.

use crate::budget::{Activity, Cadence, Costs, Settings};
use crate::capture::Aspect;
use crate::collect::allocator::{AllocatorProbes, hazards};
use crate::collect::context::Context;
use crate::collect::output::Output;
use crate::observation::Observation;
use crate::probes::{Maps, Notice, TrapsNs};

pub struct Overhead {
    /// The rates that the budget last decided on.
    pub settings: Settings,
    pub traps_ns: TrapsNs,
    /// The time taken from the targets so far.
    pub total_ns: f64,
    unreported: Costs,
    /// The targets' totals at the last census.
    pub activity: Activity,
    /// Whether the allocator was probed in windows then.
    had_windows: bool,
}

impl Overhead {
    pub fn new(cpu_period_ns: u64) -> Overhead {
        let (traps_ns, unreported, activity) = Default::default();
        let settings = Settings::initial(cpu_period_ns);
        Overhead { settings, traps_ns, total_ns: 0.0, unreported, activity, had_windows: false }
    }

    pub fn read_notices(
        &mut self,
        allocator: &mut AllocatorProbes,
        cadence: &mut Cadence,
        cx: &mut Context,
    ) {
        let Context { probes, out, .. } = cx;
        for notice in probes.driver.notices.try_iter() {
            match notice {
                Notice::Window(window) => out.push(Observation::Window(window)),
                Notice::Windowed(probe) => out.push(Observation::Windowed(probe)),
                Notice::Warning(warning) => out.warn(warning),
                Notice::NotArmed(why) => out.blind(Aspect::Allocations, why),
                Notice::Debugged(pid) => {
                    allocator.withdraw(Some(hazards::debugged(pid)), probes, out)
                }
                Notice::Interrupted => out.push(Observation::Interrupted),
                Notice::Accounted(accounted) => {
                    let costs;
                    (costs, self.settings, self.traps_ns) = *accounted;
                    cadence.thinning = self.settings.thinning;
                    self.total_ns += costs.total_ns();
                    self.unreported.add(&costs);
                }
            }
        }
    }

    /// After a census: adds up all that the targets did, which the allocator's windows are compared with.
    pub fn add_activity(&mut self, now_ns: u64, has_windows: bool, drain_ns: u64, maps: &Maps) {
        let mut total = Activity { wall_ns: now_ns as f64, ..Activity::default() };
        for cpu in maps.costs() {
            total.busy_ns += cpu.activity.busy_ns as f64;
            total.sleeps += cpu.activity.sleeps as f64;
        }
        // The first such census may reach far back into a time without windows.
        let is_recent = total.wall_ns - self.activity.wall_ns < 2.0 * drain_ns as f64;
        if has_windows && (self.had_windows || is_recent) {
            self.unreported.activity.add(total.since(self.activity));
        }
        (self.activity, self.had_windows) = (total, has_windows);
    }

    pub fn report(&mut self, out: &mut Output) {
        out.push(Observation::Costs(Box::new(std::mem::take(&mut self.unreported))));
    }
}

/// Reports the targets that the kernel had no room for, and gives what else has been lost.
pub fn losses(cx: &mut Context) -> Vec<String> {
    let (cpus, mut losses) = (cx.maps.costs(), Vec::new());
    if cpus.iter().any(|cpu| cpu.dropped_processes > 0) {
        cx.out.blind(Aspect::Process, "too many processes: some children are not traced");
    }
    if cpus.iter().any(|cpu| cpu.dropped_threads > 0) {
        let most = cx.maps.capacity.threads;
        cx.out
            .blind(Aspect::Process, format!("more than {most} threads: the rest were not traced"));
    }
    if let dropped @ 1.. = cpus.iter().map(|cpu| cpu.dropped_events).sum::<u64>() {
        losses.push(format!(
            "{dropped} events were lost because the tracer fell behind; sums of calls and waits are \
             not affected"
        ));
    }
    if cx.out.merged_some {
        let why = "there were too many processes or threads to list: later ones are merged under the id 0";
        losses.push(why.to_owned());
    }
    losses
}
