//! From one thread's events to its trees of calls. Nothing here touches the system.
//!
//! There are no return probes, so a call can end unseen: by a tail call, an exception, a
//! `longjmp` or a switch of stacks. But nearly every event comes with its stack, and a call is
//! still running exactly if the place that made it is on that stack. So each event first closes
//! the calls that its stack has left, and opens those that it shows and we had not seen begin.

use crate::capture::{CallEvent, CallLine, Happening, StackId};
use crate::profile::waits::RESUMED_WITHIN_NS;
use serde::{Deserialize, Serialize};

const MOST_LINES: usize = 100_000;

/// A traced function's frame in a stack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub function: String,
    /// Stands for its caller's whole stack. `None` in a stack that is too deep to be whole.
    pub site: Option<u32>,
    pub stack: StackId,
}

/// What an event's stack says about the calls that are running.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallPath {
    /// The sites that the stack passes through.
    pub sites: Vec<u32>,
    /// The traced functions among its callers, outermost first.
    pub callers: Vec<Frame>,
    /// The stack does not reach its root, as on a fiber.
    pub cut: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum What {
    /// Each with the caller's stack pointer, or 0 if the kernel did not know the code yet.
    Enter(Frame, u64),
    Return(Frame, u64),
    TailJump(Frame, u64),
    Happened(Happening),
    /// A CPU sample, which only shows where the thread is.
    Seen,
    Gap,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// For what takes time, its end.
    pub at_ns: u64,
    pub path: Option<CallPath>,
    pub what: What,
}

struct Open {
    frame: Frame,
    /// `None` if its entry was not seen.
    sp: Option<u64>,
    start_ns: u64,
    /// The last time at which it was certainly running.
    seen_ns: u64,
    jumped: bool,
    /// Its entry has a line, so its end must have one.
    listed: bool,
}

impl Open {
    fn is_among(&self, sites: &[u32]) -> bool {
        self.frame.site.is_some_and(|site| sites.contains(&site))
    }
}

#[derive(Default)]
pub struct Builder {
    open: Vec<Open>,
    lines: Vec<CallLine>,
    omitted: u64,
    has_begun: bool,
    /// The time of the last entry or exit, or the end of the last wait.
    pub settled_ns: u64,
    finished: Vec<Vec<CallLine>>,
}

impl Builder {
    /// Gives the trees that this step completes.
    pub fn push(&mut self, Step { at_ns, path, what }: Step) -> Vec<Vec<CallLine>> {
        let start_ns = match &what {
            What::Happened(
                Happening::Wait { duration_ns, .. } | Happening::SlowPath { duration_ns, .. },
            ) => at_ns.saturating_sub(*duration_ns),
            _ => at_ns,
        };
        // What the first event finds running was running when the recording began.
        let found_ns = if std::mem::replace(&mut self.has_begun, true) { start_ns } else { 0 };
        // A cut stack that shows none of the open calls may only have been cut below them.
        let is_blind = |path: &CallPath| {
            path.cut
                && matches!(what, What::Seen | What::Happened(_))
                && self.open.first().is_some_and(|outermost| !outermost.is_among(&path.sites))
        };
        match (path.filter(|path| !is_blind(path)), &what) {
            (Some(path), _) => self.reconcile(path, found_ns),
            (None, What::Enter(_, sp) | What::Return(_, sp) | What::TailJump(_, sp)) => {
                self.close_while(|open| open.sp.is_some_and(|own| own < *sp));
            }
            (None, What::Happened(_)) => self.close_while(|open| open.jumped),
            (None, What::Seen) => return Vec::new(),
            (None, What::Gap) => {}
        }
        if matches!(
            what,
            What::Enter(..)
                | What::Return(..)
                | What::TailJump(..)
                | What::Happened(Happening::Wait { .. })
        ) {
            self.settled_ns = self.settled_ns.max(at_ns);
        }
        match what {
            What::Enter(frame, sp) => self.enter(frame, sp, at_ns),
            What::Return(frame, sp) => self.leave(frame, sp, (found_ns, at_ns), false),
            What::TailJump(frame, sp) => self.leave(frame, sp, (found_ns, at_ns), true),
            What::Happened(happening) => self.note(happening, start_ns),
            What::Seen => {}
            What::Gap => {
                self.close_while(|_| true);
                self.finished.push(vec![CallLine { at_ns, depth: 0, event: CallEvent::Gap }]);
            }
        }
        self.open.iter_mut().for_each(|open| open.seen_ns = open.seen_ns.max(at_ns));
        std::mem::take(&mut self.finished)
    }

    pub fn is_in_call(&self) -> bool {
        !self.open.is_empty()
    }

    /// Closes what is still open, at the last time that it was seen.
    pub fn finish(mut self) -> Vec<Vec<CallLine>> {
        self.close_while(|_| true);
        self.finished
    }

    fn reconcile(&mut self, CallPath { sites, callers, .. }: CallPath, found_ns: u64) {
        let kept = self.open.iter().take_while(|open| open.is_among(&sites)).count();
        self.close_down_to(kept, None);
        let innermost = self.open.last().map(|open| open.frame.site);
        let known = |caller: &Frame| self.open.iter().any(|open| open.frame.site == caller.site);
        let first_new = callers.iter().rposition(known).map_or(0, |last| last + 1);
        let depth = |site| sites.iter().position(|own| Some(*own) == site);
        for caller in callers.into_iter().skip(first_new) {
            if innermost.is_none_or(|innermost| depth(caller.site) > depth(innermost)) {
                self.begin(caller, None, found_ns);
            }
        }
    }

    /// The position of the first open call that was made from the same place as `frame`.
    fn first_at(&self, frame: &Frame, sp: u64) -> Option<usize> {
        let same_place = |open: &Open| {
            open.frame.site == frame.site && (frame.site.is_some() || open.sp == Some(sp))
        };
        self.open.iter().position(same_place)
    }

    /// A call from the place of an open one is either the target of its tail jump, or the next
    /// turn of a loop.
    fn enter(&mut self, frame: Frame, sp: u64, at_ns: u64) {
        if let Some(first) = self.first_at(&frame, sp) {
            let jumped = self.open.last().is_some_and(|open| open.jumped);
            if !jumped || self.open[first].frame.function == frame.function {
                self.close_down_to(first, None);
            }
        }
        self.begin(frame, Some(sp), at_ns);
    }

    fn leave(&mut self, frame: Frame, sp: u64, (found_ns, at_ns): (u64, u64), by_jump: bool) {
        let first = self.first_at(&frame, sp).unwrap_or(self.open.len());
        match self.open[first..].iter().rposition(|open| open.frame.function == frame.function) {
            Some(own) => self.close_down_to(first + own + 1, None),
            None => self.begin(frame, None, found_ns),
        }
        let Some(own) = self.open.last_mut() else { return };
        own.jumped = by_jump;
        if !by_jump {
            // With another stack pointer it may be another goroutine's call, or one that has moved.
            let exact = own.sp.is_some_and(|own| own == sp || own.min(sp) == 0);
            self.close(at_ns, !exact);
            // Those that jumped to it end with it.
            self.close_down_to(first, Some(at_ns));
        }
    }

    fn note(&mut self, happening: Happening, at_ns: u64) {
        let depth = self.open.len();
        if let (Some(last), Happening::Wait { cause, duration_ns: more_ns, .. }) =
            (self.lines.last_mut(), &happening)
            && let CallEvent::Inside(Happening::Wait { cause: earlier, duration_ns, .. }) =
                &mut last.event
            && matches!(cause, crate::capture::Cause::Lock(_))
            && (*earlier, last.depth) == (*cause, depth)
            && at_ns.saturating_sub(last.at_ns + *duration_ns) < RESUMED_WITHIN_NS
        {
            *duration_ns += more_ns;
        } else if depth > 0 {
            self.add_line(at_ns, CallEvent::Inside(happening));
        }
    }

    fn add_line(&mut self, at_ns: u64, event: CallEvent) -> bool {
        let has_room = self.lines.len() < MOST_LINES;
        match has_room {
            true => self.lines.push(CallLine { at_ns, depth: self.open.len(), event }),
            false => self.omitted += 1,
        }
        has_room
    }

    fn begin(&mut self, frame: Frame, sp: Option<u64>, at_ns: u64) {
        let start_ns = self.open.last().map_or(at_ns, |outer| at_ns.max(outer.start_ns));
        let entry = CallEvent::Enter { function: frame.function.clone(), inferred: sp.is_none() };
        let listed = self.add_line(start_ns, entry);
        self.open.push(Open { frame, sp, start_ns, seen_ns: start_ns, jumped: false, listed });
    }

    fn close_while(&mut self, is_over: impl Fn(&Open) -> bool) {
        let last_running = self.open.iter().rposition(|open| !is_over(open));
        self.close_down_to(last_running.map_or(0, |last| last + 1), None);
    }

    fn close_down_to(&mut self, depth: usize, at_ns: Option<u64>) {
        while let Some(open) = self.open.last().filter(|_| self.open.len() > depth) {
            self.close(at_ns.unwrap_or(open.seen_ns), true);
        }
    }

    fn close(&mut self, at_ns: u64, inferred: bool) {
        let Some(Open { frame, start_ns, listed, .. }) = self.open.pop() else { return };
        let (depth, duration_ns) = (self.open.len(), at_ns.saturating_sub(start_ns));
        self.open.last_mut().into_iter().for_each(|outer| outer.seen_ns = outer.seen_ns.max(at_ns));
        if !listed {
            self.omitted += 1;
            return;
        }
        if self.omitted > 0 {
            let event = CallEvent::Omitted(std::mem::take(&mut self.omitted));
            self.lines.push(CallLine { at_ns, depth: depth + 1, event });
        }
        let Frame { function, stack, .. } = frame;
        let event = CallEvent::Leave { function, stack, duration_ns, inferred };
        self.lines.push(CallLine { at_ns, depth, event });
        if depth == 0 {
            self.finished.push(std::mem::take(&mut self.lines));
        }
    }
}
