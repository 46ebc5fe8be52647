//! The locks of language runtimes and of C++ libraries.

use super::{Meaning, Patterns, Problem, Program};
use crate::capture::LockKind;

pub struct Runtimes;

const GIL: &str = "GIL";
const MONITOR: &str = "Java monitor";

#[rustfmt::skip]
const FRAMES: &[(Meaning, Patterns)] = &[
    // Python waits for it on a condition inside this variable, 5 ms at a time.
    (Meaning::SingleLock(GIL), &["PyRuntime", "take_gil"]),
    (Meaning::Lock(LockKind::Mutex, MONITOR), &["ObjectMonitor::enter*", "ObjectMonitor::EnterI"]),
    // absl's names have an inline namespace, which differs between builds.
    (Meaning::ParkedLock, &["absl::*Mutex::LockSlow", "tbb::detail::r1::wait_on_address"]),
    (Meaning::Wrapper, &[
        "absl::*Mutex*", "absl::*synchronization_internal::*", "AbslInternalPerThreadSem*",
        "tbb::detail::r1::*_address*", "tbb::detail::d1::*mutex*", "tbb::detail::d1::*wait*",
        "ObjectMonitor::*",
        "ObjectSynchronizer::*", "SharedRuntime::*monitor*", "InterpreterRuntime::monitor*",
        "os::PlatformEvent::*", "PlatformEvent::*", "take_gil", "drop_gil",
    ]),
    (Meaning::Idle, &[
        "runtime.stopm", "runtime.sysmon", "runtime.notetsleep*", "runtime.netpoll",
        "runtime.templateThread", "runtime.stoplockedm",
    ]),
];

impl Program for Runtimes {
    fn name(&self) -> &'static str {
        "runtimes"
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        FRAMES
    }

    fn lock_title(&self, _: LockKind, name: &str) -> Option<&'static str> {
        match name {
            GIL => Some("Python's GIL"),
            MONITOR => Some("Java monitors"),
            _ => None,
        }
    }

    fn remedy(&self, problem: Problem) -> Option<String> {
        let remedy = match problem {
            Problem::Lock(_, GIL) => {
                "Make blocking C calls release the GIL (ctypes.CDLL, not PyDLL; \
                 Py_BEGIN_ALLOW_THREADS), and move long computations to other processes."
            }
            Problem::Lock(_, MONITOR) => {
                "`jcmd PID Thread.print` names the monitor and its owner. Shorten that synchronized \
                 block, or give each thread an object of its own."
            }
            _ => return None,
        };
        Some(remedy.into())
    }
}
