//! A QEMU guest with a Debian kernel, busybox and the files that a test gives it. Needs no KVM.

use crate::{Process, command, root, run, scratch};
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use tempfile::TempDir;

const TIME_LIMIT_S: &str = "600";

/// The console is the one channel that every guest has, so files come back through it.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /proc /sys /dev /tmp /out
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mount -t cgroup2 none /sys/fs/cgroup
cd /out
echo
sh -e /script </dev/null 2>&1 | cat
[ -e /passed ] || dmesg | tail -n 10
dmesg -n 1
[ -e /passed ] && echo "== passed"
echo "== files"
tar c . | uuencode -m - | sed '1d;$d'
echo "== end"
poweroff -f
"#;

pub struct Guest {
    pub arm64: bool,
    kernel: PathBuf,
    dir: TempDir,
    /// Those that are offline at boot.
    pub spare_cpus: u32,
}

impl Guest {
    /// `kernel` is 5.10, 6.1 or 6.12. `stalltrace` is a static binary for the guest's processor.
    pub fn new(kernel: &str, arm64: bool, stalltrace: &Path) -> Self {
        let arch = if arm64 { "arm64" } else { "amd64" };
        let parts = run(&mut command(root().join("scripts/fetch-guest"), [kernel, arch]));
        let parts = Path::new(parts.trim());
        let guest = Self { arm64, kernel: parts.join("vmlinuz"), dir: scratch(), spare_cpus: 0 };
        guest.add(&parts.join("busybox"), "/bin/busybox");
        guest.add(stalltrace, "/bin/stalltrace");
        guest
    }

    /// Copies a file or a directory into the guest.
    pub fn add(&self, source: &Path, destination: &str) {
        let destination = self.tree().join(destination.trim_start_matches('/'));
        fs::create_dir_all(destination.parent().unwrap()).unwrap();
        run(command("cp", ["-rLT"]).arg(source).arg(destination));
    }

    /// Puts a program on the guest's PATH, with the libraries that it needs.
    pub fn add_program(&self, program: &Path) {
        self.add(program, &format!("/bin/{}", program.file_name().unwrap().display()));
        if self.arm64 {
            for name in ["ld-linux-aarch64.so.1", "libc.so.6"] {
                let library = Path::new("/usr/aarch64-linux-gnu/lib").join(name);
                self.add(&library, &format!("/lib/{name}"));
            }
        } else {
            // ldd fails on a static program, and lists nothing.
            let listing = command("ldd", [program]).output().unwrap().stdout;
            let listing = String::from_utf8_lossy(&listing);
            for library in listing.split_whitespace().filter(|word| word.starts_with('/')) {
                self.add(Path::new(library), library);
            }
        }
    }

    /// Boots, runs a shell script, and prints its output as it comes.
    /// If the script succeeds, returns the files that it left in its working directory.
    pub fn run(&self, script: &str) -> Option<TempDir> {
        fs::write(self.tree().join("init"), INIT).unwrap();
        fs::write(self.tree().join("script"), format!("{script}\ntouch /passed\n")).unwrap();
        let pack = "chmod +x init && find . | cpio --quiet -o -H newc > ../initrd";
        run(command("sh", ["-c", pack]).current_dir(self.tree()));

        let mut qemu = Process::spawn(self.qemu().stdin(Stdio::null()).stdout(Stdio::piped()));
        let console = BufReader::new(qemu.child.stdout.take().unwrap()).split(b'\n');
        let mut lines = console
            .map_while(Result::ok)
            .map(|line| String::from_utf8_lossy(&line).trim_end().to_owned());
        let mut passed = false;
        for line in lines.by_ref().take_while(|line| line != "== files") {
            passed |= line == "== passed";
            println!("{line}");
        }
        let archive: String = lines.take_while(|line| line != "== end").collect();
        passed.then(|| self.unpack(&archive))
    }

    fn tree(&self) -> PathBuf {
        self.dir.path().join("root")
    }

    fn qemu(&self) -> Command {
        let (machine, console) = match self.arm64 {
            // Signs return addresses, with a cipher that is quick to emulate.
            true => ("qemu-system-aarch64 -M virt -cpu max,pauth-impdef=on,sve=off", "ttyAMA0"),
            false => ("qemu-system-x86_64 -cpu qemu64", "ttyS0"),
        };
        let mut qemu = command("timeout", ["--foreground", TIME_LIMIT_S]);
        qemu.args(machine.split(' '))
            // With two emulated CPUs, QEMU before 8.1 can run code that the other has just patched
            // away, and attaching to a tracepoint patches the kernel.
            .args(["-smp", &(1 + self.spare_cpus).to_string()])
            .args("-accel tcg -m 2G -nodefaults -display none -no-reboot".split(' '))
            .args(["-serial", "stdio", "-append"])
            .arg(format!("console={console} quiet panic=-1 maxcpus=1 cryptomgr.notests"))
            .arg("-kernel")
            .arg(&self.kernel)
            .arg("-initrd")
            .arg(self.dir.path().join("initrd"));
        qemu
    }

    fn unpack(&self, base64: &str) -> TempDir {
        let (archive, files) = (self.dir.path().join("out.base64"), scratch());
        fs::write(&archive, base64).unwrap();
        run(command("sh", ["-c", r#"base64 -d "$0" | tar x"#]).arg(archive).current_dir(&files));
        files
    }
}
