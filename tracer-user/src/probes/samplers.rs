//! The perf events behind CPU samples and page faults, one of each for every CPU.

use super::control::Knob;
use super::programs::{Maps, Programs};
use crate::sys::perf::{Counter, Event};
use anyhow::{Context, Result};

#[derive(Default)]
pub struct Samplers {
    cpu: Vec<Event>,
    pub(super) cpu_period_ns: u64,
    faults: Vec<Event>,
    fault_period: u64,
}

fn open(programs: &mut Programs, name: &str, counter: Counter, period: u64) -> Result<Vec<Event>> {
    let program = programs.fd(name)?;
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
        self.cpu = open(programs, "cpu_sample", Counter::CpuClock, period_ns)?;
        Ok(())
    }

    pub fn sample_faults(&mut self, programs: &mut Programs) -> Result<()> {
        self.faults = open(programs, "page_fault", Counter::PageFaults, 1)?;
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

    pub(super) fn faults_per_sample(&self) -> u64 {
        self.fault_period.max(1)
    }

    /// 0 asks for every fault.
    pub(super) fn set_fault_spacing(&mut self, spacing: u64) {
        if spacing == 0 && self.fault_period == 0 {
            return;
        }
        // Odd, so as not to fall into step with a loop. And never 1 again: at that period the
        // kernel goes on telling the program the one before.
        let period = spacing.max(2) | 1;
        if std::mem::replace(&mut self.fault_period, period) != period {
            // Each sample carries its own period, so a failure costs only overhead.
            self.faults.iter().for_each(|event| drop(event.set_period(period)));
        }
    }
}
