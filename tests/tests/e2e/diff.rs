//! `diff` on real recordings of two builds.

use stalltrace_tests::EVERY_ALLOCATION;
use stalltrace_tests::regression::{changes, diff, record};

#[test]
fn exact_recordings_show_the_tripled_site_and_nothing_else() {
    let [base, again, new] = [4, 4, 12].map(|parses| record(parses, "1000", EVERY_ALLOCATION));
    assert_eq!(changes(&base, &new), [("\"parse\"".to_owned(), 8000.0)]);
    assert_eq!(changes(&base, &again), []);
    let status =
        |new| diff(&base, new).args(["--fail-over", "10%"]).output().unwrap().status.code();
    assert_eq!((status(&new), status(&again)), (Some(3), Some(0)));
}
