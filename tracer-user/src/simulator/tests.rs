use super::collector::{BUSY, EXACT, QUIET, record};
use super::score::{Score, TOTAL, Trials};
use super::script::{Script, Truth, allocate, hold, run, wait};
use crate::analysis::View::{AllocBytes, AllocCalls, Cpu, LockHolder, LockWait, OffCpu};
use crate::analysis::{Analysis, State};
use crate::capture::WaitReason::{Disk, Network, Poll, Sleep};
use crate::capture::{Capture, Cause, Table, ThreadId};
use crate::profile::tests::MS;
use std::collections::BTreeMap;

const US: u64 = 1000;
const DURATION_NS: u64 = 5000 * MS;
const SEEDS: u64 = 200;

/// To the nanosecond or the byte, and said to be so.
const TRUE: Score = Score { bias: 0.0, error: 0.0, coverage: 1.0, width: 0.0 };

/// Unbiased, with 95% intervals that hold at least 9 times in 10.
fn sound(error: f64, width: f64) -> Score {
    Score { bias: 0.03, error, coverage: 0.9, width }
}

fn two_locks() -> Script {
    let request = [
        hold("look_up", "cache", run("search", 600 * US)),
        hold("append", "journal", wait("flush", Disk, 4 * MS)),
        wait("receive", Network, 6 * MS),
    ];
    let eviction = [hold("evict", "cache", run("scan", 10 * MS)), wait("pause", Sleep, 15 * MS)];
    Script::lasting(DURATION_NS).threads(3, &request).threads(1, &eviction)
}

/// Four threads queue behind one that flushes with their lock held.
fn convoy(hold_ns: u64) -> Script {
    let request =
        [hold("look_up", "cache", run("search", 100 * US)), wait("receive", Poll, 4 * MS)];
    let eviction =
        [hold("evict", "cache", wait("flush", Disk, hold_ns)), wait("pause", Sleep, hold_ns / 8)];
    Script::lasting(DURATION_NS).threads(4, &request).threads(1, &eviction)
}

fn bursts() -> Script {
    let work =
        [allocate("parse", 200 * MS, 20 * US, 64), allocate("rebuild", 60 * MS, 2 * US, 256)];
    Script::lasting(DURATION_NS).threads(1, &work)
}

#[test]
fn the_seed_alone_decides_the_capture() {
    let script = two_locks().threads(1, &[allocate("parse", MS, 3 * US, 64)]);
    let [first, again, other] = [1, 1, 2].map(|seed| record(&script, BUSY, seed).0);
    assert!(first == again && first != other);
}

/// Workers that share a lock with a slower holder. The seed decides their number and every length.
fn any_server(seed: u64) -> Script {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut about = |ns: u64| (ns as f64 * 4f64.powf(2.0 * random.f64() - 1.0)) as u64;
    let request = [
        wait("receive", Network, about(8 * MS)),
        allocate("parse", about(2 * MS), about(10 * US), 64),
        hold("look_up", "cache", run("search", about(MS))),
        wait("commit", Disk, about(3 * MS)),
    ];
    let flush = wait("flush", Disk, about(20 * MS));
    let eviction = [hold("evict", "cache", flush), wait("pause", Sleep, about(40 * MS))];
    Script::lasting(DURATION_NS).threads(2 + seed as usize % 4, &request).threads(1, &eviction)
}

/// The sum of a table's values for each key.
fn sums<K: Ord>(
    table: &Option<Table>,
    key: impl Fn(ThreadId, Cause, u32) -> K,
) -> BTreeMap<K, u64> {
    let mut sums = BTreeMap::new();
    for sample in table.iter().flat_map(|table| &table.samples) {
        *sums.entry(key(sample.thread, sample.cause, sample.slice)).or_default() += sample.value;
    }
    sums
}

fn assert_adds_up((capture, truth): &(Capture, Truth), seed: u64) {
    /// Each row is rounded to a nanosecond.
    const ROUNDING_NS: u64 = 100;
    let (analysis, tables) = (Analysis::new(capture), &capture.tables);
    let blocked_ns: u64 = truth.iter().filter(|(key, _)| key.0 == OffCpu).map(|(_, ns)| ns).sum();
    assert_eq!(analysis.total(OffCpu), blocked_ns, "seed {seed}");

    let waited_ns = sums(&tables.off_cpu, |_, cause, slice| (cause, slice));
    for (key, held_ns) in sums(&tables.holders, |_, cause, slice| (cause, slice)) {
        let waited_ns = waited_ns.get(&key).copied().unwrap_or(0);
        assert!(held_ns.abs_diff(waited_ns) < ROUNDING_NS, "seed {seed}: {key:?}");
    }
    let held_ns = analysis.total(LockHolder);
    assert!(
        held_ns == 0 || held_ns.abs_diff(analysis.total(LockWait)) < ROUNDING_NS,
        "seed {seed}"
    );

    for (key, ns) in sums(&tables.off_cpu, |thread, _, slice| (thread, slice)) {
        assert!(ns < capture.slice_ns + ROUNDING_NS, "seed {seed}: {key:?} has {ns} ns");
    }
    // CPU samples may also take the half percent by which real waits can be too long.
    let [waits_ns, cpu_ns] = [&tables.off_cpu, &tables.cpu].map(|table| sums(table, |_, _, at| at));
    for (slice, waits_ns) in waits_ns {
        let all_ns = waits_ns - waits_ns / 200 + cpu_ns.get(&slice).unwrap_or(&0);
        let passed_ns = capture.threads.len() as u64 * capture.slice_ns;
        assert!(all_ns < passed_ns + ROUNDING_NS, "seed {seed}: slice {slice} has {all_ns} ns");
    }
}

#[test]
fn on_any_server_parts_add_up_threads_fit_their_time_and_intervals_hold() {
    let views = [OffCpu, LockWait, LockHolder, Cpu, AllocCalls];
    for (host, seeds) in [(QUIET, 0..150), (BUSY, 150..300)] {
        let recordings = seeds.map(|seed| {
            let recording = record(&any_server(seed), host, seed);
            assert_adds_up(&recording, seed);
            recording
        });
        let trials = Trials::over(recordings, &views);
        let coverages = views.map(|view| (view, trials.coverage(view)));
        println!("{host:?}: {coverages:.3?}");
        assert!(coverages.iter().all(|(_, coverage)| *coverage >= 0.9), "{host:?}: {coverages:?}");
    }
}

#[test]
fn a_long_wait_among_thousands_of_short_ones_of_its_class_keeps_its_own_length() {
    let ticks = [run("work", 50 * US), wait("tick", Sleep, 400 * US)].concat().repeat(4000);
    let script =
        Script::lasting(DURATION_NS / 2).threads(1, &[ticks, wait("stall", Sleep, 200 * MS)]);
    Trials::of(&script, QUIET, 10, &[OffCpu]).expect(OffCpu, &["stall"], TRUE);
    // The census does not see its end, and takes the short waits after it to be like those before.
    let guessed = Score { bias: 0.005, error: 0.01, coverage: 0.0, width: 0.01 };
    Trials::of(&script, BUSY, 20, &[OffCpu]).expect(OffCpu, &["stall"], guessed);
}

#[test]
fn steady_hooks_give_every_wait_exactly_and_its_holder() {
    let trials = Trials::of(&two_locks(), EXACT, 5, &[OffCpu, LockWait, LockHolder]);
    trials.expect(OffCpu, &[TOTAL, "flush", "receive", "pause"], TRUE);
    trials.expect(LockWait, &[TOTAL, "look_up", "append", "evict"], TRUE);
    // The hold that is under way at the end has no release to name it.
    let nearly = Score { bias: 0.01, error: 0.01, coverage: 0.0, ..TRUE };
    trials.expect(LockHolder, &["look_up", "append", "evict"], nearly);
}

#[test]
fn steady_probes_count_every_call_and_byte() {
    let trials = Trials::of(&bursts(), EXACT, 5, &[AllocCalls, AllocBytes]);
    trials.expect(AllocCalls, &[TOTAL, "parse", "rebuild"], TRUE);
    trials.expect(AllocBytes, &[TOTAL, "parse", "rebuild"], TRUE);
}

#[test]
fn sampled_stacks_split_an_exact_total_over_like_waits() {
    let work =
        [wait("retry", Sleep, 4500 * US), run("parse", 100 * US), wait("pace", Sleep, 1500 * US)];
    let script = Script::lasting(DURATION_NS / 2).threads(2, &work);
    let trials = Trials::of(&script, QUIET, SEEDS, &[OffCpu]);
    trials.expect(OffCpu, &[TOTAL], TRUE);
    trials.expect(OffCpu, &["retry", "pace"], sound(0.08, 1.0));
}

#[test]
fn the_census_splits_an_exact_total_over_waits_too_short_for_it_and_longer_ones() {
    let request = [
        wait("receive", Network, 12 * MS),
        [run("parse", 200 * US), wait("flush", Disk, 600 * US)].concat().repeat(8),
        wait("back_off", Sleep, 4 * MS),
    ];
    let script = Script::lasting(DURATION_NS).threads(2, &request);
    let trials = Trials::of(&script, BUSY, SEEDS, &[OffCpu]);
    trials.expect(OffCpu, &[TOTAL], TRUE);
    trials.expect(OffCpu, &["receive", "flush"], sound(0.1, 0.6));
    // The longest wait loses a little to the others, which shows most in the least of them.
    trials.expect(OffCpu, &["back_off"], Score { bias: 0.06, ..sound(0.16, 0.85) });
}

#[test]
fn the_census_gives_two_locks_their_main_waiters_and_holders() {
    let trials = Trials::of(&two_locks(), BUSY, SEEDS, &[OffCpu, LockWait, LockHolder]);
    trials.expect(OffCpu, &[TOTAL], TRUE);
    trials.expect(OffCpu, &["flush", "receive", "pause"], sound(0.08, 0.8));
    trials.expect(LockWait, &[TOTAL, "look_up", "append"], sound(0.18, 1.0));
    trials.expect(LockHolder, &["append"], sound(0.13, 0.75));
    // The rest is biased, and must only get no worse. A window misses the releases before it, so a
    // slow holder loses time to the brief one that follows.
    trials.expect(LockHolder, &["evict"], Score { bias: 0.06, ..sound(0.2, 1.0) });
    trials.expect(LockHolder, &["look_up"], Score { bias: 0.45, ..sound(0.9, 4.5) });
    // A rare short wait often meets no sample, and then has no row.
    let rare = Score { bias: 0.2, error: 1.1, coverage: 0.5, width: 7.0 };
    trials.expect(LockWait, &["evict"], rare);
}

#[test]
fn the_census_loses_none_of_a_long_stall_and_names_its_holder() {
    let trials = Trials::of(&convoy(200 * MS), BUSY, SEEDS, &[OffCpu, LockHolder]);
    trials.expect(OffCpu, &[TOTAL], TRUE);
    trials.expect(LockHolder, &["evict"], Score { bias: 0.05, ..sound(0.07, 0.65) });
    // The end of a long wait may be a guess, which is given as exact. So these intervals seldom hold.
    trials.expect(OffCpu, &["look_up", "flush"], Score { coverage: 0.3, ..sound(0.025, 0.25) });
}

/// The end of every long hold is seen, and of the short ones only those in windows.
#[test]
fn the_census_tells_long_holds_from_short_ones() {
    let request = [hold("look_up", "cache", run("search", 2 * MS)), wait("receive", Poll, MS)];
    let eviction =
        [hold("evict", "cache", wait("flush", Disk, 130 * MS)), wait("pause", Sleep, 300 * MS)];
    let script = Script::lasting(DURATION_NS).threads(4, &request).threads(1, &eviction);
    let trials = Trials::of(&script, BUSY, SEEDS / 2, &[LockHolder]);
    trials.expect(LockHolder, &["look_up", "evict"], sound(0.04, 0.8));
}

#[test]
fn cpu_samples_and_windows_measure_a_steady_load() {
    let request =
        [allocate("parse", 900 * US, 3 * US, 64), allocate("render", 600 * US, 8 * US, 1024)];
    let script = Script::lasting(DURATION_NS).threads(1, &request);
    let trials = Trials::of(&script, QUIET, SEEDS, &[Cpu, AllocCalls, AllocBytes]);
    trials.expect(Cpu, &[TOTAL, "parse", "render"], sound(0.05, 0.25));
    trials.expect(AllocCalls, &[TOTAL, "parse", "render"], sound(0.06, 0.35));
    trials.expect(AllocBytes, &[TOTAL, "parse", "render"], sound(0.06, 0.35));
}

#[test]
fn windows_measure_bursts() {
    let trials = Trials::of(&bursts(), QUIET, SEEDS, &[AllocCalls, AllocBytes]);
    for view in [AllocCalls, AllocBytes] {
        trials.expect(view, &["parse"], sound(0.09, 0.6));
        trials.expect(view, &[TOTAL, "rebuild"], sound(0.3, 1.4));
    }
}

/// The windows alone would err by how many of them happened to find it asleep.
#[test]
fn its_cpu_time_corrects_the_windows_of_a_target_that_often_sleeps() {
    let work = [allocate("parse", 60 * MS, 3 * US, 64), wait("receive", Poll, 90 * MS)];
    let script = Script::lasting(DURATION_NS).threads(1, &work);
    let trials = Trials::of(&script, QUIET, SEEDS, &[AllocCalls]);
    trials.expect(AllocCalls, &["parse"], sound(0.01, 0.65));
}

/// The probes slow the phase that allocates, so a window seldom reaches the one after it. Scaling by
/// the time that they left makes up for that only where phases are much shorter or longer.
#[test]
fn windows_overcount_phases_of_their_own_length_by_less_than_a_sixth() {
    let request =
        [wait("receive", Poll, 2 * MS), allocate("parse", MS, 3 * US, 64), run("sort", MS)];
    let script = Script::lasting(DURATION_NS).threads(1, &request);
    let trials = Trials::of(&script, BUSY, SEEDS, &[Cpu, AllocCalls]);
    trials.expect(Cpu, &[TOTAL, "parse", "sort"], sound(0.065, 0.32));
    trials.expect(
        AllocCalls,
        &["parse"],
        Score { bias: 0.16, error: 0.22, coverage: 0.8, width: 0.8 },
    );
}

#[test]
fn a_convoy_is_a_stall_whose_first_finding_names_the_lock_and_its_holder() {
    for (host, hold_ms, seeds) in [(EXACT, 20, 2), (QUIET, 20, 10), (BUSY, 20, 30), (BUSY, 200, 30)]
    {
        for seed in 0..seeds {
            let (capture, _) = record(&convoy(hold_ms * MS), host, seed);
            let analysis = Analysis::new(&capture);
            assert_eq!(analysis.locks()[0].holders[0].thread, ThreadId(4), "{host:?}, seed {seed}");
            let diagnosis = analysis.diagnose();
            let first = &diagnosis.findings[0];
            let lock = first.evidence.lock.and_then(|lock| capture[lock].name.as_deref());
            assert_eq!(
                (diagnosis.verdict.state, first.id(), lock, first.evidence.site.as_deref()),
                (State::Stalled, "lock-contention", Some("cache"), Some("evict")),
                "{host:?}, holds of {hold_ms} ms, seed {seed}"
            );
        }
    }
}

#[test]
fn a_server_that_waits_for_work_is_idle_and_has_no_finding() {
    let request = [
        wait("receive", Poll, 40 * MS),
        hold("look_up", "cache", allocate("search", 100 * US, 20 * US, 64)),
    ];
    let script = Script::lasting(DURATION_NS).threads(4, &request);
    for (host, seeds) in [(EXACT, 2), (QUIET, 10), (BUSY, 50)] {
        for seed in 0..seeds {
            let diagnosis = Analysis::new(&record(&script, host, seed).0).diagnose();
            let answer = (diagnosis.verdict.state, diagnosis.findings);
            assert_eq!(answer, (State::Idle, Vec::new()), "{host:?}, seed {seed}");
        }
    }
}
