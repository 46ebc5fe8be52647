//! When the scheduler's hooks are attached, and how often a census stands in for them.
//!
//! The hooks cost every process on the host a little at each switch. They stand while that fits their
//! part of the budget, and otherwise come for short windows at random times. Between those, censuses
//! come as often as their own part allows.

use super::bucket::Bucket;
use super::cadence::TICK_NS;
use super::duty_cycle::{DutyCycle, Mean, Repayment};
use super::{Settings, parts};

/// Long enough that attaching the hooks is not most of a window's price.
const WINDOW_NS: u64 = 15_000_000;
/// A stall must meet a census, whatever that costs.
const LONGEST_GAP_NS: f64 = 1e9;
/// Thinning leaves two censuses in a stall of half a second.
const LONGEST_THINNED_GAP_NS: f64 = 170e6;
const LONGEST_PAUSE_NS: f64 = 10e9;
/// How long the whole budget may be saved up: for a burst of switches, and for the end of a stall.
const SAVED_NS: f64 = 500e6;
const SAVED_FOR_STALLS_NS: f64 = 2.5e9;
/// Most hosts that are too busy are so from the start, so the first savings are small.
const FIRST_SAVINGS: f64 = 0.25;
/// Costs are the mean of about this many.
const AVERAGED: u32 = 4;
const REPAYMENT: Repayment = Repayment { windows: 4.0, ..Repayment::NEVER };

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hooked {
    Always,
    /// It stands for this many times its length.
    Window {
        weight: u64,
    },
    Off,
}

impl Hooked {
    /// 0 outside a window.
    pub fn weight(self) -> u64 {
        if let Hooked::Window { weight } = self { weight } else { 0 }
    }
}

/// What has been spent since the last turn.
#[derive(Clone, Copy, Default)]
pub struct HookCosts {
    /// In the hooks, on the worst CPU.
    pub hooks_ns: f64,
    /// By the tracer, on that turn's census and on attaching or detaching.
    pub turn_ns: f64,
    /// The targets' part of all the switches that the hooks have seen.
    pub targets_share: f64,
}

pub struct Hooking {
    budget: f64,
    hooked: Hooked,
    /// Whether the last turn attached or detached the hooks.
    has_changed: bool,
    /// Its credit also pays for the hooks while they stand.
    cycle: DutyCycle,
    stall_credit: Bucket,
    census_ns: Mean,
    /// When the last window ended.
    covered_ns: u64,
    turned_ns: u64,
    due_ns: u64,
}

impl Hooking {
    /// With no `budget` the hooks stand for good.
    pub fn new(budget: Option<f64>, now_ns: u64, seed: u64) -> Hooking {
        let budget = budget.unwrap_or(f64::INFINITY);
        let credit = Bucket::filled(FIRST_SAVINGS, budget * SAVED_NS);
        Hooking {
            budget,
            hooked: Hooked::Always,
            has_changed: false,
            cycle: DutyCycle::new(credit, Mean::of_last(AVERAGED), REPAYMENT, seed),
            stall_credit: Bucket::full(budget * SAVED_FOR_STALLS_NS),
            census_ns: Mean::of_last(AVERAGED),
            covered_ns: now_ns,
            turned_ns: now_ns,
            due_ns: now_ns,
        }
    }

    pub fn hooked(&self) -> Hooked {
        self.hooked
    }

    /// The time of the next turn. While the hooks stand, any time will do.
    pub fn due_ns(&self) -> Option<u64> {
        (self.hooked != Hooked::Always).then_some(self.due_ns)
    }

    /// Leaves out a time in which the tracer was paused.
    pub fn skip(&mut self, paused_ns: u64) {
        self.cycle.skip(paused_ns);
        let Hooking { covered_ns, turned_ns, due_ns, .. } = self;
        [covered_ns, turned_ns, due_ns].into_iter().for_each(|at_ns| *at_ns += paused_ns);
    }

    /// Whether the hook on wake-ups may stay until the next turn, for a stall's sake.
    pub fn may_watch(&self) -> bool {
        !self.stall_credit.is_overdrawn()
    }

    /// Books the costs, and says how the hooks are to be until the next turn.
    pub fn turn(&mut self, now_ns: u64, costs: HookCosts, settings: &Settings) -> Hooked {
        let Settings { thinning, spare_share, .. } = *settings;
        let elapsed_ns = (now_ns - std::mem::replace(&mut self.turned_ns, now_ns)).max(1) as f64;
        // The spare share counts only as far as the switches are the targets', since windows
        // full of other processes' switches tell nothing about the targets.
        let window_share =
            parts::HOOKS * self.budget / thinning as f64 + spare_share * costs.targets_share;
        // Always hooks need no census and no hook for stalls, so they get those parts too.
        let standing_share = (parts::HOOKS + parts::CENSUS + parts::STALLS) * self.budget;
        self.book(elapsed_ns, costs, window_share, standing_share);
        let next = match self.hooked {
            // The first window follows at once, so that the censuses have samples from the start.
            Hooked::Always if self.cycle.credit.is_overdrawn() => Hooked::Window { weight: 1 },
            Hooked::Window { .. } if costs.hooks_ns > standing_share * elapsed_ns => {
                self.place_window(now_ns, window_share);
                Hooked::Off
            }
            Hooked::Always | Hooked::Window { .. } => Hooked::Always,
            Hooked::Off if self.cycle.open(now_ns) => {
                Hooked::Window { weight: (now_ns - self.covered_ns) / WINDOW_NS + 1 }
            }
            Hooked::Off => Hooked::Off,
        };
        if next == Hooked::Always {
            self.cycle.forgive_debt();
        }
        self.has_changed = (next == Hooked::Off) != (self.hooked == Hooked::Off);
        self.hooked = next;
        let gap_ns = match next {
            Hooked::Off => {
                let unthinned_ns = self.census_ns.get() / (parts::CENSUS * self.budget);
                let mean_ns =
                    (unthinned_ns * thinning as f64).min(unthinned_ns.max(LONGEST_THINNED_GAP_NS));
                // Uneven, so as not to fall into step with the target.
                (mean_ns.clamp(TICK_NS as f64, LONGEST_GAP_NS)
                    * (0.6 + 0.8 * self.cycle.random.f64())) as u64
            }
            _ => WINDOW_NS,
        };
        self.due_ns = now_ns + gap_ns;
        next
    }

    fn book(&mut self, elapsed_ns: f64, costs: HookCosts, window_share: f64, standing_share: f64) {
        let HookCosts { hooks_ns, turn_ns, .. } = costs;
        self.stall_credit.earn(parts::STALLS * self.budget * elapsed_ns);
        // The turns at the two ends of a window are its cost. One of their censuses was due anyway.
        let window_ns = match self.hooked {
            Hooked::Always => {
                self.cycle.credit.earn(standing_share * elapsed_ns);
                return self.cycle.credit.spend(hooks_ns);
            }
            Hooked::Window { .. } => hooks_ns + (turn_ns - self.census_ns.get()).max(0.0),
            Hooked::Off if self.has_changed => turn_ns,
            Hooked::Off => {
                self.census_ns.add(turn_ns);
                0.0
            }
        };
        if self.hooked == Hooked::Off {
            self.stall_credit.spend(hooks_ns);
        }
        self.cycle.credit.earn(window_share * elapsed_ns);
        self.cycle.charge(window_ns);
    }

    /// The pause is from half to one and a half times what it takes to pay for a window.
    fn place_window(&mut self, now_ns: u64, share: f64) {
        self.cycle.close();
        let pause_ns = self.cycle.time_to_pay_ns(share).min(LONGEST_PAUSE_NS) as u64;
        self.cycle.schedule(now_ns + pause_ns / 2..now_ns + pause_ns * 3 / 2, 1);
        self.covered_ns = now_ns;
    }
}
