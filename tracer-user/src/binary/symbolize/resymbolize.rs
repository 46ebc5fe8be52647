//! Names the frames of a finished capture from debug files that the traced host lacked.

use super::DebugInfo;
use super::debug_files::DebugFiles;
use super::dwarf::{Dwarf, MAX_DWARF_BYTES};
use crate::binary::ElfAddress;
use crate::capture::{Capture, Frame, FrameId, ModuleId};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// Looks by build id in `debug_dirs`, in `/usr/lib/debug` and on debuginfod servers.
pub fn resymbolize(capture: &mut Capture, debug_dirs: &[PathBuf]) {
    resymbolize_from(capture, &mut DebugFiles::new(debug_dirs));
}

pub fn resymbolize_from(capture: &mut Capture, files: &mut DebugFiles) {
    capture.followed.iter_mut().for_each(|service| resymbolize_from(service, files));
    let mut inlined = BTreeMap::new();
    for (module_id, frame_ids) in bare_frames(capture) {
        let Some(module) = capture.modules.get_mut(module_id.0 as usize) else { continue };
        let Some(build_id) = module.build_id.as_deref().and_then(from_hex) else { continue };
        let Some(file) = files.for_module(&module.path, &build_id) else { continue };
        module.debug_package = None;
        // What has no symbol even there, such as a PLT stub, is not worth reading DWARF for.
        let symbols = file.symbols();
        let may_gain = |id: &FrameId| {
            capture[*id].named || symbols.function_around(capture[*id].address).is_some()
        };
        if symbols.is_full && !frame_ids.iter().any(may_gain) {
            continue;
        }
        let mut room_bytes = MAX_DWARF_BYTES;
        let mut info =
            DebugInfo { separate: None, dwarf: Dwarf::load(&file, files, &[], &mut room_bytes) };
        for id in frame_ids {
            let frame = &mut capture.frames[id.0 as usize];
            let mut found = info.frames(&file, ElfAddress(frame.address)).into_iter();
            let Some(outer) = found.next().filter(|outer| outer.named) else { continue };
            let name =
                if frame.named { std::mem::take(&mut frame.name) } else { outer.name.clone() };
            *frame = Frame { name, module: frame.module, ..outer };
            let first = capture.frames.len() as u32;
            capture.frames.extend(found.map(|frame| Frame { module: Some(module_id), ..frame }));
            inlined.insert(id, first..capture.frames.len() as u32);
        }
    }
    inlined.retain(|_, added| added.start < added.end);
    if inlined.is_empty() {
        return;
    }
    for stack in &mut capture.stacks {
        let with_inlined = |id: &FrameId| {
            let added = inlined.get(id).cloned().unwrap_or_default();
            std::iter::once(*id).chain(added.map(FrameId))
        };
        stack.frames = stack.frames.iter().flat_map(with_inlined).collect();
    }
}

/// The frames of each module that a debug file could add to.
fn bare_frames(capture: &Capture) -> BTreeMap<ModuleId, Vec<FrameId>> {
    let mut by_module: BTreeMap<ModuleId, Vec<FrameId>> = BTreeMap::new();
    for (frame, id) in capture.frames.iter().zip(0..) {
        if let Some(module) = frame.module.filter(|_| !frame.kernel) {
            by_module.entry(module).or_default().push(FrameId(id));
        }
    }
    by_module.retain(|_, ids| {
        let is_described = |id: &FrameId| capture[*id].inlined || capture[*id].file.is_some();
        // Merged captures may hold one module both with and without DWARF.
        if ids.iter().any(is_described) {
            ids.retain(|id| !capture[*id].named);
        }
        !ids.is_empty()
    });
    by_module
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let pairs = text.as_bytes().chunks(2);
    pairs.map(|pair| u8::from_str_radix(std::str::from_utf8(pair).ok()?, 16).ok()).collect()
}
