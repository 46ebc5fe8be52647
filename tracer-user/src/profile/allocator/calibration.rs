//! Corrects the windows' estimates by what the target did between windows.
//!
//! Scaling a window to its period assumes that the probes held the target back by their full
//! cost, and that the window was like any other time. Neither holds for a server that idles
//! between requests, or that shares its CPU. But its time on the CPU and its sleeps are known
//! for all times, and windows estimate those too. What they miss there, they miss in calls.

use crate::budget::{Activity, CpuWindow};

/// The windows saw a fraction of what the target did; it need not have allocated in the rest.
const GREATEST_FACTOR: f64 = 2.0;
/// No allocator serves a call in less.
const LEAST_CALL_NS: f64 = 2.5;
const LEAST_SAMPLES: f64 = 200.0;
/// Windows of a steady load differ from their mean by less than this factor.
const STEADY_FACTOR: f64 = 2.0;

#[derive(Default)]
pub struct Calibration {
    estimated: Activity,
    /// What the target did inside the windows, the probes' cost included.
    inside: Activity,
    /// Estimated hits: all, those in crowded windows, and of those the ones between sleeps.
    hits: [f64; 3],
    /// The same with no allowance for the probes' cost, which is certainly not too many.
    unslowed_hits: f64,
    /// What the probes would have cost if they had been armed throughout.
    probes_ns: f64,
    windows: f64,
    /// The hits in a nanosecond of the densest of them.
    peak_rate: f64,
    /// CPU samples between windows, those in the allocator, and the time that all stand for.
    samples: [f64; 3],
}

impl Calibration {
    pub fn merge(&mut self, other: &Calibration) {
        self.estimated.add(other.estimated);
        self.inside.add(other.inside);
        self.unslowed_hits += other.unslowed_hits;
        self.probes_ns += other.probes_ns;
        self.windows += other.windows;
        self.peak_rate = self.peak_rate.max(other.peak_rate);
        let sums = self.hits.iter_mut().chain(&mut self.samples);
        sums.zip(other.hits.iter().chain(&other.samples)).for_each(|(sum, part)| *sum += part);
    }

    /// Once for each window, however many spans it stands for.
    pub fn note_inside(&mut self, cpus: &[CpuWindow]) {
        let rate = cpus.iter().map(|cpu| cpu.hits as f64 / cpu.free_ns).sum();
        (self.windows, self.peak_rate) = (self.windows + 1.0, self.peak_rate.max(rate));
        self.inside.wall_ns += cpus.first().map_or(0.0, |cpu| cpu.length_ns);
        for cpu in cpus {
            self.inside.busy_ns += cpu.busy_ns + cpu.length_ns - cpu.free_ns;
            self.inside.sleeps += cpu.sleeps as f64;
        }
    }

    pub fn add_window(&mut self, cpus: &[CpuWindow], span_ns: f64) {
        self.estimated.wall_ns += span_ns;
        for cpu in cpus {
            let factor = span_ns / cpu.free_ns;
            self.estimated.busy_ns += factor * cpu.busy_ns;
            self.probes_ns += factor * (cpu.length_ns - cpu.free_ns).max(0.0);
            self.estimated.sleeps += factor * cpu.sleeps as f64;
            for (sum, counts) in
                self.hits.iter_mut().zip([true, cpu.crowded, cpu.crowded && cpu.sleeps > 0])
            {
                *sum += if counts { factor * cpu.hits as f64 } else { 0.0 };
            }
            self.unslowed_hits += span_ns / cpu.length_ns * cpu.hits as f64;
        }
    }

    pub fn add_cpu_sample(&mut self, in_allocator: bool, period_ns: u64) {
        let [all, inside, all_ns] = &mut self.samples;
        (*all, *inside, *all_ns) =
            (*all + 1.0, *inside + f64::from(in_allocator), *all_ns + period_ns as f64);
    }

    /// CPU time is the better measure of work, unless it is lost in the error of the trap's cost.
    fn goes_by_sleeps(&self) -> bool {
        let [hits, crowded, between_sleeps] = self.hits;
        crowded > hits / 2.0 && between_sleeps > crowded / 2.0
    }

    /// The probes' time in the windows against the target's own, if the estimates rest on that.
    pub fn slowdown_percent(&self) -> u32 {
        if self.goes_by_sleeps() {
            0
        } else {
            (100.0 * self.probes_ns / self.estimated.busy_ns) as u32
        }
    }

    /// What bursts as dense as the densest window would add, if they filled all the time that so few
    /// windows can miss one time in twenty.
    pub fn burst_room_percent(&self) -> u32 {
        let peak = self.peak_rate * self.estimated.wall_ns / self.hits[0];
        (100.0 * (peak - STEADY_FACTOR) * (1.0 - 0.05f64.powf(1.0 / self.windows))) as u32
    }

    /// What to multiply the estimates by, given all of the target's activity. And whether the
    /// result is only a lower bound.
    pub fn factor(&self, all: Activity) -> (f64, bool) {
        let (between, hits) = (all.since(self.inside), self.hits[0]);
        let (actual, estimated) = match self.goes_by_sleeps() {
            true => (between.sleeps, self.estimated.sleeps),
            false => (between.busy_ns, self.estimated.busy_ns),
        };
        let factor = (actual / between.wall_ns) / (estimated / self.estimated.wall_ns);
        let factor =
            if factor > 0.0 && between.wall_ns > 0.0 { factor.min(GREATEST_FACTOR) } else { 1.0 };
        // A loop that spins until a deadline looks slowed and is not. It shows when the allocator
        // cannot have served that many calls in the time that samples find it running.
        let [all, inside, all_ns] = self.samples;
        let most_ns = (inside + 2.0 * inside.sqrt() + 2.0) * all_ns / all;
        if all >= LEAST_SAMPLES && hits * factor * LEAST_CALL_NS > most_ns {
            return ((self.unslowed_hits / hits).min(factor), true);
        }
        (factor, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::Observed;

    /// The calls in a second of windows like this one, if the target does that between them.
    fn estimate(seen: Observed, busy_ns: f64, sleeps: f64, samples: [u32; 2]) -> (f64, bool) {
        let (mut calibration, cpu) = (Calibration::default(), CpuWindow::new(2e6, seen, 1400.0));
        calibration.add_window(&[cpu], 1e9);
        (0..samples[0]).for_each(|n| calibration.add_cpu_sample(n < samples[1], 1_000_000));
        let (factor, bounded) = calibration.factor(Activity { wall_ns: 1e9, busy_ns, sleeps });
        ((factor * seen.hits as f64 * 1e9 / cpu.free_ns).round(), bounded)
    }

    #[test]
    fn a_server_with_time_to_spare_is_not_overestimated() {
        // 100,000 calls a second, 3 µs apart while it is busy. The probes cost it no throughput.
        let seen = Observed { hits: 200, probes_ns: 400e3, busy_ns: 1000e3, sleeps: 20 };
        assert_eq!(estimate(seen, 0.3e9, 10_000.0, [0, 0]), (100_000.0, false));
    }

    #[test]
    fn bursts_between_sleeps_are_counted_by_the_sleeps() {
        let seen = Observed { hits: 600, probes_ns: 1200e3, busy_ns: 1190e3, sleeps: 20 };
        assert_eq!(estimate(seen, 0.02e9, 10_000.0, [0, 0]), (300_000.0, false));
    }

    #[test]
    fn a_burst_that_one_brief_period_met_leaves_room_for_more() {
        let room = |first_hits| {
            let mut calibration = Calibration::default();
            for (hits, span_ns) in [(first_hits, 25e6)].into_iter().chain([(50, 1e9); 9]) {
                let cpus = [CpuWindow { hits, free_ns: 2e6, ..CpuWindow::default() }];
                calibration.note_inside(&cpus);
                calibration.add_window(&cpus, span_ns);
            }
            calibration.burst_room_percent()
        };
        assert_eq!(room(70), 0);
        assert!((300..400).contains(&room(800)), "{}", room(800));
    }

    #[test]
    fn a_loop_that_spins_until_deadlines_gets_a_bound_that_holds() {
        let seen = Observed { hits: 1000, probes_ns: 2e6, busy_ns: 2e6, sleeps: 0 };
        assert_eq!(estimate(seen, 1e9, 0.0, [1000, 4]), (500_000.0, true));
        assert!(estimate(seen, 1e9, 0.0, [1000, 700]).0 > 5e6);
    }
}
