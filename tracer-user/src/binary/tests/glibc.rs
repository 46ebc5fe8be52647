//! What is recognised in a stripped glibc, against the symbols that it was stripped of.

use super::fixtures::{ARM64_GCC, Debian, LIB, Workshop, name_at, open};
use crate::binary::{Binary, Consolidate, ElfAddress, Role, Symbolizer};
use crate::capture::Trigger::{self, *};
use std::collections::BTreeSet;

/// Every recognised name must be the true one. Returns them.
fn recognised<'a>(stripped: &'a Binary, truth: &Binary) -> BTreeSet<&'a str> {
    let functions = stripped.glibc().unwrap().functions();
    let check = |(start, name)| {
        assert_eq!(name_at(truth, start), Some(name), "{}", stripped.path());
        assert_eq!(truth.function_at(ElfAddress(start)).unwrap().start.0, start);
        name
    };
    functions.map(check).collect()
}

fn consolidate(binary: &Binary) -> (ElfAddress, &[(ElfAddress, Trigger)]) {
    match &binary.allocator().unwrap().consolidate {
        Consolidate::Found { function, triggers } => (function.start, triggers),
        other => panic!("{}: {other:?}", binary.path()),
    }
}

#[test]
fn internals_get_their_true_names_in_each_version() {
    const ALWAYS: &str = "malloc_consolidate _int_malloc _int_realloc _int_memalign _mid_memalign \
        sysmalloc systrim unlink_chunk tcache_init arena_get2 arena_get_retry munmap_chunk new_heap \
        ptmalloc_init __lll_lock_wait_private";
    const THREADS: &str = "__libc_start_call_main start_thread __lll_lock_wait \
        __pthread_clockjoin_ex __new_sem_wait_slow64 alloc_new_heap sysmalloc_mmap";
    for debian in Debian::all() {
        let libc = debian.glibc();
        let mut names = recognised(&libc, &debian.debug_file(&libc));

        names.extend(libc.functions().map(|(_, name)| name));
        let in_version = match debian.glibc_version {
            "2.31" => ["_int_free mremap_chunk get_free_list", ""],
            "2.36" => ["_int_free", THREADS],
            _ => [
                "_int_free_chunk _int_free_merge_chunk _int_free_maybe_consolidate clone3",
                THREADS,
            ],
        };
        for name in [ALWAYS].iter().chain(&in_version).flat_map(|names| names.split_whitespace()) {
            assert!(names.contains(name), "{name} in {}", libc.path());
        }
        assert_eq!(libc.allocator().unwrap().name, format!("glibc {}", debian.glibc_version));
    }
}

#[test]
fn each_call_of_consolidate_has_its_trigger() {
    for debian in Debian::all() {
        let libc = debian.glibc();
        let (start, triggers) = consolidate(&libc);
        assert_eq!(Some(start), debian.debug_file(&libc).symbol_address("malloc_consolidate"));
        let kinds: BTreeSet<_> = triggers.iter().map(|(_, trigger)| *trigger).collect();
        assert_eq!(kinds, [LargeRequest, TopExhausted, LargeFree, MallocTrim, Mallopt].into());

        // In the source, the large request comes first and the top chunk last.
        let line_of = |wanted| {
            let (after, _) = triggers.iter().find(|(_, trigger)| *trigger == wanted).unwrap();
            let mut symbolizer = Symbolizer::new(std::slice::from_ref(&debian.root));
            symbolizer.frames(&libc, &[], &[ElfAddress(after.0 - 1)])[0][0].line.unwrap()
        };
        assert!(line_of(LargeRequest) + 300 < line_of(TopExhausted), "{}", libc.path());
    }
}

#[test]
fn a_stripped_static_program_gets_the_probes_of_the_unstripped_one() {
    for compiler in ["gcc -static", "gcc -static-pie", &format!("{ARM64_GCC} -static")] {
        let workshop = Workshop::new();
        let program = workshop.build(&format!("{compiler} -O2"), "allocates.c");
        let (truth, stripped) = (open(&program), open(workshop.strip(&program)));
        assert!(recognised(&stripped, &truth).contains("_int_malloc"));
        assert_eq!(consolidate(&stripped).0, consolidate(&truth).0);
        let (found, expected) = (stripped.allocator().unwrap(), truth.allocator().unwrap());
        for role in [Role::Malloc, Role::Calloc, Role::Realloc, Role::Free] {
            let site = |binary: &Binary| {
                let mut entries = binary.allocator().unwrap().entries.iter();
                entries.find(|entry| entry.role == role).map(|entry| entry.site.clone())
            };
            assert_eq!(site(&stripped), Some(site(&truth).unwrap()), "{compiler}: {role:?}");
        }
        assert!(found.entries.iter().any(|entry| entry.role == Role::Aligned));
        assert_eq!(found.trim, Some(expected.trim.clone().unwrap()));
        assert_eq!(stripped.system_calls(), truth.system_calls());
        assert_eq!(stripped.system_calls().len(), 4);
    }
}

fn patched_libc(patch: impl Fn(&mut Vec<u8>)) -> Consolidate {
    let mut bytes = std::fs::read(format!("{LIB}/libc.so.6")).unwrap();
    patch(&mut bytes);
    let libc = Binary::from_bytes(bytes, "libc.so.6").unwrap();
    assert!(libc.allocator().unwrap().entries.iter().any(|entry| entry.name == "malloc"));
    libc.allocator().unwrap().consolidate.clone()
}

fn overwrite(bytes: &mut [u8], old: &str, new: &str) {
    let at = memchr::memmem::find(bytes, old.as_bytes()).unwrap();
    bytes[at..at + new.len()].copy_from_slice(new.as_bytes());
}

const MESSAGE: &str = "malloc_consolidate(): invalid chunk size\0";

#[test]
fn an_absent_or_ambiguous_consolidate_gets_no_probe() {
    let absent = patched_libc(|bytes| overwrite(bytes, MESSAGE, "X"));
    assert!(matches!(absent, Consolidate::NotFound(_)), "{absent:?}");
    // One message of a function that `_int_malloc` calls, and one of a function that it does not.
    for other in
        ["corrupted double-linked list (not small)", "free(): double free detected in tcache 2"]
    {
        let ambiguous = patched_libc(|bytes| overwrite(bytes, other, MESSAGE));
        assert!(matches!(ambiguous, Consolidate::NotFound(_)), "{other}: {ambiguous:?}");
    }
}

#[test]
fn a_version_without_fastbins_has_nothing_to_find() {
    let status = patched_libc(|bytes| {
        overwrite(bytes, MESSAGE, "X");
        overwrite(bytes, "release version 2.", "release version 2.43");
    });
    assert!(matches!(status, Consolidate::NotApplicable(_)), "{status:?}");
}
