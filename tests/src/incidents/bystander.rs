//! What a remedy must not touch: another session with work under way, another database, and the tables.

use super::run::{Run, Staged};
use super::{mysql, postgres, redis};
use crate::database::{MariaDb, Postgres, Redis, Session};
use std::io::{Read, Write};

const WORK: &str =
    "drop table if exists notes; create table notes (id int); begin; insert into notes values (7)";

fn beside(mut session: Session, stage: impl FnOnce() -> Staged) -> Staged {
    session.query(WORK);
    let staged = stage();
    assert_eq!(session.query("commit; select id from notes"), ["7"], "the bystander lost its work");
    staged
}

pub fn beside_mysql(db: &MariaDb, run: &Run, stage: impl FnOnce() -> Staged) -> Staged {
    if !run.is_remedied {
        return stage();
    }
    mysql::sql(db, "create database if not exists other");
    let staged = beside(Session::open(db.client(&["other"])), stage);
    mysql::reset(db);
    for table in mysql::sql(db, "show tables").lines() {
        let check = mysql::sql(db, &format!("check table {table}"));
        assert!(check.lines().count() == 1 && check.ends_with("OK\n"), "{check}");
    }
    staged
}

pub fn beside_postgres(db: &Postgres, run: &Run, stage: impl FnOnce() -> Staged) -> Staged {
    if !run.is_remedied {
        return stage();
    }
    let client = db.client("psql", "-XAtq -v ON_ERROR_STOP=1 -d template1");
    let staged = beside(Session::open(client), stage);
    postgres::reset(db);
    crate::run(&mut db.client("pg_amcheck", "--install-missing --table pgbench_*"));
    staged
}

pub fn beside_redis(db: &Redis, run: &Run, stage: impl FnOnce() -> Staged) -> Staged {
    if !run.is_remedied {
        return stage();
    }
    let mut socket = redis::connect(db);
    let mut exchange = |request: &str, expected: &str| {
        socket.write_all(request.as_bytes()).unwrap();
        let mut reply = vec![0; expected.len()];
        socket.read_exact(&mut reply).expect("the bystander lost its connection");
        assert_eq!(String::from_utf8_lossy(&reply), expected);
    };
    exchange("select 1\r\nset note 7\r\n", "+OK\r\n+OK\r\n");
    let before = redis::key_count(db);
    let staged = stage();
    exchange("exists note\r\n", ":1\r\n");
    assert!(redis::key_count(db) >= before, "keys were lost");
    staged
}
