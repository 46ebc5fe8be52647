use super::*;
use crate::capture::LockKind;
use crate::programs::WaitEvent;

const FUTEX: u32 = WaitClass::FUTEX;
const UNINTERRUPTIBLE: u32 = WaitClass::UNINTERRUPTIBLE;

fn class_of(stack: &str, flags: u32, object: Option<Object>) -> String {
    let mut script = Script::new();
    let waiter =
        Waiter { object: object.map(Into::into), ..script.waiter(WORKER, stack, flags, 0x1008) };
    script.woken(&waiter, (0, 100), OTHER, "release");
    cause(&script.finish(100))
}

#[test]
fn the_frames_tell_the_class() {
    for (stack, flags, expected) in [
        ("get;pthread_mutex_lock;__lll_lock_wait", FUTEX, "mutex 0x1008"),
        ("get;pthread_rwlock_rdlock", FUTEX | WaitClass::SMALL_VALUE, "rwlock 0x1000"),
        ("get;malloc;__lll_lock_wait_private", FUTEX, "malloc-arena main_arena"),
        ("get;sem_wait", FUTEX, "semaphore 0x1008"),
        ("get;own_lock", FUTEX | WaitClass::LOCKED_VALUE, "futex 0x1008"),
        ("insert;syscall", FUTEX, "rwlock InnoDB latch"),
        ("get;ObjectMonitor::enter;park;pthread_cond_wait", FUTEX, "mutex Java monitor"),
        ("nap;nanosleep;do_nanosleep_[k]", FUTEX, "sleep"),
        ("next_job;pthread_cond_wait", FUTEX, "condition"),
        ("open;MDL_wait::timed_wait;pthread_cond_timedwait", FUTEX, "metadata metadata lock"),
        ("open;MDL_wait::timed_wait;pthread_mutex_lock", FUTEX, "mutex 0x1008"),
        ("main;pthread_join", FUTEX, "join"),
        ("save;fsync;io_schedule_[k]", UNINTERRUPTIBLE, "disk"),
        ("touch;handle_mm_fault_[k];io_schedule_[k]", UNINTERRUPTIBLE, "page-fault"),
        (
            "save;write;ext4_write_[k];down_write_[k]",
            UNINTERRUPTIBLE,
            "kernel kernel lock in ext4_write",
        ),
        ("serve;recv;unix_stream_recvmsg_[k]", 0, "network"),
        ("serve;ep_poll_[k]", 0, "poll"),
        (
            "protect;vma_modify_[k];__vma_start_write_[k];__vma_enter_locked_[k]",
            UNINTERRUPTIBLE,
            "kernel VMA lock",
        ),
        (
            "save;xfs_buf_lock_[k];down_[k];__down_[k];__down_common_[k]",
            UNINTERRUPTIBLE,
            "kernel kernel lock in xfs_buf_lock",
        ),
        (
            "runtime.chansend;runtime.lock2;runtime.semasleep;runtime.futexsleep",
            FUTEX,
            "mutex Go's runtime lock in runtime.chansend",
        ),
    ] {
        assert_eq!(class_of(stack, flags, None), expected, "{stack}");
    }
}

#[test]
fn what_the_registers_point_at_gives_the_name() {
    let member = Object::Variable { name: "pool".into(), offset: 0x48 };
    assert_eq!(
        class_of("pthread_rwlock_wrlock", FUTEX | WaitClass::SMALL_VALUE, Some(member)),
        "rwlock pool+0x40"
    );
    assert_eq!(class_of("flock;sys_flock_[k]", 0, Some(Object::File("/a".into()))), "file /a");
    let event =
        WaitEvent::Lock { kind: LockKind::PostgresLock, name: "tuple".into(), single: false };
    assert_eq!(
        class_of("ep_poll_[k]", WaitClass::WAIT_EVENT, Some(Object::Event(event))),
        "postgres-lock tuple"
    );
}

#[test]
fn waits_that_our_probes_cause_are_the_tracers_and_no_lock() {
    let maps = "grow;mmap;vm_mmap_pgoff_[k];down_write_killable_[k]";
    let writes = "save;write;ext4_write_[k];down_write_[k]";
    let patching = UNINTERRUPTIBLE | WaitClass::WHILE_PATCHING;
    assert_eq!(class_of(maps, UNINTERRUPTIBLE, None), "kernel mmap_lock");
    assert_eq!(class_of(maps, patching, None), "tracer");
    assert_eq!(class_of(writes, patching, None), "kernel kernel lock in ext4_write");
    assert_eq!(class_of("malloc;handle_swbp_[k];down_read_[k]", UNINTERRUPTIBLE, None), "tracer");
    assert_eq!(
        class_of("fork;uprobe_start_dup_mmap_[k];percpu_rwsem_wait_[k]", UNINTERRUPTIBLE, None),
        "tracer"
    );
}

#[test]
fn waits_without_a_stack_are_shared_out_by_the_odds_of_those_with_one() {
    let mut script = Script::new();
    let [often, seldom] = ["often", "seldom"].map(|site| script.on_mutex(WORKER, site, 64));
    script.summed(&often, 0, 1, MS, 30);
    script.summed(&seldom, 0, 1, MS, 10);
    script.summed(&Waiter { stack: NO_STACK, ..often }, 0, 80, MS, 0);
    let capture = script.finish(1000);
    assert_eq!(
        totals(&capture, &capture.tables.off_cpu),
        [("often", 61, 61 * MS), ("seldom", 21, 21 * MS)]
    );
    assert_eq!(capture.locks[0].histogram, [0, 0, 0, 0, 0, 82]);
}
