//! The names of volumes and tenants, and the place in the file that each stands for.

use std::collections::BTreeMap;

use toml::Spanned;
use zcstore_protocol::limits::MAX_TENANTS;

use super::syntax::Mistake;

const MAX_NAME_BYTES: usize = 99;

pub fn index_names<'a>(
    names: impl Iterator<Item = &'a Spanned<String>>,
    kind: &str,
) -> Result<BTreeMap<String, usize>, Mistake> {
    let mut places = BTreeMap::new();
    for (place, name) in names.enumerate() {
        let why = match name.get_ref() {
            _ if place == MAX_TENANTS => format!("there can be at most {MAX_TENANTS} {kind}s"),
            text if !(1..=MAX_NAME_BYTES).contains(&text.len()) => {
                format!("a name has 1 to {MAX_NAME_BYTES} bytes")
            }
            text if text.contains(char::is_control) => "a name has no control characters".into(),
            text if places.insert(text.clone(), place).is_some() => {
                format!("there is another {kind} '{text}'")
            }
            _ => continue,
        };
        return Err(Mistake::new(name, "name", why));
    }
    Ok(places)
}

pub fn find(
    places: &BTreeMap<String, usize>,
    name: &Spanned<String>,
    key: &str,
) -> Result<usize, Mistake> {
    let table = if key.ends_with("pools") { "pool" } else { "volume" };
    let hint = if key.ends_with("volumes") { "; a pool goes in `pools`" } else { "" };
    let unknown = || {
        Mistake::new(
            name,
            key,
            format_args!("there is no [[{table}]] named '{}'{hint}", name.get_ref().escape_debug()),
        )
    };
    places.get(name.get_ref()).copied().ok_or_else(unknown)
}
