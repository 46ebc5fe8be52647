//! Captures for tests, written as folded stacks.

use rustc_hash::FxHashMap;

use super::*;

pub const MS: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MS;

/// Starts as 10 s of one process, `db` (pid 100), with one thread and no table.
pub struct Builder {
    pub capture: Capture,
    /// Where the samples that follow go.
    pub thread: ThreadId,
    pub slice: u32,
    frames: FxHashMap<String, FrameId>,
    stacks: FxHashMap<String, StackId>,
}

impl Default for Builder {
    fn default() -> Self {
        let capture = Capture {
            tool_version: "0.1.0".into(),
            started_unix_ns: 1_700_000_000 * SECOND,
            duration_ns: 10 * SECOND,
            slice_ns: SECOND,
            overhead: Overhead { budget: Some(0.02), estimated: 0.01 },
            ..Capture::default()
        };
        let (frames, stacks) = Default::default();
        let mut builder = Self { capture, thread: ThreadId(0), slice: 0, frames, stacks };
        builder.process(100, "db");
        builder
    }
}

impl Builder {
    /// Adds a process, and makes its main thread the current one.
    pub fn process(&mut self, pid: u32, name: &str) -> ThreadId {
        let allocator = Some("glibc 2.36".into());
        self.capture.processes.push(Process {
            pid,
            name: name.into(),
            host: "host".into(),
            allocator,
            allocator_settings: Some(vec!["mxfast".into(), "trim_threshold".into()]),
            ..Process::default()
        });
        self.thread(pid, name)
    }

    /// Adds a thread to the latest process, and makes it the current one.
    pub fn thread(&mut self, tid: u32, name: &str) -> ThreadId {
        let process = ProcessId(self.capture.processes.len() as u32 - 1);
        self.thread = ThreadId(self.capture.threads.len() as u32);
        self.capture.threads.push(Thread { process, tid, name: name.into() });
        self.thread
    }

    /// Reads `[incomplete: why];outer;inlined_[i];libc.so.6!named;libc.so.6+0x10;kernel_[k]`.
    pub fn stack(&mut self, folded: &str) -> StackId {
        if let Some(&id) = self.stacks.get(folded) {
            return id;
        }
        let mut stack = Stack::default();
        for name in folded.split(';').filter(|name| !name.is_empty()) {
            match name.strip_prefix("[incomplete: ") {
                Some(why) => stack.incomplete = Some(why.trim_end_matches(']').into()),
                None => stack.frames.push(self.frame(name)),
            }
        }
        let id = StackId(self.capture.stacks.len() as u32);
        self.capture.stacks.push(stack);
        self.stacks.insert(folded.into(), id);
        id
    }

    fn frame(&mut self, text: &str) -> FrameId {
        if let Some(&id) = self.frames.get(text) {
            return id;
        }
        let (inlined, kernel) = (text.ends_with("_[i]"), text.ends_with("_[k]"));
        let name = if inlined || kernel { &text[..text.len() - 4] } else { text };
        let unnamed_in = name.split_once("+0x").map(|(module, _)| module);
        let (module, name) = name.split_once('!').unwrap_or((unnamed_in.unwrap_or("db"), name));
        let id = FrameId(self.capture.frames.len() as u32);
        let module = (!kernel).then(|| self.module(module));
        let (named, address) = (unnamed_in.is_none(), u64::from(id.0) * 16);
        let frame = Frame {
            name: name.into(),
            named,
            module,
            address,
            inlined,
            kernel,
            ..Frame::default()
        };
        self.capture.frames.push(frame);
        self.frames.insert(text.into(), id);
        id
    }

    fn module(&mut self, name: &str) -> ModuleId {
        let modules = &mut self.capture.modules;
        let known = modules.iter().position(|module| module.name == name);
        ModuleId(known.unwrap_or_else(|| {
            modules.push(Module {
                name: name.into(),
                path: format!("/srv/{name}"),
                build_id: Some(format!("b1d{}", modules.len())),
                is_allocator: name.contains("malloc"),
                debug_package: None,
            });
            modules.len() - 1
        }) as u32)
    }

    pub fn lock(&mut self, name: Option<&str>, kind: LockKind, max_wait_ns: u64) -> Cause {
        let id = LockId(self.capture.locks.len() as u32);
        self.capture.locks.push(Lock {
            name: name.map(Into::into),
            kind,
            process: self.capture[self.thread].process,
            address: Some(0x1000 + 0x40 * u64::from(id.0)),
            max_wait_ns,
            ..Lock::default()
        });
        Cause::Lock(id)
    }

    pub fn slow_path(&mut self, name: &str, max_ns: u64) -> Cause {
        let status = SlowPathStatus::Traced;
        self.capture.slow_paths.push(SlowPath {
            name: name.into(),
            status,
            max_ns,
            ..SlowPath::default()
        });
        Cause::SlowPath(SlowPathId(self.capture.slow_paths.len() as u32 - 1))
    }

    /// Adds a sample to a table, as in `add(|t| &mut t.frees, "main;free", Cause::None, 3, 0)`.
    pub fn add(
        &mut self,
        table: fn(&mut Tables) -> &mut Option<Table>,
        stack: &str,
        cause: Cause,
        count: u64,
        value: u64,
    ) -> &mut Sample {
        let (thread, slice, stack) = (self.thread, self.slice, self.stack(stack));
        let observations = u32::try_from(count).unwrap_or(u32::MAX);
        let samples = &mut table(&mut self.capture.tables).get_or_insert_default().samples;
        let sample = Sample { thread, stack, slice, cause, ..Sample::default() };
        samples.push(Sample { count, value, observations, ..sample });
        samples.last_mut().unwrap()
    }

    pub fn allocate(&mut self, stack: &str, calls: u64, bytes_each: u64) -> &mut Sample {
        let bucket = bytes_each.next_power_of_two().ilog2() as u8;
        let size = SizeCount { stack: self.stack(stack), bucket, calls };
        self.capture.sizes.push(size);
        self.add(|t| &mut t.allocations, stack, Cause::None, calls, calls * bytes_each)
    }

    pub fn wait(&mut self, stack: &str, cause: Cause, waits: u64, wait_ns: u64) -> &mut Sample {
        self.add(|t| &mut t.off_cpu, stack, cause, waits, wait_ns)
    }

    pub fn hold(&mut self, stack: &str, lock: Cause, wait_ns: u64) -> &mut Sample {
        self.add(|t| &mut t.holders, stack, lock, 1, wait_ns)
    }

    pub fn slow(&mut self, stack: &str, path: Cause, calls: u64, total_ns: u64) -> &mut Sample {
        self.add(|t| &mut t.slow_paths, stack, path, calls, total_ns)
    }

    /// Adds CPU time, as samples of 10 ms.
    pub fn cpu(&mut self, stack: &str, cpu_ns: u64) -> &mut Sample {
        self.add(|t| &mut t.cpu, stack, Cause::None, cpu_ns.div_ceil(10 * MS), cpu_ns)
    }
}

/// A process in every kind of trouble, with every table filled.
pub fn troubled() -> Capture {
    let mut b = Builder::default();
    let cache = b.lock(Some("cache_lock"), LockKind::Mutex, 48 * MS);
    let arena = b.lock(Some("main_arena"), LockKind::MallocArena, 30 * MS);
    let consolidate = b.slow_path("malloc_consolidate", 30 * MS);
    let pays = "main;rebuild;malloc;_int_malloc;malloc_consolidate";
    b.slow(pays, consolidate, 12, 240 * MS);
    b.cpu(pays, 240 * MS);
    b.cpu("main;evict;scan_[i]", 2 * SECOND);
    b.add(|t| &mut t.frees, "main;drop_cache;free", Cause::None, 900_000, 0);
    b.add(|t| &mut t.live, "main;rebuild;malloc", Cause::None, 12, 12 << 20);
    b.add(|t| &mut t.page_faults, "main;rebuild;libc.so.6+0x1500", Cause::None, 3000, 0);
    b.allocate("main;rebuild;malloc", 12, 1 << 20);
    b.hold("main;evict;pthread_mutex_unlock", cache, 8 * SECOND);
    b.hold("main;rebuild;malloc", arena, 200 * MS);
    b.add(|t| &mut t.wakers, "main;evict;pthread_mutex_unlock", cache, 310, 8 * SECOND);

    let worker = b.thread(101, "worker");
    let waits = "start_thread;serve;lookup;pthread_mutex_lock;futex_wait_[k]";
    for slice in 0..10 {
        b.slice = slice;
        b.allocate("start_thread;serve;parse;my_malloc;malloc", 400_000, 48);
        b.allocate("[incomplete: no unwind table];db+0x4a0;operator new;malloc", 1000, 200);
        b.add(
            |t| &mut t.temporary,
            "start_thread;serve;parse;my_malloc;malloc",
            Cause::None,
            300_000,
            0,
        );
        b.cpu("start_thread;serve;parse;my_malloc;malloc;_int_malloc", 100 * MS);
        b.wait(waits, cache, 31, 800 * MS);
        b.wait("start_thread;serve;parse;my_malloc;malloc;futex_wait_[k]", arena, 1, 20 * MS);
        b.add(|t| &mut t.run_queue, "start_thread;serve", Cause::None, 30, 2 * MS);
    }
    b.thread(102, "idle");
    let idle = Cause::Wait(WaitReason::Condition);
    b.slice = 0;
    b.wait("start_thread;next_job;pthread_cond_wait;futex_wait_[k]", idle, 1, 10 * SECOND);

    let (pays, waits) = (b.stack(pays), b.stack(waits));
    let freed = b.stack("main;drop_cache;free");
    let synced = b.stack("main;evict;libc.so.6!fsync;io_schedule_[k]");
    let mut capture = b.capture;
    let path = &mut capture.slow_paths[0];
    path.max_stack = Some(pays);
    path.freed_by = vec![FreedBy { stack: freed, share: 0.97 }];
    path.triggers =
        vec![TriggerCount { trigger: Trigger::LargeRequest, calls: 12, total_ns: 240 * MS }];
    capture.locks[0].histogram = vec![0, 0, 0, 0, 0, 0, 10, 100, 200];
    capture.locks[0].holder_waits = vec![HolderWait {
        cause: Cause::Wait(WaitReason::Disk),
        stack: Some(synced),
        wait_ns: 6 * SECOND,
    }];
    capture.timeline = Some(vec![Span {
        thread: worker,
        start_ns: SECOND,
        duration_ns: 48 * MS,
        cause: cache,
        stack: Some(waits),
        waker: Some(ThreadId(0)),
        inferred: false,
    }]);
    capture
}
