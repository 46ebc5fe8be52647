//! What a stack says about the event that it belongs to.

use super::{Frame, ROOT, Stacks};
use crate::capture::{StackId, Trigger};
use crate::observation::{LocationId, Mark};
use stalltrace_common::control::Probe;
use stalltrace_common::unwind::End;

/// No allocator's calls nest deeper.
const ALLOCATOR_DEPTH: usize = 24;

impl Stacks {
    fn inner_frames(&self, stack: StackId) -> impl Iterator<Item = Frame<'_>> {
        self.user_frames(stack).take(ALLOCATOR_DEPTH)
    }

    /// One entry point has called another, as musl's `calloc` calls `malloc`.
    pub fn is_nested_call(&self, stack: StackId) -> bool {
        self.inner_frames(stack).skip(1).any(|frame| frame.location.mark.is_entry_point())
    }

    pub fn is_in_allocator(&self, stack: StackId) -> bool {
        self.inner_frames(stack).any(|frame| frame.location.mark.is_allocator())
    }

    /// In `malloc` itself, and in nothing that it calls.
    pub fn is_in_fast_path(&self, stack: StackId) -> bool {
        self.frames(stack)
            .next()
            .is_some_and(|leaf| leaf.location.mark.probe() == Some(Probe::Malloc))
    }

    pub fn is_in_uprobe(&self, stack: StackId) -> bool {
        self.kernel_frames(stack).any(|frame| frame.location.mark == Mark::Uprobe)
    }

    /// A CPU sample that fell into one of our probes.
    pub fn is_probe_cost(&self, stack: StackId) -> bool {
        let leaf = self.frames(stack).next().map(|frame| frame.location.mark);
        self.is_in_uprobe(stack)
            || matches!(leaf, Some(Mark::AfterProbe(_)))
            || self.is_stray(stack)
    }

    /// It ran in no file's code, as on the page where the kernel single-steps.
    fn is_stray(&self, stack: StackId) -> bool {
        self.incomplete(stack) == End::UnknownCode.reason()
            && self.user_frames(stack).next().is_none()
    }

    /// A stack that was cut off has lost its root, so its nodes say nothing of its callers.
    pub fn is_too_deep(&self, stack: StackId) -> bool {
        self.incomplete(stack) == End::TooDeep.reason()
    }

    /// If an interrupt ran on top of the stack: its frames alone.
    pub fn interrupt_part(&mut self, stack: StackId) -> Option<StackId> {
        let kernel: Vec<Frame> = self.kernel_frames(stack).collect();
        let outermost = kernel.iter().rposition(|frame| frame.location.mark == Mark::Interrupt)?;
        let locations: Vec<_> = kernel[..=outermost].iter().rev().map(|frame| frame.id).collect();
        Some(self.extend(ROOT, locations, None))
    }

    /// The node of a node's caller.
    pub fn caller(&self, node: u32) -> u32 {
        self.nodes[node as usize].0
    }

    /// The stack as the probe at `entry` would have seen it, if that takes the place of `node`.
    fn as_probed(&mut self, stack: StackId, node: u32, entry: LocationId) -> StackId {
        self.extend(self.caller(node), [entry], self.stacks[stack.0 as usize].1)
    }

    /// If a CPU sample fell into a slow path: which, and the stack that its probe has.
    pub fn slow_path_part(&mut self, stack: StackId) -> Option<(Probe, StackId)> {
        let (probe, node, entry) =
            self.inner_frames(stack).find_map(|Frame { node, location, .. }| {
                Some((
                    location.mark.probe().filter(|probe| probe.is_slow_path())?,
                    node,
                    location.entry?,
                ))
            })?;
        Some((probe, self.as_probed(stack, node, entry)))
    }

    /// If a CPU sample fell into `free`: the stack that its probe has.
    pub fn release_part(&mut self, stack: StackId) -> Option<StackId> {
        let Frame { node, location, .. } =
            self.inner_frames(stack).filter(|frame| frame.location.mark.is_allocator()).last()?;
        let entry = location
            .entry
            .filter(|_| location.mark.probe().is_none_or(|probe| probe == Probe::Free))?;
        Some(self.as_probed(stack, node, entry))
    }

    /// If a CPU sample fell into `malloc` itself: the stack that its probe has.
    pub fn fast_path_part(&mut self, stack: StackId) -> Option<StackId> {
        let Frame { node, location, .. } =
            self.frames(stack).next().filter(|_| self.is_in_fast_path(stack))?;
        let entry = location.entry?;
        Some(self.as_probed(stack, node, entry))
    }

    /// The outer part of a stack, down to a node.
    pub fn up_to(&mut self, stack: StackId, node: u32) -> StackId {
        self.extend(node, [], self.stacks[stack.0 as usize].1)
    }

    /// The stack without its kernel frames.
    pub fn user_part(&mut self, stack: StackId) -> StackId {
        let node = self.user_frames(stack).next().map_or(ROOT, |frame| frame.node);
        self.up_to(stack, node)
    }

    /// Why `malloc_consolidate`, the stack's leaf, was called.
    pub fn trigger(&self, stack: StackId) -> Trigger {
        let caller = self.user_frames(stack).nth(1);
        caller.and_then(|frame| frame.location.trigger).unwrap_or(Trigger::Unknown)
    }
}
