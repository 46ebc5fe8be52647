//! Waits that are hard to attribute: on a host that switches too often for the scheduler's hooks to
//! stay, in a frozen cgroup, and in a very long queue.

use super::{Scenario, record, start};
use crate::database::Postgres;
use crate::*;
use std::collections::BTreeMap;
use std::time::Instant;

fn assert_under_census(recording: &Recording, truth: &Truth) {
    assert_at_least("short waits a second", truth["short_waits_a_second"] as f64, 50_000.0);
    expect::census_totals(recording, truth);
}

/// One long wait keeps its stack, its length and its holder.
pub static LONG_WAIT: Scenario = Scenario {
    name: "census-long-wait",
    record: || record("switches.c", &["needle"]),
    check: |recording, truth| {
        assert_under_census(recording, truth);
        let report = recording.json();
        let lock = report.lock("index_lock");
        assert!(lock.waiters[0].stack.has("search"), "{lock:#?}");
        assert!(lock.holders[0].stack.has("rebuild"), "{lock:#?}");
        assert_within("the wait", lock.max_wait_ns, truth["wait_ns"], 0.1);
        assert_within(
            "its stack",
            recording.folded("off-cpu").whole("search"),
            truth["wait_ns"],
            0.1,
        );
    },
};

/// A lock with only short waits has its share and its holder.
pub static SHORT_WAITS: Scenario = Scenario {
    name: "census-short-waits",
    record: || record("switches.c", &["lesser_lock", "10"]),
    check: |recording, truth| {
        assert_under_census(recording, truth);
        let (blocked, queued) = (recording.folded("lock-wait"), recording.folded("run-queue"));
        let waited_ns = blocked.whole("search") + queued.under("search").total();
        assert_within("waiting in search", waited_ns, truth["wait_ns"], 0.15);
        let report = recording.json();
        assert!(report.lock("index_lock").holders[0].stack.has("update"), "{:#?}", report.locks);
        recording.assert_complete(0.99);
    },
};

/// The locks of pgbench have the shares that `pg_stat_activity` shows. The truth is how often it
/// showed each.
pub static POSTGRES: Scenario = Scenario {
    name: "census-postgres",
    record: || {
        let db = Postgres::start(&[]);
        let mut observer = db.session();
        let _load = Process::in_background(&mut db.pgbench("-n -c 8 -j 2 -T 600"));
        sleep_ms(1000);
        let tracer = Tracer::attach(db.0.pid(), &[]);
        let mut shown = BTreeMap::<String, u64>::new();
        for _ in 0..300 {
            let waiting =
                "select wait_event from pg_stat_activity where wait_event_type like '%Lock'";
            for event in observer.query(waiting) {
                *shown.entry(event).or_default() += 1;
            }
            sleep_ms(20);
        }
        (tracer.stop(), shown.into_iter().collect())
    },
    check: |recording, truth| {
        recording.assert_complete(0.99);
        let report = recording.json();
        let (view, all) =
            (&report.views["lock-wait"], truth.figures().map(|(_, n)| n).sum::<u64>());
        assert!(view.estimated, "the hooks never left");
        assert_eq!(report.locks[0].name, truth.figures().max_by_key(|(_, n)| *n).unwrap().0);
        for (name, count) in truth.figures().filter(|(_, count)| count * 20 > all) {
            let share = report.lock(name).wait_ns as f64 / view.total as f64;
            let difference = (share - count as f64 / all as f64).abs();
            assert_at_most(&format!("difference for {name}"), difference, 0.1);
        }
    },
};

/// A freeze in the middle of a recording has its length, and a range of time has only its own part.
pub static FROZEN: Scenario = Scenario {
    name: "frozen",
    record: || {
        let cgroup = Cgroup::with_freezer();
        let (mut target, _dir) = start(Fixture::new("rates.c"), &["drowsy", "600"]);
        cgroup.add(target.pid());
        target.go();
        let tracer = Tracer::attach(target.pid(), &[]);
        sleep_ms(1500);
        let began = Instant::now();
        cgroup.freeze(true);
        sleep_ms(2000);
        cgroup.freeze(false);
        let frozen_ns = began.elapsed().as_nanos() as u64;
        sleep_ms(1500);
        (tracer.stop(), [("frozen_ns".into(), frozen_ns)].into_iter().collect())
    },
    check: |recording, truth| {
        let report = recording.json();
        assert_eq!((&*report.verdict.state, &*report.findings[0].id), ("stalled", "stopped"));
        assert_within("the freeze", report.wait_ns("stopped"), truth["frozen_ns"], 0.15);
        assert_mentions(
            &recording.report(&["--from", "2", "--to", "3"]),
            &["frozen", "throughout"],
        );
        assert!(!recording.report(&["--to", "1"]).contains("frozen"));
    },
};

/// The thread that slept with the lock has the waiting, and not those that only passed it on.
fn assert_one_holder(recording: &Recording, _: &Truth) {
    let report = recording.json();
    let lock = report.lock("config_lock");
    assert_at_least("the waits", lock.waits as f64, 1900.0);
    let share = |ns: u64| ns as f64 / lock.wait_ns as f64;
    let held_ns = recording.folded("lock-holder").under("reload_config").total();
    assert_at_least("the share of reload_config", share(held_ns), 0.9);
    let asleep = lock.holder_waits.iter().filter(|wait| wait.on.contains("timer"));
    assert_at_least("the share of its sleep", share(asleep.map(|wait| wait.wait_ns).sum()), 0.9);
}

pub static MANY_WAITERS: Scenario = Scenario {
    name: "many-waiters",
    record: || record("locks.c", &["many_waiters"]),
    check: assert_one_holder,
};

pub static MANY_WAITERS_EXACT: Scenario = Scenario {
    name: "many-waiters-exact",
    record: || trace(&mut start(Fixture::new("locks.c"), &["many_waiters"]).0, &["--exact"]),
    check: assert_one_holder,
};
