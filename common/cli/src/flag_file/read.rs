//! NVIDIA's JSON layout: one object of sections, each an object of long flag names and values.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use jsonc_parser::ast::Value as Json;
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};

const GENERAL: &str = "doca_general_flags";
const PROGRAM: &str = "doca_program_flags";

/// Far more than any list of flags needs, and it stops a wrong path such as a disk's.
const MAX_BYTES: u64 = 1 << 20;

/// What a key is set to.
pub enum Value {
    Switch(bool),
    /// One for each time that the flag is given.
    Words(Vec<String>),
}

/// The keys of both sections, in the file's order.
pub fn entries(path: &Path) -> anyhow::Result<Vec<(String, Value)>> {
    let text = text(path)?;
    let parsed = parse_to_ast(&text, &CollectOptions::default(), &ParseOptions::default());
    let Some(Json::Object(root)) = parsed.context("it is not valid JSON")?.value else {
        bail!("expected one object, such as {{\"{PROGRAM}\": {{\"cpu\": [0, 1]}}}}");
    };
    let mut entries = Vec::new();
    for section in root.properties {
        let name = section.name.as_str();
        ensure!(
            [GENERAL, PROGRAM].contains(&name),
            "unknown key '{name}'; flags belong inside '{GENERAL}' or '{PROGRAM}'"
        );
        let Json::Object(flags) = section.value else {
            bail!("'{name}' must be an object of flags and their values");
        };
        for flag in flags.properties {
            let key = flag.name.as_str();
            let value = value(&flag.value).with_context(|| {
                format!("'{key}' must be a string, a number, an array of those, true or false")
            })?;
            entries.push((key.into(), value));
        }
    }
    Ok(entries)
}

fn value(json: &Json) -> Option<Value> {
    let word = |json: &Json| match json {
        Json::StringLit(text) => Some(text.value.to_string()),
        Json::NumberLit(number) => Some(without_point(number.value).into()),
        _ => None,
    };
    Some(match json {
        Json::BooleanLit(switch) => Value::Switch(switch.value),
        Json::Array(array) => Value::Words(array.elements.iter().map(word).collect::<Option<_>>()?),
        single => Value::Words(vec![word(single)?]),
    })
}

/// Some JSON writers spell 64 as 64.0.
fn without_point(number: &str) -> &str {
    match number.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole,
        _ => number,
    }
}

fn text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .context("cannot read it")?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than the {MAX_BYTES} bytes allowed");

    // Windows PowerShell writes UTF-16 unless told otherwise.
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, []) = bytes.as_chunks() else { return None };
        char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect()
    };
    let text = match bytes.as_slice() {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    };
    let text = text.filter(|text| !text.contains('\0'));
    // A lone carriage return would not end a comment.
    Ok(text
        .context("it is not UTF-8 text; save it as that")?
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}
