//! Which images a pool has, and under which names.
//!
//! The pool's directory is the truth. librbd opens an image through a second record of its name, the
//! *link*, and its own rename changes the two in three steps. Here a rename is the directory's one
//! step, and whoever finds a link wrong repairs it.

use std::ffi::CStr;
use std::io::ErrorKind;

use serde_json::json;

use crate::client::Client;
use crate::encoding::{Decoder, counted};
use crate::error::Error;

const DIRECTORY: &str = "rbd_directory";
const LIST: &str = "list the pool's images";
const PAGE: u64 = 1024;
/// Why an image is in the trash while librbd removes it.
const BEING_REMOVED: u8 = 3;

pub(crate) fn link_of(name: &str) -> String {
    format!("rbd_id.{name}")
}

impl Client {
    /// The name and the id of each image whose name starts with `prefix`, in order.
    pub fn images(&self, prefix: &str) -> Result<Vec<(String, String)>, Error> {
        self.list(DIRECTORY, c"dir_list", prefix, |value| value.text())
    }

    /// The names of the images whose removal was cut short, or is still going on.
    pub fn half_removed_images(&self) -> Result<Vec<String>, Error> {
        let decode = |value: &mut Decoder<'_>| {
            let mut fields = value.versioned()?;
            Some((fields.take(1)?[0], fields.text()?))
        };
        let trash = self.list("rbd_trash", c"trash_list", "", decode)?.into_iter();
        Ok(trash.filter_map(|(_, (why, name))| (why == BEING_REMOVED).then_some(name)).collect())
    }

    fn list<T>(
        &self,
        object: &str,
        method: &CStr,
        prefix: &str,
        decode: impl Fn(&mut Decoder<'_>) -> Option<T>,
    ) -> Result<Vec<(String, T)>, Error> {
        let mut found: Vec<(String, T)> = Vec::new();
        loop {
            let last = found.last().map_or(prefix, |(key, _)| key);
            let input = [counted(last), PAGE.to_le_bytes().into()].concat();
            let page = match self.call(object, method, &input, LIST) {
                Err(error) if error.is(ErrorKind::NotFound) => return Ok(found),
                page => page?,
            };
            let mut page = Decoder(&page);
            let count = page.number().ok_or(Error::garbled(LIST))?;
            for _ in 0..count {
                let (key, value) =
                    page.text().zip(decode(&mut page)).ok_or(Error::garbled(LIST))?;
                if !key.starts_with(prefix) {
                    return Ok(found);
                }
                found.push((key, value));
            }
            if u64::from(count) < PAGE {
                return Ok(found);
            }
        }
    }

    /// The id of the image that has this name, which librbd can open from now on.
    pub fn look_up(&self, name: &str) -> Result<Option<String>, Error> {
        let id = self.find(DIRECTORY, c"dir_get_id", &counted(name))?;
        let id = id.map(|id| Decoder(&id).text().ok_or(Error::garbled(LIST))).transpose()?;
        if let Some(id) = &id
            && self.linked_id(name).ok().flatten().as_ref() != Some(id)
        {
            self.write_object(&link_of(name), &counted(id))?;
        }
        Ok(id)
    }

    pub(crate) fn linked_id(&self, name: &str) -> Result<Option<String>, Error> {
        Ok(self.find(&link_of(name), c"get_id", &[])?.and_then(|id| Decoder(&id).text()))
    }

    /// Renames the image with this id, unless the new name is taken. The old name keeps its link.
    pub fn rename(&self, id: &str, from: &str, to: &str) -> Result<bool, Error> {
        let input = [from, to, id].map(counted).concat();
        match self.call(DIRECTORY, c"dir_rename_image", &input, "rename the image") {
            Err(error) if error.is(ErrorKind::AlreadyExists) => Ok(false),
            renamed => renamed.and_then(|_| self.look_up(to)).map(|_| true),
        }
    }

    /// Removes a name's link, unless an image has that name.
    pub fn forget_name(&self, name: &str) -> Result<(), Error> {
        if self.look_up(name)?.is_none() {
            self.unlink(name)?;
            // Another client may have given an image the name in between.
            self.look_up(name)?;
        }
        Ok(())
    }

    /// How many bytes the pool holds, and how many more it can take.
    pub fn space(&self) -> Result<(u64, u64), Error> {
        const ACTION: &str = "tell the pool's free space";
        let command = json!({ "prefix": "df", "detail": "detail", "format": "json" });
        let usage = self.command(&command, ACTION)?;
        // Such a pool keeps only the headers itself.
        let data_pool = self.data_pool_name()?.unwrap_or(self.name.pool.clone());
        let mut pools = usage["pools"].as_array().into_iter().flatten();
        let figures = pools.find(|pool| pool["name"] == data_pool).map(|pool| &pool["stats"]);
        let figure =
            |name| figures.and_then(|all| all[name].as_u64()).ok_or(Error::garbled(ACTION));
        let (stored, free) = (figure("stored")?, figure("max_avail")?);
        let quota = figure("quota_bytes").ok().filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        Ok((stored, free.min(quota.saturating_sub(stored))))
    }

    /// Where new images keep their data, if `rbd config pool set` or the configuration says.
    fn data_pool_name(&self) -> Result<Option<String>, Error> {
        let key = counted("conf_rbd_default_data_pool");
        let own =
            self.find("rbd_info", c"metadata_get", &key)?.and_then(|name| Decoder(&name).text());
        Ok(own.or(Some(self.setting(c"rbd_default_data_pool"))).filter(|name| !name.is_empty()))
    }
}
