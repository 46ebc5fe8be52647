//! Healthy services whose connections stay open, or go unanswered, by design.

use super::redis::{info, send};
use super::run::{Load, Run, Staged};
use super::services::{SECONDS, answered_in, record};
use crate::database::Redis;
use crate::services::{Service, free_port, script};
use crate::{Target, command, wait_until};

pub fn long_polls(run: &Run) -> Staged {
    let server = Service::script("event_loop.py sleep 0");
    let truth =
        record(server.pid(), &mut server.clients("--polls 200 --active 2 --pause 0.1"), run);
    let (waiting, answers) = (truth["waiting"], truth["answers"]);
    let evidence = format!("{waiting} polls wait, and {answers} requests were answered");
    Staged::proven(waiting >= 200 && answers > 20, evidence)
}

/// `traced` chooses between the pids of the server and its client.
fn idle_connections(traced: fn(u32, u32) -> u32, run: &Run) -> Staged {
    let server = Service::script("event_loop.py sleep 0");
    let mut clients = server.clients("--idle 1000 --active 2 --pause 0.1");
    answered_in(&record(traced(server.pid(), clients.pid()), &mut clients, run), 0..50)
}

pub fn idle_pools_server(run: &Run) -> Staged {
    idle_connections(|server, _| server, run)
}

pub fn idle_pool(run: &Run) -> Staged {
    idle_connections(|_, client| client, run)
}

fn http2(traced: fn(u32, u32) -> u32, run: &Run) -> Staged {
    let server = Service::script("http2.js");
    let mut clients = Target::spawn(&mut script(&format!("http2.js {}", server.port)));
    run.record_while(traced(server.pid(), clients.pid()), SECONDS, || ());
    let answers = clients.work()["answers"];
    Staged::proven(answers > 80, format!("{answers} requests were answered"))
}

pub fn http2_server(run: &Run) -> Staged {
    http2(|server, _| server, run)
}

pub fn http2_client(run: &Run) -> Staged {
    http2(|_, client| client, run)
}

/// A server that also listens on loopback, and its port.
fn redis_on_tcp() -> (Redis, u16) {
    let (db, port) = (Redis::start(&[]), free_port());
    send(&db, &format!("config set bind 127.0.0.1 port {port} repl-diskless-sync-delay 0"));
    (db, port)
}

fn redis_client(port: u16, args: &str) -> Load {
    Load::start(command("redis-cli", ["-p", &port.to_string()]).args(args.split(' ')))
}

/// Eight workers wait for a job, and eight subscribers get ten messages a second.
fn blocked_clients(traced: fn(u32, u32) -> u32, run: &Run) -> Staged {
    let (db, port) = redis_on_tcp();
    let workers = [(); 8].map(|()| redis_client(port, "-r -1 blpop jobs 0"));
    let _subscribers = [(); 8].map(|()| redis_client(port, "subscribe news"));
    let _publisher = redis_client(port, "-r -1 -i 0.1 publish news today");
    let blocked = || info(&db, "blocked_clients:").unwrap();
    wait_until("all wait", || blocked() == 8 && send(&db, "pubsub numsub news") == "news\n8\n");
    run.record_while(traced(db.0.pid(), workers[0].pid()), SECONDS, || ());
    Staged::proven(blocked() == 8, format!("{} clients are in BLPOP", blocked()))
}

pub fn redis_with_blocked_clients(run: &Run) -> Staged {
    blocked_clients(|server, _| server, run)
}

pub fn worker_in_blpop(run: &Run) -> Staged {
    blocked_clients(|_, worker| worker, run)
}

fn replication(traced: fn(u32, u32) -> u32, run: &Run) -> Staged {
    let ((primary, port), replica) = (redis_on_tcp(), Redis::start(&[]));
    send(&replica, &format!("replicaof 127.0.0.1 {port}"));
    let _writer = redis_client(port, "-r -1 -i 0.01 incr visits");
    let visits = || send(&replica, "get visits").trim().parse().unwrap_or(0);
    wait_until("the replica follows", || visits() > 150);
    let before = visits();
    run.record_while(traced(primary.0.pid(), replica.0.pid()), SECONDS, || ());
    let writes = visits() - before;
    Staged::proven(writes > 200, format!("{writes} writes were replicated"))
}

pub fn redis_primary(run: &Run) -> Staged {
    replication(|primary, _| primary, run)
}

pub fn redis_replica(run: &Run) -> Staged {
    replication(|_, replica| replica, run)
}
