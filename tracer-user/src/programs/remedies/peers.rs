//! The rows for waits on other processes and on clients, in any program.

use super::Need::{Has, Is, Lacks, Otherwise};
use super::Problem::*;
use super::fact::*;
use super::{Harm, Remedy};

#[rustfmt::skip]
pub const PEERS: &[Remedy] = &[
    Remedy::cure(&[Peer], "Have {end_name} read all its child's pipes, stderr too, while it waits for it")
        .needs(&[Is(END_STATE, &["cycle"]), Is(END_KIND, &["pipe", "socketpair"]), Is(AWAITS, &["room"])]),
    Remedy::cure(&[Peer], "Read all that {end_name} writes, on stderr too, while waiting for it")
        .needs(&[Is(END_STATE, &["cycle"]), Is(END_KIND, &["child"])]),
    Remedy::look(&[Peer], "These processes wait for each other. Have one of them answer without calling back, or \
        give those calls threads of their own, and a timeout")
        .needs(&[Otherwise, Is(END_STATE, &["cycle"])]),
    Remedy::cure(&[Peer], "Give the writes to clients a timeout, or buffer the answers, here or in a proxy")
        .needs(&[Is(END_KIND, &["listener"]), Is(AWAITS, &["room"])])
        .risk(Harm::Statement, "cuts off the slowest clients"),
    Remedy::look(&[Peer], "Those with a large Send-Q are the slow ones")
        .needs(&[Is(END_KIND, &["listener"])])
        .shell(&["nsenter -t {pid} -n ss -txnp state established"]),
    Remedy::look(&[Peer], "Have {end_name} (pid {end_pid}) finish what it holds the lock for, such as a \
        transaction. Deleting the file would let two in at once")
        .needs(&[Is(END_KIND, &["filelock"])]),
    Remedy::look(&[Peer], "Start the program that should be at its other end. If none should, leave named pipes out, \
        or open them with O_NONBLOCK")
        .needs(&[Is(END_KIND, &["namedpipe"])]),
    Remedy::look(&[Peer], "Find out why {end_address} accepts no connections. Give connect a timeout, and do not wait \
        for it where others are served")
        .needs(&[Has(UNACCEPTED)]),
    Remedy::look(&[Peer], "The writes go as fast as {end_name} (pid {end_pid}) reads. Make it keep up, write less, \
        or write from a bounded queue that the work does not wait for")
        .needs(&[Otherwise, Is(AWAITS, &["room"])]),
    Remedy::look(&[Peer], "Find who should read what it writes: `lsof -p {pid} +E` shows the other ends. It may be this \
        process itself")
        .needs(&[Otherwise, Is(AWAITS, &["room"]), Lacks(END_PORT)]),
    Remedy::look(&[Peer], "Find out why {end_name} takes so long, and do not wait for it where others are served: \
        run it asynchronously, with a timeout")
        .needs(&[Otherwise, Is(END_KIND, &["child"])]),
    Remedy::cure(&[Peer], "Each answer is quick, and there are too many: ask for them in one batch, or pipeline them")
        .needs(&[Has(CHATTY)]),
    Remedy::look(&[Peer], "The network takes the time: `ss -tin` shows round trips and retransmissions. Fewer round \
        trips for each request would help too")
        .needs(&[Has(NETWORK)]),
    Remedy::look(&[Peer], "Unless it holds these requests on purpose, as for a long poll, go on at {end_address}. \
        On that host, run")
        .needs(&[Otherwise])
        .shell(&["sudo stalltrace -p \"$(sudo fuser -n tcp {end_port} 2>/dev/null)\""]),
    Remedy::look(&[Peer], "The time goes in {end_name} (pid {end_pid}), so look at what it waits for. Only a long \
        poll is meant to take so long")
        .needs(&[Otherwise, Has(END_IDLE)]),
    Remedy::look(&[Peer], "The time goes in {end_name} (pid {end_pid}), so look there, and at which requests are slow")
        .needs(&[Otherwise, Has(END_STATE)]),
    Remedy::look(&[Peer], "Trace {end_name} next")
        .needs(&[Otherwise])
        .shell(&["sudo stalltrace -p {end_pid}"]),
    Remedy::look(&[Peer], "The other end is slow or silent, and was not found: `ss -tpx` shows who it is")
        .needs(&[Otherwise]),
    Remedy::look(&[Peer], "Others queue behind the few that ask it. More connections or threads help only if it has \
        room for more at once; a timeout bounds the wait")
        .needs(&[Has(OTHERS_QUEUE), Is(AWAITS, &["answer"]), Is(END_KIND, &["peer", "socketpair"]), Lacks(UNACCEPTED)]),

    Remedy::look(&[Unserved], "See what fills its {file_limit} descriptors. Idle clients need a timeout or a \
        higher limit (`prlimit --nofile`). Many in CLOSE-WAIT, or of one file, are a leak")
        .shell(&["lsof -nP -p {pid}"]),
    Remedy::cure(&[Unserved], "Let go of silent and kept-alive connections sooner, or watch them all from an event loop")
        .needs(&[Otherwise, Has(THREADS_TIED)])
        .risk(Harm::Session, "makes silent clients connect again"),
    Remedy::look(&[Unserved], "See why the poll passes them over. If that is flow control, find what it waits to \
        finish, since reading on would only fill memory. If it waits for edges (EPOLLET), read each until it is empty")
        .needs(&[Otherwise, Has(UNWATCHED)]),
    Remedy::look(&[Unserved], "Look for a limit of connections or of workers that it has reached, and in --view off-cpu \
        for where it sleeps instead. A loop that waits for edges (EPOLLET) must accept until none is left. A longer backlog would only make more clients wait")
        .needs(&[Otherwise]),
    Remedy::cure(&[Overflow], "Give listen a longer backlog, which net.core.somaxconn caps, or have the clients keep \
        their connections"),
    Remedy::cure(&[Nagle], "Write each message in one call, or set TCP_NODELAY on these sockets"),
    Remedy::look(&[BusyLoop], "Look for a descriptor that is always ready and never dealt with, such as a closed \
        connection or a wait for writing, or for a timeout of 0. --view cpu shows the calls that it repeats"),
];
