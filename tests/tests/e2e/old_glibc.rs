//! glibc 2.17, as in containers of CentOS 7, is seen as well as today's.

use stalltrace_tests::*;

fn record(source: &str, args: &[&str], flags: &[&str]) -> (Recording, Truth) {
    let program = Fixture::new(source).on_old_glibc().flags("-DHAS_HOOKS").build();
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
        let (recording, truth) = record("locks.c", &[scenario, "1"], EVERY_WAIT);
        let lock = &expect::convoy(&recording, &truth, waiter, holder).locks[0];
        assert_eq!((lock.name.as_str(), lock.kind.as_str()), (name, kind));
        let waits = recording.folded("lock-wait");
        assert_eq!(waits.incomplete().to_string(), "");
        waits.under(waiter).assert_share("start_thread", 1.0);
    }
}

#[test]
fn a_consolidation_has_its_payer() {
    let (recording, _) = record("heap.c", &["freed_earlier"], &["--exact"]);
    recording
        .folded("slow-path")
        .under("malloc_consolidate")
        .assert_has("freed_earlier;build_reply");
}
