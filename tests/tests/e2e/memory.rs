//! What a heap holds, against glibc's own figures.

use stalltrace_tests::*;

fn assert_exact_at_rest(mut target: Target, allocator: &str) {
    let (recording, truth) = trace(&mut target, &[]);
    let report = recording.json();
    assert_eq!(report.processes[0].allocator.as_deref(), Some(allocator));
    expect::heap_at_rest(&report, &truth);
}

#[test]
fn a_heap_at_rest_has_the_figures_of_mallinfo() {
    // Only a walk that ends in time is exact. With this many blocks it takes a tenth of that time.
    let blocks = "5000";
    for (suite, glibc) in [("bullseye", "2.31"), ("bookworm", "2.36"), ("trixie", "2.41")] {
        assert_exact_at_rest(
            Target::spawn(Fixture::new("memory.c").on_glibc_of(suite).args(["at_rest", blocks])),
            &format!("glibc {glibc}"),
        );
    }
    assert_exact_at_rest(
        Target::start(&Fixture::new("memory.c").on_old_glibc().build(), &["at_rest", blocks]),
        "glibc 2.17",
    );
    assert_exact_at_rest(
        Target::start(&Fixture::new("memory.c").flags("-static").build(), &["at_rest", blocks]),
        "glibc",
    );
}

#[test]
fn mapped_blocks_count_when_the_main_heap_is_in_pieces() {
    // With that tunable glibc never calls brk, and maps each extension of the heap.
    for (suite, glibc) in [("bookworm", "glibc 2.36"), ("trixie", "glibc 2.41")] {
        let mut program = Fixture::new("memory.c").on_glibc_of(suite);
        program.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=2").args(["at_rest", "5000"]);
        assert_exact_at_rest(Target::spawn(&mut program), glibc);
    }
}
