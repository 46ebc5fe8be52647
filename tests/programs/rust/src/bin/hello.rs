//! Says hello, and allocates for it.

// The library brings the allocator that the features choose.
use fixture as _;

#[inline(never)]
fn greeting(name: &str) -> String {
    let mut text = String::with_capacity(std::hint::black_box(77));
    text.extend(["Hello, ", name, "!"]);
    text
}

fn main() {
    println!("{}", greeting(std::hint::black_box("world")));
}
