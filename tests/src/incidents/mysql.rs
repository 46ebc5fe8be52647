//! Incidents on MariaDB and MySQL.

use super::run::{Load, Run, Staged};
use super::threads;
use crate::database::{MariaDb, as_user};
use crate::{run, sleep_ms, wait_until};
use std::process::{Command, Stdio};

/// Aria caches the temporary tables that are "on disk". Only one that outgrows it reaches its file.
pub fn start_mariadb() -> MariaDb {
    MariaDb::start_with(&[&as_user("mysql")], "--aria-pagecache-buffer-size=4M")
}

/// Ends what the last incident left, and puts the server into a healthy state with no flushes.
pub fn reset(db: &MariaDb) {
    wait_until("the clients are gone", || {
        let left = connections(db, "true");
        for id in &left {
            // It may have gone by itself meanwhile.
            db.client(&["-e", &format!("kill {id}")]).output().unwrap();
        }
        left.is_empty()
    });
    sql(
        db,
        "set global innodb_flush_log_at_trx_commit = 0, sync_binlog = 0,
             tmp_table_size = default, max_heap_table_size = default;
         drop table if exists events;
         create table events (id bigint auto_increment primary key, k int, note char(40), key (k))",
    );
}

fn sql(db: &MariaDb, statements: &str) -> String {
    run(&mut db.client(&["sbtest", "-e", statements]))
}

/// By how much counters of the server grow during a recording.
fn record_counting<const N: usize>(db: &MariaDb, run: &Run, counters: [&str; N]) -> [u64; N] {
    let before = counters.map(|counter| (counter, db.status(counter)));
    run.record(db.0.pid());
    before.map(|(counter, before)| db.status(counter) - before)
}

/// The ids of the other clients that meet a condition.
fn connections(db: &MariaDb, condition: &str) -> Vec<u64> {
    let query = format!(
        "select id from information_schema.processlist
         where db = 'sbtest' and id != connection_id() and {condition}"
    );
    sql(db, &query).lines().map(|id| id.parse().unwrap()).collect()
}

/// Starts sysbench, and returns once it is at work. A `rate` of 0 a second is flat out.
fn start_clients(db: &MariaDb, mut sysbench: Command, clients: usize, rate: u32) -> Load {
    let already = connections(db, "true").len();
    sysbench.args([format!("--threads={clients}"), format!("--rate={rate}")]);
    let load = Load::start(sysbench.args(["--time=0", "run"]));
    wait_until("the clients connect", || connections(db, "true").len() == already + clients);
    sleep_ms(300);
    load
}

/// A transaction updates 20,000 rows and stays open, and eight clients want them.
pub fn open_transaction(db: &MariaDb, run: &Run) -> Staged {
    let mut blocker = db.session();
    let id = blocker.query("select connection_id()").remove(0);
    blocker.query("begin; update sbtest1 set pad = uuid() where id <= 20000");
    let update = db.repeating("update sbtest1 set pad = '?' where id = ?", 20_000);
    let load = start_clients(db, update, 8, 400);
    let waiting = || db.status("Innodb_row_lock_current_waits");
    wait_until("all clients wait for rows", || waiting() == 8);
    if run.is_remedied {
        blocker.query("commit");
        wait_until("the clients go on", || waiting() == 0);
        sleep_ms(300);
    }
    let [updates] = record_counting(db, run, ["Com_update"]);
    let waiting = waiting();
    load.stop();
    let holds = if run.is_remedied { updates > 100 } else { waiting == 8 && updates == 0 };
    Staged::proven(holds, format!("{waiting} clients wait for rows, {updates} updates"))
        .naming(format!("connection {id}"))
}

/// 32 clients insert 200 rows a statement into one table with an index.
pub fn bulk_inserts(db: &MariaDb, run: &Run) -> Staged {
    const SAMPLES: usize = 20;
    let insert = format!("insert into events (k, note) values {}", ["(?, 'note')"; 200].join(","));
    let load = start_clients(db, db.repeating(&insert, 1_000_000_000), 32, 0);
    // MariaDB counts no waits for latches. They are plain futex waits, as those of glibc's mutexes
    // are, but a mutex always sleeps on the value 2.
    let is_latch = |call: &threads::SystemCall| {
        let plain_wait = (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG) as u64;
        call.number == libc::SYS_futex && call.arguments[1] == plain_wait && call.arguments[2] != 2
    };
    let sample = |_| {
        sleep_ms(150);
        threads::system_calls(db.0.pid()).into_iter().filter(is_latch).count()
    };
    let asleep: usize =
        run.record_while(db.0.pid(), run.seconds(), || (0..SAMPLES).map(sample).sum());
    load.stop();
    let mean = asleep as f64 / SAMPLES as f64;
    Staged::proven(mean >= 4.0, format!("{mean:.1} threads sleep on latches"))
}

/// `ALTER TABLE` waits for a long `SELECT`, and eight clients wait for the `ALTER`.
pub fn alter_behind_select(db: &MariaDb, run: &Run) -> Staged {
    let load =
        start_clients(db, db.repeating("select c from sbtest1 where id = ?", 100_000), 8, 400);
    let submit = |sql| Load::start(db.client(&["sbtest", "-e", sql]).stderr(Stdio::null()));
    let _select = submit("select count(*) from sbtest1 a, sbtest1 b where a.c < b.pad");
    let selects = || connections(db, "info like 'select count%'");
    wait_until("the SELECT runs", || !selects().is_empty());
    sleep_ms(100);
    let _alter = submit("alter table sbtest1 comment 'altered'");
    let waiting = || connections(db, "state = 'Waiting for table metadata lock'").len();
    wait_until("all wait for the table", || waiting() == 9);
    let (select, alter) = (selects()[0], connections(db, "info like 'alter%'")[0]);
    if run.is_remedied {
        sql(db, &format!("kill query {select}"));
        wait_until("the clients go on", || waiting() == 0);
        sleep_ms(300);
    }
    run.record(db.0.pid());
    let waiting = waiting();
    load.stop();
    let expected = if run.is_remedied { 0 } else { 9 };
    Staged::proven(waiting == expected, format!("{waiting} connections wait for the table"))
        .naming(format!("connection {select}"))
        .naming(format!("connection {alter}"))
}

/// Eight clients commit single rows, and each commit flushes the logs.
pub fn flushed_commits(db: &MariaDb, run: &Run) -> Staged {
    let (redo, binary) = if run.is_remedied { (2, 0) } else { (1, 1) };
    sql(db, &format!("set global innodb_flush_log_at_trx_commit = {redo}, sync_binlog = {binary}"));
    let insert = db.repeating("insert into events (k, note) values (?, 'note')", 1000);
    let load = start_clients(db, insert, 8, 0);
    let [flushes, commits] = record_counting(db, run, ["Innodb_data_fsyncs", "Com_insert"]);
    load.stop();
    // One flush can serve the commits of all eight clients, but no more.
    let flushes_each = flushes * 10 > commits;
    let evidence = format!("{flushes} flushes by InnoDB for {commits} commits");
    Staged::proven(commits > 100 && flushes_each != run.is_remedied, evidence)
}

/// Two clients repeat a `GROUP BY` with 100,000 groups.
pub fn large_group_by(db: &MariaDb, run: &Run) -> Staged {
    let bytes = if run.is_remedied { 512 << 20 } else { 1 << 20 };
    sql(db, &format!("set global tmp_table_size = {bytes}, max_heap_table_size = {bytes}"));
    let query = "select c, count(*) n from sbtest1 group by c order by n desc limit 1";
    let load = start_clients(db, db.repeating(query, 1), 2, 0);
    let [on_disk] = record_counting(db, run, ["Created_tmp_disk_tables"]);
    load.stop();
    Staged::proven((on_disk == 0) == run.is_remedied, format!("{on_disk} temporary tables on disk"))
}

pub fn paced_reads(db: &MariaDb, run: &Run) -> Staged {
    reads(db, run, 150)
}

pub fn flat_out_reads(db: &MariaDb, run: &Run) -> Staged {
    reads(db, run, 0)
}

fn reads(db: &MariaDb, run: &Run, rate: u32) -> Staged {
    let load = start_clients(db, db.sysbench("oltp_read_only"), 8, rate);
    let [queries] = record_counting(db, run, ["Queries"]);
    load.stop();
    Staged::proven(queries > 2000, format!("{queries} queries"))
}
