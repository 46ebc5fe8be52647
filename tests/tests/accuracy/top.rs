//! The rates of `stalltrace top`.

use stalltrace_tests::top::steady_target;

#[test]
fn a_lock_has_the_rate_of_its_waiting() {
    let (_target, terminal) = steady_target();
    // One thread waits for the lock nearly all the time.
    terminal.await_line(&["rates of the last 5 s"]);
    let lock = terminal.await_line(&["cache_lock", "held by evict"]);
    let words: Vec<&str> = lock.trim_start_matches(['│', ' ', '~']).split_whitespace().collect();
    let waited_ms = words[0].parse::<f64>().unwrap() * if words[1] == "s" { 1e3 } else { 1.0 };
    assert!((700.0..1050.0).contains(&waited_ms), "{lock}");
}
