//! glibc 2.17, as in containers of CentOS 7, is seen as well as today's.

use stalltrace_tests::*;

fn record(source: &str, args: &[&str], flags: &[&str]) -> (Recording, Truth) {
    // Its headers lack a command of `fcntl` that the kernel has.
    let program =
        Fixture::new(source).on_old_glibc().flags("-DF_OFD_SETLKW=38 -DHAS_HOOKS").build();
    trace(&mut Target::start(&program, args), flags)
}

#[test]
fn counts() {
    let (recording, truth) = record("counts.c", &[], &["--exact"]);
    expect::c_counts(&recording, &truth);
    assert_eq!(recording.json().processes[0].allocator.as_deref(), Some("glibc 2.17"));
}

#[test]
fn locks_are_whole_and_have_whole_stacks() {
    for (scenario, waiter, holder, name, kind) in [
        ("mutex_convoy", "lookup", "evict", "cache_lock", "mutex"),
        ("rwlock_convoy", "search_index", "rebuild_index", "index_lock", "rwlock"),
    ] {
        let (recording, truth) = record("locks.c", &[scenario, "2"], &[]);
        let lock = &expect::convoy(&recording, &truth, waiter, holder).locks[0];
        assert_eq!((lock.name.as_str(), lock.kind.as_str()), (name, kind));
        recording.folded("lock-wait").assert_share("start_thread", 0.99);
    }
}

#[test]
fn a_consolidation_is_found_and_its_advice_needs_no_tunables() {
    let report = record("heap.c", &["consolidate", "3"], &[]).0.json();
    assert_eq!(report.slow_path("malloc_consolidate").status, "traced");
    let advice = &report.finding("fastbin-consolidation").advice;
    assert!(advice.contains("M_MXFAST") && !advice.contains("TUNABLES"), "{advice}");
}

#[test]
fn the_advice_against_trimming_works_there() {
    let program = Fixture::new("heap.c").on_old_glibc().build();
    let churn = || command(&program, ["grow_and_shrink", "1"]);
    let (recording, before) = trace(&mut Target::spawn(&mut churn()), &[]);
    let advice = recording.json().finding("heap-trim").advice.clone();
    let settings = advice.split(' ').filter_map(|word| word.split_once('='));
    let after = Target::spawn(churn().envs(settings)).work();
    let faults = |truth: &Truth| truth["faults"] as f64 / truth["calls"] as f64;
    assert_at_most("the faults that are left", faults(&after) / faults(&before), 0.1);
}
