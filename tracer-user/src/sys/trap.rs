//! Two functions to time uprobes on. The kernel emulates the first instruction of one, and
//! single-steps that of the other.

use std::arch::naked_asm;

#[unsafe(naked)]
pub extern "C" fn emulated() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("push rbx", "pop rbx", "ret");
    #[cfg(target_arch = "aarch64")]
    naked_asm!("b 2f", "2:", "ret");
}

#[unsafe(naked)]
pub extern "C" fn stepped() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov eax, 1", "ret");
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x0, 1", "ret");
}
