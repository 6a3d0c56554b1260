//! A configuration in words, from which a reload tells what it has changed.

use std::collections::BTreeMap;
use std::fmt::Display;

/// The settings of each item, such as a volume or a tenant.
#[derive(Debug, Default)]
pub struct Description(BTreeMap<String, Settings>);

type Settings = BTreeMap<String, String>;

impl Description {
    /// Adds a setting, and its item if that is new.
    pub fn set(&mut self, item: &str, setting: impl Display, value: impl Display) {
        self.0.entry(item.into()).or_default().insert(setting.to_string(), value.to_string());
    }

    /// A line for each difference from `old`.
    pub fn changes_since(&self, old: &Self) -> Vec<String> {
        let removed = old.0.keys().filter(|item| !self.0.contains_key(*item));
        let mut lines: Vec<_> = removed.map(|item| format!("{item}: removed")).collect();
        for (item, settings) in &self.0 {
            let Some(before) = old.0.get(item) else {
                let settings: Vec<_> =
                    settings.iter().map(|(name, value)| format!("{name} = {value}")).collect();
                lines.push(format!("{item}: added, with {}", settings.join(", ")));
                continue;
            };
            let removed = before.keys().filter(|name| !settings.contains_key(*name));
            lines.extend(removed.map(|name| format!("{item}: removed {name}")));
            lines.extend(settings.iter().filter_map(|(name, value)| match before.get(name) {
                None => Some(format!("{item}: added {name} = {value}")),
                Some(was) => {
                    (was != value).then(|| format!("{item}: changed {name} from {was} to {value}"))
                }
            }));
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(settings: &[(&str, &str, u32)]) -> Description {
        let mut description = Description::default();
        settings.iter().for_each(|(item, setting, value)| description.set(item, setting, value));
        description
    }

    #[test]
    fn each_difference_has_a_line_and_nothing_else_has() {
        let old = describe(&[("a", "x", 1), ("b", "x", 1), ("b", "y", 1), ("b", "same", 1)]);
        let new = describe(&[
            ("b", "y", 2),
            ("b", "z", 3),
            ("b", "same", 1),
            ("c", "x", 1),
            ("c", "y", 2),
        ]);
        let lines = [
            "a: removed",
            "b: removed x",
            "b: changed y from 1 to 2",
            "b: added z = 3",
            "c: added, with x = 1, y = 2",
        ];
        assert_eq!(new.changes_since(&old), lines);
        assert!(new.changes_since(&new).is_empty());
    }
}
