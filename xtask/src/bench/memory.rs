//! Whether the tracer's memory stays bounded in a long recording.

use super::workload::Workload;
use super::{table, usage};
use stalltrace_tests::watch::Watch;
use stalltrace_tests::{Process, Tracer, scratch};
use std::thread::sleep;
use std::time::Duration;

pub fn run(minutes: f64, is_watch: bool) -> String {
    let instance = Workload::Mariadb.start(&[]);
    let dir = scratch();
    let watch = is_watch.then(|| Watch::start(dir.path(), &["-p", &instance.pid.to_string()]));
    let tracer = (!is_watch).then(|| Tracer::attach(instance.pid, &[]));
    let processes =
        watch.iter().map(|own| &own.process).chain(tracer.iter().map(|own| &own.process));
    let pid = processes.map(Process::pid).next().expect("one was started");
    let (mut rows, mut first_mb) = (Vec::new(), None);
    for tenth in 1..=10 {
        sleep(Duration::from_secs_f64(minutes * 6.0));
        let pids = usage::with_children(pid);
        let (resident_mb, maps_mb) = (usage::peak_resident_mb(&pids), usage::maps_mb(&pids));
        let total_mb = resident_mb + maps_mb;
        rows.push(vec![
            format!("{:.2}", minutes * f64::from(tenth) / 10.0),
            format!("{resident_mb:.1} MB"),
            format!("{maps_mb:.1} MB"),
            format!("{:.3}", total_mb / *first_mb.get_or_insert(total_mb)),
        ]);
        eprintln!("{tenth}/10: {total_mb:.1} MB");
    }
    drop((tracer.map(Tracer::stop), watch.map(Watch::stop)));
    table::markdown(&["minutes", "peak resident", "BPF maps", "sum against the first"], rows)
}
