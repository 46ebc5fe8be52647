//! Keeps each window's hits until it is known how much time they stand for.

use super::cold::ColdCost;
use crate::budget::{CpuWindow, Period, Window};
use crate::capture::StackId;
use crate::observation::HitKind;
use crate::profile::estimate::Weight;
use crate::profile::weights::Key;
use rustc_hash::FxHashSet;
use stalltrace_common::control::Probe;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Of the CPU samples that wait for their period to end.
const MOST_SAMPLES: usize = 100_000;

/// A CPU sample between windows.
#[derive(Clone, Copy)]
pub struct Sampled {
    pub stack: StackId,
    pub at_ns: u64,
    pub period_ns: u64,
}

/// Hits of one probe at one stack.
#[derive(Clone, Copy)]
pub struct Counted {
    pub key: Key,
    pub probe: Probe,
    pub kind: HitKind,
    pub count: u64,
    pub value: u64,
    /// How many of them came deep in a tight loop.
    pub tight: u64,
}

impl Counted {
    /// Whether they are calls of an entry point.
    pub fn is_call(&self) -> bool {
        matches!(self.kind, HitKind::Allocation(_) | HitKind::Free)
    }

    /// Only an allocation has bytes.
    pub fn weight(&self) -> Weight {
        let is_allocation = matches!(self.kind, HitKind::Allocation(_));
        Weight::seen(self.count, if is_allocation { self.value } else { 0 })
    }
}

/// Hits in a window.
#[derive(Clone, Copy)]
pub struct Scaled {
    pub hits: Counted,
    /// That of a call in their period: the share of it which the probes left free in the window.
    pub chance: f64,
    /// Their period, from the start of the recording.
    pub span_ns: (u64, u64),
}

impl Scaled {
    pub fn estimate(&self) -> Weight {
        self.hits.weight().sampled(self.chance).inferred()
    }
}

/// A window's hits, and the time that it stands for for the probe on `malloc`.
#[derive(Default)]
pub struct Settled {
    pub hits: Vec<Scaled>,
    /// All that it saw, even if it stands for no time. Empty unless it is new.
    pub unscaled: Vec<Counted>,
    /// Those that it stands for.
    pub probes: Vec<Probe>,
    /// Without the hits of tight loops, or the time that was lost to cold caches.
    pub cpus: Vec<CpuWindow>,
    /// The CPU samples of that time, and the stacks of those just before and after it.
    pub samples: Vec<Sampled>,
    pub beside: Vec<StackId>,
    /// By how much that time has raised its estimates.
    pub cold_factor: f64,
    /// From the start of the recording.
    pub from_ns: u64,
    pub held_ns: u64,
    pub span_ns: u64,
    /// False if it has served for an earlier period already.
    pub is_new: bool,
}

struct Held {
    window: Window,
    hits: Vec<(u16, Counted)>,
    beside: Vec<StackId>,
}

#[derive(Default)]
pub struct Windows {
    pub cold: ColdCost,
    pending: BTreeMap<u32, Window>,
    hits: BTreeMap<u32, Vec<(u16, Counted)>>,
    /// For each probe, the window that serves a period which has none, and the end of the last period.
    latest: BTreeMap<Probe, (Arc<Held>, u64)>,
    /// The stacks that some window has seen.
    seen: FxHashSet<StackId>,
    /// Those since the last period of `malloc`'s.
    samples: Vec<Sampled>,
}

impl Held {
    /// Gives [`Settled::cpus`] and [`Settled::cold_factor`].
    fn without_cold(&self, cold: ColdCost) -> (Vec<CpuWindow>, f64) {
        let (mut cpus, mut rates) = (self.window.cpus.clone(), [0.0; 2]);
        for (cpu, index) in cpus.iter_mut().zip(0..) {
            let own = self.hits.iter().filter(|(own, _)| *own == index).map(|(_, hits)| hits);
            let loose = |is_wanted: fn(Probe) -> bool| -> u64 {
                let calls = own.clone().filter(|hits| is_wanted(hits.probe) && hits.is_call());
                calls.map(|hits| hits.count.saturating_sub(hits.tight)).sum()
            };
            // A release finds the caches as cold as the allocation has left them.
            let calls = loose(Probe::allocates).max(loose(Probe::releases));
            let lost_ns = cold.lost_ns(cpu.busy_ns.min(cpu.free_ns), calls);
            rates[0] += calls as f64 / cpu.free_ns;
            (cpu.busy_ns, cpu.free_ns) = (cpu.busy_ns - lost_ns, cpu.free_ns - lost_ns);
            rates[1] += calls as f64 / cpu.free_ns;
            cpu.hits = cpu.hits.saturating_sub(own.map(|hits| hits.tight).sum());
        }
        (cpus, if rates[0] > 0.0 { rates[1] / rates[0] } else { 1.0 })
    }

    /// With the span that it is to stand for for each probe.
    fn scaled(
        &self,
        start_ns: u64,
        cold: ColdCost,
        is_new: bool,
        spans: &BTreeMap<Probe, (u64, u64)>,
        samples: &mut Vec<Sampled>,
    ) -> Settled {
        let span = |probe| {
            let (from_ns, to_ns) = spans.get(&probe)?;
            let from_ns = from_ns.saturating_sub(start_ns);
            Some((from_ns, to_ns.saturating_sub(start_ns))).filter(|(_, to_ns)| *to_ns > from_ns)
        };
        let (cpus, cold_factor) = self.without_cold(cold);
        let scale = |(cpu, hits): &(u16, Counted)| {
            // A chunk's return from a fastbin is seen only where its release is.
            let span_ns = span(if hits.kind == HitKind::Reuse { Probe::Free } else { hits.probe })?;
            let chance = cpus.get(usize::from(*cpu))?.free_ns / (span_ns.1 - span_ns.0) as f64;
            Some(Scaled { hits: *hits, chance, span_ns })
        };
        let (from_ns, to_ns) = span(Probe::Malloc).unwrap_or_default();
        let mut samples: Vec<_> =
            samples.extract_if(.., |own| own.at_ns < start_ns + to_ns).collect();
        samples.retain(|own| own.at_ns >= start_ns + from_ns);
        Settled {
            samples,
            hits: self.hits.iter().filter_map(scale).collect(),
            unscaled: self.hits.iter().filter(|_| is_new).map(|(_, hits)| *hits).collect(),
            probes: spans.keys().copied().collect(),
            from_ns,
            held_ns: self.window.closed_ns.saturating_sub(start_ns),
            span_ns: to_ns - from_ns,
            cpus,
            beside: self.beside.clone(),
            cold_factor,
            is_new,
        }
    }
}

impl Windows {
    pub fn add_window(&mut self, window: Window) {
        if let Some(cut_ns) = window.period.cut_ns {
            // One that was held in the burst says nothing of the time before.
            let fitting = |old: &Window| if old.closed_ns > cut_ns { 0 } else { cut_ns };
            for old in self.pending.values_mut().filter(|old| old.period.until_ns > cut_ns) {
                old.period.until_ns = fitting(old);
            }
        }
        self.pending.insert(window.id, window);
    }

    pub fn add_cpu_sample(&mut self, sample: Sampled) {
        if self.samples.len() < MOST_SAMPLES {
            self.samples.push(sample);
        }
    }

    /// The stacks of the samples just before and after a window.
    fn beside(&self, window: &Window) -> Vec<StackId> {
        let length_ns = window.cpus.first().map_or(0, |cpu| cpu.length_ns as u64);
        let middle_ns = window.closed_ns.saturating_sub(length_ns / 2);
        let is_near =
            |own: &&Sampled| own.at_ns.abs_diff(middle_ns) < own.period_ns + length_ns / 2;
        self.samples.iter().filter(is_near).map(|own| own.stack).collect()
    }

    pub fn add_hits(&mut self, window: u32, cpu: u16, hits: Counted) {
        self.seen.insert(hits.key.stack);
        self.hits.entry(window).or_default().push((cpu, hits));
    }

    /// Windows have been read, and none of them saw this stack.
    pub fn has_missed(&self, stack: StackId) -> bool {
        !self.latest.is_empty() && !self.seen.contains(&stack)
    }

    /// The windows whose periods are over, and whose hits have all been drained by `drained_ns`.
    /// A period is cut off at `end_ns`.
    pub fn settle(&mut self, start_ns: u64, drained_ns: u64, end_ns: Option<u64>) -> Vec<Settled> {
        let mut settled = Vec::new();
        let is_over = |window: &Window| {
            end_ns.is_some() || window.period.until_ns.max(window.closed_ns) <= drained_ns
        };
        while let Some(first) = self.pending.first_entry().filter(|first| is_over(first.get())) {
            let window = first.remove();
            let Period { probes, until_ns, cut_ns } = window.period.clone();
            let until_ns = until_ns.min(end_ns.unwrap_or(u64::MAX));
            if let Some(cut_ns) = cut_ns {
                let was_windowed = |own| probes.iter().any(|(probe, _)| *probe == own);
                settled.extend(self.extend(start_ns, cut_ns, was_windowed));
            }
            // Earlier ones were cut short, and never reported.
            self.hits = self.hits.split_off(&window.id);
            let hits = self.hits.remove(&window.id).unwrap_or_default();
            let beside = self.beside(&window);
            let (held, mut spans) = (Arc::new(Held { window, hits, beside }), BTreeMap::new());
            for (probe, from_ns) in probes {
                let from_ns = from_ns.max(self.latest.get(&probe).map_or(0, |latest| latest.1));
                if from_ns < until_ns {
                    // One that a burst brought about is no fair sample of the time after it.
                    let fair = self.latest.remove(&probe).filter(|_| cut_ns.is_some());
                    let serving = fair.map_or(held.clone(), |(earlier, _)| earlier);
                    self.latest.insert(probe, (serving, until_ns));
                    spans.insert(probe, (from_ns, until_ns));
                }
            }
            settled.push(held.scaled(start_ns, self.cold, true, &spans, &mut self.samples));
        }
        settled
    }

    /// What was counted of this probe since its last window was counted exactly.
    pub fn note_windowed(&mut self, probe: Probe) {
        self.latest.remove(&probe);
    }

    /// The end of the last period whose hits have been scaled up.
    pub fn settled_ns(&self) -> Option<u64> {
        self.latest.values().map(|(_, until_ns)| *until_ns).max()
    }

    /// A period ended at `to_ns` before it had its window, so each probe's last one serves.
    pub fn extend(
        &mut self,
        start_ns: u64,
        to_ns: u64,
        is_windowed: impl Fn(Probe) -> bool,
    ) -> Vec<Settled> {
        let mut windows = BTreeMap::<u32, (Arc<Held>, BTreeMap<_, _>)>::new();
        for (probe, (held, until_ns)) in &mut self.latest {
            if is_windowed(*probe) && *until_ns < to_ns {
                let (_, spans) =
                    windows.entry(held.window.id).or_insert((held.clone(), BTreeMap::new()));
                spans.insert(*probe, (std::mem::replace(until_ns, to_ns), to_ns));
            }
        }
        windows
            .values()
            .map(|(held, spans)| held.scaled(start_ns, self.cold, false, spans, &mut self.samples))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::ThreadId;

    /// A window with one hit, at the stack of its own number.
    fn hold(
        windows: &mut Windows,
        id: u32,
        [from_ns, closed_ns, until_ns]: [u64; 3],
        cut_ns: Option<u64>,
    ) {
        let (key, probe) = (Key::plain(ThreadId(0), StackId(id)), Probe::Malloc);
        windows.add_hits(
            id,
            1,
            Counted { key, probe, kind: HitKind::Free, count: 1, value: 0, tight: 0 },
        );
        let cpus =
            [10.0, 2.0].map(|free_ns| CpuWindow { free_ns, ..CpuWindow::default() }).to_vec();
        let period = Period { probes: vec![(probe, from_ns)], until_ns, cut_ns };
        windows.add_window(Window { id, cpus, closed_ns, period });
    }

    fn spans(settled: Vec<Settled>) -> Vec<(u32, (u64, u64))> {
        let hits = settled.into_iter().flat_map(|window| window.hits);
        hits.map(|scaled| (scaled.hits.key.stack.0, scaled.span_ns)).collect()
    }

    #[test]
    fn a_window_stands_for_its_period_and_the_last_one_for_the_rest() {
        let mut windows = Windows::default();
        hold(&mut windows, 1, [100, 150, 200], None);
        assert!(windows.settle(100, 199, None).is_empty());
        let scaled = windows.settle(100, 200, None).remove(0).hits;
        assert_eq!((scaled[0].chance, scaled[0].span_ns), (0.02, (0, 100)));
        assert!(windows.extend(100, 240, |_| false).is_empty());
        let tail = windows.extend(100, 240, |_| true).remove(0);
        assert_eq!((tail.hits[0].chance, tail.hits[0].span_ns), (0.05, (100, 140)));
        assert!(!tail.is_new);
    }

    #[test]
    fn no_window_stands_for_both_a_burst_and_the_time_around_it() {
        // The burst begins at 150. The second window is held before it, in it, or not at all.
        let before = [(1, (0, 100)), (2, (100, 150)), (3, (150, 180))];
        let without = [(1, (0, 100)), (1, (100, 150)), (3, (150, 180))];
        for (closed_ns, expected) in [(Some(120), before), (Some(160), without), (None, without)] {
            let mut windows = Windows::default();
            hold(&mut windows, 1, [0, 50, 100], None);
            closed_ns.into_iter().for_each(|at_ns| hold(&mut windows, 2, [100, at_ns, 200], None));
            hold(&mut windows, 3, [150, 170, 180], Some(150));
            assert_eq!(spans(windows.settle(0, 500, None)), expected);
            let after = spans(windows.extend(0, 900, |_| true));
            assert_eq!(after, [(expected[1].0, (180, 900))]);
        }
    }
}
