//! The targets' stops, and the time of their threads that a freeze has taken.

use crate::capture::{Capture, Cause, LockId, ProcessId, Sample, Stop, WaitReason};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Past this many, the oldest that is over makes room.
const MOST_STOPS: usize = 20_000;
const STOPPED: Cause = Cause::Wait(WaitReason::Stopped);

/// Times count from the start of the recording.
#[derive(Default)]
pub struct Stops(Vec<Stop>);

impl Stops {
    /// One that is over takes the place of its beginning.
    pub fn add(&mut self, stop: Stop) {
        let is_its_start =
            |known: &&mut Stop| known.lasts && known.process == stop.process && known.by == stop.by;
        if !stop.lasts {
            if let Some(known) = self.0.iter_mut().rfind(is_its_start) {
                *known = stop;
            }
            return;
        }
        if self.0.len() >= MOST_STOPS {
            self.0.remove(self.0.iter().position(|known| !known.lasts).unwrap_or(0));
        }
        self.0.push(stop);
    }

    pub fn within(&self, span_ns: &Range<u64>) -> Vec<Stop> {
        let clip = |stop: &Stop| Stop {
            from_ns: stop.from_ns.max(span_ns.start),
            to_ns: if stop.lasts { span_ns.end } else { stop.to_ns.min(span_ns.end) },
            ..stop.clone()
        };
        self.0.iter().map(clip).filter(|stop| stop.from_ns < stop.to_ns).collect()
    }
}

/// For each process, the spans in which it was frozen, in order and apart.
struct Freezes(FxHashMap<ProcessId, Vec<Range<u64>>>);

impl Freezes {
    fn of(stops: &[Stop]) -> Freezes {
        let mut stops: Vec<&Stop> = stops.iter().filter(|stop| stop.by.is_freezer()).collect();
        stops.sort_by_key(|stop| stop.from_ns);
        let mut all = FxHashMap::<_, Vec<Range<u64>>>::default();
        for stop in stops {
            let own = all.entry(stop.process).or_default();
            match own.last_mut().filter(|last| last.end >= stop.from_ns) {
                Some(last) => last.end = last.end.max(stop.to_ns),
                None => own.push(stop.from_ns..stop.to_ns),
            }
        }
        Freezes(all)
    }

    fn parts(&self, process: ProcessId, span_ns: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let own = self.0.get(&process).into_iter().flatten();
        own.map(move |own| own.start.max(span_ns.start)..own.end.min(span_ns.end))
            .filter(|part| !part.is_empty())
    }
}

/// A frozen thread seems to wait for whatever it last asked for. This books that time as stopped.
pub fn book_freezes(capture: &mut Capture) {
    let freezes = Freezes::of(&capture.stops);
    let Capture { tables, threads, locks, long_waits, slice_ns, .. } = capture;
    let Some(table) = tables.off_cpu.as_mut().filter(|_| !freezes.0.is_empty()) else { return };

    // For each thread and slice, its time in other waits and in stops.
    let mut blocked_ns = FxHashMap::<_, [u64; 2]>::default();
    for sample in &table.samples {
        let sums = blocked_ns.entry((sample.thread, sample.slice)).or_default();
        sums[usize::from(sample.cause == STOPPED)] += sample.value;
    }
    let mut lock_ns = FxHashMap::<LockId, u64>::default();
    for sample in std::mem::take(&mut table.samples) {
        let [other_ns, stopped_ns] = blocked_ns[&(sample.thread, sample.slice)];
        let from_ns = u64::from(sample.slice) * *slice_ns;
        let parts =
            freezes.parts(threads[sample.thread.0 as usize].process, from_ns..from_ns + *slice_ns);
        let frozen_ns =
            parts.map(|part| part.end - part.start).sum::<u64>().saturating_sub(stopped_ns);
        let moved_ns = match sample.cause {
            STOPPED => 0,
            _ if frozen_ns >= other_ns => sample.value,
            _ => (sample.value as f64 * frozen_ns as f64 / other_ns as f64) as u64,
        };
        let left = Sample { value: sample.value - moved_ns, ..sample };
        if let Cause::Lock(lock) = sample.cause {
            *lock_ns.entry(lock).or_default() += left.value;
        }
        let is_all = moved_ns > 0 && left.value == 0;
        let count = if is_all { sample.count } else { 0 };
        let moved = Sample { cause: STOPPED, label: None, count, value: moved_ns, ..sample };
        table
            .samples
            .extend((!is_all).then_some(left).into_iter().chain((moved_ns > 0).then_some(moved)));
    }
    for (lock, left_ns) in lock_ns {
        let longest_ns = &mut locks[lock.0 as usize].max_wait_ns;
        *longest_ns = left_ns.min(*longest_ns);
    }
    for wait in long_waits {
        let span_ns = wait.start_ns..wait.start_ns + wait.duration_ns;
        let mut parts = freezes.parts(threads[wait.thread.0 as usize].process, span_ns);
        if let Some(part) = parts.find(|part| 2 * (part.end - part.start) >= wait.duration_ns) {
            (wait.cause, wait.start_ns, wait.duration_ns) =
                (STOPPED, part.start, part.end - part.start);
        }
    }
}
