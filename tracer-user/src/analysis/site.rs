//! Tables of sites: the functions that weight is charged to.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::interval::{Evidence, Interval};
use super::profile::heaviest_first;
use super::roles::Role;
use super::{Analysis, View};
use crate::capture::{Frame, FrameId, StackId};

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

struct Part {
    key: Option<FrameId>,
    stack: StackId,
    value: u64,
    lower_bound: bool,
}

impl<'a> Analysis<'a> {
    /// The heaviest `limit` sites of a view.
    pub fn sites(&self, view: View, limit: usize) -> Vec<Site<'a>> {
        self.sites_with_intervals(view, view, limit)
    }

    /// For a view of CPU samples, the application's functions that they fell in or under.
    pub fn callers(&self, view: View, limit: usize) -> Vec<Site<'a>> {
        self.sites_with_intervals(view, View::OffCpu, limit)
    }

    fn sites_with_intervals(&self, view: View, rule: View, limit: usize) -> Vec<Site<'a>> {
        let weights = self.samples(view).map(|(s, weight)| (s.stack, weight, s.lower_bound));
        let (mut sites, sampling) = (self.sites_of(rule, weights, limit), self.sampling(view));
        let mut evidence: FxHashMap<&str, Evidence> =
            sites.iter().map(|site| (site.name, Evidence::default())).collect();
        for (sample, weight) in self.samples(view) {
            if let Some(evidence) = evidence.get_mut(self.site(rule, sample.stack)) {
                sampling.add(evidence, sample, weight);
            }
        }
        sites
            .iter_mut()
            .for_each(|site| site.interval = Some(sampling.interval(&evidence[site.name])));
        sites
    }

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
