//! Statements keep their shapes and their sessions, and never a literal.

use stalltrace_tests::database::{MariaDb, Postgres, Redis};
use stalltrace_tests::scenarios::Scenario;
use stalltrace_tests::*;
use std::fs;

#[test]
fn calls_prints_the_statement() {
    let db = Postgres::start(&[]);
    let path = db.0.dir().join("slow.sql");
    fs::write(&path, "select pg_sleep(0.2), 'secret'").unwrap();
    let _load = Process::in_background(db.pgbench("-n -T 60 -f").arg(path));
    let options = "--function standard_ExecutorRun --slower-than 100ms -d 2 -p".split(' ');
    let output = run(stalltrace().arg("calls").args(options).arg(db.0.pid().to_string()));
    assert_mentions(&output, &[": select pg_sleep(?), ?"]);
}

/// The marker is in no file and no output, while the shape that had it is in the report.
fn assert_kept_out(pid: u32, shapes: &[&str], send: impl FnOnce()) -> Recording {
    let tracer = Tracer::attach(pid, &["--timeline", "--exact", "--only", "wait,cpu"]);
    send();
    let recording = tracer.stop();
    let unpacked = [kept::last_journal(), recording.capture()].map(unpack);
    let formats =
        ["json", "text", "html", "timeline"].map(|format| recording.report(&["-f", format]));
    for text in unpacked.iter().chain(&formats).chain([&recording.stdout, &recording.stderr]) {
        // The page's columns are compressed numbers, whose base64 has any four letters now and then.
        for line in text.lines().filter(|line| !line.starts_with(r#"<script id="columns""#)) {
            let has_marker = line.to_uppercase().contains("ZQXJ") || line.contains("7171717171");
            assert!(!has_marker, "a literal got into: {line:.2000}");
        }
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
    let tracer = Tracer::attach(db.0.pid(), &[EVERY_WAIT, &["--no-statements"]].concat());
    session.query("select pg_sleep(0.2) as never_read");
    let capture = unpack(tracer.stop().capture());
    assert!(
        capture.contains("pg_sleep")
            && !capture.contains("never_read")
            && !capture.contains("sessions")
    );
}

/// With a quote that the client forgot to escape. A server rejects it at once, so only many
/// repeats are sure to be sampled.
const UNESCAPED: &str =
    "insert into patients values ('Pat O'ZQXJ', '12 ZQXJ Road', 'tested ZQXJ positive')";

#[test]
fn postgres_leaks_no_value_whose_quotes_are_rare_wrong_or_missing() {
    let db = Postgres::start(&[]);
    let texts = [
        ("select $€$ZQXJ$€$ as tagged", "select ? as tagged"),
        ("SET TIME ZONE ZQXJ", "SET TIME ZONE ?"),
        (
            "CREATE FUNCTION f() RETURNS int LANGUAGE sql SET app.key = ZQXJ AS 'select 1'",
            "CREATE FUNCTION f …",
        ),
        ("select 1 from pg_class where relname = \"ZQXJ@example.com\"", "where relname = ?"),
        ("select 1 from pg_class where relkind = ZQXJ", "where relkind = ?"),
        ("notify ZQXJ, 'ZQXJ'", "notify …"),
    ];
    let shapes = [&texts.map(|(_, shape)| shape)[..], &["insert into patients values …"]].concat();
    assert_kept_out(db.0.pid(), &shapes, || {
        // Some of these fail, but only once the sleep is over.
        for (text, _) in texts {
            db.client("psql", "-Xc").arg(format!("select pg_sleep(0.2); {text}")).output().unwrap();
        }
        let path = db.0.dir().join("rejected.sql");
        let script = format!("select $${UNESCAPED}$$ from generate_series(1, 30000) \\gexec");
        fs::write(&path, script).unwrap();
        db.client("psql", "-Xf").arg(path).output().unwrap();
    });
}

#[test]
fn mariadb_leaks_no_value_whose_quotes_are_rare_wrong_or_missing() {
    let db = MariaDb::start(&[]);
    let texts = [
        (
            "select sleep(0.2) as versioned, 1 /*!100000 , \"it's\", 'x */ ZQXJ y' */",
            "as versioned",
        ),
        ("select sleep(0.2) as skipped, 1 /*!80000 , \"it's\", 'x */ ZQXJ", "as skipped"),
        ("set @a = sleep(0.2), @b = \"ZQXJ\", time_zone = ZQXJ", "@b = ?, time_zone = ?"),
    ];
    let shapes = [&texts.map(|(_, shape)| shape)[..], &["insert into patients values …"]].concat();
    assert_kept_out(db.0.pid(), &shapes, || {
        for (text, _) in texts {
            db.client(&["--comments", "-e", text]).output().unwrap();
        }
        // The client ends a statement only where its quotes pair up.
        let path = db.0.dir().join("rejected.sql");
        fs::write(&path, format!("{UNESCAPED}, ('O'ZQXJ');\n").repeat(30_000)).unwrap();
        db.client(&["--force"]).stdin(fs::File::open(path).unwrap()).output().unwrap();
    });
}

#[test]
fn a_blocker_and_a_slow_statement_are_named_after_5000_trivial_ones() {
    Scenario::named("many-statements").run();
}

#[test]
fn a_stripped_mysql_gives_a_statement_its_session() {
    let db = MariaDb::start_mysql();
    let mut session = db.session();
    let id: u32 = session.query("select connection_id()")[0].parse().unwrap();
    let recording = assert_kept_out(db.0.pid(), &["select sleep(?) as napping, ?"], || {
        session.query("select sleep(0.5) as napping, 'ZQXJ'");
    });
    let report = recording.json();
    let own = report.sessions.iter().find(|session| session.session == id).expect("no session");
    assert_eq!([own.user.as_deref(), own.database.as_deref()], [Some("root"), Some("sbtest")]);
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
        Folded::parse(&keys).assert_has("keysCommand");
    }
}
