//! Keeps a file from using up a running target's memory. The parser builds the whole document before
//! it looks at any key, and takes a kilobyte for each table, which two bytes of text can ask for.

use std::ops::Range;

use toml_parser::Source;
use toml_parser::lexer::TokenKind;

/// Each is half as much again as the most volumes and tenants need, with every key.
const MAX_TOKENS: usize = 3_000_000;
const MAX_NESTINGS: usize = 300_000;

/// Twice the longest path. A message quotes a word that is wrong.
const MAX_WORD_BYTES: usize = 8192;

/// Fails with the place at which a limit is passed, and the limit.
pub fn check(text: &str) -> Result<(), (Range<usize>, String)> {
    use TokenKind::{Comment, Dot, LeftCurlyBracket, LeftSquareBracket};

    let mut nestings = 0;
    for (tokens, token) in (1..).zip(Source::new(text).lex()) {
        let (kind, span) = (token.kind(), token.span());
        nestings += usize::from(matches!(kind, Dot | LeftCurlyBracket | LeftSquareBracket));
        let why = if nestings > MAX_NESTINGS {
            format!("a file has at most {MAX_NESTINGS} tables, lists and dotted keys")
        } else if tokens > MAX_TOKENS {
            format!("a file has at most {MAX_TOKENS} words, spaces and signs")
        } else if span.len() > MAX_WORD_BYTES && kind != Comment {
            format!("a key or a value has at most {MAX_WORD_BYTES} bytes; is a quote missing?")
        } else {
            continue;
        };
        return Err((span.start()..span.end(), why));
    }
    Ok(())
}
