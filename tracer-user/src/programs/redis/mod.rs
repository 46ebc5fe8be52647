//! Redis and Valkey, which serve all clients on one thread.

mod clients;

use super::{Meaning, Patterns, Problem, Program, Server};
use crate::binary::Binary;
use std::sync::Arc;

pub struct Redis {
    name: &'static str,
    /// The function that tells the two apart.
    fork: &'static str,
}

pub const REDIS: Redis = Redis { name: "Redis", fork: "redisFork" };
pub const VALKEY: Redis = Redis { name: "Valkey", fork: "serverFork" };

#[rustfmt::skip]
const FRAMES: &[(Meaning, Patterns)] = &[
    (Meaning::EventLoop, &["aeMain"]),
    (Meaning::Work, &["aeMain"]),
    (Meaning::Idle, &["epoll_wait", "epoll_pwait*"]),
    // A forked child saves under its parent's frames.
    (Meaning::Background, &["rdbSaveBackground;rdbSave*", "rewriteAppendOnlyFile", "rdbSaveRio*Mark"]),
];

impl Program for Redis {
    fn name(&self) -> &'static str {
        self.name
    }

    fn recognise(&self, binary: &Binary) -> Option<Server> {
        binary.symbol_address("aeMain").and(binary.symbol_address(self.fork))?;
        let blind_to = vec!["clients that wait in a blocking command"];
        let sessions = clients::Clients::find(binary).map(|clients| Arc::new(clients) as _);
        Some(Server { blind_to, sessions, ..Server::default() })
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        FRAMES
    }

    fn command(&self, function: &str) -> Option<String> {
        let name = function.strip_suffix("Command")?;
        let is_command = name != "process" && name.bytes().all(|byte| byte.is_ascii_lowercase());
        is_command.then(|| name.to_uppercase())
    }

    fn remedy(&self, problem: Problem) -> Option<String> {
        let remedy = match problem {
            Problem::Stall("KEYS") => {
                "Use SCAN in place of KEYS: it takes many short turns, and may return a key twice. \
                 SLOWLOG GET shows which client sends KEYS."
            }
            Problem::Stall("DEL" | "FLUSHALL" | "FLUSHDB") => {
                "Use UNLINK, or FLUSHALL ASYNC, or CONFIG SET lazyfree-lazy-user-del yes. The memory is \
                 then freed a little later, on another thread."
            }
            Problem::Stall("SMEMBERS" | "HGETALL" | "HKEYS" | "HVALS" | "LRANGE" | "ZRANGE") => {
                "Read large collections in parts, with SSCAN, HSCAN, ZSCAN or short ranges. SLOWLOG GET \
                 has the key and the client."
            }
            Problem::Stall("EVAL" | "EVALSHA" | "FCALL") => {
                "Split the script into shorter ones, which gives up its atomicity. SCRIPT KILL stops \
                 one that has not written."
            }
            Problem::Stall("SAVE") => {
                "Use BGSAVE, which forks, and needs memory for the pages that change meanwhile."
            }
            Problem::Stall("BGSAVE" | "BGREWRITEAOF" | "redisFork" | "serverFork")
            | Problem::CopyOnWrite => {
                "The fork copies the page tables, and each page that changes during the save. Save less \
                 often or on a replica, which risks more lost data, and turn transparent huge pages off."
            }
            Problem::Stall(_) | Problem::Wait => {
                "SLOWLOG GET has the command and its client. Split it into shorter ones, or send it to \
                 a replica."
            }
            Problem::Flush => {
                "CONFIG SET appendfsync everysec moves the flush to another thread, but a crash then \
                 loses up to a second of writes."
            }
            Problem::Growth => {
                "`redis-cli --memkeys` finds the largest keys, by a scan that adds load. Trim or expire them, \
                 or set maxmemory, which evicts keys or refuses writes."
            }
            Problem::MemoryLimit => {
                "Or set maxmemory below it, which evicts keys or refuses writes."
            }
            _ => return None,
        };
        Some(remedy.into())
    }
}
