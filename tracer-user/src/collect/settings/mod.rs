//! Reads the settings of servers and allocators that remedies depend on, now and then and at the end.

use super::context::Context;
use super::schedule::{Schedule, timed};
use crate::process::memory::Live;
use crate::process::procfs;
use crate::programs::{self, Reader};
use std::collections::BTreeMap;

/// The gap after a reading is this many times its cost, so readings take 0.05% of one CPU at most.
const GAP_PER_COST: u64 = 2000;

pub fn read_if_due(schedule: &mut Schedule, now_ns: u64, cx: &mut Context) {
    if schedule.is_due(now_ns) {
        let ((), cost_ns) = timed(|| read(cx));
        *schedule = Schedule { last_ns: now_ns, gap_ns: GAP_PER_COST * cost_ns };
    }
}

pub fn read(cx: &mut Context) {
    for process in cx.tracker.live() {
        let Some(tid) = process.live_thread() else { continue };
        let mut settings = BTreeMap::new();
        if let Some((server, bias)) = cx.servers.of_process(process) {
            let reader = Reader { memory: Live::of(tid), bias };
            let values =
                server.settings.iter().map(|own| Some((own.name.into(), own.read(reader)?)));
            settings.extend(values.flatten());
            let is_loaded =
                |name: &&&str| process.binaries().any(|(_, file)| file.name() == **name);
            let plugins = server.plugins.iter().filter(is_loaded);
            settings.extend(plugins.map(|name| (name.to_string(), "loaded".into())));
        }
        if process.is_top {
            let environment = procfs::read(format!("/proc/{tid}/environ")).unwrap_or_default();
            settings
                .extend(programs::tuned_by(&environment).map(|name| (name.into(), "yes".into())));
        }
        // Those of a process that has just ended read as none, and the earlier ones must stay.
        if !settings.is_empty() {
            cx.out.set_settings(process, settings);
        }
    }
}
