use super::builder::{Builder, SECOND, troubled};
use super::file::{Fault, decode};
use super::*;

fn encoded(capture: &Capture) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(capture, &mut bytes).unwrap();
    bytes
}

fn with_body(body: &[u8]) -> Vec<u8> {
    [&encoded(&Capture::default())[..20], &zstd::encode_all(body, 1).unwrap()].concat()
}

#[test]
fn a_capture_reads_back_as_it_was_written() {
    assert_eq!(decode(&encoded(&troubled())), Ok(troubled()));
}

#[test]
fn a_fraction_reads_back_to_its_last_bit() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let overhead = Overhead { budget: None, estimated: random.f64() / 100.0 };
        let capture = Capture { overhead, ..Capture::default() };
        assert_eq!(decode(&encoded(&capture)).unwrap().overhead, capture.overhead);
    }
}

#[test]
fn labels_and_gauges_read_back() {
    let mut capture = troubled();
    capture.labels.push(Label([(Label::FILE.into(), "db/wal".into())].into()));
    capture.tables.off_cpu.as_mut().unwrap().samples[0].label = Some(LabelId(0));
    let (name, readings) = (Gauge::MEMORY_USED_BYTES.into(), vec![(0, 5), (SECOND, 7)]);
    capture.gauges.push(Gauge { name, subject: "/db".into(), readings });
    assert_eq!(decode(&encoded(&capture)), Ok(capture));
}

#[test]
fn a_later_releases_kinds_of_lock_and_wait_are_unknown_and_no_damage() {
    assert_eq!(serde_json::from_str::<LockKind>("\"ticket\"").unwrap(), LockKind::Unknown);
    assert_eq!(serde_json::from_str::<WaitReason>("\"gpu\"").unwrap(), WaitReason::Other);
}

#[test]
fn a_file_cut_at_any_byte_is_truncated() {
    let bytes = encoded(&troubled());
    for length in 1..bytes.len() {
        assert_eq!(decode(&bytes[..length]), Err(Fault::Truncated), "{length}");
    }
}

#[test]
fn a_flipped_bit_never_gives_other_data() {
    let (bytes, mut random) = (encoded(&troubled()), fastrand::Rng::with_seed(1));
    for at in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1 << random.u8(..8);
        assert!(decode(&damaged).ok().is_none_or(|capture| capture == troubled()), "{at}");
    }
}

#[test]
fn empty_foreign_and_newer_files_are_told_apart() {
    assert_eq!(decode(b""), Err(Fault::Empty));
    assert_eq!(decode(b"<!doctype html><title>report</title>"), Err(Fault::Foreign));
    let mut newer = encoded(&troubled());
    newer[16] = 2;
    assert_eq!(decode(&newer), Err(Fault::Newer(2)));
}

#[test]
fn unknown_fields_are_skipped_and_a_nan_costs_nothing() {
    let capture = decode(&with_body(br#"{"duration_ns": 5, "added_later": [{"x": 1}]}"#)).unwrap();
    assert_eq!(capture.duration_ns, 5);
    let overhead = Overhead { budget: None, estimated: f64::NAN };
    assert_eq!(
        decode(&encoded(&Capture { overhead, ..troubled() })).unwrap().overhead.estimated,
        0.0
    );
}

#[test]
fn a_small_file_cannot_ask_for_much_memory() {
    assert_eq!(decode(&with_body(&vec![b' '; 40 << 20])), Err(Fault::TooLarge));
    let frames = format!(r#"{{"frames": [{}{{}}]}}"#, "{},".repeat(1_000_000));
    assert_eq!(decode(&with_body(frames.as_bytes())), Err(Fault::TooLarge));
}

#[test]
fn a_dangling_id_is_damage() {
    let mut capture = troubled();
    capture.stacks[0].frames.push(FrameId(999));
    assert_eq!(decode(&encoded(&capture)), Err(Fault::Damaged("it lacks frame 999".into())));
}

#[test]
fn merging_keeps_every_sample_on_its_own_stack_lock_and_host() {
    let mut other = Builder::default();
    other.capture.processes[0].host = "second".into();
    (other.capture.duration_ns, other.capture.slice_ns) = (20 * SECOND, 2 * SECOND);
    other.slow_path("brk", 0);
    let path = other.slow_path("malloc_consolidate", SECOND);
    other.slow("main;other;malloc", path, 1, 720_000_000);
    let lock = other.lock(Some("other_lock"), LockKind::Rwlock, 1);
    other.wait("main;reader", lock, 1, 7);

    let merged = merge(vec![troubled(), other.capture]).unwrap();
    let waits = &merged.tables.off_cpu.as_ref().unwrap().samples;
    let (last, Cause::Lock(lock)) = (waits.last().unwrap(), waits.last().unwrap().cause) else {
        panic!()
    };
    assert_eq!(merged[lock].name.as_deref(), Some("other_lock"));
    assert_eq!(merged[merged[last.stack].frames[1]].name, "reader");
    assert_eq!(merged[merged[last.thread].process].host, "second");
    assert_eq!(waits.iter().map(|sample| sample.slice).max(), Some(4));
    assert_eq!(merged.duration_ns, 20 * SECOND);
    let slow = &merged.tables.slow_paths.as_ref().unwrap().samples;
    assert_eq!(slow[0].cause, slow[1].cause);
    assert_eq!((merged.slow_paths.len(), merged.slow_paths[0].max_ns), (2, SECOND));
    assert_eq!(merged.slow_paths[0].freed_by[0].share, 0.97 / 4.0);
}

#[test]
fn what_two_recordings_both_met_is_one_thing_once_they_are_joined() {
    let gauge = |name: &str, readings| Gauge { name: name.into(), subject: "db".into(), readings };
    let recording = |used: u64| {
        let mut capture = troubled();
        capture.locks[0].histogram = vec![1, used];
        capture.gauges = vec![
            gauge(Gauge::MEMORY_USED_BYTES, vec![(SECOND, used)]),
            gauge(Gauge::NEIGHBOUR_CPU_NS, vec![(0, 0), (SECOND, used)]),
        ];
        capture
    };
    let joined = join(recording(3), recording(4));
    assert_eq!(validate::validate(&joined), Ok(()));
    let names: Vec<_> = joined.locks.iter().map(|lock| lock.name.as_deref().unwrap()).collect();
    assert_eq!(names, ["cache_lock", "main_arena"]);
    assert_eq!(joined.locks[0].histogram, [2, 7]);
    let waited_ns = |capture: &Capture| -> u64 {
        let waits = capture.tables.off_cpu.iter().flat_map(|table| &table.samples);
        waits.filter(|wait| wait.cause == Cause::Lock(LockId(0))).map(|wait| wait.value).sum()
    };
    assert_eq!(waited_ns(&joined), 2 * waited_ns(&troubled()));
    let growths: Vec<_> = joined.gauges.iter().map(Gauge::growth).collect();
    assert_eq!(growths, [1, 7]);
}
