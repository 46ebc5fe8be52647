//! Copies of our programs whose own functions are `f1`, `f2` and so on. No diagnosis may rest on a name.

use crate::{command, run};
use itertools::Itertools;
use std::fs;
use std::path::{Path, PathBuf};

/// The names in the source, of which the first has become `f1`.
#[derive(Default)]
pub struct Renaming(Vec<String>);

impl Renaming {
    /// Makes the copy, without debug information. `main` and the code of libraries keep their names.
    pub fn apply(&mut self, program: &Path) -> PathBuf {
        let list = |flags| run(command("nm", ["--no-sort", "--defined-only", flags]).arg(program));
        let (symbols, names) = (list("--line-numbers"), list("--demangle"));
        let file_name = program.file_name().unwrap().to_str().unwrap();
        let copy = program.with_file_name("renamed").join(file_name);
        let mut objcopy = command("objcopy", ["--strip-debug"]);
        self.0.clear();
        for (line, name) in symbols.lines().zip_eq(names.lines()) {
            let (symbol, source) = line.split_once('\t').unwrap_or((line, ""));
            let (_, kind, symbol) = symbol.splitn(3, ' ').collect_tuple().unwrap();
            let path = name.splitn(3, ' ').nth(2).unwrap().split(['(', '.']).next().unwrap();
            // A Rust function may begin with inlined code, so it goes by its crate.
            let is_own = path.starts_with(&format!("{file_name}::"))
                || source.contains("tests/programs/") && !source.contains(".rs:");
            let name = path.rsplit("::").next().unwrap();
            if kind.eq_ignore_ascii_case("t") && is_own && name != "main" {
                self.0.push(name.into());
                objcopy.arg(format!("--redefine-sym={symbol}=f{}", self.0.len()));
            }
        }
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        run(objcopy.arg(program).arg(&copy));
        copy
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Puts the names back into a report, so that it is held to the same expectation.
    pub fn undo(&self, report: &str) -> String {
        let original = |word: &str| {
            let digits = word.strip_prefix('f').filter(|digits| !digits.starts_with('0'))?;
            self.0.get(digits.parse::<usize>().ok()? - 1).cloned()
        };
        let pieces = report.chars().chunk_by(|c| c.is_alphanumeric() || *c == '_');
        let words = pieces.into_iter().map(|(_, piece)| piece.collect::<String>());
        words.map(|word| original(&word).unwrap_or(word)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fixture;

    #[test]
    fn only_a_programs_own_functions_are_renamed() {
        let mut renaming = Renaming::default();
        let copy = renaming.apply(&Fixture::new("nested_pool.cpp").build());
        let symbols = run(command("nm", ["--demangle"]).arg(copy));
        assert!(!symbols.contains("search_index") && !symbols.contains("run_tasks"), "{symbols}");
        assert!(symbols.contains(" main\n") && symbols.contains("std::__future_base"), "{symbols}");
        assert!(renaming.undo(&symbols).contains(" search_index\n"));
    }

    #[test]
    fn only_whole_words_get_their_names_back() {
        let renaming = Renaming(vec!["get".into(), "put".into()]);
        assert_eq!(renaming.undo("f2;f1, f12 f0 f01 0x7f1 f1_a"), "put;get, f12 f0 f01 0x7f1 f1_a");
    }
}
