//! Advice that must not be given.

use super::*;

fn advice(b: &Builder, id: &str) -> String {
    only(b, id, &[]).advice.to_string()
}

/// `holder` sleeps with a lock for which `waiter` waits.
fn sleeping_holder(waiter: &str, holder: &str) -> String {
    let mut b = busy(1);
    let lock = b.lock(Some("table_lock"), LockKind::Mutex, 50 * MS);
    b.wait(&format!("{waiter};pthread_mutex_lock"), lock, 400, 8 * SECOND);
    b.thread(101, "holder");
    b.add(|t| &mut t.holders, &format!("{holder};pthread_mutex_unlock"), lock, 400, 8 * SECOND);
    let cause = Cause::Wait(WaitReason::Pipe);
    b.capture.locks[0].holder_waits.push(HolderWait { cause, stack: None, wait_ns: 7 * SECOND });
    advice(&b, "lock-contention")
}

#[test]
fn only_own_code_that_blocks_where_the_waiters_would_not_is_told_to_let_go() {
    let lets_go = |waiter, holder| sleeping_holder(waiter, holder).contains("let go");
    assert!(lets_go("main;look_up", "main;save"));
    assert!(!lets_go("main;write_log", "main;write_log"));
    assert!(!lets_go("main;look_up", "main;libjvm.so!G1CollectedHeap::attempt_allocation_slow"));
    assert!(!lets_go("main;look_up", "main;python3!_PyEval_EvalFrameDefault;python3!save"));
}

#[test]
fn churn_gets_no_tunable_whatever_its_sizes() {
    for (site, bytes) in [("python3!_PyObject_Malloc", 48), ("libz.so.1!deflate", 64 << 10)] {
        let mut b = Builder::default();
        b.allocate(&format!("main;{site};malloc"), 3_000_000, bytes);
        assert_eq!(
            advice(&b, "allocation-churn"),
            "--view alloc-calls shows which work makes the calls."
        );
    }
}

#[test]
fn neither_the_targets_own_service_nor_a_tracer_is_told_to_wait() {
    let beside = |name: &str| {
        let mut b = Builder::default();
        b.capture.cpus = 2;
        b.cpu("main;serve", SECOND);
        b.add(|t| &mut t.run_queue, "main;serve", Cause::None, 5000, 8 * SECOND);
        gauge(&mut b, Gauge::NEIGHBOUR_CPU_NS, name, 0, 18 * SECOND);
        gauge(&mut b, Gauge::NEIGHBOUR_PID, name, 7, 7);
        advice(&b, "cpu-starvation").contains("can wait")
    };
    assert_eq!(["gzip", "db", "stalltrace"].map(beside), [true, false, false]);
}

#[test]
fn a_memory_limit_is_found_without_counters_of_refaults_and_raised_only_with_room() {
    let mut b = busy(1);
    b.wait("main;serve;libc.so.6!pread;io_schedule_[k]", DISK, 40_000, 30 * SECOND);
    gauge(&mut b, Gauge::MEMORY_LIMIT_BYTES, "/g", 64 << 20, 64 << 20);
    gauge(&mut b, Gauge::MEMORY_USED_BYTES, "/g", 64 << 20, 64 << 20);
    gauge(&mut b, Gauge::RECLAIMED_BYTES, "/g", 0, 400 << 20);
    only(&b, "memory-pressure", &["limit of 64.0 MiB", "does not count", "Before you raise it"]);
    gauge(&mut b, Gauge::REFAULTED_BYTES, "/g", 0, 400 << 20);
    gauge(&mut b, Gauge::MEMORY_CEILING_BYTES, "/g/memory.high", 0, 100 << 20);
    assert!(!advice(&b, "memory-pressure").contains("echo"));
    b.capture.gauges.pop();
    gauge(&mut b, Gauge::MEMORY_CEILING_BYTES, "/g/memory.high", 0, 1 << 30);
    only(&b, "memory-pressure", &["`echo 268435456 > /g/memory.high`"]);
}

#[test]
fn growth_that_has_ended_or_fills_a_reserve_that_fits_is_no_finding() {
    let findings = |seconds_of_growth: u64, reserve_grows: bool, room_mib: u64| {
        let reading = |second: u64| {
            let grown_bytes = second.min(seconds_of_growth) * (3 << 20);
            MemoryReading {
                at_ns: second * SECOND,
                anonymous_bytes: (100 << 20) + grown_bytes,
                reserved_bytes: Some((400 << 20) + u64::from(reserve_grows) * grown_bytes),
                writable_bytes: Some(400 << 20),
                heap_bytes: Some(0),
                ..MemoryReading::default()
            }
        };
        let mut b = busy(1);
        let room = Some(Room { bytes: room_mib << 20, cgroup: None });
        b.capture.memory.push(Memory {
            readings: (0..=10).map(reading).collect(),
            room,
            ..Memory::default()
        });
        ids(&b).len()
    };
    assert_eq!([findings(10, true, 9000), findings(10, false, 100)], [1, 1]);
    assert_eq!([findings(10, false, 9000), findings(4, true, 9000)], [0, 0]);
}
