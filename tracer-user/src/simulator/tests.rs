use super::collector::{BUSY, EXACT, QUIET, record};
use super::score::{Score, TOTAL, Trials};
use super::script::{Script, allocate, hold, run, wait};
use crate::analysis::View::{AllocBytes, AllocCalls, Cpu, LockHolder, LockWait, OffCpu};
use crate::analysis::{Analysis, State};
use crate::capture::ThreadId;
use crate::capture::WaitReason::{Disk, Network, Poll, Sleep};
use crate::profile::tests::MS;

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
    // The rest is not sound, and must only get no worse. A window misses the releases before it, so
    // a slow holder loses time to the brief one that follows.
    trials.expect(LockHolder, &["evict"], Score { bias: 0.16, ..sound(0.28, 1.3) });
    let brief = Score { bias: 1.6, error: 2.2, coverage: 0.7, width: 10.0 };
    trials.expect(LockHolder, &["look_up"], brief);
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

/// The end of every long hold is seen, and of the short ones only those in windows. So a slice
/// without a window goes to the long holder alone.
#[test]
fn the_census_overstates_long_holds_among_short_ones_by_at_most_about_half() {
    let request = [hold("look_up", "cache", run("search", 2 * MS)), wait("receive", Poll, MS)];
    let eviction =
        [hold("evict", "cache", wait("flush", Disk, 130 * MS)), wait("pause", Sleep, 300 * MS)];
    let script = Script::lasting(DURATION_NS).threads(4, &request).threads(1, &eviction);
    let trials = Trials::of(&script, BUSY, SEEDS / 2, &[LockHolder]);
    let today = Score { bias: 0.55, error: 0.6, coverage: 0.6, width: 1.7 };
    trials.expect(LockHolder, &["look_up", "evict"], today);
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
