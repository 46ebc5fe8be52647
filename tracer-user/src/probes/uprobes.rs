//! The uprobes of each module: defined, and tied to their programs, but not armed.
//!
//! Where the kernel can, they are armed by links. Elsewhere they are perf events on definitions in
//! tracefs. Attaching one of those is quick, but taking its last event away waits for grace periods.
//! So each has an *anchor* for the whole run, an event scoped to the watchdog, which never runs the
//! probed code. Arming is a second event on the same probe, and can come and go in microseconds.

use super::links::{Links, Sites};
use super::probed_files::ProbedFiles;
use super::programs::Programs;
use super::tracefs::Tracefs;
use crate::binary::{Binary, Consolidate, FileOffset, ProbeSite, Role, TimedFunction};
use crate::budget::TrapCosts;
use crate::process::{Module, ModuleIndex, procfs};
use crate::sys::{self, link::Attachment, perf::Event, trap};
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashSet;
use stalltrace_common::control::Probe;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

/// Each module's probes add a few seconds to our exit.
const MOST_MODULES: usize = 12;

/// The sites of one kind of probe in one file, which are armed together.
#[derive(Clone, Copy, Debug)]
pub struct Definition {
    pub id: u32,
    /// The descriptor of its anchor, unless it is armed by a link.
    pub anchor: Option<i32>,
    pub probe: Probe,
    pub exit: bool,
    /// The kernel single-steps its busiest instruction, at several times the cost.
    pub stepped: bool,
}

#[derive(Clone, Copy)]
pub struct Wanted {
    pub returns: bool,
    /// The trap timer and the size gates, which serve only beside windows.
    pub for_windows: bool,
}

/// How probes are armed.
enum Way {
    Links(Links),
    // The anchors come first, since a definition can be removed only once its anchor has gone.
    Events { anchors: Vec<Event>, tracefs: Tracefs },
}

pub struct Uprobes {
    way: Way,
    seen: FxHashSet<ModuleIndex>,
    probed_modules: usize,
    /// The probed allocators whose returns have no definitions yet.
    without_returns: FxHashSet<ModuleIndex>,
    pub files: ProbedFiles,
    pub warnings: Vec<String>,
    /// Why some allocations cannot be counted.
    pub failures: Vec<String>,
}

impl Uprobes {
    /// Takes the first way in which probes on our own code fire, and gives what they cost.
    pub fn new(programs: &mut Programs, may_link: bool) -> Result<(Uprobes, TrapCosts)> {
        let mut attempt = |way: fn() -> Result<Way>| {
            let (seen, without_returns, files, warnings, failures) = Default::default();
            let mut uprobes = Uprobes {
                way: way()?,
                seen,
                probed_modules: 0,
                without_returns,
                files,
                warnings,
                failures,
            };
            let traps = uprobes.measure_traps(programs)?;
            if uprobes.are_links() {
                Links::load_usual_programs(programs);
            }
            Ok((uprobes, traps))
        };
        let linked = may_link.then(|| attempt(|| Ok(Way::Links(Links::default()))));
        // Opening tracefs sweeps up after killed tracers, whose probes may have been perf events.
        linked.and_then(Result::ok).inspect(|_| drop(Tracefs::open())).map_or_else(
            || attempt(|| Ok(Way::Events { anchors: Vec::new(), tracefs: Tracefs::open()? })),
            Ok,
        )
    }

    pub fn are_links(&self) -> bool {
        matches!(self.way, Way::Links(_))
    }

    /// Defines a module's probes, unless it has been seen. Failures become warnings.
    pub fn add(
        &mut self,
        programs: &mut Programs,
        module: &Module,
        wanted: Wanted,
        watchdog: u32,
    ) -> Vec<Definition> {
        let Some(binary) = module.binary().filter(|_| self.seen.insert(module.index)) else {
            return Vec::new();
        };
        let sites = sites(binary, wanted, &mut self.warnings);
        if sites.is_empty() {
            return Vec::new();
        }
        self.probed_modules += 1;
        let refusal = if self.files.was_overwritten(binary) {
            Some("it was overwritten in place. Record again to see its calls".to_owned())
        } else {
            (self.probed_modules > MOST_MODULES)
                .then(|| format!("the limit is {MOST_MODULES} allocators"))
        };
        if let Some(why) = refusal {
            self.failures.push(format!("{} is not probed: {why}", module.path));
            return Vec::new();
        }
        self.without_returns.extend((!wanted.returns).then_some(module.index));
        self.define_all(programs, binary, sites, watchdog)
    }

    /// Defines the probes on an allocator's returns, if it was added without them.
    pub fn add_returns(
        &mut self,
        programs: &mut Programs,
        module: &Module,
        watchdog: u32,
    ) -> Vec<Definition> {
        let binary = module.binary().filter(|_| self.without_returns.remove(&module.index));
        let Some(binary) = binary.filter(|binary| !self.files.was_overwritten(binary)) else {
            return Vec::new();
        };
        let mut sites =
            sites(binary, Wanted { returns: true, for_windows: false }, &mut Vec::new());
        sites.retain(|(probe, _), _| *probe == Probe::Returns);
        self.define_all(programs, binary, sites, watchdog)
    }

    fn define_all(
        &mut self,
        programs: &mut Programs,
        binary: &Binary,
        sites: BTreeMap<(Probe, bool), Vec<ProbeSite>>,
        watchdog: u32,
    ) -> Vec<Definition> {
        let mut probes = Vec::new();
        for ((probe, exit), sites) in sites {
            match self.define(programs, binary, probe, exit, &sites, watchdog) {
                Ok(definition) => probes.push(definition),
                Err(error) => {
                    let list =
                        if probe.allocates() { &mut self.failures } else { &mut self.warnings };
                    list.push(format!(
                        "{} in {} is not probed: {error:#}",
                        probe.name(),
                        binary.path()
                    ));
                }
            }
        }
        probes
    }

    pub fn define(
        &mut self,
        programs: &mut Programs,
        binary: &Binary,
        probe: Probe,
        exit: bool,
        sites: &[ProbeSite],
        watchdog: u32,
    ) -> Result<Definition> {
        let offsets = sites.iter().map(|site| site.offset).collect();
        let id = self.register(programs, binary.file(), &offsets, (probe, exit), watchdog)?;
        self.files.add(binary, id);
        let anchor = match &self.way {
            Way::Links(_) => None,
            Way::Events { anchors, .. } => anchors.last().map(Event::raw_fd),
        };
        Ok(Definition {
            id,
            anchor,
            probe,
            exit,
            stepped: sites.first().is_some_and(|site| !site.emulated),
        })
    }

    /// `task` is one that an anchor may be bound to.
    fn register(
        &mut self,
        programs: &mut Programs,
        file: &File,
        offsets: &BTreeSet<FileOffset>,
        (probe, exit): (Probe, bool),
        task: u32,
    ) -> Result<u32> {
        let (anchors, tracefs) = match &mut self.way {
            Way::Links(links) => return links.define(programs, file, offsets, (probe, exit)),
            Way::Events { anchors, tracefs } => (anchors, tracefs),
        };
        let program = programs.fd(&program_name(probe, exit), Attachment::Uprobe)?;
        let (id, anchor) = tracefs.define(file, offsets, task)?;
        anchor.set_program(program)?;
        anchors.push(anchor);
        Ok(id)
    }

    /// Times probes on two functions of our own, which also proves that uprobes work here. Early
    /// links fire only in a process's first thread, so this must not be called there.
    fn measure_traps(&mut self, programs: &mut Programs) -> Result<TrapCosts> {
        let functions: [extern "C" fn(); 2] = [trap::emulated, trap::stepped];
        let mappings = procfs::code_mappings(std::process::id());
        let offset = |function: extern "C" fn()| {
            let address = function as usize as u64;
            let mapping = mappings.iter().find(|m| (m.start..m.end).contains(&address))?;
            Some(FileOffset(address - mapping.start + mapping.offset))
        };
        let offsets = functions.into_iter().map(offset).collect::<Option<_>>();
        let own_file = File::open("/proc/self/exe")?;
        let offsets = offsets.context("our own code is not mapped from a file")?;
        let id = self.register(
            programs,
            &own_file,
            &offsets,
            (Probe::TrapTimer, false),
            sys::process::thread_id(),
        )?;
        let pid = std::process::id();
        let link = self.are_links().then(|| Sites::of(pid, id)?.arm(pid)).transpose()?;
        let [emulated_ns, stepped_ns] = functions.map(median_call_ns);
        // Closing it waits for grace periods.
        std::thread::spawn(move || drop(link));
        let hits: u64 =
            programs.maps.costs().iter().map(|cpu| cpu.all[Probe::TrapTimer as usize].hits).sum();
        ensure!(hits > 0, "uprobes do not fire on this kernel");
        Ok(TrapCosts { emulated_ns, stepped_ns: stepped_ns.max(emulated_ns) })
    }
}

fn median_call_ns(function: extern "C" fn()) -> f64 {
    const BATCH: u32 = 8;
    let mut batches_ns: [u64; 21] = std::array::from_fn(|_| {
        let began_ns = sys::now_ns();
        (0..BATCH).for_each(|_| std::hint::black_box(function)());
        sys::now_ns() - began_ns
    });
    batches_ns.sort_unstable();
    batches_ns[batches_ns.len() / 2] as f64 / f64::from(BATCH)
}

pub(super) fn program_name(probe: Probe, exit: bool) -> String {
    format!("{}_{}", if exit { "exit" } else { "enter" }, probe.name())
}

pub fn probe_of(role: Role) -> Probe {
    match role {
        Role::Malloc => Probe::Malloc,
        Role::New => Probe::New,
        Role::Calloc => Probe::Calloc,
        Role::Realloc => Probe::Realloc,
        Role::ReallocArray => Probe::ReallocArray,
        Role::Aligned => Probe::Aligned,
        Role::PosixMemalign => Probe::PosixMemalign,
        Role::Free => Probe::Free,
        Role::Delete => Probe::Delete,
    }
}

/// The slow paths that a file has.
pub fn timed_functions(binary: &Binary) -> Vec<(Probe, &TimedFunction)> {
    let mut found = Vec::new();
    if let Some(allocator) = binary.allocator() {
        if let Consolidate::Found { function, .. } = &allocator.consolidate {
            found.push((Probe::Consolidate, function));
        }
        found.extend(allocator.trim.iter().map(|function| (Probe::Trim, function)));
    }
    for function in binary.system_calls() {
        let named = |probe: &Probe| probe.name() == function.name;
        found.extend(Probe::ALL.into_iter().find(named).map(|probe| (probe, function)));
    }
    found
}

/// A file's probe sites, by probe and by whether they are exits.
fn sites(
    binary: &Binary,
    wanted: Wanted,
    warnings: &mut Vec<String>,
) -> BTreeMap<(Probe, bool), Vec<ProbeSite>> {
    let mut sites = BTreeMap::<_, Vec<ProbeSite>>::new();
    let mut add = |probe, exit, new: &[ProbeSite]| {
        new.iter().for_each(|site| sites.entry((probe, exit)).or_default().push(site.clone()));
    };
    let path = binary.path();
    for entry in binary.allocator().iter().flat_map(|allocator| &allocator.entries) {
        let probe = probe_of(entry.role);
        add(probe, false, std::slice::from_ref(&entry.site));
        if wanted.for_windows && probe == Probe::Malloc && entry.site.emulated {
            add(Probe::TrapTimer, false, entry.trap_timer.as_slice());
        }
        if wanted.returns && probe.allocates() {
            match binary.exits(entry) {
                // The program for a `ret` reads the result, and the probe's other one an argument.
                Some(exits) => exits
                    .chunks(1)
                    .for_each(|exit| add(Probe::Returns, !exit[0].result_in_first_argument, exit)),
                None => warnings.push(format!(
                    "--lifetimes leaves out {} in {path}: its returns were not found for certain",
                    entry.name
                )),
            }
        }
    }
    for allocator in binary.allocator().iter().filter(|_| wanted.for_windows) {
        for (probe, gate) in
            [Probe::Large, Probe::Huge].into_iter().zip(allocator.size_gates(binary))
        {
            gate.iter().for_each(|gate| add(probe, false, &gate.sites));
        }
    }
    for (probe, function) in timed_functions(binary) {
        add(probe, false, std::slice::from_ref(&function.entry));
        add(probe, true, &function.exits);
    }
    sites
}
