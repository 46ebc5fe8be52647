//! Runs incidents one after another, and keeps a server for as long as they use the same one.

use super::{Incident, Run, Staged, Staging, bystander, mysql, postgres, redis};
use crate::database::{MariaDb, Postgres, Redis};
use crate::lab;
use std::path::Path;

/// Only one server runs at a time, since even an idle one has background work.
#[derive(Default)]
enum Server {
    #[default]
    None,
    MariaDb(MariaDb),
    MySql(MariaDb),
    Postgres(Postgres),
    ConfinedPostgres(postgres::Confined),
    Redis(Redis),
    Valkey(Redis),
}

/// After a panic its server is in an unknown state, so take a new one.
#[derive(Default)]
pub struct Stage {
    server: Server,
    renames: bool,
}

pub struct Outcome {
    /// What the target's own counters showed.
    pub evidence: String,
    /// What is wrong with the diagnosis. It is empty for a pass.
    pub faults: Vec<String>,
}

impl Stage {
    /// If it `renames`, it takes only native incidents, and calls their functions `f1`, `f2` and so on.
    pub fn new(renames: bool) -> Self {
        Self { server: Server::None, renames }
    }

    /// Stages, records and grades an incident. The files are `STEM.stall`, `.txt` and `.json`,
    /// and `STEM.remedied.*` for the recording after the remedy.
    pub fn play(&mut self, incident: &Incident, stem: &Path, with_remedy: bool) -> Outcome {
        lab::enter();
        let run = Run {
            stem: stem.into(),
            is_remedied: false,
            without_tables: incident.without_tables,
            printed: Vec::new(),
            applies: incident.expectation.applies,
            has_applied: false.into(),
            renaming: self.renames.then(Default::default),
        };
        let Staged { mut evidence, culprits } = self.stage(incident.staging, &run);
        let before = run.diagnosis();
        let mut faults = incident.expectation.grade(&before);
        // Sessions are read by the tables of known programs.
        let culprits = culprits.iter().filter(|_| !incident.without_tables);
        faults.extend(culprits.filter_map(|culprit| before.fails_to_name(culprit)));

        if with_remedy && incident.remedy.is_some() && faults.is_empty() {
            let (stem, printed) = (stem.with_added_extension("remedied"), before.commands());
            let run = Run { stem, is_remedied: true, printed, ..run };
            evidence += &format!("; remedied: {}", self.stage(incident.staging, &run).evidence);
            faults.extend(incident.expectation.grade_remedy(&before, &run.diagnosis()));
            assert!(run.applies.is_empty() || run.has_applied.get(), "no command was applied");
        }
        Outcome { evidence, faults }
    }

    fn stage(&mut self, staging: Staging, run: &Run) -> Staged {
        match (staging, &self.server) {
            (Staging::MariaDb(stage), Server::MariaDb(db))
            | (Staging::MySql(stage), Server::MySql(db)) => {
                mysql::reset(db);
                bystander::beside_mysql(db, run, || stage(db, run))
            }
            (Staging::Postgres(stage), Server::Postgres(db)) => {
                postgres::reset(db);
                bystander::beside_postgres(db, run, || stage(db, run))
            }
            (Staging::ConfinedPostgres(stage), Server::ConfinedPostgres(db)) => stage(db, run),
            (Staging::Redis(stage), Server::Redis(db))
            | (Staging::Valkey(stage), Server::Valkey(db)) => {
                redis::reset(db);
                bystander::beside_redis(db, run, || stage(db, run))
            }
            (Staging::Program(stage) | Staging::Native(stage), Server::None) => stage(run),
            _ => {
                self.server = Server::None;
                self.server = Server::start_for(staging);
                self.stage(staging, run)
            }
        }
    }
}

impl Server {
    fn start_for(staging: Staging) -> Self {
        match staging {
            Staging::MariaDb(_) => Self::MariaDb(mysql::start_mariadb()),
            Staging::MySql(_) => Self::MySql(MariaDb::start_mysql()),
            Staging::Postgres(_) => Self::Postgres(postgres::start()),
            Staging::ConfinedPostgres(_) => Self::ConfinedPostgres(postgres::Confined::start()),
            Staging::Redis(_) => Self::Redis(redis::filled(Redis::start(&[]))),
            Staging::Valkey(_) => Self::Valkey(redis::filled(Redis::start_valkey())),
            Staging::Program(_) | Staging::Native(_) => Self::None,
        }
    }
}
