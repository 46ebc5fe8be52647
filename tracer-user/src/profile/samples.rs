//! Takes in CPU samples and page faults.

use super::estimate::Weight;
use super::state::Profile;
use super::weights::Key;
use crate::capture::Run;
use crate::observation::{CpuSample, PageFaults};
use stalltrace_common::control::Probe;

impl Profile {
    pub(super) fn add_cpu_sample(&mut self, sample: CpuSample) {
        let CpuSample { thread, label, request, period_ns, steady, .. } = sample;
        let (stack, at_ns) = (self.stacks.id(sample.stack), self.since_start(sample.at_ns));
        if self.stacks.is_probe_cost(stack) {
            return;
        }
        let process = self.threads.process_of(thread);
        self.blindness.note_cpu_sample(process, stack, steady.has(Probe::Malloc), &self.stacks);
        let (epoch, in_allocator) = (&mut self.epochs.current, self.stacks.is_in_allocator(stack));
        // Inside a window the probes distort where the time goes, so the other samples stand in.
        if !sample.in_window {
            let key = Key { label, request, ..Key::plain(thread, stack) };
            epoch.cpu.add(key, at_ns, Weight::seen(1, period_ns).inferred());
            if !steady.has(Probe::Malloc) {
                epoch.allocator.calibration.add_cpu_sample(in_allocator, period_ns);
            }
        }
        let start_ns = at_ns.saturating_sub(period_ns / 2);
        let run = Run { thread, stack, start_ns, duration_ns: period_ns, samples: 1 };
        self.runs.add_sample(run, sample.sleeps, &mut self.stacks, &mut epoch.runs);
        let mut slow = None;
        if in_allocator {
            slow = match self.stacks.slow_path_part(stack) {
                Some(part) => Some(part).filter(|(probe, _)| !steady.has(*probe)),
                // The allocator made the system call itself, past libc's wrapper.
                None => sample.slow_call.map(|probe| (probe, self.stacks.user_part(stack))),
            };
            if let Some(release) = self.stacks.release_part(stack) {
                let key = Key::plain(thread, release);
                epoch.allocator.fastbins.add_cpu_sample(key, at_ns, period_ns);
            }
            if !sample.in_window
                && !steady.has(Probe::Malloc)
                && let Some(call) = self.stacks.fast_path_part(stack)
            {
                epoch.allocator.fast_paths.add_cpu_sample(thread, call, at_ns, period_ns);
            }
        }
        self.sample_counts.all += 1;
        self.sample_counts.slow += u32::from(slow.is_some());
        let sums = &mut epoch.allocator.slow_paths;
        self.allocator.slow_paths.add_cpu_sample(sums, (thread, request), slow, at_ns, period_ns);
        self.with_calls(|calls, context| {
            calls.happened(thread, stack, at_ns, None, context);
            calls.serve(thread, request);
        });
    }

    pub(super) fn add_page_faults(&mut self, seen: PageFaults) {
        let (stack, at_ns) = (self.stacks.id(seen.stack), self.since_start(seen.at_ns));
        if !self.stacks.is_probe_cost(stack) && seen.samples > 0 {
            let chance = seen.samples as f64 / seen.faults.max(seen.samples) as f64;
            let key = Key::plain(seen.thread, stack).serving(seen.request);
            self.epochs.current.page_faults.add(
                key,
                at_ns,
                Weight::seen(seen.samples, 0).sampled(chance),
            );
        }
    }
}
