use super::*;
use crate::capture::builder::{Builder, MS, SECOND, troubled};

#[test]
fn the_site_is_the_frame_marked_with_a_star() {
    for (view, stacks) in [
        (
            View::AllocCalls,
            &[
                "main;alloc_root;*my_malloc;malloc",
                "main;*parse;libc.so.6!__GI___strdup;libc.so.6!__GI___libc_malloc",
                "main;load;libc.so.6!*fopen;libc.so.6+0x761a0;malloc",
                "main;*add;std::vector<int>::push_back_[i];std::allocator<int>::allocate_[i];operator new;malloc",
                "main;*app::add;<T as alloc::string::ToString>::to_string;alloc::raw_vec::finish_grow;__rust_alloc;malloc",
                "main;*<app::Row as core::clone::Clone>::clone;<alloc::vec::Vec<T> as core::clone::Clone>::clone;malloc",
                "main;*zmalloc;libjemalloc.so.2!operator new",
                "main;*get;_rjem_mallocx;arena_choose_hard",
                "main;*mi_open;malloc",
                "main;*Pool::free;free",
                "main;drop;*free_[i];libc.so.6!cfree@GLIBC_2.2.5",
                "main;*db+0x4a0;malloc",
                "main;slow;malloc;libc.so.6!__restore_rt;*on_signal;malloc",
                "libc.so.6+0x1098;libc.so.6+0x891;*std::sys::backtrace::__rust_begin_short_backtrace;malloc",
                "libc.so.6!clone3;libc.so.6!start_thread;*std::thread::_State_impl<F>::_M_run;malloc",
                "[incomplete: lost];*malloc",
            ][..],
        ),
        (
            View::LockWait,
            &[
                "main;*get;std::lock_guard<std::mutex>::lock_guard_[i];__gthread_mutex_lock_[i];pthread_mutex_lock;libc.so.6+0x860;futex_wait_[k]",
                "main;*fill;malloc;libc.so.6+0x97000;__lll_lock_wait_private;futex_wait_[k]",
                "main;*app::put;core::ptr::drop_in_place<MutexGuard<u8>>;<lock_api::mutex::MutexGuard<R,T> as core::ops::drop::Drop>::drop;parking_lot::raw_mutex::RawMutex::unlock_slow;syscall",
                "main;*heap_update;XactLockTableWait;LockAcquire;db+0x40;ProcSleep;WaitLatch;libc.so.6!epoll_wait",
                "main;*flush;libc.so.6!fsync;io_schedule_[k]",
            ],
        ),
        (View::AllocTime, &["main;parse;malloc;*_int_malloc"]),
        (View::Cpu, &["main;libc.so.6!read;*copy_to_user_[k]"]),
    ] {
        for marked in stacks {
            let mut b = Builder::default();
            let stack = b.stack(&marked.replace('*', ""));
            let expected = marked.split('*').nth(1).unwrap().split(';').next().unwrap();
            let site = Analysis::new(&b.capture).site(view, stack);
            assert_eq!(
                site,
                expected.trim_end_matches("_[i]").trim_end_matches("_[k]"),
                "{marked}"
            );
        }
    }
}

#[test]
fn views_add_up_their_tables() {
    let capture = troubled();
    let analysis = Analysis::new(&capture);
    let totals = [
        (View::AllocCalls, 4_010_012),
        (View::AllocBytes, 4_000_000 * 48 + 10_000 * 200 + (12 << 20)),
        (View::AllocTime, 1240 * MS),
        (View::Cpu, 3240 * MS),
        (View::OffCpu, 18_200 * MS),
        (View::LockWait, 8200 * MS),
        (View::LockHolder, 8200 * MS),
    ];
    for (view, total) in totals {
        assert_eq!(analysis.total_of(view).unwrap().total, total, "{view}");
        assert_eq!(
            analysis.sites(view, usize::MAX).iter().map(|site| site.value).sum::<u64>(),
            total
        );
    }
    let complete = analysis.total_of(View::AllocCalls).unwrap().complete_share;
    assert!((complete - 4_000_012.0 / 4_010_012.0).abs() < 1e-12);
    assert_eq!(analysis.sizes()["my_malloc"], [(6, 4_000_000)]);
}

#[test]
fn a_crop_without_an_end_keeps_all_that_follows() {
    let mut capture = troubled();
    crop(&mut capture, 4 * SECOND..u64::MAX);
    assert_eq!(capture.duration_ns, 6 * SECOND);
}

#[test]
fn only_nameless_sites_ask_for_a_debug_file() {
    let mut b = Builder::default();
    b.allocate("libc.so.6+0x271;main;malloc", 100, 8);
    assert!(Analysis::new(&b.capture).modules_lacking_names().is_empty());
    b.allocate("main;db+0x4a0;malloc", 100, 8);
    assert_eq!(Analysis::new(&b.capture).modules_lacking_names(), [&b.capture.modules[1]]);
}
