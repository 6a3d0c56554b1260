//! An image's metadata, as `rbd image-meta` shows it. A change is durable when its call returns.
//!
//! These call the same methods on the image's header as librbd does. librbd's own functions would
//! first take the exclusive lock, and afterwards wait five seconds for any watcher that has died.

use std::io::ErrorKind;

use crate::encoding::{Decoder, counted};
use crate::error::Error;
use crate::header::Header;

const READ: &str = "read the image's metadata";
const WRITE: &str = "write the image's metadata";
/// How many keys one call lists.
const PAGE: u64 = 64;

impl Header {
    /// The value of a key, if the image has it.
    pub fn metadata(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        match self.call(c"metadata_get", &counted(key), READ) {
            Err(error) if error.is(ErrorKind::NotFound) => Ok(None),
            value => Ok(Some(Decoder(&value?).counted().ok_or(Error::garbled(READ))?.into())),
        }
    }

    /// The keys that continue `prefix`, without it, and their values.
    pub fn metadata_under(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let (mut found, mut last) = (Vec::new(), prefix.as_bytes().to_vec());
        loop {
            let input = [counted(&last), PAGE.to_le_bytes().into()].concat();
            let page = self.call(c"metadata_list", &input, READ)?;
            let mut page = Decoder(&page);
            let count = page.number().ok_or(Error::garbled(READ))?;
            for _ in 0..count {
                let (key, value) =
                    page.counted().zip(page.counted()).ok_or(Error::garbled(READ))?;
                let Some(rest) = key.strip_prefix(prefix.as_bytes()) else { return Ok(found) };
                found.push((String::from_utf8_lossy(rest).into(), value.into()));
                last = key.into();
            }
            if u64::from(count) < PAGE {
                return Ok(found);
            }
        }
    }

    /// Sets a key.
    pub fn set_metadata(&self, key: &str, value: &str) -> Result<(), Error> {
        let one_pair = [1_u32.to_le_bytes().into(), counted(key), counted(value)].concat();
        self.call(c"metadata_set", &one_pair, WRITE).map(drop)
    }

    /// Removes a key, if the image has it.
    pub fn remove_metadata(&self, key: &str) -> Result<(), Error> {
        match self.call(c"metadata_remove", &counted(key), WRITE) {
            Err(error) if error.is(ErrorKind::NotFound) => Ok(()),
            removed => removed.map(drop),
        }
    }
}
