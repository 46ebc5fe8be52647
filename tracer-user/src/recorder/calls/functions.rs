//! The traced functions: their probes, and what each has cost.

use super::pattern;
use crate::binary::{CallProbes, ElfAddress, ProbeSite};
use crate::probes::Order;
use crate::recorder::setup::Probes;
use crate::target::memory::Place;
use crate::target::{ModuleIndex, Modules};
use anyhow::{Context, Result, ensure};
use stalltrace_common::control::Lane;
use std::collections::BTreeMap;

/// A function may spend this long's budget at once, so that a short burst is seen whole.
const SAVED_NS: f64 = 10e9;

pub struct Function {
    pub name: String,
    pub probes: CallProbes,
    recent_cost_ns: f64,
}

pub struct Functions {
    armed: BTreeMap<(ModuleIndex, ElfAddress), Function>,
    budget: f64,
    credit_ns: f64,
    accounted_ns: u64,
}

impl Functions {
    /// Also gives the names of those that match and cannot be probed safely.
    pub fn find(
        patterns: &[String],
        modules: &Modules,
        budget: Option<f64>,
    ) -> Result<(Functions, Vec<String>)> {
        let (mut armed, mut refused) = (BTreeMap::new(), Vec::new());
        for ((module, start), name) in pattern::find(patterns, modules.all())? {
            match modules.get(module).binary().and_then(|binary| binary.call_probes(start)) {
                Some(probes) => armed
                    .extend([((module, start), Function { name, probes, recent_cost_ns: 0.0 })]),
                None => refused.push(name),
            }
        }
        ensure!(
            !armed.is_empty(),
            "{} has no safe place for a probe. Trace its caller instead",
            refused.join(", ")
        );
        let budget = budget.unwrap_or(f64::INFINITY);
        Ok((Functions { armed, budget, credit_ns: budget * SAVED_NS, accounted_ns: 0 }, refused))
    }

    pub fn at(&mut self, place: Place, modules: &Modules) -> Option<&mut Function> {
        self.armed
            .range((place.module, ElfAddress(0))..)
            .next()
            .filter(|((module, _), _)| *module == place.module)?;
        let start =
            modules.get(place.module).binary()?.function_at(ElfAddress(place.address))?.start;
        self.armed.get_mut(&(place.module, start))
    }

    /// Replaces the lane's probes by those of the functions that are still traced.
    pub fn arm(&self, probes: &mut Probes, modules: &Modules) -> Result<()> {
        probes.driver.order(Order::Remove(Lane::Function));
        let uprobes = probes
            .uprobes
            .as_mut()
            .context("calls cannot be traced without uprobes. See `stalltrace check`")?;
        let mut sites: BTreeMap<(ModuleIndex, bool), Vec<ProbeSite>> = BTreeMap::new();
        for ((module, _), Function { probes: CallProbes { entry, returns, tail_jumps }, .. }) in
            &self.armed
        {
            sites.entry((*module, false)).or_default().push(entry.clone());
            for exit in returns.iter().chain(tail_jumps).filter(|exit| *exit != entry) {
                sites.entry((*module, true)).or_default().push(exit.clone());
            }
        }
        let mut defined = Vec::new();
        for ((module, exit), sites) in sites {
            let Some(binary) = modules.get(module).binary() else { continue };
            let probe = uprobes.define(
                &mut probes.programs,
                binary,
                Lane::Function,
                exit,
                &sites,
                probes.driver.warden_pid(),
            );
            defined.push(probe.with_context(|| format!("cannot probe {}", binary.path()))?);
        }
        probes.driver.order(Order::Add(defined));
        Ok(())
    }

    pub fn charge(&mut self, place: Place, modules: &Modules, cost_ns: f64) {
        self.credit_ns -= cost_ns;
        self.at(place, modules).into_iter().for_each(|function| function.recent_cost_ns += cost_ns);
    }

    /// If they have broken the budget: takes out the costliest, until the rest fit, and names them.
    pub fn drop_costly(&mut self, now_ns: u64) -> Vec<String> {
        let elapsed_ns =
            now_ns.saturating_sub(std::mem::replace(&mut self.accounted_ns, now_ns)) as f64;
        let most_ns = self.budget * SAVED_NS;
        self.credit_ns = (self.credit_ns + self.budget * elapsed_ns.max(1.0)).min(most_ns);
        let mut dropped = Vec::new();
        if self.credit_ns < 0.0 {
            let worst_ns =
                self.armed.values().map(|function| function.recent_cost_ns).fold(0.0, f64::max);
            let costly =
                self.armed.extract_if(.., |_, function| function.recent_cost_ns >= worst_ns / 2.0);
            dropped.extend(costly.map(|(_, function)| function.name));
            self.credit_ns = most_ns / 4.0;
        }
        let kept = (1.0 - elapsed_ns / SAVED_NS).max(0.0);
        self.armed.values_mut().for_each(|function| function.recent_cost_ns *= kept);
        dropped
    }
}
