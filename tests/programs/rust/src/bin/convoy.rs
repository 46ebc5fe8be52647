//! One thread holds a lock long while eight queue, beside a lesser lock and 100 idle workers.
//! The argument chooses the lock: `std`, `std-rwlock` or `parking_lot`.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, RwLock};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

static CACHE_LOCK: Mutex<()> = Mutex::new(());
static INDEX_LOCK: RwLock<()> = RwLock::new(());
static PARKING_LOCK: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
static STATS_LOCK: Mutex<()> = Mutex::new(());
static WAIT_NS: AtomicU64 = AtomicU64::new(0);

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[inline(always)]
fn hold<Guard>(lock: impl FnOnce() -> Guard, time: Duration) {
    let start = Instant::now();
    let guard = lock();
    WAIT_NS.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    sleep(time);
    drop(guard);
    // An unlock in tail position would lose its caller's frame.
    black_box(());
}

#[inline(never)]
fn evict(kind: &str) {
    match kind {
        "std" => hold(|| CACHE_LOCK.lock(), ms(60)),
        "std-rwlock" => hold(|| INDEX_LOCK.write(), ms(60)),
        _ => hold(|| PARKING_LOCK.lock(), ms(60)),
    }
}

#[inline(never)]
fn lookup(kind: &str) {
    match kind {
        "std" => hold(|| CACHE_LOCK.lock(), ms(0)),
        "std-rwlock" => hold(|| INDEX_LOCK.read(), ms(0)),
        _ => hold(|| PARKING_LOCK.lock(), ms(0)),
    }
}

#[inline(never)]
fn update_stats(_kind: &str) {
    let _guard = STATS_LOCK.lock();
    sleep(ms(2));
}

#[inline(never)]
fn idle_worker(kind: &str) {
    if kind == "parking_lot" {
        parking_lot::Condvar::new().wait(&mut parking_lot::Mutex::new(()).lock());
    } else {
        drop(Condvar::new().wait_while(Mutex::new(()).lock().unwrap(), |()| true));
    }
}

fn main() {
    let kind: &str = std::env::args().nth(1).expect("which lock?").leak();
    for _ in 0..100 {
        thread::spawn(|| idle_worker(kind));
    }
    sleep(ms(100));
    fixture::ready();

    let end = Instant::now() + ms(2000);
    let crews = [(1, evict as fn(&str), ms(10)), (8, lookup, ms(5)), (2, update_stats, ms(1))];
    thread::scope(|scope| {
        for (threads, step, rest) in crews {
            for _ in 0..threads {
                scope.spawn(move || {
                    while Instant::now() < end {
                        step(kind);
                        sleep(rest);
                    }
                });
            }
        }
    });
    println!("wait_ns {}", WAIT_NS.load(Relaxed));
    fixture::done();
}
