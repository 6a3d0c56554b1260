//! What a reload would do besides changing settings, and whether that takes `--force`.

use std::collections::BTreeMap;
use std::fmt::Display;

/// How many connections a refusal names for one reason.
const MAX_NAMED: usize = 10;

/// What a server foresees of a reload.
#[derive(Debug, Default)]
pub struct Consequences {
    /// A line for each connection that it ends.
    pub ended: Vec<String>,
    /// Those of them that the edit does not plainly ask for, by their reason.
    casualties: BTreeMap<String, Vec<String>>,
    harms: Vec<String>,
}

impl Consequences {
    /// It ends a connection. That `is_meant` if the edit plainly takes the client's access away.
    pub fn end(&mut self, connection: impl Display, why: impl Display, is_meant: bool) {
        self.ended.push(format!("{connection}: ended, since {why}"));
        if !is_meant {
            self.casualties.entry(why.to_string()).or_default().push(connection.to_string());
        }
    }

    /// It would do this, which takes `--force`.
    pub fn harm(&mut self, what: String) {
        self.harms.push(what);
    }

    /// Why the reload is refused, if it is.
    pub fn refusal(&self, force: bool) -> Option<String> {
        let ending = |(why, connections): (&String, &Vec<String>)| {
            let mut named = connections[..connections.len().min(MAX_NAMED)].join(" and ");
            if connections.len() > MAX_NAMED {
                named += &format!(" and {} more", connections.len() - MAX_NAMED);
            }
            format!("end {named}, because afterwards {why}")
        };
        let harms: Vec<_> = self.casualties.iter().map(ending).chain(self.harms.clone()).collect();
        (!force && !harms.is_empty()).then(|| {
            format!(
                "the reload would {}. If you mean that, use `zcstore admin reload --force`",
                harms.join(". It would ")
            )
        })
    }
}
