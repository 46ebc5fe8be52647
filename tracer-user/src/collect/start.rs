//! From the options to probes that are loaded, and not yet armed.

use super::allocator::scope::Scoper;
use super::blind_spots;
use super::calls::Functions;
use super::context::Context;
use super::files::Files;
use super::host::resources;
use super::kernel::setup::{self, CPU_CLOCK, PAGE_FAULTS, Probes, SCHEDULER, UPROBES};
use super::options::Options;
use super::output::Output;
use super::servers::Servers;
use super::stacks::Stacks;
use super::statements::Statements;
use crate::observation::{Start, TracedCalls};
use crate::probes::{Events, KernelNames, kernel};
use crate::process::{Selector, Tracker};
use crate::sys;
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::rc::Rc;

pub fn load(
    options: Options,
    command_pid: Option<u32>,
) -> Result<(Context, Events, Scoper, Option<Functions>)> {
    kernel::check(options.allow_risky_kernel)?;
    kernel::check_proc()?;
    resources::be_fair();
    let mut tracker = Tracker::new(options.follow_children)?;
    // A watch outlives the restarts of its targets.
    if options.keep.is_some() && matches!(options.selector, Selector::Name(_)) {
        tracker.expect_namesakes();
    }
    tracker.adopt(&options.selector.resolve()?);
    if let (Selector::Command(words), Some(pid)) = (&options.selector, command_pid) {
        tracker.await_command(pid, words);
    }
    resources::check_descriptors()?;
    let capacity = setup::capacity(&options, &tracker);
    resources::check_memory(resources::memory_bytes(&capacity))?;
    let scoper = Scoper::new(&options, &tracker);
    let studied = Servers::study(&tracker, &options);
    let functions = options.calls.as_ref().map(|calls| Functions::find(&calls.patterns, &tracker));
    let functions = functions.transpose()?;
    let (mut probes, ring) = Probes::load(&options, capacity)?;
    let failures = probes.abilities.iter().filter_map(|ability| ability.blind_spot()).collect_vec();
    let whys = failures.iter().map(|(_, why)| why).join("; ");
    ensure!(failures.len() < probes.abilities.len(), "{whys}. See `stalltrace check`");
    let kernel_names = KernelNames::new(&mut probes.programs);
    let servers = Rc::new(studied());
    let mut cx = Context {
        options,
        start_ns: 0,
        end_ns: None,
        allocation_ns: sys::allocation_ns(),
        tracker,
        stacks: Stacks::new(kernel_names, servers.clone(), functions.is_some()),
        statements: Statements::default(),
        files: Files::default(),
        out: Output::new(servers.clone(), functions.is_none()),
        servers,
        maps: probes.programs.maps.clone(),
        probes,
    };
    for (aspect, why) in failures.into_iter().chain(blind_spots::of_host()) {
        cx.out.blind(aspect, why);
    }
    Ok((cx, ring, scoper, functions))
}

pub fn describe(cpus: usize, functions: Option<&Functions>, cx: &Context) -> Start {
    let Options { kinds, budget, lifetimes, timeline, without_tables, .. } = cx.options;
    Start {
        at_ns: cx.start_ns,
        unix_ns: sys::unix_ns(),
        tool_version: env!("CARGO_PKG_VERSION").to_owned(),
        cpus: cpus as u32,
        online_cpus: sys::online_cpu_count() as u32,
        without_tables,
        budget,
        keep_ns: cx.options.keep.map(|keep| keep.as_nanos() as u64),
        allocations: cx.probes.source(kinds.alloc, UPROBES),
        allocation_ns: cx.allocation_ns,
        page_faults: cx.probes.source(kinds.alloc, PAGE_FAULTS),
        waits: cx.probes.source(kinds.wait, SCHEDULER),
        cpu: cx.probes.source(kinds.cpu, CPU_CLOCK),
        lifetimes,
        timeline,
        calls: cx.options.calls.as_ref().zip(functions).map(|(options, functions)| TracedCalls {
            slower_than_ns: options.slower_than_ns,
            report_steps: options.report_steps,
            functions: functions.describe(),
        }),
    }
}
