//! The control record, which the kernel programs read as it is written.

use crate::sys::shared::SharedMemory;
use stalltrace_common::board::Board;
use stalltrace_common::control::Lane;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

pub struct Knobs(pub(super) Arc<SharedMemory>);

/// One word of the control record.
#[derive(Clone, Copy)]
pub struct Knob(usize);

macro_rules! knobs {
    ($($name:ident = $field:ident),* $(,)?) => {
        impl Knob {
            $(pub const $name: Knob = Knob(offset_of!(Board, control.$field));)*
        }
    };
}

knobs! {
    RECORDING = recording,
    FOLLOW_CHILDREN = follow_children,
    REPORT_WAITS = report_waits,
    REPORT_CALLS = report_calls,
    WATCH_THROTTLING = watch_throttling,
    ACTIVE_SUMS = active_sums,
    STACK_GAP_NS = stack_gap_ns,
    WAKE_GAP_NS = wake_gap_ns,
    LONGER_WAIT_NS = longer_wait_ns,
    SPILLED = spilled,
    CPU_PERIOD_NS = cpu_period_ns,
    FAULTS_UNTIL_NS = faults_until_ns,
    FAULT_WEIGHT = fault_weight,
    FAULT_SPACING = fault_spacing,
    WINDOW_OPEN_NS = window_open_ns,
    WINDOW_CLOSE_NS = window_close_ns,
    WINDOW = window,
    WINDOW_ARMED = window_armed,
    PATCHING = patching,
    CALIBRATION_MARK = calibration_mark,
    REGISTERS_OFFSET = registers_offset,
}

impl Knob {
    pub const fn steady(lane: Lane) -> Knob {
        Knob(offset_of!(Board, control.steady) + 8 * lane as usize)
    }
}

impl Knobs {
    pub fn get(&self, knob: Knob) -> u64 {
        self.0.word(knob.0).load(SeqCst)
    }

    pub fn set(&self, knob: Knob, value: impl Into<u64>) {
        self.0.word(knob.0).store(value.into(), SeqCst);
    }
}
