//! When the scheduler's hooks are attached, and how often a census stands in for them.
//!
//! The hooks cost every process on the host a little at each switch. They stand while that fits their
//! part of the budget, and otherwise come for short windows at random times. Between those, censuses
//! come as often as their own part allows.

use super::bucket::Bucket;
use super::cadence::TICK_NS;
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
const AVERAGED: f64 = 4.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hooked {
    Standing,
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
    credit: Bucket,
    stall_credit: Bucket,
    census_ns: f64,
    /// What a window takes from the credit, and what the present one has so far.
    window_cost_ns: (f64, f64),
    window_at_ns: u64,
    /// When the last window ended.
    covered_ns: u64,
    turned_ns: u64,
    due_ns: u64,
    random: fastrand::Rng,
}

impl Hooking {
    /// With no `budget` the hooks stand for good.
    pub fn new(budget: Option<f64>, now_ns: u64, seed: u64) -> Hooking {
        let budget = budget.unwrap_or(f64::INFINITY);
        let mut credit = Bucket::full(budget * SAVED_NS);
        credit.refill(FIRST_SAVINGS);
        Hooking {
            budget,
            hooked: Hooked::Standing,
            has_changed: false,
            credit,
            stall_credit: Bucket::full(budget * SAVED_FOR_STALLS_NS),
            census_ns: 0.0,
            window_cost_ns: (0.0, 0.0),
            window_at_ns: 0,
            covered_ns: now_ns,
            turned_ns: now_ns,
            due_ns: now_ns,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn hooked(&self) -> Hooked {
        self.hooked
    }

    /// The time of the next turn. While the hooks stand, any time will do.
    pub fn due_ns(&self) -> Option<u64> {
        (self.hooked != Hooked::Standing).then_some(self.due_ns)
    }

    /// Leaves out a time in which the tracer was paused.
    pub fn skip(&mut self, paused_ns: u64) {
        let Hooking { window_at_ns, covered_ns, turned_ns, due_ns, .. } = self;
        [window_at_ns, covered_ns, turned_ns, due_ns]
            .into_iter()
            .for_each(|at_ns| *at_ns += paused_ns);
    }

    /// Whether the hook on wake-ups may stay until the next turn, for a stall's sake.
    pub fn may_watch(&self) -> bool {
        !self.stall_credit.is_overdrawn()
    }

    /// Books the costs, and says how the hooks are to be until the next turn.
    pub fn turn(&mut self, now_ns: u64, costs: HookCosts, settings: &Settings) -> Hooked {
        let Settings { thinning, spare_share, .. } = *settings;
        let elapsed_ns = (now_ns - std::mem::replace(&mut self.turned_ns, now_ns)).max(1) as f64;
        // More windows tell nothing of a target that others' switches have sent the hooks away from.
        let window_share =
            parts::HOOKS * self.budget / thinning as f64 + spare_share * costs.targets_share;
        // Standing hooks have the parts of all that would replace them.
        let standing_share = (parts::HOOKS + parts::CENSUS + parts::STALLS) * self.budget;
        self.book(elapsed_ns, costs, window_share, standing_share);
        let next = match self.hooked {
            // The first window follows at once, so that the censuses have examples from the start.
            Hooked::Standing if self.credit.is_overdrawn() => Hooked::Window { weight: 1 },
            Hooked::Window { .. } if costs.hooks_ns > standing_share * elapsed_ns => {
                self.place_window(now_ns, window_share);
                Hooked::Off
            }
            Hooked::Standing | Hooked::Window { .. } => Hooked::Standing,
            Hooked::Off if now_ns >= self.window_at_ns => {
                Hooked::Window { weight: (now_ns - self.covered_ns) / WINDOW_NS + 1 }
            }
            Hooked::Off => Hooked::Off,
        };
        if next == Hooked::Standing && self.credit.is_overdrawn() {
            self.credit.refill(0.0);
        }
        self.has_changed = (next == Hooked::Off) != (self.hooked == Hooked::Off);
        self.hooked = next;
        let gap_ns = match next {
            Hooked::Off => {
                let unthinned_ns = self.census_ns / (parts::CENSUS * self.budget);
                let mean_ns =
                    (unthinned_ns * thinning as f64).min(unthinned_ns.max(LONGEST_THINNED_GAP_NS));
                // Uneven, so as not to fall into step with the target.
                (mean_ns.clamp(TICK_NS as f64, LONGEST_GAP_NS) * (0.6 + 0.8 * self.random.f64()))
                    as u64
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
            Hooked::Standing => {
                self.credit.earn(standing_share * elapsed_ns);
                return self.credit.spend(hooks_ns);
            }
            Hooked::Window { .. } => hooks_ns + (turn_ns - self.census_ns).max(0.0),
            Hooked::Off if self.has_changed => turn_ns,
            Hooked::Off => {
                let fresh = if self.census_ns == 0.0 { 1.0 } else { 1.0 / AVERAGED };
                self.census_ns += fresh * (turn_ns - self.census_ns);
                0.0
            }
        };
        if self.hooked == Hooked::Off {
            self.stall_credit.spend(hooks_ns);
        }
        self.credit.earn(window_share * elapsed_ns);
        self.credit.spend(window_ns);
        self.window_cost_ns.1 += window_ns;
    }

    /// The pause is as long as it takes to earn a window, and to pay off a part of any debt.
    fn place_window(&mut self, now_ns: u64, share: f64) {
        let (mean_ns, latest_ns) = &mut self.window_cost_ns;
        let fresh = if *mean_ns == 0.0 { 1.0 } else { 1.0 / AVERAGED };
        *mean_ns += fresh * (std::mem::take(latest_ns) - *mean_ns);
        let to_earn_ns = (*mean_ns - self.credit.level_ns() / AVERAGED).max(0.0);
        let pause_ns = (to_earn_ns / share).min(LONGEST_PAUSE_NS) * (0.5 + self.random.f64());
        (self.covered_ns, self.window_at_ns) = (now_ns, now_ns + pause_ns as u64);
    }
}
