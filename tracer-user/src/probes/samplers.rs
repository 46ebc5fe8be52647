//! The perf events behind CPU samples and page faults, one of each for every CPU.

use super::control::SamplingControl;
use super::programs::Programs;
use crate::budget::{Counting, Settings};
use crate::sys::link::Attachment;
use crate::sys::perf::{Counter, Event};
use anyhow::{Context, Result};
use stalltrace_common::control::LONGEST_FAULT_PERIOD;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The kernel calls the program for one fault in so many, and the program thins them further.
/// What is left of a period is lost at each pause, so they are short. They vary, so as not to fall
/// into step with a loop.
const FAULT_PERIODS: [u64; 4] = [3, 7, 11, LONGEST_FAULT_PERIOD];

pub struct Samplers {
    pub(super) control: SamplingControl,
    cpu: Vec<Event>,
    cpu_period_ns: u64,
    faults: Option<Faults>,
}

/// A pause closes the events: the kernel stays on its slower path for as long as one is open, even
/// a disabled one.
struct Faults {
    program: OwnedFd,
    events: Vec<Event>,
    period: u64,
    counting: Counting,
    spacing: u64,
}

fn open_on_each_cpu(program: BorrowedFd, counter: Counter, period: u64) -> Result<Vec<Event>> {
    let cpus = aya::util::online_cpus().map_err(|(_, error)| error)?;
    let open = |cpu| {
        let event = Event::sampler(counter, period, cpu)?;
        event.set_program(program).map(|()| event)
    };
    cpus.into_iter()
        .map(open)
        .collect::<Result<_, _>>()
        .context("cannot open perf's software event")
}

impl Samplers {
    pub fn new(control: SamplingControl) -> Samplers {
        Samplers { control, cpu: Vec::new(), cpu_period_ns: 0, faults: None }
    }

    pub fn sample_cpu(&mut self, programs: &mut Programs, period_ns: u64) -> Result<()> {
        self.control.set_cpu_period(period_ns);
        self.cpu_period_ns = period_ns;
        let program = programs.fd("sample", Attachment::PerfEvent)?;
        self.cpu = open_on_each_cpu(program, Counter::CpuClock, period_ns)?;
        Ok(())
    }

    /// Begins by taking every fault.
    pub fn sample_faults(&mut self, programs: &mut Programs) -> Result<()> {
        let program = programs.owned("sample", Attachment::PerfEvent)?;
        let (events, counting) = (Vec::new(), Counting::Paused);
        let mut faults = Faults { program, events, period: 1, counting, spacing: 0 };
        faults.steer(&mut self.control, Counting::Always, 0)?;
        self.faults = Some(faults);
        Ok(())
    }

    /// The faults that the kernel counts for each call of the program.
    pub(super) fn fault_period(&self) -> u64 {
        self.faults.as_ref().map_or(1, |faults| faults.period)
    }

    /// After a pause, page faults are counted again once settings are applied.
    pub(super) fn set_paused(&mut self, paused: bool) {
        self.cpu.iter().for_each(|event| _ = event.set_enabled(!paused));
        if let Some(faults) = self.faults.as_mut().filter(|_| paused) {
            _ = faults.steer(&mut self.control, Counting::Paused, faults.spacing);
        }
    }

    /// Fails only if page faults cannot be counted.
    pub(super) fn apply(&mut self, settings: &Settings) -> Result<()> {
        self.control.space_waits(settings);
        let period_ns = settings.cpu_period_ns;
        if self.cpu_period_ns != period_ns
            && self.cpu.iter().all(|event| event.set_period(period_ns).is_ok())
        {
            self.cpu_period_ns = period_ns;
            self.control.set_cpu_period(period_ns);
        }
        let Some(faults) = &mut self.faults else { return Ok(()) };
        faults.steer(&mut self.control, settings.fault_counting, settings.fault_spacing)
    }
}

impl Faults {
    /// Asks for a stack for every `spacing` faults, or with 0 for each.
    fn steer(
        &mut self,
        control: &mut SamplingControl,
        counting: Counting,
        spacing: u64,
    ) -> Result<()> {
        let old_spacing = std::mem::replace(&mut self.spacing, spacing);
        if std::mem::replace(&mut self.counting, counting) == counting && old_spacing == spacing {
            return Ok(());
        }
        let (until_ns, weight) = match counting {
            Counting::Always => (u64::MAX, 1),
            Counting::Window { until_ns, weight } => (until_ns, weight),
            Counting::Paused => {
                self.events.clear();
                return Ok(());
            }
        };
        let fitting = FAULT_PERIODS.partition_point(|period| period * weight <= spacing);
        let period = fastrand::choice(&FAULT_PERIODS[..fitting]).copied().unwrap_or(1);
        // An event that leaves a period of 1 overflows twice at once. In a storm the kernel then
        // throttles it until the next tick, so it is replaced.
        if self.events.is_empty() || (self.period == 1 && period > 1) {
            self.events = open_on_each_cpu(self.program.as_fd(), Counter::PageFaults, period)?;
        } else if period != self.period {
            self.events.iter().try_for_each(|event| event.set_period(period))?;
        }
        self.period = period;
        control.count_faults(until_ns, period * weight, spacing);
        Ok(())
    }
}
