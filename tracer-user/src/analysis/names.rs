//! Names that are too long to read.

use std::borrow::Cow;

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
