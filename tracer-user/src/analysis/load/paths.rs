//! The shape of a wait's stack: the frames that start its thread, those that are the program's own,
//! and those that only do the waiting.

use crate::analysis::roles::Role;
use crate::analysis::stacks::Stacks;
use crate::analysis::{Code, View, heaviest, heaviest_first, share};
use crate::capture::{FrameId, Sample, StackId};

/// The share of the weight that a common path has.
const MOST: f64 = 0.7;

/// A function whose name has a word that begins so does the waiting for its caller.
#[rustfmt::skip]
const WAITING_WORDS: &[&str] = &[
    "wait", "await", "timedwait", "sleep", "nap", "idle", "park", "pause", "poll", "epoll", "select",
    "accept", "listen", "read", "recv", "receive", "get", "take", "pop", "next", "dequeue", "consume",
    "queue", "channel", "cond", "futex", "sem", "join", "delay",
];

/// One that also ends in such a word, as `read_request` does, waits for work.
const WORK_WORDS: &[&str] = &["request", "command", "job", "task", "work"];

/// A function whose name begins with one of the first words, and ends with one of the second, as
/// `dispatch_command` does, carries out one request of a client.
const SERVING_WORDS: [&[&str]; 2] = [
    &["dispatch", "exec", "execute", "process", "handle"],
    &["request", "command", "query", "statement"],
];

/// One whose name has such a word only leads to a thread's loop, or is that loop.
#[rustfmt::skip]
const STRUCTURAL_WORDS: &[&str] = &[
    "main", "thread", "start", "spawn", "launch", "entry", "routine", "run", "loop", "work", "invoke",
    "call", "vectorcall", "eval", "closure", "schedul", "pool", "serve", "daemon",
];

/// A function that waits for work has no more frames than this below it.
const DEEPEST_ASKER: usize = 10;

/// As the sign of a deep stack, this many frames without names count for one with a name.
const NAMELESS_PER_NAMED: usize = 3;

/// The frames of the application in a stack, outermost first. Inlined functions are left out, so
/// that a capture reads the same with and without debug information.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Path {
    pub frames: Vec<FrameId>,
    /// How many of them come before those that only do the waiting.
    pub own: usize,
    /// The first of those others says by its name that it waits for work.
    pub asks_for_work: bool,
    /// One of its own says by its name that it serves a request.
    pub serves: bool,
}

/// `Pool::getTask` has the words `pool`, `get` and `task`.
fn words(name: &str) -> impl Iterator<Item = String> {
    let name = name.split('<').next().unwrap_or(name);
    let pairs = name.chars().zip(std::iter::once('_').chain(name.chars()));
    let mut spaced = String::new();
    for (c, before) in pairs {
        if c.is_ascii_uppercase() && before.is_ascii_lowercase() {
            spaced.push(' ');
        }
        spaced.push(if c.is_ascii_alphabetic() { c.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_owned).collect::<Vec<_>>().into_iter()
}

impl Stacks<'_> {
    pub(super) fn application_frames(&self, stack: StackId) -> impl Iterator<Item = FrameId> {
        let is_own = |frame: &FrameId| {
            matches!(self.role(*frame), Role::Application | Role::Nameless)
                && !self.capture[*frame].inlined
        };
        self.capture[stack].frames.iter().copied().filter(is_own)
    }

    /// The application's functions in a stack, as frames that are equal if their names are.
    pub fn functions(&self, stack: StackId) -> Vec<FrameId> {
        self.application_frames(stack).map(|frame| self.namesake(frame)).collect()
    }

    /// Whether a stack begins with all the functions of another.
    pub fn is_under(&self, stack: StackId, outer: StackId) -> bool {
        let mut own = self.application_frames(stack);
        self.application_frames(outer)
            .all(|frame| own.next().is_some_and(|own| self.namesake(own) == self.namesake(frame)))
    }

    /// The functions that most of the weight of some samples lies under, outermost first.
    pub fn common_path<'s>(&self, samples: impl Iterator<Item = &'s Sample>) -> Vec<FrameId> {
        let stacks = heaviest_first(samples.map(|sample| (sample.stack, sample.value)));
        let total: u64 = stacks.iter().map(|(_, value)| value).sum();
        let mut paths: Vec<_> =
            stacks.iter().map(|(stack, value)| (self.functions(*stack), *value)).collect();
        let mut path = Vec::new();
        loop {
            let next = heaviest_first(
                paths.iter().filter_map(|(own, value)| Some((*own.get(path.len())?, *value))),
            );
            let Some(&(frame, _)) = next.first().filter(|(_, value)| share(*value, total) >= MOST)
            else {
                return path;
            };
            paths.retain(|(own, _)| own.get(path.len()) == Some(&frame));
            path.push(frame);
        }
    }

    /// The innermost functions of a path, of those with names if there are any.
    pub fn code_of(&self, path: &[FrameId]) -> Code {
        let has_names = path.iter().any(|frame| self.is_named(*frame));
        let shown = path.iter().rev().filter(|frame| self.is_named(**frame) || !has_names).take(3);
        Code(shown.map(|frame| self.capture[*frame].name.clone()).collect())
    }

    /// What a wait is known by: its site, or the nearest function above that has a name. A stripped
    /// program waits for one thing in many functions that nobody can tell apart.
    pub(super) fn wait_site(&self, stack: StackId) -> Option<FrameId> {
        let site = self.site_key(View::OffCpu, stack)?;
        let named = self.application_frames(stack).filter(|frame| self.is_named(*frame));
        let above = named.last().filter(|_| !self.is_named(site));
        Some(above.map_or(site, |frame| self.namesake(frame)))
    }

    pub(super) fn is_named(&self, frame: FrameId) -> bool {
        self.capture[frame].named
    }

    fn has_word(&self, frame: FrameId, beginnings: &[&str]) -> bool {
        let mut words = words(&self.capture[frame].name);
        self.is_named(frame) && words.any(|word| beginnings.iter().any(|own| word.starts_with(own)))
    }

    pub(super) fn path(&self, stack: StackId) -> Path {
        let frames: Vec<FrameId> = self.application_frames(stack).collect();
        let asks = |frame: &FrameId| {
            let last = words(&self.capture[*frame].name).last();
            self.has_word(*frame, WAITING_WORDS)
                && last.is_some_and(|word| WORK_WORDS.contains(&word.as_str()))
        };
        let asker =
            frames.iter().rposition(asks).filter(|depth| frames.len() - depth <= DEEPEST_ASKER);
        let own = asker.unwrap_or(frames.len()).min(self.first_waiting(&frames, &[]));
        let serves = frames[..own].iter().any(|frame| {
            let name = self.capture[*frame].name.rsplit("::").next().unwrap_or_default();
            let ends = [words(name).next(), words(name).last()];
            ends.iter()
                .zip(SERVING_WORDS)
                .all(|(end, known)| end.as_ref().is_some_and(|word| known.contains(&&**word)))
        });
        Path { frames, own, asks_for_work: asker.is_some(), serves }
    }

    /// The depth of the outermost frame of those at the end that do the waiting. Frames without a name,
    /// or with one of the words in `between`, do so if one further out does.
    fn first_waiting(&self, frames: &[FrameId], between: &[&str]) -> usize {
        let inward = frames.iter().enumerate().rev().filter(|(_, frame)| self.is_named(**frame));
        let waits = |frame: &FrameId| self.has_word(*frame, WAITING_WORDS);
        let run = inward.take_while(|(_, frame)| waits(frame) || self.has_word(**frame, between));
        run.filter(|(_, frame)| waits(frame)).last().map_or(frames.len(), |(depth, _)| depth)
    }

    /// Where some waits are, without the layers that only carry out the waiting.
    pub fn place_of<'s>(&self, samples: impl Iterator<Item = &'s Sample>) -> Option<Code> {
        let (stack, _) = heaviest(samples.map(|sample| (sample.stack, sample.value)))?;
        let frames = self.functions(stack);
        let end = frames.len().min(self.first_waiting(&frames, STRUCTURAL_WORDS) + 1);
        (end > 0).then(|| self.code_of(&frames[..end]))
    }

    /// How far a wait lies below its thread's function.
    pub(super) fn depth(&self, path: &Path, is_launcher: impl Fn(FrameId) -> bool) -> usize {
        let own = &path.frames[..path.own];
        if !path.frames.iter().any(|frame| self.is_named(*frame)) {
            return own.len().saturating_sub(1) / NAMELESS_PER_NAMED;
        }
        let named = own.iter().copied().filter(|frame| self.is_named(*frame));
        let inside =
            named.skip_while(|frame| is_launcher(*frame) || self.capture[*frame].name == "main");
        inside.skip(1).filter(|frame| !self.has_word(*frame, STRUCTURAL_WORDS)).count()
    }

    /// How many outer frames are of the same functions in both.
    pub(super) fn common(&self, a: &[FrameId], b: &[FrameId]) -> usize {
        a.iter().zip(b).take_while(|(a, b)| self.namesake(**a) == self.namesake(**b)).count()
    }
}
