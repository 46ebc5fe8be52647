//! `stalltrace calls`: turns events into steps for each thread's tree, and hands out the trees.

#[cfg(test)]
mod tests;
mod tree;

use super::requests::Requests;
use super::stacks::{ROOT, Stacks};
use super::threads::Threads;
use super::timeline::Timeline;
use crate::capture::{
    CallEvent, CallLine, CallReport, CallTree, Happening, Request, Span, StackId, ThreadId,
};
use crate::observation::{Call, Mark, Place, TracedCalls, TracedFunction};
use rustc_hash::FxHashMap;
use stalltrace_common::control::Probe;
use std::collections::{BTreeMap, BTreeSet};
use tree::{Builder, CallPath, Frame, Step, What};

/// Roughly what one of our programs takes, with its stack.
const PROGRAM_NS: f64 = 800.0;

/// What the trees are built from, and where their calls go.
pub struct Context<'a> {
    pub stacks: &'a mut Stacks,
    pub threads: &'a Threads,
    pub requests: &'a Requests,
    pub timeline: &'a mut Timeline,
}

#[derive(Default)]
pub struct Calls {
    /// By their starts.
    functions: FxHashMap<Place, TracedFunction>,
    slower_than_ns: u64,
    report_steps: bool,
    builders: BTreeMap<ThreadId, Builder>,
    sequences: FxHashMap<ThreadId, u64>,
    /// The arming of the functions' probes that each thread hit last.
    generations: FxHashMap<ThreadId, u64>,
    /// What each thread's open call serves: the first statement that was seen inside it.
    requests: FxHashMap<ThreadId, Request>,
    costs_ns: BTreeMap<Place, f64>,
    reports: Vec<CallReport>,
    /// What has been said to break the budget.
    noted: BTreeSet<String>,
}

impl Calls {
    pub fn new(TracedCalls { slower_than_ns, report_steps, functions }: TracedCalls) -> Calls {
        let functions = functions.into_iter().map(|function| (function.start, function)).collect();
        Calls { functions, slower_than_ns, report_steps, ..Calls::default() }
    }

    pub fn take_costs(&mut self) -> Vec<(Place, f64)> {
        std::mem::take(&mut self.costs_ns).into_iter().collect()
    }

    pub fn take_reports(&mut self) -> Vec<CallReport> {
        std::mem::take(&mut self.reports)
    }

    pub fn note(&mut self, note: &str) {
        self.reports.push(CallReport::Note(note.to_owned()));
    }

    pub fn note_interruption(&mut self) {
        self.reports.push(CallReport::Interrupted);
    }

    pub fn note_windowed(&mut self, probe: Probe) {
        let note = match probe.is_slow_path() {
            true => format!("calls of the slow path {}", probe.name()),
            false => "some calls of the allocator".to_owned(),
        };
        if self.noted.insert(note.clone()) {
            self.note(&format!(
                "{note} broke the budget, and are not shown while they do. Raise --budget, or use --exact"
            ));
        }
    }

    /// The probes of the other functions were away for a moment too, so every open call has a gap.
    /// Gives their names.
    pub fn disarm(&mut self, functions: &[Place], at_ns: u64, context: &mut Context) -> String {
        let in_call = self.builders.iter().filter(|(_, builder)| builder.is_in_call());
        for thread in in_call.map(|(thread, _)| *thread).collect::<Vec<_>>() {
            self.gap(thread, at_ns, context);
        }
        self.costs_ns.retain(|function, _| !functions.contains(function));
        let removed = functions.iter().filter_map(|start| self.functions.remove(start));
        let names = removed.map(|function| function.name).collect::<Vec<_>>().join(", ");
        self.reports.push(CallReport::Disarmed(names.clone()));
        names
    }

    /// Takes the number of each event from a probe, which shows those that were lost.
    pub fn count(&mut self, call: &Call, at_ns: u64, context: &mut Context) {
        let last = self.sequences.insert(call.thread, call.sequence).unwrap_or(0);
        if call.sequence > last + 1 {
            self.gap(call.thread, at_ns, context);
        }
        // An entry may also end a call unseen, so its request is noted after its step.
        if call.exit || call.probe != Probe::Function {
            self.serve(call.thread, call.request);
        }
    }

    pub fn serve(&mut self, thread: ThreadId, request: Request) {
        if self.is_in_call(thread) {
            let known = self.requests.entry(thread).or_default();
            if known.statement.is_none() && !request.is_none() {
                *known = request;
            }
        }
    }

    fn is_in_call(&self, thread: ThreadId) -> bool {
        self.builders.get(&thread).is_some_and(Builder::is_in_call)
    }

    /// Whether a wait that began then has been shown already, or comes too late for its place.
    pub fn is_past(&self, thread: ThreadId, start_ns: u64) -> bool {
        self.builders.get(&thread).is_some_and(|builder| start_ns < builder.settled_ns)
    }

    fn gap(&mut self, thread: ThreadId, at_ns: u64, context: &mut Context) {
        self.push(thread, Step { at_ns, path: None, what: What::Gap }, context);
    }

    /// Takes a hit on a traced function's entry or exit.
    pub fn hit(&mut self, call: &Call, stack: StackId, at_ns: u64, context: &mut Context) {
        // While the probes were out, an open call may have ended and the next begun in its place.
        let generation = self.generations.insert(call.thread, call.generation);
        if generation.is_some_and(|last| last != call.generation) && self.is_in_call(call.thread) {
            self.gap(call.thread, at_ns, context);
        }
        let stacks = &*context.stacks;
        let Some(leaf) = stacks.user_frames(stack).next() else {
            return self.gap(call.thread, at_ns, context);
        };
        let function = leaf.function_start().and_then(|start| self.functions.get(&start));
        let Some((function, Place { address, .. })) = function.zip(leaf.place()) else { return };
        *self.costs_ns.entry(function.start).or_default() +=
            f64::from(call.traps_ns[usize::from(call.exit)]) + PROGRAM_NS;
        let site = (!stacks.is_too_deep(stack)).then(|| stacks.caller(leaf.node));
        let frame = Frame { function: function.name.clone(), site, stack };
        // A function of one instruction has only one probe.
        let whats = [
            (function.entry == address).then(|| What::Enter(frame.clone(), call.frame)),
            function.returns.contains(&address).then(|| What::Return(frame.clone(), call.frame)),
            function.tail_jumps.contains(&address).then_some(What::TailJump(frame, call.frame)),
        ];
        for what in whats.into_iter().flatten() {
            self.step(call.thread, stack, at_ns, what, context);
        }
        self.serve(call.thread, call.request);
    }

    /// Takes something that ended at `at_ns`, or with `None`, a CPU sample.
    pub fn happened(
        &mut self,
        thread: ThreadId,
        stack: StackId,
        at_ns: u64,
        what: Option<Happening>,
        context: &mut Context,
    ) {
        self.step(thread, stack, at_ns, what.map_or(What::Seen, What::Happened), context);
    }

    fn step(
        &mut self,
        thread: ThreadId,
        stack: StackId,
        at_ns: u64,
        what: What,
        context: &mut Context,
    ) {
        let path = self.path(stack, context.stacks);
        self.push(thread, Step { at_ns, path, what }, context);
    }

    fn path(&self, stack: StackId, stacks: &mut Stacks) -> Option<CallPath> {
        let mut frames: Vec<_> =
            // Like the innermost, a function that a signal has interrupted may be outside its probes.
            stacks.user_frames(stack).scan(false, |is_interrupted, frame| {
                let has_called = !std::mem::replace(is_interrupted, frame.location.mark == Mark::SignalReturn);
                Some((frame.node, frame.function_start().filter(|_| has_called)))
            }).collect();
        frames.reverse();
        // The innermost function may be before its entry's probe, or past its exit's.
        let (_, outer) = frames.split_last().filter(|_| !stacks.is_too_deep(stack))?;
        let sites = std::iter::once(ROOT).chain(frames.iter().map(|(node, _)| *node));
        let callers = outer.iter().zip(sites.clone()).filter_map(|(&(node, start), site)| {
            let function = self.functions.get(&start?)?.name.clone();
            Some(Frame { function, site: Some(site), stack: stacks.up_to(stack, node) })
        });
        let callers = callers.collect();
        Some(CallPath { callers, sites: sites.collect(), cut: stacks.incomplete(stack).is_some() })
    }

    fn push(&mut self, thread: ThreadId, step: Step, context: &mut Context) {
        if self.report_steps {
            self.reports.extend(serde_json::to_string(&(thread, &step)).map(CallReport::Step));
        }
        for lines in self.builders.entry(thread).or_default().push(step) {
            self.keep(thread, lines, context);
        }
    }

    fn keep(&mut self, thread: ThreadId, lines: Vec<CallLine>, context: &mut Context) {
        let request = self.requests.remove(&thread).unwrap_or_default();
        if let Some(CallLine { event: CallEvent::Leave { duration_ns, .. }, .. }) = lines.last()
            && *duration_ns < self.slower_than_ns
        {
            return;
        }
        for line in &lines {
            if let CallEvent::Leave { stack, duration_ns, inferred, .. } = line.event {
                let (start_ns, stack) = (line.at_ns - duration_ns, Some(stack));
                let span = Span { thread, start_ns, duration_ns, stack, ..Span::default() };
                context.timeline.add(Span { inferred, ..span });
            }
        }
        let listed = &context.threads.threads[thread.0 as usize];
        let pid = context.threads.processes[listed.process.0 as usize].pid;
        let (session, statement) = context.requests.describe(request);
        let (tid, thread_name) = (listed.tid, listed.name.clone());
        let tree = CallTree { pid, tid, thread_name, session, statement, lines };
        self.reports.push(CallReport::Tree(tree));
    }

    /// Ends the calls that are still open.
    pub fn finish(&mut self, context: &mut Context) {
        for (thread, builder) in std::mem::take(&mut self.builders) {
            builder.finish().into_iter().for_each(|lines| self.keep(thread, lines, context));
        }
    }
}
