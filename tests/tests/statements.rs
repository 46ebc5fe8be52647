//! Statements and sessions, against the servers' own views of them.

use stalltrace_tests::database::{MariaDb, Postgres, Redis, Session};
use stalltrace_tests::*;
use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const MARKS: [&str; 3] = ["computing", "sleeping", "updating"];

fn in_background(load: &mut Command) -> Process {
    Process::spawn(load.stdout(Stdio::null()))
}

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
            in_background(db.pgbench(&format!("-n -T 60 -M {mode} -c {clients} -f")).arg(path))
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
            in_background(db.repeating(statement, 999).args(options).args(["--time=0", "run"]))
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
    let _loads =
        statements.map(|text| in_background(db.repeating(text, 99).args(["--time=0", "run"])));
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
fn calls_prints_the_statement() {
    let db = Postgres::start(&[]);
    let path = db.0.dir().join("slow.sql");
    fs::write(&path, "select pg_sleep(0.2), 'secret'").unwrap();
    let _load = in_background(db.pgbench("-n -T 60 -f").arg(path));
    let options = "--function standard_ExecutorRun --slower-than 100ms -d 2 -p".split(' ');
    let output = run(stalltrace().arg("calls").args(options).arg(db.0.pid().to_string()));
    assert_mentions(&output, &[": select pg_sleep(?), ?"]);
}

/// The marker is in no file and no output, while the shape that had it is in the report.
fn assert_kept_out(pid: u32, shapes: &[&str], send: impl FnOnce()) -> Recording {
    let (dir, mut tracer) = (scratch(), stalltrace());
    let journal = dir.path().join("journal");
    tracer.env("STALLTRACE_JOURNAL", &journal);
    let tracer = Tracer::start_with(tracer, &["-p", &pid.to_string(), "--timeline"]);
    send();
    let recording = tracer.stop();
    let unpacked =
        [journal, recording.capture()].map(|path| run(command("zstd", ["-dc"]).arg(path)));
    let formats =
        ["json", "text", "html", "timeline"].map(|format| recording.report(&["-f", format]));
    for text in unpacked.iter().chain(&formats).chain([&recording.stdout, &recording.stderr]) {
        assert!(!text.to_uppercase().contains("ZQXJ") && !text.contains("7171717171"));
    }
    assert!(formats[..3].iter().chain([&recording.stdout]).all(|text| !text.contains('\x1b')));
    assert!(!formats[2].contains("<img"));
    let statements = recording.json().statements;
    for shape in shapes {
        assert!(unpacked[0].contains(shape.split(['"', '\x1b']).next().unwrap()), "{shape}");
        assert!(statements.iter().any(|row| row.text.contains(shape)), "{shape}: {statements:#?}");
    }
    recording
}

#[test]
fn postgres_leaks_no_literal() {
    let db = Postgres::start(&[]);
    let mut session = db.session();
    let shapes = ["as kinds", "as encoded", "as cut", "password …", "<img src onerror>\x1b[31m"];
    assert_kept_out(db.0.pid(), &shapes, || {
        session.query(
            "select pg_sleep(0.2) as kinds, 'ZQXJ', $a$ZQXJ$a$, U&'ZQXJ', x'7171717171', 7171717171, \
             1 +/* ZQXJ /* ZQXJ */ */ 1, E'\\'ZQXJ'",
        );
        session.query(&format!("select pg_sleep(0.2) as cut, '{}'", "ZQXJ ".repeat(300)));
        session.query("select pg_sleep(0.2) as \"<img src onerror>\x1b[31m\"");
        session.query("select pg_sleep(0.2) \\; create role someone password 'ZQXJ'");
        let path = db.0.dir().join("latin.sql");
        fs::write(&path, b"select pg_sleep(0.2) as encoded, '\xe9 ZQXJ' -- ZQXJ").unwrap();
        run(db.client("psql", "-X -o /dev/null -f").arg(path).env("PGCLIENTENCODING", "LATIN1"));
    });
    let tracer = Tracer::attach(db.0.pid(), &["--no-statements"]);
    session.query("select pg_sleep(0.2) as unread");
    let capture = run(command("zstd", ["-dc"]).arg(tracer.stop().capture()));
    assert!(
        capture.contains("pg_sleep")
            && !capture.contains("unread")
            && !capture.contains("sessions")
    );
}

#[test]
fn mariadb_leaks_no_literal() {
    let db = MariaDb::start(&[]);
    assert_kept_out(db.0.pid(), &["as kinds", "as encoded", "as cut"], || {
        let cut = format!("select sleep(0.2) as cut, \"{}\"", "ZQXJ ".repeat(300));
        let statements: [(&str, &[u8]); 4] = [
            ("utf8mb4", b"select sleep(0.2) as kinds, \"ZQXJ\", 0x7171717171 /*!999999 ZQXJ */ # ZQXJ\n, 'a\\'ZQXJ'"),
            ("utf8mb4", cut.as_bytes()),
            ("sjis", b"select sleep(0.2) as encoded, '\x95\\', 'ZQXJ'"),
            ("utf8mb4", b"create user someone identified by 'ZQXJ'"),
        ];
        for (encoding, text) in statements {
            let path = db.0.dir().join("statement.sql");
            fs::write(&path, text).unwrap();
            let mut client = db.client(&["--comments", "--default-character-set", encoding]);
            assert!(client.stdin(fs::File::open(path).unwrap()).output().unwrap().status.success());
        }
    });
}

#[test]
fn redis_and_valkey_give_commands_and_no_keys() {
    for db in [Redis::start(&[]), Redis::start_valkey()] {
        run(&mut db.client("debug populate 300000 ZQXJ"));
        let recording = assert_kept_out(db.0.pid(), &["KEYS", "DEBUG", "CONFIG GET"], || {
            run(&mut db.client("-r 10 keys ZQXJ:1"));
            run(&mut db.client("-r 10 keys *ZQXJ:1"));
            run(&mut db.client("debug sleep 0.2"));
            for command in ["set ZQXJ 7171717171", "ZQXJ ZQXJ"] {
                run(&mut db.client(&format!("-r 3000 {command}")));
            }
            run(&mut db.client("-r 1000 config get *"));
        });
        let keys = recording.report(&["-f", "folded", "--view", "cpu", "--statement", "keys"]);
        Folded::parse(&keys).assert_share("keysCommand", 0.9);
    }
}
