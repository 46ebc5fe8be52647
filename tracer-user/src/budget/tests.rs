//! All loops together, against a simulated host.

use super::*;
use stalltrace_common::control::Probe;

const STEP_NS: u64 = 1_000_000;
const SECONDS: u64 = 30;
const CPU_PERIOD_NS: u64 = 10_000_000;

/// What each kind of work would take of a CPU if nothing held it back.
#[derive(Clone, Copy, Default)]
struct Host {
    /// The switches of all processes, traced or not.
    hooks: f64,
    /// For the target's part of those, while the hooks are attached.
    wait_stacks: f64,
    malloc: f64,
    forks: f64,
    /// The time that one census takes.
    census_ns: f64,
}

const DATABASE: Host =
    Host { hooks: 0.03, wait_stacks: 0.1, malloc: 0.4, forks: 0.0, census_ns: 80e3 };

#[derive(Debug, Default)]
struct Outcome {
    overhead: f64,
    hooked_share: f64,
    hook_windows: u64,
    malloc_windows: u64,
    longest_gap_ns: u64,
    ends_exact: bool,
}

fn simulate(share: f64, seed: u64, host_at: impl Fn(u64) -> Host) -> Outcome {
    let mut budget = Budget::new(Some(share), false, CPU_PERIOD_NS, seed);
    budget.plan.add(Probe::Malloc);
    let (mut hooking, mut unbooked) = (Hooking::new(Some(share), 0, seed), HookCosts::default());
    let (mut outcome, mut turned_ns, step_ns) = (Outcome::default(), 0, STEP_NS as f64);
    for now_ns in (1..=SECONDS * 1000).map(|step| step * STEP_NS) {
        let (host, settings, mut costs) = (host_at(now_ns), budget.settings(), Costs::default());
        let mut work = |work: Work, share: f64| costs.work_ns[work as usize] = share * step_ns;
        work(Work::Forks, host.forks);
        work(Work::CpuSamples, 15e3 / settings.cpu_period_ns as f64);
        if hooking.hooked() != Hooked::Off {
            work(Work::Switches, host.hooks);
            work(Work::WaitStacks, host.wait_stacks / (1.0 + settings.stack_gap_ns as f64 / 50e3));
            unbooked.hooks_ns += host.hooks * step_ns;
            outcome.hooked_share += 1e-3 / SECONDS as f64;
        }
        if now_ns >= hooking.due_ns().unwrap_or(turned_ns + cadence::TICK_NS) {
            let before = hooking.hooked();
            let next = hooking.turn(now_ns, unbooked, &settings);
            let has_census = (before, next) != (Hooked::Always, Hooked::Always);
            let has_changed = (before == Hooked::Off) != (next == Hooked::Off);
            costs.own_ns = f64::from(has_census) * host.census_ns + f64::from(has_changed) * 1e5;
            unbooked = HookCosts {
                hooks_ns: 0.0,
                turn_ns: costs.own_ns,
                targets_share: f64::from(host.wait_stacks > 0.0),
            };
            outcome.hook_windows += u64::from(next.weight() > 0);
            outcome.longest_gap_ns = outcome.longest_gap_ns.max(now_ns - turned_ns);
            turned_ns = now_ns;
        }
        let (plan, malloc) = (&mut budget.plan, Probe::Malloc as usize);
        if plan.is_steady(Probe::Malloc) {
            costs.probes_ns[malloc] = host.malloc * step_ns;
        } else if plan.next_window_ns().is_some_and(|at_ns| at_ns <= now_ns) {
            costs.probes_ns[malloc] = host.malloc;
            plan.window_held(now_ns, &costs.probes_ns);
            costs.probes_ns[malloc] = host.malloc * plan.window_ns() as f64;
            costs.arming_ns = 300e3;
            outcome.malloc_windows += 1;
        }
        outcome.overhead += costs.total_ns() / (SECONDS as f64 * 1e9);
        budget.account(now_ns, step_ns, &costs, 0.0);
    }
    outcome.ends_exact = hooking.hooked() == Hooked::Always && budget.plan.is_steady(Probe::Malloc);
    outcome
}

#[test]
fn every_host_keeps_the_budget_and_still_gets_every_kind_of_sample() {
    let hosts = [
        DATABASE,
        Host { hooks: 0.12, census_ns: 50e3, ..Host::default() },
        Host { census_ns: 900e3, ..DATABASE },
        Host { forks: 0.003, ..DATABASE },
    ];
    for (host, share) in hosts.into_iter().flat_map(|host| [(host, 0.01), (host, 0.02)]) {
        for seed in 0..3 {
            let outcome = simulate(share, seed, |_| host);
            assert!(outcome.overhead < 0.9 * share, "{share} {outcome:?}");
            assert!(outcome.hook_windows >= 3, "{share} {outcome:?}");
            assert!(outcome.longest_gap_ns < 1_500_000_000, "{share} {outcome:?}");
            assert!(host.malloc == 0.0 || outcome.malloc_windows >= 15, "{share} {outcome:?}");
        }
    }
}

#[test]
fn the_hooks_get_what_the_uprobes_do_not_need_if_the_switches_are_the_targets() {
    let windows = |malloc, wait_stacks| {
        simulate(DEFAULT_BUDGET, 1, |_| Host { hooks: 0.12, malloc, wait_stacks, ..DATABASE })
            .hook_windows
    };
    let [spare, probed, others] = [windows(0.0, 0.1), windows(0.4, 0.1), windows(0.0, 0.0)];
    assert!(spare > 3 * probed.max(others) / 2, "{spare} {probed} {others}");
}

#[test]
fn a_quiet_host_stays_exact() {
    let quiet = Host { hooks: 0.001, wait_stacks: 0.0005, malloc: 0.002, ..DATABASE };
    let outcome = simulate(DEFAULT_BUDGET, 1, |_| quiet);
    assert!(outcome.hooked_share > 0.999 && outcome.malloc_windows == 0, "{outcome:?}");
}

#[test]
fn a_host_that_calms_down_becomes_exact_again() {
    let host_at = |now_ns| if now_ns < 10_000_000_000 { DATABASE } else { Host::default() };
    let outcome = simulate(DEFAULT_BUDGET, 1, host_at);
    assert!(outcome.ends_exact && (0.6..0.72).contains(&outcome.hooked_share), "{outcome:?}");
}

#[test]
fn a_load_that_comes_and_goes_cannot_spend_the_savings_twice() {
    for period_ms in [100, 400, 2000, 6000] {
        let is_busy = |now_ns: u64| now_ns / STEP_NS % period_ms < period_ms / 2;
        let host_at = |now_ns| if is_busy(now_ns) { DATABASE } else { Host::default() };
        let outcome = simulate(DEFAULT_BUDGET, 1, host_at);
        assert!(outcome.overhead < DEFAULT_BUDGET, "{period_ms} {outcome:?}");
    }
}
