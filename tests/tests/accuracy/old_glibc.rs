//! glibc 2.17 gets findings of its allocator, and advice that works there.

use stalltrace_tests::*;

#[test]
fn a_consolidation_is_found_and_its_advice_needs_no_tunables() {
    let program = Fixture::new("heap.c").on_old_glibc().build();
    let report = trace(&mut Target::start(&program, &["consolidate", "3"]), &[]).0.json();
    assert_eq!(report.slow_path("malloc_consolidate").status, "traced");
    let advice = &report.finding("fastbin-consolidation").advice;
    assert!(advice.contains("M_MXFAST") && !advice.contains("TUNABLES"), "{advice}");
}

#[test]
fn the_advice_against_trimming_works_there() {
    let program = Fixture::new("heap.c").on_old_glibc().build();
    let churn = || command(&program, ["grow_and_shrink", "1"]);
    let (recording, before) = trace(&mut Target::spawn(&mut churn()), &[]);
    let report = recording.json();
    let settings = report.finding("heap-trim").commands[0].text.split(' ');
    let settings = settings.filter_map(|word| word.split_once('='));
    let after = Target::spawn(churn().envs(settings)).work();
    let faults = |truth: &Truth| truth["faults"] as f64 / truth["calls"] as f64;
    assert_at_most("the faults that are left", faults(&after) / faults(&before), 0.1);
}
