//! `stalltrace calls`: turns events into steps for each thread's tree, and sends out the trees.

mod functions;
mod pattern;
#[cfg(test)]
mod tests;
mod tree;

pub use functions::Functions;

use super::roster::Roster;
use super::stacks::{ROOT, Stacks};
use super::timeline::Timeline;
use crate::binary::{ElfAddress, ProbeSite};
use crate::capture::{CallEvent, CallLine, CallTree, Happening, Span, StackId, ThreadId};
use crate::target::Modules;
use rustc_hash::FxHashMap;
use stalltrace_common::events::Call;
use std::io::Write;
use std::sync::mpsc::SyncSender;
use tree::{Builder, Evidence, Frame, Step, What};

pub enum CallReport {
    Tree(CallTree),
    Note(String),
}

#[derive(Clone)]
pub struct CallOptions {
    pub patterns: Vec<String>,
    pub slower_than_ns: u64,
    pub reports: SyncSender<CallReport>,
}

/// What the trees are built from, and where they go.
pub struct Scene<'a> {
    pub stacks: &'a mut Stacks,
    pub modules: &'a Modules,
    pub roster: &'a Roster,
    pub timeline: &'a mut Timeline,
}

pub struct Calls {
    pub functions: Functions,
    options: CallOptions,
    builders: FxHashMap<ThreadId, Builder>,
    sequences: FxHashMap<ThreadId, u64>,
    /// Trees that a slow reader had no room for.
    unsent: u64,
    /// Where `STALLTRACE_CALL_STEPS` asks the steps to be copied, for replaying in tests.
    journal: Option<std::fs::File>,
}

impl Calls {
    pub fn new(options: CallOptions, functions: Functions) -> Calls {
        let journal = std::env::var_os("STALLTRACE_CALL_STEPS")
            .and_then(|path| std::fs::File::create_new(path).ok());
        let (builders, sequences) = Default::default();
        Calls { functions, options, builders, sequences, unsent: 0, journal }
    }

    pub fn note(&mut self, text: String) {
        self.send(CallReport::Note(text));
    }

    fn send(&mut self, report: CallReport) {
        if self.unsent > 0 {
            let note = format!(
                "{} trees were not printed, because the output was not being read",
                self.unsent
            );
            self.unsent *=
                u64::from(self.options.reports.try_send(CallReport::Note(note)).is_err());
        }
        self.unsent += u64::from(self.options.reports.try_send(report).is_err());
    }

    /// Takes the number of each event from a probe, which shows those that were lost.
    pub fn count(&mut self, thread: ThreadId, call: &Call, at_ns: u64, scene: &mut Scene) {
        let last = self.sequences.insert(thread, call.sequence).unwrap_or(0);
        if call.sequence > last + 1 {
            self.push(thread, Step { at_ns, evidence: None, what: What::Gap }, scene);
        }
    }

    /// The probes were away for a moment.
    pub fn gap_everywhere(&mut self, at_ns: u64, scene: &mut Scene) {
        for thread in self
            .builders
            .iter()
            .filter(|(_, builder)| builder.is_in_call())
            .map(|(t, _)| *t)
            .collect::<Vec<_>>()
        {
            self.push(thread, Step { at_ns, evidence: None, what: What::Gap }, scene);
        }
    }

    /// Takes a hit on a traced function's entry or exit.
    pub fn hit(
        &mut self,
        thread: ThreadId,
        stack: StackId,
        (call, at_ns): (&Call, u64),
        cost_ns: f64,
        scene: &mut Scene,
    ) {
        let Some((place, site)) = scene.stacks.leaf(stack) else {
            return self.push(thread, Step { at_ns, evidence: None, what: What::Gap }, scene);
        };
        self.functions.charge(place, scene.modules, cost_ns);
        let Some(function) = self.functions.at(place, scene.modules) else { return };
        let frame = Frame { function: function.name.clone(), site, stack };
        let is_here = |site: &ProbeSite| site.address == ElfAddress(place.address);
        // A function of one instruction has only one probe.
        let whats = [
            is_here(&function.probes.entry).then(|| What::Enter(frame.clone(), call.frame)),
            function
                .probes
                .returns
                .iter()
                .any(is_here)
                .then(|| What::Return(frame.clone(), call.frame)),
            function
                .probes
                .tail_jumps
                .iter()
                .any(is_here)
                .then_some(What::TailJump(frame, call.frame)),
        ];
        whats.into_iter().flatten().for_each(|what| self.step(thread, stack, at_ns, what, scene));
    }

    /// Takes something that ended at `at_ns`, or with `None`, a CPU sample.
    pub fn happened(
        &mut self,
        thread: ThreadId,
        stack: StackId,
        at_ns: u64,
        what: Option<Happening>,
        scene: &mut Scene,
    ) {
        self.step(thread, stack, at_ns, what.map_or(What::Seen, What::Happened), scene);
    }

    fn step(
        &mut self,
        thread: ThreadId,
        stack: StackId,
        at_ns: u64,
        what: What,
        scene: &mut Scene,
    ) {
        let evidence = scene.stacks.sites(stack).map(|frames| {
            // The innermost function may be before its entry's probe, or past its exit's.
            let sites = std::iter::once(ROOT).chain(frames.iter().map(|(node, _)| *node));
            let outer = &frames[..frames.len() - 1];
            let callers = outer.iter().zip(sites.clone()).filter_map(|(&(node, place), site)| {
                let function = self.functions.at(place, scene.modules)?.name.clone();
                Some(Frame {
                    function,
                    site: Some(site),
                    stack: scene.stacks.up_to(stack, node, scene.modules),
                })
            });
            let callers = callers.collect();
            Evidence { callers, sites: sites.collect(), cut: scene.stacks.is_incomplete(stack) }
        });
        self.push(thread, Step { at_ns, evidence, what }, scene);
    }

    fn push(&mut self, thread: ThreadId, step: Step, scene: &mut Scene) {
        if let (Some(journal), Ok(line)) =
            (&mut self.journal, serde_json::to_string(&(thread, &step)))
        {
            let _ = writeln!(journal, "{line}");
        }
        for lines in self.builders.entry(thread).or_default().push(step) {
            self.keep(thread, lines, scene);
        }
    }

    fn keep(&mut self, thread: ThreadId, lines: Vec<CallLine>, scene: &mut Scene) {
        if let Some(CallLine { event: CallEvent::Leave { duration_ns, .. }, .. }) = lines.last()
            && *duration_ns < self.options.slower_than_ns
        {
            return;
        }
        for line in &lines {
            if let CallEvent::Leave { stack, duration_ns, inferred, .. } = line.event {
                let start_ns = line.at_ns - duration_ns;
                scene.timeline.add(Span {
                    thread,
                    start_ns,
                    duration_ns,
                    stack: Some(stack),
                    inferred,
                    ..Span::default()
                });
            }
        }
        let listed = &scene.roster.threads[thread.0 as usize];
        let pid = scene.roster.processes[listed.process.0 as usize].pid;
        self.send(CallReport::Tree(CallTree {
            pid,
            tid: listed.tid,
            thread_name: listed.name.clone(),
            lines,
        }));
    }

    pub fn finish(&mut self, scene: &mut Scene) {
        let mut builders: Vec<_> = self.builders.drain().collect();
        builders.sort_by_key(|(thread, _)| *thread);
        for (thread, builder) in builders {
            builder.finish().into_iter().for_each(|lines| self.keep(thread, lines, scene));
        }
    }
}
