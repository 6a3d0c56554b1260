//! The processes of those peers that are this program itself.

use anyhow::Result;

use super::{CHILD_VARIABLE, bare_tcp, ring_chain};
use crate::load::Kind;

/// Plays the part that this process was started for, if any.
pub fn run_if_child() -> Option<Result<()>> {
    let role = std::env::var(CHILD_VARIABLE).ok()?;
    let play = || {
        let words: Vec<_> = role.split(' ').collect();
        zcstore_os::host::pin_thread(words[0].parse()?)?;
        match words[1..] {
            ["chain-relay"] => ring_chain::relay(),
            ["chain-target", capacity] => ring_chain::target(capacity.parse()?),
            ["tcp-server", kind, batch, bytes, capacity] => {
                let kind = if kind == Kind::Read.name() { Kind::Read } else { Kind::Write };
                bare_tcp::serve(kind, batch.parse()?, bytes.parse()?, capacity.parse()?)
            }
            _ => anyhow::bail!("unknown part {role}"),
        }
    };
    Some(play())
}
