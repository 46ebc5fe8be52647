//! The waits of a draft, with those that are still open cut off at its end.

use crate::capture::Span;
use crate::recorder::session::Session;
use crate::recorder::waits::{OpenWait, Spell, Summary, Waiter};
use crate::target::procfs;
use rustc_hash::FxHashMap;
use stalltrace_common::records::{Thread, WaitClass};
use std::cell::RefCell;

impl Session {
    pub(super) fn waits(
        &mut self,
        waiting: &[Thread],
        end_ns: u64,
        spans: Option<&mut Vec<Span>>,
    ) -> Summary {
        let (start_ns, collector) = (self.collector.start_ns, &mut self.collector);
        let taken: Vec<_> = waiting
            .iter()
            .map(|t| collector.wait_stack(t.who, t.since_ns, t.class, t.stack))
            .collect();
        let mut waiters = Vec::new();
        for (thread, taken) in
            waiting.iter().zip(taken).filter(|(thread, _)| thread.since_ns < end_ns)
        {
            let blocked =
                thread.woken_ns < thread.since_ns && !thread.class.has(WaitClass::PREEMPTED);
            let woken_ns =
                if blocked { end_ns } else { thread.woken_ns.clamp(thread.since_ns, end_ns) };
            // A thread that slept before the attach was found a moment after the start.
            let since_ns = if thread.last_switch_ns == 0 && thread.since_ns - start_ns < 100_000_000
            {
                start_ns
            } else {
                thread.since_ns
            };
            let [since_ns, woken_ns, running_ns] =
                [since_ns, woken_ns, end_ns].map(|ns| ns.saturating_sub(start_ns));
            let waiter = Waiter::new(
                thread.who,
                taken,
                &self.tracker,
                &mut collector.roster,
                &collector.stacks,
            );
            waiters.extend(
                waiter.map(|waiter| {
                    (waiter, Spell { since_ns, woken_ns, running_ns, throttled_ns: 0 })
                }),
            );
        }
        let known = RefCell::new((&mut collector.roster, FxHashMap::default()));
        let thread_by_own_id = |waiter: &Waiter, own_id: u32| {
            let (roster, by_process) = &mut *known.borrow_mut();
            let tids: &FxHashMap<u32, u32> =
                by_process.entry(waiter.process.serial).or_insert_with(|| {
                    waiter
                        .process
                        .live_threads
                        .iter()
                        .map(|tid| (procfs::own_id(*tid), *tid))
                        .collect()
                });
            Some(roster.thread(waiter.process, *tids.get(&own_id)?))
        };
        let open = waiters.into_iter().map(|(waiter, spell)| OpenWait {
            waiter,
            spell,
            start_ns,
            thread_by_own_id: &thread_by_own_id,
        });
        collector.waits.clone().summarize(&open.collect::<Vec<_>>(), spans)
    }
}
