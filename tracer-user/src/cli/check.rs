//! `stalltrace check`: what works here, and the remedy for what does not.

use super::console::to_stdout;
use crate::binary::Consolidate;
use crate::collect;
use crate::probes::kernel;
use crate::programs;
use crate::render::printable;
use crate::target::{Code, Process, Selector, Tracker};
use anyhow::Result;
use std::collections::BTreeSet;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    /// Also look at this process. It is only read, not traced
    #[arg(short, long, value_parser = super::record::pid)]
    pid: Option<u32>,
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
        self.0.push((verdict, subject, text.into()));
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
    if let Some(pid) = args.pid {
        check_process(&mut report, pid);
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
    let version = kernel::check_version().and_then(|version| {
        kernel::check_lockdown()?;
        kernel::check_usercopy(version).map(|()| version)
    });
    report.require("kernel", version, |version| {
        format!("Linux {version} on {}", std::env::consts::ARCH)
    });
    report.require("BTF", kernel::read_btf(), |_| "the kernel describes its types".to_owned());
    if privileged.is_none() || report.has_failed() {
        return;
    }
    let abilities = report.require("BPF", collect::abilities(), |_| "the programs load".to_owned());
    for ability in abilities.into_iter().flatten() {
        match ability.failure {
            None => report.add(Verdict::Ok, ability.name, ability.serves),
            Some(why) => {
                report.add(Verdict::Limited, ability.name, format!("no {}: {why}", ability.serves))
            }
        }
    }
    if kernel::hides_addresses() {
        report.add(Verdict::Limited, "kernel symbols", kernel::HIDDEN_ADDRESSES);
    }
}

fn check_process(report: &mut Report, pid: u32) {
    let look = || {
        let pids = Selector::Pids(vec![pid]).resolve()?;
        kernel::check_privilege()?;
        let mut tracker = Tracker::new(false)?;
        tracker.adopt(&pids);
        Ok(tracker)
    };
    let describe = |tracker: &Tracker| {
        let process =
            |p: &Process| format!("{} (pid {}), {} threads", p.name, p.pid, p.live_threads.len());
        tracker.live().map(process).collect()
    };
    let Some(tracker) = report.require("process", look(), describe) else { return };
    for process in tracker.live() {
        check_server(report, process);
        check_allocator(report, process);
        check_modules(report, process);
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
    let Some(allocator) = process.allocator() else {
        let text = "none that is known, as in Go; waits and CPU samples are still recorded";
        return report.add(Verdict::Limited, "allocator", text);
    };
    report.add(
        Verdict::Ok,
        "allocator",
        format!("{}, {} entry points", allocator.name, allocator.entries.len()),
    );
    if !allocator.unprobed.is_empty() {
        report.add(
            Verdict::Limited,
            "allocator",
            format!("no safe place for a probe in {}", allocator.unprobed.join(", ")),
        );
    }
    let (verdict, text) = match &allocator.consolidate {
        Consolidate::Found { function, .. } => {
            (Verdict::Ok, format!("found at {:#x}", function.start.0))
        }
        Consolidate::NotApplicable(why) => (Verdict::Ok, format!("not applicable: {why}")),
        Consolidate::NotFound(why) => (Verdict::Limited, format!("not found: {why}")),
    };
    report.add(verdict, "malloc_consolidate", text);
    for warning in collect::unprobed_text(process) {
        report.add(Verdict::Limited, "probes", warning);
    }
}

fn check_modules(report: &mut Report, process: &Process) {
    let modules = || process.space.regions().iter().map(|region| &region.module);
    let bare =
        modules().filter(|module| module.binary().is_some_and(|b| b.unwind_rows().is_empty()));
    let bare: Vec<&str> =
        bare.map(|module| module.name.as_str()).collect::<BTreeSet<_>>().into_iter().collect();
    match bare.is_empty() {
        true => report.add(Verdict::Ok, "stacks", "every file has an unwind table"),
        false => report.add(
            Verdict::Limited,
            "stacks",
            format!("they end in {}: build with -fasynchronous-unwind-tables", bare.join(", ")),
        ),
    }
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
