//! Tables of sites: the functions that weight is charged to.

use super::roles::Role;
use super::stacks::Stacks;
use super::{Interval, View, heaviest_first};
use crate::capture::{Frame, FrameId, Sample, StackId};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// A function, with the weight of all the stacks whose site it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Site<'a> {
    pub name: &'a str,
    pub value: u64,
    pub lower_bound: bool,
    /// Only the sites of a whole view have one.
    pub interval: Option<Interval>,
    /// Its frame in its heaviest stack, for file and line.
    pub frame: Option<&'a Frame>,
    /// Its nearest named callers, innermost first, as far as most of its weight comes through them.
    pub callers: Vec<&'a str>,
}

/// A function and its callers, innermost first. The names are the target's, unescaped.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Code(pub Vec<String>);

impl Code {
    pub fn is_in(&self, function: &str) -> bool {
        self.0.first().is_some_and(|own| own == function)
    }
}

impl From<&Site<'_>> for Code {
    fn from(site: &Site) -> Code {
        let names = [&site.name].into_iter().chain(&site.callers).filter(|_| site.frame.is_some());
        Code(names.map(|name| (*name).into()).collect())
    }
}

struct Part {
    key: Option<FrameId>,
    stack: StackId,
    value: u64,
    lower_bound: bool,
}

impl<'a> Stacks<'a> {
    /// The heaviest `limit` sites, by the rule of `view`, of weights that may be lower bounds.
    pub fn sites_of(
        &self,
        view: View,
        stacks: impl IntoIterator<Item = (StackId, u64, bool)>,
        limit: usize,
    ) -> Vec<Site<'a>> {
        let part = |(stack, value, lower_bound)| Part {
            key: self.site_key(view, stack),
            stack,
            value,
            lower_bound,
        };
        let mut parts: Vec<Part> = stacks.into_iter().map(part).collect();
        parts.sort_unstable_by_key(|part| part.key);
        let by_site = parts.chunk_by(|a, b| a.key == b.key);
        let mut sums: Vec<(u64, &[Part])> =
            by_site.map(|parts| (parts.iter().map(|part| part.value).sum(), parts)).collect();
        sums.sort_by_key(|&(value, _)| Reverse(value));
        let site = |(value, parts): (u64, &[Part])| {
            let heaviest = parts.iter().max_by_key(|part| (part.value, part.stack));
            Site {
                name: self.site_name(parts[0].key),
                value,
                lower_bound: parts.iter().any(|part| part.lower_bound),
                interval: None,
                frame: heaviest.and_then(|part| self.site_frame(view, part.stack)),
                callers: self.main_callers(view, parts, value),
            }
        };
        sums.into_iter().take(limit).map(site).collect()
    }

    /// The function that most of the time of some samples lies in or under, if any has a stack.
    pub(super) fn main_site<'s>(
        &self,
        samples: impl Iterator<Item = &'s Sample>,
    ) -> Option<Site<'a>> {
        self.heaviest_site(View::OffCpu, samples.map(|sample| (sample.stack, sample.value)))
    }

    /// The same for weights on stacks, by the rule of `view`.
    pub(super) fn heaviest_site(
        &self,
        view: View,
        stacks: impl IntoIterator<Item = (StackId, u64)>,
    ) -> Option<Site<'a>> {
        let known = stacks.into_iter().filter(|(stack, _)| !self.capture[*stack].frames.is_empty());
        self.sites_of(view, known.map(|(stack, value)| (stack, value, false)), 1).pop()
    }

    /// Follows the heaviest caller outward. The first is always taken, so that a wrapper such as
    /// `my_malloc` never stands alone.
    fn main_callers(&self, view: View, parts: &[Part], total: u64) -> Vec<&'a str> {
        const MAX_CALLERS: usize = 3;
        let capture = self.capture;
        let shown = |frame: FrameId, has_names: bool| match self.role(frame) {
            Role::Application => true,
            // A named function further out tells more than the nameless ones on the way there.
            Role::Nameless => !has_names,
            Role::Allocator => matches!(view, View::Cpu | View::AllocTime),
            _ => false,
        };
        let mut paths: Vec<_> = (parts.iter())
            .map(|&Part { stack, value, .. }| {
                let above = &capture[stack].frames[..self.site_depth(view, stack).unwrap_or(0)];
                let has_names = above.iter().any(|&frame| self.role(frame) == Role::Application);
                let path = above.iter().rev().filter(move |&&frame| shown(frame, has_names));
                (path.map(|&frame| self.namesake(frame)).peekable(), value)
            })
            .collect();
        let mut callers = Vec::new();
        while callers.len() < MAX_CALLERS {
            let next = paths.iter_mut().filter_map(|(path, value)| Some((*path.peek()?, *value)));
            let Some(&(caller, value)) = heaviest_first(next).first() else { break };
            let name = capture[caller].name.as_str();
            if !callers.is_empty() && value < total / 2 {
                break;
            }
            callers.push(name);
            paths.retain_mut(|(path, _)| path.next() == Some(caller));
        }
        callers
    }

    /// For each site, its allocations by size class (see `SizeCount`), smallest first.
    pub fn sizes(&self) -> FxHashMap<&'a str, Vec<(u8, u64)>> {
        let counts = self.capture.sizes.iter().filter(|size| size.calls > 0);
        let mut counts: Vec<_> = counts
            .map(|size| (self.site_key(View::AllocCalls, size.stack), size.bucket, size.calls))
            .collect();
        counts.sort_unstable_by_key(|&(key, bucket, _)| (key, bucket));
        let classes = |of_site: &[(Option<FrameId>, u8, u64)]| {
            let classes = of_site.chunk_by(|a, b| a.1 == b.1);
            let sums = classes.map(|class| (class[0].1, class.iter().map(|count| count.2).sum()));
            (self.site_name(of_site[0].0), sums.collect())
        };
        counts.chunk_by(|a, b| a.0 == b.0).map(classes).collect()
    }
}
