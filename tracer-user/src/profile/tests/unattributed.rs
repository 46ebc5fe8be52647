use super::*;

impl Script {
    fn windowed(&mut self, waiter: &Waiter, count: u64, each_ns: u64) {
        let (value, bucket) = (count * each_ns, wait_bucket(each_ns));
        let sum = Sum { count, value, max: each_ns, ..Sum::default() };
        let extent = Extent::Windowed { at_ns: START_NS + 100 * MS, bucket, sum };
        self.observe(Observation::Wait(Wait { waiter: waiter.clone(), extent }));
    }

    fn unattributed(&mut self, thread: ThreadId, sleeps: u64, blocked_ms: u64) {
        let (at_ns, blocked_ns) = (START_NS + 500 * MS, blocked_ms * MS);
        let total = Unattributed { thread, at_ns, sleeps, blocked_ns, ..Unattributed::default() };
        self.observe(Observation::Unattributed(total));
    }
}

/// The milliseconds blocked, by outermost function.
fn blocked_ms(capture: &Capture) -> Vec<(&str, u64)> {
    let rounded = |(root, _, ns)| (root, (ns + MS / 2) / MS);
    totals(capture, &capture.tables.off_cpu).into_iter().map(rounded).collect()
}

#[test]
fn the_counters_give_the_total_and_a_window_its_causes() {
    let mut script = Script::new();
    let (read, write) = (script.on_mutex(WORKER, "read", 64), script.on_mutex(WORKER, "write", 8));
    script.windowed(&read, 60, 100_000);
    script.windowed(&write, 20, 100_000);
    script.observe(Observation::HookWindow { length_ns: 15 * MS });
    script.unattributed(WORKER, 4000, 400);
    let capture = script.finish(1000);
    assert_eq!(blocked_ms(&capture), [("read", 306), ("write", 102)]);
    assert!(capture.tables.off_cpu.unwrap().estimated);
}

#[test]
fn a_census_finds_the_waits_that_no_window_held() {
    let mut script = Script::new();
    let (read, write) = (script.on_mutex(WORKER, "read", 64), script.on_mutex(WORKER, "write", 8));
    for (census, waiter) in [&read, &read, &read, &write].into_iter().cycle().take(20).enumerate() {
        script.observe(Observation::Census);
        let (waiter, age_ns) = (waiter.clone(), (3 + census as u64 % 2) * MS);
        script.observe(Observation::WaitSample(WaitSample {
            waiter,
            censuses: 1,
            age_ns,
            window_ns: 0,
        }));
    }
    script.unattributed(WORKER, 100, 800);
    assert_eq!(blocked_ms(&script.finish(1000)), [("read", 600), ("write", 200)]);
}

#[test]
fn a_long_wait_gets_none_of_the_short_ones_that_are_sampled_only_later() {
    let mut script = Script::new();
    let [stall, tick] = ["stall", "tick"].map(|site| script.waiter(WORKER, site, 0, 0));
    script.wait(&stall, 0, 200);
    script.unattributed(WORKER, 4000, 100);
    script.observe(Observation::Drained { until_ns: START_NS + 1000 * MS });
    script.windowed(&tick, 10, 100_000);
    assert_eq!(blocked_ms(&script.finish(2000)), [("stall", 200), ("tick", 101)]);
}

#[test]
fn a_threads_time_never_goes_by_the_samples_of_an_older_thread() {
    let mut script = Script::new();
    script.observe(Observation::Drained { until_ns: START_NS + 1000 * MS });
    let read = script.on_mutex(WORKER, "read", 64);
    script.windowed(&read, 10, 100_000);
    script.unattributed(OTHER, 1000, 100);
    let capture = script.finish(2000);
    let blocked = blocked_ms(&capture);
    assert!(blocked.contains(&("read", 1)), "{blocked:?}");
    assert_eq!(blocked.iter().map(|(_, ms)| ms).sum::<u64>(), 101);
}
