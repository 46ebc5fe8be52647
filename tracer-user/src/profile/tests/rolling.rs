//! The latest minutes, which a watch keeps.

use super::*;
use crate::capture::{Request, StatementId};
use crate::profile::Recent;
use crate::watch::{is_due_for_renewal, renewal_period};
use std::time::Duration;

const SECOND: u64 = 1000 * MS;
const KEEP_NS: u64 = 300 * SECOND;

impl Script {
    fn drain(&mut self, second: u64) {
        self.observe(Observation::Drained { until_ns: START_NS + second * SECOND });
    }

    fn recent(&mut self, from: u64, now: u64) -> Capture {
        let snapshot = Snapshot { at_ns: START_NS + now * SECOND, ..Snapshot::default() };
        self.observe(Observation::Snapshot(Box::new(snapshot)));
        let Recent { capture, code, .. } = self.profile.recent(from * SECOND);
        let frame = |code: &Code| Frame { name: format!("{code:?}"), ..Frame::default() };
        let locations = (0..code.len() as u32).map(|id| id..id + 1).collect();
        let frames = code.iter().map(frame).collect();
        capture.symbolize(&Symbols { modules: Vec::new(), frames, locations })
    }

    /// A new process runs a new statement in a new library.
    fn add_process(&mut self, second: u64) {
        let (id, thread) = (ProcessId(second as u32 + 1), ThreadId(second as u32 + 3));
        let process = capture::Process { pid: id.0, name: "worker".into(), ..Default::default() };
        self.observe(Observation::Process { id, family: id, process });
        let listed = capture::Thread { process: id, tid: id.0, name: "worker".into() };
        self.observe(Observation::Thread(thread, listed));
        self.observe(Observation::Statement(format!("select * from table_{second}")));
        let code = Code::User(Place { module: second as u32, address: 0 });
        let location = Location {
            code,
            mark: Mark::Plain,
            entry: None,
            trigger: None,
            is_after_atomic: false,
        };
        self.observe(Observation::Location(location));
        let (stack, locations) = (second + 2, vec![second as u32]);
        self.observe(Observation::Stack(Stack { key: stack, locations, incomplete: None }));
        let request = Request { statement: Some(StatementId(second as u32)), session: None };
        let (at_ns, period_ns) = (START_NS + second * SECOND, 20 * MS);
        let sample = CpuSample { thread, stack, request, at_ns, period_ns, ..CpuSample::default() };
        self.observe(Observation::CpuSample(sample));
    }
}

#[test]
fn late_in_a_recording_slices_are_fine_and_a_long_wait_is_cut_to_the_time_asked_for() {
    let mut script = Script::keeping(Some(KEEP_NS));
    let (old, long) = (script.on_mutex(WORKER, "old", 64), script.on_mutex(OTHER, "long", 128));
    script.wait(&old, 1000, 2000);
    (1..2000).for_each(|second| script.drain(second));
    script.wait(&long, 3000, 1_999_500);
    script.drain(2000);
    let capture = script.recent(1990, 2001);
    let waits = &capture.tables.off_cpu.as_ref().unwrap().samples;
    assert_eq!((capture.slice_ns, capture.threads.len()), (250 * MS, 1));
    assert_eq!(waits.iter().map(|sample| sample.value).sum::<u64>(), 9500 * MS);
}

/// The most heap that the recordings of a watch take in so many hours.
fn peak_bytes(hours: u64) -> u64 {
    let watch = || {
        let (mut script, mut second) = (Script::keeping(Some(KEEP_NS)), 0);
        for _ in 0..hours * 3600 {
            script.add_process(second);
            second += 1;
            script.drain(second);
            if second % 60 == 0 {
                assert!(script.recent(second - 30, second).statements.len() < 40);
            }
            if is_due_for_renewal(
                Duration::from_secs(second),
                script.profile.is_crowded(),
                renewal_period(Duration::from_secs(300)),
            ) {
                (script, second) = (Script::keeping(Some(KEEP_NS)), 0);
            }
        }
    };
    allocation_counter::measure(watch).bytes_max
}

#[test]
fn a_day_takes_no_more_memory_than_an_hour() {
    let [hour, day] = [1, 24].map(peak_bytes);
    assert!(day <= hour + hour / 10, "{day} against {hour}");
}
