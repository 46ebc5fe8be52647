//! Who blocks whom, for waits that began before the attach.

use stalltrace_tests::database::{MariaDb, Postgres, Session};
use stalltrace_tests::*;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

const UPDATE: &str = "update pgbench_branches set bbalance = 7 where bid = 1";

fn number(session: &mut Session, query: &str) -> u32 {
    session.query(query)[0].parse().unwrap()
}

/// Two trees at once, on a server that takes no more connections.
fn assert_trees_are_the_servers_own(version: u32) {
    let db = Postgres::start_version(
        version,
        "-c max_connections=9 -c superuser_reserved_connections=0",
    );
    let (mut observer, began) = (db.session(), Instant::now());
    let statements = [
        (&*format!("begin; {UPDATE}"), "ClientRead"),
        (UPDATE, "transactionid"),
        (UPDATE, "tuple"),
        (UPDATE, "tuple"),
        ("select pg_sleep(60) from pgbench_tellers limit 1", "PgSleep"),
        ("alter table pgbench_tellers add note text", "relation"),
        ("select count(*) from pgbench_tellers", "relation"),
        ("select count(*) from pgbench_tellers", "relation"),
    ];
    let sessions = statements.map(|(statement, event)| {
        let mut session = db.session();
        let pid = number(&mut session, "select pg_backend_pid()");
        // psql would send the harness's own query as the last statement.
        session.send_alone(statement);
        let is_there = format!(
            "select count(*) from pg_stat_activity where pid = {pid} and wait_event = '{event}' \
             and query like '%pgbench%'"
        );
        wait_until("it takes its place", || number(&mut observer, &is_there) == 1);
        (pid, session)
    });
    let (idle, reader) = (sessions[0].0, sessions[4].0);
    assert!(!db.client("psql", "-c select").output().unwrap().status.success());
    let mut truth = BTreeMap::<u32, BTreeSet<u32>>::new();
    for row in observer.query("select pid, unnest(pg_blocking_pids(pid)) from pg_stat_activity") {
        let (pid, blocker) = row.split_once('|').unwrap();
        truth.entry(pid.parse().unwrap()).or_default().insert(blocker.parse().unwrap());
    }

    let recording = Tracer::attach(db.0.pid(), &["-d", "2"]).finish();
    let report = recording.json();
    let queued = report.blockers.iter().flat_map(|blocker| &blocker.queue);
    let found: BTreeMap<_, _> =
        queued.map(|q| (q.session, q.blocked_by.iter().copied().collect())).collect();
    assert_eq!(found, truth);
    let listed: BTreeSet<u32> = report.blockers.iter().map(|blocker| blocker.session).collect();
    assert_eq!(listed, truth.into_values().flatten().collect());

    let root = |pid| report.blockers.iter().find(|blocker| blocker.session == pid).unwrap();
    for (pid, state, table, function) in [
        (idle, "idle in transaction", "pgbench_branches", "pq_getbyte"),
        (reader, "active", "pgbench_tellers", "pg_sleep"),
    ] {
        let root = root(pid);
        assert_eq!(
            (&*root.state, root.object.as_deref(), root.blocked, root.certain),
            (state, Some(table), 3, true)
        );
        assert!(root.stack.as_ref().unwrap().has(function), "{root:#?}");
        let (age_ns, most_ns) =
            (root.transaction_age_ns.unwrap(), began.elapsed().as_nanos() as u64);
        assert_between("its transaction's age", age_ns, 1_000_000_000, most_ns);
    }
    assert_eq!(
        root(idle).statement.as_deref(),
        Some("update pgbench_branches set bbalance = ? where bid = ?")
    );
    assert_eq!(report.lock("relation").holders[0].pid, Some(reader));
    assert!(
        report.findings.iter().any(|f| f.advice.contains(&format!("pg_terminate_backend({idle})")))
    );

    let alone = Tracer::attach(sessions[1].0, &["-d", "1"]).finish().json();
    assert_eq!(alone.blockers[0].session, idle, "though only its waiter was traced");
}

#[test]
fn postgres_13_has_the_trees_of_pg_blocking_pids() {
    assert_trees_are_the_servers_own(13);
}

#[test]
fn postgres_15_has_the_trees_of_pg_blocking_pids() {
    assert_trees_are_the_servers_own(15);
}

#[test]
fn postgres_18_has_the_trees_of_pg_blocking_pids() {
    assert_trees_are_the_servers_own(18);
}

const ROW: &str = "update sbtest1 set k = k + 1 where id = 1";

/// Beside an older transaction, and then with a command that is pasted late.
fn assert_the_holder_of_a_row_is_certain(db: &MariaDb) {
    let [mut innocent, mut holder, mut waiter] = [(); 3].map(|()| db.session());
    innocent.query("begin; update sbtest1 set k = 7 where id = 2");
    let id = number(&mut holder, "set autocommit = 0; select connection_id()");
    holder.query(ROW);
    waiter.send(ROW);
    wait_until("the update waits", || db.lock_waiters() == 1);
    let report = Tracer::attach(db.0.pid(), &["-d", "3"]).finish().json();
    let [only] = &report.blockers[..] else { panic!("{:#?}", report.blockers) };
    assert_eq!((only.session, &*only.state, only.certain), (id, "idle in transaction", true));
    // On a crowded machine the queue for the CPUs may outweigh one waiter.
    let finding = report.finding("lock-contention");
    assert_mentions(
        &finding.text,
        &["The blocker is", "update sbtest1 set k = k + ? where id = ?"],
    );
    let [end, query] = &finding.commands[..] else { panic!("{finding:?}") };
    assert_eq!((end.risk.is_some(), &query.risk), (true, &None));
    assert!(innocent.query(query.text.trim_end_matches(';'))[0].starts_with(&format!("{id}\t")));

    sleep_ms(3000);
    holder.query("select 1");
    assert!(!db.client(&["-e", &end.text]).output().unwrap().status.success());
    assert_eq!(holder.query("select 1"), ["1"]);
}

#[test]
fn mariadb_has_the_holder_of_a_row_and_spares_one_that_has_gone_on() {
    assert_the_holder_of_a_row_is_certain(&MariaDb::start(&[]));
}

#[test]
fn mysql_has_the_holder_of_a_row_and_spares_one_that_has_gone_on() {
    assert_the_holder_of_a_row_is_certain(&MariaDb::start_mysql());
}

#[test]
fn mariadb_10_5_has_the_open_transaction_as_its_only_candidate_until_it_commits() {
    let db = MariaDb::start_10_5();
    let [mut idle, mut holder, mut waiter] = [(); 3].map(|()| db.session());
    idle.query("set autocommit = 0");
    let id = number(&mut holder, "set autocommit = 0; select connection_id()");
    holder.query(ROW);
    waiter.send(ROW);
    wait_until("the update waits", || db.lock_waiters() == 1);
    let report = Tracer::attach(db.0.pid(), &["-d", "2"]).finish().json();
    let [only] = &report.blockers[..] else { panic!("{:#?}", report.blockers) };
    assert_eq!((only.session, &*only.state, only.certain), (id, "idle in transaction", false));
    let finding = &report.findings[0];
    assert_mentions(&finding.text, &["candidate", "update sbtest1 set k = k + ? where id = ?"]);
    let [query] = &finding.commands[..] else { panic!("{finding:?}") };
    assert_eq!((&*query.run_in, &query.risk), ("sql", &None));
    assert!(idle.query(query.text.trim_end_matches(';'))[0].starts_with(&format!("{id}\t")));

    let tracer = Tracer::attach(db.0.pid(), EVERY_WAIT);
    sleep_ms(1500);
    holder.query("commit");
    waiter.receive();
    let released = &tracer.stop().json().blockers[0];
    assert_eq!((released.session, released.certain), (id, true));
}

#[test]
fn a_command_that_is_pasted_late_spares_the_session() {
    let db = Postgres::start(&[]);
    let [mut holder, mut waiter] = [(); 2].map(|()| db.session());
    let mut block = |holder: &mut Session| {
        holder.query(&format!("begin; {UPDATE}"));
        waiter.send(UPDATE);
        wait_until("the update waits", || db.lock_waiters() == 1);
    };
    block(&mut holder);
    let recording = Tracer::attach(db.0.pid(), &["-d", "2"]).finish();
    let report = recording.json();
    let [end] = &report.findings[0].commands[..] else { panic!("{:#?}", report.findings) };
    assert_mentions(&end.text, &["pg_terminate_backend"]);
    assert!(recording.stdout.lines().any(|line| line.trim() == end.text), "{}", recording.stdout);

    holder.query("commit");
    wait_until("the update ends", || db.lock_waiters() == 0);
    block(&mut holder);
    assert_eq!(run(db.client("psql", "-XAtc").arg(&end.text)), "");
    assert_eq!(holder.query("select 1"), ["1"]);

    let tracer = Tracer::attach(db.0.pid(), EVERY_WAIT);
    sleep_ms(2000);
    holder.query("commit");
    sleep_ms(1000);
    let ended = tracer.stop().json();
    let finding = ended.finding("lock-contention");
    assert!(finding.commands.iter().all(|command| command.risk.is_none()), "{finding:?}");
}
