//! Why a thread waits: for which lock, or for what else.
//!
//! Most locks are known by their futex's address, and their kind by the function that sleeps. One
//! whose waiters sleep on words of their own, as parking_lot's do, is known by the call that takes
//! it. File and kernel locks are known by kernel frames, and a server's own by its wait event or by
//! its table of frames.

use super::patterns::{self, Primitive};
use crate::capture::{Cause, LockKind, ProcessId, Span, StackId, ThreadId, WaitReason};
use crate::observation::{self, LOCK_DEPTH, Object, Place};
use crate::profile::stacks::{Frame, LOST, NOT_SAMPLED, Stacks};
use crate::profile::threads::Threads;
use crate::profile::weights::Key;
use crate::programs::{CLibrary, Meaning, Tables, WaitEvent, is_listed};
use stalltrace_common::records::WaitClass;

/// glibc aligns each arena but the first to this, and puts a header of 0x20 or 0x30 before it.
const HEAP_BYTES: u64 = 64 << 20;

/// A wait, and all that it takes to classify it.
pub struct Waiter<'a> {
    seen: &'a observation::Waiter,
    pub thread: ThreadId,
    pub process: ProcessId,
    pub family: ProcessId,
    pub class: WaitClass,
    pub stack: StackId,
    stacks: &'a Stacks,
    tables: Tables,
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

impl Found {
    pub fn named(kind: LockKind, name: String, single: bool, shared: bool) -> Found {
        let identity = if single { Identity::Name } else { Identity::Class }(name.clone());
        Found { kind, identity, shared, name: Some(name), owner_at: None }
    }

    fn at_site(kind: LockKind, taker: &Frame) -> Option<Found> {
        let identity = Identity::Site(taker.place()?);
        Some(Found { kind, identity, shared: false, name: None, owner_at: None })
    }
}

impl<'a> Waiter<'a> {
    pub fn new(seen: &'a observation::Waiter, threads: &Threads, stacks: &'a Stacks) -> Waiter<'a> {
        let observation::Waiter { thread, class, .. } = *seen;
        let (process, family) = (threads.process_of(thread), threads.family_of(thread));
        let (stack, tables) = (stacks.id(seen.stack), threads.tables(process));
        Waiter { seen, thread, process, family, class, stack, stacks, tables }
    }

    pub fn key(&self, cause: Cause) -> Key {
        let observation::Waiter { thread, label, request, .. } = *self.seen;
        Key { thread, stack: self.stack, cause, label, request }
    }

    pub fn taken_stack(&self) -> Option<StackId> {
        Some(self.stack).filter(|stack| ![NOT_SAMPLED, LOST].contains(stack))
    }

    pub fn span(&self, cause: Cause, (start_ns, end_ns): (u64, u64)) -> Span {
        let (thread, stack, duration_ns) = (self.thread, self.taken_stack(), end_ns - start_ns);
        Span { thread, start_ns, duration_ns, cause, stack, ..Span::default() }
    }

    /// A wait inside our own probes is no sample of what its thread does at other times.
    pub fn is_typical(&self) -> bool {
        !self.class.has(WaitClass::WHILE_PATCHING) && !self.stacks.is_in_uprobe(self.stack)
    }

    /// A semaphore may be a place to idle in, and has no holder.
    pub fn awaited_lock(&self) -> Option<LockKind> {
        Some(classify(self).ok()?.kind).filter(|kind| *kind != LockKind::Semaphore)
    }

    /// The innermost user frames of a stack.
    pub fn functions(&self, stack: StackId) -> Vec<Frame<'a>> {
        self.stacks.user_frames(stack).take(LOCK_DEPTH).collect()
    }

    /// Whether a frame is part of a lock that the tables know.
    pub fn is_lock_code(&self, frame: &Frame) -> bool {
        self.tables.meanings(frame.name()).any(|meaning| meaning == Meaning::Wrapper)
    }

    /// Such as `cache_lock` or `pool+0x40`, for an address at or a little before the futex.
    fn variable_at(&self, address: u64) -> Option<String> {
        let Object::Variable { name, offset } = self.seen.object.as_deref()? else { return None };
        Some(match offset.checked_sub(self.class.object.wrapping_sub(address))? {
            0 => name.clone(),
            offset => format!("{name}+{offset:#x}"),
        })
    }

    fn at(&self, kind: LockKind, address: u64, owner_offset: Option<u64>) -> Found {
        Found {
            kind,
            identity: Identity::Address(address),
            shared: self.class.has(WaitClass::SHARED),
            name: self.variable_at(address),
            owner_at: owner_offset.map(|offset| address + offset),
        }
    }
}

pub fn classify(waiter: &Waiter) -> Result<Found, WaitReason> {
    let (class, object) = (waiter.class, waiter.seen.object.as_deref());
    let kernel: Vec<&str> = waiter.stacks.kernel_frames(waiter.stack).map(|f| f.name()).collect();
    let has = |text: &str| kernel.iter().any(|name| name.contains(text));
    let is_lock = |name: &&str| is_listed(patterns::KERNEL_LOCKS, name);
    if class.has(WaitClass::STOPPED) {
        return Err(WaitReason::Stopped);
    }
    if waiter.stacks.is_in_uprobe(waiter.stack) {
        return Err(WaitReason::Tracer);
    }
    if let Some(outermost) = kernel.iter().rposition(is_lock) {
        let taker = kernel.get(outermost + 1).copied().unwrap_or("?");
        let is_vma = kernel.iter().any(|name| is_listed(patterns::VMA_LOCKS, name));
        let is_mmap = patterns::MMAP_LOCK_TAKERS.iter().any(|part| taker.contains(part));
        if ((is_mmap || is_vma) && class.has(WaitClass::WHILE_PATCHING))
            || taker.starts_with("uprobe_")
        {
            return Err(WaitReason::Tracer);
        }
        let name = match () {
            () if is_vma => "VMA lock".to_owned(),
            () if is_mmap => "mmap_lock".to_owned(),
            () => format!("kernel lock in {taker}"),
        };
        return Ok(Found::named(LockKind::Kernel, name, is_mmap && !is_vma, false));
    }
    if class.has(WaitClass::WAIT_EVENT) {
        match object {
            Some(Object::Event(WaitEvent::Lock { kind, name, single })) => {
                return Ok(Found::named(*kind, name.clone(), *single, true));
            }
            Some(Object::Event(WaitEvent::Other(reason))) => return Err(*reason),
            _ => {}
        }
    } else if class.has(WaitClass::FUTEX) && (kernel.is_empty() || has("futex")) {
        return futex(waiter);
    } else if !class.has(WaitClass::UNINTERRUPTIBLE)
        && (matches!(object, Some(Object::File(_))) && kernel.is_empty()
            || patterns::FILE_LOCKS.iter().any(|text| has(text)))
    {
        return Ok(match object {
            Some(Object::File(path)) => Found::named(LockKind::File, path.clone(), true, true),
            _ => Found::named(LockKind::File, "a file".to_owned(), false, true),
        });
    }
    let by_frames = patterns::KERNEL.iter().find(|(text, _)| has(text)).map(|(_, reason)| *reason);
    Err(by_frames.or(waiter.seen.call_reason).unwrap_or(WaitReason::Other))
}

fn futex(waiter: &Waiter) -> Result<Found, WaitReason> {
    let (class, address, functions) =
        (waiter.class, waiter.class.object, waiter.functions(waiter.stack));
    let primitive = |frame: &Frame| patterns::of_function(frame.name());
    let library = functions.first().and_then(|frame| frame.function?.library);
    let (glibc, in_musl) = (library == Some(CLibrary::Glibc), library == Some(CLibrary::Musl));
    let first = functions.iter().enumerate().find_map(|(depth, f)| Some((depth, primitive(f)?)));

    let bare = first.is_none() && functions.first().is_some_and(|frame| frame.name() == "syscall");
    let may_be_listed = bare
        || matches!(first, Some((_, Primitive::Idle(WaitReason::Condition))))
        || (functions.is_empty() && !class.has(WaitClass::LOCKED_VALUE));
    if may_be_listed && let Some(found) = listed_lock(waiter, &functions) {
        return Ok(found);
    }
    let allocator = functions.iter().find(|frame| frame.location.mark.is_allocator());
    // An allocator's own threads idle on conditions.
    let allocator = allocator
        .filter(|_| matches!(first, None | Some((_, Primitive::Private | Primitive::Mutex))));
    if let Some(frame) = allocator {
        let found = waiter.at(LockKind::MallocArena, address, None);
        let name = match frame.function.and_then(|function| function.library) {
            Some(CLibrary::Glibc) if matches!(address % HEAP_BYTES, 0x20 | 0x30) => {
                format!("malloc arena {address:#x}")
            }
            Some(CLibrary::Glibc)
                if !functions.iter().any(|frame| frame.name().starts_with("pthread_")) =>
            {
                "main_arena".to_owned()
            }
            _ => format!("allocator lock {address:#x}"),
        };
        return Ok(Found { name: Some(name), ..found });
    }
    match first {
        // The lock inside an early rwlock is its first word.
        Some((depth, Primitive::Mutex))
            if functions.get(depth + 1).and_then(primitive) == Some(Primitive::PthreadRwlock) =>
        {
            Ok(waiter.at(LockKind::Rwlock, address, Some(24)))
        }
        Some((depth, Primitive::GoParked)) => {
            let taker = functions[depth + 1..]
                .iter()
                .find(|frame| !frame.name().starts_with("runtime.lock"));
            let name = format!("Go's runtime lock in {}", taker.map_or("?", Frame::name));
            Ok(Found::named(LockKind::Mutex, name, true, false))
        }
        Some((_, Primitive::Mutex)) => {
            let pthread = functions.iter().any(|function| function.name().contains("pthread_"));
            let address = address - if pthread && in_musl { 4 } else { 0 };
            Ok(waiter.at(LockKind::Mutex, address, (pthread && !in_musl).then_some(8)))
        }
        Some((_, Primitive::PthreadRwlock)) if in_musl => {
            Ok(waiter.at(LockKind::Rwlock, address, None))
        }
        Some((_, Primitive::PthreadRwlock)) => {
            // glibc's waiters sleep on the words at 8 and 12, with small values, or on the count.
            let is_early = library == Some(CLibrary::EarlyPthreads);
            let offset =
                if class.has(WaitClass::SMALL_VALUE) || is_early { 8 + address % 8 } else { 0 };
            Ok(waiter.at(LockKind::Rwlock, address.wrapping_sub(offset), Some(24)))
        }
        Some((_, Primitive::StdRwlock(offset))) => {
            Ok(waiter.at(LockKind::Rwlock, address.wrapping_sub(offset), None))
        }
        Some((depth, parked @ (Primitive::ParkedMutex | Primitive::ParkedRwlock))) => {
            let kind =
                if parked == Primitive::ParkedMutex { LockKind::Mutex } else { LockKind::Rwlock };
            let taker =
                functions[depth..].iter().find(|function| primitive(function) != Some(parked));
            Found::at_site(kind, taker.unwrap_or(&functions[depth])).ok_or(WaitReason::Other)
        }
        Some((_, Primitive::Private)) => Ok(waiter.at(LockKind::Futex, address, None)),
        Some((_, Primitive::Semaphore)) => Ok(waiter.at(LockKind::Semaphore, address, None)),
        Some((_, Primitive::Idle(reason))) => Err(reason),
        // `pthread_mutex_timedlock` jumps to a function that a stripped file does not name.
        _ if glibc && class.has(WaitClass::LOCKED_VALUE) && functions[0].name().is_empty() => {
            Ok(waiter.at(LockKind::Mutex, address, Some(8)))
        }
        _ if class.has(WaitClass::LOCKED_VALUE) => Ok(waiter.at(LockKind::Futex, address, None)),
        // glibc's `sem_wait` and `pthread_join` jump to functions that a stripped file does not
        // name. The one waits for 0, the other for a thread's id.
        _ if glibc && functions[0].name().is_empty() => match class.has(WaitClass::SMALL_VALUE) {
            true => Ok(waiter.at(LockKind::Semaphore, address, None)),
            false => Err(WaitReason::Join),
        },
        _ => Err(WaitReason::Condition),
    }
}

/// A program's own locks sleep on conditions or on bare futexes, so they are known by the frames
/// further out, or by the variable that they lie in.
fn listed_lock(waiter: &Waiter, functions: &[Frame]) -> Option<Found> {
    let variable = match waiter.seen.object.as_deref() {
        Some(Object::Variable { name, .. }) => Some(name.as_str()),
        _ => None,
    };
    let names = functions.iter().map(Frame::name).chain(variable);
    names.flat_map(|name| waiter.tables.meanings(name)).find_map(|meaning| match meaning {
        Meaning::Lock(kind, name) => Some(Found::named(kind, name.to_owned(), false, false)),
        Meaning::SingleLock(name) => {
            Some(Found::named(LockKind::Mutex, name.to_owned(), true, false))
        }
        Meaning::ParkedLock => {
            let outermost = functions.iter().rposition(|frame| waiter.is_lock_code(frame))?;
            Found::at_site(LockKind::Mutex, functions.get(outermost + 1).or(functions.last())?)
        }
        _ => None,
    })
}
