//! Tells every target who has a pool's image open, so that none of them destroys it.
//!
//! A target writes a key for its login, and watches the image. Ceph ends the watch of a login that has
//! died, and its key then counts for nothing.

use std::sync::Arc;

use zcstore_protocol::control::Cause;
use zcstore_rbd::{Client, Error, Image, ImageName};

use crate::custody::Problem;

/// The login's address follows.
const USER: &str = "zcstore.user.";
const VERSION: &str = "zcstore-user-1";
/// In place of a snapshot's name, for the image itself.
const ITSELF: &str = "-";

/// Dropping it may wait for the cluster.
pub struct Presence {
    /// Even for a snapshot, whose own handles watch nothing.
    watched: Image,
    addresses: Vec<String>,
}

impl Presence {
    /// There is none for a login that may only read.
    pub fn announce(client: &Arc<Client>, user: &str) -> Result<Option<Self>, Error> {
        let name = client.name();
        let watched = Image::open_for_reading(
            &client.sibling(ImageName { snapshot: None, ..name.clone() })?,
        )?;
        if !watched.is_watched() {
            return Ok(None);
        }
        let (header, addresses) = (watched.header()?, client.addresses()?);
        // In this order, since a login watches before it writes its key.
        let (listed, watchers) = (header.metadata_under(USER)?, watched.watchers()?);
        for (gone, _) in listed.iter().filter(|(address, _)| !watchers.contains(address)) {
            header.remove_metadata(&format!("{USER}{gone}"))?;
        }
        let line = format!("{VERSION} {} {user}\n", name.snapshot.as_deref().unwrap_or(ITSELF));
        for address in &addresses {
            header.set_metadata(&format!("{USER}{address}"), &line)?;
        }
        Ok(Some(Self { watched, addresses }))
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        for address in &self.addresses {
            // The end of the watch says the same.
            let _ = self
                .watched
                .header()
                .and_then(|header| header.remove_metadata(&format!("{USER}{address}")));
        }
    }
}

/// Whose use of an image is in the way.
#[derive(Clone, Copy)]
pub enum Among {
    /// Only that of targets.
    Targets,
    /// Also that of Ceph's other clients, which do not say what they have open.
    Anybody,
}

/// Fails if another login has this snapshot open, or with `None`, the image itself.
pub fn check_unused(image: &Image, snapshot: Option<&str>, among: Among) -> Result<(), Problem> {
    let (own, listed) = (image.client().addresses()?, image.header()?.metadata_under(USER)?);
    for watcher in image.watchers()?.into_iter().filter(|watcher| !own.contains(watcher)) {
        let line = listed
            .iter()
            .find(|(address, _)| *address == watcher)
            .map(|(_, line)| String::from_utf8_lossy(line));
        let fields =
            line.as_ref().and_then(|line| line.strip_prefix(VERSION)?.trim().split_once(' '));
        let who = match (fields, among) {
            (Some((opened, user)), _) if opened == snapshot.unwrap_or(ITSELF) => {
                format!("{user} has it open, through the target at {watcher}")
            }
            (None, Among::Anybody) => format!("Ceph's client at {watcher} has it open"),
            _ => continue,
        };
        return Err(Problem::new(
            Cause::Claimed,
            format!("{who}; stop that, or wait half a minute if it has died"),
        ));
    }
    Ok(())
}
