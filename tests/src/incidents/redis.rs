//! Incidents on Redis and Valkey.

use super::run::{Load, Run, Staged};
use crate::database::Redis;
use crate::{command, run, sleep_ms, wait_until};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

const KEYS: u64 = 2_000_000;
const PATTERN: &str = "*:99999*";

pub fn filled(db: Redis) -> Redis {
    run(&mut cli(&db, &["debug", "populate", &KEYS.to_string(), "key", "64"]));
    db
}

fn cli(db: &Redis, args: &[&str]) -> Command {
    let mut cli = command("redis-cli", ["-e", "-s"]);
    cli.arg(db.0.dir().join("s.sock")).args(args);
    cli
}

/// The number after `label` in the server's `INFO`, if that has the label.
fn info(db: &Redis, label: &str) -> Option<u64> {
    let text = run(&mut cli(db, &["info", "everything"]));
    text.split_once(label)?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// Runs `act` while a client overwrites about 15,000 keys a second, all over the key space.
/// redis-benchmark has no limit on its rate.
fn under_writes<T>(db: &Redis, act: impl FnOnce() -> T) -> T {
    const BATCH: u64 = 20;
    /// Ends the client after a panic too, or the scope would wait for it forever.
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    run(&mut cli(db, &["config", "resetstat"]));
    let mut socket = UnixStream::connect(db.0.dir().join("s.sock")).unwrap();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut keys = (0..).map(|n: u64| n * 700_001 % KEYS);
            while !is_over.load(Ordering::Relaxed) {
                let set = |key| format!("set key:{key} {key:064}\r\n");
                let batch: String = keys.by_ref().take(BATCH as usize).map(set).collect();
                socket.write_all(batch.as_bytes()).unwrap();
                socket.read_exact(&mut [0; BATCH as usize * "+OK\r\n".len()]).unwrap();
                sleep_ms(1);
            }
        });
        let _stop = StopOnDrop(&is_over);
        act()
    })
}

/// `KEYS` over two million keys, three times.
pub fn keys(db: &Redis, run: &Run) -> Staged {
    if run.is_remedied {
        let scans = under_writes(db, || {
            let _scan = run.record_while(db.0.pid(), run.seconds(), || {
                Load::start(&mut cli(db, &["--scan", "--pattern", PATTERN]))
            });
            info(db, "cmdstat_scan:calls=").unwrap()
        });
        return Staged::proven(scans > 1000, format!("{scans} calls of SCAN"));
    }
    under_writes(db, || {
        run.record_while(db.0.pid(), 5, || {
            for _ in 0..3 {
                sleep_ms(500);
                crate::run(&mut cli(db, &["keys", PATTERN]));
            }
        });
    });
    let ms = info(db, "cmdstat_keys:calls=3,usec=").unwrap() / 1000;
    Staged::proven(ms > 150, format!("3 calls of KEYS took {ms} ms"))
}

/// `BGSAVE` under writes.
pub fn background_save(db: &Redis, run: &Run) -> Staged {
    under_writes(db, || {
        run.record_while(db.0.pid(), run.seconds(), || {
            sleep_ms(500);
            crate::run(&mut cli(db, &["bgsave"]));
        });
    });
    wait_until("the save ends", || info(db, "rdb_bgsave_in_progress:") == Some(0));
    let fork_us = info(db, "latest_fork_usec:").unwrap();
    let copied_mib = info(db, "rdb_last_cow_size:").unwrap() >> 20;
    Staged::proven(
        copied_mib > 4,
        format!("the fork took {fork_us} µs, {copied_mib} MiB were copied"),
    )
}

pub fn paced_writes(db: &Redis, run: &Run) -> Staged {
    under_writes(db, || run.record(db.0.pid()));
    count_writes(db)
}

pub fn flat_out_writes(db: &Redis, run: &Run) -> Staged {
    crate::run(&mut cli(db, &["config", "resetstat"]));
    let load = Load::start(&mut db.benchmark(100_000_000));
    sleep_ms(300);
    run.record(db.0.pid());
    load.stop();
    count_writes(db)
}

fn count_writes(db: &Redis) -> Staged {
    let writes = info(db, "cmdstat_set:calls=").unwrap();
    Staged::proven(writes > 10_000, format!("{writes} writes"))
}
