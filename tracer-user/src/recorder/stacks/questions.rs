//! What a stack says about the event that it belongs to.

use super::{Location, Mark, Stacks, Visit};
use crate::binary::{Consolidate, ElfAddress, Role};
use crate::capture::{StackId, Trigger};
use crate::probes::timed_functions;
use crate::target::Modules;
use crate::target::memory::Place;
use stalltrace_common::control::Lane;
use stalltrace_common::unwind::End;

/// No allocator's calls nest deeper.
const ALLOCATOR_DEPTH: usize = 24;

impl Stacks {
    fn inner_frames(&self, stack: StackId) -> impl Iterator<Item = Visit<'_>> {
        self.user_frames(stack).take(ALLOCATOR_DEPTH)
    }

    /// One entry point has called another, as musl's `calloc` calls `malloc`.
    pub fn is_nested_call(&self, stack: StackId) -> bool {
        self.inner_frames(stack).skip(1).any(|frame| frame.mark.is_entry_point())
    }

    pub fn is_in_allocator(&self, stack: StackId) -> bool {
        self.inner_frames(stack).any(|frame| frame.mark.is_allocator())
    }

    pub fn is_in_uprobe(&self, stack: StackId) -> bool {
        self.frames(stack)
            .take_while(|f| f.place().is_none())
            .any(|frame| frame.mark == Mark::Uprobe)
    }

    /// A CPU sample that fell into one of our probes.
    pub fn is_probe_cost(&self, stack: StackId) -> bool {
        let leaf = self.frames(stack).next().map(|frame| frame.mark);
        self.is_in_uprobe(stack)
            || matches!(leaf, Some(Mark::AfterProbe(_)))
            || self.is_stray(stack)
    }

    /// It ran in no file's code, as on the page where the kernel single-steps.
    fn is_stray(&self, stack: StackId) -> bool {
        let reason = End::UnknownCode.reason();
        self.stacks[stack.0 as usize].1 == reason && self.user_frames(stack).next().is_none()
    }

    /// If an interrupt ran on top of the stack: its frames alone.
    pub fn interrupt_part(&mut self, stack: StackId, modules: &Modules) -> Option<StackId> {
        let kernel: Vec<Visit> =
            self.frames(stack).take_while(|frame| frame.place().is_none()).collect();
        let outermost = kernel.iter().rposition(|frame| frame.mark == Mark::Interrupt)?;
        let frames: Vec<Location> =
            kernel[..=outermost].iter().rev().map(|f| f.location.clone()).collect();
        Some(self.intern(frames, None, modules))
    }

    /// The stack as a probe at `place` would have seen it, if that takes the place of `node`.
    fn as_probed(&mut self, stack: StackId, node: u32, place: Place, modules: &Modules) -> StackId {
        let (caller, incomplete) = (self.nodes[node as usize].0, self.stacks[stack.0 as usize].1);
        self.extend(caller, [Location::User(place)], incomplete, modules)
    }

    /// If a CPU sample fell into a slow path: which, and the stack that its probe has.
    pub fn slow_path_part(&mut self, stack: StackId, modules: &Modules) -> Option<(Lane, StackId)> {
        let (lane, node, mut place) = self.inner_frames(stack).find_map(|frame| {
            Some((
                frame.mark.lane().filter(|lane| lane.is_slow_path())?,
                frame.node,
                frame.place()?,
            ))
        })?;
        let functions = timed_functions(modules.get(place.module).binary()?);
        place.address = functions.iter().find(|(own, _)| *own == lane)?.1.entry.address.0;
        Some((lane, self.as_probed(stack, node, place, modules)))
    }

    /// If a CPU sample fell into `free`: the stack that its probe has.
    pub fn release_part(&mut self, stack: StackId, modules: &Modules) -> Option<StackId> {
        let frame = self.inner_frames(stack).filter(|frame| frame.mark.is_allocator()).last()?;
        let (node, mut place) = (frame.node, frame.place()?);
        let binary = modules.get(place.module).binary()?;
        // `free` may have jumped there, and left no frame of its own.
        let name = binary.function_at(ElfAddress(place.address))?.name.unwrap_or_default();
        if frame.mark.lane() != Some(Lane::Free) && !name.starts_with("_int_free") {
            return None;
        }
        place.address =
            binary.allocator()?.entries.iter().find(|e| e.role == Role::Free)?.site.address.0;
        Some(self.as_probed(stack, node, place, modules))
    }

    /// Each user frame from the root on, with a number that stands for it and all its callers.
    /// `None` if there are none, or if the stack was cut off, so that those numbers mean nothing.
    pub fn sites(&self, stack: StackId) -> Option<Vec<(u32, Place)>> {
        let mut sites: Vec<_> =
            self.user_frames(stack).filter_map(|f| Some((f.node, f.place()?))).collect();
        sites.reverse();
        (!sites.is_empty() && !self.is_too_deep(stack)).then_some(sites)
    }

    pub fn is_incomplete(&self, stack: StackId) -> bool {
        self.stacks[stack.0 as usize].1.is_some()
    }

    fn is_too_deep(&self, stack: StackId) -> bool {
        self.stacks[stack.0 as usize].1 == End::TooDeep.reason()
    }

    /// The innermost user frame, and its caller's number as [`Stacks::sites`] gives it.
    pub fn leaf(&self, stack: StackId) -> Option<(Place, Option<u32>)> {
        let frame = self.user_frames(stack).next()?;
        Some((
            frame.place()?,
            (!self.is_too_deep(stack)).then(|| self.nodes[frame.node as usize].0),
        ))
    }

    /// The outer part of a stack, down to the frame with this number.
    pub fn up_to(&mut self, stack: StackId, node: u32, modules: &Modules) -> StackId {
        self.extend(node, [], self.stacks[stack.0 as usize].1, modules)
    }

    /// The stack without its kernel frames.
    pub fn user_part(&mut self, stack: StackId, modules: &Modules) -> StackId {
        let node = self.user_frames(stack).next().map_or(super::ROOT, |frame| frame.node);
        self.up_to(stack, node, modules)
    }

    /// Why `malloc_consolidate`, the stack's leaf, was called.
    pub fn trigger(&self, stack: StackId, modules: &Modules) -> Trigger {
        let by_call_site = || {
            let caller = self.user_frames(stack).nth(1)?.place()?;
            let Consolidate::Found { triggers, .. } =
                &modules.get(caller.module).binary()?.allocator()?.consolidate
            else {
                return None;
            };
            triggers
                .iter()
                .find(|(returns_to, _)| returns_to.0 == caller.address + 1)
                .map(|(_, t)| *t)
        };
        by_call_site().unwrap_or(Trigger::Unknown)
    }
}
