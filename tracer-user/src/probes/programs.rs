//! The programs, which the verifier sees only when they are first needed.

use super::btf::{self, KernelTypes};
use super::control::SamplingControl;
use super::events::Events;
use super::kernel;
use super::maps::{Capacity, Maps};
use super::object::Object;
use crate::sys::{self, link, link::Attachment};
use anyhow::{Context, Result, ensure};
use std::collections::HashMap;
use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

type Loaded = HashMap<(String, Attachment), OwnedFd>;
/// Some that another thread is loading, and the way to them.
type Coming = (&'static [&'static str], Box<dyn FnOnce() -> Loaded>);

pub struct Programs {
    /// Those that stand for as long as we do.
    links: Vec<OwnedFd>,
    object: Arc<Object>,
    loaded: Loaded,
    coming: Option<Coming>,
    pub(super) types: KernelTypes,
    pub maps: Arc<Maps>,
    pub can_see_throttling: bool,
    /// The kernel keeps the counters that a census goes by.
    pub(super) can_count: bool,
}

impl Programs {
    pub fn load(
        capacity: Capacity,
        is_verbose: bool,
    ) -> Result<(Programs, Events, SamplingControl)> {
        let (mut layout, types) = btf::read(&kernel::read_btf()?).context("unsupported kernel")?;
        (layout.has_host_pids, layout.is_verbose) =
            (kernel::has_host_pids().into(), is_verbose.into());
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        let object =
            Object::new(&layout, |map| capacity.fit(map, cpus as u32, types.can_grow_maps));
        let object = object.with_context(|| {
            format!(
                "cannot create BPF maps. Check that the host has {} MB of memory free, and that no \
                 seccomp or SELinux policy forbids bpf()",
                capacity.kernel_bytes(cpus).div_ceil(1_000_000)
            )
        })?;
        let (maps, sampling) = Maps::of(&object, capacity, cpus)?;
        let mut events = Events::new(object.map("EVENTS")?)?;
        let mut programs = Programs {
            links: Vec::new(),
            object: Arc::new(object),
            loaded: Loaded::new(),
            coming: None,
            types,
            maps: Arc::new(maps),
            can_see_throttling: layout.task_cfs_rq != 0 && layout.cfs_rq_throttle_count != 0,
            can_count: layout.task_sched_info != 0,
        };
        programs.calibrate()?;
        if is_verbose {
            events.read_log_of(programs.fd("sched_process_fork", Attachment::RawTracepoint)?)?;
        }
        Ok((programs, events, sampling))
    }

    pub(super) fn fd(&mut self, name: &str, attachment: Attachment) -> Result<BorrowedFd<'_>> {
        let coming = self.coming.take_if(|(names, _)| names.contains(&name));
        self.loaded.extend(coming.into_iter().flat_map(|(_, loaded)| loaded()));
        let key = (name.to_owned(), attachment);
        if !self.loaded.contains_key(&key) {
            self.loaded.insert(key.clone(), self.object.load(name, attachment)?);
        }
        Ok(self.loaded[&key].as_fd())
    }

    pub(super) fn owned(&mut self, name: &str, attachment: Attachment) -> Result<OwnedFd> {
        Ok(self.fd(name, attachment)?.try_clone_to_owned()?)
    }

    /// One that fails here is tried again, and reported, when it is needed.
    pub(super) fn load_beside(&mut self, names: &'static [&'static str], attachment: Attachment) {
        let object = self.object.clone();
        let load = move |name: &&str| {
            Some((((*name).to_owned(), attachment), object.load(name, attachment).ok()?))
        };
        self.coming = Some((names, sys::beside(move || names.iter().filter_map(load).collect())));
    }

    fn link(&mut self, name: &str, tracepoint: &str) -> Result<OwnedFd> {
        let program = self.fd(name, Attachment::RawTracepoint)?;
        link::to_tracepoint(program, Some(&CString::new(tracepoint)?))
            .with_context(|| format!("cannot attach to {tracepoint}"))
    }

    /// Attaches the programs that keep the tables of processes and threads true.
    pub fn follow_lifecycles(&mut self) -> Result<()> {
        let namesakes = ["sched_process_fork", "sched_process_wait", "task_rename"].map(|n| (n, n));
        let ends = ["sched_process_exec", "sched_process_exit"].map(|at| ("end_thread", at));
        for (name, tracepoint) in namesakes.into_iter().chain(ends) {
            let link = self.link(name, tracepoint)?;
            self.links.push(link);
        }
        Ok(())
    }

    /// The host's system calls are slowed a little for the moment that this takes.
    fn calibrate(&mut self) -> Result<()> {
        let mark = fastrand::u64(1 << 62..);
        self.maps.control.set_calibration_mark(mark);
        let link = self.link("calibrate", "sys_enter")?;
        sys::marked_call(mark);
        drop(link);
        ensure!(
            (1..1 << 20).contains(&self.maps.control.registers_offset()),
            "unsupported kernel: the saved user registers of a task were not found"
        );
        Ok(())
    }
}
