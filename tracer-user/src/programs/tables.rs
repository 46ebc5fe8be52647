//! Looks functions and problems up in the tables of the programs.

use super::remedies::{GENERAL, PEERS};
use super::vocabulary::look_up;
use super::{Advice, Facts, LIBRARIES, Meaning, Problem, Program, SERVERS, Term, fact};
use crate::capture::{LockKind, Process};
use std::sync::OnceLock;

/// The tables that apply to one process.
#[derive(Clone, Copy, Default)]
pub struct Tables {
    server: Option<&'static dyn Program>,
    /// Only what it takes to tell an allocator's frames is left.
    switched_off: bool,
}

/// A row that matches a function.
#[derive(Clone, Copy)]
pub struct Row {
    pub meaning: Meaning,
    /// It holds only under a function that matches this.
    pub under: Option<&'static str>,
}

#[derive(Clone, Copy)]
struct Pattern {
    text: &'static str,
    /// What stands before its first `*`.
    prefix: &'static str,
    row: Row,
}

/// For each first byte of a name, the patterns that may match it, in the order of their tables.
type Index = Vec<Vec<Pattern>>;

impl Tables {
    pub fn new(server: Option<&str>, switched_off: bool) -> Tables {
        let server = SERVERS.iter().copied().find(|program| Some(program.name()) == server);
        Tables { server: server.filter(|_| !switched_off), switched_off }
    }

    /// Whether it runs a known server, whose code is not the reader's to change.
    pub fn is_server(self) -> bool {
        self.server.is_some()
    }

    /// Any server may be meant where none is named, as in a capture of the first release.
    fn likely_servers(self) -> impl Iterator<Item = &'static dyn Program> {
        let is_open = self.server.is_none() && !self.switched_off;
        self.server.into_iter().chain(SERVERS.iter().copied().filter(move |_| is_open))
    }

    pub fn rows(self, function: &str) -> impl Iterator<Item = Row> {
        let function = function.trim_start_matches('_');
        let candidates = &self.index()[usize::from(function.bytes().next().unwrap_or(0))];
        let may_match = move |own: &&Pattern| function.starts_with(own.prefix);
        candidates
            .iter()
            .filter(may_match)
            .filter(move |own| matches(own.text, function))
            .map(|own| own.row)
    }

    /// Every frame of a capture is looked up, and a watch has a new capture every few seconds.
    fn index(self) -> &'static Index {
        static INDEXES: [OnceLock<Index>; SERVERS.len() + 2] = [const { OnceLock::new() }; _];
        let server =
            self.server.and_then(|own| SERVERS.iter().position(|p| p.name() == own.name()));
        let place = server.unwrap_or(SERVERS.len() + usize::from(self.switched_off));
        INDEXES[place].get_or_init(|| {
            let mut index = vec![Vec::new(); 256];
            for pattern in self.patterns() {
                let first = pattern.prefix.bytes().next().map(usize::from);
                let lists = &mut index[first.map_or(0..256, |first| first..first + 1)];
                lists.iter_mut().for_each(|list| list.push(pattern));
            }
            index
        })
    }

    fn patterns(self) -> impl Iterator<Item = Pattern> {
        let is_kept = move |meaning| {
            !self.switched_off
                || matches!(meaning, Meaning::Allocator | Meaning::AllocatorInItsFile)
        };
        let libraries = LIBRARIES
            .iter()
            .flat_map(|program| program.frames())
            .filter(move |(meaning, _)| is_kept(*meaning));
        let servers = self.likely_servers().flat_map(|program| program.frames());
        let servers =
            servers.filter(move |(meaning, _)| self.is_server() || *meaning == Meaning::Wrapper);
        let terms = self.terms().map(|term| (Meaning::Term(term), term.frames));
        servers.chain(libraries).copied().chain(terms).flat_map(|(meaning, patterns)| {
            patterns.iter().map(move |pattern| {
                let (under, text) =
                    pattern.split_once(';').map_or((None, *pattern), |(a, b)| (Some(a), b));
                let prefix = text.split('*').next().unwrap_or_default();
                Pattern { text, prefix, row: Row { meaning, under } }
            })
        })
    }

    /// What a function means wherever it stands.
    pub fn meanings(self, function: &str) -> impl Iterator<Item = Meaning> {
        self.rows(function).filter(|row| row.under.is_none()).map(|row| row.meaning)
    }

    /// The programs that may speak for a kind of lock.
    fn lock_owners(self, kind: LockKind) -> impl Iterator<Item = &'static dyn Program> {
        let is_a_servers = kind.is_transactional() || kind == LockKind::PostgresLwlock;
        let servers = self.likely_servers().filter(move |_| self.is_server() || is_a_servers);
        let runtimes: &dyn Program = &super::runtimes::Runtimes;
        Some(runtimes).filter(|_| !self.switched_off).into_iter().chain(servers)
    }

    /// Locks with one title are one problem.
    pub fn lock_term(self, kind: LockKind, name: &str) -> Option<&'static Term> {
        self.lock_owners(kind)
            .find_map(|own| look_up(own.vocabulary(), &own.lock_entry(kind, name)))
    }

    /// The rows of its server's vocabulary, in their order.
    pub fn terms(self) -> impl Iterator<Item = &'static Term> {
        self.server.into_iter().flat_map(|server| server.vocabulary()).copied().flatten()
    }

    /// The row for one of the server's own names of a wait or a command.
    pub fn term(self, entry: &str) -> Option<&'static Term> {
        self.terms().find(|term| term.has(entry))
    }

    pub fn command(self, function: &str) -> Option<String> {
        self.server?.command(function)
    }

    pub fn hides_holders(self, functions: &[&str]) -> bool {
        self.server.is_some_and(|server| server.hides_holders(functions))
    }

    /// What the terms that were seen offer, then the tables of a process's runtime, server and allocator,
    /// and then the general one.
    pub fn advise(self, process: &Process, problem: Problem, facts: Facts) -> Advice {
        let name = process.allocator.as_deref().unwrap_or_default();
        let allocator = LIBRARIES.iter().copied().find(|own| name.starts_with(own.name()));
        let runtimes =
            Some(&super::runtimes::Runtimes as &dyn Program).filter(|_| !self.switched_off);
        let facts = facts
            .with(fact::PID, Some(process.pid).filter(|pid| *pid != 0))
            .flag(fact::SERVER, self.is_server())
            .with(fact::OFFERED, process.allocator_settings.iter().flatten())
            .with(fact::GLIBC_MINOR, name.strip_prefix("glibc 2."));
        let settings = process.settings.iter();
        let facts = settings.fold(facts, |facts, (name, value)| facts.with(name, [value]));
        let programs = [runtimes, self.server, allocator].into_iter().flatten();
        let rows = programs.flat_map(|program| program.remedies()).copied().flatten();
        let rows = facts.terms().flat_map(|term| term.remedies).chain(rows);
        let may_restart = self.server.is_none_or(|server| !server.lives_in_memory());
        let rows = rows.filter(|row| may_restart || !row.takes_a_restart());
        Advice::of(rows.chain(PEERS).chain(GENERAL), problem, &facts)
    }
}

pub fn is_listed(patterns: &[&str], name: &str) -> bool {
    patterns.iter().any(|pattern| matches(pattern, name))
}

fn matches(pattern: &str, name: &str) -> bool {
    // Nearly every name differs at once, and this runs for every frame of a capture.
    if pattern.as_bytes().first() != name.as_bytes().first() && !pattern.starts_with('*') {
        return false;
    }
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    inner
        .and_then(|inner| {
            middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1))
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_is_any_text() {
        let pattern = ["absl::*Mutex::Lock*"];
        assert!(
            ["absl::Mutex::Lock", "absl::v3::Mutex::LockSlow"]
                .iter()
                .all(|name| is_listed(&pattern, name))
        );
        assert!(
            !["absl::CondVar::Wait", "my::absl::Mutex::Lock"]
                .iter()
                .any(|name| is_listed(&pattern, name))
        );
    }

    #[test]
    fn a_servers_table_is_for_that_server_alone() {
        let has_latches =
            |tables: Tables| tables.meanings("syscall").any(|m| matches!(m, Meaning::Lock(..)));
        let of = |server, switched_off| has_latches(Tables::new(server, switched_off));
        assert_eq!(
            [
                of(Some("MariaDB"), false),
                of(Some("MariaDB"), true),
                of(Some("Redis"), false),
                of(None, false)
            ],
            [true, false, false, false]
        );
    }
}
