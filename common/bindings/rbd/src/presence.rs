//! Whether an open image is still there, and what has become of one that is not.
//!
//! These ask an OSD, since librbd learns of a change late or never. Ceph takes an image out of its
//! pool's directory, and moves a snapshot to the trash, before it destroys any of their data. So a read
//! that ended before such a check passed has returned the right bytes.

use std::ffi::CStr;
use std::io::ErrorKind;

use crate::client::Client;
use crate::encoding::{Decoder, counted};
use crate::error::Error;
use crate::header::NO_SNAPSHOT;
use crate::image::Image;

const FIND: &str = "tell whether the image is still there";

impl Image {
    /// Fails if it has been deleted or moved to the trash. It may have another name by now.
    pub fn check_presence(&self) -> Result<(), Error> {
        match self.snapshot_id()? {
            NO_SNAPSHOT => self.client.present_name(&self.id()?).map(drop),
            snapshot => self.present_snapshot_name(snapshot).map(drop),
        }
    }

    /// Fails unless opening it again would give the same image or snapshot.
    pub fn check_name(&self) -> Result<(), Error> {
        self.client.check_name(&self.id()?)?;
        let Some(opened) = &self.client.name.snapshot else { return Ok(()) };
        let name = self.present_snapshot_name(self.snapshot_id()?)?;
        if name == *opened { Ok(()) } else { Err(renamed("snapshot", &name)) }
    }

    /// Its size as the cluster has it, even if this handle is not watched.
    pub fn present_bytes(&self) -> Result<u64, Error> {
        self.header()?.bytes()
    }

    fn present_snapshot_name(&self, id: u64) -> Result<String, Error> {
        let snapshot = self.header()?.snapshot(id)?.filter(|snapshot| snapshot.is_users);
        snapshot
            .map(|snapshot| snapshot.name)
            .ok_or(Error::Changed("the snapshot has been deleted".into()))
    }
}

impl Client {
    /// Fails unless the image with this id still has the client's name, and says what has become of it.
    pub fn check_name(&self, id: &str) -> Result<(), Error> {
        let name = self.present_name(id)?;
        if name == self.name.image { Ok(()) } else { Err(renamed("image", &name)) }
    }

    /// Why librbd has not found the image.
    pub(crate) fn explain_absence(&self) -> Error {
        let name = self.name.to_string();
        match self.linked_id(&self.name.image) {
            Ok(Some(_)) if self.name.snapshot.is_some() => Error::NoSnapshot(name),
            Ok(Some(_)) => Error::Unfit(format!(
                "Ceph lists the image {name}, but lacks its header or its parent; see `rbd info {name}`"
            )),
            _ => Error::NoImage(name),
        }
    }

    fn present_name(&self, id: &str) -> Result<String, Error> {
        if let Some(name) = self.find("rbd_directory", c"dir_get_name", &counted(id))? {
            let name = Decoder(&name).counted().ok_or(Error::garbled(FIND))?;
            return Ok(String::from_utf8_lossy(name).into());
        }
        Err(Error::Changed(match self.find("rbd_trash", c"trash_get", &counted(id))? {
            Some(_) => format!(
                "the image has been moved to the trash or is being migrated; `rbd trash ls --all` \
                 shows it as {id}"
            ),
            None => "the image has been deleted".into(),
        }))
    }

    pub(crate) fn find(
        &self,
        object: &str,
        method: &CStr,
        input: &[u8],
    ) -> Result<Option<Vec<u8>>, Error> {
        match self.call(object, method, input, FIND) {
            Err(error) if error.is(ErrorKind::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }
}

fn renamed(what: &str, name: &str) -> Error {
    Error::Unfit(format!(
        "the {what} has been renamed to '{name}'; rename it back, or stop its clients and give the \
         target the name of the one that it is to serve"
    ))
}
