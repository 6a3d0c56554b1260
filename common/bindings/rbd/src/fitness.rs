//! The features and settings with which an image must not be read, or must not be written.

use std::ffi::c_int;

use crate::client::FORCED_SETTINGS;
use crate::error::Error;
use crate::header::feature;
use crate::image::Image;
use crate::library::{ConfigOption, MirrorInfo, text};

/// More settings than librbd has.
const MAX_SETTINGS: usize = 1024;
const MIRROR_ENABLED: c_int = 1;

impl Image {
    /// Fails if a feature or an `rbd config` setting would give stale reads, or break fencing or
    /// durability.
    pub fn check_settings(&self) -> Result<(), Error> {
        let image = &self.client.name;
        if image.snapshot.is_none() && self.has(feature::DIRTY_CACHE)? {
            return Err(Error::Unfit(format!(
                "the image's newest data is in another client's persistent write-back cache; stop \
                 that client, or run `rbd persistent-cache flush {image}` on its machine"
            )));
        }
        let is_overridden = |(name, value): &(String, String)| {
            FORCED_SETTINGS.iter().any(|forced| forced.0 == name && forced.1 != value)
        };
        let Some((name, value)) = self.settings()?.into_iter().find(is_overridden) else {
            return Ok(());
        };
        Err(Error::Unfit(format!(
            "the image or its pool sets {name} to {value}, which is not safe; undo that with `rbd \
             config image remove` or `rbd config pool remove`"
        )))
    }

    /// Fails unless it can have writers. It must have been opened by [`Self::open_for_reading`].
    pub fn check_writable(&self) -> Result<(), Error> {
        let image = &self.client.name;
        let why = if image.snapshot.is_some() {
            "it is a snapshot".into()
        } else if self.is_mirrors_copy()? {
            format!(
                "it is a mirror's copy; `rbd mirror image promote {image}` makes it the primary"
            )
        } else if self.has(feature::JOURNALING)? {
            format!(
                "it has a journal; stop its readers, and run `rbd feature disable {image} journaling`"
            )
        } else if !self.is_watched() {
            let user = &self.client.user;
            format!(
                "Ceph lets client.{user} only read it; stop its readers, and allow `profile rbd`"
            )
        } else if !self.has_lock()? {
            format!("no writer could be fenced; run `rbd feature enable {image} exclusive-lock`")
        } else if self.locker()?.is_some_and(|locker| locker.is_manual) {
            format!("it has a lock of `rbd lock add`; see `rbd lock ls {image}`, and `rbd lock rm`")
        } else {
            match self.data_pool()?.map_or(Ok(()), |pool| pool.check_writable()) {
                Err(refusal @ Error::NotAllowed { .. }) => refusal.to_string(),
                checked => return checked,
            }
        };
        Err(Error::OnlyReadable(why))
    }

    fn is_mirrors_copy(&self) -> Result<bool, Error> {
        const ACTION: &str = "tell whether the image is mirrored";
        let mut mirror = MirrorInfo::EMPTY;
        // SAFETY: it fills in a structure of this size, whose text is freed and not used.
        unsafe {
            let api = self.client.api;
            let result =
                (api.rbd_mirror_image_get_info)(self.handle, &mut mirror, size_of::<MirrorInfo>());
            self.client.check(result, ACTION)?;
            (api.rbd_mirror_image_get_info_cleanup)(&mut mirror);
        }
        Ok(mirror.state == MIRROR_ENABLED && !mirror.is_primary)
    }

    fn settings(&self) -> Result<Vec<(String, String)>, Error> {
        let (api, mut options, mut count) =
            (self.client.api, vec![ConfigOption::EMPTY; MAX_SETTINGS], MAX_SETTINGS as c_int);
        // SAFETY: it fills in no more options than the count.
        let listed =
            unsafe { (api.rbd_config_image_list)(self.handle, options.as_mut_ptr(), &mut count) };
        self.client.check(listed, "list the image's settings")?;
        // SAFETY: that many now have two C strings each, which are copied before they are freed.
        unsafe {
            let setting = |option: &ConfigOption| (text(option.name), text(option.value));
            let settings = options[..count as usize].iter().map(setting).collect();
            (api.rbd_config_image_list_cleanup)(options.as_mut_ptr(), count);
            Ok(settings)
        }
    }
}
