//! The JSON report, as a script outside the project reads it.

use serde::Deserialize;
use std::collections::BTreeMap;

#[derive(Debug, Deserialize)]
pub struct Report {
    pub verdict: Verdict,
    pub load: Option<Load>,
    pub memory: Vec<Memory>,
    pub statements: Vec<Statement>,
    pub sessions: Vec<Session>,
    pub blockers: Vec<Blocker>,
    #[serde(default)]
    pub clients: Vec<Clients>,
    #[serde(default)]
    pub peers: Vec<Peer>,
    pub schema: u32,
    pub duration_ns: u64,
    pub processes: Vec<Process>,
    pub views: BTreeMap<String, View>,
    pub counted_bytes: Option<u64>,
    pub overhead: Overhead,
    pub overhead_parts: BTreeMap<String, f64>,
    pub slow_paths: Vec<SlowPath>,
    pub locks: Vec<Lock>,
    pub waits: Vec<Wait>,
    pub deadlocks: Vec<Deadlock>,
    pub findings: Vec<Finding>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    #[serde(default)]
    pub followed: bool,
    pub allocator: Option<String>,
    pub blind_spots: Vec<BlindSpot>,
}

/// Those of one listener.
#[derive(Debug, Deserialize)]
pub struct Clients {
    pub pid: u32,
    pub address: String,
    pub connections: f64,
    pub in_flight: f64,
    pub latency_ns: Option<u64>,
    pub backlog: f64,
}

#[derive(Debug, Deserialize)]
pub struct Peer {
    pub pid: u32,
    pub address: String,
    pub peer_pid: Option<u32>,
    pub owed: f64,
}

#[derive(Debug, Deserialize)]
pub struct BlindSpot {
    pub aspect: String,
    pub why: String,
}

#[derive(Debug, Deserialize)]
pub struct View {
    pub statements: Vec<StatementWeight>,
    pub unit: String,
    pub total: u64,
    pub interval: Interval,
    pub estimated: bool,
    pub lower_bound: bool,
    pub complete_share: f64,
    pub lost: u64,
    pub sites: Vec<Site>,
}

#[derive(Debug, Deserialize)]
pub struct Site {
    pub name: String,
    pub file: Option<String>,
    pub line: Option<usize>,
    pub value: u64,
    pub interval: Interval,
    pub lower_bound: bool,
    #[serde(default)]
    pub sizes: Vec<SizeBucket>,
}

#[derive(Debug, Deserialize)]
pub struct SizeBucket {
    pub max_bytes: u64,
    pub calls: u64,
}

#[derive(Debug, Deserialize)]
pub struct Overhead {
    pub budget: Option<f64>,
    pub estimated: f64,
}

#[derive(Debug, Deserialize)]
pub struct SlowPath {
    pub name: String,
    pub status: String,
    pub note: Option<String>,
    pub calls: u64,
    pub calls_interval: Interval,
    pub total_ns: u64,
    pub max_ns: u64,
    pub triggers: Vec<Trigger>,
    pub freed_by: Vec<FreedBy>,
}

#[derive(Debug, Deserialize)]
pub struct Trigger {
    pub trigger: String,
}

#[derive(Debug, Deserialize)]
pub struct FreedBy {
    pub stack: Frames,
    pub share: f64,
}

#[derive(Debug, Deserialize)]
pub struct Lock {
    pub name: String,
    pub kind: String,
    pub address: Option<String>,
    pub waits: u64,
    pub wait_ns: u64,
    pub max_wait_ns: u64,
    pub histogram: Vec<Bucket>,
    pub waiters: Vec<Party>,
    pub holders: Vec<Party>,
    pub holder_waits: Vec<HolderWait>,
}

#[derive(Debug, Deserialize)]
pub struct Bucket {
    pub waits: u64,
}

/// A waiter or a holder.
#[derive(Debug, Deserialize)]
pub struct Party {
    pub stack: Frames,
    pub wait_ns: u64,
    pub pid: Option<u32>,
}

#[derive(Debug, Deserialize)]
pub struct HolderWait {
    #[serde(rename = "for")]
    pub on: String,
    pub wait_ns: u64,
}

#[derive(Debug, Deserialize)]
pub struct Wait {
    pub reason: String,
    pub wait_ns: u64,
}

#[derive(Debug, Deserialize)]
pub struct Deadlock {
    pub cycle: Vec<DeadlockedThread>,
}

#[derive(Debug, Deserialize)]
pub struct DeadlockedThread {
    pub stack: Frames,
    pub waits_for: String,
}

#[derive(Debug, Deserialize)]
pub struct Finding {
    pub id: String,
    pub text: String,
    pub advice: String,
    pub commands: Vec<Command>,
}

#[derive(Debug, Deserialize)]
pub struct Command {
    pub text: String,
    pub run_in: String,
    pub risk: Option<String>,
}

/// Root first.
#[derive(Debug, Deserialize)]
pub struct Frames(pub Vec<String>);

impl Frames {
    pub fn has(&self, function: &str) -> bool {
        self.0.iter().any(|frame| frame == function)
    }
}

#[track_caller]
fn find<'a, T>(items: &'a [T], wanted: &str, key: impl Fn(&T) -> &str) -> &'a T {
    let Some(item) = items.iter().find(|item| key(item) == wanted) else {
        panic!("no {wanted} among {:?}", items.iter().map(key).collect::<Vec<_>>());
    };
    item
}

impl Report {
    /// Why something of this aspect was not seen, in any process.
    pub fn blind_to(&self, aspect: &str) -> String {
        let spots = self.processes.iter().flat_map(|process| &process.blind_spots);
        spots.filter(|spot| spot.aspect == aspect).map(|spot| spot.why.as_str()).collect()
    }

    #[track_caller]
    pub fn finding(&self, id: &str) -> &Finding {
        find(&self.findings, id, |finding| &finding.id)
    }

    #[track_caller]
    pub fn assert_no_finding(&self, id: &str) {
        assert!(self.findings.iter().all(|finding| finding.id != id), "{:#?}", self.findings);
    }

    #[track_caller]
    pub fn slow_path(&self, name: &str) -> &SlowPath {
        find(&self.slow_paths, name, |path| &path.name)
    }

    #[track_caller]
    pub fn lock(&self, name: &str) -> &Lock {
        find(&self.locks, name, |lock| &lock.name)
    }

    /// The lock of this kind that was waited for most.
    #[track_caller]
    pub fn lock_of_kind(&self, kind: &str) -> &Lock {
        find(&self.locks, kind, |lock| &lock.kind)
    }

    /// The lock that this function waited for most.
    #[track_caller]
    pub fn lock_taken_by(&self, function: &str) -> &Lock {
        let takes = |lock: &&Lock| lock.waiters.iter().any(|waiter| waiter.stack.has(function));
        let lock = self.locks.iter().find(takes);
        lock.unwrap_or_else(|| panic!("{function} waits for none of {:?}", self.locks))
    }

    pub fn wait_ns(&self, reason: &str) -> u64 {
        self.waits.iter().filter(|wait| wait.reason == reason).map(|wait| wait.wait_ns).sum()
    }
}

impl Lock {
    pub fn waits_in_histogram(&self) -> u64 {
        self.histogram.iter().map(|bucket| bucket.waits).sum()
    }
}

impl View {
    #[track_caller]
    pub fn site(&self, name: &str) -> &Site {
        find(&self.sites, name, |site| &site.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Interval(pub u64, pub Option<u64>);

impl Interval {
    pub fn holds(self, truth: u64) -> bool {
        (self.0..=self.1.unwrap_or(u64::MAX)).contains(&truth)
    }
}

#[derive(Debug, Deserialize)]
pub struct Statement {
    pub text: String,
    pub share: f64,
}

#[derive(Debug, Deserialize)]
pub struct StatementWeight {
    pub text: String,
    pub value: u64,
}

#[derive(Debug, Deserialize)]
pub struct Session {
    pub session: u32,
    pub user: Option<String>,
    pub database: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Blocker {
    pub session: u32,
    pub state: String,
    pub statement: Option<String>,
    pub transaction_age_ns: Option<u64>,
    pub object: Option<String>,
    pub blocked: u32,
    pub certain: bool,
    pub stack: Option<Frames>,
    pub queue: Vec<Queued>,
}

#[derive(Debug, Deserialize)]
pub struct Queued {
    pub session: u32,
    pub blocked_by: Vec<u32>,
}

#[derive(Debug, Deserialize)]
pub struct Verdict {
    pub state: String,
}

#[derive(Debug, Deserialize)]
pub struct Load {
    pub busy_threads: f64,
}

#[derive(Debug, Deserialize)]
pub struct Memory {
    pub rss_end_bytes: u64,
    pub growth_bytes_per_s: Option<f64>,
    pub net_growth_bytes: Option<i64>,
    pub room_bytes: Option<u64>,
    pub heap_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub mapped_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub trimmable_bytes: Option<u64>,
    pub fast_chunks: Option<u64>,
    pub fast_bytes: Option<u64>,
    pub estimated: Option<bool>,
}
