//! What a finding says of statements and sessions: whose work it is, and who blocks it.

use super::Judge;
use super::advice::verb;
use crate::analysis::load::Topic;
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{counted, percent};
use crate::analysis::roles::bare;
use crate::analysis::{View, share};
use crate::capture::{Blocker, Ending, Sample, Session, SessionId, StatementId};
use crate::programs::{Facts, fact, sql};
use rustc_hash::FxHashSet;

/// A statement or a blocker is named if it has this share of a finding's time.
const NOTABLE: f64 = 0.3;
const MOST_OTHERS: usize = 3;

impl<'a> Judge<'a> {
    /// " Most of it is in `select ...` (93%), of pid 812.", or nothing. `subject` is that "it".
    pub fn statement_of<'s>(
        &self,
        subject: &str,
        samples: impl Iterator<Item = (&'s Sample, u64)>,
    ) -> String {
        let weights: Vec<_> = samples.map(|(sample, weight)| (sample.request, weight)).collect();
        let total = weights.iter().map(|(_, weight)| weight).sum();
        let statements =
            heaviest_first(weights.iter().filter_map(|(r, w)| Some((r.statement?, *w))));
        let Some(&(statement, weight)) =
            statements.first().filter(|top| share(top.1, total) >= NOTABLE)
        else {
            return String::new();
        };
        let own = weights.iter().filter(|(request, _)| request.statement == Some(statement));
        let session =
            heaviest_first(own.filter_map(|(request, weight)| Some((request.session?, *weight))));
        let session = session.first().filter(|top| share(top.1, weight) >= 0.9);
        format!(
            " {} of {subject} is for {}{}.",
            percent(share(weight, total)),
            self.analysis.quoted(statement),
            session
                .map(|top| format!(", from {}", self.analysis.client(top.0)))
                .unwrap_or_default(),
        )
    }

    /// The same, for all the time of a part of the load.
    pub fn statement_in(&self, topic: Topic) -> String {
        let samples = self.analysis.items_of(topic).map(|item| (item.sample, item.sample.value));
        self.statement_of("this time", samples)
    }

    /// The sentences on the sessions at the head of a lock's queues. What is known of those joins the facts.
    pub fn blocker(&self, topic: Topic, facts: &mut Facts) -> Option<String> {
        let analysis = self.analysis;
        let waiters: FxHashSet<SessionId> =
            self.waits_of(topic).filter_map(|s| s.request.session).collect();
        let wait_ns = self.waits_of(topic).map(|sample| sample.value).sum();
        // Looks may have seen only a part of a short wait, and the release accounts for all of it.
        let held_ns = |root: &Blocker| -> u64 {
            let own = analysis
                .samples(View::LockHolder)
                .filter(|(s, _)| s.request.session == Some(root.session));
            own.map(|(_, ns)| ns).sum()
        };
        let mut roots: Vec<&Blocker> = analysis
            .roots()
            .filter(|root| {
                let own = root.queue.iter().filter(|queued| waiters.contains(&queued.session));
                2 * own.count() >= root.queue.len()
                    && share(root.wait_ns.max(held_ns(root)), wait_ns) >= NOTABLE
            })
            .collect();
        let are_certain = roots.iter().any(|root| root.certain);
        roots.retain(|root| root.certain == are_certain);
        let (root, others) = roots.split_first()?;
        let followers = analysis.followers(root);
        let mut text = self.introduce(root);
        let table =
            root.object.as_ref().map(|name| format!(" on table {name}")).unwrap_or_default();
        let groups = followers.iter().take(MOST_OTHERS).map(|group| {
            let statement = group.statement.map(|id| format!(" in {}", analysis.quoted(id)));
            let link = if group.depth > 1 { "behind that, " } else { "" };
            format!(
                "{link}{}{}",
                analysis.name_followers(root, group),
                statement.unwrap_or_default()
            )
        });
        text += &format!(" Waiting{table}: {}.", groups.collect::<Vec<_>>().join("; "));
        let others: Vec<String> =
            others.iter().map(|other| analysis.capture[other.session].title()).collect();
        if !others.is_empty() {
            let noun = if root.certain { "other blocker" } else { "other candidate" };
            let named = others[..others.len().min(MOST_OTHERS)].join(", ");
            text += &format!(" It has {}, first {named}.", counted(others.len() as u64, noun));
        }
        *facts = self.with_blocker(std::mem::take(facts), root, topic);
        Some(text)
    }

    fn with_blocker(&self, facts: Facts, root: &Blocker, topic: Topic) -> Facts {
        let (analysis, capture) = (self.analysis, self.analysis.capture);
        let running = root.statement.filter(|_| root.state == Session::ACTIVE);
        let facts = facts.with(
            fact::BLOCKER_VERB,
            running.map(|statement| verb(capture, statement).to_uppercase()),
        );
        if !root.certain {
            return facts;
        }
        let session = &capture[root.session];
        let stack = analysis.blocker_sample(root).map(|sample| sample.stack);
        let mut fronts = root.queue.iter().flat_map(|queued| &queued.blocked_by);
        let hides_holders = |sample: &Sample| {
            let functions: Vec<_> = analysis.names(sample.stack).map(bare).collect();
            analysis.tables(session.process).hides_holders(&functions)
        };
        let is_alone = fronts.all(|front| *front == root.session || is_behind(root, front))
            && !self.waits_of(topic).any(hides_holders)
            && !root.queue.iter().any(|queued| self.is_in_stages(queued.statement));
        // Where all the others are served, to end a session may do more harm than the wait does.
        let is_harmful = analysis.few_wait_on(topic).is_none();
        let id_to = |blocker: &Blocker, ending| {
            let Session { id, user, .. } = &capture[blocker.session];
            let is_due = blocker.goes_on && blocker.ending == Some(ending) && user.is_some();
            (is_due && is_harmful && !self.is_in_stages(blocker.statement)).then_some(*id)
        };
        let link = self.only_link(root).and_then(|link| id_to(link, Ending::Statement));
        facts
            .with(fact::BLOCKER, [session.title()])
            .with(fact::BLOCKER_STATE, [&root.state])
            .with(fact::BLOCKER_ROLE, &session.role)
            .with(fact::UNDER, stack.into_iter().flat_map(|stack| analysis.names(stack).map(bare)))
            .flag(fact::GOES_ON, root.goes_on)
            .with(fact::TO_CANCEL, id_to(root, Ending::Statement).filter(|_| is_alone))
            .with(fact::TO_END, id_to(root, Ending::Session).filter(|_| is_alone))
            .with(fact::IN_BETWEEN, link)
            .with(
                fact::BEGUN_BY,
                [capture.started_unix_ns.saturating_add(root.to_ns) / 1_000_000_000],
            )
    }

    /// Such a statement commits as it goes. It leaves an invalid index if it fails, and keeps its lock
    /// for long after it has got its way.
    fn is_in_stages(&self, statement: Option<StatementId>) -> bool {
        statement.is_some_and(|id| sql::mentions(&self.analysis.capture[id], "concurrently"))
    }

    /// The one in a root's queue that half of it waits for, and for nothing else.
    fn only_link(&self, root: &Blocker) -> Option<&'a Blocker> {
        let sole_fronts = root.queue.iter().filter_map(|queued| match queued.blocked_by[..] {
            [front] if front != root.session => Some((front, 1)),
            _ => None,
        });
        let (front, freed) = *heaviest_first(sole_fronts).first()?;
        let mut links = self.analysis.capture.blockers.iter().filter(|b| !b.blocked_by.is_empty());
        links.find(|link| link.session == front && 2 * freed >= root.queue.len() as u64)
    }

    fn introduce(&self, root: &Blocker) -> String {
        let analysis = self.analysis;
        let lead = if root.certain {
            "The blocker is"
        } else {
            "A candidate for the blocker, which may be innocent, is"
        };
        let verb = match (
            root.state == Session::ACTIVE,
            analysis.capture[root.session].keeps_last_statement(),
        ) {
            (true, _) => "It runs",
            (false, true) => "Its last statement was",
            (false, false) => "It was last seen to run",
        };
        let statement = root.statement.map(|id| format!(" {verb} {}.", analysis.quoted(id)));
        let (client, state) = (analysis.client(root.session), analysis.blocker_state(root));
        format!(" {lead} {client}, {state}.{}", statement.unwrap_or_default())
    }
}

fn is_behind(root: &Blocker, session: &SessionId) -> bool {
    root.queue.iter().any(|queued| queued.session == *session)
}
