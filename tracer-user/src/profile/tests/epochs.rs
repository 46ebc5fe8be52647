use super::*;
use crate::capture::{Label, LabelId};

/// Five seconds of a lock's waits under two labels, and of a gauge.
fn recording(closes_epochs: bool) -> Capture {
    let mut script = Script::new();
    for file in ["log", "data"] {
        script.observe(Observation::Label(Label([("file".into(), file.into())].into())));
    }
    let waiter = script.on_mutex(WORKER, "read", 64);
    for second in 0..5 {
        let (from_ms, label) = (second * 1000, Some(LabelId(u32::from(second >= 3))));
        script.woken(&Waiter { label, ..waiter.clone() }, (from_ms, from_ms + 600), OTHER, "evict");
        let (name, subject, at_ns) =
            ("size_bytes".into(), "heap".into(), START_NS + (from_ms + 1000) * MS);
        script.observe(Observation::Gauge { name, subject, at_ns, value: 10 * second });
        if closes_epochs {
            script.observe(Observation::Drained { until_ns: at_ns });
        }
    }
    script.finish(5000)
}

#[test]
fn merged_epochs_are_what_one_long_epoch_would_be() {
    assert_eq!(recording(true), recording(false));
}

#[test]
fn weights_keep_their_labels_and_gauges_their_readings() {
    let capture = recording(true);
    let waited_ms = |file: &str| {
        let samples = capture.tables.off_cpu.iter().flat_map(|table| &table.samples);
        samples
            .filter(|s| capture[s.label.unwrap()].0["file"] == file)
            .map(|s| s.value)
            .sum::<u64>()
            / MS
    };
    assert_eq!([waited_ms("log"), waited_ms("data")], [1800, 1200]);
    let readings: Vec<_> = (0..5).map(|second| ((second + 1) * 1000 * MS, 10 * second)).collect();
    assert_eq!(capture.gauges[0].readings, readings);
}
