//! Takes in CPU samples and page faults.

use super::allocator::{Call, Sampled};
use super::estimate::Weight;
use super::state::Profile;
use super::weights::Key;
use crate::capture::{Run, StackId};
use crate::observation::{CpuSample, PageFaults, Source};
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
        }
        let start_ns = at_ns.saturating_sub(period_ns / 2);
        let run = Run { thread, stack, start_ns, duration_ns: period_ns, samples: 1 };
        self.runs.add_sample(run, sample.sleeps, &mut self.stacks, &mut epoch.runs);
        let mut slow = None;
        let entry = in_allocator.then(|| self.stacks.entry_part(stack)).flatten();
        if in_allocator {
            slow = match self.stacks.slow_path_part(stack) {
                Some(part) => Some(part).filter(|(probe, _)| !steady.has(*probe)),
                // The allocator made the system call itself, past libc's wrapper.
                None => sample.slow_call.map(|probe| (probe, self.stacks.user_part(stack))),
            };
            if let Some((Probe::Free, release)) = entry {
                let key = Key::plain(thread, release);
                epoch.allocator.fastbins.add_cpu_sample(key, at_ns, period_ns);
            }
        }
        if !sample.in_window
            && !steady.has(Probe::Malloc)
            && self.start.allocations == Source::Recorded
        {
            self.add_unprobed_sample(
                &sample,
                stack,
                entry.filter(|(probe, _)| !steady.has(*probe)),
            );
        } else {
            self.allocator.io_calls.remove(&thread);
        }
        let epoch = &mut self.epochs.current;
        self.sample_counts.all += 1;
        self.sample_counts.slow += u32::from(slow.is_some());
        let sums = &mut epoch.allocator.slow_paths;
        self.allocator.slow_paths.add_cpu_sample(sums, (thread, request), slow, at_ns, period_ns);
        self.with_calls(|calls, context| {
            calls.happened(thread, stack, at_ns, None, context);
            calls.serve(thread, request);
        });
    }

    /// A sample between windows. `entry` is the allocator's call that it fell into, if no probe saw that.
    fn add_unprobed_sample(
        &mut self,
        sample: &CpuSample,
        stack: StackId,
        entry: Option<(Probe, StackId)>,
    ) {
        let CpuSample { thread, request, at_ns, period_ns, .. } = *sample;
        let unmeasured = entry
            .filter(|(probe, call)| probe.allocates() && self.allocator.windows.has_missed(*call));
        let caller = self.stacks.user_frames(stack).nth(1).map(|frame| Call::Plain(frame.node));
        if let Some(call) = unmeasured.map(|(_, call)| Call::Unmeasured(call)).or(caller) {
            self.allocator.bursts.add_sample(thread, call, at_ns, period_ns);
        }
        self.allocator.windows.add_cpu_sample(Sampled { stack, at_ns, period_ns });
        let at_ns = self.since_start(at_ns);
        let before = self.allocator.io_calls.insert(thread, sample.io_calls);
        let io_calls = before.map(|before| sample.io_calls.wrapping_sub(before));
        let sums = &mut self.epochs.current.allocator;
        sums.calibration.add_cpu_sample(self.stacks.is_in_allocator(stack), period_ns, io_calls);
        // Once probes are lost, samples must not pass for them.
        let Some((probe, call)) = entry.filter(|_| !self.blindness.has_lost_probes()) else {
            return;
        };
        // Only what every call does is a measure of their number.
        let is_slow = self.stacks.slow_path_part(stack).is_some();
        if let Some(leaf) =
            self.stacks.frames(stack).next().filter(|leaf| leaf.place().is_some() && !is_slow)
        {
            let is_fast = leaf.location.mark.probe().is_some() && !leaf.location.is_after_atomic;
            let key = Key::plain(thread, call).serving(request);
            sums.loops_of(probe).add_cpu_sample(key, at_ns, period_ns, is_fast);
        }
    }

    pub(super) fn add_page_faults(&mut self, seen: PageFaults) {
        let (stack, at_ns) = (self.stacks.id(seen.stack), self.since_start(seen.at_ns));
        if !self.stacks.is_probe_cost(stack) && seen.samples > 0 {
            let chance = seen.samples as f64 / seen.faults.max(seen.samples) as f64;
            let key = Key::plain(seen.thread, stack).serving(seen.request);
            let faults = Weight::seen(seen.samples, 0).sampled(chance);
            self.epochs.current.page_faults.add(key, at_ns, faults);
            if self.start.budget.is_some()
                && let Some((probe, call)) = self.stacks.entry_part(stack)
            {
                self.epochs.current.allocator.loops_of(probe).add_page_faults(call, faults.count);
            }
        }
    }
}
