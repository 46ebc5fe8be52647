//! `lock-contention`, `arena-contention`, and a `hang` on a lock that nobody can release.

use super::chains::Cost;
use super::{Evidence, Finding, Judge, code};
use crate::analysis::locks::HolderWaitRow;
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{counted, percent, time};
use crate::analysis::{LockRow, Party, Site, View, share};
use crate::capture::{Cause, LockKind, ProcessId, Sample, Stack, WaitReason};
use crate::programs::{Facts, Meaning, Problem, fact};

/// A group of locks, and who kept its waiters waiting.
struct Contention<'j, 'a> {
    judge: &'j Judge<'a>,
    /// The heaviest lock.
    row: &'j LockRow<'a>,
    process: ProcessId,
    /// These three are of the locks at the head of the queue, whose holders wait for no other of the group.
    holders: Vec<Party>,
    holder_waits: Vec<&'j HolderWaitRow>,
    head_ns: u64,
}

pub fn find(judge: &Judge, cost: &Cost, group: u32) -> Option<Finding> {
    let (analysis, rows) = (judge.analysis, judge.group(group));
    let members = analysis.capture.deadlocks.iter().flat_map(|deadlock| &deadlock.cycle);
    let deadlocked =
        members.filter_map(|member| rows.iter().find(|row| row.id == member.waits_for));
    if deadlocked.map(|row| row.wait_ns).sum::<u64>() > cost.own_ns / 2 {
        return None;
    }
    let contention = Contention::of(judge, group, &rows);
    if contention
        .holder_blocked()
        .is_some_and(|(wait, part)| wait.cause == Cause::Wait(WaitReason::Tracer) && part >= 0.5)
    {
        return None;
    }
    let (row, process) = (contention.row, contention.process);
    let waiters = rows.iter().flat_map(|row| &row.waiters).copied();
    let waiter = contention.main_site(waiters);
    let holder = contention.main_site(contention.holders.iter().copied());
    let holder = holder.filter(|holder| share(holder.value, contention.head_ns) >= 0.05);

    let wait_ns = rows.iter().map(|row| row.wait_ns).sum();
    let subject =
        match (analysis.load().lock_groups[group as usize].known_as, rows.len() as u64 - 1) {
            (Some(title), _) => format!("{title} ({})", row.lock.kind.name()),
            (None, _) if row.lock.kind == LockKind::Kernel && row.name.starts_with("kernel") => {
                format!("a {}", row.name)
            }
            (None, 0) => format!("{} ({})", row.short_name(), row.lock.kind.name()),
            (None, more) => format!(
                "{} ({}) and {} like it",
                row.short_name(),
                row.lock.kind.name(),
                counted(more, "lock")
            ),
        };
    let mut text = format!(
        "{} on {subject}: {}, the longest {}. {}",
        judge.blocked(cost.topic, wait_ns),
        counted(rows.iter().map(|row| row.waits).sum(), "wait"),
        time(rows.iter().map(|row| row.lock.max_wait_ns).max()? as f64),
        judge.share_of(cost),
    );
    let view = if holder.is_some() { View::LockHolder } else { View::LockWait };
    let site = holder.as_ref().or(waiter.as_ref());
    let evidence = Evidence { lock: Some(row.id), ..Evidence::at(view, site) };
    let mut cost_ns = cost.total_ns();
    let mut facts = judge
        .with_topic(judge.facts_at(process, holder.as_ref()), cost.topic)
        .with(fact::LOCK_KIND, [row.lock.kind.name()])
        .with(fact::LOCK, [row.lock.name.as_ref().unwrap_or(&row.name)]);
    let is_transactional = row.lock.kind.is_transactional();
    if let Some(blocker) = is_transactional.then(|| judge.blocker(cost.topic, &mut facts)).flatten()
    {
        text += &(blocker + &contention.describe_holders_wait());
        let advice = judge.advise(process, Problem::Lock, facts);
        return Some(Finding::new("lock-contention", text, advice, evidence, cost_ns));
    }
    text.extend(waiter.iter().map(|waiter| format!(" {} waits most.", code(waiter))));
    text += &judge.statement_in(cost.topic);
    if let Some((id, cause, problem)) = contention.without_holder() {
        let advice = judge.advise(process, problem, judge.facts_at(process, waiter.as_ref()));
        return Some(Finding::new(id, format!("{text} {cause}"), advice, evidence, cost_ns));
    }
    text += &contention.describe_holder(holder.as_ref());
    let is_own = |sample: &Sample| rows.iter().any(|row| sample.cause == Cause::Lock(row.id));
    text += &judge
        .statement_of("the holding", analysis.samples(View::LockHolder).filter(|(s, _)| is_own(s)));
    if row.lock.kind != LockKind::MallocArena {
        let sleeps = holder.is_some_and(|holder| contention.alone_sleeps(&holder));
        let advice =
            judge.advise(process, Problem::Lock, facts.flag(fact::HOLDER_ALONE_SLEEPS, sleeps));
        return Some(Finding::new("lock-contention", text, advice, evidence, cost_ns));
    }
    let advice = match contention.heap_walker() {
        Some(call) => {
            text += &format!(" The holder was in {call}.");
            let own = analysis
                .samples(View::Cpu)
                .filter(|(s, _)| analysis.allocator_call(s.stack) == Some(call));
            cost_ns += own.map(|(_, ns)| ns).sum::<u64>();
            judge.advise(process, Problem::HeapWalk, facts.with(fact::CALL, [call]))
        }
        None => {
            let facts = Facts::default().with(fact::ARENAS, contention.arenas_wanted());
            judge.advise(process, Problem::Arena, facts)
        }
    };
    Some(Finding::new("arena-contention", text, advice, evidence, cost_ns))
}

impl<'j, 'a> Contention<'j, 'a> {
    fn of(judge: &'j Judge<'a>, group: u32, rows: &[&'j LockRow<'a>]) -> Self {
        let groups = &judge.analysis.load().groups_of_locks;
        let is_inside = |wait: &HolderWaitRow| matches!(wait.cause, Cause::Lock(lock) if groups.get(&lock) == Some(&group));
        let inside_share = |row: &LockRow| {
            share(
                row.holder_waits
                    .iter()
                    .filter(|wait| is_inside(wait))
                    .map(|wait| wait.wait_ns)
                    .sum(),
                row.wait_ns,
            )
        };
        let least = rows.iter().map(|row| inside_share(row)).fold(f64::MAX, f64::min);
        let heads = || rows.iter().filter(|row| inside_share(row) <= least + 0.25);
        Self {
            judge,
            row: rows[0],
            process: rows[0]
                .waiters
                .first()
                .map_or(rows[0].lock.process, |w| judge.analysis.capture[w.thread].process),
            holders: heads().flat_map(|row| &row.holders).copied().collect(),
            holder_waits: heads()
                .flat_map(|row| &row.holder_waits)
                .filter(|wait| !is_inside(wait))
                .collect(),
            // A lock that was seldom waited for may have had no release sampled.
            head_ns: heads().filter(|row| !row.holders.is_empty()).map(|row| row.wait_ns).sum(),
        }
    }

    fn main_site(&self, parties: impl Iterator<Item = Party>) -> Option<Site<'a>> {
        let analysis = self.judge.analysis;
        let known: Vec<_> =
            parties.filter(|party| !analysis.capture[party.stack].frames.is_empty()).collect();
        analysis.party_sites(&known, 1).pop()
    }

    /// The heaviest holder that has this in place of a stack, if such holders caused most of the waiting.
    fn marked(&self, mark: &str) -> Option<&Party> {
        let capture = self.judge.analysis.capture;
        let marked = || {
            self.holders
                .iter()
                .filter(|party| capture[party.stack].incomplete.as_deref() == Some(mark))
        };
        let is_most = marked().map(|party| party.wait_ns).sum::<u64>() > self.head_ns / 2;
        marked().max_by_key(|party| party.wait_ns).filter(|_| is_most)
    }

    /// The id, cause and problem of a lock that no one thread holds.
    fn without_holder(&self) -> Option<(&'static str, &'static str, Problem)> {
        let cases = [
            (
                Stack::HOLDER_IN_PARENT,
                (
                    "hang",
                    "fork copied it while it was locked, and its holder stayed in the parent, so nothing can release it.",
                    Problem::ForkedLock,
                ),
            ),
            (
                Stack::HOLDER_EXITED,
                (
                    "hang",
                    "Its holder has exited, so nothing can release it.",
                    Problem::AbandonedLock,
                ),
            ),
            (
                Stack::HELD_BY_READERS,
                (
                    "lock-contention",
                    "Readers hold it without a break, and so starve the writer.",
                    Problem::StarvedWriter,
                ),
            ),
        ];
        cases.into_iter().find(|(mark, _)| self.marked(mark).is_some()).map(|(_, case)| case)
    }

    /// What the holder itself waited for, if that is a fifth of the waiting or more.
    fn holder_blocked(&self) -> Option<(&'j HolderWaitRow, f64)> {
        let (what, ns) = *heaviest_first(
            self.holder_waits.iter().map(|wait| (wait.what.as_str(), wait.wait_ns)),
        )
        .first()?;
        let part = share(ns, self.head_ns).min(1.0);
        self.holder_waits
            .iter()
            .find(|wait| wait.what == what && part >= 0.2)
            .map(|wait| (*wait, part))
    }

    fn describe_holder(&self, holder: Option<&Site>) -> String {
        let (analysis, capture) = (self.judge.analysis, self.judge.analysis.capture);
        let text = match (self.marked(Stack::HOLDER_RUNNING), holder) {
            (Some(party), _) => {
                let samples = analysis.samples(View::Cpu).map(|(sample, _)| sample);
                let site =
                    analysis.main_site(samples.filter(|sample| sample.thread == party.thread));
                let (thread, place) =
                    (&capture[party.thread], site.map(|site| format!(" in {}", code(&site))));
                format!(
                    " {} (tid {}) holds it, and runs{}.",
                    thread.name,
                    thread.tid,
                    place.unwrap_or_default()
                )
            }
            (_, Some(holder)) => {
                let by_process = heaviest_first(
                    self.holders.iter().map(|h| (capture[h.thread].process, h.wait_ns)),
                );
                let is_one_other = |(process, ns): &&(ProcessId, u64)| {
                    *process != self.process && *ns > self.head_ns / 2
                };
                let pid = by_process
                    .first()
                    .filter(is_one_other)
                    .map(|(process, _)| format!(" in pid {}", capture[*process].pid));
                let part = percent(share(holder.value, self.head_ns).min(1.0));
                format!(
                    " {}{} held it for {part} of the waiting.",
                    code(holder),
                    pid.unwrap_or_default()
                )
            }
            _ if self.row.lock.kind == LockKind::Semaphore => String::new(),
            _ => " No holder was seen to release it.".into(),
        };
        text + &self.describe_holders_wait()
    }

    fn describe_holders_wait(&self) -> String {
        self.holder_blocked().map_or(String::new(), |(wait, part)| {
            let is_input =
                matches!(wait.cause, Cause::Wait(WaitReason::Poll | WaitReason::Network));
            // Inside a statement it waits for something else, such as a standby.
            let is_between_statements =
                wait.stack.zip(self.holders.first()).is_none_or(|(stack, holder)| {
                    self.judge.analysis.purpose(holder.thread, stack) != Some(Meaning::Work)
                });
            let what = if is_input && is_between_statements && self.row.lock.kind.is_transactional()
            {
                "its client"
            } else {
                &wait.what
            };
            // Its waits that ended while the hooks were away are missing.
            let bound = if self.judge.analysis.estimated(View::OffCpu) && part < 0.95 {
                "at least "
            } else {
                ""
            };
            format!(" For {bound}{} of it the holder itself waited for {what}.", percent(part))
        })
    }

    /// The call that kept the allocator's lock for long, if it is one that walks the heap.
    fn heap_walker(&self) -> Option<&'a str> {
        let analysis = self.judge.analysis;
        let calls = self
            .holders
            .iter()
            .filter_map(|party| Some((analysis.allocator_call(party.stack)?, party.wait_ns)));
        let walks =
            |call| analysis.tables(self.process).meanings(call).any(|own| own == Meaning::HeapWalk);
        let mut large =
            heaviest_first(calls).into_iter().filter(|(_, ns)| share(*ns, self.head_ns) >= 0.25);
        large.find(|(call, _)| walks(call)).map(|(call, _)| call)
    }

    /// A thread frees into any arena, but allocates only from its own. So several that wait for one
    /// lock to allocate share that arena, and one for each thread would part them.
    fn arenas_wanted(&self) -> Option<usize> {
        let (analysis, capture) = (self.judge.analysis, self.judge.analysis.capture);
        let allocates = |sample: &Sample| {
            let call = analysis.allocator_call(sample.stack).unwrap_or_default();
            (call.contains("alloc") && !call.contains("dalloc")) || call.contains("memalign")
        };
        let waits = analysis
            .samples(View::LockWait)
            .filter(|(sample, _)| sample.cause == Cause::Lock(self.row.id) && allocates(sample));
        let by_thread = heaviest_first(waits.map(|(sample, ns)| (sample.thread, ns)));
        let others_ns = by_thread.iter().skip(1).map(|(_, ns)| ns).sum();
        let threads =
            capture.threads.iter().filter(|thread| thread.process == self.process).count();
        (share(others_ns, self.row.wait_ns) >= 0.1).then(|| threads.next_power_of_two())
    }

    /// Waiters that would block in the same code gain nothing if it lets go of the lock first.
    fn alone_sleeps(&self, holder: &Site) -> bool {
        let analysis = self.judge.analysis;
        let is_same = |party: &&Party| analysis.site(View::LockWait, party.stack) == holder.name;
        let same_ns = self.row.waiters.iter().filter(is_same).map(|party| party.wait_ns).sum();
        let sleeps = |(wait, _): (&HolderWaitRow, f64)| matches!(wait.cause, Cause::Wait(_));
        self.row.lock.kind != LockKind::Semaphore
            && self.holder_blocked().is_some_and(sleeps)
            && share(holder.value, self.head_ns) >= 0.7
            && share(same_ns, self.row.wait_ns) < 0.25
    }
}
