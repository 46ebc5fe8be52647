//! What the threads of a made-up process do, and the true figures of that.

use crate::analysis::View;
use crate::capture::WaitReason;
use crate::profile::tests::START_NS;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Run,
    Allocate { gap_ns: u64, size_bytes: u64 },
    Wait(WaitReason),
    Lock(&'static str),
    Unlock(&'static str),
}

#[derive(Clone, Copy)]
pub struct Step {
    /// The function that it happens in.
    pub site: &'static str,
    pub action: Action,
    /// Each time it lasts from half of this to one and a half times this.
    mean_ns: u64,
}

pub fn run(site: &'static str, mean_ns: u64) -> Vec<Step> {
    vec![Step { site, action: Action::Run, mean_ns }]
}

/// Runs, and calls `malloc` once every `gap_ns`.
pub fn allocate(site: &'static str, mean_ns: u64, gap_ns: u64, size_bytes: u64) -> Vec<Step> {
    vec![Step { site, action: Action::Allocate { gap_ns, size_bytes }, mean_ns }]
}

pub fn wait(site: &'static str, reason: WaitReason, mean_ns: u64) -> Vec<Step> {
    vec![Step { site, action: Action::Wait(reason), mean_ns }]
}

/// Takes a mutex, whose waiters get it in turn, for the steps `inside`.
pub fn hold(site: &'static str, lock: &'static str, inside: Vec<Step>) -> Vec<Step> {
    let step = |action| vec![Step { site, action, mean_ns: 0 }];
    [step(Action::Lock(lock)), inside, step(Action::Unlock(lock))].concat()
}

pub struct Script {
    pub end_ns: u64,
    pub steps: Vec<Step>,
    /// For each thread, the steps that it repeats.
    pub loops: Vec<Range<usize>>,
}

/// One thread's time in one step. It may reach past the script's end.
#[derive(Clone, Copy)]
pub struct Span {
    pub thread: usize,
    pub step: usize,
    pub action: Action,
    pub from_ns: u64,
    pub to_ns: u64,
    /// For a wait for a lock: the last thread that held it meanwhile, and the step that releases it.
    pub holder: Option<(usize, usize)>,
}

impl Span {
    pub fn is_wait(&self) -> bool {
        matches!(self.action, Action::Wait(_) | Action::Lock(_))
    }

    /// The calls of `malloc` in its part between two times, and their bytes.
    pub fn allocations(&self, from_ns: u64, to_ns: u64) -> (u64, u64) {
        let Action::Allocate { gap_ns, size_bytes } = self.action else { return (0, 0) };
        let before = |at_ns: u64| (at_ns.clamp(self.from_ns, self.to_ns) - self.from_ns) / gap_ns;
        let calls = before(to_ns) - before(from_ns);
        (calls, calls * size_bytes)
    }
}

/// What each view should show for each site.
pub type Truth = BTreeMap<(View, &'static str), u64>;

#[derive(Default)]
struct Mutex {
    /// The thread, the step in which it will release it, and since when it has had it.
    holder: Option<(usize, usize, u64)>,
    queue: VecDeque<usize>,
}

impl Script {
    pub fn lasting(duration_ns: u64) -> Script {
        Script { end_ns: START_NS + duration_ns, steps: Vec::new(), loops: Vec::new() }
    }

    /// Adds threads that repeat these steps.
    pub fn threads(mut self, count: usize, steps: &[Vec<Step>]) -> Script {
        let first = self.steps.len();
        self.steps.extend(steps.concat());
        self.loops.extend(std::iter::repeat_n(first..self.steps.len(), count));
        self
    }

    /// Gives each thread's spans, which follow each other without a gap.
    pub fn play(&self, random: &mut fastrand::Rng) -> (Vec<Vec<Span>>, Truth) {
        let mut spans = vec![Vec::<Span>::new(); self.loops.len()];
        let mut next: Vec<_> = self.loops.iter().map(|steps| steps.clone().cycle()).collect();
        let mut mutexes = BTreeMap::<&str, Mutex>::new();
        let mut truth = Truth::new();
        // Charges the holder with the waiting that it has caused until now.
        let mut charge = |mutex: &Mutex, spans: &mut [Vec<Span>], now_ns: u64| {
            let Some((holder, release, since_ns)) = mutex.holder else { return };
            for waiter in &mutex.queue {
                let span = spans[*waiter].last_mut().unwrap();
                span.holder = Some((holder, release));
                *truth.entry((View::LockHolder, self.steps[release].site)).or_default() +=
                    now_ns - span.from_ns.max(since_ns);
            }
        };
        let release_of = |lock, step: usize| {
            (step..).find(|later| self.steps[*later].action == Action::Unlock(lock)).unwrap()
        };
        let ready_ns = |spans: &Vec<Span>| spans.last().map_or(START_NS, |span| span.to_ns);
        while let Some((now_ns, thread)) = spans.iter().map(ready_ns).zip(0..).min()
            && now_ns < self.end_ns
        {
            let step = next[thread].next().unwrap();
            let Step { action, mean_ns, .. } = self.steps[step];
            let to_ns = match action {
                Action::Lock(lock) => {
                    let mutex = mutexes.entry(lock).or_default();
                    if mutex.holder.is_none() {
                        mutex.holder = Some((thread, release_of(lock, step), now_ns));
                        continue;
                    }
                    mutex.queue.push_back(thread);
                    u64::MAX
                }
                Action::Unlock(lock) => {
                    let mutex = mutexes.get_mut(lock).unwrap();
                    charge(mutex, &mut spans, now_ns);
                    mutex.holder = mutex.queue.pop_front().map(|waiter| {
                        let span = spans[waiter].last_mut().unwrap();
                        span.to_ns = now_ns;
                        (waiter, release_of(lock, span.step), now_ns)
                    });
                    continue;
                }
                _ => now_ns + mean_ns / 2 + random.u64(..=mean_ns),
            };
            spans[thread].push(Span { thread, step, action, from_ns: now_ns, to_ns, holder: None });
        }
        mutexes.values().for_each(|mutex| charge(mutex, &mut spans, self.end_ns));
        self.add_up(&spans, &mut truth);
        (spans, truth)
    }

    fn add_up(&self, spans: &[Vec<Span>], truth: &mut Truth) {
        let mut sums = vec![(0, 0, 0); self.steps.len()];
        for span in spans.iter().flatten() {
            let (sum, (calls, bytes)) = (&mut sums[span.step], span.allocations(0, self.end_ns));
            *sum =
                (sum.0 + span.to_ns.min(self.end_ns) - span.from_ns, sum.1 + calls, sum.2 + bytes);
        }
        for (step, (ns, calls, bytes)) in self.steps.iter().zip(sums) {
            let figures: &[_] = match step.action {
                Action::Wait(_) => &[(View::OffCpu, ns)],
                Action::Lock(_) => &[(View::OffCpu, ns), (View::LockWait, ns)],
                _ => &[(View::Cpu, ns), (View::AllocCalls, calls), (View::AllocBytes, bytes)],
            };
            for (view, value) in figures.iter().filter(|(_, value)| *value > 0) {
                *truth.entry((*view, step.site)).or_default() += value;
            }
        }
    }
}
