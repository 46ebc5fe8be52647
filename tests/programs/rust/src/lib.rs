//! The protocol of `fixture.h`, for the Rust programs.

use std::io::stdin;

#[cfg(feature = "jemalloc")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

pub fn ready() {
    println!("ready");
    stdin().lines().next();
}

pub fn done() {
    println!("done");
    stdin().lines().count();
}
