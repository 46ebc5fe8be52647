//! Stacks in the folded format, and questions to ask of them.

use std::fmt;

#[derive(Clone, Debug)]
pub struct Stack {
    pub process: String,
    /// Root first, with their `_[i]` and `_[k]` suffixes.
    pub frames: Vec<String>,
    pub weight: u64,
}

impl Stack {
    pub fn is_complete(&self) -> bool {
        !self.frames.first().is_some_and(|frame| frame.starts_with("[incomplete: "))
    }

    /// Whether it has these frames in a row, as in `main;parse;malloc`.
    /// A `*` at either end of a name stands for any text.
    pub fn has(&self, path: &str) -> bool {
        let path: Vec<_> = path.split(';').collect();
        self.frames
            .windows(path.len())
            .any(|frames| frames.iter().zip(&path).all(|(frame, pattern)| matches(frame, pattern)))
    }
}

fn matches(frame: &str, pattern: &str) -> bool {
    let text = pattern.trim_matches('*');
    match (pattern.starts_with('*'), pattern.ends_with('*')) {
        (true, true) => frame.contains(text),
        (true, false) => frame.ends_with(text),
        (false, true) => frame.starts_with(text),
        (false, false) => frame == text,
    }
}

/// The stacks of a view, heaviest first.
#[derive(Clone, Debug)]
pub struct Folded(pub Vec<Stack>);

impl Folded {
    pub fn parse(text: &str) -> Self {
        let parse_line = |line: &str| {
            let (stack, weight) = line.rsplit_once(' ')?;
            let mut frames = stack.split(';').map(str::to_owned);
            let process = frames.next()?;
            Some(Stack { process, frames: frames.collect(), weight: weight.parse().ok()? })
        };
        let mut stacks: Vec<_> = text
            .lines()
            .map(|line| parse_line(line).unwrap_or_else(|| panic!("not a folded stack: {line}")))
            .collect();
        stacks.sort_by_key(|stack| std::cmp::Reverse(stack.weight));
        Self(stacks)
    }

    pub fn filter(&self, keep: impl Fn(&Stack) -> bool) -> Self {
        Self(self.0.iter().filter(|stack| keep(stack)).cloned().collect())
    }

    pub fn incomplete(&self) -> Self {
        self.filter(|stack| !stack.is_complete())
    }

    /// The stacks that [have](Stack::has) this path.
    pub fn under(&self, path: &str) -> Self {
        self.filter(|stack| stack.has(path))
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|stack| stack.weight).sum()
    }

    /// The weight of the complete stacks that have this path.
    pub fn whole(&self, path: &str) -> u64 {
        self.under(path).filter(Stack::is_complete).total()
    }

    /// The same, as a share of all weight.
    pub fn share(&self, path: &str) -> f64 {
        self.whole(path) as f64 / self.total() as f64
    }

    #[track_caller]
    pub fn assert_exactly(&self, path: &str, weight: u64) {
        assert_eq!(self.whole(path), weight, "weight under {path} in:\n{self}");
    }

    #[track_caller]
    pub fn assert_has(&self, path: &str) {
        assert!(self.whole(path) > 0, "no complete stack with {path} in:\n{self}");
    }

    #[track_caller]
    pub fn assert_share(&self, path: &str, floor: f64) {
        let share = self.share(path);
        assert!(share >= floor, "{path} has a share of {share:.3}, under {floor}, in:\n{self}");
        println!("share of {path}: {share:.4}");
    }
}

impl fmt::Display for Folded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().take(20).try_for_each(|stack| {
            let frames = stack.frames.join(";");
            writeln!(f, "{:>12} {};{frames:.900}", stack.weight, stack.process)
        })
    }
}
