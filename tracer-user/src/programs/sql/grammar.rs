//! Reads `grammar.txt`, which explains its notation. A mistake in it fails every test of a shape.

use rustc_hash::FxHashMap;
use std::iter::Peekable;
use std::sync::LazyLock;

pub static GRAMMAR: LazyLock<Grammar> =
    LazyLock::new(|| Grammar::read(include_str!("grammar.txt")));

const LONGEST_WORD_BYTES: usize = 32;

/// A keyword or a sign of the grammar.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Word(usize);

#[derive(Clone, Copy, PartialEq)]
pub enum Terminal {
    Table,
    Name,
    Column,
    Function,
    Operand,
    Value,
    Any,
    ValuePlace,
    HasTable,
    End,
}

#[derive(Clone)]
pub enum Pattern {
    /// Any one of them. They are sorted.
    Words(Vec<Word>),
    Terminal(Terminal),
    Rule(usize),
    Sequence(Vec<Pattern>),
    Choice(Vec<Pattern>),
    Optional(Box<Pattern>),
    Repeated(Box<Pattern>),
    /// Whether it fits must be as given. It takes no token.
    Ahead(Box<Pattern>, bool),
}

#[derive(Default)]
pub struct Grammar {
    /// The first is that of a whole text.
    pub rules: Vec<Pattern>,
    words: FxHashMap<&'static [u8], Word>,
    reserved: Vec<Word>,
}

impl Grammar {
    pub fn word(&self, text: &[u8]) -> Option<Word> {
        let mut buffer = [0; LONGEST_WORD_BYTES];
        let lower = buffer.get_mut(..text.len())?;
        lower.copy_from_slice(text);
        lower.make_ascii_lowercase();
        self.words.get(&*lower).copied()
    }

    pub fn is_reserved(&self, word: Word) -> bool {
        self.reserved.binary_search(&word).is_ok()
    }

    fn read(text: &'static str) -> Grammar {
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        let symbols: Vec<_> = lines.flat_map(symbols).collect();
        let heads: Vec<_> = (1..symbols.len()).filter(|at| symbols[*at] == "=").collect();
        let names: Vec<_> = heads.iter().map(|at| symbols[at - 1]).collect();
        let ends = heads.iter().skip(1).map(|at| at - 1).chain([symbols.len()]);
        let mut grammar = Grammar::default();
        for (head, end) in heads.iter().zip(ends) {
            let symbols = symbols[head + 1..end].iter().copied().peekable();
            let mut reader = Reader { symbols, names: &names, words: &mut grammar.words };
            let pattern = reader.choice();
            assert_eq!(reader.symbols.next(), None);
            if let ("<reserved>", Pattern::Words(words)) = (names[grammar.rules.len()], &pattern) {
                grammar.reserved = words.clone();
            }
            grammar.rules.push(pattern);
        }
        grammar
    }
}

fn symbols(mut line: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        line = line.trim_start();
        let is_letter = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let length = match line.chars().next()? {
            '\'' => line[1..].find('\'')? + 2,
            '<' => line.find('>')? + 1,
            '.' => "...".len(),
            first if is_letter(first) => line.find(|c| !is_letter(c)).unwrap_or(line.len()),
            _ => 1,
        };
        let symbol;
        (symbol, line) = line.split_at(length);
        Some(symbol)
    })
}

struct Reader<'a, I: Iterator> {
    symbols: Peekable<I>,
    names: &'a [&'static str],
    words: &'a mut FxHashMap<&'static [u8], Word>,
}

impl<I: Iterator<Item = &'static str>> Reader<'_, I> {
    /// Words that stand side by side become one set, which is searched in one step.
    fn choice(&mut self) -> Pattern {
        let mut all = vec![self.sequence()];
        while self.symbols.next_if_eq(&"|").is_some() {
            match (all.last_mut(), self.sequence()) {
                (Some(Pattern::Words(words)), Pattern::Words(more)) => {
                    words.extend(more);
                    words.sort_unstable();
                }
                (_, other) => all.push(other),
            }
        }
        if all.len() == 1 { all.remove(0) } else { Pattern::Choice(all) }
    }

    fn sequence(&mut self) -> Pattern {
        let mut all = Vec::new();
        while let Some(first) = self.symbols.next_if(|symbol| !["|", ")"].contains(symbol)) {
            all.push(self.repeated(first));
        }
        if all.len() == 1 { all.remove(0) } else { Pattern::Sequence(all) }
    }

    fn repeated(&mut self, first: &'static str) -> Pattern {
        let mut pattern = self.single(first);
        while let Some(suffix) = self.symbols.next_if(|s| ["?", "*", "+", "..."].contains(s)) {
            let then = |more| Pattern::Sequence(vec![pattern.clone(), Pattern::Repeated(more)]);
            pattern = match suffix {
                "?" => Pattern::Optional(pattern.into()),
                "*" => Pattern::Repeated(pattern.into()),
                "+" => then(pattern.clone().into()),
                _ => then(Pattern::Sequence(vec![self.single("','"), pattern.clone()]).into()),
            };
        }
        pattern
    }

    fn single(&mut self, symbol: &'static str) -> Pattern {
        match symbol {
            "(" => {
                let group = self.choice();
                assert_eq!(self.symbols.next(), Some(")"));
                group
            }
            "&" | "!" => {
                let first = self.symbols.next().expect("a pattern follows");
                Pattern::Ahead(self.single(first).into(), symbol == "&")
            }
            "TABLE" => Pattern::Terminal(Terminal::Table),
            "NAME" => Pattern::Terminal(Terminal::Name),
            "COLUMN" => Pattern::Terminal(Terminal::Column),
            "FUNCTION" => Pattern::Terminal(Terminal::Function),
            "OPERAND" => Pattern::Terminal(Terminal::Operand),
            "VALUE" => Pattern::Terminal(Terminal::Value),
            "ANY" => Pattern::Terminal(Terminal::Any),
            "VALUE_PLACE" => Pattern::Terminal(Terminal::ValuePlace),
            "HAS_TABLE" => Pattern::Terminal(Terminal::HasTable),
            "END" => Pattern::Terminal(Terminal::End),
            rule if rule.starts_with('<') => {
                Pattern::Rule(self.names.iter().position(|name| *name == rule).expect(rule))
            }
            word => {
                let (text, next) = (word.trim_matches('\'').as_bytes(), Word(self.words.len()));
                Pattern::Words(vec![*self.words.entry(text).or_insert(next)])
            }
        }
    }
}
