//! Which probes stay armed, and when the others get a window.

use super::bucket::Bucket;
use super::duty_cycle::{DutyCycle, Mean, Repayment};
use super::parts::{LEAST_FOR_UPROBES, PLANNED};
use super::thinning::{THINNEST, Thinning};
use super::{Period, ProbeCosts};
use stalltrace_common::control::{PROBES, Probe};

pub const SHORTEST_WINDOW_NS: u64 = 2_000_000;
/// Well within the time after which the watchdog gives up on us.
pub const LONGEST_WINDOW_NS: u64 = 30_000_000;
/// A window lasts until its hits have cost about this, so that arming is not most of its price.
const WINDOW_COST_NS: f64 = 600e3;
/// Where calls are dense, more windows tell more than longer ones. These then shrink towards this.
const DENSE_WINDOW_NS: f64 = 400e3;
/// A window whose hits cost this many times the target's own time is in a tight loop, whose length CPU
/// samples tell better than more windows would.
const TIGHT_SHARE: f64 = 6.0;
const SHORTEST_PERIOD_NS: f64 = 25e6;
/// When a burst begins, its length is not known. So periods are at first this share of its age, and
/// its end is found to within that share however soon it comes.
const PERIOD_BY_AGE: f64 = 0.7;
const YOUNGEST_BURST_NS: u64 = 24_000_000;
/// It gets such periods, and finer CPU samples, for this long.
const YOUNG_BURST_NS: u64 = 200_000_000;
/// A burst is over once a window finds less than this many times the usual rate.
const BURST_FACTOR: f64 = 2.0;
/// Releases double a window's cost, so one window in this many probes them, unless blocks are followed.
const WINDOWS_PER_RELEASES: u32 = 3;
const LONGEST_PERIOD_NS: f64 = 15e9;
/// How long a quiet time may be saved up for a burst.
const SAVED_NS: f64 = 1e9;
/// Rates are averaged over about this long.
const MEMORY_NS: f64 = 500e6;
/// The most that steady probes may take of the uprobes' part while others need windows.
const STEADY_BESIDE_WINDOWS: f64 = 0.6;
/// The same while `malloc` is among those, and the share of their savings that they may then keep.
const STEADY_BESIDE_MALLOC: f64 = 0.3;
/// Probes that cost this many times the budget in every tick from the start, for this long, get windows
/// at once. That is a steady load and no burst, so to wait until the savings are gone would waste them.
const OVERLOAD_BUDGETS: f64 = 4.0;
const OPENING_NS: f64 = 7e6;
const REPAYMENT: Repayment = Repayment { windows: 12.0, within_ns: 3e9 };
/// A debt makes a period at most this many times as long, or one window would stand for most of a recording.
const MOST_STRETCH: f64 = 2.0;
const LEAST_TRIAL_WINDOWS: u32 = 6;
const WINDOWS_AVERAGED: u32 = 8;

#[derive(Clone, Copy, Default)]
struct State {
    present: bool,
    windowed: Option<Trial>,
    recent_cost_ns: f64,
    demotions: u32,
}

/// What windows have shown of a probe since it was last judged.
#[derive(Clone, Copy)]
struct Trial {
    /// Its events up to this time are accounted for.
    covered_ns: u64,
    /// When it ceased to be steady.
    since_ns: u64,
    began_ns: u64,
    windows: u32,
    steady_shares: f64,
}

pub struct Plan {
    budget: f64,
    /// `--lifetimes` pairs calls of different probes, so they are all armed together.
    pair_calls: bool,
    /// Otherwise returns are armed only while the blocks of a growing heap are sought.
    seeks_blocks: bool,
    probes: [State; PROBES],
    other_share: f64,
    pub thinning: Thinning,
    steady_share: f64,
    steady_credit: Bucket,
    /// The steady credit that there was after the last demotion, or at the start.
    saved_ns: f64,
    /// How long the target has taken [`OVERLOAD_BUDGETS`], if it has done so from the start, or from
    /// the last demotion.
    opening_ns: Option<f64>,
    cycle: DutyCycle,
    window_ns: u64,
    /// The most that steady probes have lately cost in one tick.
    peak_share: f64,
    /// The end of the time that the latest window stands for. `None` while no probe needs windows.
    period_until_ns: Option<u64>,
    period_from_ns: u64,
    /// When the latest burst began.
    burst_ns: Option<u64>,
    /// What the windowed probes would cost for each unit of the target's own time: by the windows outside
    /// bursts, and by the latest.
    usual_share: Mean,
    latest_share: f64,
    finely_sampled_until_ns: u64,
    /// The next window is the first since a burst ended a period early, at this time.
    cut_ns: Option<u64>,
    windows: u32,
}

fn is_allocator(probe: Probe) -> bool {
    probe <= Probe::Returns
}

impl Plan {
    pub fn new(budget: f64, pair_calls: bool, seed: u64) -> Plan {
        // Until windows have shown otherwise, one is taken to cost all of its length.
        let mut mean_cost_ns = Mean::of_last(WINDOWS_AVERAGED);
        mean_cost_ns.add(SHORTEST_WINDOW_NS as f64);
        let credit = Bucket::filled(0.25, budget * SAVED_NS);
        Plan {
            budget,
            pair_calls,
            seeks_blocks: false,
            probes: [State::default(); PROBES],
            other_share: 0.0,
            thinning: Thinning::new(budget),
            steady_share: 0.0,
            steady_credit: Bucket::full(budget * SAVED_NS / 2.0),
            saved_ns: budget * SAVED_NS / 2.0,
            opening_ns: Some(0.0),
            cycle: DutyCycle::new(credit, mean_cost_ns, REPAYMENT, seed),
            window_ns: LONGEST_WINDOW_NS,
            peak_share: 0.0,
            period_until_ns: None,
            period_from_ns: 0,
            burst_ns: None,
            usual_share: Mean::of_last(WINDOWS_AVERAGED),
            latest_share: 0.0,
            finely_sampled_until_ns: 0,
            cut_ns: None,
            windows: 0,
        }
    }

    /// A probe begins steady, so that a target with few events has them all counted.
    pub fn add(&mut self, probe: Probe) {
        self.probes[probe as usize].present |=
            probe != Probe::TrapTimer && (probe != Probe::Returns || self.pair_calls);
    }

    pub fn pairs_calls(&self) -> bool {
        self.pair_calls
    }

    /// A return can cost ten entries, and would spoil a window's counts. So it gets a part of its own.
    pub fn has_part_for_blocks(&self) -> bool {
        self.seeks_blocks && self.is_windowed(Probe::Returns)
    }

    pub fn seek_blocks(&mut self, seeks: bool, now_ns: u64) {
        self.seeks_blocks = seeks && self.probes[Probe::Malloc as usize].present;
        self.probes[Probe::Returns as usize] =
            State { present: self.seeks_blocks, ..State::default() };
        if self.seeks_blocks && self.is_windowed(Probe::Malloc) {
            self.demote(Probe::Returns, now_ns);
            self.cut_period(now_ns, now_ns);
            self.burst_ns = None;
        }
    }

    /// No probe is left.
    pub fn clear(&mut self) {
        (self.probes, self.period_until_ns, self.cut_ns) = Default::default();
        self.cycle.unschedule();
    }

    pub fn is_windowed(&self, probe: Probe) -> bool {
        self.probes[probe as usize].windowed.is_some()
    }

    pub fn is_steady(&self, probe: Probe) -> bool {
        self.probes[probe as usize].present && !self.is_windowed(probe)
    }

    /// Whether the next window arms a probe that is not steady.
    pub fn is_in_window(&self, probe: Probe) -> bool {
        let is_rationed = (probe.releases() || probe.is_size_gate())
            && self.is_windowed(Probe::Malloc)
            && !(self.pair_calls || self.seeks_blocks);
        self.is_windowed(probe)
            && (!is_rationed || self.windows.is_multiple_of(WINDOWS_PER_RELEASES))
    }

    /// CPU samples show that something new has been running since `since_ns`. It gets a period of its
    /// own, and a window at once, unless earlier bursts have yet to be paid for.
    pub fn follow_burst(&mut self, since_ns: u64, now_ns: u64) {
        let owed_ns = -self.cycle.credit.level_ns();
        if self.is_windowed(Probe::Malloc) && owed_ns < self.budget * SAVED_NS {
            // Its window is to be short, in case the burst is dense.
            self.latest_share = TIGHT_SHARE / 2.0;
            self.cut_period(since_ns.max(self.period_from_ns), now_ns);
        }
    }

    /// A young burst has had few CPU samples, and may have no more time for them.
    pub(super) fn is_in_young_burst(&self, now_ns: u64) -> bool {
        now_ns < self.finely_sampled_until_ns
    }

    /// Begins a new period at `from_ns`, which is in the present one.
    fn cut_period(&mut self, from_ns: u64, now_ns: u64) {
        if let Some(until_ns) = self.period_until_ns {
            // It gives back what it was to earn.
            self.cycle.credit.spend(self.window_share() * until_ns.saturating_sub(now_ns) as f64);
            self.cut_ns = self.cut_ns.or(Some(from_ns));
            if self.next_window_ns().is_none() {
                self.cycle.close();
            }
        }
        let trials = self.probes.iter_mut().flat_map(|state| &mut state.windowed);
        trials.for_each(|trial| {
            trial.covered_ns = trial.since_ns.max(self.cut_ns.unwrap_or(from_ns))
        });
        (self.period_from_ns, self.period_until_ns) = (from_ns, Some(now_ns + 3 * self.window_ns));
        (self.burst_ns, self.windows) = (Some(from_ns), 0);
        self.cycle.schedule(now_ns..now_ns, 1);
    }

    fn uprobe_share(&self) -> f64 {
        let least = LEAST_FOR_UPROBES[usize::from(self.thinning() == THINNEST)];
        let least = if self.seeks_blocks { 2.0 * least } else { least };
        (self.budget * PLANNED - self.other_share).max(self.budget * least)
    }

    /// The most that steady probes may take of the uprobes' part.
    fn steady_part(&self) -> f64 {
        match self.period_until_ns {
            _ if self.is_windowed(Probe::Malloc) => STEADY_BESIDE_MALLOC,
            Some(_) => STEADY_BESIDE_WINDOWS,
            None => 1.0,
        }
    }

    /// What the uprobes leave of the least that is kept for them.
    pub fn spare_share(&self) -> f64 {
        match self.period_until_ns {
            Some(_) => 0.0,
            None => (self.budget * LEAST_FOR_UPROBES[0] - self.steady_share).max(0.0),
        }
    }

    /// Books the costs of the last `elapsed_ns`, and moves probes between steady and windowed.
    /// `other_ns` is all work but uprobes.
    pub fn account(&mut self, now_ns: u64, elapsed_ns: f64, probes_ns: &ProbeCosts, other_ns: f64) {
        let fresh = (elapsed_ns / MEMORY_NS).min(1.0);
        let mut steady_ns = 0.0;
        // The functions of `stalltrace calls` get no windows, and have a budget of their own.
        for probe in Probe::ALL.into_iter().filter(|probe| *probe != Probe::Function) {
            let (steady, cost_ns) = (self.is_steady(probe), probes_ns[probe as usize]);
            if steady {
                steady_ns += cost_ns;
            } else {
                self.charge_window(cost_ns);
            }
            let state = &mut self.probes[probe as usize];
            state.recent_cost_ns = state.recent_cost_ns * (1.0 - fresh) + cost_ns;
        }
        self.peak_share = (self.peak_share * (1.0 - fresh)).max(steady_ns / elapsed_ns);
        self.thinning.account(elapsed_ns, (other_ns - self.spare_share() * elapsed_ns).max(0.0));
        self.other_share += fresh * (other_ns / elapsed_ns - self.other_share);
        let share = self.uprobe_share();
        let allowed = share * self.steady_part();
        self.steady_share += fresh * ((steady_ns / elapsed_ns).min(share) - self.steady_share);
        self.steady_credit.earn(allowed * elapsed_ns);
        if self.is_windowed(Probe::Malloc) {
            self.steady_credit.limit(STEADY_BESIDE_MALLOC);
            self.saved_ns = self.saved_ns.min(STEADY_BESIDE_MALLOC * self.budget * SAVED_NS / 2.0);
        }
        self.steady_credit.spend(steady_ns);
        let is_overloaded = steady_ns > OVERLOAD_BUDGETS * self.budget * elapsed_ns;
        self.opening_ns = self.opening_ns.filter(|_| is_overloaded).map(|ns| ns + elapsed_ns);
        let was_always_hot = self.opening_ns.take_if(|ns| *ns >= OPENING_NS).is_some();
        if was_always_hot || self.steady_credit.is_overdrawn() {
            let is_first = self.period_until_ns.is_none();
            self.demote_costliest(now_ns);
            // Windows pay back what was borrowed, so that a short recording keeps the budget too.
            self.cycle.credit.spend(self.saved_ns - self.steady_credit.level_ns());
            self.window_ns = ((WINDOW_COST_NS / self.peak_share) as u64)
                .clamp(SHORTEST_WINDOW_NS, self.window_ns);
            self.steady_credit.refill(0.5);
            self.saved_ns = self.steady_credit.level_ns();
            self.cut_period(now_ns, now_ns);
            self.burst_ns.take_if(|_| was_always_hot && is_first);
            // The target now runs faster, which can make other probes hot at once.
            self.opening_ns = Some(0.0);
        }
        if self.next_window_ns().is_none()
            && self.period_until_ns.is_none_or(|end_ns| end_ns <= now_ns)
        {
            self.promote(now_ns);
            self.begin_period(now_ns);
        }
    }

    pub(super) fn skip(&mut self, paused_ns: u64) {
        self.cycle.skip(paused_ns);
        let trials = self.probes.iter_mut().flat_map(|state| &mut state.windowed);
        let times_ns = trials.map(|trial| &mut trial.began_ns).chain(&mut self.period_until_ns);
        let times_ns = times_ns.chain(&mut self.burst_ns).chain([&mut self.period_from_ns]);
        times_ns.for_each(|at_ns| *at_ns += paused_ns);
    }

    /// The first ticks, and those after a demotion, which are to be short.
    pub fn is_opening(&self) -> bool {
        self.opening_ns.is_some()
    }

    pub fn thinning(&self) -> u64 {
        self.thinning.factor()
    }

    /// Books a window's hits, or its arming. To arm steady probes is no cost of a window.
    pub(super) fn charge_window(&mut self, cost_ns: f64) {
        if self.period_until_ns.is_some() {
            self.cycle.charge(cost_ns);
        }
    }

    fn demote_costliest(&mut self, now_ns: u64) {
        let steady = Probe::ALL
            .into_iter()
            .filter(|probe| self.is_steady(*probe) && *probe != Probe::Function);
        let cost = |probe: &Probe| self.probes[*probe as usize].recent_cost_ns;
        let worst_ns = steady.clone().map(|probe| cost(&probe)).fold(0.0, f64::max);
        let hot: Vec<Probe> = steady.filter(|probe| cost(probe) >= worst_ns / 4.0).collect();
        // Other entry points forward to malloc and free, which know such a call only if they
        // have seen its start. And the model of the fastbins needs both.
        let pair_calls = self.pair_calls;
        let allocator =
            hot.iter().any(|hot| is_allocator(*hot) && (pair_calls || *hot != Probe::Returns));
        let tied = |probe| {
            allocator
                && (matches!(probe, Probe::Malloc | Probe::Free | Probe::Returns)
                    || (pair_calls && is_allocator(probe)))
        };
        for probe in Probe::ALL.into_iter().filter(|probe| hot.contains(probe) || tied(*probe)) {
            self.demote(probe, now_ns);
        }
    }

    fn demote(&mut self, probe: Probe, now_ns: u64) {
        let state = &mut self.probes[probe as usize];
        if state.present && state.windowed.is_none() {
            let (covered_ns, since_ns, began_ns) = (now_ns, now_ns, now_ns);
            state.windowed =
                Some(Trial { covered_ns, since_ns, began_ns, windows: 0, steady_shares: 0.0 });
            state.demotions += 1;
        }
    }

    fn window_share(&self) -> f64 {
        (self.uprobe_share() - self.steady_share)
            .max(self.uprobe_share() * (1.0 - self.steady_part()).max(1.0 / 3.0))
    }

    /// Arms for good the probes that have become cheap. Each failure doubles the next trial.
    fn promote(&mut self, now_ns: u64) {
        let alone =
            Probe::ALL.into_iter().filter(|probe| !is_allocator(*probe)).map(|probe| vec![probe]);
        let allocator = Probe::ALL.into_iter().filter(|probe| is_allocator(*probe)).collect();
        for group in alone.chain([allocator]) {
            let states = group.iter().map(|probe| self.probes[*probe as usize]);
            let trials: Vec<_> = states.filter_map(|s| Some((s.windowed?, s.demotions))).collect();
            let is_over = |(trial, demotions): &(Trial, u32)| {
                let length_ns = 500_000_000 << demotions.min(&6);
                trial.windows >= LEAST_TRIAL_WINDOWS && now_ns - trial.began_ns >= length_ns
            };
            if !trials.iter().all(is_over) {
                continue;
            }
            let share: f64 =
                trials.iter().map(|(t, _)| t.steady_shares / f64::from(t.windows)).sum();
            let part = if group.len() > 1 { STEADY_BESIDE_WINDOWS } else { self.steady_part() };
            let fits = share < (self.uprobe_share() * part - self.steady_share) / 2.0;
            for probe in group {
                let windowed = &mut self.probes[probe as usize].windowed;
                let again = |old| Trial { began_ns: now_ns, windows: 0, steady_shares: 0.0, ..old };
                *windowed = windowed.filter(|_| !fits).map(again);
            }
        }
    }

    /// The period's length is fixed before its window is placed, so that the window is a fair
    /// sample of it whatever earlier ones cost.
    fn begin_period(&mut self, now_ns: u64) {
        let was_running = self.period_until_ns.take().is_some();
        if was_running {
            self.cycle.close();
        }
        if !Probe::ALL.into_iter().any(|probe| self.is_windowed(probe)) {
            self.window_ns = LONGEST_WINDOW_NS;
            self.usual_share.clear();
            return;
        }
        let share = self.window_share();
        // CPU samples are taken between windows, so most of the time must lie there.
        let shortest_ns = 3.0 * self.window_ns as f64;
        let pause_ns = if was_running { self.cycle.time_to_pay_ns(share) } else { 0.0 };
        let pause_ns = pause_ns.min(MOST_STRETCH * self.cycle.mean_cost_ns.get() / share);
        self.burst_ns.take_if(|at_ns| now_ns > *at_ns + YOUNG_BURST_NS);
        let by_age_ns = self.burst_ns.map_or(f64::MAX, |at_ns| {
            PERIOD_BY_AGE * (now_ns - at_ns).max(YOUNGEST_BURST_NS) as f64
        });
        let length_ns =
            pause_ns.clamp(SHORTEST_PERIOD_NS, LONGEST_PERIOD_NS).min(by_age_ns).max(shortest_ns);
        self.cycle.credit.earn(share * length_ns);
        let until_ns = now_ns + length_ns as u64;
        self.cycle.schedule(now_ns..until_ns - self.window_ns, 1);
        (self.period_from_ns, self.period_until_ns) = (now_ns, Some(until_ns));
    }

    pub fn window_ns(&self) -> u64 {
        let share =
            if self.burst_ns.is_some() { self.latest_share } else { self.usual_share.get() };
        self.window_ns.min(((1.0 + 2.0 / share) * DENSE_WINDOW_NS) as u64)
    }

    /// Whether a window that has cost this much must end now. To stop on what it sees would bias
    /// every estimate, so after the first such burst all windows are short.
    pub fn cuts_window(&mut self, cost_ns: f64) -> bool {
        let cuts = cost_ns > 6.0 * WINDOW_COST_NS;
        if cuts {
            self.window_ns = SHORTEST_WINDOW_NS;
        }
        cuts
    }

    /// The same for the part in which blocks are sought. Only the shares of their sites count.
    pub fn cuts_part_for_blocks(&self, cost_ns: f64) -> bool {
        cost_ns > 4.0 * WINDOW_COST_NS
    }

    pub fn next_window_ns(&self) -> Option<u64> {
        self.cycle.window_at_ns()
    }

    /// Notes that the window has been held, and what each probe would cost if it were steady.
    pub fn window_held(&mut self, now_ns: u64, steady_shares: &ProbeCosts) -> Period {
        let until_ns = self.period_until_ns.map_or(now_ns, |until_ns| until_ns.max(now_ns));
        self.period_until_ns = self.period_until_ns.and(Some(until_ns));
        self.cycle.unschedule();
        let mut probes = Vec::new();
        for probe in Probe::ALL {
            if self.is_in_window(probe)
                && let Some(trial) = &mut self.probes[probe as usize].windowed
            {
                probes.push((probe, std::mem::replace(&mut trial.covered_ns, until_ns)));
                trial.windows += 1;
                trial.steady_shares += steady_shares[probe as usize];
            }
        }
        // Returns that have a part of their own make a window no denser.
        let is_apart = |probe| probe == Probe::Returns && self.has_part_for_blocks();
        let allocating = probes.iter().filter(|(probe, _)| !probe.releases() && !is_apart(*probe));
        let share: f64 = allocating.map(|(probe, _)| steady_shares[*probe as usize]).sum();
        self.latest_share = share;
        let is_burst = share > BURST_FACTOR * self.usual_share.get();
        if let Some(at_ns) = self.burst_ns {
            self.finely_sampled_until_ns = if is_burst { at_ns + YOUNG_BURST_NS } else { 0 };
        }
        self.burst_ns.take_if(|_| !is_burst);
        let is_tight = self.burst_ns.take_if(|_| share >= TIGHT_SHARE).is_some();
        if self.burst_ns.is_none() && !is_tight {
            self.usual_share.add(share);
        }
        self.windows += 1;
        Period { probes, until_ns, cut_ns: self.cut_ns.take() }
    }

    /// When the present period ends, if its window has been held.
    pub fn period_end_ns(&self) -> Option<u64> {
        self.period_until_ns.filter(|_| self.next_window_ns().is_none())
    }
}

#[cfg(test)]
mod tests;
