//! `stalltrace check`: what works here, and the remedy for what does not.

use super::console::to_stdout;
use super::record::{Pids, pids};
use crate::binary::Consolidate;
use crate::capture::Aspect;
use crate::collect;
use crate::probes::kernel;
use crate::process::{Code, Process, Selector, Tracker};
use crate::programs;
use crate::render::printable;
use crate::render::quantity::counted;
use anyhow::Result;

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    /// Also look at these processes and their children. They are only read, not traced
    #[arg(short, long, num_args = 1.., value_parser = pids)]
    pid: Vec<Pids>,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Ok,
    /// A recording works, and lacks something.
    Limited,
    Failed,
}

#[derive(Default)]
struct Report(Vec<(Verdict, &'static str, String)>);

impl Report {
    fn add(&mut self, verdict: Verdict, subject: &'static str, text: impl Into<String>) {
        let line = (verdict, subject, text.into());
        if !self.0.contains(&line) {
            self.0.push(line);
        }
    }

    /// Notes a condition without which nothing can be traced.
    fn require<T>(
        &mut self,
        subject: &'static str,
        result: Result<T>,
        text: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &result {
            Ok(value) => self.add(Verdict::Ok, subject, text(value)),
            Err(error) => self.add(Verdict::Failed, subject, format!("{error:#}")),
        }
        result.ok()
    }

    fn has_failed(&self) -> bool {
        self.0.iter().any(|(verdict, ..)| *verdict == Verdict::Failed)
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut report = Report::default();
    check_host(&mut report);
    if !args.pid.is_empty() {
        check_processes(&mut report, &Pids::selector(&args.pid));
    }
    to_stdout(|out| {
        report.0.iter().try_for_each(|(verdict, subject, text)| {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Limited => "limited",
                Verdict::Failed => "FAILED",
            };
            writeln!(out, "{verdict:<8} {subject:<22} {}", printable(text))
        })
    })?;
    Ok(if report.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn check_host(report: &mut Report) {
    let privileged = report.require("privilege", kernel::check_privilege(), |()| "root".to_owned());
    let (version, arch) = (kernel::version(), std::env::consts::ARCH);
    let is_safe = kernel::check_lockdown().and_then(|()| kernel::check_usercopy(version));
    report.require("kernel", is_safe, |()| format!("Linux {version} on {arch}"));
    report.require("BTF", kernel::read_btf(), |_| "the kernel describes its types".to_owned());
    if privileged.is_none() || report.has_failed() {
        return;
    }
    let abilities = report.require("BPF", collect::abilities(), |(_, bytes)| {
        format!(
            "the programs load; a recording takes {} MB of memory or more",
            bytes.div_ceil(1_000_000)
        )
    });
    for ability in abilities.into_iter().flat_map(|(abilities, _)| abilities) {
        match ability.failure {
            None => report.add(Verdict::Ok, ability.name, ability.serves),
            Some(why) => {
                report.add(Verdict::Limited, ability.name, format!("no {}: {why}", ability.serves))
            }
        }
    }
    if let Some((aspect, why)) = collect::host_spots() {
        report.add(Verdict::Limited, aspect.name(), why);
    }
}

fn check_processes(report: &mut Report, selector: &Selector) {
    let look = || {
        let pids = selector.resolve()?;
        kernel::check_privilege()?;
        let mut tracker = Tracker::new(true)?;
        tracker.adopt(&pids);
        Ok(tracker)
    };
    let describe = |tracker: &Tracker| {
        let describe =
            |p: &Process| format!("{} (pid {}), {} threads", p.name, p.pid, p.live_threads.len());
        let tops: Vec<String> =
            tracker.live().filter(|process| process.is_top).map(describe).collect();
        match tracker.live().count() - tops.len() {
            0 => tops.join("; "),
            children => {
                format!("{}, and {}", tops.join("; "), counted(children as u64, "other process"))
            }
        }
    };
    let Some(mut tracker) = report.require("process", look(), describe) else { return };
    let spots = collect::process_spots(&mut tracker);
    // Forked children have nothing new to tell.
    for process in tracker.live().filter(|process| process.family == process.serial) {
        check_server(report, process);
        check_allocator(report, process);
        check_names(report, process);
    }
    if spots.iter().all(|(aspect, _)| !matches!(aspect, Aspect::Stacks | Aspect::Process)) {
        report.add(Verdict::Ok, "stacks", "every file has an unwind table");
    }
    for (aspect, why) in spots {
        report.add(Verdict::Limited, aspect.name(), why);
    }
    for warning in &tracker.modules.warnings {
        report.add(Verdict::Limited, "modules", warning);
    }
}

fn check_server(report: &mut Report, process: &Process) {
    let binaries = process.space.regions().iter().filter_map(|region| region.module.binary());
    let Some(server) = binaries.into_iter().find_map(programs::recognise) else {
        return report.add(
            Verdict::Ok,
            "server",
            "none that is known; findings name its stacks, not its settings",
        );
    };
    report.add(Verdict::Ok, "server", format!("{}; findings name its settings", server.name));
    report.add(
        Verdict::Limited,
        "server",
        format!("not seen in {}: {}", server.name, server.blind_to.join("; ")),
    );
}

fn check_allocator(report: &mut Report, process: &Process) {
    let Some(allocator) = process.allocator() else { return };
    report.add(
        Verdict::Ok,
        "allocator",
        format!("{}, {} entry points", allocator.name, allocator.entries.len()),
    );
    let (verdict, text) = match &allocator.consolidate {
        Consolidate::Found { function, .. } => {
            (Verdict::Ok, format!("found at {:#x}", function.start.0))
        }
        Consolidate::NotApplicable(why) => (Verdict::Ok, format!("not applicable: {why}")),
        Consolidate::NotFound(why) => (Verdict::Limited, format!("not found: {why}")),
    };
    report.add(verdict, "malloc_consolidate", text);
}

fn check_names(report: &mut Report, process: &Process) {
    let modules = || process.space.regions().iter().map(|region| &region.module);
    if modules()
        .any(|module| matches!(module.code, Code::Jit { .. }) && module.perf_map().is_none())
    {
        let text = "it has JIT code and no perf map: use node's --perf-basic-prof, or the JVM's \
                    -XX:+PreserveFramePointer and `jcmd PID Compiler.perfmap`";
        report.add(Verdict::Limited, "names", text);
    }
    let program = process.program.as_ref().and_then(|program| program.binary());
    if let Some(package) = program.and_then(crate::binary::debug_package) {
        let text =
            format!("only exported functions have them: install {package}, or set DEBUGINFOD_URLS");
        report.add(Verdict::Limited, "names", text);
    }
}
