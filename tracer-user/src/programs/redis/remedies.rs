//! The remedies of Redis and Valkey. No row has a command that removes keys: what a client should
//! send in place of its own is only described.

use crate::binary::Binary;
use crate::programs::fact::*;
use crate::programs::remedies::Need::{Has, Is, Otherwise};
use crate::programs::remedies::Problem::*;
use crate::programs::remedies::{Harm, Remedy};
use crate::programs::settings::{self, Form, Setting};

const FSYNC: &str = "appendfsync";
const LAZY_DEL: &str = "lazyfree-lazy-user-del";
const LAZY_FLUSH: &str = "lazyfree-lazy-user-flush";

pub fn settings(binary: &Binary) -> Vec<Setting> {
    const SWITCH: Form = Form::Choice(&["no", "yes"]);
    let known = [
        (FSYNC, Form::Choice(&["no", "always", "everysec"])),
        (LAZY_DEL, SWITCH),
        (LAZY_FLUSH, SWITCH),
    ];
    settings::listed(binary, known.map(|(name, form)| (name, name, form)))
}

const LATER: &str = "frees the memory a little later, on another thread";
const REFUSED: &str =
    "fails it. The server refuses if it has written, and answers only after busy-reply-threshold";

#[rustfmt::skip]
pub const REMEDIES: &[Remedy] = &[
    Remedy::cure(&[Stall], "Have the client use SCAN in place of KEYS")
        .needs(&[Is(VERB, &["KEYS"])])
        .risk(Harm::None, "takes many short turns, and may return a key twice"),
    Remedy::cure(&[Stall], "Have the client read large collections in parts, with SSCAN, HSCAN, ZSCAN or short ranges")
        .needs(&[Is(VERB, &["SMEMBERS", "HGETALL", "HKEYS", "HVALS", "LRANGE", "ZRANGE"])])
        .risk(Harm::None, "no longer gives one consistent view"),
    Remedy::cure(&[Stall], "Have the client send UNLINK in place of DEL")
        .needs(&[Is(VERB, &["DEL"])])
        .risk(Harm::None, LATER),
    Remedy::cure(&[Stall], "Or make every DEL do the same")
        .needs(&[Is(VERB, &["DEL"]), Is(LAZY_DEL, &["no"])])
        .risk(Harm::Resources, "keeps memory for a little longer")
        .redis(&["CONFIG SET lazyfree-lazy-user-del yes"]),
    Remedy::cure(&[Stall], "Have the client that sends {verb} send {verb} ASYNC in its place")
        .needs(&[Is(VERB, &["FLUSHDB", "FLUSHALL"])])
        .risk(Harm::None, LATER),
    Remedy::cure(&[Stall], "Or make that the default, for clients that do not say SYNC")
        .needs(&[Is(VERB, &["FLUSHDB", "FLUSHALL"]), Is(LAZY_FLUSH, &["no"])])
        .risk(Harm::Resources, "keeps memory for a little longer")
        .redis(&["CONFIG SET lazyfree-lazy-user-flush yes"]),
    Remedy::cure(&[Stall], "Split it into shorter calls")
        .needs(&[Is(VERB, &["EVAL*", "FCALL*"])])
        .risk(Harm::None, "are no longer atomic together"),
    Remedy::cure(&[Stall], "If the script still runs, you can stop it")
        .needs(&[Is(VERB, &["EVAL*"]), Has(GOES_ON)])
        .risk(Harm::Statement, REFUSED)
        .redis(&["SCRIPT KILL"]),
    Remedy::cure(&[Stall], "If the function still runs, you can stop it")
        .needs(&[Is(VERB, &["FCALL*"]), Has(GOES_ON)])
        .risk(Harm::Statement, REFUSED)
        .redis(&["FUNCTION KILL"]),
    Remedy::cure(&[Stall], "Have the client send BGSAVE in place of SAVE")
        .needs(&[Is(VERB, &["SAVE"])])
        .risk(Harm::Resources, "forks, and needs memory for the pages that change meanwhile"),
    Remedy::look(&[Stall], "A fork copies the page tables, so its pause grows with the data. This says how long it \
        took, as latest_fork_usec")
        .needs(&[Is(UNDER, &["redisFork", "serverFork"])])
        .redis(&["INFO stats"]),
    Remedy::look(&[Stall], "Once it answers again, this has the command and its client")
        .needs(&[Has(VERB)])
        .redis(&["SLOWLOG GET 5"]),
    Remedy::look(&[CopyOnWrite], "A save forks, and each page that changes before it ends is copied. This says how \
        much that was, as rdb_last_cow_size")
        .redis(&["INFO persistence"]),

    Remedy::cure(&[Flush], "Move the flush of the append-only file to another thread")
        .needs(&[Is(FSYNC, &["always"]), Is(FILE, &["*.aof"])])
        .risk(Harm::Durability, "loses acknowledged writes in a crash: those of up to two seconds, and more \
            while the disk lags")
        .redis(&["CONFIG SET appendfsync everysec"]),

    Remedy::look(&[Growth], "It is messages that a subscriber does not read. That client has the largest omem \
        here. CLIENT KILL ID with its id frees the memory, and drops those messages")
        .needs(&[Is(UNDER, &["pubsubPublishMessage*", "publishCommand"])])
        .redis(&["CLIENT LIST TYPE pubsub"]),
    Remedy::look(&[Growth], "This tells keys (used_memory_dataset) from replies that clients have not read \
        (mem_clients_normal). For those, CLIENT LIST gives each client's omem")
        .needs(&[Otherwise])
        .redis(&["INFO memory"]),
];
