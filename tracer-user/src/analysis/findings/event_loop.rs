//! `event-loop-stall`: a thread that serves many clients in turn stays with one for long.

use super::advice::verb;
use super::{Evidence, Finding, Judge, MS};
use crate::analysis::episodes::Freeze;
use crate::analysis::load::Topic;
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{counted, time};
use crate::analysis::roles::bare;
use crate::analysis::{Episode, Site, View};
use crate::capture::{Cause, FrameId, Run, Sample, StackId, ThreadId, WaitReason};
use crate::programs::{Meaning, Problem, fact, is_listed};
use rustc_hash::FxHashMap;

const SHORTEST_STALL_NS: u64 = 100 * MS;
/// A stall that is seen this near to the end of the recording goes on.
const LAST_SAMPLE_NS: u64 = 200 * MS;
/// A loop calls its poll through no more frames than this.
const POLL_DEPTH: usize = 3;
const POLLS: &[&str] = &["epoll_wait", "epoll_pwait*", "poll", "ppoll", "select", "pselect*"];
/// A run counts if chance would put so many samples in a row in fewer recordings than this.
const CHANCE: f64 = 0.001;
/// Only the longest runs and waits are looked at, to bound the time.
const MOST_EXAMINED: usize = 200;

pub struct Stall {
    /// The wait that it was, or the CPU.
    pub topic: Topic,
    thread: ThreadId,
    start_ns: u64,
    duration_ns: u64,
    /// The functions that most of it lay under, outermost first.
    path: Vec<FrameId>,
}

/// What one thread was seen to do.
#[derive(Default)]
struct Thread<'a> {
    samples: Vec<&'a Sample>,
    /// The paths by which it polls for work.
    polls: Vec<Vec<FrameId>>,
}

/// The longest first.
pub fn stalls(judge: &Judge) -> Vec<Stall> {
    let (analysis, capture) = (judge.analysis, judge.analysis.capture);
    let threads = threads(judge);
    let runs: Vec<&Run> = capture
        .runs
        .iter()
        .filter(|run| run.duration_ns >= SHORTEST_STALL_NS)
        .take(MOST_EXAMINED)
        .collect();
    let mut stalls: Vec<Stall> = Vec::new();
    for run @ &&Run { thread, stack, start_ns, duration_ns, .. } in &runs {
        let overlaps = |stall: &Stall| {
            let middle_ns = start_ns + duration_ns / 2;
            stall.thread == thread
                && (stall.start_ns..stall.start_ns + stall.duration_ns).contains(&middle_ns)
        };
        let Some(own) = threads.get(&thread).filter(|_| !stalls.iter().any(overlaps)) else {
            continue;
        };
        if leaves_its_loop(judge, thread, stack, &own.polls) && !is_chance(judge, run, &own.samples)
        {
            let during = own
                .samples
                .iter()
                .copied()
                .filter(|sample| is_during(judge, sample, start_ns, duration_ns));
            let path = analysis
                .common_path(during.filter(|sample| analysis.is_under(sample.stack, stack)));
            let path = if path.is_empty() { analysis.functions(stack) } else { path };
            stalls.push(Stall { topic: Topic::Cpu, thread, start_ns, duration_ns, path });
        }
    }
    let waits = capture.long_waits.iter().filter(|wait| wait.duration_ns >= SHORTEST_STALL_NS);
    let busy = waits.filter_map(|wait| {
        match analysis.topic_of_wait(wait.thread, wait.stack?, wait.cause)? {
            topic @ Topic::Wait(..) => Some((wait, wait.stack?, topic)),
            _ => None,
        }
    });
    for (wait, stack, topic) in busy.take(MOST_EXAMINED) {
        if leaves_its_loop(
            judge,
            wait.thread,
            stack,
            threads.get(&wait.thread).map_or(&[], |own| &own.polls),
        ) {
            let (thread, start_ns, duration_ns) = (wait.thread, wait.start_ns, wait.duration_ns);
            stalls.push(Stall {
                topic,
                thread,
                start_ns,
                duration_ns,
                path: analysis.functions(stack),
            });
        }
    }
    stalls.sort_by_key(|stall| std::cmp::Reverse(stall.duration_ns));
    stalls
}

fn threads<'a>(judge: &Judge<'a>) -> FxHashMap<ThreadId, Thread<'a>> {
    let analysis = judge.analysis;
    let mut threads = FxHashMap::<ThreadId, Thread>::default();
    let cpu = || analysis.samples(View::Cpu).map(|(sample, _)| sample);
    cpu().for_each(|sample| threads.entry(sample.thread).or_default().samples.push(sample));
    // A loop that always has work never sleeps in its poll, but runs in it.
    let running = cpu()
        .filter(|sample| analysis.names(sample.stack).any(|name| is_listed(POLLS, bare(name))));
    let waits = analysis.samples(View::OffCpu).map(|(sample, _)| sample);
    let waits = waits.filter(|sample| sample.cause == Cause::Wait(WaitReason::Poll));
    let idle = waits.filter(|sample| {
        analysis.topic_of_wait(sample.thread, sample.stack, sample.cause).is_none()
    });
    for ((thread, stack), _) in heaviest_first(
        running.chain(idle).map(|sample| ((sample.thread, sample.stack), sample.value)),
    ) {
        let polls = &mut threads.entry(thread).or_default().polls;
        polls.extend(
            Some(analysis.functions(stack))
                .filter(|path| !path.is_empty() && !polls.contains(path)),
        );
    }
    threads
}

/// Whether a stack lies in a call that an event loop makes, and that must return before it polls again.
fn leaves_its_loop(
    judge: &Judge,
    thread: ThreadId,
    stack: StackId,
    polls: &[Vec<FrameId>],
) -> bool {
    let analysis = judge.analysis;
    let (path, tables) =
        (analysis.functions(stack), analysis.tables(analysis.capture[thread].process));
    let common = |poll: &Vec<FrameId>| poll.iter().zip(&path).take_while(|(a, b)| a == b).count();
    let is_loop = |frame: &FrameId| {
        tables.meanings(&analysis.capture[*frame].name).any(|meaning| meaning == Meaning::EventLoop)
    };
    let depth = path.iter().position(is_loop);
    // A long call may poll too, if only to turn clients away.
    let is_the_loops =
        |poll: &&Vec<FrameId>| depth.is_none_or(|depth| poll.len() <= depth + 1 + POLL_DEPTH);
    if polls.iter().filter(is_the_loops).any(|poll| common(poll) == path.len()) {
        return false;
    }
    if !tables.is_server() {
        return polls
            .iter()
            .any(|poll| common(poll) > 0 && poll.len() - common(poll) <= POLL_DEPTH);
    }
    depth.is_some_and(|depth| path.len() > depth + 2)
        && analysis.purpose(thread, stack) == Some(Meaning::Work)
}

fn is_during(judge: &Judge, sample: &Sample, start_ns: u64, duration_ns: u64) -> bool {
    let slice_ns = judge.analysis.capture.slice_ns.max(1);
    (start_ns / slice_ns..=(start_ns + duration_ns) / slice_ns).contains(&sample.slice.into())
}

/// A thread that often runs one function, briefly, has some samples in a row there too. How often
/// it does is judged outside the runs that are about as long as this one.
fn is_chance(judge: &Judge, run: &Run, samples: &[&Sample]) -> bool {
    let (analysis, capture) = (judge.analysis, judge.analysis.capture);
    let count = |sample: &&Sample| f64::from(sample.observations);
    let all: f64 = samples.iter().map(count).sum();
    let under: f64 =
        samples.iter().filter(|sample| analysis.is_under(sample.stack, run.stack)).map(count).sum();
    let is_like = |other: &&Run| {
        (other.thread, other.stack) == (run.thread, run.stack) && other.samples >= run.samples / 2
    };
    let in_runs: f64 =
        capture.runs.iter().filter(is_like).map(|other| f64::from(other.samples)).sum();
    let usual = ((under - in_runs).max(0.0) + 1.0) / ((all - in_runs).max(0.0) + 2.0);
    all * usual.powf(run.samples.into()) >= CHANCE
}

impl Stall {
    /// The server's own record tells. A command's function often ends in a jump, and leaves no frame.
    fn command(&self, judge: &Judge) -> Option<String> {
        let (analysis, capture) = (judge.analysis, judge.analysis.capture);
        let tables = analysis.tables(capture[self.thread].process);
        let is_own = |sample: &Sample| {
            sample.thread == self.thread
                && is_during(judge, sample, self.start_ns, self.duration_ns)
                && analysis.functions(sample.stack).starts_with(&self.path)
        };
        let own =
            analysis.items_of(self.topic).map(|item| item.sample).filter(|sample| is_own(sample));
        let statements = heaviest_first(own.map(|sample| (sample.request.statement, sample.value)));
        let recorded = statements.first().and_then(|(statement, _)| *statement);
        let by_frame = || self.path.iter().find_map(|frame| tables.command(&capture[*frame].name));
        recorded.map(|statement| verb(capture, statement).to_uppercase()).or_else(by_frame)
    }

    /// "KEYS (keysCommand < call)"
    fn place(&self, judge: &Judge, command: Option<&str>) -> String {
        let chain = judge.analysis.chain_of(&self.path);
        command.map_or(chain.clone(), |command| format!("{command} ({chain})"))
    }

    pub fn episode(&self, judge: &Judge) -> Episode {
        let freeze =
            Freeze { command: self.command(judge), chain: judge.analysis.chain_of(&self.path) };
        Episode::of_freeze(self.topic, self.start_ns..self.start_ns + self.duration_ns, freeze)
    }
}

pub fn find(judge: &Judge, stalls: &[Stall]) -> Option<Finding> {
    let capture = judge.analysis.capture;
    let longest = stalls.first()?;
    let (thread, command) = (&capture[longest.thread], longest.command(judge));
    let total_ns = stalls.iter().map(|stall| stall.duration_ns).sum();
    let how = if longest.topic == Topic::Cpu { "running" } else { "blocked" };
    let mut text = format!(
        "The event loop of {} (tid {}) froze for {}, {how} in {}, and all its clients waited.",
        thread.name,
        thread.tid,
        time(longest.duration_ns as f64),
        longest.place(judge, command.as_deref()),
    );
    text += &match stalls.len() as u64 {
        1 => format!(" That is {}.", judge.of_load(total_ns)),
        count => format!(
            " In all, {} took {}, {}.",
            counted(count, "freeze"),
            time(total_ns as f64),
            judge.of_load(total_ns)
        ),
    };
    let named =
        longest.path.iter().rev().find(|frame| capture[**frame].named).or(longest.path.last());
    let function = named.map(|frame| capture[*frame].name.as_str());
    let site =
        Site { name: function?, frame: named.map(|frame| &capture[*frame]), ..Site::default() };
    let facts = judge
        .facts_at(thread.process, Some(&site))
        .with(fact::VERB, command)
        .with(fact::UNDER, longest.path.iter().map(|frame| bare(&capture[*frame].name)))
        .flag(
            fact::GOES_ON,
            longest.start_ns + longest.duration_ns + LAST_SAMPLE_NS >= judge.duration_ns,
        );
    let advice = judge.advise(thread.process, Problem::Stall, facts);
    let evidence = Evidence { site: function.map(Into::into), ..Evidence::at(View::Load, None) };
    Some(Finding::new("event-loop-stall", text, advice, evidence, total_ns))
}
