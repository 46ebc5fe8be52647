//! The uprobes on the allocator and its slow paths: where they are, and when they must go.

pub mod hazards;
pub mod hits;
pub mod scope;

use super::context::Context;
use super::kernel::setup::Probes;
use super::output::Output;
use crate::binary::Consolidate;
use crate::capture::{Aspect, SlowPathStatus};
use crate::observation::Observation;
use crate::probes::{Maps, Order, Wanted};
use crate::process::{Changes, Module};
use crate::programs::CLibrary;
use itertools::Itertools;
use scope::Scoper;
use stalltrace_common::control::Probe;
use std::collections::BTreeSet;

pub struct AllocatorProbes {
    wanted: Wanted,
    scoper: Scoper,
    /// The probes that have a site somewhere.
    probed: BTreeSet<Probe>,
    /// No probe is armed any more.
    pub is_withdrawn: bool,
}

impl AllocatorProbes {
    pub fn new(mut scoper: Scoper, cx: &Context) -> AllocatorProbes {
        scoper.by_process = cx.probes.uprobes.as_ref().is_some_and(|uprobes| uprobes.are_links());
        let wanted =
            Wanted { returns: cx.options.lifetimes, for_windows: cx.options.budget.is_some() };
        AllocatorProbes { wanted, scoper, probed: BTreeSet::new(), is_withdrawn: false }
    }

    /// Defines a module's probes. True if some are new, and count allocations.
    pub fn add(&mut self, module: &Module, probes: &mut Probes) -> bool {
        let Probes { uprobes: Some(uprobes), programs, driver, .. } = probes else { return false };
        let added = uprobes.add(programs, module, self.wanted, driver.watchdog_pid());
        self.probed.extend(added.iter().map(|defined| defined.probe));
        let allocates = added.iter().any(|defined| defined.probe.allocates());
        if !added.is_empty() {
            driver.order(Order::Add(added));
        }
        allocates
    }

    /// Whether `malloc` is probed only in windows.
    pub fn has_windows(&self, maps: &Maps) -> bool {
        self.probed.contains(&Probe::Malloc) && !maps.control.is_steady(Probe::Malloc)
    }

    /// Has each allocation reported with its result, and each release with its block, or no longer.
    pub fn set_pairing(&self, pair: bool, cx: &mut Context) {
        let Probes { uprobes: Some(uprobes), programs, driver, .. } = &mut cx.probes else {
            return;
        };
        for module in cx.tracker.modules.all().iter().filter(|_| pair) {
            driver.order(Order::Add(uprobes.add_returns(programs, module, driver.watchdog_pid())));
        }
        // The order brings a window at once.
        cx.maps.control.set_report_calls(pair);
        driver.order(Order::SeekBlocks(pair));
        driver.settle();
    }

    /// Moves the probes to the processes that there are now.
    pub fn regroup(&mut self, changes: &Changes, is_recording: bool, cx: &mut Context) {
        let lost_host_thread = changes.regrouped && self.scoper.has_lost_host_thread(&cx.tracker);
        if lost_host_thread || (changes.forks > 0 && !self.scoper.host_wide) {
            cx.out.push(Observation::MissedCalls);
        }
        self.scoper.forks += changes.forks;
        if changes.regrouped || !is_recording {
            self.rescope(cx);
        }
    }

    /// Moves the probes off threads that they have slowed in the last `elapsed_ns`.
    pub fn review_scope(&mut self, elapsed_ns: u64, cx: &Context) {
        let switches = |tid| cx.maps.thread(tid).map_or(0, |thread| thread.switches);
        self.scoper.relieve(&cx.tracker, elapsed_ns, switches);
        self.rescope(cx);
    }

    fn rescope(&mut self, cx: &Context) {
        if let Some(scope) = self.scoper.rescope(&cx.tracker) {
            cx.probes.driver.order(Order::Scope(scope));
        }
    }

    /// Disarms all probes for good, if there is a reason.
    pub fn withdraw(&mut self, why: Option<String>, probes: &Probes, out: &mut Output) {
        if let Some(why) = why.filter(|_| !self.is_withdrawn && probes.uprobes.is_some()) {
            self.is_withdrawn = true;
            probes.driver.order(Order::Withdraw);
            out.blind(Aspect::Allocations, why);
        }
    }

    /// The driver checks too, but only at its ticks.
    pub fn check_debugger(&mut self, cx: &mut Context) {
        self.withdraw(cx.maps.control.debugged().map(hazards::debugged), &cx.probes, &mut cx.out);
    }

    /// Under `--exact` nothing is disarmed before the end anyway.
    pub fn check_real_time(&mut self, cx: &mut Context) {
        if cx.options.budget.is_some() && !self.is_withdrawn && cx.probes.uprobes.is_some() {
            self.withdraw(
                cx.tracker.targets().find_map(hazards::real_time),
                &cx.probes,
                &mut cx.out,
            );
        }
    }

    /// Takes the probes out of files that somebody is about to overwrite.
    pub fn release_doomed_files(&self, cx: &mut Context) {
        for file in cx.probes.uprobes.iter_mut().flat_map(|uprobes| uprobes.files.take_doomed()) {
            cx.probes.driver.order(Order::Forget(file.probes.clone()));
            cx.probes.driver.settle();
            let why = format!("{} is no longer probed, since it was opened for writing", file.path);
            cx.out.blind(Aspect::Allocations, why);
        }
    }

    /// How each slow path would stand if none of its calls had been seen, and why.
    pub fn slow_paths(&self, cx: &Context) -> Vec<(Probe, SlowPathStatus, Option<String>)> {
        use SlowPathStatus::{NotApplicable, NotFound, Sampled, Traced};
        let names: BTreeSet<&str> = cx.out.allocators().collect();
        let all = cx.tracker.modules.all().iter().filter_map(|module| module.binary()?.allocator());
        // Of several allocators, the one counts in which `malloc_consolidate` is best known.
        let ranked =
            all.filter(|own| names.contains(&*own.name)).map(|own| match &own.consolidate {
                Consolidate::Found { .. } if self.probed.contains(&Probe::Consolidate) => {
                    (0, Traced, None)
                }
                Consolidate::Found { .. } => (1, NotFound, Some("it could not be probed")),
                Consolidate::NotFound(why) => (2, NotFound, Some(why.as_str())),
                Consolidate::NotApplicable(why) => (3, NotApplicable, Some(why.as_str())),
            });
        let none = (4, NotApplicable, Some("no known allocator was found"));
        let (_, consolidate, why) = ranked.min_by_key(|(rank, ..)| *rank).unwrap_or(none);
        let has_trim = consolidate != NotApplicable
            || names.into_iter().map(CLibrary::of_allocator).contains(&Some(CLibrary::Glibc));
        let status = |probe| match (probe, self.probed.contains(&probe)) {
            (_, true) if self.is_withdrawn => {
                (probe, Sampled, Some("its probes were withdrawn".into()))
            }
            (Probe::Consolidate, _) => (probe, consolidate, why.map(str::to_owned)),
            (Probe::Trim, _) if !has_trim => (probe, NotApplicable, None),
            (_, true) => (probe, Traced, None),
            (_, false) => (probe, NotFound, None),
        };
        Probe::ALL.into_iter().filter(|probe| probe.is_slow_path()).map(status).collect()
    }
}
