//! The application's functions in a stack, and what several stacks have in common.

use super::roles::Role;
use super::stacks::Stacks;
use super::{Code, View, heaviest, heaviest_first, share};
use crate::capture::{FrameId, Sample, StackId};

/// The share of the weight that a common path has.
const MOST: f64 = 0.7;

impl Stacks<'_> {
    /// Outermost first. Inlined functions are left out, so that a capture reads the same with and
    /// without debug information.
    pub(super) fn application_frames(&self, stack: StackId) -> impl Iterator<Item = FrameId> {
        let is_own = |frame: &FrameId| {
            matches!(self.role(*frame), Role::Application | Role::Nameless)
                && !self.capture[*frame].inlined
        };
        self.capture[stack].frames.iter().copied().filter(is_own)
    }

    /// The application's functions in a stack, as frames that are equal if their names are.
    pub fn functions(&self, stack: StackId) -> Vec<FrameId> {
        self.application_frames(stack).map(|frame| self.namesake(frame)).collect()
    }

    /// Whether a stack begins with all the functions of another.
    pub fn is_under(&self, stack: StackId, outer: StackId) -> bool {
        let mut own = self.application_frames(stack);
        self.application_frames(outer)
            .all(|frame| own.next().is_some_and(|own| self.namesake(own) == self.namesake(frame)))
    }

    /// The functions that most of the weight of some samples lies under, outermost first.
    pub fn common_path<'s>(&self, samples: impl Iterator<Item = &'s Sample>) -> Vec<FrameId> {
        let stacks = heaviest_first(samples.map(|sample| (sample.stack, sample.value)));
        let total: u64 = stacks.iter().map(|(_, value)| value).sum();
        let mut paths: Vec<_> =
            stacks.iter().map(|(stack, value)| (self.functions(*stack), *value)).collect();
        let mut path = Vec::new();
        loop {
            let next = heaviest_first(
                paths.iter().filter_map(|(own, value)| Some((*own.get(path.len())?, *value))),
            );
            let Some(&(frame, _)) = next.first().filter(|(_, value)| share(*value, total) >= MOST)
            else {
                return path;
            };
            paths.retain(|(own, _)| own.get(path.len()) == Some(&frame));
            path.push(frame);
        }
    }

    /// The innermost functions of a path, of those with names if there are any.
    pub fn code_of(&self, path: &[FrameId]) -> Code {
        let has_names = path.iter().any(|frame| self.is_named(*frame));
        let shown = path.iter().rev().filter(|frame| self.is_named(**frame) || !has_names).take(3);
        Code(shown.map(|frame| self.capture[*frame].name.clone()).collect())
    }

    /// What a wait is known by: its site, or the nearest function above that has a name. A stripped
    /// program waits for one thing in many functions that nobody can tell apart.
    pub(super) fn wait_site(&self, stack: StackId) -> Option<FrameId> {
        let site = self.site_key(View::OffCpu, stack)?;
        let named = self.application_frames(stack).filter(|frame| self.is_named(*frame));
        let above = named.last().filter(|_| !self.is_named(site));
        Some(above.map_or(site, |frame| self.namesake(frame)))
    }

    pub(super) fn is_named(&self, frame: FrameId) -> bool {
        self.capture[frame].named
    }

    /// Where most of some waits are.
    pub fn place_of<'s>(&self, samples: impl Iterator<Item = &'s Sample>) -> Option<Code> {
        let (stack, _) = heaviest(samples.map(|sample| (sample.stack, sample.value)))?;
        Some(self.code_at(stack)).filter(|code| !code.0.is_empty())
    }

    /// The innermost functions of a stack, with those that were inlined.
    pub fn code_at(&self, stack: StackId) -> Code {
        let frames = &self.capture[stack].frames;
        let above = &frames[..self.site_depth(View::OffCpu, stack).map_or(0, |depth| depth + 1)];
        let own = above
            .iter()
            .filter(|frame| matches!(self.role(**frame), Role::Application | Role::Nameless));
        self.code_of(&own.copied().collect::<Vec<_>>())
    }

    /// How many outer frames are of the same functions in both.
    pub(super) fn common(&self, a: &[FrameId], b: &[FrameId]) -> usize {
        a.iter().zip(b).take_while(|(a, b)| self.namesake(**a) == self.namesake(**b)).count()
    }
}
