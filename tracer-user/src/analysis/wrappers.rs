//! The program's own functions that allocate on behalf of their callers, as `xmalloc` does. No table can
//! list them, so they are told by their names and by how the capture's stacks pass through them.

use super::roles::{Role, bare};
use super::stacks::Stacks;
use super::{View, share};
use crate::capture::FrameId;
use rustc_hash::{FxHashMap, FxHashSet};

/// So many functions can lie between the allocator and the end of a wrapper.
pub(super) const DEPTH: usize = 4;
/// A function without a name needs this many callers, and to call a wrapper or have this share of the
/// stacks that allocate.
const NAMELESS_CALLERS: usize = 3;
const NAMELESS_SHARE: f64 = 0.5;
/// Callers that have this share of a function's calls would show some blocks that stay, if theirs did.
const INNOCENT_SHARE: f64 = 0.25;
/// Less than this share of a function's blocks that stay can be a few that only seem to.
const STRAY_SHARE: f64 = 0.02;

fn last_part(name: &str) -> String {
    bare(name).rsplit("::").next().unwrap_or(name).to_ascii_lowercase()
}

/// `sqlite3DbMallocRaw`, `alloc_root` and `xstrdup`, but not `allocate_rows`.
fn has_wrapper_name(name: &str) -> bool {
    let name = last_part(name);
    let mut after_alloc = name.match_indices("alloc").map(|(at, word)| &name[at + word.len()..]);
    after_alloc.any(|rest| !rest.starts_with("at"))
        || ["strdup", "strndup", "memdup"].iter().any(|word| name.contains(word))
}

impl Stacks<'_> {
    /// Whether a frame may be a part of a wrapper, by its name or its lack of one.
    pub(super) fn may_wrap(&self, frame: FrameId) -> bool {
        let has_name = || {
            self.wrapper_names.get_or_init(|| {
                self.capture.frames.iter().map(|own| has_wrapper_name(&own.name)).collect()
            })[frame.0 as usize]
        };
        self.role(frame) != Role::Application || has_name()
    }

    /// Each stack that allocates, as the namesakes of its functions from the allocator's caller outward.
    fn allocating_paths(&self) -> impl Iterator<Item = Vec<FrameId>> {
        self.capture.stacks.iter().zip(&self.allocator_depths).filter_map(|(stack, depth)| {
            let (outside, inside) = stack.frames.split_at((*depth)? as usize);
            let path = outside.iter().rev().take(DEPTH + 1).map(|frame| self.namesake(*frame));
            (!self.capture[inside[0]].name.contains("free")).then(|| path.collect())
        })
    }

    /// The wrappers that serve several callers, by their namesakes.
    pub(super) fn shared_wrappers(&self) -> FxHashSet<FrameId> {
        let (mut stacks, mut functions) =
            (0, FxHashMap::<FrameId, (u64, FxHashSet<FrameId>)>::default());
        // Those that call a function with a wrapper's name.
        let mut layers = FxHashSet::default();
        for path in self.allocating_paths() {
            stacks += 1;
            for (depth, pair) in
                path.windows(2).take_while(|pair| self.may_wrap(pair[0])).enumerate()
            {
                let is_named = |frame: &FrameId| self.role(*frame) == Role::Application;
                layers.extend(path[..depth].last().is_some_and(is_named).then_some(pair[0]));
                let (stacks, callers) = functions.entry(pair[0]).or_default();
                *stacks += 1;
                callers.insert(pair[1]);
            }
        }
        functions.retain(|frame, (own, callers)| match self.role(*frame) {
            // Sampling misses a rare second caller, so one more layer that names no purpose needs none.
            Role::Application => {
                callers.len() > 1
                    || (layers.contains(frame)
                        && last_part(&self.capture[*frame].name).ends_with("alloc"))
            }
            Role::Nameless => {
                callers.len() >= NAMELESS_CALLERS
                    && (layers.contains(frame) || share(*own, stacks) >= NAMELESS_SHARE)
            }
            _ => false,
        });
        functions.into_keys().collect()
    }

    /// The paths from a site outward whose blocks stay for some of their callers and not for others. Their
    /// last function only allocates for the one that keeps the blocks.
    pub(super) fn shared_paths(&self, view: View) -> FxHashSet<Vec<FrameId>> {
        let paths = |view| {
            self.rows(view).filter_map(|(sample, weight)| {
                let inner = &self.capture[sample.stack].frames
                    [..=self.site_depth(View::AllocCalls, sample.stack)?];
                let path = inner.iter().rev().take(DEPTH + 1).map(|frame| self.namesake(*frame));
                Some((path.collect::<Vec<_>>(), weight))
            })
        };
        let starts =
            |path: Vec<FrameId>| (1..=path.len()).map(move |length| path[..length].to_vec());
        let mut kept = FxHashMap::<_, u64>::default();
        for (path, weight) in paths(view) {
            starts(path).for_each(|start| *kept.entry(start).or_default() += weight);
        }
        let mut calls = FxHashMap::<_, [u64; 2]>::default();
        for (path, weight) in paths(View::AllocCalls) {
            for length in (1..path.len()).take_while(|length| kept.contains_key(&path[..*length])) {
                let [all, innocent] = calls.entry(path[..length].to_vec()).or_default();
                *all += weight;
                let own = kept.get(&path[..=length]).copied().unwrap_or(0);
                *innocent += weight * u64::from(share(own, kept[&path[..length]]) < STRAY_SHARE);
            }
        }
        calls.retain(|_, [all, innocent]| share(*innocent, *all) >= INNOCENT_SHARE);
        calls.into_keys().collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::{Analysis, View};
    use crate::capture::Table;
    use crate::capture::builder::Builder;

    /// The sites of the stacks in the view of calls, and of the first in that of the heap's growth.
    fn sites(stacks: &[&str]) -> (Vec<String>, String) {
        let mut builder = Builder::default();
        let samples: Vec<_> = stacks.iter().map(|stack| *builder.allocate(stack, 10, 8)).collect();
        builder.capture.tables.heap_growth =
            Some(Table { samples: samples[..1].into(), ..Table::default() });
        let analysis = Analysis::new(&builder.capture);
        let sites =
            samples.iter().map(|sample| analysis.site(View::AllocCalls, sample.stack).into());
        (sites.collect(), analysis.site(View::HeapGrowth, samples[0].stack).into())
    }

    #[test]
    fn a_site_lies_beyond_the_wrappers_that_callers_share() {
        let stacks = [
            "main;insert;dbMalloc;lib+0x10;malloc",
            "main;sort;dbMalloc;lib+0x10;malloc",
            "main;try_calloc;calloc",
        ];
        assert_eq!(sites(&stacks).0, ["insert", "sort", "try_calloc"]);
    }

    #[test]
    fn a_layer_is_passed_over_whether_or_not_its_rare_caller_was_sampled() {
        let stacks = [
            "main;sort;String::real_alloc;my_malloc;malloc",
            "main;sort;alloc_buffer;my_malloc;malloc",
            "main;login;String::real_alloc;my_malloc;malloc",
        ];
        assert_eq!(sites(&stacks).0, ["sort", "alloc_buffer", "login"]);
        assert_eq!(sites(&stacks[..2]).0, ["sort", "alloc_buffer"]);
    }

    #[test]
    fn a_nameless_function_that_nearly_all_calls_pass_is_one() {
        let stacks = ["a", "b", "c"].map(|own| format!("main;{own};lib+0x20;lib+0x10;malloc"));
        assert_eq!(sites(&stacks.each_ref().map(String::as_str)).0, ["a", "b", "c"]);
        assert_eq!(sites(&[&stacks[0], &stacks[1]]).0, ["lib+0x10"; 2]);
    }

    #[test]
    fn a_stray_block_does_not_make_every_caller_a_keeper() {
        let mut builder = Builder::default();
        let samples = [("login", 100_000), ("parse", 100)].map(|(caller, bytes)| {
            let mut sample = *builder.allocate(&format!("main;{caller};grab;malloc"), 10, 8);
            sample.value = bytes;
            sample
        });
        builder.capture.tables.heap_growth =
            Some(Table { samples: samples.into(), ..Table::default() });
        let analysis = Analysis::new(&builder.capture);
        assert_eq!(analysis.site(View::HeapGrowth, samples[0].stack), "login");
    }

    #[test]
    fn a_leak_is_charged_to_the_caller_whose_blocks_stay() {
        let (calls, growth) =
            sites(&["main;login;copy;grab;malloc", "main;parse;copy;grab;malloc"]);
        assert_eq!((calls, growth), (vec!["grab".to_owned(); 2], "login".to_owned()));
        assert_eq!(sites(&["main;serve;login;malloc", "main;serve;parse;malloc"]).1, "login");
    }
}
