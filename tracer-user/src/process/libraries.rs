//! Which files a command is likely to map, so that their tables and probes can be ready before
//! it starts. A wrong guess costs only time: what it really maps is followed as it happens.

use super::launch::find_program;
use super::modules::{Module, Modules};
use super::procfs;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const MOST_MODULES: usize = 128;

pub fn foresee(command: &[OsString], modules: &mut Modules) {
    // Wrappers such as `env` and `sh -c` name the real program and its settings in their words.
    let line = command.join(OsStr::new(" ")).to_string_lossy().into_owned();
    let words: Vec<&str> = line.split([' ', ';', '&', '|', '\'', '"']).take(64).collect();
    let setting = |name: &str| -> Vec<String> {
        let given = words.iter().filter_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let values = given.map(str::to_owned).chain(std::env::var(name));
        values
            .flat_map(|list| list.split([':', ' ']).map(str::to_owned).collect::<Vec<_>>())
            .collect()
    };
    let mut directories: Vec<PathBuf> =
        setting("LD_LIBRARY_PATH").iter().map(PathBuf::from).collect();
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    directories.extend(
        [&multiarch, &multiarch[4..], "/usr/lib64", "/usr/lib", "/usr/local/lib"]
            .map(PathBuf::from),
    );

    let programs = command.iter().map(OsString::as_os_str).chain(words.iter().map(OsStr::new));
    let mut paths: Vec<PathBuf> = programs.filter_map(find_program).collect();
    paths.extend(paths.first().and_then(|program| script_interpreter(program)));
    paths.extend(setting("LD_PRELOAD").iter().filter_map(|name| find_library(name, &directories)));

    let mut found: Vec<Arc<Module>> = Vec::new();
    while let Some(path) = paths.pop().filter(|_| found.len() < MOST_MODULES) {
        let Ok(module) = modules.of_path(&path) else { continue };
        if let Some(binary) = module.binary()
            && found.iter().all(|known| known.index != module.index)
        {
            let origin = Path::new(&module.path).parent().unwrap_or(&path).to_string_lossy();
            let own =
                binary.run_paths().into_iter().map(|dir| dir.replace("$ORIGIN", &origin).into());
            let directories: Vec<PathBuf> = own.chain(directories.iter().cloned()).collect();
            paths.extend(binary.interpreter().map(PathBuf::from));
            paths
                .extend(binary.needed().iter().filter_map(|name| find_library(name, &directories)));
            found.push(module.clone());
        }
    }
}

fn find_library(name: &str, directories: &[PathBuf]) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(name.into());
    }
    directories.iter().map(|directory| directory.join(name)).find(|path| path.is_file())
}

fn script_interpreter(program: &Path) -> Option<PathBuf> {
    const LARGEST_SCRIPT_BYTES: u64 = 1 << 16;
    program.metadata().ok().filter(|about| about.len() < LARGEST_SCRIPT_BYTES)?;
    let text = procfs::read(program)?;
    let mut words = text.strip_prefix("#!")?.lines().next()?.split_whitespace();
    find_program(words.find(|word| !word.ends_with("/env"))?.as_ref())
}
