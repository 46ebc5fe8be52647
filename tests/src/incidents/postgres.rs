//! Incidents on PostgreSQL.

use super::run::{Load, Run, Staged};
use super::threads;
use crate::database::Postgres;
use crate::{Cgroup, Process, children_of, command, run, sleep_ms, wait_until};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::Instant;

/// When, in a recording of [`BRIEF_LOCK_SECONDS`], the table is locked, and for how long.
pub const BRIEF_LOCK_AT_MS: u64 = 31_000;
pub const BRIEF_LOCK_MS: u64 = 800;
const BRIEF_LOCK_SECONDS: u64 = 48;

const ACCOUNTS: [&str; 2] = ["pgbench_accounts", "pgbench_accounts_pkey"];
const UPDATE_ONE_ROW: &str = "update pgbench_branches set bbalance = bbalance + 1 where bid = 1";
const LOOK_UP: &str = "--builtin select-only";
const MOSTLY_READ: &str = "--builtin select-only@9 --builtin simple-update@1";
const OTHER_CLIENTS: &str =
    "from pg_stat_activity where backend_type = 'client backend' and pid != pg_backend_pid()";

pub fn start() -> Postgres {
    start_with_buffers("256MB")
}

/// A server with 150 MB of data. Workers are off, so that each client has just one process.
fn start_with_buffers(size: &str) -> Postgres {
    let options = format!(
        "-c shared_buffers={size} -c autovacuum=off -c max_parallel_workers_per_gather=0 \
         -c track_wal_io_timing=on"
    );
    let db = Postgres::start_with(&[], &options, 10);
    sql(&db, "create extension pg_prewarm; checkpoint");
    read_all(&db, "buffer");
    db
}

/// The mode `buffer` fills the server's own buffers, and `read` the kernel's cache.
fn read_all(db: &Postgres, mode: &str) {
    for relation in ACCOUNTS {
        sql(db, &format!("select pg_prewarm('{relation}', '{mode}')"));
    }
}

/// Ends the sessions that are left. A backend publishes its statistics as it exits.
pub fn reset(db: &Postgres) {
    wait_until("the clients are gone", || {
        sql(db, &format!("select pg_terminate_backend(pid) {OTHER_CLIENTS}")).is_empty()
    });
}

fn psql(db: &Postgres, statements: &str) -> Command {
    let mut psql = db.client("psql", "-XAtq -c");
    psql.arg(statements);
    psql
}

fn sql(db: &Postgres, statements: &str) -> String {
    run(&mut psql(db, statements))
}

fn figure(db: &Postgres, query: &str) -> u64 {
    sql(db, query).trim().parse().unwrap()
}

/// The pids of the other clients' backends that meet a condition.
fn backends(db: &Postgres, condition: &str) -> Vec<u32> {
    let pids = sql(db, &format!("select pid {OTHER_CLIENTS} and {condition}"));
    pids.lines().map(|pid| pid.parse().unwrap()).collect()
}

fn lock_waiters(db: &Postgres) -> usize {
    backends(db, "wait_event_type = 'Lock'").len()
}

/// Starts pgbench with `settings` for its sessions, and returns once it is at work.
fn start_clients(db: &Postgres, clients: usize, options: &str, settings: &str) -> Load {
    let already = backends(db, "true").len();
    let mut pgbench = db.pgbench(&format!("--no-vacuum -T 600 -c {clients} {options}"));
    let load = Load::start(pgbench.env("PGOPTIONS", settings));
    wait_until("the clients connect", || backends(db, "true").len() == already + clients);
    sleep_ms(300);
    load
}

/// Saves a script, and returns the option that makes pgbench repeat it.
fn script(db: &Postgres, text: &str) -> String {
    let path = db.0.dir().join("script.sql");
    fs::write(&path, text).unwrap();
    format!("--file {}", path.display())
}

fn update_one_row(db: &Postgres) -> Load {
    start_clients(db, 8, &format!("--rate 200 {}", script(db, UPDATE_ONE_ROW)), "")
}

/// Records while this many backends wait for a lock, or after `release` has let them go.
fn record_queue(db: &Postgres, run: &Run, length: usize, release: impl FnOnce()) -> Staged {
    wait_until("all clients wait for a lock", || lock_waiters(db) == length);
    if run.is_remedied {
        release();
        wait_until("the clients go on", || lock_waiters(db) == 0);
        sleep_ms(300);
    }
    run.record(db.0.pid());
    let waiting = lock_waiters(db);
    let holds = if run.is_remedied { waiting < length / 2 } else { waiting == length };
    Staged::proven(holds, format!("{waiting} backends wait for a lock"))
}

/// A session is idle in a transaction that updated the row which all want.
pub fn idle_in_transaction(db: &Postgres, run: &Run) -> Staged {
    let load = update_one_row(db);
    let mut blocker = db.session();
    let pid = blocker.query("select pg_backend_pid()")[0].parse().unwrap();
    blocker.send_alone(&format!("begin; {UPDATE_ONE_ROW}"));
    let staged = record_queue(db, run, 8, || drop(blocker.query("commit")));
    load.stop();
    staged.blaming(pid)
}

/// The same, begun and committed during the recording.
pub fn slow_transaction(db: &Postgres, run: &Run) -> Staged {
    let load = update_one_row(db);
    let mut blocker = db.session();
    let pid = blocker.query("select pg_backend_pid()")[0].parse().unwrap();
    let waiting = run.record_while(db.0.pid(), run.seconds(), || {
        sleep_ms(500);
        blocker.query(&format!("begin; {UPDATE_ONE_ROW}"));
        sleep_ms(2500);
        let waiting = lock_waiters(db);
        blocker.query("commit");
        waiting
    });
    load.stop();
    Staged::proven(waiting == 8, format!("{waiting} backends waited for pid {pid}")).blaming(pid)
}

/// `ALTER TABLE` waits for a long `SELECT`, and eight clients wait for the `ALTER`.
pub fn alter_behind_select(db: &Postgres, run: &Run) -> Staged {
    let read = script(db, "select tbalance from pgbench_tellers where tid = 1");
    let load = start_clients(db, 8, &format!("--rate 400 {read}"), "");
    let submit = |sql: &str| Load::start(psql(db, sql).stderr(Stdio::null()));
    let tables = ["a", "b", "c", "d", "e", "f"].map(|alias| format!("pgbench_tellers {alias}"));
    let _select = submit(&format!("select count(*) from {}", tables.join(", ")));
    let selects = || backends(db, "state = 'active' and query like 'select count%tellers%'");
    wait_until("the SELECT runs", || !selects().is_empty());
    sleep_ms(100);
    let _alter = submit("alter table pgbench_tellers alter tbalance set default 0");
    let alters = || backends(db, "query like 'alter%'");
    wait_until("the ALTER runs", || !alters().is_empty());
    let (select, alter) = (selects()[0], alters()[0]);
    let cancel = || drop(sql(db, &format!("select pg_cancel_backend({select})")));
    let staged = record_queue(db, run, 9, cancel);
    load.stop();
    staged.blaming(select).blaming(alter)
}

/// By how much a statistic grows over a recording of the load that `start` starts.
fn record_counting(db: &Postgres, run: &Run, statistic: &str, start: impl FnOnce() -> Load) -> u64 {
    let before = figure(db, statistic);
    let load = start();
    run.record(db.0.pid());
    load.stop();
    reset(db);
    figure(db, statistic) - before
}

/// One client commits single rows, and each commit flushes the WAL.
pub fn flushed_commits(db: &Postgres, run: &Run) -> Staged {
    let setting = if run.is_remedied { "off" } else { "on" };
    let insert = script(db, "insert into pgbench_history (tid, delta) values (1, 1)");
    let flushes = record_counting(db, run, "select wal_sync from pg_stat_wal", || {
        start_clients(db, 1, &insert, &format!("-c synchronous_commit={setting}"))
    });
    Staged::proven((flushes > 400) != run.is_remedied, format!("{flushes} flushes of the WAL"))
}

/// One client scans a million rows again and again, among eight that use an index.
pub fn sequential_scan(db: &Postgres, run: &Run) -> Staged {
    if run.is_remedied {
        sql(db, "create index by_balance on pgbench_accounts (abalance)");
    }
    let query = "select count(*) from pgbench_accounts where abalance = 123456789;\n\\sleep 5 ms";
    let scans = start_clients(db, 1, &script(db, query), "");
    let scanner = backends(db, "true")[0];
    let look_ups = start_clients(db, 8, &format!("--rate 500 {LOOK_UP}"), "");
    run.record(db.0.pid());
    let cpu_ns = |pid| threads::scheduling(pid).cpu_ns as f64;
    let share = cpu_ns(scanner) / backends(db, "true").into_iter().map(cpu_ns).sum::<f64>();
    scans.stop();
    look_ups.stop();
    sql(db, "drop index if exists by_balance");
    let evidence = format!("pid {scanner} has {:.0}% of the backends' CPU time", share * 100.0);
    Staged::proven((share > 0.5) != run.is_remedied, evidence).blaming(scanner)
}

/// Two clients repeat a sort of 100,000 rows.
pub fn large_sort(db: &Postgres, run: &Run) -> Staged {
    let memory = if run.is_remedied { "64MB" } else { "64kB" };
    let sort = "select * from pgbench_accounts where aid <= 100000 \
                order by hashint4(aid) offset 100000";
    let files = record_counting(db, run, "select sum(temp_files) from pg_stat_database", || {
        start_clients(db, 2, &script(db, sort), &format!("-c work_mem={memory}"))
    });
    Staged::proven((files == 0) == run.is_remedied, format!("{files} temporary files"))
}

/// Three `gzip` processes for each CPU run beside a light load.
pub fn busy_neighbours(db: &Postgres, run: &Run) -> Staged {
    let cpus = std::thread::available_parallelism().unwrap().get();
    let gzip = |_| {
        let noise = File::open("/dev/urandom").unwrap();
        Process::spawn_in_own_session(command("gzip", ["-c"]).stdin(noise).stdout(Stdio::null()))
    };
    let count = if run.is_remedied { 0 } else { 3 * cpus };
    let _neighbours: Vec<_> = (0..count).map(gzip).collect();
    let sum = script(db, "select sum(abalance) from pgbench_accounts where aid <= 10000");
    let load = start_clients(db, 4, &format!("--rate 100 {sum}"), "");
    run.record(db.0.pid());
    let times: Vec<_> = backends(db, "true").into_iter().map(threads::scheduling).collect();
    load.stop();
    let queued_ms = times.iter().map(|time| time.queued_ns).sum::<u64>() / 1_000_000;
    let cpu_ms = times.iter().map(|time| time.cpu_ns).sum::<u64>() / 1_000_000;
    let evidence = format!("the backends queued for {queued_ms} ms and ran for {cpu_ms} ms");
    Staged::proven((queued_ms > cpu_ms) != run.is_remedied, evidence)
}

/// One brief `LOCK TABLE` in a long recording. With two clients it is a small part of the whole.
pub fn brief_table_lock(db: &Postgres, run: &Run) -> Staged {
    let load = start_clients(db, 2, &format!("--rate 2000 {LOOK_UP}"), "");
    let mut blocker = db.session();
    let (waiting, held_ms) = run.record_while(db.0.pid(), BRIEF_LOCK_SECONDS, || {
        sleep_ms(BRIEF_LOCK_AT_MS);
        blocker.query("begin; lock table pgbench_accounts");
        let start = Instant::now();
        let elapsed_ms = || start.elapsed().as_millis() as u64;
        sleep_ms(BRIEF_LOCK_MS / 4);
        let waiting = lock_waiters(db);
        sleep_ms(BRIEF_LOCK_MS.saturating_sub(elapsed_ms()));
        blocker.query("commit");
        (waiting, elapsed_ms())
    });
    load.stop();
    let holds = waiting == 2 && held_ms < BRIEF_LOCK_MS + 200;
    Staged::proven(holds, format!("{waiting} backends waited for a lock of {held_ms} ms"))
}

pub fn paced_mix(db: &Postgres, run: &Run) -> Staged {
    mix(db, run, "--rate 1500")
}

pub fn flat_out_mix(db: &Postgres, run: &Run) -> Staged {
    mix(db, run, "--jobs 2")
}

fn mix(db: &Postgres, run: &Run, pace: &str) -> Staged {
    let commits = record_counting(db, run, "select sum(xact_commit) from pg_stat_database", || {
        start_clients(db, 8, &format!("{pace} {MOSTLY_READ}"), "")
    });
    Staged::proven(commits > 2000, format!("{commits} transactions"))
}

/// A server in a memory cgroup. It is declared first, because only an empty group can be removed.
pub struct Confined {
    db: Postgres,
    group: Cgroup,
}

impl Confined {
    pub fn start() -> Self {
        let (group, db) = (Cgroup::with_controller("memory"), start_with_buffers("16MB"));
        reset(&db);
        group.add(db.0.pid());
        children_of(db.0.pid()).into_iter().for_each(|child| group.add(child));
        Self { db, group }
    }

    /// A cached page counts against whoever read it first, so the server must read its data anew.
    fn evict_data(&self) {
        for relation in ACCOUNTS {
            let path = sql(&self.db, &format!("select pg_relation_filepath('{relation}')"));
            let file = File::open(self.db.0.dir().join("data").join(path.trim())).unwrap();
            file.sync_all().unwrap();
            // SAFETY: takes no pointer.
            let error =
                unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
            assert_eq!(error, 0);
        }
    }
}

/// Eight clients look up rows all over 150 MB of data, in a cgroup of 72 MiB.
pub fn small_cgroup(confined: &Confined, run: &Run) -> Staged {
    let Confined { db, group } = confined;
    reset(db);
    confined.evict_data();
    group.limit_memory(if run.is_remedied { 512 } else { 72 });
    read_all(db, "read");
    let load = start_clients(db, 8, LOOK_UP, "");
    let before = group.refaults();
    run.record(db.0.pid());
    let refaults = group.refaults() - before;
    load.stop();
    Staged::proven((refaults > 5000) != run.is_remedied, format!("{refaults} pages refaulted"))
}
