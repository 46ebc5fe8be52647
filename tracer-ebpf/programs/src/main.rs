//! The kernel programs of stalltrace. They load on Linux 5.10, which shapes them: see
//! `walk.rs` for how a deep loop gets past that verifier.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod allocator;
mod arch;
mod census;
mod classify;
mod descriptors;
mod fastbins;
mod fetch;
mod files;
mod functions;
mod kernel_names;
mod lifecycle;
mod maps;
mod off_cpu;
mod output;
mod probe;
mod requests;
mod rules;
mod samples;
mod saved;
mod sched;
mod size_gates;
mod slow_paths;
mod task;
mod wait_events;
mod walk;
mod window;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses any program that can get here.
    loop {}
}
