//! What zcstore keeps in an image's metadata. `docs/fencing.md` has the formats.
//!
//! A clone or a copy inherits that metadata, so each record names the volume that it is for. Each
//! eviction, path and holder has a key of its own, so that no target overwrites another's.

use zcstore_protocol::control::{Cause, ClientId};
use zcstore_rbd::{Error, Header, Image};

use super::identity::{image_id, volume_id};
use crate::claim::{ClaimRecord, StoredClaim};
use crate::custody::{Problem, Records};
use crate::paths::{HostPath, PathId};
use crate::pool::Label;
use crate::{evictions, paths};

const CLAIM: &str = "zcstore.claim";
const LABEL: &str = "zcstore.label";
/// The client's id follows.
const EVICTED: &str = "zcstore.evicted.";
/// The host's id and the path's follow.
const PATH: &str = "zcstore.path.";
/// The image's id and the login's address follow. They are in the key, so that a holder of any later
/// version is still shut out.
const HOLDER: &str = "zcstore.holder.";
/// It is there while no target has had the lock since one left a plain disk in the image.
const PLAIN: &str = "zcstore.plain";

/// How far a login on the list has come.
#[derive(Clone, Copy)]
pub enum Stage {
    /// The claim may still be that of the holder before it.
    Taking,
    /// The claim is its own.
    Holding,
}

impl Stage {
    fn line(self) -> &'static str {
        match self {
            Self::Taking => "zcstore-holder-1 taking\n",
            Self::Holding => "zcstore-holder-1 holding\n",
        }
    }
}

pub fn read(header: &Header) -> Result<Records, Error> {
    let volume = volume_id(header)?;
    let claim =
        header.metadata(CLAIM)?.map(|line| StoredClaim::parse(&line, volume)).unwrap_or_default();
    // A value that cannot be read keeps out the client in its key.
    let evicted = header.metadata_under(EVICTED)?.into_iter().flat_map(|(client, line)| {
        evictions::parse(&line, volume)
            .unwrap_or_else(|| Vec::from_iter(hex::FromHex::from_hex(client).map(ClientId)))
    });
    // After the claim, so that they include the path of whichever controller has stored that.
    let listed = header.metadata_under(PATH)?.into_iter().map(|(key, line)| {
        let why = format!("its key {PATH}{key} is damaged, or of a later release; remove that");
        paths::parse(&line, volume).ok_or(Problem::new(Cause::Io, why))
    });
    let paths = listed.collect::<Result<Vec<_>, _>>().map(|lists| lists.concat());
    Ok(Records { claim, evictions: Ok(evicted.collect()), paths })
}

pub fn read_label(header: &Header) -> Result<Label, Error> {
    Ok(header.metadata(LABEL)?.and_then(|line| Label::parse(&line)).unwrap_or_default())
}

pub fn store_label(header: &Header, label: &Label) -> Result<(), Error> {
    header.set_metadata(LABEL, &label.to_string())
}

pub fn store_claim(image: &Image, claim: &ClaimRecord) -> Result<(), Error> {
    image.header()?.set_metadata(CLAIM, &claim.to_string())
}

/// Whether zcstore's clients may have written whatever the image starts with. A clone or a copy
/// inherits the answer with the data.
pub fn may_be_clients_format(image: &Image) -> Result<bool, Error> {
    Ok(image.header()?.metadata(CLAIM)?.is_some() && image.header()?.metadata(PLAIN)?.is_none())
}

pub fn mark_plain(image: &Image) -> Result<(), Error> {
    image.header()?.set_metadata(PLAIN, "zcstore-plain-1\n")
}

pub fn unmark_plain(image: &Image) -> Result<(), Error> {
    image.header()?.remove_metadata(PLAIN)
}

pub fn store_eviction(image: &Image, client: ClientId) -> Result<(), Error> {
    let line = evictions::line(&[client], volume_id(&image.header()?)?);
    image.header()?.set_metadata(&format!("{EVICTED}{}", hex::encode(client.0)), &line)
}

pub fn store_path(image: &Image, path: HostPath) -> Result<(), Error> {
    let header = image.header()?;
    header.set_metadata(&path_key(path.host, path.id), &paths::line(&[path], volume_id(&header)?))
}

pub fn remove_path(image: &Image, host: ClientId, id: PathId) -> Result<(), Error> {
    image.header()?.remove_metadata(&path_key(host, id))
}

pub fn readmit(image: &Image, host: ClientId) -> Result<(), Error> {
    let (header, host) = (image.header()?, hex::encode(host.0));
    for (rest, _) in header.metadata_under(&format!("{PATH}{host}"))? {
        header.remove_metadata(&format!("{PATH}{host}{rest}"))?;
    }
    header.remove_metadata(&format!("{EVICTED}{host}"))
}

fn path_key(host: ClientId, PathId(id): PathId) -> String {
    format!("{PATH}{}.{id:08x}", hex::encode(host.0))
}

/// The addresses of the logins that may have had the lock and not let go, other than `own`.
pub fn other_holders(image: &Image, own: &[String]) -> Result<Vec<String>, Error> {
    let listed = image.header()?.metadata_under(&holder_key(image, "")?)?.into_iter();
    Ok(listed.map(|(address, _)| address).filter(|address| !own.contains(address)).collect())
}

/// Whether any login may have the lock.
pub fn has_holders(header: &Header) -> Result<bool, Error> {
    Ok(!header.metadata_under(HOLDER)?.is_empty())
}

/// Those that are at [`Stage::Taking`].
pub fn other_takers(image: &Image, own: &[String]) -> Result<Vec<String>, Error> {
    let mut listed = image.header()?.metadata_under(&holder_key(image, "")?)?;
    listed.retain(|(address, line)| {
        !own.contains(address) && line == Stage::Taking.line().as_bytes()
    });
    Ok(listed.into_iter().map(|(address, _)| address).collect())
}

pub fn enlist(image: &Image, address: &str, stage: Stage) -> Result<(), Error> {
    image.header()?.set_metadata(&holder_key(image, address)?, stage.line())
}

pub fn unlist(image: &Image, address: &str) -> Result<(), Error> {
    image.header()?.remove_metadata(&holder_key(image, address)?)
}

fn holder_key(image: &Image, address: &str) -> Result<String, Error> {
    Ok(format!("{HOLDER}{}.{address}", hex::encode(image_id(&image.header()?)?.0)))
}
