//! CPU samples.

use super::Collector;
use crate::recorder::ledger::{Key, Weight};
use crate::target::Tracker;
use stalltrace_common::control::Lane;
use stalltrace_common::events::CpuSample;

impl Collector {
    pub(super) fn cpu_sample(&mut self, sample: &CpuSample, tracker: &mut Tracker) -> Option<()> {
        let (thread, stack) = (self.thread(tracker, sample.who)?, self.intake.stack(sample.stack));
        if self.stacks.is_probe_cost(stack) {
            return None;
        }
        let (at_ns, modules) = (self.since_start(sample.at_ns), &tracker.modules);
        if sample.in_window == 0 {
            self.cpu.add(Key::plain(thread, stack), at_ns, Weight::seen(1, sample.period_ns));
        }
        let mut slow = None;
        let in_allocator = self.stacks.is_in_allocator(stack);
        if sample.in_window == 0 && !self.is_steady(Lane::Malloc) {
            self.allocator.calibration.add_cpu_sample(in_allocator, sample.period_ns);
        }
        if in_allocator {
            slow = match self.stacks.slow_path_part(stack, modules) {
                Some(part) => Some(part).filter(|(lane, _)| !self.is_steady(*lane)),
                // The allocator made the system call itself, past libc's wrapper.
                None => lane_of_call(sample.call)
                    .map(|lane| (lane, self.stacks.user_part(stack, modules))),
            };
            if let Some(release) = self.stacks.release_part(stack, modules) {
                self.allocator
                    .fastbins
                    .add_cpu_sample(Key::plain(thread, release), sample.period_ns);
            }
        }
        self.recent_samples[0] += 1;
        self.recent_samples[1] += u32::from(slow.is_some());
        self.allocator.slow_paths.add_cpu_sample(thread, slow, at_ns, sample.period_ns);
        self.happened(tracker, Key::plain(thread, stack), at_ns, |_| None);
        Some(())
    }
}

fn lane_of_call(call: u32) -> Option<Lane> {
    let calls = [libc::SYS_brk, libc::SYS_mmap, libc::SYS_munmap, libc::SYS_madvise];
    let lanes = [Lane::Brk, Lane::Mmap, Lane::Munmap, Lane::Madvise];
    calls.iter().position(|number| *number == libc::c_long::from(call)).map(|at| lanes[at])
}
