//! One incident on each of Debian's servers, with its remedy. `cargo xtask incidents` stages all.

use stalltrace_tests::incidents::{Incident, Stage};
use stalltrace_tests::scratch;

fn assert_diagnosed(name: &str) {
    let dir = scratch();
    let outcome = Stage::default().play(Incident::named(name), &dir.path().join(name), true);
    println!("{}", outcome.evidence);
    assert!(outcome.faults.is_empty(), "{:#?}\n(kept {})", outcome.faults, dir.keep().display());
}

#[test]
fn mariadb_frozen_by_a_metadata_lock() {
    assert_diagnosed("mariadb-metadata-lock");
}

#[test]
fn postgres_frozen_by_a_table_lock() {
    assert_diagnosed("postgres-table-lock");
}

#[test]
fn redis_frozen_by_keys() {
    assert_diagnosed("redis-keys");
}
