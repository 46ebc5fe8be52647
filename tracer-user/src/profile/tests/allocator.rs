//! The model of the fastbins, and the scaling of windows.

use super::*;
use crate::budget::{Activity, Costs, CpuWindow, Period, Window};

impl Script {
    /// `window` is 0 for a steady probe.
    fn hits(&mut self, site: &str, kind: HitKind, window: u32, count: u64, value: u64) {
        let probe = if kind == HitKind::Free { Probe::Free } else { Probe::Malloc };
        // A chunk that is allocated again is taken from the stack that freed it.
        let leaf = if kind == HitKind::Reuse { Probe::Free } else { probe };
        let stack = self.stack(&format!("{site};{}", leaf.name()));
        let (thread, at_ns, (request, cpu)) = (WORKER, START_NS, Default::default());
        let hits = Hits {
            thread,
            stack,
            request,
            probe,
            kind,
            at_ns,
            window,
            cpu,
            count,
            value,
            tight: 0,
        };
        self.observe(Observation::Hits(hits));
    }

    /// A window of 2 ms that stands for the `id`th second. The probes took half of it.
    fn window(&mut self, id: u32) {
        let until_ns = START_NS + u64::from(id) * 1000 * MS;
        let cpu = CpuWindow {
            length_ns: 2e6,
            free_ns: 1e6,
            busy_ns: 1e6,
            hits: 100,
            ..CpuWindow::default()
        };
        let probes =
            [Probe::Malloc, Probe::Free].map(|probe| (probe, until_ns - 1000 * MS)).to_vec();
        let period = Period { probes, until_ns, cut_ns: None };
        let window = Window { id, cpus: vec![cpu], closed_ns: until_ns, period };
        self.observe(Observation::Window(window));
        self.observe(Observation::Drained { until_ns });
    }

    fn consolidate(&mut self, pause_ms: u64) {
        let entry = Call {
            request: Default::default(),
            thread: WORKER,
            address_space: 0,
            stack: self.stack("rebuild;malloc_consolidate"),
            probe: Probe::Consolidate,
            exit: false,
            sequence: 1,
            at_ns: START_NS,
            off_cpu_ns: 0,
            queued_ns: 0,
            generation: 1,
            window: 0,
            cpu: 0,
            frame: 0,
            size_bytes: 0,
            pointer: 0,
            traps_ns: [0; 2],
        };
        let exit = Call { exit: true, at_ns: START_NS + pause_ms * MS, ..entry };
        [entry, exit].into_iter().for_each(|call| self.observe(Observation::Call(call)));
    }
}

/// Each cause of the consolidations with its percentage, and the note.
fn causes(script: Script) -> (Vec<(String, u32)>, String) {
    let capture = script.finish(1000);
    let path = &capture.slow_paths[0];
    let percent = |share: f64| (share * 100.0).round() as u32;
    let causes =
        path.freed_by.iter().map(|by| (root(&capture, by.stack).into(), percent(by.share)));
    (causes.collect(), path.note.clone().unwrap_or_default())
}

#[test]
fn only_chunks_that_stay_in_a_fastbin_cause_a_consolidation() {
    let mut script = Script::new();
    script.hits("drop_cache", HitKind::Free, 0, 750_007, 750_000);
    script.hits("expire", HitKind::Free, 0, 250_007, 250_000);
    script.hits("into_tcache", HitKind::Free, 0, 9_000_000, 0);
    script.hits("batch", HitKind::Free, 0, 5_000_000, 4_000_000);
    script.hits("batch", HitKind::Reuse, 0, 4_000_000, 0);
    script.consolidate(40);
    assert_eq!(causes(script).0, [("drop_cache".into(), 75), ("expire".into(), 25)]);
}

#[test]
fn a_few_frees_do_not_explain_a_long_pause() {
    let mut script = Script::new();
    script.hits("tidy", HitKind::Free, 0, 107, 100);
    script.consolidate(40);
    assert_eq!(causes(script), (vec![], "the chunks were freed before the attach".into()));
}

#[test]
fn cpu_samples_stand_in_for_frees_that_every_window_missed() {
    let mut script = Script::new();
    script.observe(Observation::Windowed(Probe::Free));
    let stack = script.stack("drop_cache;free");
    for at_ns in (0..4).map(|sample| START_NS + sample * 5 * MS) {
        let sample = CpuSample { stack, at_ns, period_ns: 5 * MS, ..CpuSample::default() };
        script.observe(Observation::CpuSample(sample));
    }
    script.consolidate(40);
    let (causes, note) = causes(script);
    assert_eq!(causes, [("drop_cache".into(), 100)]);
    assert!(note.contains("CPU samples"), "{note}");
}

/// Two seconds with a window each, and a half without. The target is `busy` for that share of them.
fn windowed(busy: f64) -> Capture {
    let mut script = Script::new();
    script.observe(Observation::Windowed(Probe::Malloc));
    for (id, site) in [(1, "early"), (2, "late")] {
        script.hits(site, HitKind::Allocation(6), id, 100, 6400);
        script.window(id);
    }
    let in_windows_ns = 4e6;
    let busy_ns = in_windows_ns + busy * (2e9 - in_windows_ns);
    let activity = Activity { wall_ns: 2e9, busy_ns, sleeps: 0.0 };
    script.observe(Observation::Costs(Box::new(Costs { activity, ..Costs::default() })));
    script.finish(2500)
}

#[test]
fn a_window_is_scaled_by_the_time_that_the_probes_left_and_the_last_serves_for_the_rest() {
    let capture = windowed(1.0);
    assert_eq!(
        totals(&capture, &capture.tables.allocations),
        [("early", 100_000, 6_400_000), ("late", 150_000, 9_600_000)]
    );
    let table = capture.tables.allocations.unwrap();
    assert!(table.estimated && table.samples.iter().all(|sample| !sample.lower_bound));
}

#[test]
fn a_target_that_is_less_busy_between_windows_is_scaled_down() {
    let capture = windowed(0.25);
    assert_eq!(totals(&capture, &capture.tables.allocations)[0], ("early", 25_000, 1_600_000));
}
