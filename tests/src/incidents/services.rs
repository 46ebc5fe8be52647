//! Incidents in services that wait for another process. Their clients measure the trouble.

use super::postgres::{backends, script, sql};
use super::run::{Load, Run, Staged};
use super::threads;
use crate::database::{Postgres, Session};
use crate::services::{self, Service, measure};
use crate::{Fixture, Process, Target, Truth, command, scratch, sleep_ms, wait_until};
use std::ops::Range;
use std::process::{Command, Stdio};

pub const SECONDS: u64 = 5;
/// Each hop takes the tracer a moment.
const CHAIN_SECONDS: u64 = 6;
const HOLD_ROW: &str = "begin; update pgbench_branches set filler = 'audit' where bid = 1";

/// Records a process while the clients, which have had a second to settle, measure.
pub fn record(pid: u32, clients: &mut Target, run: &Run) -> Truth {
    sleep_ms(1000);
    run.record_while(pid, SECONDS, || measure(clients, SECONDS))
}

pub fn answered_in(truth: &Truth, expected_ms: Range<u64>) -> Staged {
    let (answers, latency_ms) = (truth["answers"], truth["latency_ns"] / 1_000_000);
    let holds = answers > 0 && expected_ms.contains(&latency_ms);
    Staged::proven(holds, format!("{answers} requests took {latency_ms} ms each"))
}

fn behind(front: &Service, back: &Service, expected_ms: Range<u64>, run: &Run) -> Staged {
    let truth = record(front.pid(), &mut front.clients("--active 20 --pause 0.02"), run);
    answered_in(&truth, expected_ms).blaming(back.pid()).naming(back.port.to_string())
}

/// No thread of the event loop is ever blocked in the work.
pub fn slow_back_end(run: &Run) -> Staged {
    let back = Service::script("event_loop.py sleep 0.4");
    behind(&Service::script(&format!("event_loop.py relay {}", back.port)), &back, 400..600, run)
}

pub fn slow_upstream(run: &Run) -> Staged {
    let back = Service::script("event_loop.py sleep 0.8");
    behind(&Service::nginx(&back), &back, 800..1000, run)
}

/// 24 clients share this many connections to a back end of 20 ms, whose pid it also gives.
fn pooled(size: u32, run: &Run) -> (Truth, u32) {
    let back = Service::script("event_loop.py sleep 0.02");
    let front = Service::script(&format!("threaded.py pool {} {size}", back.port));
    (record(front.pid(), &mut front.clients("--active 24"), run), back.pid())
}

pub fn small_pool(run: &Run) -> Staged {
    let (truth, back_end) = pooled(2, run);
    answered_in(&truth, 150..600).blaming(back_end)
}

pub fn ample_pool(run: &Run) -> Staged {
    answered_in(&pooled(24, run).0, 20..80)
}

/// Starts a slow reader for the program's stderr.
pub fn ship_logs(program: &mut Command) -> Process {
    let mut shipper = command(Fixture::new("peers.c").build(), ["ship_logs"]);
    let mut shipper = Process::spawn(shipper.stdin(Stdio::piped()).stdout(Stdio::null()));
    program.stderr(shipper.child.stdin.take().unwrap());
    shipper
}

pub fn python_log_pipe(run: &Run) -> Staged {
    let mut program = services::script("threaded.py log");
    let shipper = ship_logs(&mut program);
    let server = Service::spawn(&mut program);
    let truth = record(server.pid(), &mut server.clients("--active 24"), run);
    answered_in(&truth, 150..1000).blaming(shipper.pid())
}

pub fn exec_sync(run: &Run) -> Staged {
    let dir = scratch();
    let child = dir.path().join("resize-image");
    crate::run(command("cp", ["/bin/sleep"]).arg(&child));
    let line = format!("{} 0.7", child.display());
    let server = Service::spawn(services::script("exec_sync.js").arg(line));
    answered_in(&record(server.pid(), &mut server.clients("--active 4"), run), 700..5000)
}

/// Only the four writers are traced. They poll for the file's lock.
pub fn sqlite_writers(run: &Run) -> Staged {
    let dir = scratch();
    let open = || Session::open(command("sqlite3", [dir.path().join("shop.db")]));
    let mut holder = open();
    holder.query("pragma journal_mode = wal; create table orders (id); begin immediate");
    let mut writers = [(); 4].map(|()| open());
    for writer in &mut writers {
        writer.send("pragma busy_timeout = 600000; insert into orders values (1)");
        wait_until("the writer polls", || {
            let calls = threads::system_calls(writer.pid());
            calls.iter().any(|call| call.number == libc::SYS_clock_nanosleep)
        });
    }
    let pids = writers.each_ref().map(|writer| writer.pid().to_string());
    run.record_while(pids.join(","), SECONDS, || ());
    let before = holder.query("select count(*) from orders; commit").remove(0);
    writers.iter_mut().for_each(|writer| drop(writer.receive()));
    let after = holder.query("select count(*) from orders").remove(0);
    let evidence = format!("{before} rows before its commit, and {after} after");
    Staged::proven(before == "0" && after == "4", evidence).blaming(holder.pid())
}

/// Records a client of the server, while eight backends wait for the row of an idle transaction.
fn behind_a_row(db: &Postgres, traced: u32, seconds: u64, run: &Run) -> Staged {
    let mut blocker = db.session();
    let pid = blocker.query("select pg_backend_pid()")[0].parse().unwrap();
    blocker.send_alone(HOLD_ROW);
    let is_idle = || backends(db, "state = 'idle in transaction'").contains(&pid);
    wait_until("all clients wait for a lock", || is_idle() && db.lock_waiters() == 8);
    if run.is_remedied {
        let commands = run.fresh_remedy_after(traced, seconds);
        commands.iter().for_each(|command| assert_eq!(sql(db, command), "t\n"));
        wait_until("the clients go on", || db.lock_waiters() == 0);
        sleep_ms(1000);
    }
    run.record_while(traced, seconds, || ());
    let waiting = db.lock_waiters();
    let holds = if run.is_remedied { waiting < 4 } else { waiting == 8 };
    Staged::proven(holds, format!("{waiting} backends wait for a lock")).blaming(pid)
}

pub fn blocked_pgbench(db: &Postgres, run: &Run) -> Staged {
    let update = script(db, "update pgbench_branches set bbalance = bbalance + 1 where bid = 1");
    let load = Load::start(&mut db.pgbench(&format!("-n -T 600 -c 8 --rate 200 {update}")));
    let staged = behind_a_row(db, load.pid(), SECONDS, run);
    load.stop();
    staged
}

/// A proxy, in front of threaded Python, in front of PostgreSQL.
fn chain(start_proxy: impl Fn(&Service) -> Service, run: &Run) -> Staged {
    // The harness's clients expect the default port, so the server gets an address of its own.
    let host = format!("127.29.{}.{}", fastrand::u8(..), fastrand::u8(1..255));
    let db = Postgres::start_with(&[], &format!("-c listen_addresses={host}"), 1);
    let python = Service::script(&format!("threaded.py charge {host}"));
    let proxy = start_proxy(&python);
    let _clients = proxy.clients("--active 8 --pause 0.2");
    behind_a_row(&db, proxy.pid(), CHAIN_SECONDS, run).blaming(python.pid())
}

pub fn nginx_chain(run: &Run) -> Staged {
    chain(Service::nginx, run)
}

pub fn tokio_chain(run: &Run) -> Staged {
    let proxy = Fixture::rust("proxy", "");
    chain(|back| Service::spawn(&mut command(&proxy, [back.port.to_string()])), run)
}
