//! Names that are too long to read, and names that are missing.

use std::borrow::Cow;

use super::profile::heaviest_first;
use super::roles::Role;
use super::{Analysis, View, share};
use crate::capture::Module;

const MAX_NAME_CHARS: usize = 56;

/// A name that fits a sentence: without its template arguments, and then without its start.
pub fn shorten(name: &str) -> Cow<'_, str> {
    if name.chars().nth(MAX_NAME_CHARS).is_none() {
        return name.into();
    }
    // The outer brackets of Rust's `<Type as Trait>::method` hold no arguments.
    let (mut short, mut depth) = (Vec::new(), -i32::from(name.starts_with('<')));
    for c in name.chars() {
        match c {
            '<' if depth == 0 => short.extend(['<', '…']),
            '>' if depth == 1 => short.push(c),
            _ if depth <= 0 => short.push(c),
            _ => {}
        }
        depth += i32::from(c == '<') - i32::from(c == '>' && depth > 0);
    }
    if short.len() > MAX_NAME_CHARS {
        short.splice(..=short.len() - MAX_NAME_CHARS, ['…']);
    }
    String::from_iter(short).into()
}

impl<'a> Analysis<'a> {
    /// The files whose nameless functions are the sites of a tenth of some view, or more.
    pub fn modules_lacking_names(&self) -> Vec<&'a Module> {
        let capture = self.capture;
        let mut modules: Vec<&Module> = Vec::new();
        for view in [View::LockWait, View::LockHolder, View::AllocCalls, View::SlowPath, View::Cpu]
        {
            let rule = if view == View::Cpu { View::OffCpu } else { view };
            let nameless = self.samples(view).filter_map(|(sample, weight)| {
                let site = self.site_key(rule, sample.stack)?;
                let nameless = (self.role(site) == Role::Nameless).then_some(site)?;
                Some((capture[nameless].module?, weight))
            });
            let total = self.total(view);
            for (id, weight) in heaviest_first(nameless) {
                if share(weight, total) >= 0.1 && !modules.contains(&&capture[id]) {
                    modules.push(&capture[id]);
                }
            }
        }
        modules
    }

    /// For each such file, a sentence on what would name its functions.
    pub fn naming_hints(&self) -> Vec<String> {
        let hint = |module: &Module| {
            let source = match (&module.debug_package, &module.build_id) {
                (Some(package), Some(id)) => format!("install {package} (build id {id})"),
                (Some(package), None) => format!("install {package}"),
                (None, Some(id)) => format!("give --debug-dir the debug file of build id {id}"),
                (None, None) => return None,
            };
            Some(format!("To name the {}+0x… frames, {source} and report again.", module.name))
        };
        self.modules_lacking_names().into_iter().filter_map(hint).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_lose_their_arguments_before_their_function() {
        let long = "x".repeat(60);
        assert_eq!(shorten("Map<int>::get"), "Map<int>::get");
        assert_eq!(shorten(&format!("Map<Pair<{long}>, int>::get")), "Map<…>::get");
        assert_eq!(
            shorten(&format!("<db::Map<{long}> as Drop>::drop")),
            "<db::Map<…> as Drop>::drop"
        );
        assert_eq!(shorten(&format!("{long}::get")), format!("…{}::get", &long[..50]));
    }
}
