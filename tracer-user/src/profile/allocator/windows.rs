//! Keeps each window's hits until it is known how much time they stand for.

use crate::budget::{CpuWindow, Window};
use crate::observation::HitKind;
use crate::profile::weights::Key;
use stalltrace_common::control::Probe;
use std::collections::BTreeMap;

/// Hits of one probe at one stack.
#[derive(Clone, Copy)]
pub struct Counted {
    pub key: Key,
    pub probe: Probe,
    pub kind: HitKind,
    pub count: u64,
    pub value: u64,
}

/// Hits in a window.
pub struct Scaled {
    pub hits: Counted,
    /// That of a call in their period: the share of it which the probes left free in the window.
    pub chance: f64,
    /// Their period, from the start of the recording.
    pub span_ns: (u64, u64),
    pub dense: bool,
}

/// A window's hits, and the time that it stands for for the probe on `malloc`.
#[derive(Default)]
pub struct Settled {
    pub hits: Vec<Scaled>,
    pub cpus: Vec<CpuWindow>,
    /// From the start of the recording.
    pub from_ns: u64,
    pub held_ns: u64,
    pub span_ns: u64,
    /// False if it has served for an earlier period already.
    pub is_new: bool,
}

#[derive(Default)]
struct Pending {
    window: Option<Window>,
    hits: Vec<(u16, Counted)>,
}

#[derive(Default)]
pub struct Windows {
    pending: BTreeMap<u32, Pending>,
    last_settled: Option<Pending>,
}

impl Pending {
    fn scaled(
        &self,
        start_ns: u64,
        is_new: bool,
        span: impl Fn(Probe, u64) -> (u64, u64),
    ) -> Settled {
        let Some(window) = &self.window else { return Settled::default() };
        let scale = |(cpu, hits): &(u16, Counted)| {
            let (_, from_ns) = window.probes.iter().find(|(probe, _)| *probe == hits.probe)?;
            let ((from_ns, to_ns), cpu) =
                (span(hits.probe, *from_ns), window.cpus.get(usize::from(*cpu))?);
            let chance = cpu.free_ns / to_ns.checked_sub(from_ns).filter(|ns| *ns > 0)? as f64;
            let span_ns = (from_ns.saturating_sub(start_ns), to_ns.saturating_sub(start_ns));
            Some(Scaled { hits: *hits, chance, span_ns, dense: cpu.is_dense() })
        };
        let malloc = window.probes.iter().find(|(probe, _)| *probe == Probe::Malloc);
        let (from_ns, to_ns) = malloc.map_or((0, 0), |(probe, from_ns)| span(*probe, *from_ns));
        let hits = self.hits.iter().filter_map(scale).collect();
        Settled {
            hits,
            cpus: window.cpus.clone(),
            from_ns: from_ns.saturating_sub(start_ns),
            held_ns: window.closed_ns.saturating_sub(start_ns),
            span_ns: to_ns.saturating_sub(from_ns),
            is_new,
        }
    }
}

impl Windows {
    pub fn add_window(&mut self, window: Window) {
        let id = window.id;
        self.pending.entry(id).or_default().window = Some(window);
    }

    pub fn add_hits(&mut self, window: u32, cpu: u16, hits: Counted) {
        self.pending.entry(window).or_default().hits.push((cpu, hits));
    }

    /// The next window whose period is over, if all its hits have been drained by `drained_ns`.
    /// A period is cut off at `end_ns`.
    pub fn settle(
        &mut self,
        start_ns: u64,
        drained_ns: u64,
        end_ns: Option<u64>,
    ) -> Option<Settled> {
        let (id, window) =
            self.pending.iter().find_map(|(id, p)| Some((*id, p.window.as_ref()?)))?;
        let until_ns = end_ns.map_or(window.until_ns, |end_ns| end_ns.min(window.until_ns));
        if end_ns.is_none() && until_ns.max(window.closed_ns) > drained_ns {
            return None;
        }
        // Earlier ones were cut short, and never reported.
        self.pending = self.pending.split_off(&id);
        let settled = self.last_settled.insert(self.pending.remove(&id)?);
        Some(settled.scaled(start_ns, true, |_, from_ns| (from_ns, until_ns)))
    }

    /// The end of the last period whose hits have been scaled up.
    pub fn settled_ns(&self) -> Option<u64> {
        Some(self.last_settled.as_ref()?.window.as_ref()?.until_ns)
    }

    /// The recording ended before the last period had its window, so the one before serves.
    pub fn tail(&self, start_ns: u64, end_ns: u64, is_windowed: impl Fn(Probe) -> bool) -> Settled {
        let Some(last) = &self.last_settled else { return Settled::default() };
        let from_ns = last.window.as_ref().map_or(end_ns, |window| window.until_ns);
        last.scaled(start_ns, false, |probe, _| {
            (from_ns, if is_windowed(probe) { end_ns } else { 0 })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::{StackId, ThreadId};

    #[test]
    fn a_window_stands_for_its_period_and_the_last_one_for_the_rest() {
        let mut windows = Windows::default();
        let key = Key::plain(ThreadId(0), StackId(9));
        let (probe, kind) = (Probe::Malloc, HitKind::Free);
        windows.add_hits(1, 1, Counted { key, probe, kind, count: 1, value: 0 });
        let cpus =
            [10.0, 2.0].map(|free_ns| CpuWindow { free_ns, ..CpuWindow::default() }).to_vec();
        let probes = vec![(probe, 100)];
        windows.add_window(Window { id: 1, cpus, probes, closed_ns: 150, until_ns: 200 });
        assert!(windows.settle(100, 199, None).is_none());
        let scaled = windows.settle(100, 200, None).unwrap().hits;
        assert_eq!((scaled[0].chance, scaled[0].span_ns), (0.02, (0, 100)));
        let tail = windows.tail(100, 240, |_| true);
        assert_eq!((tail.hits[0].chance, tail.hits[0].span_ns), (0.05, (100, 140)));
        assert!(!tail.is_new);
        assert!(windows.tail(100, 240, |_| false).hits.is_empty());
    }
}
