//! What marks each internal function of glibc: the messages that it prints when it finds the
//! heap corrupt, the names in its assertions, and its place in the call graph.

use Clue::*;

/// In the names of functions, `a|b` means either.
#[derive(Clone, Copy)]
pub enum Clue {
    /// It computes the address of this string.
    Mentions(&'static str),
    Lacks(&'static str),
    /// A tail call counts, here and below.
    Calls(&'static str),
    /// That function is known, and it does not call it.
    Avoids(&'static str),
    CalledBy(&'static str),
    /// That function is known, and does not call it.
    NotCalledBy(&'static str),
    /// That function calls it, and it never returns.
    Ends(&'static str),
    /// Whether it calls nothing, except to abort.
    Leaf(bool),
    /// It makes a `futex` call with this value: 2 to wait for a lock, 1 to wake one waiter.
    Futex(u64),
}

const FASTTOP: &str = "double free or corruption (fasttop)";
const REALLOC_POINTER: &str = "realloc(): invalid pointer";
const ANY_INT_FREE: &str = "_int_free|_int_free_chunk";
const TRIMMER: &str = "_int_free|_int_free_maybe_consolidate";
/// The function that prints a failed assertion is called from everywhere.
const NO_REPORTER: Clue = NotCalledBy("__libc_fatal");
pub const CONSOLIDATE_MESSAGE: &str = "malloc_consolidate(): invalid chunk size";

/// A name goes to the one function without a name that fits all its clues, if there is exactly
/// one. The first clue yields the candidates. A row can use the names of earlier rows.
pub const SIGNATURES: &[(&str, &[Clue])] = &[
    ("_int_malloc", &[Mentions(super::MALLOC_MESSAGE)]),
    ("malloc_consolidate", &[Mentions(CONSOLIDATE_MESSAGE), CalledBy("_int_malloc")]),
    ("sysmalloc", &[Mentions("break adjusted to free malloc space"), CalledBy("_int_malloc")]),
    (
        "unlink_chunk",
        &[Mentions("corrupted double-linked list (not small)"), CalledBy("_int_malloc")],
    ),
    ("munmap_chunk", &[Mentions("munmap_chunk(): invalid pointer"), Lacks(REALLOC_POINTER)]),
    ("mremap_chunk", &[Mentions("mremap_chunk(): invalid pointer"), Lacks(REALLOC_POINTER)]),
    ("_int_free", &[Mentions(FASTTOP), Mentions("free(): invalid pointer")]),
    // From 2.38 on, `_int_free` is split into these.
    ("_int_free_merge_chunk", &[Mentions("double free or corruption (top)"), Lacks(FASTTOP)]),
    ("_int_free_chunk", &[Mentions(FASTTOP), Calls("_int_free_merge_chunk")]),
    (
        "_int_free_create_chunk",
        &[Mentions("free(): corrupted unsorted chunks"), CalledBy("_int_free_merge_chunk")],
    ),
    (
        "_int_free_maybe_consolidate",
        &[CalledBy("_int_free_merge_chunk"), Calls("malloc_consolidate")],
    ),
    ("_int_realloc", &[Mentions("realloc(): invalid old size"), Lacks(REALLOC_POINTER)]),
    ("_int_memalign", &[Mentions("_int_memalign"), Lacks("_mid_memalign"), Calls("_int_malloc")]),
    ("_mid_memalign", &[Mentions("_mid_memalign"), Calls("_int_memalign")]),
    // The public functions of a static program.
    ("malloc", &[Mentions("__libc_malloc"), Calls("_int_malloc"), CalledBy("_mid_memalign")]),
    ("calloc", &[Mentions("__libc_calloc"), Calls("_int_malloc")]),
    ("realloc", &[Mentions(REALLOC_POINTER), Calls("_int_realloc")]),
    ("free", &[Calls("munmap_chunk"), Calls(ANY_INT_FREE), Lacks(REALLOC_POINTER)]),
    ("__lll_lock_wait_private", &[CalledBy("malloc"), Futex(2), Leaf(true)]),
    ("__lll_lock_wake_private", &[CalledBy("malloc"), Futex(1), Leaf(true)]),
    (
        "malloc_trim",
        &[Mentions("mtrim"), Calls("malloc_consolidate"), Calls("__lll_lock_wait_private")],
    ),
    // Arenas and heaps.
    ("tcache_init", &[CalledBy("malloc"), CalledBy("free"), Calls("_int_malloc")]),
    ("arena_get2", &[Mentions("remove_from_free_list"), CalledBy("malloc"), Avoids("_int_malloc")]),
    (
        "get_free_list",
        &[Mentions("get_free_list"), Lacks("remove_from_free_list"), CalledBy("malloc")],
    ),
    ("arena_get_retry", &[CalledBy("malloc"), Calls("arena_get2"), Avoids("_int_malloc")]),
    ("new_heap", &[CalledBy("arena_get2"), CalledBy("sysmalloc"), Leaf(false), NO_REPORTER]),
    ("alloc_new_heap", &[CalledBy("new_heap"), Calls("mmap"), Calls("munmap")]),
    ("grow_heap", &[CalledBy("sysmalloc"), Calls("mprotect"), Avoids("mmap")]),
    ("heap_trim", &[Mentions("heap_trim"), CalledBy(TRIMMER), Avoids("malloc_consolidate")]),
    ("sysmalloc_mmap", &[Mentions("sysmalloc_mmap"), CalledBy("sysmalloc"), Calls("mmap")]),
    (
        "sysmalloc_mmap_fallback",
        &[CalledBy("sysmalloc"), Calls("mmap"), Avoids("munmap"), Lacks("sysmalloc_mmap")],
    ),
    ("systrim", &[CalledBy("malloc_trim"), CalledBy(TRIMMER), Leaf(false), NO_REPORTER]),
    ("ptmalloc_init", &[CalledBy("mallopt"), CalledBy("valloc"), Leaf(false)]),
    // Threads and locks. A public function that ends in a tail call leaves only these on a stack.
    ("__libc_start_call_main", &[Ends("__libc_start_main"), Calls("_setjmp")]),
    ("start_thread", &[Calls("__ctype_init"), Calls("_setjmp"), Calls("__call_tls_dtors")]),
    ("__lll_lock_wait", &[CalledBy("pthread_mutex_lock"), Futex(2), Leaf(true)]),
    ("__lll_lock_wake", &[CalledBy("pthread_mutex_unlock"), Futex(1), Leaf(true)]),
    (
        "__pthread_mutex_lock_full",
        &[Mentions("__pthread_mutex_lock_full"), CalledBy("pthread_mutex_lock")],
    ),
    ("__pthread_clockjoin_ex", &[CalledBy("pthread_join"), CalledBy("pthread_clockjoin_np")]),
    (
        "__futex_abstimed_wait_cancelable64",
        &[CalledBy("__pthread_clockjoin_ex"), CalledBy("pthread_cond_clockwait"), Leaf(false)],
    ),
    ("__new_sem_wait_slow64", &[CalledBy("sem_wait"), Leaf(false)]),
];
