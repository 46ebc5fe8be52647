//! The perf events that count page faults, one for every CPU.
//!
//! A pause closes them: the kernel stays on its slower path for as long as one is open, even a
//! disabled one.

use super::control::{Knob, Knobs};
use super::programs::Programs;
use super::samplers::open_on_each_cpu;
use crate::governor::Counting;
use crate::sys::perf::{Counter, Event};
use anyhow::Result;
use std::os::fd::{AsFd, OwnedFd};

/// The kernel calls the program for one fault in so many, and the program thins them further.
/// What is left of a period is lost at each pause, so they are short. They vary, so as not to fall
/// into step with a loop.
const PERIODS: [u64; 4] = [3, 7, 11, 13];

pub struct Faults {
    program: OwnedFd,
    events: Vec<Event>,
    period: u64,
    counting: Counting,
    spacing: u64,
}

impl Faults {
    /// Begins by taking every fault.
    pub fn open(programs: &mut Programs) -> Result<Faults> {
        let program = programs.fd("page_fault")?.try_clone_to_owned()?;
        let mut faults = Faults {
            program,
            events: Vec::new(),
            period: 1,
            counting: Counting::Paused,
            spacing: 0,
        };
        faults.steer(&programs.maps.knobs, Counting::Always, 0)?;
        Ok(faults)
    }

    /// The faults that the kernel counts for each call of the program.
    pub(super) fn period(&self) -> u64 {
        self.period
    }

    /// Asks for a stack for every `spacing` faults, or with 0 for each.
    pub(super) fn steer(&mut self, knobs: &Knobs, counting: Counting, spacing: u64) -> Result<()> {
        let old_spacing = std::mem::replace(&mut self.spacing, spacing);
        if std::mem::replace(&mut self.counting, counting) == counting && old_spacing == spacing {
            return Ok(());
        }
        let (until_ns, weight) = match counting {
            Counting::Always => (u64::MAX, 1),
            Counting::Spell { until_ns, weight } => (until_ns, weight),
            Counting::Paused => {
                self.events.clear();
                return Ok(());
            }
        };
        let fitting = PERIODS.partition_point(|period| period * weight <= spacing);
        let period = fastrand::choice(&PERIODS[..fitting]).copied().unwrap_or(1);
        if self.events.is_empty() {
            self.events = open_on_each_cpu(self.program.as_fd(), Counter::PageFaults, period)?;
        } else if period != self.period {
            self.events.iter().try_for_each(|event| event.set_period(period))?;
        }
        self.period = period;
        knobs.set(Knob::FAULT_SPACING, spacing);
        knobs.set(Knob::FAULT_WEIGHT, period * weight);
        knobs.set(Knob::FAULTS_UNTIL_NS, until_ns);
        Ok(())
    }
}
