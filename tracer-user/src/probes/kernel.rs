//! Whether this kernel and this user can trace at all.

use crate::process::procfs;
use anyhow::{Context, Result, ensure};
use aya::util::KernelVersion;
use std::io::{BufRead, BufReader};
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

/// Only for messages, and for bugs that nothing else tells of: what a kernel can do is tried out.
pub fn version() -> KernelVersion {
    let read = |path| procfs::read(path).unwrap_or_default();
    let about = rustix::system::uname();
    let [build, release] = [about.version(), about.release()].map(|text| text.to_string_lossy());
    parse_version(&read("/proc/version_signature"), &build, &release)
}

/// Ubuntu's and Debian's releases hide the true patch level, which stands elsewhere.
fn parse_version(ubuntu_signature: &str, build: &str, release: &str) -> KernelVersion {
    let debian = build.split_once("Debian ").and_then(|(_, rest)| rest.split(' ').next());
    let text = ubuntu_signature.split_whitespace().next_back().or(debian).unwrap_or(release);
    let without_epoch = text.split_once(':').map_or(text, |(_, rest)| rest);
    let mut numbers =
        without_epoch.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse::<u16>().unwrap_or(0));
    let [major, minor, patch] = std::array::from_fn(|_| numbers.next().unwrap_or(0));
    KernelVersion::new(major as u8, minor as u8, patch)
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
    kernel locks go unnamed. Run with CAP_SYSLOG, and the sysctl kernel.kptr_restrict below 2";

pub fn hides_addresses() -> bool {
    let Ok(list) = std::fs::File::open("/proc/kallsyms") else { return true };
    let function =
        BufReader::new(list).lines().map_while(Result::ok).find(|line| line.contains(" T "));
    function.is_none_or(|line| line.starts_with("0000000000000000"))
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
    check_lockdown()?;
    if allow_risky_kernel { Ok(()) } else { check_usercopy(version()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_distributions_version_is_read() {
        for (signature, build, release, (major, minor, patch)) in [
            (
                "",
                "#1 SMP PREEMPT Debian 1:6.12.47-1+rpt1 (2025-09-16)",
                "6.12.47+rpt-rpi-v8",
                (6, 12, 47),
            ),
            (
                "",
                "#1 SMP PREEMPT_DYNAMIC Debian 6.1.27-1 (2023-05-08)",
                "6.1.0-9-amd64",
                (6, 1, 27),
            ),
            (
                "Ubuntu 5.15.0-91.101-generic 5.15.131\n",
                "#101-Ubuntu SMP",
                "5.15.0-91-generic",
                (5, 15, 131),
            ),
            ("", "#1 SMP", "4.18.0-553.el8_10.x86_64", (4, 18, 0)),
        ] {
            assert_eq!(
                parse_version(signature, build, release),
                KernelVersion::new(major, minor, patch)
            );
        }
    }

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
