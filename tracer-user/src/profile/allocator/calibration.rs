//! Corrects the windows' estimates by what the target did between windows.
//!
//! Scaling a window to its period assumes that the probes held the target back by their full cost and no
//! more, and that the window was like any other time. A server that idles or shares its CPU is held back
//! less, and one whose code a trap evicts from the caches is held back more. But its time on the CPU, its
//! sleeps and its reads and writes are known for all times, and windows estimate those too. What they miss
//! there, they miss in calls.

use crate::budget::{Activity, CpuWindow};
use derive_more::AddAssign;

/// The windows saw a fraction of what the target did; it need not have allocated in the rest.
const GREATEST_FACTOR: f64 = 2.0;
/// No allocator serves a call in less.
const LEAST_CALL_NS: f64 = 2.5;
const FEW_SLEEPS: f64 = 50.0;
const LEAST_SAMPLES: f64 = 200.0;
/// The cost of cold caches is known to within this share of itself, as a logarithm.
const COLD_ERROR: f64 = 0.5;
/// These are logarithms: how far a target that is being looked at differs anyway, and one whose work is
/// measured by its reads and writes.
const LEAST_BIAS: f64 = 0.09;
const IO_ERROR: f64 = 0.03;
/// Periods of this length leave an estimate uncertain by a factor of e.
const PHASE_NS: f64 = 8e9;

/// Estimated hits.
#[derive(Clone, Copy, Default, AddAssign)]
struct Hits {
    all: f64,
    /// Those in crowded windows, and of those the ones between sleeps.
    crowded: f64,
    between_sleeps: f64,
    /// All with no allowance for the probes' cost, which is certainly not too many.
    unslowed: f64,
    /// All with none for cold caches.
    warm: f64,
    /// Each of them times the length of its period.
    periods_ns: f64,
}

/// Reads and writes.
#[derive(Clone, Copy, Default, AddAssign)]
struct Io {
    /// Those that windows saw.
    seen: f64,
    /// The estimates of the windows that had hits: of these calls, and of the CPU time.
    estimated: f64,
    busy_ns: f64,
    /// From one CPU sample of a thread to its next: how many such steps there are, their calls in a
    /// nanosecond, and the squares of those.
    steps: f64,
    rates: f64,
    squares: f64,
}

/// CPU samples between windows.
#[derive(Clone, Copy, Default, AddAssign)]
struct Samples {
    all: f64,
    in_allocator: f64,
    all_ns: f64,
}

#[derive(Default)]
pub struct Calibration {
    estimated: Activity,
    /// What the target did inside the windows, the probes' cost included.
    inside: Activity,
    hits: Hits,
    io: Io,
    samples: Samples,
}

/// What to multiply the windows' estimates by.
pub struct Correction {
    pub factor: f64,
    /// The factor by which they may still be off.
    pub margin: f64,
    pub is_lower_bound: bool,
}

fn idle_share(activity: Activity) -> f64 {
    (1.0 - activity.busy_ns / activity.wall_ns).max(0.0)
}

impl Calibration {
    pub fn merge(&mut self, other: &Calibration) {
        self.estimated.add(other.estimated);
        self.inside.add(other.inside);
        self.hits += other.hits;
        self.io += other.io;
        self.samples += other.samples;
    }

    /// Once for each window, however many spans it stands for.
    pub fn note_inside(&mut self, cpus: &[CpuWindow]) {
        self.inside.wall_ns += cpus.first().map_or(0.0, |cpu| cpu.length_ns);
        for cpu in cpus {
            self.inside.busy_ns += cpu.busy_ns + cpu.length_ns - cpu.free_ns;
            self.inside.sleeps += cpu.sleeps as f64;
            self.io.seen += cpu.io_calls as f64;
        }
    }

    pub fn add_window(&mut self, cpus: &[CpuWindow], span_ns: f64, cold_factor: f64) {
        self.estimated.wall_ns += span_ns;
        for cpu in cpus {
            let factor = span_ns / cpu.free_ns;
            self.estimated.busy_ns += factor * cpu.busy_ns;
            self.estimated.sleeps += factor * cpu.sleeps as f64;
            let all = factor * cpu.hits as f64;
            self.hits += Hits {
                all,
                crowded: all * f64::from(cpu.crowded),
                between_sleeps: all * f64::from(cpu.crowded && cpu.sleeps > 0),
                unslowed: span_ns / cpu.length_ns * cpu.hits as f64,
                warm: all / cold_factor,
                periods_ns: all * span_ns,
            };
            if cpu.hits > 0 {
                self.io.estimated += factor * cpu.io_calls as f64;
                self.io.busy_ns += factor * cpu.busy_ns;
            }
        }
    }

    /// `io_calls` are the thread's reads and writes since its sample before, if it had one.
    pub fn add_cpu_sample(&mut self, in_allocator: bool, period_ns: u64, io_calls: Option<u32>) {
        self.samples +=
            Samples { all: 1.0, in_allocator: in_allocator.into(), all_ns: period_ns as f64 };
        if let Some(rate) = io_calls.map(|calls| f64::from(calls) / period_ns as f64) {
            self.io += Io { steps: 1.0, rates: rate, squares: rate * rate, ..Io::default() };
        }
    }

    /// The CPU time from one hit to the next, where there are any.
    pub fn gap_ns(&self) -> f64 {
        self.io.busy_ns / self.hits.all
    }

    /// The error, as a logarithm, that comes of periods so long that a phase can lie between two windows.
    /// Their differences do not show that.
    pub fn sparseness(&self) -> f64 {
        self.hits.periods_ns / self.hits.all.max(1.0) / PHASE_NS
    }

    /// How far sleeps are a better measure of work than CPU time, from 0 to 1. They are where that time is lost
    /// in the error of the trap's cost, and for a target that is mostly idle, whose every wake-up finds the caches cold.
    fn trust_in_sleeps(&self, between: Activity) -> f64 {
        let Hits { all, crowded, between_sleeps, .. } = self.hits;
        if crowded > all / 2.0 && between_sleeps > crowded / 2.0 {
            return 1.0;
        }
        idle_share(between).powi(2) * self.inside.sleeps / (self.inside.sleeps + FEW_SLEEPS)
    }

    /// How much more the windows slowed the target than they were taken to, and the error of that, as
    /// logarithms.
    fn slowdown(&self) -> (f64, f64) {
        let error = COLD_ERROR * (self.hits.all / self.hits.warm).max(1.0).ln();
        // Reads and writes are a measure of work only if they flow evenly.
        let Io { seen, estimated, busy_ns, steps, rates, squares } = self.io;
        let measured = (rates / steps / (estimated / busy_ns)).ln();
        let unevenness = (squares * steps / (rates * rates) - 1.0).max(0.0);
        let variance = unevenness.powi(2) + unevenness / 8.0 + 1.0 / seen + IO_ERROR.powi(2);
        let trust = error.powi(2) / (error.powi(2) + variance);
        match measured.is_finite() && trust.is_finite() {
            true => (trust * measured, error * (1.0 - trust).sqrt()),
            false => (0.0, error),
        }
    }

    /// Given all of the target's activity.
    pub fn correction(&self, all: Activity) -> Correction {
        let (between, hits) = (all.since(self.inside), self.hits.all);
        let factor = |actual: f64, estimated: f64| {
            let factor = (actual / between.wall_ns) / (estimated / self.estimated.wall_ns);
            (factor > 0.0 && between.wall_ns > 0.0).then(|| factor.min(GREATEST_FACTOR).ln())
        };
        let ((slowdown, error), trust) = (self.slowdown(), self.trust_in_sleeps(between));
        let by_time = factor(between.busy_ns, self.estimated.busy_ns).unwrap_or(0.0) + slowdown;
        let more_by_sleeps =
            factor(between.sleeps, self.estimated.sleeps).map_or(0.0, |own| own - by_time);
        let doubt = trust.min(1.0 - trust) * more_by_sleeps;
        let factor = (by_time + trust * more_by_sleeps).exp();
        // A target that keeps a pace of its own, with time to spare, was not held back at all.
        let if_paced =
            idle_share(between).powi(2) * (hits * factor / self.hits.unslowed).ln().max(0.0);
        let error = ((1.0 - trust) * error).hypot(doubt).hypot(self.sparseness());
        let margin = (2.0 * error).hypot(LEAST_BIAS).hypot(if_paced).exp();
        // A loop that spins until a deadline looks slowed and is not. It shows when the allocator
        // cannot have served that many calls in the time that samples find it running.
        let Samples { all, in_allocator, all_ns } = self.samples;
        let most_ns = (in_allocator + 2.0 * in_allocator.sqrt() + 2.0) * all_ns / all;
        let is_lower_bound = all >= LEAST_SAMPLES && hits * factor * LEAST_CALL_NS > most_ns;
        let factor = if is_lower_bound { (self.hits.unslowed / hits).min(factor) } else { factor };
        Correction { factor, margin, is_lower_bound }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::Observed;

    /// The calls in a second of windows like this one, if the target does that between them.
    fn estimate(seen: Observed, busy_ns: f64, sleeps: f64, samples: [u32; 2]) -> (f64, bool) {
        let (mut calibration, cpu) = (Calibration::default(), CpuWindow::new(2e6, seen, 1400.0));
        calibration.add_window(&[cpu], 1e9, 1.0);
        (0..samples[0]).for_each(|n| calibration.add_cpu_sample(n < samples[1], 1_000_000, None));
        let own = calibration.correction(Activity { wall_ns: 1e9, busy_ns, sleeps });
        ((own.factor * seen.hits as f64 * 1e9 / cpu.free_ns).round(), own.is_lower_bound)
    }

    #[test]
    fn a_server_with_time_to_spare_is_not_overestimated() {
        // 100,000 calls a second, 3 µs apart while it is busy. The probes cost it no throughput.
        let seen =
            Observed { hits: 200, probes_ns: 400e3, busy_ns: 1000e3, sleeps: 20, io_calls: 0 };
        assert_eq!(estimate(seen, 0.3e9, 10_000.0, [0, 0]), (100_000.0, false));
    }

    #[test]
    fn bursts_between_sleeps_are_counted_by_the_sleeps() {
        let seen =
            Observed { hits: 600, probes_ns: 1200e3, busy_ns: 1190e3, sleeps: 20, io_calls: 0 };
        assert_eq!(estimate(seen, 0.02e9, 10_000.0, [0, 0]), (300_000.0, false));
    }

    #[test]
    fn reads_that_flow_evenly_tell_how_much_a_window_slowed_the_target() {
        // Windows see a read each microsecond, and samples 1.7 on average.
        let correction = |reads: [u32; 2], cold_factor| {
            let mut calibration = Calibration::default();
            let seen =
                Observed { hits: 2000, probes_ns: 1e6, busy_ns: 2e6, sleeps: 0, io_calls: 1000 };
            let cpus = [CpuWindow::new(2e6, seen, 500.0)];
            calibration.note_inside(&cpus);
            calibration.add_window(&cpus, 1e8, cold_factor);
            (0..100).for_each(|n| calibration.add_cpu_sample(true, 1_000_000, Some(reads[n % 2])));
            let own = calibration.correction(Activity::default());
            [own.factor, own.margin].map(|own| (own * 10.0).round() / 10.0)
        };
        assert_eq!(correction([1700, 1700], 2.0), [1.7, 1.1]);
        assert_eq!(correction([0, 3400], 2.0), [1.1, 1.9]);
        assert_eq!(correction([0, 0], 1.0), [1.0, 1.1]);
    }

    #[test]
    fn a_loop_that_spins_until_deadlines_gets_a_bound_that_holds() {
        let seen = Observed { hits: 1000, probes_ns: 2e6, busy_ns: 2e6, ..Observed::default() };
        assert_eq!(estimate(seen, 1e9, 0.0, [1000, 4]), (500_000.0, true));
        assert!(estimate(seen, 1e9, 0.0, [1000, 700]).0 > 5e6);
    }
}
