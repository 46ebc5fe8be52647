//! The shares of statements and sessions, against the servers' own views of them.

use stalltrace_tests::database::{MariaDb, Postgres, Redis, Session};
use stalltrace_tests::*;
use std::fs;
use std::time::{Duration, Instant};

const MARKS: [&str; 3] = ["computing", "sleeping", "updating"];

/// `running` lists the statements that the server is running, one a line.
fn assert_shares_agree(pid: u32, observer: &mut Session, running: &str) -> Recording {
    sleep_ms(700);
    let (tracer, start) = (Tracer::attach(pid, &[]), Instant::now());
    let (mut seen, mut looks) = (Vec::new(), 0);
    while start.elapsed() < Duration::from_secs(6) {
        seen.extend(observer.query(running));
        looks += 1;
        sleep_ms(13);
    }
    let recording = tracer.stop();
    let report = recording.json();
    let (statements, load) = (&report.statements, report.load.as_ref().unwrap());
    // The server lists statements alone, while the load has its background threads too.
    let listed_share = seen.len() as f64 / f64::from(looks) / load.busy_threads;
    assert_at_least("the listed statements' share", listed_share, 0.7);
    for mark in MARKS {
        let times = seen.iter().filter(|text| text.contains(mark)).count();
        let truth = times as f64 / seen.len() as f64 * listed_share;
        let own: Vec<_> = statements.iter().filter(|row| row.text.contains(mark)).collect();
        assert_eq!(own.len(), 1, "{statements:#?}");
        println!("{mark}: {:.3}, and {truth:.3} by the server", own[0].share);
        assert_at_least(mark, truth, 0.05);
        assert_at_most(mark, (own[0].share - truth).abs(), 0.05);
    }
    recording
}

fn postgres_mix(version: u32) {
    let db = Postgres::start_version(version, "");
    let scripts = [
        (1, "select sum(abalance) as computing from pgbench_accounts where aid < 30000 + :n"),
        (2, "select pg_sleep(0.03), :n as sleeping"),
        (3, "update pgbench_branches updating set bbalance = :n where pg_sleep(0.02) is not null"),
    ];
    let mut observer = db.session();
    for mode in ["simple", "prepared"] {
        let _loads = scripts.map(|(clients, script)| {
            let path = db.0.dir().join(format!("{clients}.sql"));
            fs::write(&path, format!("\\set n random(-99, 999)\n{script};\n")).unwrap();
            Process::in_background(
                db.pgbench(&format!("-n -T 60 -M {mode} -c {clients} -f")).arg(path),
            )
        });
        let running =
            "select query from pg_stat_activity where state = 'active' and pid != pg_backend_pid()";
        let report = assert_shares_agree(db.0.pid(), &mut observer, running).json();
        let session = &report.sessions[0];
        assert_eq!([session.user.as_deref(), session.database.as_deref()], [Some("postgres"); 2]);
        assert!(report.processes.iter().any(|process| process.name == "checkpointer"));
    }
}

fn mysql_mix(db: MariaDb) {
    let statements = [
        (1, "select sum(k) as computing from sbtest1 where id < 30000 + ?"),
        (2, "select sleep(0.03), ? as sleeping"),
        (3, "update sbtest1 updating set k = ? + sleep(0.02) where id = 1"),
    ];
    let mut observer = db.session();
    for prepared in ["off", "on"] {
        let _loads = statements.map(|(clients, statement)| {
            let options = [format!("--threads={clients}"), format!("--prepared={prepared}")];
            Process::in_background(
                db.repeating(statement, 999).args(options).args(["--time=0", "run"]),
            )
        });
        let running = "select info from information_schema.processlist where info is not null and id != connection_id()";
        let report = assert_shares_agree(db.0.pid(), &mut observer, running).json();
        let session = &report.sessions[0];
        assert_eq!(
            [session.user.as_deref(), session.database.as_deref()],
            [Some("root"), Some("sbtest")]
        );
    }
}

#[test]
fn shares_agree_on_postgres_13() {
    postgres_mix(13);
}

#[test]
fn shares_agree_on_postgres_15() {
    postgres_mix(15);
}

#[test]
fn shares_agree_on_postgres_18() {
    postgres_mix(18);
}

#[test]
fn shares_agree_on_mariadb() {
    mysql_mix(MariaDb::start(&[]));
}

#[test]
fn shares_agree_on_a_stripped_mysql() {
    mysql_mix(MariaDb::start_mysql());
}

#[test]
fn the_statement_that_churns_leads_the_allocations() {
    let db = MariaDb::start(&[]);
    let statements =
        ["select count(*) from information_schema.columns", "select benchmark(300000, ? + 1)"];
    let _loads = statements
        .map(|text| Process::in_background(db.repeating(text, 99).args(["--time=0", "run"])));
    sleep_ms(500);
    let recording = Tracer::attach(db.0.pid(), &["-d", "4"]).finish();
    let report = recording.json();
    let calls = &report.views["alloc-calls"];
    assert_eq!(calls.statements[0].text, statements[0]);
    assert_at_least("its share", calls.statements[0].value as f64 / calls.total as f64, 0.9);

    let narrowed = |view, flag, value: &str| {
        Folded::parse(&recording.report(&["-f", "folded", "--view", view, flag, value]))
    };
    let own = narrowed("alloc-calls", "--statement", "Information_Schema.columns");
    assert_eq!(own.total(), calls.statements[0].value);
    own.assert_share("get_all_tables", 0.5);
    let other = narrowed("cpu", "--statement", "SELECT benchmark(300000,  5 + 1);");
    other.assert_share("Item_func_benchmark::val_int", 0.8);
    let sessions = report
        .sessions
        .iter()
        .take(2)
        .map(|row| narrowed("cpu", "--session", &row.session.to_string()));
    let mut shares: Vec<_> =
        sessions.map(|cpu| cpu.share("Item_func_benchmark::val_int") > 0.5).collect();
    shares.sort_unstable();
    assert_eq!(shares, [false, true]);
    let mut unknown = stalltrace();
    unknown.arg("report").arg(recording.capture()).args(["--statement", "vacuum"]);
    assert_fails(&mut unknown, 1, &["no statement has 'vacuum'"]);
}

#[test]
fn a_command_of_redis_or_valkey_has_its_own_samples() {
    for db in [Redis::start(&[]), Redis::start_valkey()] {
        run(&mut db.client("debug populate 300000"));
        let tracer = Tracer::attach(db.0.pid(), &[]);
        run(&mut db.client("-r 20 keys *:1"));
        run(&mut db.client("-r 1000 config get *"));
        let keys = tracer.stop().report(&["-f", "folded", "--view", "cpu", "--statement", "keys"]);
        Folded::parse(&keys).assert_share("keysCommand", 0.9);
    }
}
