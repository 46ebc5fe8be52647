//! The allocator's slow paths, under default flags and with libc stripped.

use stalltrace_tests::*;

fn record(args: &[&str]) -> (Recording, Truth) {
    trace(&mut Target::fixture("heap.c", args), &[])
}

/// The pause is timed, its payer and its cause are named, and the advised tunable ends it.
fn diagnose_and_cure(program: &std::path::Path) {
    let (recording, truth) = trace(&mut Target::start(program, &["consolidate", "5"]), &[]);
    let report = recording.json();
    let path = report.slow_path("malloc_consolidate");
    assert_eq!(path.status, "traced");
    assert!(path.calls >= truth["pauses"], "{path:?}");
    assert_within("all pauses", path.total_ns, truth["pause_ns"], 0.2);
    assert_within("the longest pause", path.max_ns, truth["longest_pause_ns"], 0.2);
    assert_eq!(path.triggers[0].trigger, "large-request");
    recording.folded("slow-path").assert_share("consolidate;build_reply", 0.9);

    let cause = path.freed_by.first().expect("no cause was named");
    assert!(cause.stack.has("drop_cache") && cause.share > 0.9, "{:#?}", path.freed_by);
    let finding = report.finding("fastbin-consolidation");
    assert_mentions(&finding.text, &["drop_cache", "build_reply"]);

    let from_tunable = &finding.advice[finding.advice.find("glibc.malloc.").expect("no tunable")..];
    let is_part = |c: char| c.is_ascii_alphanumeric() || "._=:".contains(c);
    let tunable = from_tunable.split(|c| !is_part(c)).next().unwrap().trim_end_matches(['.', ':']);
    let mut cured = command(program, ["consolidate", "2"]);
    let (recording, _) = trace(&mut Target::spawn(cured.env("GLIBC_TUNABLES", tunable)), &[]);
    recording.json().assert_no_finding("fastbin-consolidation");
}

#[test]
fn a_consolidation_pause_is_diagnosed_and_cured() {
    diagnose_and_cure(&Fixture::new("heap.c").build());
}

#[test]
fn the_same_in_a_static_binary() {
    diagnose_and_cure(&Fixture::new("heap.c").flags("-static").build());
}

#[test]
fn frees_from_before_the_attach_are_said_to_be_so() {
    let (recording, truth) = record(&["freed_earlier"]);
    let report = recording.json();
    let path = report.slow_path("malloc_consolidate");
    assert_within("the pause", path.max_ns, truth["pause_ns"], 0.2);
    assert!(path.freed_by.is_empty(), "{path:#?}");
    assert_mentions(path.note.as_deref().unwrap_or_default(), &["before"]);
}

#[test]
fn a_long_call_shows_in_a_storm_of_short_ones() {
    let (recording, truth) = record(&["storm_with_pause"]);
    let report = recording.json();
    let path = report.slow_path("malloc_consolidate");
    assert_eq!(path.status, "sampled");
    assert_at_most("stated overhead", report.overhead.estimated, 0.02);
    // CPU samples time it, to within one period at each end.
    assert_within("the long call", path.max_ns, truth["pause_ns"], 0.5);
    let paid_ns = recording.folded("slow-path").whole("build_reply");
    assert_within("the payer's time", paid_ns, truth["pause_ns"], 0.5);
}

#[test]
fn the_cause_of_a_pause_is_not_that_of_the_short_calls_around_it() {
    let report = record(&["one_long_pause"]).0.json();
    let causes = &report.slow_path("malloc_consolidate").freed_by;
    assert!(causes[0].stack.has("drop_index"), "{causes:#?}");
}

#[test]
fn blocks_above_the_mmap_threshold() {
    let (recording, truth) = record(&["huge_blocks", "3"]);
    let report = recording.json();
    let finding = report.finding("mmap-churn");
    assert_mentions(&finding.text, &["decode_image"]);
    assert_mentions(&finding.advice, &["mmap_threshold|mmap_max"]);
    let faults = recording.folded("page-faults").whole("decode_image");
    assert_within("page faults", faults, truth["faults"], 0.25);
}

#[test]
fn malloc_trim_and_its_madvise() {
    let (recording, truth) = record(&["explicit_trim", "1"]);
    expect::explicit_trims(&recording, &truth);
}

#[test]
fn the_system_calls_inside_a_trim_count_once() {
    let (recording, truth) = record(&["trim_holes"]);
    let in_trims = recording.folded("slow-path").under("trim_holes;malloc_trim").total();
    assert_within("time in malloc_trim", in_trims, truth["trim_ns"], 0.3);
}

#[test]
fn jemalloc_has_no_consolidation_but_its_system_calls_show() {
    let program = Fixture::new("heap.c").flags("-ljemalloc").build();
    let mut purging = command(program, ["huge_blocks", "1"]);
    purging.env("MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0");
    let (recording, truth) = trace(&mut Target::spawn(&mut purging), &[]);
    let report = recording.json();
    assert_eq!(report.slow_path("malloc_consolidate").status, "not-applicable");
    assert_within("madvise", report.slow_path("madvise").calls, truth["calls"], 0.25);
    recording.folded("slow-path").assert_share("decode_image", 0.9);
}

#[test]
fn a_prefixed_jemalloc_gets_the_variable_that_it_reads() {
    let mut purging = std::process::Command::new(Fixture::rust("images", "--features jemalloc"));
    purging.env("_RJEM_MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0");
    let report = trace(&mut Target::spawn(&mut purging), &[]).0.json();
    let advice: String = report.findings.into_iter().map(|finding| finding.advice).collect();
    assert_mentions(&advice, &[" _RJEM_MALLOC_CONF="]);
}
