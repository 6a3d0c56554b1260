//! NVIDIA's JSON layout: one object of sections, each an object of long flag names and values.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use jsonc_parser::ast::Value as Json;
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};
use zcstore_protocol::limits::MAX_TENANTS;

const GENERAL: &str = "doca_general_flags";
const PROGRAM: &str = "doca_program_flags";

/// Far more than any list of flags needs.
const MAX_BYTES: u64 = 1 << 20;

/// No flag is repeated more often than `--tenant`.
const MAX_VALUES: usize = MAX_TENANTS;

/// What a key is set to.
pub enum Value {
    Switch(bool),
    /// One for each time that the flag is given.
    Words(Vec<String>),
}

/// The keys of both sections, in the file's order.
pub fn entries(path: &Path) -> anyhow::Result<Vec<(String, Value)>> {
    let text = crate::read_text(path, MAX_BYTES)?;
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
            ensure!(
                !matches!(&value, Value::Words(words) if words.len() > MAX_VALUES),
                "'{key}' has more than the {MAX_VALUES} values allowed"
            );
            entries.push((key.into(), value));
        }
    }
    Ok(entries)
}

fn value(json: &Json) -> Option<Value> {
    let word = |json: &Json| match json {
        Json::StringLit(text) => Some(text.value.to_string()),
        Json::NumberLit(number) => Some(plain_number(number.value)),
        _ => None,
    };
    Some(match json {
        Json::BooleanLit(switch) => Value::Switch(switch.value),
        Json::Array(array) => Value::Words(array.elements.iter().map(word).collect::<Option<_>>()?),
        single => Value::Words(vec![word(single)?]),
    })
}

/// Some JSON writers spell 64 as 64.0, and 100000 as 1e5.
fn plain_number(number: &str) -> String {
    match (number.parse::<f64>(), number.split_once('.')) {
        (Ok(value), _) if number.contains(['e', 'E']) => value.to_string(),
        (_, Some((whole, fraction))) if fraction.bytes().all(|digit| digit == b'0') => whole.into(),
        _ => number.into(),
    }
}
