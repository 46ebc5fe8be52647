//! The scheduler's hooks, which can come and go, and the census that stands in for them.

use super::meter::hooks_ns;
use super::{Maps, Programs};
use crate::budget::{Hooked, TrapCosts};
use crate::sys::{self, link, link::Attachment, link::TaskIterator};
use anyhow::{Context, Result};
use stalltrace_common::control::Work;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// A program for a tracepoint.
pub struct Hook {
    program: OwnedFd,
    link: Option<OwnedFd>,
}

impl Hook {
    pub fn load(programs: &mut Programs, name: &str, tracepoint: &str) -> Result<Hook> {
        let id = programs.types.id(&format!("btf_trace_{tracepoint}"))?;
        Ok(Hook { program: programs.owned(name, Attachment::TypedTracepoint(id))?, link: None })
    }

    /// Attaching soon after a detach may wait for a grace period, some tens of milliseconds.
    pub fn set_attached(&mut self, attached: bool) -> Result<()> {
        if attached != self.link.is_some() {
            let link =
                attached.then(|| link::to_tracepoint(self.program.as_fd(), None)).transpose();
            self.link = link.context("cannot attach to the scheduler's tracepoint")?;
        }
        Ok(())
    }
}

struct Census {
    program: OwnedFd,
    /// With the one process that it was asked to keep to.
    iterator: (TaskIterator, Option<u32>),
}

pub struct Hooks {
    maps: Arc<Maps>,
    switches: Hook,
    /// Only where waits are recorded.
    wakes: Option<Hook>,
    census: Option<Census>,
    can_count: bool,
    /// What they had cost each CPU at the last reading.
    spent_ns: Vec<f64>,
}

impl Hooks {
    pub fn attach(programs: &mut Programs, with_wakes: bool) -> Result<Hooks> {
        let mut attach = |name| -> Result<Hook> {
            let mut hook = Hook::load(programs, name, name)?;
            hook.set_attached(true).map(|()| hook)
        };
        let wakes = with_wakes.then(|| attach("sched_waking")).transpose()?;
        let switches = attach("sched_switch")?;
        let (maps, can_count) = (programs.maps.clone(), programs.can_count);
        Ok(Hooks { maps, switches, wakes, census: None, can_count, spent_ns: Vec::new() })
    }

    pub fn load_census(&mut self, programs: &mut Programs) -> Result<()> {
        let program =
            programs.owned("census", Attachment::Iterator(programs.types.id("bpf_iter_task")?))?;
        let iterator = TaskIterator::new(program.as_fd(), None).context("cannot list the tasks")?;
        self.census = Some(Census { program, iterator: (iterator, None) });
        Ok(())
    }

    /// Whether censuses can keep the time in their place.
    pub fn can_leave(&self) -> bool {
        self.can_count && self.census.is_some()
    }

    /// Takes a census, at which the hooks come or go. `only` is the target if there is just one, so
    /// that the host's other tasks need no visit.
    pub fn take_census(&mut self, next: Hooked, only: Option<u32>) -> Result<()> {
        let Some(Census { program, iterator }) = &mut self.census else { return Ok(()) };
        if iterator.1 != only {
            let narrow = TaskIterator::new(program.as_fd(), only);
            *iterator = (narrow.or_else(|_| TaskIterator::new(program.as_fd(), None))?, only);
        }
        let hooked = next != Hooked::Off;
        if hooked {
            self.switches.set_attached(true)?;
            self.wakes.iter_mut().try_for_each(|wakes| wakes.set_attached(true))?;
        }
        self.maps.control.prepare_census(hooked, next.weight());
        // Reading this clock brings it up to date, and the census sets its own by it.
        sys::thread_cpu_ns();
        iterator.0.run().context("cannot list the tasks")?;
        self.switches.set_attached(hooked)
    }

    /// While the other is off, the hook on wake-ups tells who ends a long wait.
    pub fn watch_wakes(&mut self, watch: bool) -> Result<()> {
        self.wakes.iter_mut().try_for_each(|wakes| wakes.set_attached(watch))
    }

    /// The targets' part of the switches that they have seen. Most switches come with a wake-up.
    pub fn targets_share(&self) -> f64 {
        let costs = self.maps.costs();
        let calls: u64 = costs.iter().map(|cpu| cpu.hook_calls).sum();
        let own: u64 = costs.iter().map(|cpu| cpu.work[Work::Switches as usize].hits).sum();
        (2.0 * own as f64 / calls.max(1) as f64).min(1.0)
    }

    /// What they have cost the worst CPU since the last call.
    pub fn take_cost_ns(&mut self, traps: TrapCosts) -> f64 {
        let spent_ns: Vec<f64> = self.maps.costs().iter().map(|cpu| hooks_ns(cpu, traps)).collect();
        let before_ns = std::mem::replace(&mut self.spent_ns, spent_ns);
        let before_ns = before_ns.into_iter().chain(std::iter::repeat(0.0));
        self.spent_ns.iter().zip(before_ns).map(|(now, then)| now - then).fold(0.0, f64::max)
    }
}
