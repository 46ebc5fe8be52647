//! The detector as a report uses it. `watch/tests.rs` has it as a watch does.

use crate::analysis::Analysis;
use crate::capture::LockKind;
use crate::capture::builder::{Builder, MS};

/// In milliseconds, the episodes of 20 s in which one thread runs, and so many wait for a lock in each
/// quarter of a second.
fn episodes_ms(waiting: impl Fn(u32) -> u64) -> Vec<(u64, u64)> {
    let mut b = Builder::default();
    let lock = b.lock(Some("table_lock"), LockKind::Mutex, MS);
    (b.capture.duration_ns, b.capture.slice_ns) = (20_000 * MS, 250 * MS);
    for slice in 0..80 {
        b.slice = slice;
        b.cpu("main;serve", 250 * MS);
        b.wait("main;serve;pthread_mutex_lock", lock, 100, waiting(slice) * 250 * MS);
    }
    let episodes = Analysis::new(&b.capture).episodes();
    episodes.iter().map(|episode| (episode.from_ns / MS, episode.to_ns / MS)).collect()
}

#[test]
fn an_episode_has_four_times_the_median_even_at_the_start_or_the_end() {
    let rising_to = |threads| move |slice| if (4..76).contains(&slice) { 2 } else { threads };
    assert_eq!(episodes_ms(rising_to(6)), []);
    assert_eq!(episodes_ms(rising_to(10)), [(0, 1000), (19_000, 20_000)]);
}

#[test]
fn stalls_less_than_a_second_apart_are_one_and_a_single_slice_is_none() {
    let during = |slices: &[u32]| episodes_ms(|slice| 4 * u64::from(slices.contains(&slice)));
    assert_eq!(during(&[8, 9, 12, 13]), [(2000, 3500)]);
    assert_eq!(during(&[8, 9, 14, 15]), [(2000, 2500), (3500, 4000)]);
    assert_eq!(during(&[8]), []);
}
