//! Eight threads allocate known amounts.

use std::hint::black_box;

const THREADS: usize = 8;
const ROUNDS: usize = 250;

#[repr(align(256))]
struct Aligned {
    _bytes: [u8; 512],
}

#[inline(never)]
fn by_box() {
    black_box(Box::new([1u8; 72]));
}

#[inline(never)]
fn by_zeroed() {
    black_box(vec![0u8; black_box(300)]);
}

#[inline(never)]
fn by_growth() {
    let mut bytes = black_box(Vec::<u8>::with_capacity(50));
    bytes.reserve_exact(5000);
    black_box(bytes);
}

#[inline(never)]
fn by_aligned() {
    black_box(Box::new(Aligned { _bytes: [1; 512] }));
}

#[inline(never)]
fn worker() {
    for _ in 0..ROUNDS {
        by_box();
        by_zeroed();
        by_growth();
        by_aligned();
    }
    black_box(());
}

fn main() {
    fixture::ready();
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(worker);
        }
    });
    println!("rounds {}", THREADS * ROUNDS);
    fixture::done();
}
