//! A method that is inlined into a function.

struct Cache;

impl Cache {
    #[inline(always)]
    fn grow(&self, size: usize) -> Vec<u8> {
        std::hint::black_box(Vec::with_capacity(size))
    }
}

#[inline(never)]
fn insert(size: usize) -> usize {
    Cache.grow(size).capacity()
}

fn main() {
    println!("{}", insert(std::env::args().count()));
}
