//! The functions of `stalltrace calls`, and their probes.

mod pattern;

use super::context::Context;
use super::kernel::setup::Probes;
use crate::binary::{CallProbes, ElfAddress, ProbeSite};
use crate::observation::{Place, TracedFunction};
use crate::probes::Order;
use crate::process::{ModuleIndex, Tracker};
use anyhow::{Context as _, Result, ensure};
use stalltrace_common::control::Probe;
use std::collections::BTreeMap;

struct Function {
    name: String,
    probes: CallProbes,
}

pub struct Functions {
    armed: BTreeMap<(ModuleIndex, ElfAddress), Function>,
    /// The names of those that match, and cannot be probed safely.
    refused: Vec<String>,
}

impl Functions {
    pub fn find(patterns: &[String], tracker: &Tracker) -> Result<Functions> {
        let (modules, regions) = (&tracker.modules, tracker.live().flat_map(|p| p.space.regions()));
        let copies: Vec<_> = regions.filter(|region| region.is_copy).collect();
        let (mut armed, mut refused) = (BTreeMap::new(), Vec::new());
        for ((module, start), name) in pattern::find(patterns, modules.all())? {
            let is_moved = copies.iter().any(|copy| {
                copy.module.index == module && copy.contains(start.0.wrapping_add(copy.bias))
            });
            let binary = modules.get(module).binary().filter(|_| !is_moved);
            match binary.and_then(|binary| binary.call_probes(start)) {
                Some(probes) => armed.extend([((module, start), Function { name, probes })]),
                None => refused.push(name),
            }
        }
        ensure!(
            !armed.is_empty(),
            "{} has no safe place for a probe, or its code was moved to other pages. Trace its caller instead",
            refused.join(", ")
        );
        Ok(Functions { armed, refused })
    }

    pub fn describe(&self) -> Vec<TracedFunction> {
        let addresses = |sites: &[ProbeSite]| sites.iter().map(|site| site.address.0).collect();
        let describe =
            |((module, start), function): (&(ModuleIndex, ElfAddress), &Function)| TracedFunction {
                start: Place { module: module.0, address: start.0 },
                name: function.name.clone(),
                entry: function.probes.entry.address.0,
                returns: addresses(&function.probes.returns),
                tail_jumps: addresses(&function.probes.tail_jumps),
            };
        self.armed.iter().map(describe).collect()
    }

    /// Leaves probes on all the functions, except those that begin at `dropped`.
    pub fn arm(&mut self, dropped: &[Place], cx: &mut Context) -> Result<()> {
        for start in dropped {
            self.armed.remove(&(ModuleIndex(start.module), ElfAddress(start.address)));
        }
        let Probes { driver, uprobes, programs, .. } = &mut cx.probes;
        driver.order(Order::Remove(Probe::Function));
        let lacking = "calls cannot be traced without uprobes. See `stalltrace check`";
        let uprobes = uprobes.as_mut().context(lacking)?;
        let mut sites: BTreeMap<(ModuleIndex, bool), Vec<ProbeSite>> = BTreeMap::new();
        for ((module, _), function) in &self.armed {
            let CallProbes { entry, returns, tail_jumps } = &function.probes;
            sites.entry((*module, false)).or_default().push(entry.clone());
            for exit in returns.iter().chain(tail_jumps).filter(|exit| *exit != entry) {
                sites.entry((*module, true)).or_default().push(exit.clone());
            }
        }
        let mut defined = Vec::new();
        for ((module, exit), sites) in sites {
            let Some(binary) = cx.tracker.modules.get(module).binary() else { continue };
            let watchdog = driver.watchdog_pid();
            let probe = uprobes.define(programs, binary, Probe::Function, exit, &sites, watchdog);
            defined.push(probe.with_context(|| format!("cannot probe {}", binary.path()))?);
        }
        driver.order(Order::Add(defined));
        for name in self.refused.drain(..) {
            cx.out.warn(format!(
                "{name} is not traced: it has no safe place for a probe, or its code was moved to \
                 other pages"
            ));
        }
        Ok(())
    }
}
