//! The perf events behind CPU samples and page faults, one of each for every CPU.

use super::control::Knob;
use super::faults::Faults;
use super::programs::{Maps, Programs};
use crate::sys::perf::{Counter, Event};
use anyhow::{Context, Result};
use std::os::fd::BorrowedFd;

#[derive(Default)]
pub struct Samplers {
    cpu: Vec<Event>,
    pub(super) cpu_period_ns: u64,
    pub(super) faults: Option<Faults>,
}

pub(super) fn open_on_each_cpu(
    program: BorrowedFd,
    counter: Counter,
    period: u64,
) -> Result<Vec<Event>> {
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
    pub fn sample_cpu(&mut self, programs: &mut Programs, period_ns: u64) -> Result<()> {
        programs.maps.knobs.set(Knob::CPU_PERIOD_NS, period_ns);
        self.cpu_period_ns = period_ns;
        self.cpu = open_on_each_cpu(programs.fd("cpu_sample")?, Counter::CpuClock, period_ns)?;
        Ok(())
    }

    pub fn sample_faults(&mut self, programs: &mut Programs) -> Result<()> {
        self.faults = Some(Faults::open(programs)?);
        Ok(())
    }

    /// Samples are taken at [`Samplers::cpu_period_ns`] times `thinning`.
    pub(super) fn thin_cpu_samples(&self, maps: &Maps, thinning: u64) {
        let period_ns = self.cpu_period_ns * thinning;
        if maps.knobs.get(Knob::CPU_PERIOD_NS) != period_ns
            && self.cpu.iter().all(|event| event.set_period(period_ns).is_ok())
        {
            maps.knobs.set(Knob::CPU_PERIOD_NS, period_ns);
        }
    }
}
