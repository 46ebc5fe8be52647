//! Whether this kernel and this user can trace at all.

use crate::target::procfs;
use anyhow::{Context, Result, ensure};
use aya::util::KernelVersion;
use std::os::unix::fs::MetadataExt;

const BTF: &str = "/sys/kernel/btf/vmlinux";
const CAP_SYS_PTRACE: u32 = 19;
const CAP_SYS_ADMIN: u32 = 21;

pub fn check_privilege() -> Result<()> {
    let status = procfs::read("/proc/self/status").unwrap_or_default();
    let word = procfs::word_in(&status, "CapEff").unwrap_or_default();
    let capabilities = u64::from_str_radix(word, 16).unwrap_or(0);
    let has = |capability: u32| capabilities >> capability & 1 != 0;
    ensure!(
        has(CAP_SYS_ADMIN) && has(CAP_SYS_PTRACE),
        "no privilege: tracing needs root (CAP_SYS_ADMIN and CAP_SYS_PTRACE). Run it with sudo; in \
         a container, add --privileged"
    );
    let users = procfs::read("/proc/self/uid_map");
    ensure!(
        users.is_none_or(|map| map.split_whitespace().eq(["0", "0", "4294967295"])),
        "no privilege: root in a user namespace cannot load BPF programs. Run it with sudo on the host"
    );
    Ok(())
}

pub fn check_proc() -> Result<()> {
    let seen = std::fs::read_link("/proc/self").unwrap_or_default();
    ensure!(
        seen.as_os_str() == std::process::id().to_string().as_str(),
        "/proc is missing, or belongs to another pid namespace. Mount it: mount -t proc proc /proc"
    );
    Ok(())
}

/// The version with its true patch level, which Debian's and Ubuntu's `uname -r` hide.
pub fn check_version() -> Result<KernelVersion> {
    let version = KernelVersion::current().context("cannot read the kernel's version")?;
    ensure!(
        version >= KernelVersion::new(5, 10, 0),
        "unsupported kernel: this is Linux {version}, and stalltrace needs 5.10 or later. Trace on \
         a host with a newer kernel; `report` works anywhere"
    );
    Ok(version)
}

pub fn check_lockdown() -> Result<()> {
    let modes = procfs::read("/sys/kernel/security/lockdown").unwrap_or_default();
    ensure!(
        !modes.contains("[confidentiality]"),
        "unsupported kernel: lockdown in confidentiality mode forbids BPF to read kernel memory. \
         Boot with lockdown=integrity"
    );
    Ok(())
}

/// On these kernels `bpf_probe_read_user` takes a lock that the interrupted code may hold.
fn has_usercopy_deadlock(version: KernelVersion) -> bool {
    let new = KernelVersion::new;
    (new(5, 19, 0)..new(6, 1, 36)).contains(&version)
        || (new(6, 2, 0)..new(6, 3, 10)).contains(&version)
}

pub fn check_usercopy(version: KernelVersion) -> Result<()> {
    let hardened = || {
        let switched_off =
            procfs::read("/proc/cmdline").is_some_and(|l| l.contains("hardened_usercopy=off"));
        !switched_off
            && procfs::read("/proc/kallsyms").is_none_or(|s| s.contains(" __check_object_size\n"))
    };
    ensure!(
        !(has_usercopy_deadlock(version) && hardened()),
        "unsupported kernel: on Linux {version} with hardened usercopy, reading a stack from BPF \
         can deadlock the host. Upgrade to 6.1.36, 6.3.10 or later; if yours has the fix, add \
         --allow-risky-kernel"
    );
    Ok(())
}

pub const HIDDEN_ADDRESSES: &str = "the kernel hides its addresses, so stacks lack kernel frames and \
    kernel locks go unnamed. Set the sysctl kernel.kptr_restrict to 1";

pub fn hides_addresses() -> bool {
    procfs::read("/proc/sys/kernel/kptr_restrict").is_some_and(|level| level.trim() == "2")
}

/// Whether we are known to be in the first pid namespace.
pub fn has_host_pids() -> bool {
    const FIRST_NAMESPACE_INODE: u64 = 0xefff_fffc;
    std::fs::metadata("/proc/self/ns/pid").is_ok_and(|about| about.ino() == FIRST_NAMESPACE_INODE)
}

pub fn read_btf() -> Result<Vec<u8>> {
    std::fs::read(BTF).with_context(|| {
        format!(
            "unsupported kernel: cannot read {BTF}. Mount /sys, or boot a kernel that was built \
             with CONFIG_DEBUG_INFO_BTF, as those of the distributions are"
        )
    })
}

/// Everything that must hold before a program is loaded.
pub fn check(allow_risky_kernel: bool) -> Result<()> {
    check_privilege()?;
    let version = check_version()?;
    check_lockdown()?;
    if allow_risky_kernel { Ok(()) } else { check_usercopy(version) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadlock_is_known_to_the_patch_level() {
        let has =
            |(major, minor, patch)| has_usercopy_deadlock(KernelVersion::new(major, minor, patch));
        assert!([(5, 19, 0), (6, 0, 9), (6, 1, 35), (6, 2, 16), (6, 3, 9)].into_iter().all(has));
        assert!(
            ![(5, 15, 200), (5, 18, 19), (6, 1, 36), (6, 3, 10), (6, 4, 0)].into_iter().any(has)
        );
    }
}
