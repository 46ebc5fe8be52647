//! Shares out the time that threads spent off the CPU while the scheduler's hooks were away.
//!
//! The kernel's counters give each thread's total. Its causes come from two kinds of example: the
//! waits that ended in a window of the hooks, and those that a census found open. Both tell how much
//! of a thread's time a kind of wait takes, but a census tells nothing of a wait's first millisecond.

use super::stacks::Stacks;
use super::threads::Threads;
use super::waits::{self, WaitSums, Waits};
use crate::capture::{LabelId, ProcessId, Request, ThreadId};
use crate::observation::{Glimpse, StackKey, Unseen, Waiter};
use rustc_hash::FxHashMap;
use stalltrace_common::records::{
    LONG_WAIT_NS, NO_CALL, NO_STACK, Sum, WaitClass, YOUNG_WAIT_NS, wait_bucket,
};

/// A census tells about as much of a thread as this much time in a window.
const CENSUS_WORTH_NS: f64 = 4e6;
/// What an example still counts for in the next epoch.
const KEPT: f64 = 0.25;
/// An example is dropped once it has faded to this part of its thread's.
const NEGLIGIBLE: f64 = 0.002;
const MOST_IDLE_EPOCHS: u32 = 60;
const MOST_NEWCOMERS_EXAMPLES: usize = 256;

/// Waits' counts and times: of those that censuses cannot see, and of the others.
#[derive(Clone, Copy, Default)]
struct Amount {
    young: f64,
    old: f64,
}

#[derive(Clone)]
struct Example {
    waiter: Waiter,
    bucket: u8,
    count: Amount,
    blocked_ns: Amount,
    queued_ns: f64,
    /// The like waits that its stack stands for, each time that it was taken.
    passed_over: f64,
    max_ns: u64,
    /// Glimpses that no row has had yet.
    fresh: u32,
}

#[derive(Default)]
struct Examples {
    all: FxHashMap<(WaitClass, StackKey, Option<LabelId>, Request, u8), Example>,
    idle_epochs: u32,
}

/// How long the threads have been looked at, lately.
#[derive(Clone, Copy, Default)]
struct Exposure {
    windows_ns: f64,
    censuses_ns: f64,
}

#[derive(Default)]
pub struct UnseenTime {
    pending: Vec<Unseen>,
    by_thread: FxHashMap<ThreadId, Examples>,
    /// By family: the examples of threads in their first epoch, for those too brief to have any.
    newcomers: FxHashMap<ProcessId, Examples>,
    /// The first thread that has not been through an epoch.
    first_newcomer: u32,
    last_long_waits: FxHashMap<ThreadId, Waiter>,
    exposure: Exposure,
    /// Runs evenly through 0 to 1, to pick among the newcomers' examples.
    pick: f64,
}

impl Exposure {
    fn rate(self, amount: Amount) -> f64 {
        amount.young / self.windows_ns.max(1.0)
            + amount.old / (self.windows_ns + self.censuses_ns).max(1.0)
    }
}

impl Example {
    fn new(waiter: &Waiter, bucket: u8) -> Example {
        let (count, blocked_ns, queued_ns, passed_over, max_ns, fresh) = Default::default();
        let waiter = waiter.clone();
        Example { waiter, bucket, count, blocked_ns, queued_ns, passed_over, max_ns, fresh }
    }

    fn add(&mut self, other: &Example) {
        for (sum, part) in
            [(&mut self.count, other.count), (&mut self.blocked_ns, other.blocked_ns)]
        {
            (sum.young, sum.old) = (sum.young + part.young, sum.old + part.old);
        }
        self.queued_ns += other.queued_ns;
        self.passed_over = self.passed_over.max(other.passed_over);
        self.max_ns = self.max_ns.max(other.max_ns);
        self.fresh += other.fresh;
    }

    fn time_ns(&self) -> f64 {
        self.blocked_ns.young + self.blocked_ns.old + self.queued_ns
    }

    fn is_preemption(&self) -> bool {
        self.waiter.class.has(WaitClass::PREEMPTED)
    }
}

impl Examples {
    fn add(&mut self, example: &Example) {
        let Waiter { class, stack, label, request, .. } = example.waiter;
        // Only locks keep the lengths of their waits.
        let bucket = if class.may_be_lock() { example.bucket } else { 0 };
        let entry = self.all.entry((class, stack, label, request, bucket));
        entry.or_insert_with(|| Example::new(&example.waiter, bucket)).add(example);
        self.idle_epochs = 0;
    }

    /// False once they are too old to go by.
    fn fade(&mut self) -> bool {
        let least_ns = NEGLIGIBLE * self.all.values().map(Example::time_ns).sum::<f64>();
        self.all.retain(|_, example| example.time_ns() >= least_ns);
        for Example { count, blocked_ns, queued_ns, .. } in self.all.values_mut() {
            let amounts = [count, blocked_ns].into_iter().flat_map(|a| [&mut a.young, &mut a.old]);
            amounts.chain([queued_ns]).for_each(|amount| *amount *= KEPT);
        }
        self.idle_epochs += 1;
        self.idle_epochs < MOST_IDLE_EPOCHS
    }

    fn explain_blocking(&self) -> bool {
        self.all.values().any(|example| !example.is_preemption())
    }
}

impl UnseenTime {
    pub fn add(&mut self, unseen: Unseen) {
        self.pending.push(unseen);
    }

    pub fn note_census(&mut self) {
        self.exposure.censuses_ns += CENSUS_WORTH_NS;
    }

    pub fn note_window(&mut self, length_ns: u64) {
        self.exposure.windows_ns += length_ns as f64;
    }

    pub fn note_long_wait(&mut self, waiter: &Waiter) {
        if !waiter.class.has(WaitClass::PREEMPTED) && waiter.stack != NO_STACK {
            self.last_long_waits.insert(waiter.thread, waiter.clone());
        }
    }

    pub fn add_windowed(&mut self, waiter: &Waiter, bucket: u8, sum: &Sum, threads: &Threads) {
        let (count, value) = (sum.count as f64, sum.value as f64);
        let mut example = Example::new(waiter, bucket);
        if bucket <= wait_bucket(YOUNG_WAIT_NS) {
            (example.count.young, example.blocked_ns.young) = (count, value);
        } else {
            let young = (count * YOUNG_WAIT_NS as f64).min(value);
            (example.count.old, example.blocked_ns) = (count, Amount { young, old: value - young });
        }
        example.queued_ns = (sum.queued_ns + sum.throttled_ns) as f64;
        (example.passed_over, example.max_ns) =
            (sum.count_passed_over as f64 / count.max(1.0), sum.max);
        self.add_example(&example, threads);
    }

    pub fn add_glimpse(&mut self, glimpse: &Glimpse, threads: &Threads) {
        // On average a wait is found halfway through.
        let length_ns = (2 * glimpse.age_ns).clamp(YOUNG_WAIT_NS, LONG_WAIT_NS.max(glimpse.age_ns));
        let mut example = Example::new(&glimpse.waiter, wait_bucket(length_ns));
        example.blocked_ns.old = f64::from(glimpse.censuses) * CENSUS_WORTH_NS;
        // It is one of that window's examples too, of which the hooks did not see the start.
        if glimpse.window_ns > 0 {
            let ended_ns = glimpse.age_ns + glimpse.age_ns.min(glimpse.window_ns / 2);
            example.blocked_ns.old += ended_ns as f64;
        }
        example.count.old = example.blocked_ns.old / length_ns as f64;
        (example.passed_over, example.max_ns, example.fresh) = (1.0, glimpse.age_ns, 1);
        self.add_example(&example, threads);
    }

    fn add_example(&mut self, example: &Example, threads: &Threads) {
        let thread = example.waiter.thread;
        self.by_thread.entry(thread).or_default().add(example);
        if thread.0 >= self.first_newcomer && !example.is_preemption() {
            let family = self.newcomers.entry(threads.family_of(thread)).or_default();
            if family.all.len() < MOST_NEWCOMERS_EXAMPLES {
                let mut shared = Example { fresh: 0, ..example.clone() };
                shared.waiter.request.session = None;
                family.add(&shared);
            }
        }
    }

    /// Gives all the time so far its causes.
    pub fn share_out(
        &mut self,
        (waits, sums): (&mut Waits, &mut WaitSums),
        threads: &Threads,
        stacks: &Stacks,
    ) {
        for unseen in std::mem::take(&mut self.pending) {
            let borrowed = self.borrow_example(&unseen, threads);
            let own = self.by_thread.get_mut(&unseen.thread).map(|own| own.all.values_mut());
            let mut borrowed = [borrowed, Some(bare(unseen.thread, WaitClass::PREEMPTED))];
            let mut examples: Vec<&mut Example> =
                own.into_iter().flatten().chain(borrowed.iter_mut().flatten()).collect();
            for (index, sum) in divide(&unseen, &examples, self.exposure) {
                let Example { waiter, bucket, fresh, .. } = &mut *examples[index];
                let waiter = waits::Waiter::new(waiter, threads, stacks);
                let glimpses = Some(std::mem::take(fresh));
                waits.add_sum(sums, &waiter, (&sum, *bucket), unseen.at_ns, glimpses);
            }
        }
    }

    /// For a thread that was blocked, and has no example of that.
    fn borrow_example(&mut self, unseen: &Unseen, threads: &Threads) -> Option<Example> {
        const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
        let thread = unseen.thread;
        if unseen.sleeps == 0 && unseen.blocked_ns == 0
            || self.by_thread.get(&thread).is_some_and(Examples::explain_blocking)
        {
            return None;
        }
        let of_newcomers = || {
            let examples = self.newcomers.get(&threads.family_of(thread))?.all.values();
            let rate = |example: &Example| self.exposure.rate(example.blocked_ns);
            let mut left = self.pick * examples.clone().map(rate).sum::<f64>();
            examples.map(|example| (rate(example), &example.waiter)).find_map(|(rate, waiter)| {
                left -= rate;
                (left <= 0.0).then_some(waiter)
            })
        };
        let mut example = bare(thread, 0);
        if let Some(waiter) = self.last_long_waits.get(&thread).or_else(of_newcomers) {
            example.waiter = Waiter { thread, ..waiter.clone() };
        }
        self.pick = (self.pick + GOLDEN_RATIO).fract();
        example.bucket = wait_bucket(unseen.blocked_ns / unseen.sleeps.max(1));
        (example.count.old, example.blocked_ns.old) = (1.0, 1.0);
        Some(example)
    }

    /// At the end of an epoch, so that later time goes by later examples.
    pub fn fade(&mut self, threads: &Threads) {
        self.by_thread.retain(|_, examples| examples.fade());
        self.newcomers.retain(|_, examples| examples.fade());
        self.exposure.windows_ns *= KEPT;
        self.exposure.censuses_ns *= KEPT;
        self.first_newcomer = threads.threads.len() as u32;
    }
}

/// An example of which nothing is known.
fn bare(thread: ThreadId, flags: u32) -> Example {
    let class = WaitClass { object: 0, call: NO_CALL, flags };
    let (label, request, call_reason, object) = Default::default();
    Example::new(&Waiter { thread, stack: NO_STACK, label, request, class, call_reason, object }, 0)
}

/// Each example's part. The last example is a preemption, for time that fits no other.
fn divide(unseen: &Unseen, examples: &[&mut Example], exposure: Exposure) -> Vec<(usize, Sum)> {
    let shares = |weight: &dyn Fn(&Example) -> f64, total: u64| {
        let weights: Vec<f64> = examples.iter().map(|example| weight(example)).collect();
        whole_parts(total, &weights)
    };
    let of_blocked =
        |example: &Example, amount| f64::from(!example.is_preemption()) * exposure.rate(amount);
    let blocked_ns =
        shares(&|e| of_blocked(e, e.blocked_ns) + of_blocked(e, e.count), unseen.blocked_ns);
    let sleeps = shares(&|e| of_blocked(e, e.count), unseen.sleeps);
    let preemptions = shares(&|e| f64::from(e.is_preemption()) * e.count.young, unseen.preemptions);
    // Where no window has seen it queue, it did so after its waits if it had any.
    let has_queued = examples.iter().any(|example| example.queued_ns > 0.0);
    let queueing = |e: &Example| match has_queued {
        true => e.queued_ns,
        false => of_blocked(e, e.count) * unseen.sleeps as f64,
    };
    let (queued_ns, throttled_ns) =
        (shares(&queueing, unseen.queued_ns), shares(&queueing, unseen.throttled_ns));
    let part = |(index, example): (usize, &&mut Example)| {
        let (count, value) = (sleeps[index] + preemptions[index], blocked_ns[index]);
        let sum = Sum {
            count,
            value,
            max: example.max_ns.min(value),
            value_passed_over: (example.passed_over * value as f64) as u64,
            count_passed_over: (example.passed_over * count as f64).ceil() as u64,
            queued_ns: queued_ns[index],
            throttled_ns: throttled_ns[index],
        };
        (count + value + sum.queued_ns + sum.throttled_ns > 0).then_some((index, sum))
    };
    examples.iter().enumerate().filter_map(part).collect()
}

/// Parts in proportion to the weights, which add up to the total. With no weight, the last has all.
fn whole_parts(total: u64, weights: &[f64]) -> Vec<u64> {
    let all: f64 = weights.iter().sum();
    let (mut weight_so_far, mut given) = (0.0, 0);
    let part = |(index, weight): (usize, &f64)| {
        weight_so_far += weight;
        let due = match index + 1 == weights.len() {
            true => total,
            false => ((total as f64 * weight_so_far / all).round() as u64).min(total),
        };
        due - std::mem::replace(&mut given, due)
    };
    weights.iter().enumerate().map(part).collect()
}
