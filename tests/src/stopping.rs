//! The ways to stop a tracer while its probes are armed.

use crate::traces::Text;
use crate::{Cgroup, Target, Tracer, sleep_ms, stalltrace};
use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Sigstop,
    CtrlZ,
    FrozenCgroup,
}

/// A loop of allocations, at work. An armed probe makes it a hundred times slower.
pub fn tight_loop() -> Target {
    let mut target = Target::fixture("rates.c", &["tight", "600"]);
    target.go();
    target
}

/// Traces a [`tight_loop`], and stops the tracer inside five windows, for as long as `meanwhile` takes.
pub fn inside_windows(target: &Target, stop: Stop, meanwhile: impl Fn()) {
    let text = Text::of(target.pid());
    let start_of_malloc = || target.read_memory(target.truth()["malloc_at"], 256);
    let pristine = start_of_malloc();
    let cgroup = (stop == Stop::FrozenCgroup).then(Cgroup::with_freezer);
    let command = cgroup.as_ref().map_or_else(stalltrace, Cgroup::stalltrace);
    let tracer = Tracer::start_with(command, &["-p", &target.pid().to_string(), "--budget", "50"]);
    let set_stopped = |is_stopped: bool| match stop {
        Stop::Sigstop => {
            tracer.process.signal(if is_stopped { libc::SIGSTOP } else { libc::SIGCONT })
        }
        Stop::CtrlZ => {
            tracer.process.signal_group(if is_stopped { libc::SIGTSTP } else { libc::SIGCONT })
        }
        Stop::FrozenCgroup => cgroup.as_ref().unwrap().freeze(is_stopped),
    };
    for _ in 0..5 {
        let start = Instant::now();
        while start_of_malloc() == pristine {
            assert!(start.elapsed().as_secs() < 20, "malloc is not being probed");
        }
        set_stopped(true);
        // Nothing can end a frozen tracer, so it is thawed after a failure too.
        let outcome = panic::catch_unwind(AssertUnwindSafe(&meanwhile));
        set_stopped(false);
        outcome.unwrap_or_else(|failure| panic::resume_unwind(failure));
        sleep_ms(200);
    }
    tracer.stop().folded("alloc-calls").assert_has("hot_loop");
    assert!(Text::of(target.pid()) == text, "a breakpoint was left behind");
}
