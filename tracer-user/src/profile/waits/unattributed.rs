//! Gives causes to the time that threads spent off the CPU while the scheduler's hooks were away.
//!
//! The kernel's counters give each thread's total. It is split over two kinds of sample: the waits
//! that ended in a window of the hooks, and those that a census found open. A census tells nothing of
//! a wait's first millisecond, so that part has a smaller chance of being sampled than the rest.

use super::book::ShortWaits;
use super::stackless::UNKNOWN_CLASS;
use crate::capture::{LabelId, ProcessId, Request, ThreadId};
use crate::observation::{StackKey, Unattributed, WaitSample, Waiter};
use crate::profile::estimate::{Weight, split_each};
use crate::profile::threads::Threads;
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::records::{LONG_WAIT_NS, NO_STACK, WaitClass, YOUNG_WAIT_NS, wait_bucket};

/// A census tells about as much of a thread as this much time in a window.
const CENSUS_WORTH_NS: f64 = 4e6;
/// A sample's weight decays by this factor each epoch, so that time goes by the samples nearest to it.
const DECAY: f64 = 0.25;
/// A sample is dropped once it has decayed to this share of its thread's.
const NEGLIGIBLE: f64 = 0.002;
const MOST_IDLE_EPOCHS: u32 = 60;
const MOST_SHARED_SAMPLES: usize = 256;

/// The sampled waits of one kind.
#[derive(Clone)]
struct Sample {
    waiter: Waiter,
    /// Its `blocked` is the part that both a window and a census can see.
    waits: ShortWaits,
    /// The part that only a window can see.
    young: Weight,
}

impl Sample {
    /// One of which only the class is known.
    fn of_class(thread: ThreadId, class: WaitClass) -> Sample {
        let (label, request, call_reason, object) = Default::default();
        let waiter = Waiter { thread, stack: NO_STACK, label, request, class, call_reason, object };
        Sample { waiter, waits: ShortWaits::default(), young: Weight::seen(1, 1) }
    }

    fn time_ns(&self) -> f64 {
        self.young.value + self.waits.blocked.value + self.waits.queued.value
    }

    fn is_preemption(&self) -> bool {
        self.waiter.class.has(WaitClass::PREEMPTED)
    }
}

/// Whose samples a pool has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Thread(ThreadId),
    /// A family's threads in their first epoch. They stand for those that are too brief to have any.
    NewThreads(ProcessId),
}

#[derive(Default)]
struct Pool {
    samples: FxHashMap<(WaitClass, StackKey, Option<LabelId>, Request, u8), Sample>,
    idle_epochs: u32,
}

impl Pool {
    fn add(&mut self, mut new: Sample) {
        let Waiter { class, stack, label, request, .. } = new.waiter;
        // Only locks keep the lengths of their waits.
        new.waits.bucket *= u8::from(class.may_be_lock());
        let entry = self.samples.entry((class, stack, label, request, new.waits.bucket));
        let add = |Sample { waits, young, .. }: &mut Sample| {
            *young += new.young;
            waits.blocked += new.waits.blocked;
            waits.queued += new.waits.queued;
            waits.stack_odds = waits.stack_odds.max(new.waits.stack_odds);
            waits.max_ns = waits.max_ns.max(new.waits.max_ns);
        };
        entry.and_modify(add).or_insert(new);
        self.idle_epochs = 0;
    }

    /// False once it is too old to go by.
    fn decay(&mut self) -> bool {
        let least_ns = NEGLIGIBLE * self.samples.values().map(Sample::time_ns).sum::<f64>();
        self.samples.retain(|_, sample| sample.time_ns() >= least_ns);
        for Sample { waits, young, .. } in self.samples.values_mut() {
            // It has served once and will serve again, so its error does not shrink with its weight.
            let weights = [young, &mut waits.blocked, &mut waits.queued];
            weights.into_iter().for_each(|weight| *weight = weight.share(DECAY));
        }
        self.idle_epochs += 1;
        self.idle_epochs < MOST_IDLE_EPOCHS
    }
}

#[derive(Default)]
pub struct WaitSamples {
    totals: Vec<Unattributed>,
    pools: FxHashMap<Source, Pool>,
    /// The first thread that has not been through an epoch.
    first_new_thread: u32,
    with_whole_waits: FxHashSet<ThreadId>,
    /// The recent time in windows, and what the recent censuses are worth. Chances go by these.
    windows_ns: f64,
    censuses_ns: f64,
}

impl WaitSamples {
    pub fn add_total(&mut self, total: Unattributed) {
        self.totals.push(total);
    }

    pub fn note_census(&mut self) {
        self.censuses_ns += CENSUS_WORTH_NS;
    }

    pub fn note_window(&mut self, length_ns: u64) {
        self.windows_ns += length_ns as f64;
    }

    pub fn note_whole_wait(&mut self, waiter: &Waiter) {
        if !waiter.class.has(WaitClass::PREEMPTED) && waiter.stack != NO_STACK {
            self.with_whole_waits.insert(waiter.thread);
        }
    }

    pub fn add_windowed(&mut self, waiter: &Waiter, waits: ShortWaits, threads: &Threads) {
        let all = waits.blocked.standing_for(1.0);
        let is_young = waits.bucket <= wait_bucket(YOUNG_WAIT_NS);
        let share =
            if is_young { 1.0 } else { (all.count * YOUNG_WAIT_NS as f64 / all.value).min(1.0) };
        let young = Weight { count: all.count * f64::from(is_young), ..all.share(share) };
        let blocked = Weight { count: all.count - young.count, ..all.share(1.0 - share) };
        let queued = (waits.queued + waits.throttled).standing_for(1.0);
        let waits = ShortWaits { blocked, queued, ..waits };
        self.add(Sample { waiter: waiter.clone(), waits, young }, threads);
    }

    pub fn add_open(&mut self, open: &WaitSample, threads: &Threads) {
        let WaitSample { censuses, age_ns, window_ns, .. } = *open;
        // On average a wait is found halfway through.
        let length_ns = (2 * age_ns).clamp(YOUNG_WAIT_NS, LONG_WAIT_NS.max(age_ns));
        // If it ended in a window, it is one of that window's samples too, whose start no hook saw.
        let ended_ns = if window_ns > 0 { age_ns + age_ns.min(window_ns / 2) } else { 0 };
        let value = f64::from(censuses) * CENSUS_WORTH_NS + ended_ns as f64;
        let blocked = Weight { count: value / length_ns as f64, value, ..Weight::default() };
        let (blocked, bucket) = (blocked.standing_for(1.0), wait_bucket(length_ns));
        let waits =
            ShortWaits { blocked, bucket, max_ns: age_ns, stack_odds: 1.0, ..Default::default() };
        self.add(Sample { waiter: open.waiter.clone(), waits, young: Weight::default() }, threads);
    }

    fn add(&mut self, sample: Sample, threads: &Threads) {
        let thread = sample.waiter.thread;
        if thread.0 >= self.first_new_thread && !sample.is_preemption() {
            let pool = self.pools.entry(Source::NewThreads(threads.family_of(thread))).or_default();
            if pool.samples.len() < MOST_SHARED_SAMPLES {
                let mut shared = sample.clone();
                shared.waiter.request.session = None;
                pool.add(shared);
            }
        }
        self.pools.entry(Source::Thread(thread)).or_default().add(sample);
    }

    fn samples(&self, source: Source) -> impl Iterator<Item = &Sample> {
        self.pools.get(&source).into_iter().flat_map(|pool| pool.samples.values())
    }

    /// A sample's count and time blocked, for each nanosecond that passes.
    fn rate(&self, sample: &Sample) -> Weight {
        sample.young.times(1.0 / self.windows_ns.max(1.0))
            + sample.waits.blocked.times(1.0 / (self.windows_ns + self.censuses_ns).max(1.0))
    }

    /// Splits the totals so far. `give` gets each part, with its time.
    pub fn attribute(&mut self, threads: &Threads, mut give: impl FnMut(&Waiter, ShortWaits, u64)) {
        let mut by_source = FxHashMap::<(Source, bool), Vec<Unattributed>>::default();
        for total in std::mem::take(&mut self.totals) {
            let (mut source, has_slept) =
                (Source::Thread(total.thread), total.sleeps + total.blocked_ns > 0);
            let is_known = self.with_whole_waits.contains(&total.thread)
                || self.samples(source).any(|sample| !sample.is_preemption());
            if has_slept && !is_known {
                source = Source::NewThreads(threads.family_of(total.thread));
            }
            by_source.entry((source, has_slept)).or_default().push(total);
        }
        for ((source, has_slept), totals) in by_source {
            let fits = |sample: &&Sample| has_slept || sample.is_preemption();
            let mut samples: Vec<&Sample> = self.samples(source).filter(fits).collect();
            // Without a sample, its stacks are found at the end, among all that the thread then has.
            let flags = if has_slept { 0 } else { WaitClass::PREEMPTED };
            let unknown = Sample::of_class(totals[0].thread, WaitClass { flags, ..UNKNOWN_CLASS });
            if !samples.iter().any(|sample| sample.is_preemption() != has_slept) {
                samples.push(&unknown);
            }
            self.split(&totals, &samples, &mut give);
        }
    }

    fn split(
        &self,
        totals: &[Unattributed],
        samples: &[&Sample],
        give: &mut impl FnMut(&Waiter, ShortWaits, u64),
    ) {
        let blocked = |s: &&Sample| self.rate(s).times(f64::from(!s.is_preemption()));
        // Where no window has seen the thread queue, it did so alike after each of its waits.
        let queued = |s: &&Sample| Weight {
            count: self.rate(s).count,
            ..s.waits.queued.times(1.0 / self.windows_ns.max(1.0))
        };
        let blocked: Vec<_> = samples.iter().map(blocked).collect();
        let queued: Vec<_> = samples.iter().map(queued).collect();
        for (state, weights) in [&blocked, &queued, &queued].into_iter().enumerate() {
            let total = |t: &Unattributed| {
                let counts = [t.sleeps, t.sleeps + t.preemptions, 0];
                Weight::seen(counts[state], [t.blocked_ns, t.queued_ns, t.throttled_ns][state])
            };
            split_each(&totals.iter().map(total).collect::<Vec<_>>(), weights, |at, by, part| {
                let (Unattributed { thread, at_ns, .. }, Sample { waiter, waits, .. }) =
                    (totals[at], samples[by]);
                let mut parts = [Weight::default(); 3];
                parts[state] = part;
                let ([blocked, queued, throttled], max_ns) =
                    (parts, waits.max_ns.min(part.value as u64));
                let waits = ShortWaits { blocked, queued, throttled, max_ns, ..*waits };
                give(&Waiter { thread, ..waiter.clone() }, waits, at_ns);
            });
        }
    }

    /// At the end of an epoch.
    pub fn decay(&mut self, threads: &Threads) {
        self.pools.retain(|_, pool| pool.decay());
        self.windows_ns *= DECAY;
        self.censuses_ns *= DECAY;
        self.first_new_thread = threads.threads.len() as u32;
    }
}
