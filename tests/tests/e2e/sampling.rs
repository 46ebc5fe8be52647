//! Under default flags what needs no probe is exact.

use stalltrace_tests::*;

#[test]
fn jemallocs_own_count_of_bytes_is_exact_beside_the_estimate() {
    for library in ["-ljemalloc", "-l:libjemalloc_pic.a -lm"] {
        let program = Fixture::new("rates.c").flags(library).build();
        let (recording, truth) = trace(&mut Target::start(&program, &["steady", "1"]), &[]);
        // 64, 200 and 500 bytes fall into the classes of 64, 224 and 512.
        let bytes = truth["calls"] / 10 * (6 * 64 + 3 * 224 + 512);
        assert_eq!(recording.json().counted_bytes, Some(bytes), "{library}");
        assert_mentions(&recording.stdout, &["jemalloc's exact count"]);
    }
}
