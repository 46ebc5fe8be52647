//! One boot of Linux 5.10, whose verifier is the strictest. `cargo xtask vm` has the other kernels.

use stalltrace_tests::binary;
use stalltrace_tests::guest::Guest;
use stalltrace_tests::guest_checks::assert_traces;

#[test]
fn linux_5_10() {
    let guest = Guest::new("5.10", false, binary());
    // A plain `cargo test` has a binary that needs libraries.
    guest.add_program(binary());
    assert_traces(&guest);
}
