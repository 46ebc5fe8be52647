//! Sites: the frame of a stack that its weight is charged to.

use rustc_hash::FxHashMap;

use super::profile::heaviest_first;
use super::roles::Role;
use super::{Analysis, View};
use crate::capture::{Frame, FrameId, Stack, StackId};

/// The site of a stack without frames.
const UNKNOWN: &str = "[unknown]";

/// A function, with the weight of all the stacks whose site it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Site<'a> {
    pub name: &'a str,
    pub value: u64,
    pub lower_bound: bool,
    /// Its frame in its heaviest stack, for file and line.
    pub frame: Option<&'a Frame>,
    /// Its nearest callers, innermost first, as far as most of its weight comes through them.
    pub callers: Vec<&'a str>,
    /// Heaviest first.
    pub stacks: Vec<(StackId, u64)>,
}

/// Where `stack` enters the allocator, within its innermost signal handler if it has one.
pub(super) fn allocator_depth(roles: &[Role], stack: &Stack) -> Option<u32> {
    let inward = stack.frames.iter().map(|frame| roles[frame.0 as usize]).enumerate().rev();
    let own = inward.take_while(|&(_, role)| role != Role::SignalReturn);
    own.filter(|&(_, role)| role == Role::Allocator).last().map(|(depth, _)| depth as u32)
}

impl<'a> Analysis<'a> {
    pub(super) fn role(&self, frame: FrameId) -> Role {
        self.roles[frame.0 as usize]
    }

    pub fn in_allocator(&self, stack: StackId) -> bool {
        self.allocator_depths[stack.0 as usize].is_some()
    }

    /// The index of the site among the stack's frames. `None` if it has none.
    pub fn site_depth(&self, view: View, stack: StackId) -> Option<usize> {
        let frames = &self.capture[stack].frames;
        let innermost = frames.len().checked_sub(1)?;
        let allocates = match view {
            View::Cpu | View::AllocTime => return Some(innermost),
            View::AllocCalls | View::AllocBytes | View::FreeCalls => true,
            View::Temporary | View::LiveBytes | View::SlowPath => true,
            _ => false,
        };
        let end = self.allocator_depths[stack.0 as usize].map_or(frames.len(), |at| at as usize);
        let outside = &frames[..end];
        // `fopen` is a site of allocations, but `read` is only the way into the kernel.
        let libc_counts = allocates.then_some(Role::Libc);
        let mut depths = (0..end).rev();
        let own = depths.find(|&depth| match self.role(outside[depth]) {
            Role::Application => !self.inside_wrapper(&outside[..=depth]),
            role => Some(role) == libc_counts,
        });
        // Without debug information, a thread's closure can vanish into a library frame.
        let is_library = |&frame: &FrameId| matches!(self.role(frame), Role::Library | Role::Libc);
        let library = || outside.iter().rposition(is_library);
        let own = own.filter(|&depth| depth > 1 || !is_library(&outside[depth]));
        Some(own.or_else(library).unwrap_or(innermost))
    }

    /// Whether the last frame is a nameless helper of a lock function of the same file.
    fn inside_wrapper(&self, frames: &[FrameId]) -> bool {
        let module = frames.last().and_then(|&frame| self.capture[frame].module);
        let nearby = frames.iter().rev().take(4);
        let mut nearby = nearby.take_while(|&&frame| self.capture[frame].module == module);
        let named = nearby.find(|&&frame| self.capture[frame].named);
        named.is_some_and(|&frame| self.role(frame) == Role::Wrapper)
    }

    /// The name of a stack's site.
    pub fn site(&self, view: View, stack: StackId) -> &'a str {
        self.site_frame(view, stack).map_or(UNKNOWN, |frame| &frame.name)
    }

    pub(super) fn site_frame(&self, view: View, stack: StackId) -> Option<&'a Frame> {
        let capture = self.capture;
        self.site_depth(view, stack).map(|depth| &capture[capture[stack].frames[depth]])
    }

    /// The heaviest `limit` sites of a view.
    pub fn sites(&self, view: View, limit: usize) -> Vec<Site<'a>> {
        let stacks = self.stacks(view).into_iter();
        self.sites_of(view, stacks.map(|s| (s.stack, s.value, s.lower_bound)), limit)
    }

    /// For a view of CPU samples, the application's functions that they fell in or under.
    pub fn callers(&self, view: View, limit: usize) -> Vec<Site<'a>> {
        let stacks = self.stacks(view).into_iter();
        self.sites_of(View::OffCpu, stacks.map(|s| (s.stack, s.value, s.lower_bound)), limit)
    }

    /// The heaviest `limit` sites of stacks that come heaviest first, by the rule of `view`.
    pub fn sites_of(
        &self,
        view: View,
        stacks: impl IntoIterator<Item = (StackId, u64, bool)>,
        limit: usize,
    ) -> Vec<Site<'a>> {
        let mut by_name = FxHashMap::<&str, Site>::default();
        for (stack, value, lower_bound) in stacks {
            let frame = self.site_frame(view, stack);
            let name = frame.map_or(UNKNOWN, |frame| &frame.name);
            let site = by_name.entry(name).or_insert_with(|| {
                let (callers, stacks) = Default::default();
                Site { name, value: 0, lower_bound, frame, callers, stacks }
            });
            site.value += value;
            site.lower_bound |= lower_bound;
            site.stacks.push((stack, value));
        }
        let mut sites: Vec<_> = by_name.into_values().collect();
        sites.sort_unstable_by(|a, b| b.value.cmp(&a.value).then(a.name.cmp(b.name)));
        sites.truncate(limit);
        for site in &mut sites {
            site.callers = self.main_callers(view, site);
        }
        sites
    }

    /// Follows the heaviest caller outward. The first is always taken, so that a wrapper such as
    /// `my_malloc` never stands alone.
    fn main_callers(&self, view: View, site: &Site) -> Vec<&'a str> {
        const MAX_CALLERS: usize = 3;
        let capture = self.capture;
        let shown = |frame: &&FrameId| match self.role(**frame) {
            Role::Application => true,
            Role::Allocator => matches!(view, View::Cpu | View::AllocTime),
            _ => false,
        };
        let mut paths: Vec<_> = (site.stacks.iter())
            .map(|&(stack, value)| {
                let above = &capture[stack].frames[..self.site_depth(view, stack).unwrap_or(0)];
                (above.iter().rev().filter(shown).map(|&f| self.namesake(f)).peekable(), value)
            })
            .collect();
        let mut callers = Vec::new();
        while callers.len() < MAX_CALLERS {
            let next = paths.iter_mut().filter_map(|(path, value)| Some((*path.peek()?, *value)));
            let Some(&(caller, value)) = heaviest_first(next).first() else { break };
            let name = capture[caller].name.as_str();
            if name == "_start" || (!callers.is_empty() && value < site.value / 2) {
                break;
            }
            callers.push(name);
            paths.retain_mut(|(path, _)| path.next() == Some(caller));
        }
        callers
    }

    /// For each site, its allocations by size class (see `SizeCount`), smallest first.
    pub fn sizes(&self) -> FxHashMap<&'a str, Vec<(u8, u64)>> {
        let mut sizes = FxHashMap::<&str, Vec<(u8, u64)>>::default();
        for size in self.capture.sizes.iter().filter(|size| size.calls > 0) {
            let classes = sizes.entry(self.site(View::AllocCalls, size.stack)).or_default();
            match classes.binary_search_by_key(&size.bucket, |&(bucket, _)| bucket) {
                Ok(at) => classes[at].1 += size.calls,
                Err(at) => classes.insert(at, (size.bucket, size.calls)),
            }
        }
        sizes
    }
}
