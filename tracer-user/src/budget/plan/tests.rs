use super::*;

/// Runs 20 s in steps of 1 ms. `load` is the share of a CPU that malloc's probe would take.
/// Gives the plan, the overhead, and the time that windows covered.
fn simulate(seed: u64, load: impl Fn(u64) -> f64) -> (Plan, f64, u64) {
    let mut plan = Plan::new(0.02, false, seed);
    [Probe::Malloc, Probe::Free, Probe::Consolidate].into_iter().for_each(|probe| plan.add(probe));
    let (mut spent_ns, mut covered_ns) = (0.0, 0);
    for now_ns in (1..=20_000).map(|ms| ms * 1_000_000) {
        let mut costs = [0.0; PROBES];
        if plan.is_steady(Probe::Malloc) {
            costs[Probe::Malloc as usize] = load(now_ns) * 1e6;
        } else if plan.next_window_ns().is_some_and(|at_ns| at_ns <= now_ns) {
            costs[Probe::Malloc as usize] = load(now_ns);
            let Period { probes, until_ns, .. } = plan.window_held(now_ns, &costs);
            covered_ns += until_ns - probes[0].1;
            costs[Probe::Malloc as usize] = load(now_ns) * plan.window_ns() as f64 + 300e3;
        }
        spent_ns += costs[Probe::Malloc as usize];
        plan.account(now_ns, 1e6, &costs, 0.0);
    }
    (plan, spent_ns / 20e9, covered_ns)
}

#[test]
fn a_rate_that_fits_stays_exact() {
    let (plan, _, covered_ns) = simulate(1, |_| 0.01);
    assert!(plan.is_steady(Probe::Malloc) && covered_ns == 0);
}

#[test]
fn a_hot_probe_uses_what_is_planned_and_its_windows_cover_all_the_time() {
    for seed in 0..20 {
        let (plan, overhead, covered_ns) = simulate(seed, |_| 1.0);
        assert!((PLANNED..0.7).contains(&(overhead / 0.02)), "{overhead}");
        assert!(covered_ns.abs_diff(20_000_000_000) < 200_000_000, "{covered_ns}");
        assert!(plan.is_windowed(Probe::Free) && plan.is_steady(Probe::Consolidate));
    }
}

#[test]
fn a_probe_that_cools_is_armed_for_good_again() {
    let (plan, _, _) = simulate(1, |now_ns| if now_ns < 1_000_000_000 { 1.0 } else { 0.001 });
    assert!(plan.is_steady(Probe::Malloc) && plan.is_steady(Probe::Free));
}

#[test]
fn a_probe_that_is_barely_too_hot_gets_long_windows() {
    let (plan, overhead, _) = simulate(1, |_| 0.04);
    assert!(plan.window_ns() > 10_000_000 && overhead < 0.02, "{} {overhead}", plan.window_ns());
}

#[test]
fn the_search_for_blocks_does_not_shorten_the_windows_that_see_them_freed() {
    let (mut plan, _, _) = simulate(1, |_| 0.04);
    let (before_ns, mut shares) = (plan.window_ns(), [0.0; PROBES]);
    (shares[Probe::Malloc as usize], shares[Probe::Returns as usize]) = (0.04, 0.6);
    plan.seek_blocks(true, 20_000_000_000);
    plan.window_held(20_001_000_000, &shares);
    assert_eq!(plan.window_ns(), before_ns);
}

#[test]
fn a_burst_is_paid_from_savings_unless_it_was_there_from_the_start() {
    let is_steady_after = |burst_ms: std::ops::Range<u64>| {
        let mut plan = Plan::new(0.02, false, 1);
        plan.add(Probe::Malloc);
        for ms in 0..50 {
            let mut costs = [0.0; PROBES];
            costs[Probe::Malloc as usize] = if burst_ms.contains(&ms) { 300e3 } else { 0.0 };
            plan.account((ms + 1) * 1_000_000, 1e6, &costs, 0.0);
        }
        plan.is_steady(Probe::Malloc)
    };
    assert_eq!([1..21, 0..5, 0..20].map(is_steady_after), [true, true, false]);
}

#[test]
fn windows_that_are_costly_to_arm_keep_to_the_budget_from_the_first_seconds() {
    let spent_ns = |seed| {
        let (mut plan, mut spent_ns) = (Plan::new(0.02, false, seed), 0.0);
        plan.add(Probe::Malloc);
        for now_ns in (1..=10_000).map(|ms| ms * 1_000_000) {
            let mut costs = [0.0; PROBES];
            if plan.is_steady(Probe::Malloc) {
                costs[Probe::Malloc as usize] = 1e6;
            } else if plan.next_window_ns().is_some_and(|at_ns| at_ns <= now_ns) {
                plan.window_held(now_ns, &[1.0; PROBES]);
                costs[Probe::Malloc as usize] = 30e6;
            }
            spent_ns += costs[Probe::Malloc as usize];
            plan.account(now_ns, 1e6, &costs, 0.0);
        }
        spent_ns
    };
    let overhead = (0..20).map(spent_ns).sum::<f64>() / 20.0 / 10e9;
    assert!((PLANNED..0.7).contains(&(overhead / 0.02)), "{overhead}");
}
