//! The control record, which the kernel programs read as it is written.

use crate::budget::Settings;
use crate::sys::shared::SharedMemory;
use stalltrace_common::control::Probe;
use stalltrace_common::shared::Shared;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

/// The offset of a field of the control record.
macro_rules! field {
    ($name:ident) => {
        offset_of!(Shared, control.$name)
    };
}

/// The fields that say what is recorded.
pub struct Control(Arc<SharedMemory>);

/// The fields that say how densely. There is one of these, and the arming thread has it.
pub struct SamplingControl(Control);

pub(super) fn split(shared: &Arc<SharedMemory>) -> (Control, SamplingControl) {
    (Control(shared.clone()), SamplingControl(Control(shared.clone())))
}

fn steady_field(probe: Probe) -> usize {
    field!(steady) + size_of::<u64>() * probe as usize
}

impl Control {
    fn get(&self, field: usize) -> u64 {
        self.0.word(field).load(SeqCst)
    }

    fn set(&self, field: usize, value: impl Into<u64>) {
        self.0.word(field).store(value.into(), SeqCst);
    }

    pub fn set_report_waits(&self, report: bool) {
        self.set(field!(report_waits), report);
    }

    pub fn set_report_calls(&self, report: bool) {
        self.set(field!(report_calls), report);
    }

    pub fn configure(&self, follow_children: bool, report_waits: bool, report_calls: bool) {
        self.set(field!(follow_children), follow_children);
        self.set_report_waits(report_waits);
        self.set_report_calls(report_calls);
        self.set(field!(hooked), true);
    }

    pub fn is_recording(&self) -> bool {
        self.get(field!(recording)) != 0
    }

    pub fn set_recording(&self, recording: bool) {
        self.set(field!(recording), recording);
    }

    pub fn watches_throttling(&self) -> bool {
        self.get(field!(watch_throttling)) != 0
    }

    pub fn watch_throttling(&self) {
        self.set(field!(watch_throttling), true);
    }

    /// Whether all of a probe's sites are armed, and not just for a window.
    pub fn is_steady(&self, probe: Probe) -> bool {
        self.get(steady_field(probe)) != 0
    }

    /// What the next census does with each thread. `weight` is 0 unless the hooks have a window.
    pub(super) fn prepare_census(&self, hooked: bool, weight: u64) {
        self.set(field!(hooked), hooked);
        self.set(field!(clock_is_stale), true);
        if hooked {
            self.set(field!(hook_window_weight), weight);
        }
    }

    pub(super) fn active_sums(&self) -> u64 {
        self.get(field!(active_sums))
    }

    pub(super) fn activate_sums(&self, set: u64) {
        self.set(field!(active_sums), set);
    }

    pub fn debugged(&self) -> Option<u32> {
        Some(self.get(field!(debugged)) as u32).filter(|pid| *pid != 0)
    }

    pub(super) fn has_spilled(&self) -> bool {
        self.get(field!(spilled)) != 0
    }

    pub(super) fn set_calibration_mark(&self, mark: u64) {
        self.set(field!(calibration_mark), mark);
    }

    pub(super) fn registers_offset(&self) -> u64 {
        self.get(field!(registers_offset))
    }
}

impl SamplingControl {
    pub(super) fn space_waits(&mut self, settings: &Settings) {
        self.0.set(field!(stack_gap_ns), settings.stack_gap_ns);
        self.0.set(field!(wake_gap_ns), settings.wake_gap_ns);
        self.0.set(field!(longer_wait_ns), settings.longer_wait_ns);
    }

    pub(super) fn set_cpu_period(&mut self, period_ns: u64) {
        self.0.set(field!(cpu_period_ns), period_ns);
    }

    /// Until then each call of the program counts for `weight` faults.
    pub(super) fn count_faults(&mut self, until_ns: u64, weight: u64, spacing: u64) {
        self.0.set(field!(fault_spacing), spacing);
        self.0.set(field!(fault_weight), weight);
        self.0.set(field!(faults_until_ns), until_ns);
    }

    /// A generation of 0 says that the probe is not steady.
    pub(super) fn set_generation(&mut self, probe: Probe, generation: u64) {
        self.0.set(steady_field(probe), generation);
    }

    pub(super) fn set_tight_gap(&mut self, probe: Probe, gap_ns: u64) {
        self.0.set(field!(tight_gap_ns) + size_of::<u64>() * probe as usize, gap_ns);
    }

    pub(super) fn set_patching(&mut self, patching: bool) {
        self.0.set(field!(patching), patching);
    }

    pub(super) fn set_window_armed(&mut self, armed: bool) {
        self.0.set(field!(window_armed), armed);
    }

    /// The closing time is written last, since it is what lets hits count.
    pub(super) fn set_window(&mut self, id: u32, open_ns: u64, close_ns: u64) {
        self.0.set(field!(window_open_ns), open_ns);
        self.0.set(field!(window), id);
        self.0.set(field!(window_close_ns), close_ns);
    }
}
