//! How fast the HTML report of a large capture loads and reacts.

use stalltrace_tests::database::Postgres;
use stalltrace_tests::{Target, Tracer, command, root, stalltrace, trace};

const STACKS: &str = "100000+0";
const STATEMENTS: usize = 5000;

/// The capture is two real ones, merged.
pub fn run() -> String {
    let mut target = Target::fixture("stacks.c", &["many", STACKS]);
    let (stacks, _) = trace(&mut target, &["--exact", "--only", "alloc"]);

    let db = Postgres::start(&[]);
    let mut session = db.session();
    let tracer = Tracer::attach(db.0.pid(), &["--exact", "--only", "wait"]);
    for number in 0..STATEMENTS {
        session.query(&format!("select pg_sleep(0.002) as column_{number} from pgbench_branches"));
    }
    let statements = tracer.stop();

    let page = stacks.dir.path().join("large.html");
    let mut report = stalltrace();
    report.arg("report").args([stacks.capture(), statements.capture()]);
    stalltrace_tests::run(report.args(["--view", "alloc-calls", "-o"]).arg(&page));
    let mut bench = command("node", [root().join("tests/browser/bench.js"), page]);
    format!("```\n{}```\n", stalltrace_tests::run(&mut bench))
}
