//! How the budget is divided. Each part is the most that one kind of sampling may take of it, and is
//! thinned if all together take too much. Uprobes get what the others leave of [`PLANNED`].

/// The rest covers what nothing measures, above all the caches that we disturb: a saturated server
/// loses about half as much again as is measured.
pub const PLANNED: f64 = 0.55;

pub const HOOKS: f64 = 0.12;
pub const CENSUS: f64 = 0.15;
/// The hook on wake-ups, while a lock is waited for at length.
pub const STALLS: f64 = 0.15;
pub const WAIT_STACKS: f64 = 0.04;
pub const WAKER_STACKS: f64 = 0.04;
/// Reading the stacks of sleeping threads. Long waits matter most, so this alone is never thinned.
pub const SLEEPERS: f64 = 0.15;
pub const FAULT_STACKS: f64 = 0.04;
pub const FAULT_COUNTING: f64 = 0.2;
/// The socket census, and the search for the other ends of waits.
pub const SOCKETS: f64 = 0.08;
pub const MEMORY_READINGS: f64 = 0.02;
pub const HEAP_SURVEYS: f64 = 0.03;

/// Uprobes get this much even if the other work takes it all, and the second when thinning can do
/// no more. They get twice that while the blocks of a growing heap are sought. What they do not use of
/// it goes to the hooks' windows.
pub const LEAST_FOR_UPROBES: [f64; 2] = [0.15, 0.1];
