//! What a frame is to someone who looks for their own code: tables of names.

use crate::capture::{Capture, Frame, Stack};
use crate::programs::{Meaning, Tables, is_listed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Kernel,
    /// An entry point or an internal of an allocator. All that it calls is the allocator's too.
    Allocator,
    /// Takes, releases or sleeps on a lock, or allocates, on behalf of its caller.
    Wrapper,
    /// The standard library of C++ or Rust, or a nameless part of the C library.
    Library,
    /// A named function of the C library.
    Libc,
    /// What follows runs in a signal handler.
    SignalReturn,
    /// The C library's way into `main` or a thread.
    Start,
    /// The application's, but without a symbol.
    Nameless,
    Application,
}

// In these tables `*` stands for any text. Names are compared without leading underscores.

#[rustfmt::skip]
const ENTRY_POINTS: &[&str] = &[
    "malloc", "calloc", "realloc", "reallocarray", "free", "cfree", "free_sized",
    "free_aligned_sized", "memalign", "posix_memalign", "aligned_alloc", "valloc", "pvalloc",
    "malloc_trim", "mallopt", "malloc_usable_size", "mallinfo", "mallinfo2",
    "malloc_info", "malloc_stats",
    "mallocx", "rallocx", "xallocx", "dallocx", "sdallocx", "nallocx",
];

/// What allocators put before the standard names.
const ENTRY_PREFIXES: &[&str] = &["libc_", "je_", "tc_", "mi_"];

#[rustfmt::skip]
const ALLOCATION_WRAPPERS: &[&str] = &[
    "operator new*", "operator delete*", "strdup", "strndup", "wcsdup",
    "rust_alloc*", "rust_dealloc", "rust_realloc", "rdl_*", "rg_alloc*", "rg_dealloc", "rg_realloc",
    "rustc::__r*", "tikv_jemallocator::*", "jemallocator::*", "mimalloc::*",
    // Go's way into C
    "runtime.cgocall", "runtime.asmcgocall*", "cgo_*_Cfunc_*", "*._cgo_cmalloc", "*._Cfunc_*",
];

#[rustfmt::skip]
const LOCKS: &[&str] = &[
    // C
    "pthread_mutex_*", "pthread_rwlock_*", "pthread_cond_*", "pthread_spin_*", "pthread_barrier_*",
    "pthread_join", "pthread_clockjoin*", "pthread_timedjoin*", "lll_*", "futex_wait*", "futex_wake*",
    "futex_abstimed_wait*", "futex_lock_pi*", "new_sem_*", "sem_wait", "sem_timedwait", "sem_clockwait",
    "sem_post", "do_futex_wait", "mtx_lock", "mtx_timedlock", "mtx_unlock", "cnd_wait", "cnd_timedwait",
    "timedwait", "timedwait_cp", "syscall", "syscall_cp*", "syscall_cancel*", "internal_syscall_cancel",
    "flock", "lockf", "lockf64",
    // C++
    "gthread_*", "glibcxx_rwlock_*", "std::mutex::*", "std::recursive_mutex::*", "std::timed_mutex::*",
    "std::shared_mutex::*", "std::__shared_mutex_pthread::*", "std::lock_guard<*", "std::unique_lock<*",
    "std::shared_lock<*", "std::scoped_lock<*", "std::condition_variable*", 
    "boost::mutex::*", "folly::SharedMutex*",
    // Rust
    "std::sys::sync::*", "std::sys::pal::unix::futex::*", "std::sync::poison::*", "std::sync::mutex::*",
    "std::sync::rwlock::*", "parking_lot::*", "parking_lot_core::*", "lock_api::*",
    // Go
    "runtime.futex*", "runtime.lock*", "runtime.unlock*", "runtime.note*", "runtime.sema*",
];

const STARTS: &[&str] = &["libc_start_*", "start_thread", "clone", "clone3", "thread_start"];
const LIBRARIES: &[&str] = &["std::*", "gnu_cxx::*", "core::*", "alloc::*", "hashbrown::*"];
const C_LIBRARIES: &[&str] = &[
    "libc.so*",
    "libc-2.*",
    "libpthread*",
    "ld-linux*",
    "ld-2.*",
    "ld-musl-*",
    "libc.musl-*",
    "[vdso]",
    "linux-vdso*",
];
const CXX_LIBRARIES: &[&str] = &["libstdc++*", "libc++*"];

pub fn of(capture: &Capture, frame: &Frame) -> Role {
    if frame.kernel {
        return Role::Kernel;
    }
    let module = frame.module.map(|id| &capture[id]);
    let module_in = |table| module.is_some_and(|module| is_listed(table, &module.name));
    let name = bare(&frame.name);
    let meanings: Vec<_> = Tables::new(None, capture.without_tables).meanings(name).collect();
    let means = |wanted| meanings.contains(&wanted);
    let unprefixed = ENTRY_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix));
    // Debug information may call an inlined method just `free`.
    let is_entry = ENTRY_POINTS.contains(&unprefixed.unwrap_or(name))
        && (!frame.inlined || module_in(C_LIBRARIES));
    let is_inner = !frame.named && frame.known_as.as_deref() == Some(Frame::ALLOCATOR);
    if is_entry || is_inner || module.is_some_and(|m| m.is_allocator) || means(Meaning::Allocator) {
        Role::Allocator
    } else if [Frame::SIGNAL_RETURN, "kernel_rt_sigreturn"].contains(&name_of(frame)) {
        Role::SignalReturn
    } else if frame.name == "_start" || (module_in(C_LIBRARIES) && is_listed(STARTS, name)) {
        Role::Start
    } else if is_listed(ALLOCATION_WRAPPERS, name)
        || is_listed(LOCKS, name)
        || means(Meaning::Wrapper)
    {
        Role::Wrapper
    } else if module_in(C_LIBRARIES) {
        if frame.named { Role::Libc } else { Role::Library }
    } else if is_listed(LIBRARIES, name) || module_in(CXX_LIBRARIES) || is_inlined_library(frame) {
        Role::Library
    } else if frame.named {
        Role::Application
    } else {
        Role::Nameless
    }
}

/// The standard libraries' templates and generics are inlined under their short names.
fn is_inlined_library(frame: &Frame) -> bool {
    let file = frame.file.as_ref().filter(|_| frame.inlined);
    file.is_some_and(|file| file.contains("/c++/") || file.starts_with("/rustc/"))
}

/// Where `stack` enters the allocator, within its innermost signal handler if it has one.
pub fn allocator_depth(roles: &[Role], stack: &Stack) -> Option<u32> {
    let inward = stack.frames.iter().map(|frame| roles[frame.0 as usize]).enumerate().rev();
    let own = inward.take_while(|&(_, role)| role != Role::SignalReturn);
    own.filter(|&(_, role)| role == Role::Allocator).last().map(|(depth, _)| depth as u32)
}

/// The name by which tables know a frame's function.
pub fn name_of(frame: &Frame) -> &str {
    frame.known_as.as_deref().unwrap_or_else(|| bare(&frame.name))
}

/// Without glibc's aliases and the compiler's suffixes; for a Rust trait method, whose code it is.
pub fn bare(name: &str) -> &str {
    if let Some(qualified) = name.strip_prefix('<').filter(|rest| rest.contains(">::")) {
        let owner = qualified.trim_start_matches(['<', '&']).trim_start_matches("mut ");
        // `<T as alloc::string::ToString>` and `<[T] as ...>` belong to the trait's crate.
        let has_path = owner.split(['<', ' ', '>']).next().is_some_and(|head| head.contains("::"));
        return match (has_path && !owner.starts_with(['[', '(']), owner.split_once(" as ")) {
            (true, _) => owner,
            (false, Some((_, of_trait))) => of_trait,
            (false, None) => "core::primitive",
        };
    }
    let name = name.trim_start_matches('_');
    let name = name.strip_prefix("GI_").unwrap_or(name).trim_start_matches('_');
    without_suffix(name)
}

/// Without a symbol version, or the suffix of a copy that the compiler made.
pub fn without_suffix(name: &str) -> &str {
    const SUFFIXES: &[&str] =
        &["@*", ".isra*", ".part.*", ".constprop*", ".cold*", ".lto_priv*", ".llvm.*"];
    let mut marks = memchr::memchr2_iter(b'.', b'@', name.as_bytes());
    &name[..marks.find(|&at| at > 0 && is_listed(SUFFIXES, &name[at..])).unwrap_or(name.len())]
}
