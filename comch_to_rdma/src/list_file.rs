//! A file with one item on each line, and comments.

use std::path::Path;

use zcstore_cli::{Usage, read_text};
use zcstore_transport::link::Key;

const MAX_BYTES: u64 = 16 << 20;

/// Twice the longest path. A message quotes a line that is wrong.
const MAX_LINE_BYTES: usize = 8192;

/// At least one `kind` of item, and no more than one beyond `most`. `parse` gets each line's number.
pub fn read<T>(
    path: &Path,
    kind: &str,
    most: usize,
    parse: impl Fn(usize, &str) -> Result<T, String>,
) -> Result<Vec<T>, Usage> {
    let blame = |why: String| Usage::new(format!("{}: {why}", path.display()));
    let text = read_text(path, MAX_BYTES).map_err(|error| blame(format!("{error:#}")))?;
    let lines = (1..)
        .zip(text.lines().map(|line| without_flag(without_comment(line), kind)))
        .filter(|(_, line)| !line.is_empty());
    let parse = |(number, line)| {
        let item = check_line(line).and_then(|()| parse(number, line));
        item.map_err(|why| blame(format!("line {number}: {why}")))
    };
    let items: Vec<_> = lines.take(most + 1).map(parse).collect::<Result<_, _>>()?;
    if items.is_empty() { Err(blame(format!("it names no {kind}"))) } else { Ok(items) }
}

fn check_line(line: &str) -> Result<(), String> {
    if line.len() > MAX_LINE_BYTES {
        Err(format!("a line has at most {MAX_LINE_BYTES} bytes"))
    } else if line.starts_with(Key::PREFIX) {
        // Taken for an item, it would be shown to other users.
        Err("this is a key; give its file as --psk-file".into())
    } else if line.split_whitespace().any(|word| word.starts_with(';') || word.starts_with("//")) {
        Err("a comment starts with '#', and options are separated by commas".into())
    } else {
        Ok(())
    }
}

/// As in a shell, a `#` starts a comment only where it starts a word.
fn without_comment(line: &str) -> &str {
    let starts_word = |&at: &usize| at == 0 || line[..at].ends_with(char::is_whitespace);
    let comment = line.match_indices('#').map(|(at, _)| at).find(starts_word);
    line[..comment.unwrap_or(line.len())].trim()
}

/// A line may have been copied from a command, with its flag.
fn without_flag<'a>(line: &'a str, kind: &str) -> &'a str {
    let rest = line
        .strip_prefix("--")
        .and_then(|flag| flag.strip_prefix(kind)?.strip_prefix([' ', '\t', '=']));
    rest.map_or(line, |value| value.trim_end_matches('\\').trim())
}

/// Without the quotes that are around all of it, if there are any.
pub fn unquoted(text: &str) -> &str {
    let inside = |quote| {
        text.strip_prefix(quote)?.strip_suffix(quote).filter(|inside| !inside.contains(quote))
    };
    inside('"').or_else(|| inside('\'')).unwrap_or(text)
}
