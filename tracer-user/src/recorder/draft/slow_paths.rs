//! The slow paths of a draft: each one's status, and the causes of `malloc_consolidate`.

use crate::binary::Consolidate;
use crate::capture::{Cause, SlowPath, SlowPathId, SlowPathStatus, Table, TriggerCount};
use crate::recorder::allocator::PATHS;
use crate::recorder::session::Session;
use rustc_hash::FxHashSet;
use stalltrace_common::control::Lane;
use std::collections::BTreeMap;

impl Session {
    /// How `malloc_consolidate` stands in the allocators that the targets use.
    fn consolidate_status(&self) -> (SlowPathStatus, Option<String>) {
        let used: FxHashSet<_> =
            self.collector.roster.processes.iter().filter_map(|p| p.allocator.as_ref()).collect();
        let all =
            self.tracker.modules.all().iter().filter_map(|module| module.binary()?.allocator());
        let statuses =
            all.filter(|allocator| used.contains(&allocator.name)).map(|a| match &a.consolidate {
                Consolidate::Found { .. } if self.follower.probed.contains(&Lane::Consolidate) => {
                    (0, SlowPathStatus::Traced, None)
                }
                Consolidate::Found { .. } => {
                    (1, SlowPathStatus::NotFound, Some("it could not be probed".to_owned()))
                }
                Consolidate::NotFound(why) => (2, SlowPathStatus::NotFound, Some(why.clone())),
                Consolidate::NotApplicable(why) => {
                    (3, SlowPathStatus::NotApplicable, Some(why.clone()))
                }
            });
        let none = (SlowPathStatus::NotApplicable, Some("no known allocator was found".to_owned()));
        statuses.min_by_key(|(rank, ..)| *rank).map_or(none, |(_, status, why)| (status, why))
    }

    pub(super) fn slow_paths(&self, table: &Table) -> Vec<SlowPath> {
        let (collector, modules) = (&self.collector, &self.tracker.modules);
        let consolidate = self.consolidate_status();
        let mut paths = collector.allocator.slow_paths.list(|lane| match lane {
            Lane::Consolidate => consolidate.clone(),
            Lane::Trim if consolidate.0 == SlowPathStatus::NotApplicable && !self.uses_glibc() => {
                (SlowPathStatus::NotApplicable, None)
            }
            _ if self.follower.probed.contains(&lane) => (SlowPathStatus::Traced, None),
            _ => (SlowPathStatus::NotFound, None),
        });
        let id = PATHS.iter().position(|(lane, _)| *lane == Lane::Consolidate).unwrap_or(0);
        let (mut triggers, mut processes) = (BTreeMap::new(), FxHashSet::default());
        for sample in table
            .samples
            .iter()
            .filter(|sample| sample.cause == Cause::SlowPath(SlowPathId(id as u32)))
        {
            let trigger = collector.stacks.trigger(sample.stack, modules);
            let sum =
                triggers.entry(trigger).or_insert(TriggerCount { trigger, calls: 0, total_ns: 0 });
            (sum.calls, sum.total_ns) = (sum.calls + sample.count, sum.total_ns + sample.value);
            processes.insert(collector.roster.process_of(sample.thread));
        }
        let path = &mut paths[id];
        if !processes.is_empty() {
            let consolidates = |thread| processes.contains(&collector.roster.process_of(thread));
            (path.freed_by, path.note) =
                collector.allocator.fastbins.freed_by(path.max_ns, consolidates);
            path.triggers = triggers.into_values().collect();
            path.triggers.sort_by_key(|count| std::cmp::Reverse((count.total_ns, count.calls)));
        }
        paths
    }

    fn uses_glibc(&self) -> bool {
        self.collector
            .roster
            .processes
            .iter()
            .flat_map(|p| &p.allocator)
            .any(|name| name.starts_with("glibc"))
    }
}
