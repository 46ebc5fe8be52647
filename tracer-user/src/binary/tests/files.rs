//! Headers, notes and the dynamic table.

use super::fixtures::{LIB, Workshop, name_at, open, start_of};
use crate::binary::{Binary, ElfAddress, FileOffset, debug_package};

#[test]
fn a_program_names_what_it_needs() {
    let workshop = Workshop::new();
    let flags = "gcc -O2 -Wl,-rpath,$ORIGIN/lib:/opt/lib -Wl,--build-id=0x0102030405060708090a";
    let binary = open(workshop.build(flags, "frames.c"));
    assert_eq!(binary.interpreter(), Some("/lib64/ld-linux-x86-64.so.2"));
    assert_eq!(binary.needed(), ["libc.so.6"]);
    assert_eq!(binary.run_paths(), ["$ORIGIN/lib", "/opt/lib"]);
    assert_eq!(binary.build_id(), Some(&[1, 2, 3, 4, 5, 6, 7, 8, 9, 10][..]));
    let (address, word) = binary.fingerprint().unwrap();
    assert_eq!(word, 0x0807_0605_0403_0201);
    assert_eq!(binary.elf.read_at(address.0, 8).unwrap(), word.to_le_bytes());
}

#[test]
fn files_without_a_build_id_still_differ() {
    let workshop = Workshop::new();
    let fingerprint =
        |source| open(workshop.build("gcc -Wl,--build-id=none", source)).fingerprint().unwrap();
    assert_ne!(fingerprint("frames.c"), fingerprint("allocates.c"));
}

#[test]
fn a_page_that_lld_shares_counts_as_the_code_segments() {
    let workshop = Workshop::new();
    let binary = open(workshop.build("gcc -O2 -fuse-ld=lld", "allocates.c"));
    let main = start_of(&binary, "main").0;
    let offset = binary.elf.offset_of(main).unwrap();
    assert!(offset < 0x1000 && main > 0x1000, "the first page is mapped twice");
    assert_eq!(binary.address_of_mapping(FileOffset(0)), Some(ElfAddress(main - offset)));
    assert_eq!(binary.address_of_mapping(FileOffset(0x10_0000)), None);
}

#[test]
fn a_library_without_section_headers_keeps_its_rows_and_exports() {
    let path = format!("{LIB}/libc.so.6");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[40..48].fill(0);
    bytes[60..64].fill(0);
    let (bare, whole) = (Binary::from_bytes(bytes, &path).unwrap(), open(&path));
    assert!(bare.elf.sections().is_empty());
    let malloc = start_of(&whole, "malloc").0;
    assert_eq!(name_at(&bare, malloc + 9), Some("malloc"));
    let rule = |binary: &Binary| stalltrace_common::rule::rule_at(binary.unwind_rows(), malloc + 9);
    assert_eq!(rule(&bare), rule(&whole));
    assert_eq!(bare.allocator().unwrap().entries[0], whole.allocator().unwrap().entries[0]);
}

#[test]
fn a_foreign_file_is_refused_with_its_reason() {
    let error =
        |bytes: &[u8]| format!("{:#}", Binary::from_bytes(bytes.into(), "a.so").err().unwrap());
    assert_eq!(error(&[b'#'; 100]), "cannot read a.so: it is not an ELF file");
    assert!(
        error(&[b"\x7fELF\x01\x01", &[0; 100][..]].concat()).contains("neither for x86-64 nor")
    );
    assert!(error(b"").contains("too short"));
}

#[test]
fn a_stripped_file_names_its_debug_package() {
    assert_eq!(
        debug_package(&open("/usr/sbin/mariadbd")).as_deref(),
        Some("mariadb-server-core-dbgsym")
    );
    let workshop = Workshop::new();
    let program = workshop
        .build(r#"gcc -Xlinker --package-metadata={"type":"rpm","name":"db"}"#, "allocates.c");
    assert_eq!(debug_package(&open(&program)), None);
    assert_eq!(debug_package(&open(workshop.strip(&program))).as_deref(), Some("db-debuginfo"));
}
