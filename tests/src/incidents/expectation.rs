//! What the diagnosis of an incident must say.

/// A phrase matches in any case, from the start of a word. `a|b` stands for either.
pub type Phrases = &'static [&'static str];

#[derive(Clone, Copy)]
pub struct Expectation {
    /// The ids that the first finding may have.
    pub ids: &'static [&'static str],
    /// Whether the target is well: it needs no finding, and may have none but those of `ids`.
    pub is_healthy: bool,
    /// What the first finding's text and advice must hold between them.
    pub says: Phrases,
    /// Wrong advice, which they must not hold.
    pub never_says: Phrases,
    /// Parts of the commands with a risk that it must have, and that the remedied run applies.
    /// It may have no other.
    pub applies: Phrases,
    /// The least share of the load for the first finding.
    pub min_share: f64,
    /// The states that the verdict may have.
    pub states: &'static [&'static str],
    pub verdict_says: Phrases,
    /// The kind of the heaviest lock.
    pub lock_kind: Option<&'static str>,
    /// Whether the first finding must account for all the time spent on locks.
    pub covers_all_locks: bool,
    /// If there are any, there is just one finding, and these are the links of its chain: a thread by
    /// its site, a lock by its name, and any other by its kind.
    pub chain: Phrases,
    pub episode: Option<Span>,
    /// Views, each with a function that one of its sites must have, or lie under.
    pub sites: &'static [(&'static str, &'static str)],
    /// If there are any, nothing else is asked but that the first finding holds these.
    pub names: Phrases,
}

#[derive(Clone, Copy)]
pub struct Span {
    pub from_ms: u64,
    pub length_ms: u64,
}

impl Expectation {
    /// The first finding has one of these ids, and at least this share of the load.
    pub const fn finding(ids: &'static [&'static str], min_share: f64) -> Self {
        Self {
            ids,
            is_healthy: false,
            says: &[],
            never_says: &[],
            applies: &[],
            min_share,
            states: &["stalled", "busy"],
            verdict_says: &[],
            lock_kind: None,
            covers_all_locks: false,
            chain: &[],
            episode: None,
            sites: &[],
            names: &[],
        }
    }

    /// There is no finding, unless it has one of these ids.
    pub const fn nothing_but(ids: &'static [&'static str]) -> Self {
        Self { is_healthy: true, states: &["busy", "idle"], ..Self::finding(ids, 0.0) }
    }

    pub const fn naming(names: Phrases) -> Self {
        Self { names, ..Self::finding(&[], 0.0) }
    }

    pub const fn says(self, says: Phrases) -> Self {
        Self { says, ..self }
    }

    pub const fn never_says(self, never_says: Phrases) -> Self {
        Self { never_says, ..self }
    }

    pub const fn states(self, states: &'static [&'static str]) -> Self {
        Self { states, ..self }
    }

    pub const fn stalled(self) -> Self {
        self.states(&["stalled"])
    }

    /// The trouble is a small part of a light load, so the verdict may be any but `unknown`.
    pub const fn under_light_load(self) -> Self {
        self.states(&["stalled", "busy", "idle"])
    }

    pub const fn verdict_says(self, verdict_says: Phrases) -> Self {
        Self { verdict_says, ..self }
    }

    pub const fn lock_kind(self, kind: &'static str) -> Self {
        Self { lock_kind: Some(kind), ..self }
    }

    pub const fn covers_all_locks(self) -> Self {
        Self { covers_all_locks: true, ..self }
    }

    pub const fn only_chain(self, chain: Phrases) -> Self {
        Self { chain, ..self }
    }

    pub const fn sites(self, sites: &'static [(&'static str, &'static str)]) -> Self {
        Self { sites, ..self }
    }

    pub const fn episode(self, from_ms: u64, length_ms: u64) -> Self {
        Self { episode: Some(Span { from_ms, length_ms }), ..self }
    }
}
