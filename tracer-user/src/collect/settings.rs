//! Reads the settings of servers and allocators that remedies depend on, now and then and at the end.

use super::Collector;
use crate::process::memory::Live;
use crate::process::procfs;
use crate::programs::{self, Reader};
use crate::sys;
use std::collections::BTreeMap;

const SHORTEST_GAP_NS: u64 = 2_000_000_000;
/// The gap after a reading is this many times its cost, so readings take 0.05% of one CPU at most.
const GAP_PER_COST: u64 = 2000;

impl Collector {
    pub(super) fn read_settings_if_due(&mut self, now_ns: u64) {
        if now_ns >= self.settings_due_ns {
            let began_ns = sys::thread_cpu_ns();
            self.read_settings();
            let gap_ns = GAP_PER_COST * (sys::thread_cpu_ns() - began_ns);
            self.settings_due_ns = now_ns + gap_ns.max(SHORTEST_GAP_NS);
        }
    }

    pub(super) fn read_settings(&mut self) {
        let translator = &mut self.translator;
        for process in self.tracker.live() {
            let Some(tid) = process.live_thread() else { continue };
            let mut settings = BTreeMap::new();
            if let Some((server, bias)) = translator.servers.of_process(process) {
                let reader = Reader { memory: Live::of(tid), bias };
                let values = server
                    .settings
                    .iter()
                    .filter_map(|own| Some((own.name.into(), own.read(reader)?)));
                let is_loaded =
                    |name: &&&str| process.binaries().any(|(_, file)| file.name() == **name);
                let plugins = server.plugins.iter().filter(is_loaded);
                settings
                    .extend(values.chain(plugins.map(|name| (name.to_string(), "loaded".into()))));
            }
            let environment =
                process.is_top.then(|| procfs::read(format!("/proc/{tid}/environ"))).flatten();
            let tunings = programs::tuned_by(environment.as_deref().unwrap_or_default());
            settings.extend(tunings.map(|name| (name.into(), "yes".into())));
            translator.threads.set_settings(
                process,
                settings,
                &mut translator.servers,
                &mut translator.out,
            );
        }
    }
}
