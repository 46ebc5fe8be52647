//! Which frame of a stack its weight is charged to. `docs/views.md` states the rules.

use super::View;
use super::roles::Role;
use super::stacks::{Charge, Stacks};
use super::wrappers::DEPTH;
use crate::capture::{Frame, FrameId, Stack, StackId};
use crate::programs::is_listed;
use rustc_hash::FxHashSet;

/// The site of a stack without frames.
const UNKNOWN: &str = "[unknown]";
const KERNEL_RELEASES: &[&str] = &["up_read", "up_write", "up", "*mutex_unlock*", "rwsem_wake*"];

#[derive(Clone, Copy, PartialEq)]
enum Rule {
    Innermost,
    /// `fopen` is a site of allocations...
    Allocating,
    /// ...but `read` is only the way into the kernel.
    Application,
    /// Of those that allocate, the one that keeps the blocks.
    Keeping,
}

impl<'a> Stacks<'a> {
    /// The allocator's entry point that a stack is in, such as `mallinfo2`.
    pub(super) fn allocator_call(&self, stack: StackId) -> Option<&'a str> {
        let capture = self.capture;
        let frame = capture[stack].frames[self.allocator_depths[stack.0 as usize]? as usize];
        Some(super::roles::bare(&capture[frame].name).trim_start_matches("libc_"))
    }

    /// The index of the site among the stack's frames. `None` if it has none.
    pub fn site_depth(&self, view: View, stack: StackId) -> Option<usize> {
        self.charge(view, stack).map(|charge| charge.depth as usize)
    }

    /// The name of a stack's site.
    pub fn site(&self, view: View, stack: StackId) -> &'a str {
        self.site_name(self.site_key(view, stack))
    }

    /// Equal for stacks whose sites have the same name, and cheaper to compare.
    pub(super) fn site_key(&self, view: View, stack: StackId) -> Option<FrameId> {
        self.charge(view, stack).map(|charge| charge.namesake)
    }

    pub(super) fn site_name(&self, key: Option<FrameId>) -> &'a str {
        let capture = self.capture;
        key.map_or(UNKNOWN, |frame| &capture[frame].name)
    }

    pub(super) fn site_frame(&self, view: View, stack: StackId) -> Option<&'a Frame> {
        let capture = self.capture;
        self.site_depth(view, stack).map(|depth| &capture[capture[stack].frames[depth]])
    }

    /// Worked out for all stacks at once, since only a pass in their order stays in the caches.
    fn charge(&self, view: View, stack: StackId) -> Option<Charge> {
        let rule = match view {
            View::Cpu | View::AllocTime => Rule::Innermost,
            View::AllocCalls | View::AllocBytes | View::FreeCalls => Rule::Allocating,
            View::Temporary | View::LiveBytes | View::SlowPath => Rule::Allocating,
            View::HeapGrowth => Rule::Keeping,
            _ => Rule::Application,
        };
        let all = || {
            let allocates = matches!(rule, Rule::Allocating | Rule::Keeping);
            let wrappers = if allocates { self.shared_wrappers() } else { Default::default() };
            let shared =
                if rule == Rule::Keeping { self.shared_paths(view) } else { Default::default() };
            let charge = |(Stack { frames, .. }, &allocator_depth): (&Stack, &Option<u32>)| {
                let mut depth = self.find_site(rule, frames, allocator_depth)?;
                if allocates && allocator_depth.is_some() {
                    depth = self.beyond_wrappers(frames, depth, &wrappers);
                }
                depth = self.beyond_shared_paths(frames, depth, &shared).unwrap_or(depth);
                Some(Charge { depth: depth as u32, namesake: self.namesake(frames[depth]) })
            };
            self.capture.stacks.iter().zip(&self.allocator_depths).map(charge).collect()
        };
        self.charges[rule as usize].get_or_init(all)[stack.0 as usize]
    }

    /// The next site of an allocation, from the frame at `depth` outward.
    fn beyond(&self, frames: &[FrameId], depth: usize) -> Option<usize> {
        self.find_site(Rule::Allocating, frames, Some(depth as u32)).filter(|own| *own < depth)
    }

    fn beyond_wrappers(
        &self,
        frames: &[FrameId],
        depth: usize,
        wrappers: &FxHashSet<FrameId>,
    ) -> usize {
        let next = |depth: &usize| self.beyond(frames, self.wrapper(&frames[..=*depth], wrappers)?);
        std::iter::successors(Some(depth), next).last().unwrap_or(depth)
    }

    fn beyond_shared_paths(
        &self,
        frames: &[FrameId],
        depth: usize,
        shared: &FxHashSet<Vec<FrameId>>,
    ) -> Option<usize> {
        let is_shared = |end: &usize| {
            let path = frames[*end..=depth].iter().rev().map(|frame| self.namesake(*frame));
            !shared.is_empty() && shared.contains(&path.collect::<Vec<_>>())
        };
        self.beyond(frames, (depth.saturating_sub(DEPTH)..=depth).find(is_shared)?)
    }

    /// The depth of the wrapper that the last frame is, or is a part of.
    fn wrapper(&self, frames: &[FrameId], wrappers: &FxHashSet<FrameId>) -> Option<usize> {
        let is_wrapper = |depth: &usize| wrappers.contains(&self.namesake(frames[*depth]));
        let near = (0..frames.len()).rev().take(if wrappers.is_empty() { 0 } else { DEPTH });
        near.take_while(|depth| self.may_wrap(frames[*depth])).find(is_wrapper)
    }

    fn find_site(
        &self,
        rule: Rule,
        frames: &[FrameId],
        allocator_depth: Option<u32>,
    ) -> Option<usize> {
        let innermost = frames.len().checked_sub(1)?;
        if rule == Rule::Innermost {
            return Some(innermost);
        }
        let outside = &frames[..allocator_depth.map_or(frames.len(), |depth| depth as usize)];
        let own = (0..outside.len()).rev().find(|&depth| match self.role(outside[depth]) {
            Role::Application => true,
            Role::Nameless => !self.inside_wrapper(&outside[..=depth]),
            Role::Libc => rule != Rule::Application,
            _ => false,
        });
        // Without debug information, a thread's closure can vanish into a library frame.
        let is_library = |&frame: &FrameId| matches!(self.role(frame), Role::Library | Role::Libc);
        // Of a process that was seen only in the kernel, the function that released its lock.
        let releaser = || {
            let release =
                frames.iter().position(|own| is_listed(KERNEL_RELEASES, &self.capture[*own].name));
            release?.checked_sub(1)
        };
        own.or_else(|| outside.iter().rposition(is_library)).or_else(releaser).or(Some(innermost))
    }

    /// Whether the last frame is a nameless helper of a lock function of the same file.
    fn inside_wrapper(&self, frames: &[FrameId]) -> bool {
        let mut nearby = frames.iter().rev().take(4);
        let named = nearby.find(|&&frame| self.role(frame) != Role::Nameless);
        named.zip(frames.last()).is_some_and(|(&named, &last)| {
            self.role(named) == Role::Wrapper
                && self.capture[named].module == self.capture[last].module
        })
    }
}
