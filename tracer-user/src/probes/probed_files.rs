//! A uprobe belongs to an inode and an offset. If the file is overwritten in place, as by `cp`, the
//! kernel would set it in the middle of the new code. So a lease makes the writer wait until it is gone.

use crate::binary::Binary;
use crate::sys::lease::Lease;
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

struct Probed {
    path: String,
    /// Tells the file as it was probed from a later version.
    serial: u64,
    probes: Vec<u32>,
    lease: Option<Lease>,
    is_overwritten: bool,
}

/// The probes of a file that is about to change. Its writer goes on when this is dropped.
pub struct Doomed {
    pub path: String,
    pub probes: Vec<u32>,
    _lease: Option<Lease>,
}

/// By device and inode.
#[derive(Default)]
pub struct ProbedFiles(BTreeMap<(u64, u64), Probed>);

fn inode(binary: &Binary) -> (u64, u64) {
    binary.file().metadata().map(|about| (about.dev(), about.ino())).unwrap_or_default()
}

impl ProbedFiles {
    pub(super) fn add(&mut self, binary: &Binary, probe: u32) {
        let file = self.0.entry(inode(binary)).or_insert_with(|| Probed {
            path: binary.path().into(),
            serial: binary.serial,
            probes: Vec::new(),
            lease: Lease::on(binary.file()).ok(),
            is_overwritten: false,
        });
        file.probes.push(probe);
    }

    /// The kernel may still have an old instruction for each offset, so such a file is not probed again.
    pub(super) fn was_overwritten(&mut self, binary: &Binary) -> bool {
        self.0.get_mut(&inode(binary)).is_some_and(|file| {
            file.is_overwritten |= file.serial != binary.serial;
            file.is_overwritten
        })
    }

    pub fn take_doomed(&mut self) -> Vec<Doomed> {
        let doom = |file: &mut Probed| {
            file.is_overwritten |= file.lease.as_ref().is_some_and(Lease::has_waiting_writer);
            (file.is_overwritten && !file.probes.is_empty()).then(|| Doomed {
                path: file.path.clone(),
                probes: std::mem::take(&mut file.probes),
                _lease: file.lease.take(),
            })
        };
        self.0.values_mut().filter_map(doom).collect()
    }
}
