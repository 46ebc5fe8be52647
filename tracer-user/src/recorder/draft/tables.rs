//! The tables of a draft, all on one length of slice.

use crate::capture::{Table, Tables};
use crate::recorder::allocator::Tally;
use crate::recorder::ledger::{Ledger, MOST_SLICES};
use crate::recorder::session::Session;
use crate::recorder::setup::{CPU_CLOCK, PAGE_FAULTS, SCHEDULER, UPROBES};
use crate::recorder::waits::Summary;

impl Session {
    pub(super) fn tables(&self, tally: Tally, waits: Summary, duration_ns: u64) -> (Tables, u64) {
        let (kinds, allocator) = (self.options.kinds, &self.collector.allocator);
        let (alloc, wait) = (kinds.alloc, kinds.wait);
        let paired = alloc && self.options.lifetimes;
        // Samples inside windows are left out, and the others stand for them.
        let outside_ns =
            duration_ns.saturating_sub(self.collector.costs.armed_ns).max(duration_ns / 2);
        let mut cpu = self.collector.cpu.map(|key, weight| {
            Some((key, weight.times(duration_ns as f64 / outside_ns.max(1) as f64)))
        });
        cpu.estimated = true;
        // In the order of `Tables::slots_mut`.
        let ledgers: [(Option<Ledger>, &str); 11] = [
            (alloc.then_some(tally.allocations), UPROBES),
            (alloc.then_some(tally.frees), UPROBES),
            (paired.then_some(tally.temporary), UPROBES),
            (
                (paired && allocator.lifetimes.keep_live).then(|| allocator.lifetimes.live()),
                UPROBES,
            ),
            (alloc.then(|| allocator.slow_paths.ledger.clone()), UPROBES),
            (alloc.then(|| self.collector.page_faults.clone()), PAGE_FAULTS),
            (wait.then_some(waits.off_cpu), SCHEDULER),
            (wait.then_some(waits.holders), SCHEDULER),
            (wait.then_some(waits.wakers), SCHEDULER),
            (wait.then_some(waits.run_queue), SCHEDULER),
            (kinds.cpu.then_some(cpu), CPU_CLOCK),
        ];
        let slices_ns = ledgers.iter().flat_map(|(ledger, _)| ledger).map(Ledger::slice_ns);
        let mut slice_ns = slices_ns.fold(self.cadence.drain_ns(), u64::max);
        while duration_ns / slice_ns >= MOST_SLICES {
            slice_ns *= 2;
        }
        let mut tables = Tables::default();
        for (slot, (ledger, source)) in tables.slots_mut().zip(ledgers) {
            *slot = ledger.map(|ledger| Table {
                empty_because: self.why_empty(source),
                ..ledger.into_table(slice_ns)
            });
            let last_slice = ((duration_ns - 1) / slice_ns) as u32;
            slot.iter_mut()
                .flat_map(|table| &mut table.samples)
                .for_each(|s| s.slice = s.slice.min(last_slice));
        }
        (tables, slice_ns)
    }

    fn why_empty(&self, source: &str) -> Option<String> {
        let failure =
            self.probes.abilities.iter().find(|ability| ability.name == source)?.failure.clone();
        let unknown = source == UPROBES && self.has_no_allocator();
        failure.or(unknown.then(|| "no known allocator was found in the target".to_owned()))
    }

    pub(super) fn has_no_allocator(&self) -> bool {
        self.collector.roster.processes.iter().all(|process| process.allocator.is_none())
    }
}
