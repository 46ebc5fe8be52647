//! A capture with its stacks and its load: what every query starts from.

use super::load::{Item, Load, Phase, Topic};
use super::stacks::Stacks;
use super::{View, share};
use crate::capture::{Capture, Cause, Sample, StackId, ThreadId};
use std::ops::Deref;
use std::sync::OnceLock;

pub struct Analysis<'a> {
    stacks: Stacks<'a>,
    load: OnceLock<Load>,
}

impl<'a> Deref for Analysis<'a> {
    type Target = Stacks<'a>;

    fn deref(&self) -> &Stacks<'a> {
        &self.stacks
    }
}

impl<'a> Analysis<'a> {
    pub fn new(capture: &'a Capture) -> Self {
        let busy_threads =
            |own: &Capture| share(Analysis::new(own).load().total_ns, own.duration_ns);
        let at_rest = capture.endpoints.iter().map(|own| capture.is_at_rest(own, busy_threads));
        Self { stacks: Stacks::new(capture, at_rest.collect()), load: OnceLock::new() }
    }

    /// The samples of a view, each with its weight in the view's unit. None weighs 0.
    pub fn samples(&self, view: View) -> impl Iterator<Item = (&'a Sample, u64)> {
        let load = (view == View::Load).then(|| self.load_items()).into_iter().flatten();
        self.rows(view).chain(load.map(|item| (item.sample, item.sample.value)))
    }

    pub fn total(&self, view: View) -> u64 {
        self.samples(view).map(|(_, weight)| weight).sum()
    }

    /// CPU time always comes from samples.
    pub fn estimated(&self, view: View) -> bool {
        matches!(view, View::Cpu | View::AllocTime)
            || (view == View::Load && self.capture.tables.cpu.is_some())
            || view.table(self.capture).is_some_and(|table| table.estimated)
    }

    pub(super) fn load(&self) -> &Load {
        self.load.get_or_init(|| Load::of(&self.stacks))
    }

    pub(super) fn load_items(&self) -> impl Iterator<Item = Item<'a>> {
        self.load().items(self.capture)
    }

    pub(super) fn items_of(&self, topic: Topic) -> impl Iterator<Item = Item<'a>> {
        self.load_items().filter(move |item| item.topic == topic)
    }

    /// The topic of a wait that is known only by its cause and its stack, or `None` if it is idle.
    pub(super) fn topic_of_wait(
        &self,
        thread: ThreadId,
        stack: StackId,
        cause: Cause,
    ) -> Option<Topic> {
        let label = self.load().labels.get(&stack).copied();
        let sample = Sample { thread, stack, cause, label, ..Sample::default() };
        self.load().topic(self, Phase::Blocked, &sample)
    }

    /// The waits for work.
    pub(super) fn idle_waits(&self) -> impl Iterator<Item = &'a Sample> {
        self.load().idle_waits(self.capture)
    }
}
