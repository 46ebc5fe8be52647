//! Every incident. Those of one server stand together, so that it starts only once.

use super::Staging::{self, ConfinedPostgres, MariaDb, MySql, Postgres, Program, Redis, Valkey};
use super::expectation::Phrases;
use super::postgres::{BRIEF_LOCK_AT_MS, BRIEF_LOCK_MS};
use super::{Expectation, Incident, mysql, postgres, programs, redis};

const LOCK: &[&str] = &["lock-contention"];
/// Where every waiter is stuck throughout, either is right.
const LOCK_OR_HANG: &[&str] = &["lock-contention", "hang"];
const ARENA: &[&str] = &["arena-contention"];
const DISK: &[&str] = &["disk-wait"];

const FLUSH: &str = "flush|sync|fsync|fdatasync";
const LATENCY: &str = "ms|µs";
const RISK: &str = "crash|power|lose|loss";
const ADD_CPUS: &str = "add CPUs";
/// Advice for a lock in the reader's own code.
const EDIT_THE_LOCK: &str = "move work out|split the lock";
const MORE_ARENAS: &str = "raise MALLOC_ARENA_MAX";

const PACED: Expectation = Expectation::nothing_but(&[]);
const FLAT_OUT: Expectation = Expectation::nothing_but(&["cpu-starvation"]).states(&["busy"]);
const METADATA_LOCK: Expectation = Expectation::finding(LOCK_OR_HANG, 0.7)
    .says(&["metadata", "alter table sbtest1", "on table sbtest1", "select count(*)", "KILL QUERY"])
    .never_says(&[EDIT_THE_LOCK])
    .stalled();
const TEMPORARY_TABLE: Expectation = Expectation::finding(DISK, 0.1).says(&[
    "temporary",
    "tmp_table_size",
    "from sbtest1 group by c",
]);
const KEYS: Expectation = Expectation::finding(&["event-loop-stall"], 0.3)
    .says(&["KEYS", "SCAN"])
    .never_says(&["pool"])
    .under_light_load();
const HELD_ARENA: Expectation = Expectation::finding(ARENA, 0.15)
    .never_says(&[MORE_ARENAS])
    .lock_kind("malloc-arena")
    .under_light_load();
const ONE_HEAP: Expectation =
    Expectation::finding(ARENA, 0.1).never_says(&[EDIT_THE_LOCK]).lock_kind("malloc-arena");
const LIBRARY_MUTEX: Expectation = Expectation::finding(LOCK, 0.5).says(&["post_entry"]);
const TIMED_LOCK: Expectation =
    Expectation::finding(LOCK_OR_HANG, 0.5).says(&["config_lock", "read_config"]).stalled();

const fn incident(name: &'static str, staging: Staging, expectation: Expectation) -> Incident {
    Incident { name, staging, expectation, remedy: None, without_tables: false }
}

/// With the tables of known programs switched off, the method alone must find the stack.
const fn by_method(name: &'static str, staging: Staging, stack: Phrases) -> Incident {
    Incident { without_tables: true, ..incident(name, staging, Expectation::naming(stack)) }
}

impl Incident {
    const fn cured_by(self, remedy: &'static str) -> Self {
        Self { remedy: Some(remedy), ..self }
    }
}

/// Healthy loads come before a server's incidents, whose writes it would still be catching up on.
pub static INCIDENTS: &[Incident] = &[
    incident("mariadb-healthy-paced", MariaDb(mysql::paced_reads), PACED),
    incident("mariadb-healthy-flat-out", MariaDb(mysql::flat_out_reads), FLAT_OUT),
    incident("mariadb-metadata-lock", MariaDb(mysql::alter_behind_select), METADATA_LOCK)
        .cured_by("KILL QUERY for the SELECT"),
    incident("mariadb-temporary-table", MariaDb(mysql::large_group_by), TEMPORARY_TABLE)
        .cured_by("tmp_table_size and max_heap_table_size of 512 MiB"),
    incident(
        "mariadb-flush",
        MariaDb(mysql::flushed_commits),
        Expectation::finding(DISK, 0.25)
            .says(&[FLUSH, "ib_logfile0", LATENCY, "innodb_flush_log_at_trx_commit", RISK])
            .never_says(&[ADD_CPUS, EDIT_THE_LOCK]),
    )
    .cured_by("innodb_flush_log_at_trx_commit = 2"),
    incident(
        "mariadb-latches",
        MariaDb(mysql::bulk_inserts),
        Expectation::finding(LOCK, 0.25).says(&["latch"]).never_says(&[EDIT_THE_LOCK]),
    ),
    by_method(
        "mariadb-flush-no-tables",
        MariaDb(mysql::flushed_commits),
        &["flushes to disk", "ib_logfile0"],
    ),
    incident("mysql-healthy-paced", MySql(mysql::paced_reads), PACED),
    incident("mysql-healthy-flat-out", MySql(mysql::flat_out_reads), FLAT_OUT),
    incident("mysql-metadata-lock", MySql(mysql::alter_behind_select), METADATA_LOCK)
        .cured_by("KILL QUERY for the SELECT"),
    incident("mysql-temporary-table", MySql(mysql::large_group_by), TEMPORARY_TABLE)
        .cured_by("tmp_table_size of 512 MiB"),
    incident(
        "mysql-row-locks",
        MySql(mysql::open_transaction),
        Expectation::finding(LOCK_OR_HANG, 0.8)
            .says(&["row", "candidate", "idle in transaction"])
            .never_says(&[EDIT_THE_LOCK])
            .stalled()
            .verdict_says(&["8", "throughout"]),
    )
    .cured_by("COMMIT of the open transaction"),
    incident(
        "mysql-flush",
        MySql(mysql::flushed_commits),
        Expectation::finding(DISK, 0.25)
            .says(&[
                FLUSH,
                "binlog.|ib_redo",
                LATENCY,
                "innodb_flush_log_at_trx_commit",
                "sync_binlog",
                RISK,
            ])
            .never_says(&[ADD_CPUS, EDIT_THE_LOCK]),
    )
    .cured_by("innodb_flush_log_at_trx_commit = 2 and sync_binlog = 0"),
    by_method(
        "mysql-row-locks-no-tables",
        MySql(mysql::open_transaction),
        &["lock_wait_suspend_thread"],
    ),
    by_method(
        "mysql-flush-no-tables",
        MySql(mysql::flushed_commits),
        &["flushes to disk", "binlog.|ib_redo"],
    ),
    incident("postgres-healthy-paced", Postgres(postgres::paced_mix), PACED),
    incident("postgres-healthy-flat-out", Postgres(postgres::flat_out_mix), FLAT_OUT),
    incident(
        "postgres-idle-in-transaction",
        Postgres(postgres::idle_in_transaction),
        Expectation::finding(LOCK_OR_HANG, 0.8)
            .says(&[
                "row|transactionid",
                "idle in transaction",
                "last statement was `update pgbench_branches",
                "on table pgbench_branches",
                "pg_terminate_backend",
            ])
            .stalled(),
    )
    .cured_by("COMMIT of the open transaction"),
    incident(
        "postgres-slow-transaction",
        Postgres(postgres::slow_transaction),
        Expectation::finding(LOCK, 0.7)
            .says(&["row|transactionid", "its client|ClientRead"])
            .never_says(&["itself waited for tuple|itself waited for transactionid"]),
    ),
    incident(
        "postgres-table-lock",
        Postgres(postgres::alter_behind_select),
        Expectation::finding(LOCK_OR_HANG, 0.7)
            .says(&[
                "table pgbench_tellers",
                "select count(*)",
                "alter table",
                "8 sessions in `select tbalance",
            ])
            .never_says(&["spread the updates|more rows"])
            .stalled(),
    )
    .cured_by("pg_cancel_backend for the SELECT"),
    incident(
        "postgres-flush",
        Postgres(postgres::flushed_commits),
        Expectation::finding(DISK, 0.2).says(&[FLUSH, "WAL", LATENCY, "synchronous_commit", RISK]),
    )
    .cured_by("synchronous_commit = off"),
    by_method(
        "postgres-flush-no-tables",
        Postgres(postgres::flushed_commits),
        &["XLogWrite|issue_xlog_fsync|XLogFlush"],
    ),
    incident(
        "postgres-sequential-scan",
        Postgres(postgres::sequential_scan),
        Expectation::finding(&["hot-thread"], 0.4)
            .says(&["CPU", "from pgbench_accounts where abalance = ?"]),
    )
    .cured_by("CREATE INDEX"),
    incident(
        "postgres-sort-spill",
        Postgres(postgres::large_sort),
        Expectation::finding(DISK, 0.1).says(&["temporary", "work_mem"]),
    )
    .cured_by("work_mem = 64MB"),
    incident(
        "postgres-gzip",
        Postgres(postgres::busy_neighbours),
        Expectation::finding(&["cpu-starvation"], 0.4)
            .says(&["gzip", "%"])
            .never_says(&["look in top"]),
    )
    .cured_by("the end of the gzip processes"),
    incident(
        "postgres-brief-lock",
        Postgres(postgres::brief_table_lock),
        Expectation::finding(LOCK, 0.0)
            .says(&["table"])
            .never_says(&["spread the updates|more rows"])
            .under_light_load()
            .episode(BRIEF_LOCK_AT_MS, BRIEF_LOCK_MS),
    ),
    incident(
        "postgres-memory-limit",
        ConfinedPostgres(postgres::small_cgroup),
        Expectation::finding(&["memory-pressure"], 0.1)
            .says(&["limit", "72 MiB|72.0 MiB", "reclaim", "refault"])
            .never_says(&[ADD_CPUS]),
    )
    .cured_by("a limit of 512 MiB"),
    incident("redis-healthy-paced", Redis(redis::paced_writes), PACED),
    incident("redis-keys", Redis(redis::keys), KEYS).cured_by("SCAN"),
    by_method("redis-keys-no-tables", Redis(redis::keys), &["keysCommand"]),
    incident(
        "redis-bgsave",
        Redis(redis::background_save),
        Expectation::nothing_but(&["event-loop-stall", "page-faults"])
            .says(&["fork"])
            .never_says(&["pool"])
            .states(&["busy"])
            // The child's work, and the pages that the parent copies because of it.
            .sites(&[("cpu", "rdbSaveDb"), ("page-faults", "setCommand")]),
    ),
    // It adds keys, so it comes last.
    incident("redis-healthy-flat-out", Redis(redis::flat_out_writes), FLAT_OUT),
    incident("valkey-keys", Valkey(redis::keys), KEYS).cured_by("SCAN"),
    incident(
        "forked-mutex",
        Program(programs::forked_mutex),
        Expectation::finding(&["hang"], 0.0)
            .says(&["log_lock", "fork"])
            .never_says(&[EDIT_THE_LOCK])
            .stalled(),
    ),
    incident(
        "starved-writer",
        Program(programs::starved_writer),
        Expectation::finding(LOCK, 0.15).says(&["theme_lock", "reader", "writer", "starv"]),
    ),
    incident("arena-mallinfo", Program(programs::heap_statistics), HELD_ARENA.says(&["mallinfo"])),
    incident("arena-trim", Program(programs::heap_trim), HELD_ARENA.says(&["malloc_trim"])),
    incident("arena-jemalloc", Program(programs::jemalloc_one_arena), ONE_HEAP.says(&["narenas"]))
        .cured_by("MALLOC_CONF=narenas:16"),
    incident("arena-musl", Program(programs::musl_heap), ONE_HEAP.says(&["musl"])),
    incident(
        "python-gil",
        Program(programs::python_gil),
        Expectation::finding(LOCK, 0.5).says(&["GIL", "sleep|slept|usleep|nanosleep"]),
    ),
    incident(
        "java-monitor",
        Program(programs::java_monitor),
        Expectation::finding(LOCK, 0.5).says(&["monitor"]),
    ),
    incident(
        "many-small-locks",
        Program(programs::many_small_locks),
        Expectation::finding(LOCK, 0.15).says(&["update_row"]).covers_all_locks(),
    ),
    incident("absl-mutex", Program(programs::absl_mutex), LIBRARY_MUTEX),
    incident("tbb-mutex", Program(programs::tbb_mutex), LIBRARY_MUTEX),
    incident("timedlock", Program(programs::timed_lock), TIMED_LOCK),
    incident("timedlock-after-stop", Program(programs::timed_lock_after_stop), TIMED_LOCK),
    incident(
        "inode-lock",
        Program(programs::inode_lock),
        Expectation::finding(LOCK_OR_HANG, 0.8)
            .says(&["kernel|inode"])
            .lock_kind("kernel")
            .stalled(),
    ),
];
