//! What `/metrics` shows. `docs/watch.md` lists it.

use super::snapshot::Snapshot;
use crate::analysis::findings::Kind;
use crate::analysis::{Class, View, shorten};
use crate::capture::{Cause, Heap};
use crate::render::printable;
use anyhow::Result;
use prometheus::{CounterVec, GaugeVec, Opts, Registry};
use stalltrace_common::control::Probe;
use std::collections::BTreeMap;

/// Past so many locks, the one that was waited for longest ago gives up its series.
const MOST_LOCKS: usize = 20;
const NEW_LOCKS_PER_SNAPSHOT: usize = 5;

pub struct Metrics {
    pub registry: Registry,
    busy_threads: GaugeVec,
    busy_seconds: CounterVec,
    lock_seconds: CounterVec,
    slow_path_seconds: CounterVec,
    memory_bytes: GaugeVec,
    episodes: CounterVec,
    captures: CounterVec,
    overhead: GaugeVec,
    is_up: GaugeVec,
    /// Those that have a series, each with the number of the snapshot that last saw it.
    locks: BTreeMap<String, u64>,
    snapshots: u64,
}

const NONE: &[&str] = &[];

impl Metrics {
    pub fn new() -> Result<Metrics> {
        let registry = Registry::new_custom(Some("stalltrace".into()), None)?;
        let gauge = |name: &str, help: &str, labels: &[&str]| -> Result<GaugeVec> {
            let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
            Ok(registry.register(Box::new(gauge.clone())).map(|()| gauge)?)
        };
        let counter = |name: &str, help: &str, labels: &[&str]| -> Result<CounterVec> {
            let counter = CounterVec::new(Opts::new(name, help), labels)?;
            Ok(registry.register(Box::new(counter.clone())).map(|()| counter)?)
        };
        let metrics = Metrics {
            busy_threads: gauge(
                "busy_threads",
                "Threads that had work in the last seconds.",
                &["class"],
            )?,
            busy_seconds: counter(
                "busy_seconds_total",
                "Time of threads that had work.",
                &["class"],
            )?,
            lock_seconds: counter(
                "lock_wait_seconds_total",
                "Time waiting for each leading lock.",
                &["lock"],
            )?,
            slow_path_seconds: counter(
                "slow_path_seconds_total",
                "Time in the allocator's slow paths.",
                &["path"],
            )?,
            memory_bytes: gauge("memory_bytes", "Memory of the targets.", &["kind"])?,
            episodes: counter("episodes_total", "Episodes, saved or only counted.", &["finding"])?,
            captures: counter("captures_total", "Captures that were saved or lost.", &["outcome"])?,
            overhead: gauge(
                "overhead_ratio",
                "Estimated slowdown of the target in the last seconds.",
                NONE,
            )?,
            is_up: gauge("target_up", "1 while the target is traced.", NONE)?,
            registry,
            locks: BTreeMap::new(),
            snapshots: 0,
        };
        // `increase()` misses what a counter had when it first appeared.
        let slow_paths = Probe::ALL.into_iter().filter(|probe| probe.is_slow_path());
        for (counter, values) in [
            (&metrics.captures, vec!["saved", "lost"]),
            (&metrics.episodes, Kind::IDS.to_vec()),
            (&metrics.busy_seconds, Class::ALL.map(Class::name).to_vec()),
            (&metrics.slow_path_seconds, slow_paths.map(Probe::name).collect()),
        ] {
            values.into_iter().for_each(|value| _ = counter.with_label_values(&[value]));
        }
        metrics.set_up(false);
        Ok(metrics)
    }

    /// Without a target, its gauges have no value.
    pub fn set_up(&self, is_up: bool) {
        self.is_up.with_label_values(NONE).set(is_up.into());
        [&self.busy_threads, &self.memory_bytes, &self.overhead]
            .iter()
            .filter(|_| !is_up)
            .for_each(|gauge| gauge.reset());
    }

    pub fn count_episode(&self, finding: &str) {
        self.episodes.with_label_values(&[finding]).inc();
    }

    pub fn count_capture(&self, is_saved: bool) {
        self.captures.with_label_values(&[if is_saved { "saved" } else { "lost" }]).inc();
    }

    pub fn add(&mut self, snapshot: &Snapshot) {
        let (analysis, capture) = (snapshot.analysis, snapshot.analysis.capture);
        if snapshot.new.is_empty() {
            return;
        }
        let seconds =
            |slices_ns: &[u64]| slices_ns[snapshot.new.clone()].iter().sum::<u64>() as f64 / 1e9;
        let length = (snapshot.new.len() as u64 * capture.slice_ns) as f64 / 1e9;
        for class in Class::ALL {
            let own = snapshot.series.iter().filter(|own| own.part.class == class);
            let busy = own.fold(0.0, |sum, own| sum + seconds(&own.slices_ns));
            self.busy_seconds.with_label_values(&[class.name()]).inc_by(busy);
            self.busy_threads.with_label_values(&[class.name()]).set(busy / length);
        }
        self.snapshots += 1;
        for (own, rank) in
            snapshot.series.iter().filter(|own| own.part.class == Class::Lock).zip(0..)
        {
            let name = printable(&shorten(&own.part.name)).into_owned();
            if rank < NEW_LOCKS_PER_SNAPSHOT || self.locks.contains_key(&name) {
                self.lock_seconds.with_label_values(&[&name]).inc_by(seconds(&own.slices_ns));
                self.locks.insert(name, self.snapshots);
            }
        }
        let mut locks: Vec<_> = std::mem::take(&mut self.locks).into_iter().collect();
        locks.sort_by_key(|(_, snapshot)| std::cmp::Reverse(*snapshot));
        for (name, _) in locks.drain(locks.len().min(MOST_LOCKS)..) {
            // It is there, since it was counted.
            let _ = self.lock_seconds.remove_label_values(&[&name]);
        }
        self.locks.extend(locks);

        for row in analysis.slow_paths() {
            let own = analysis.samples(View::SlowPath).filter(|(sample, _)| {
                sample.cause == Cause::SlowPath(row.id)
                    && snapshot.new.contains(&(sample.slice as usize))
            });
            let seconds = own.map(|(_, ns)| ns).sum::<u64>() as f64 / 1e9;
            self.slow_path_seconds.with_label_values(&[&row.path.name]).inc_by(seconds);
        }
        self.set_memory(snapshot);
        self.overhead.with_label_values(NONE).set(capture.overhead.estimated);
    }

    fn set_memory(&self, snapshot: &Snapshot) {
        let all = &snapshot.analysis.capture.memory;
        let last = || all.iter().filter_map(|memory| memory.readings.last());
        let heaps = || all.iter().filter_map(|memory| memory.heap.as_ref());
        let sum = |a: u64, b: u64| a + b;
        for (kind, bytes) in [
            (
                "resident",
                last()
                    .next()
                    .map(|_| snapshot.analysis.resident_bytes(|memory| memory.readings.last())),
            ),
            ("anonymous", last().map(|reading| reading.anonymous_bytes).reduce(sum)),
            ("swapped", last().map(|reading| reading.swapped_bytes).reduce(sum)),
            ("heap", last().filter_map(|reading| reading.heap_bytes).reduce(sum)),
            (
                "heap_free",
                heaps().map(|heap: &Heap| heap.sum(|arena| arena.free_bytes)).reduce(sum),
            ),
        ] {
            bytes
                .into_iter()
                .for_each(|bytes| self.memory_bytes.with_label_values(&[kind]).set(bytes as f64));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Analysis;
    use crate::capture::LockKind;
    use crate::capture::builder::{Builder, MS};

    #[test]
    fn counters_start_at_zero() {
        let families = Metrics::new().unwrap().registry.gather();
        let text = prometheus::TextEncoder::new().encode_to_string(&families).unwrap();
        let episodes = Kind::IDS.iter().map(|id| format!("episodes_total{{finding=\"{id}\"}}"));
        let others = [
            r#"busy_seconds_total{class="lock"}"#,
            r#"slow_path_seconds_total{path="malloc_consolidate"}"#,
            r#"captures_total{outcome="lost"}"#,
        ];
        for series in episodes.chain(others.map(String::from)) {
            assert!(text.contains(&format!("stalltrace_{series} 0\n")), "{series} in {text}");
        }
    }

    #[test]
    fn names_stay_text_and_locks_that_come_and_go_keep_their_series_bounded() {
        let mut metrics = Metrics::new().unwrap();
        for number in 0..100 {
            let mut builder = Builder::default();
            let lock = builder.lock(Some(&format!("a\"}} 1\n\\\x1b{number}")), LockKind::Mutex, MS);
            builder.wait("main;work;pthread_mutex_lock", lock, 1, 500 * MS);
            let analysis = &Analysis::new(&builder.capture);
            metrics.add(&Snapshot {
                analysis,
                series: &analysis.load_series(),
                start_ns: 0,
                new: 0..1,
            });
        }
        let text =
            prometheus::TextEncoder::new().encode_to_string(&metrics.registry.gather()).unwrap();
        let locks: Vec<_> =
            text.lines().filter(|line| line.starts_with("stalltrace_lock_wait")).collect();
        assert_eq!(locks.len(), MOST_LOCKS);
        assert!(
            locks.contains(&r#"stalltrace_lock_wait_seconds_total{lock="a\"} 1?\\?99"} 0.5"#),
            "{text}"
        );
    }
}
