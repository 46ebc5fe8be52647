//! How fast the machine itself is, from moment to moment.
//!
//! A guest's CPUs slow down and speed up by a fifth with the work of their neighbours. A real-time
//! thread on each times the same few system calls, a hundred times a second. It warms them up
//! first, so that what a tracer does to the caches does not show here.

use super::stats::{mean, quantile};
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

const PAUSE: Duration = Duration::from_millis(10);

struct Reading {
    cpu: usize,
    at: Instant,
    took_s: f64,
}

static READINGS: Mutex<Vec<Reading>> = Mutex::new(Vec::new());

pub fn start() {
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    (0..cpus).for_each(|cpu| drop(thread::spawn(move || watch(cpu))));
}

fn watch(cpu: usize) {
    // SAFETY: the calls only read these locals, and an empty set of CPUs is all zeros.
    unsafe {
        let mut cpus: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut cpus);
        libc::sched_setaffinity(0, size_of_val(&cpus), &cpus);
        libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 90 });
    }
    let work = |times| (0..times).for_each(|_| drop(fs::metadata("/usr/lib")));
    loop {
        thread::sleep(PAUSE);
        work(4);
        let at = Instant::now();
        work(16);
        let took_s = at.elapsed().as_secs_f64();
        READINGS.lock().expect("no holder panics").push(Reading { cpu, at, took_s });
    }
}

/// The mean time of the gauge's work over a span, on one CPU or on all. Interrupts are left out.
pub fn slowness(span: &Range<Instant>, only_cpu: Option<usize>) -> f64 {
    let readings = READINGS.lock().expect("no holder panics");
    let counts = |r: &&Reading| span.contains(&r.at) && only_cpu.is_none_or(|cpu| cpu == r.cpu);
    // They are in order, but for those that two CPUs took at once.
    let [first, end] = [span.start, span.end].map(|at| readings.partition_point(|r| r.at < at));
    let times_s: Vec<f64> = readings[first..end].iter().filter(counts).map(|r| r.took_s).collect();
    let longest_s = quantile(times_s.iter().copied(), 0.9).expect("the gauge has been started");
    mean(times_s.into_iter().filter(|time_s| *time_s <= longest_s)).expect("that one is left")
}
