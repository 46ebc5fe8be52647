//! Calls that last. A thread's CPU samples share their outer frames for as long as it stays in those
//! calls, and one that has not slept in between has most likely never left them.

use super::longest::Longest;
use super::stacks::Stacks;
use crate::capture::{Run, StackId, ThreadId};
use rustc_hash::FxHashMap;

const SHORTEST_RUN_NS: u64 = 50_000_000;
const FEWEST_SAMPLES: u32 = 4;

/// A frame that all samples have had since some time.
#[derive(Clone, Copy)]
struct Level {
    node: u32,
    since_ns: u64,
    /// The thread's count of samples before that.
    samples_before: u32,
}

#[derive(Clone, Default)]
struct Path {
    /// Outermost first.
    levels: Vec<Level>,
    stack: StackId,
    sleeps: u64,
    samples: u32,
    /// Each sample stands for the period around it.
    until_ns: u64,
}

#[derive(Default)]
pub struct Runs(FxHashMap<ThreadId, Path>);

impl Runs {
    pub fn add_sample(
        &mut self,
        sample: Run,
        sleeps: u64,
        stacks: &mut Stacks,
        out: &mut Longest<Run>,
    ) {
        let Run { thread, stack, start_ns, duration_ns, .. } = sample;
        let mut nodes: Vec<u32> = stacks.user_frames(stack).map(|frame| frame.node).collect();
        nodes.reverse();
        let path = self.0.entry(thread).or_default();
        let same = path.levels.iter().zip(&nodes).take_while(|(level, node)| level.node == **node);
        let kept = if path.sleeps == sleeps { same.count() } else { 0 };
        path.close(thread, kept, stacks, out);
        let level =
            |node: &u32| Level { node: *node, since_ns: start_ns, samples_before: path.samples };
        path.levels.extend(nodes[kept..].iter().map(level));
        (path.stack, path.sleeps, path.until_ns) = (stack, sleeps, start_ns + duration_ns);
        path.samples = path.samples.wrapping_add(1);
    }

    /// The runs that have yet to end.
    pub fn open(&self, stacks: &mut Stacks) -> Longest<Run> {
        let mut runs = Longest::default();
        self.0.iter().for_each(|(thread, path)| path.clone().close(*thread, 0, stacks, &mut runs));
        runs
    }
}

impl Path {
    /// Ends the levels from `kept` on. Of those that began together, the innermost says it all.
    fn close(
        &mut self,
        thread: ThreadId,
        kept: usize,
        stacks: &mut Stacks,
        out: &mut Longest<Run>,
    ) {
        let mut inner_samples = 0;
        for Level { node, since_ns: start_ns, samples_before } in self.levels.drain(kept..).rev() {
            let samples = self.samples.wrapping_sub(samples_before);
            let duration_ns = self.until_ns.saturating_sub(start_ns);
            if samples > inner_samples
                && samples >= FEWEST_SAMPLES
                && duration_ns >= SHORTEST_RUN_NS
            {
                let stack = stacks.up_to(self.stack, node);
                out.add(stack, duration_ns, Run { thread, stack, start_ns, duration_ns, samples });
            }
            inner_samples = samples;
        }
    }
}
