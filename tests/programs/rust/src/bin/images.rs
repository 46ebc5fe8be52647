//! Fills and drops one large buffer after another, for a second.

use std::time::Instant;

fn main() {
    fixture::ready();
    let start = Instant::now();
    while start.elapsed().as_secs() < 1 {
        std::hint::black_box(vec![1u8; 16 << 20]);
    }
    fixture::done();
}
