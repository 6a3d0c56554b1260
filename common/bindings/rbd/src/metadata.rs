//! An image's metadata, as `rbd image-meta` shows it.
//!
//! These call the same methods on the image's header as librbd does. librbd's own functions would
//! first take the exclusive lock, and afterwards wait five seconds for any watcher that has died.

use std::io::ErrorKind;

use crate::{Error, Image};

impl Image {
    /// The value of a key, if the image has it.
    pub fn metadata(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        match self.client.call(
            &self.header()?,
            c"metadata_get",
            &encode(key),
            "read the image's metadata",
        ) {
            Err(error) if error.is(ErrorKind::NotFound) => Ok(None),
            value => Ok(Some(value?.get(size_of::<u32>()..).unwrap_or_default().into())),
        }
    }

    /// Sets a key. It is durable when this returns.
    pub fn set_metadata(&self, key: &str, value: &str) -> Result<(), Error> {
        let one_pair = [1_u32.to_le_bytes().into(), encode(key), encode(value)].concat();
        self.client
            .call(&self.header()?, c"metadata_set", &one_pair, "write the image's metadata")
            .map(drop)
    }

    pub(crate) fn header(&self) -> Result<String, Error> {
        Ok(format!("rbd_header.{}", self.id()?))
    }
}

fn encode(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}
