//! The incidents of services: their clients, their peers, and their pools of threads.

use super::Staging::{Native, Postgres, Program};
use super::table::{ADD_CPUS, LOCK, PACED, incident};
use super::{Expectation, Incident, native_services, open_connections, services};

const PEER: Expectation = Expectation::finding(&["peer-wait"], 0.5);
const LOG_PIPE: Expectation = PEER.says(&["log-shipper"]).never_says(&["Release the lock|let go"]);
const CHAIN: Expectation =
    PEER.says(&["idle in transaction", "update pgbench_branches set filler"]).stalled();
const LONG_WAIT: Expectation = Expectation::finding(&["long-wait"], 0.5);
const HANG: Expectation = Expectation::finding(&["hang"], 0.5).stalled();

pub static INCIDENTS: &[Incident] = &[
    incident("healthy-threaded-python", Program(services::ample_pool), PACED),
    incident("healthy-long-polls", Program(open_connections::long_polls), PACED),
    incident("healthy-idle-pool", Program(open_connections::idle_pool), PACED),
    incident("healthy-idle-pool-server", Program(open_connections::idle_pools_server), PACED),
    incident("healthy-http2-server", Program(open_connections::http2_server), PACED),
    incident("healthy-http2-client", Program(open_connections::http2_client), PACED),
    incident("healthy-blpop-server", Program(open_connections::redis_with_blocked_clients), PACED),
    incident("healthy-blpop-worker", Program(open_connections::worker_in_blpop), PACED),
    incident("healthy-redis-primary", Program(open_connections::redis_primary), PACED),
    incident("healthy-redis-replica", Program(open_connections::redis_replica), PACED),
    incident("peer-event-loop", Program(services::slow_back_end), PEER),
    incident("peer-nginx", Program(services::slow_upstream), PEER),
    incident("peer-python-pool", Program(services::small_pool), PEER),
    incident("peer-python-log", Program(services::python_log_pipe), LOG_PIPE),
    incident("peer-c-log", Native(native_services::log_pipe), LOG_PIPE),
    incident(
        "peer-socketpair",
        Native(native_services::slow_socketpair),
        PEER.says(&["getRequest"]),
    ),
    incident(
        "peer-node-child",
        Program(services::exec_sync),
        Expectation::finding(&["peer-wait", "event-loop-stall"], 0.5).says(&["resize-image"]),
    ),
    incident(
        "peer-sqlite",
        Program(services::sqlite_writers),
        Expectation::finding(&["peer-wait", "lock-contention"], 0.5),
    ),
    incident(
        "peer-pgbench",
        Postgres(services::blocked_pgbench),
        PEER.says(&["idle in transaction"]).stalled(),
    )
    .applying(&["pg_terminate_backend"]),
    incident("peer-chain-nginx", Program(services::nginx_chain), CHAIN)
        .applying(&["pg_terminate_backend"]),
    incident("peer-chain-tokio", Program(services::tokio_chain), CHAIN)
        .applying(&["pg_terminate_backend"]),
    incident(
        "peer-named-pipe",
        Native(native_services::named_pipe),
        PEER.says(&["audit.pipe", "no reader", "write_audit"]).stalled(),
    ),
    incident(
        "peer-flow-control",
        Native(native_services::flow_control),
        PEER.says(&["full pipe"]).stalled(),
    ),
    incident(
        "peer-connect",
        Native(native_services::unanswered_connect),
        PEER.says(&["attempts to connect"]).stalled(),
    ),
    incident(
        "peer-behind-condition",
        Native(native_services::shared_load),
        PEER.says(&["look_up_rate", "load_rates"]).stalled(),
    ),
    incident(
        "peer-terminal",
        Native(native_services::slow_terminal),
        LONG_WAIT.says(&["terminal that is slow"]).never_says(&["let go"]),
    ),
    incident(
        "peer-message-queue",
        Native(native_services::full_message_queue),
        LONG_WAIT.says(&["post_receipt", "mailer"]),
    ),
    incident(
        "peer-datagrams",
        Native(native_services::slow_logger),
        LONG_WAIT.says(&["send_line", "logger"]).never_says(&["visitors"]),
    ),
    incident(
        "slow-client",
        Native(native_services::unread_exports),
        Expectation::finding(&["slow-client"], 0.5),
    ),
    incident(
        "accept-backlog",
        Native(native_services::connection_limit),
        Expectation::finding(&["accept-backlog"], 0.5),
    ),
    incident("nested-pool", Native(native_services::nested_pool), HANG.says(&["search_index"])),
    incident(
        "rust-reread",
        Native(native_services::reread),
        HANG.says(&["read_height|sum_blocks", "append_block"]),
    ),
    incident(
        "lock-in-handler",
        Native(native_services::lock_in_handler),
        Expectation::finding(&["deadlock"], 0.9).says(&["signal handler"]).stalled(),
    ),
    incident(
        "remapped-buffers",
        Native(native_services::remapped_buffers),
        Expectation::finding(&["page-faults"], 0.3).says(&["given back", "render_tile"]),
    ),
    incident(
        "smaps-reader",
        Native(native_services::smaps_reader),
        Expectation::finding(LOCK, 0.15).says(&["metrics-agent", "mmap_lock"]).under_light_load(),
    ),
    incident(
        "spinlock",
        Native(native_services::spinlock),
        Expectation::finding(LOCK, 0.15).says(&["stats_lock", "spin"]).never_says(&[ADD_CPUS]),
    ),
    incident(
        "herd",
        Native(native_services::herd),
        Expectation::finding(LOCK, 0.1).says(&["wake"]).never_says(&["critical section"]),
    ),
    incident(
        "localtime-lock",
        Native(native_services::local_time),
        Expectation::finding(LOCK, 0.15)
            .says(&["C library", "localtime|tz_convert"])
            .never_says(&["let go"]),
    ),
    incident(
        "cpu-bound",
        Native(native_services::hot_function),
        Expectation::finding(&["cpu-bound"], 0.5).says(&["hash_password"]),
    ),
    incident(
        "cpu-bound-children",
        Native(native_services::busy_children),
        Expectation::finding(&["cpu-bound"], 0.5).says(&["close_all"]),
    ),
];
