//! `diff` on sampled recordings of two builds.

use stalltrace_tests::assert_within;
use stalltrace_tests::regression::{changes, record};

#[test]
fn sampled_recordings_show_the_tripled_site_and_no_noise() {
    let [base, again, new] = [4, 4, 12].map(|parses| record(parses, "120000", &[]));
    let (name, delta) = &changes(&base, &new)[0];
    assert_eq!(name, "\"parse\"");
    assert_within("the change", *delta as u64, 8 * 120_000, 0.25);
    assert_eq!(changes(&base, &again), []);
}
