//! Many attaches to a busy MariaDB, each ended badly at a random moment. Any harm panics.

use crate::database::MariaDb;
use crate::traces::{Text, bpf_pins, bpf_programs, is_any_loaded};
use crate::*;
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Kill,
    Stop,
    Interrupt,
    Debugger,
}

const ENDINGS: [Ending; 4] = [Ending::Kill, Ending::Stop, Ending::Interrupt, Ending::Debugger];
const LONGEST_RECORDING_MS: u64 = 700;

struct Soak {
    pid: u32,
    text: Text,
    /// Where probes go.
    sites: Vec<u64>,
    start_ms: u64,
    random: fastrand::Rng,
    programs: Vec<String>,
}

/// Returns the queries that the server answered meanwhile.
pub fn run(attaches: usize, seed: u64) -> u64 {
    let db = MariaDb::start(&[]);
    let mut sysbench = db.sysbench("oltp_read_only");
    sysbench.args(["--threads=4", "--time=0", "--mysql-ignore-errors=none", "run"]);
    let mut load = Process::spawn(sysbench.stdout(Stdio::null()));
    let mut session = db.session();
    let mut status = |name: &str| {
        let row = session.query(&format!("show global status like '{name}'")).concat();
        row.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    wait_until("the load runs", || status("Com_select") > 1000);
    let (old_pins, old_probes, old_queries) =
        (bpf_pins(), lab::probe_definitions(), status("Questions"));
    let mut soak = Soak::new(db.0.pid(), seed);
    for attach in 0..attaches {
        let ending = ENDINGS[attach % ENDINGS.len()];
        soak.attach_and_end(ending);
        assert!(load.is_alive(), "a query failed in attach {attach}, which ended by {ending:?}");
        if (attach + 1) % 50 == 0 {
            println!("{} attaches", attach + 1);
        }
    }
    // A killed tracer's definitions of probes are inert, and the next one removes them.
    Tracer::attach(soak.pid, &["-d", "100ms"]).finish();
    wait_until("the probes are swept up", || {
        lab::probe_definitions().iter().all(|p| old_probes.contains(p))
    });
    assert!(!soak.programs.is_empty());
    wait_until("the programs are unloaded", || !is_any_loaded(&soak.programs));
    assert_eq!((bpf_pins(), status("Aborted_clients")), (old_pins, 0));
    assert!(soak.text == Text::of(soak.pid) && load.is_alive());
    status("Questions") - old_queries
}

impl Soak {
    fn new(pid: u32, seed: u64) -> Self {
        let (text, began) = (Text::of(pid), Instant::now());
        let tracer = Tracer::attach(pid, &["--exact"]);
        let (start_ms, sites) = (began.elapsed().as_millis() as u64, text.changes(pid));
        tracer.stop();
        assert!(!sites.is_empty(), "nothing was probed");
        Self {
            pid,
            text,
            sites,
            start_ms,
            random: fastrand::Rng::with_seed(seed),
            programs: Vec::new(),
        }
    }

    fn attach_and_end(&mut self, ending: Ending) {
        // A stopped tracer keeps the probes of `--exact`, as is documented.
        let costs = ["--budget=2", "--budget=50", "--exact"];
        let cost = costs[self.random.usize(..if ending == Ending::Stop { 2 } else { 3 })];
        let mut tracer =
            Tracer::spawn(stalltrace(), &["-p", &self.pid.to_string(), cost], scratch());
        if self.random.u8(..3) == 0 {
            sleep_ms(self.random.u64(..self.start_ms));
        } else {
            tracer.await_probes();
            sleep_ms(self.random.u64(..LONGEST_RECORDING_MS));
        }
        self.programs.extend(bpf_programs(tracer.process.pid()));
        let helpers = children_of(tracer.process.pid());
        let mut debugger = None;
        match ending {
            Ending::Kill => tracer.process.signal(libc::SIGKILL),
            Ending::Interrupt => tracer.process.signal_group(libc::SIGINT),
            Ending::Stop => {
                tracer.process.signal(libc::SIGSTOP);
                wait_until("a stopped tracer's probes are out", || self.is_intact());
                tracer.process.signal(libc::SIGKILL);
            }
            Ending::Debugger => {
                let gdb = debugger.insert(Debugger::attach(self.pid));
                self.sites.iter().for_each(|site| gdb.break_at(*site));
                tracer.process.signal_group(libc::SIGINT);
            }
        }
        let (status, recording) = tracer.outcome();
        assert!(status.is_none_or(|status| status == 0), "{ending:?}: {}", recording.stderr);
        wait_until("its helpers have ended", || helpers.iter().all(|pid| has_ended(*pid)));
        debugger.into_iter().for_each(Debugger::detach);
        assert!(!has_ended(self.pid), "the server died after {ending:?}, {cost}");
        wait_until(&format!("the text is as before {ending:?}, {cost}"), || self.is_intact());
    }

    fn is_intact(&self) -> bool {
        self.text.changes(self.pid).is_empty()
    }
}

/// An orphan may stay a zombie for a while, which has no program.
fn has_ended(pid: u32) -> bool {
    !Path::new(&format!("/proc/{pid}/exe")).exists()
}
