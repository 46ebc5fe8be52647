//! A reader takes a lock again while a writer queues between its two reads. Both hang for good.

use std::sync::RwLock;
use std::thread::{sleep, spawn};
use std::time::Duration;

static LEDGER: RwLock<u64> = RwLock::new(0);

#[inline(never)]
fn read_height() -> u64 {
    *LEDGER.read().unwrap()
}

#[inline(never)]
fn sum_blocks() -> u64 {
    let first = LEDGER.read().unwrap();
    spawn(append_block);
    // It fails once the writer has queued.
    while LEDGER.try_read().is_ok() {
        sleep(Duration::from_millis(10));
    }
    *first + read_height()
}

#[inline(never)]
fn append_block() {
    *LEDGER.write().unwrap() += 1;
}

fn main() {
    let seconds = std::env::args().nth(1).unwrap().parse().unwrap();
    let reader = spawn(sum_blocks);
    sleep(Duration::from_millis(300));
    fixture::ready();
    sleep(Duration::from_secs_f64(seconds));
    println!("stuck {}", u8::from(!reader.is_finished()));
    fixture::done();
}
