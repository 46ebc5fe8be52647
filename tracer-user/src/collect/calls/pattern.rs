//! Which functions a user's patterns mean.

use crate::binary::ElfAddress;
use crate::process::{Module, ModuleIndex};
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Every probe is a page to patch when it is armed, and a wait when it is removed.
const MOST_FUNCTIONS: usize = 200;
const SUGGESTIONS: usize = 5;

/// `*` is any text and `?` any character.
fn glob(pattern: &[u8], name: &[u8]) -> bool {
    let (mut p, mut n, mut retry) = (0, 0, None);
    while n < name.len() {
        match pattern.get(p) {
            Some(b'*') => (p, retry) = (p + 1, Some((p + 1, n))),
            Some(byte) if *byte == b'?' || *byte == name[n] => (p, n) = (p + 1, n + 1),
            _ => match &mut retry {
                Some((after_star, tried)) => {
                    *tried += 1;
                    (p, n) = (*after_star, *tried);
                }
                None => return false,
            },
        }
    }
    pattern[p..].iter().all(|byte| *byte == b'*')
}

/// A name without wildcards may leave out its namespace.
fn matches(pattern: &str, name: &str) -> bool {
    glob(pattern.as_bytes(), name.as_bytes())
        || name.strip_suffix(pattern).is_some_and(|rest| rest.ends_with("::"))
}

pub fn find(
    patterns: &[String],
    modules: &[Arc<Module>],
) -> Result<BTreeMap<(ModuleIndex, ElfAddress), String>> {
    let binaries = || modules.iter().filter_map(|module| Some((module.index, module.binary()?)));
    let all = || binaries().flat_map(|(index, binary)| binary.functions().map(move |f| (index, f)));
    let mut found = BTreeMap::new();
    for pattern in patterns.iter().map(|pattern| pattern.trim().trim_end_matches("()")) {
        let matching: Vec<_> = all().filter(|(_, (_, name))| matches(pattern, name)).collect();
        if matching.is_empty() {
            let nearest = nearest(pattern, all().map(|(_, (_, name))| name)).join(", ");
            bail!(
                "no function matches {pattern:?}. The nearest names are: {nearest}. One that was \
                 inlined or stripped cannot be traced"
            );
        }
        found.extend(matching.into_iter().map(|(at, (start, name))| ((at, start), name.into())));
        ensure!(
            found.len() <= MOST_FUNCTIONS,
            "too many functions: with {pattern:?}, {} match, and the limit is {MOST_FUNCTIONS}. \
             Give a narrower pattern",
            found.len()
        );
    }
    Ok(found)
}

fn nearest<'a>(pattern: &str, names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    const LONGEST_COMPARED: usize = 80;
    let wanted = pattern.to_lowercase().replace(['*', '?'], "");
    let wanted: String = wanted.chars().take(LONGEST_COMPARED).collect();
    let distance = |name: &str| {
        let name = name.to_lowercase();
        let own =
            if wanted.contains("::") { &name } else { name.rsplit("::").next().unwrap_or(&name) };
        match name.contains(&wanted) {
            true => 1,
            false if own.len() > 2 * LONGEST_COMPARED => usize::MAX,
            false => strsim::osa_distance(&wanted, own),
        }
    };
    let ranked = names.map(|name| (distance(name), name.len(), name)).sorted_unstable().dedup();
    ranked.take(SUGGESTIONS).map(|(.., name)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_names_or_their_last_parts() {
        for (pattern, name) in [
            ("run", "run"),
            ("run", "db::Plan::run"),
            ("db::*::r?n", "db::Plan::run"),
            ("*a*a", "banana"),
        ] {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in
            [("run", "rerun"), ("run", "run::inner"), ("r*", "db::run"), ("*a*b", "banana")]
        {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
    }

    #[test]
    fn the_nearest_names_forgive_typos_case_and_prefixes() {
        let names = ["ExecutorEnd", "standard_ExecutorRun", "main", "db::flush"];
        assert_eq!(nearest("executorrun", names.into_iter())[0], "standard_ExecutorRun");
        assert_eq!(nearest("flsuh", names.into_iter())[0], "db::flush");
    }
}
