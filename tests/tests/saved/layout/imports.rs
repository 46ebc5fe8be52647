//! Which source files import which. A path counts for the file that defines its item, through any
//! re-exports. A call of a method names no path, and so is not seen.

use std::collections::{BTreeMap, BTreeSet};

/// The segments of a path.
type Path = Vec<String>;

const DEFINING: [&str; 7] = ["struct", "enum", "trait", "type", "fn", "const", "static"];

#[derive(Default)]
struct File {
    defined: BTreeSet<String>,
    /// What its `use` declarations bring into scope, each under its name there or under `*`.
    bound: Vec<(String, Path)>,
    /// All the paths in it, except those that it only re-exports.
    used: BTreeSet<Path>,
}

/// Words, `::` and single marks. Strings and comments are left out.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let mut is_escaped = false;
        let mut closes = |c: char| {
            let closes = c == '"' && !is_escaped;
            is_escaped = c == '\\' && !is_escaped;
            closes
        };
        let length = match first {
            '"' => text[1..].find(&mut closes).map_or(text.len(), |at| at + 2),
            '/' if text.starts_with("//") => text.find('\n').unwrap_or(text.len()),
            '\'' if text.starts_with("'\\") => text[3..].find('\'').unwrap() + 4,
            '\'' if text.get(2..3) == Some("'") => 3,
            ':' if text.starts_with("::") => 2,
            _ => text.find(|c| !is_in_word(c)).unwrap_or(text.len()).max(first.len_utf8()),
        };
        let token;
        (token, text) = text.split_at(length);
        if !first.is_whitespace() && first != '"' && !token.starts_with("//") {
            tokens.push(token);
        }
    }
    tokens
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The leaves of a `use` declaration, each with the name that it binds.
fn leaves(tree: &[&str]) -> Vec<(String, Path)> {
    let (mut leaves, mut path, mut braces) = (Vec::new(), Path::new(), Vec::new());
    let (mut name, mut is_alias) = (None, false);
    for token in tree.iter().copied().chain([","]) {
        match token {
            "::" => {}
            "{" => braces.push(path.len()),
            "," | "}" => {
                leaves.extend(name.take().map(|name| (name, path.clone())));
                let kept = if token == "}" { braces.pop() } else { braces.last().copied() };
                path.truncate(kept.unwrap_or(0));
            }
            "as" => {}
            "self" => name = path.last().cloned(),
            _ => {
                path.extend((!is_alias && token != "*").then(|| token.to_owned()));
                name = Some(token.to_owned());
            }
        }
        is_alias = token == "as";
    }
    leaves
}

impl File {
    fn parse(text: &str) -> File {
        let (tokens, mut file) = (tokens(text), File::default());
        let (mut rest, mut before, mut depth) = (&tokens[..], "", 0);
        while let [token, after @ ..] = rest {
            let mut length = 1;
            match *token {
                "{" => depth += 1,
                "}" => depth -= 1,
                "use" if after[0] != "<" => {
                    length += after.iter().position(|token| *token == ";").unwrap();
                    let leaves = leaves(&rest[1..length]);
                    if !matches!(before, "pub" | ")") {
                        file.used.extend(leaves.iter().map(|(_, path)| path.clone()));
                    }
                    file.bound.extend(leaves);
                }
                _ if DEFINING.contains(&before) && depth == 0 => {
                    file.defined.insert(token.to_string());
                }
                _ if token.starts_with(is_in_word) && !matches!(before, "." | "mod") => {
                    length += 2 * after.chunks(2).take_while(|pair| pair[0] == "::").count();
                    file.used
                        .insert(rest[..length].iter().step_by(2).map(|s| (*s).into()).collect());
                }
                _ => {}
            }
            (before, rest) = (rest[length - 1], &rest[length..]);
        }
        file
    }
}

/// Source files, by their modules' paths.
pub struct Modules(BTreeMap<Path, File>);

impl Modules {
    /// Takes each file's path from the crate's `src`, and its code.
    pub fn parse<'a>(files: impl IntoIterator<Item = (&'a str, &'a str)>) -> Modules {
        let parse = |(path, text): (&str, &str)| {
            let module = path.trim_end_matches(".rs").trim_end_matches("/mod");
            (module.split('/').map(str::to_owned).collect(), File::parse(text))
        };
        Modules(files.into_iter().map(parse).collect())
    }

    /// The module that defines what a path means in `module`. `tried` ends the loops that globs make.
    fn definer(
        &self,
        module: &[String],
        path: &[String],
        tried: &mut BTreeSet<Path>,
    ) -> Option<Path> {
        let (first, rest) = path.split_first()?;
        let child = [module, &path[..1]].concat();
        match first.as_str() {
            "crate" => return self.definer(&[], rest, tried),
            "super" => return self.definer(module.split_last()?.1, rest, tried),
            "self" => return self.definer(module, rest, tried),
            _ if !rest.is_empty() && self.0.contains_key(&child) => {
                return self.definer(&child, rest, tried);
            }
            _ => {}
        }
        let file = self.0.get(module)?;
        if file.defined.contains(first) {
            return Some(module.to_vec());
        }
        tried.insert(child).then_some(())?;
        if let Some((_, bound)) = file.bound.iter().find(|(name, _)| name == first) {
            return self.definer(module, &[bound, rest].concat(), tried);
        }
        let mut globs = file.bound.iter().filter(|(name, _)| name == "*");
        globs.find_map(|(_, glob)| self.definer(module, &[glob, path].concat(), tried))
    }

    /// For each module, the others whose items it names.
    pub fn imports(&self) -> BTreeMap<String, BTreeSet<String>> {
        let imports = |(module, file): (&Path, &File)| {
            let definer = |path: &Path| self.definer(module, path, &mut BTreeSet::new());
            let others = file.used.iter().filter_map(definer).filter(|other| other != module);
            (module.join("::"), others.map(|other| other.join("::")).collect())
        };
        self.0.iter().map(imports).collect()
    }

    /// Modules of which each imports the next, and the last is the first. Empty if there are none.
    pub fn circle(&self) -> Vec<String> {
        let mut left = self.imports();
        // A module that imports none of those that are left is in no circle.
        while let Some(module) = left.iter().find(|(_, own)| own.is_empty()).map(|(m, _)| m.clone())
        {
            left.remove(&module);
            left.values_mut().for_each(|own| _ = own.remove(&module));
        }
        let mut walk = Vec::from_iter(left.keys().next().cloned());
        while let Some(next) = walk.last().and_then(|last| left[last].first()) {
            let start = walk.iter().position(|module| module == next);
            walk.push(next.clone());
            if let Some(start) = start {
                return walk.split_off(start);
            }
        }
        walk
    }
}
