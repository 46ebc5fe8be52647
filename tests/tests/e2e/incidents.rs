//! One incident on each of Debian's servers. `cargo xtask incidents` stages all, with their remedies.

use stalltrace_tests::incidents::{Incident, Stage};
use stalltrace_tests::kept;

fn assert_diagnosed(name: &str) {
    let outcome = Stage::default().play(Incident::named(name), &kept::dir().join(name), false);
    println!("{}", outcome.evidence);
    assert_eq!(outcome.faults, [""; 0]);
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
