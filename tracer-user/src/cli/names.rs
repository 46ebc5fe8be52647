//! Flags that take a name or a list, as people type them.

use std::ffi::OsStr;
use std::marker::PhantomData;

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::{Arg, Command, Error, ValueEnum};

/// The entries of a list, with commas, semicolons or spaces between them.
pub fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| ",;".contains(c) || c.is_whitespace()).filter(|entry| !entry.is_empty())
}

/// Takes a name in any case, with `_` or a space for `-`, and with the dot of an extension.
#[derive(Clone)]
pub struct Name<T>(PhantomData<T>);

pub fn name<T>() -> Name<T> {
    Name(PhantomData)
}

impl<T: ValueEnum + Send + Sync + 'static> TypedValueParser for Name<T> {
    type Value = T;

    fn parse_ref(&self, command: &Command, arg: Option<&Arg>, typed: &OsStr) -> Result<T, Error> {
        let lower = typed.to_string_lossy().to_lowercase().replace('_', " ");
        let words: Vec<_> = lower.split_whitespace().collect();
        match T::from_str(words.join("-").trim_start_matches('.'), false) {
            Ok(value) => Ok(value),
            // Its error quotes what was typed, and lists the names.
            Err(_) => EnumValueParser::new().parse_ref(command, arg, typed),
        }
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(T::value_variants().iter().filter_map(T::to_possible_value)))
    }
}

/// Takes a list of one or more such names.
#[derive(Clone)]
pub struct Names<T>(Name<T>);

pub fn list<T>() -> Names<T> {
    Names(name())
}

impl<T: ValueEnum + Send + Sync + 'static> TypedValueParser for Names<T> {
    type Value = Vec<T>;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        typed: &OsStr,
    ) -> Result<Vec<T>, Error> {
        let (text, parse) = (typed.to_string_lossy(), |one| self.0.parse_ref(command, arg, one));
        match entries(&text).next() {
            Some(_) => entries(&text).map(|entry| parse(entry.as_ref())).collect(),
            None => parse(typed).map(|one| vec![one]),
        }
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}
