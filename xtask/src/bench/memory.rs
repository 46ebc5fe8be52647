//! Whether the tracer's memory stays bounded in a long recording.

use super::workload::Workload;
use super::{table, usage};
use stalltrace_tests::watch::Watch;
use stalltrace_tests::{Process, Tracer, scratch};
use std::thread::sleep;
use std::time::Duration;

const STEPS: u32 = 15;

pub fn run(minutes: f64, is_watch: bool) -> String {
    let instance = Workload::Mariadb.start(&[]);
    let dir = scratch();
    let watch = is_watch.then(|| Watch::start(dir.path(), &["-p", &instance.pid.to_string()]));
    let tracer = (!is_watch).then(|| Tracer::attach(instance.pid, &[]));
    let processes =
        watch.iter().map(|own| &own.process).chain(tracer.iter().map(|own| &own.process));
    let pid = processes.map(Process::pid).next().expect("one was started");
    let (mut rows, mut first_mb) = (Vec::new(), None);
    for step in 1..=STEPS {
        sleep(Duration::from_secs_f64(minutes * 60.0 / f64::from(STEPS)));
        let total_mb = usage::peak_mb(&usage::with_children(pid));
        usage::forget_peak(pid);
        rows.push(vec![
            format!("{:.2}", minutes * f64::from(step) / f64::from(STEPS)),
            format!("{total_mb:.1} MB"),
            format!("{:+.1} MB", total_mb - *first_mb.get_or_insert(total_mb)),
        ]);
        eprintln!("{step}/{STEPS}: {total_mb:.1} MB");
    }
    drop((tracer.map(Tracer::stop), watch.map(Watch::stop)));
    table::markdown(&["minutes", "peak memory since the row before", "since the first"], rows)
}
