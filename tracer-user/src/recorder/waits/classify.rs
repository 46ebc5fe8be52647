//! Why a thread waits: for which lock, or for what else.

use super::signs::{self, Sign};
use crate::binary::{Binary, ElfAddress, PostgresWait};
use crate::capture::{LockKind, ProcessId, StackId, ThreadId, WaitReason};
use crate::recorder::roster::Roster;
use crate::recorder::stacks::{Location, Stacks};
use crate::target::memory::Place;
use crate::target::{Modules, Process, Tracker};
use stalltrace_common::records::{WaitClass, Who};

/// How many of the innermost frames can belong to a lock's implementation.
const LOCK_DEPTH: usize = 6;
const HEAP_BYTES: u64 = 64 << 20;

/// A wait, and all that it takes to classify it.
pub struct Waiter<'a> {
    pub process: &'a Process,
    /// The process's entry in the capture, and its family's.
    pub listed: [ProcessId; 2],
    pub thread: ThreadId,
    pub tid: u32,
    pub class: WaitClass,
    pub stack: StackId,
    pub stacks: &'a Stacks,
    pub modules: &'a Modules,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Identity {
    Address(u64),
    /// One lock, known by name.
    Name(String),
    /// Any number of locks that have only a common name, such as those on rows.
    Class(String),
    /// The call that takes it.
    Site(Place),
}

pub struct Found {
    pub kind: LockKind,
    pub identity: Identity,
    /// The processes of a family have it in common.
    pub shared: bool,
    pub name: Option<String>,
    /// Where it keeps the id of the thread that holds it.
    pub owner_at: Option<u64>,
}

/// A user frame, with what its file says about it.
pub struct Function<'a> {
    pub place: Place,
    pub start: Option<ElfAddress>,
    pub name: &'a str,
    binary: Option<&'a Binary>,
    in_allocator: bool,
}

impl<'a> Waiter<'a> {
    pub fn new(
        who: Who,
        (class, stack): (WaitClass, StackId),
        tracker: &'a Tracker,
        roster: &mut Roster,
        stacks: &'a Stacks,
    ) -> Option<Waiter<'a>> {
        let (process, tid, modules) = (tracker.process(who)?, who.tid, &tracker.modules);
        let thread = roster.thread(process, tid);
        let listed = [roster.process_of(thread), roster.family(process)];
        Some(Waiter { process, listed, thread, tid, class, stack, stacks, modules })
    }

    /// The innermost user frames of a stack.
    pub fn functions(&self, stack: StackId) -> Vec<Function<'a>> {
        let describe = |frame: crate::recorder::stacks::Visit| {
            let place = frame.place()?;
            let binary = self.modules.get(place.module).binary();
            let function = binary.and_then(|binary| binary.function_at(ElfAddress(place.address)));
            let (start, name) = function.map_or((None, None), |f| (Some(f.start), f.name));
            Some(Function {
                place,
                start,
                name: name.unwrap_or_default(),
                binary,
                in_allocator: frame.mark.is_allocator(),
            })
        };
        self.stacks.user_frames(stack).take(LOCK_DEPTH).filter_map(describe).collect()
    }

    fn kernel_names(&self) -> Vec<&'a str> {
        let name = |location: &'a Location| match location {
            Location::Kernel(name) => Some(&**name),
            Location::User(_) => None,
        };
        self.stacks.frames(self.stack).map_while(|frame| name(frame.location)).collect()
    }

    fn at(&self, kind: LockKind, address: u64, owner_offset: Option<u64>) -> Found {
        Found {
            kind,
            identity: Identity::Address(address),
            shared: self.class.has(WaitClass::SHARED),
            name: self.process.variable_at(address),
            owner_at: owner_offset.map(|offset| address + offset),
        }
    }
}

fn named(kind: LockKind, name: String, single: bool, shared: bool) -> Found {
    let identity =
        if single { Identity::Name(name.clone()) } else { Identity::Class(name.clone()) };
    Found { kind, identity, shared, name: Some(name), owner_at: None }
}

pub fn classify(waiter: &Waiter) -> Result<Found, WaitReason> {
    let (class, kernel) = (waiter.class, waiter.kernel_names());
    let has = |text: &str| kernel.iter().any(|name| name.contains(text));
    let is_lock = |name: &&str| signs::KERNEL_LOCKS.iter().any(|prefix| name.starts_with(prefix));
    if waiter.stacks.is_in_uprobe(waiter.stack) {
        return Err(WaitReason::Tracer);
    }
    if let Some(outermost) = kernel.iter().rposition(is_lock) {
        let taker = kernel.get(outermost + 1).copied().unwrap_or("?");
        let is_mmap = signs::MMAP_LOCK_TAKERS.iter().any(|part| taker.contains(part));
        if (is_mmap && class.has(WaitClass::WHILE_PATCHING)) || taker.starts_with("uprobe_") {
            return Err(WaitReason::Tracer);
        }
        let name = if is_mmap { "mmap_lock".to_owned() } else { format!("kernel lock in {taker}") };
        return Ok(named(LockKind::Kernel, name, is_mmap, false));
    }
    if class.has(WaitClass::POSTGRES) {
        let postgres = waiter.process.binaries().find_map(|(_, binary)| binary.postgres());
        match postgres.and_then(|postgres| postgres.wait_event(class.object as u32)) {
            Some(PostgresWait::LwLock { name, single }) => {
                return Ok(named(LockKind::PostgresLwlock, name, single, true));
            }
            Some(PostgresWait::Lock(name)) => {
                return Ok(named(LockKind::PostgresLock, name, false, true));
            }
            Some(PostgresWait::Io) => return Err(WaitReason::Disk),
            Some(PostgresWait::Client) => return Err(WaitReason::Network),
            Some(PostgresWait::Idle) => return Err(WaitReason::Condition),
            Some(PostgresWait::Other) | None => {}
        }
    } else if class.has(WaitClass::FUTEX) {
        return futex(waiter);
    } else if !class.has(WaitClass::UNINTERRUPTIBLE)
        && signs::FILE_LOCKS.iter().any(|text| has(text))
    {
        let path = std::fs::read_link(format!("/proc/{}/fd/{}", waiter.tid, class.object as u32));
        let name = path.as_ref().map_or("a file".into(), |path| path.to_string_lossy());
        return Ok(named(LockKind::File, name.into_owned(), path.is_ok(), true));
    }
    let by_frames = signs::KERNEL.iter().find(|(text, _)| has(text)).map(|(_, reason)| *reason);
    Err(by_frames.or(signs::of_call(class.call)).unwrap_or(WaitReason::Other))
}

fn futex(waiter: &Waiter) -> Result<Found, WaitReason> {
    let (class, address, functions) =
        (waiter.class, waiter.class.object, waiter.functions(waiter.stack));
    let sign = |function: &Function| signs::of_function(function.name);
    let libc = functions.first().and_then(|function| function.binary?.allocator());
    let glibc = libc.is_some_and(|libc| libc.name.starts_with("glibc"));
    let mut signed = functions.iter().enumerate().filter_map(|(depth, f)| Some((depth, sign(f)?)));
    let first = signed.next();
    // The databases' locks sleep on conditions, so they are known by the frames further out.
    if !matches!(first, Some((_, Sign::Mutex | Sign::Private))) {
        let waits_for_row = |f: &Function| {
            f.binary.zip(f.start).is_some_and(|(b, s)| b.row_lock_waits().contains(&s))
        };
        if functions.iter().any(|function| sign(function) == Some(Sign::Metadata)) {
            return Ok(named(LockKind::Metadata, "metadata lock".to_owned(), false, false));
        } else if first
            .is_some_and(|(depth, _)| functions.iter().skip(depth).take(3).any(waits_for_row))
        {
            return Ok(named(LockKind::InnodbRow, "InnoDB row lock".to_owned(), false, false));
        }
    }
    let for_arena = glibc
        && functions
            .iter()
            .take(4)
            .any(|f| f.in_allocator && f.place.module == functions[0].place.module);
    match first {
        None | Some((_, Sign::Private | Sign::Mutex)) if for_arena => {
            let secondary = matches!(address % HEAP_BYTES, 0x20 | 0x30);
            let name = if secondary {
                format!("malloc arena {address:#x}")
            } else {
                "main_arena".to_owned()
            };
            Ok(Found { name: Some(name), ..waiter.at(LockKind::MallocArena, address, None) })
        }
        Some((_, Sign::Mutex)) => {
            let pthread = functions.iter().any(|function| function.name.contains("pthread_"));
            let in_musl = libc.is_some_and(|libc| libc.name == "musl");
            let address = address - if pthread && in_musl { 4 } else { 0 };
            Ok(waiter.at(LockKind::Mutex, address, (pthread && !in_musl).then_some(8)))
        }
        Some((_, Sign::PthreadRwlock)) if libc.is_some_and(|libc| libc.name == "musl") => {
            Ok(waiter.at(LockKind::Rwlock, address, None))
        }
        Some((_, Sign::PthreadRwlock)) => {
            // glibc's waiters sleep on the words at 8 and 12, with small values, or on the count.
            let offset = if class.has(WaitClass::SMALL_VALUE) { 8 + address % 8 } else { 0 };
            Ok(waiter.at(LockKind::Rwlock, address.wrapping_sub(offset), Some(24)))
        }
        Some((_, Sign::StdRwlock(offset))) => {
            Ok(waiter.at(LockKind::Rwlock, address.wrapping_sub(offset), None))
        }
        Some((depth, parked @ (Sign::ParkedMutex | Sign::ParkedRwlock))) => {
            let kind = if parked == Sign::ParkedMutex { LockKind::Mutex } else { LockKind::Rwlock };
            let taker = functions[depth..].iter().find(|function| sign(function) != Some(parked));
            let identity = Identity::Site(taker.unwrap_or(&functions[depth]).place);
            Ok(Found { kind, identity, shared: false, name: None, owner_at: None })
        }
        Some((_, Sign::Private)) => Ok(waiter.at(LockKind::Futex, address, None)),
        Some((_, Sign::Semaphore)) => Ok(waiter.at(LockKind::Semaphore, address, None)),
        Some((_, Sign::Idle(reason))) => Err(reason),
        _ if class.has(WaitClass::LOCKED_VALUE) => Ok(waiter.at(LockKind::Futex, address, None)),
        // glibc's `sem_wait` and `pthread_join` jump to functions that a stripped file does not
        // name. The one waits for 0, the other for a thread's id.
        _ if glibc && functions[0].name.is_empty() => match class.has(WaitClass::SMALL_VALUE) {
            true => Ok(waiter.at(LockKind::Semaphore, address, None)),
            false => Err(WaitReason::Join),
        },
        _ => Err(WaitReason::Condition),
    }
}
