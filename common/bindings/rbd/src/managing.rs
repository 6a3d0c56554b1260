//! Making, changing and removing images and their snapshots.

use std::ffi::{c_int, c_void};
use std::io::ErrorKind;
use std::ptr;

use crate::client::Client;
use crate::directory::link_of;
use crate::error::Error;
use crate::header::feature;
use crate::image::Image;
use crate::library::{Handle, c_text};

/// One of `RBD_IMAGE_OPTION_*`, and its value.
type Setting = (c_int, u64);
/// Layering, exclusive-lock, object-map, fast-diff and deep-flatten.
const FEATURES: Setting = (1, 0b11_1101);
/// Such a clone outlives its snapshot's removal.
const CLONE_FORMAT_2: Setting = (12, 2);

/// Do not ask the watchers to freeze their file systems. No target has any, and one that has died
/// would hold the snapshot up for half a minute.
const SKIP_QUIESCE: u32 = 1;

extern "C" fn go_on(_done: u64, _total: u64, _argument: *mut c_void) -> c_int {
    0
}

impl Client {
    /// Creates its image, with this size.
    pub fn create_image(&self, bytes: u64) -> Result<(), Error> {
        let name = c_text(&self.name.image)?;
        // SAFETY: the pool is open, the name is a C string, and the options are alive.
        self.create(&[FEATURES], |options| unsafe {
            (self.api.rbd_create4)(self.pool, name.as_ptr(), bytes, options)
        })
    }

    /// Creates its image as a clone of the snapshot that `parent` is for.
    pub fn clone_image(&self, parent: &Self) -> Result<(), Error> {
        let snapshot = c_text(parent.name.snapshot.as_deref().unwrap_or_default())?;
        let (image, name) = (c_text(&parent.name.image)?, c_text(&self.name.image)?);
        // SAFETY: both pools are open, the names are C strings, and the options are alive.
        self.create(&[FEATURES, CLONE_FORMAT_2], |options| unsafe {
            (self.api.rbd_clone3)(
                parent.pool,
                image.as_ptr(),
                snapshot.as_ptr(),
                self.pool,
                name.as_ptr(),
                options,
            )
        })
    }

    fn create(
        &self,
        settings: &[Setting],
        create: impl FnOnce(Handle) -> c_int,
    ) -> Result<(), Error> {
        let mut options = ptr::null_mut();
        // SAFETY: the options are made before they are used, and nothing uses them afterwards.
        let result = unsafe {
            (self.api.rbd_image_options_create)(&mut options);
            for &(option, value) in settings {
                (self.api.rbd_image_options_set_uint64)(options, option, value);
            }
            let result = create(options);
            (self.api.rbd_image_options_destroy)(options);
            result
        };
        self.check(result, "create the image").map(drop)
    }

    /// Removes its image, or what is left of that. librbd leaves one that is open or has snapshots.
    pub fn remove_image(&self) -> Result<(), Error> {
        let name = c_text(&self.name.image)?;
        // SAFETY: the pool is open, and the name is a C string.
        let result = unsafe { (self.api.rbd_remove)(self.pool, name.as_ptr()) };
        self.check_found(result, "remove the image").map(drop)
    }

    pub(crate) fn write_object(&self, object: &str, data: &[u8]) -> Result<(), Error> {
        let object = c_text(object)?;
        // SAFETY: the name is a C string, and the data has the length that is given.
        let result = unsafe {
            (self.api.rados_write_full)(self.pool, object.as_ptr(), data.as_ptr(), data.len())
        };
        self.check(result, "name the image").map(drop)
    }

    /// Removes the record through which librbd opens an image by this name.
    pub fn unlink(&self, name: &str) -> Result<(), Error> {
        let object = c_text(link_of(name))?;
        // SAFETY: the pool is open, and the name is a C string.
        let result = unsafe { (self.api.rados_remove)(self.pool, object.as_ptr()) };
        self.check_found(result, "forget the image's name").map(drop)
    }
}

/// Whoever has the image's lock carries these out.
impl Image {
    /// Makes a snapshot, and holds the image's writes meanwhile.
    pub fn create_snapshot(&self, name: &str) -> Result<(), Error> {
        let (api, name) = (self.client.api, c_text(name)?);
        // SAFETY: the name is a C string, and `go_on` needs no argument.
        let result = unsafe {
            (api.rbd_snap_create2)(self.handle, name.as_ptr(), SKIP_QUIESCE, go_on, ptr::null_mut())
        };
        self.check_change(result, "make the snapshot")
    }

    /// Removes a snapshot. Its clones keep their data.
    pub fn remove_snapshot(&self, name: &str) -> Result<(), Error> {
        let name = c_text(name)?;
        // SAFETY: the name is a C string.
        let result = unsafe { (self.client.api.rbd_snap_remove)(self.handle, name.as_ptr()) };
        self.check_change(result, "remove the snapshot")
    }

    /// Ends the removals of snapshots that were cut short. librbd gives a snapshot's id back before it
    /// takes it off the header, and the data that a write keeps for such an id outlives the image.
    pub fn finish_snapshot_removals(&self) -> Result<(), Error> {
        self.header()?.half_removed_snapshots()?.iter().try_for_each(|snapshot| {
            // SAFETY: the image is open.
            let result =
                unsafe { (self.client.api.rbd_snap_remove_by_id)(self.handle, snapshot.id) };
            match self.check_change(result, "finish removing a snapshot") {
                // Its remover was alive after all.
                Err(error) if error.is(ErrorKind::NotFound) => Ok(()),
                outcome => outcome,
            }
        })
    }

    /// Gives the image a snapshot's size and contents, one object after another.
    pub fn roll_back(&self, snapshot: &str) -> Result<(), Error> {
        let name = c_text(snapshot)?;
        // SAFETY: the name is a C string.
        let result = unsafe { (self.client.api.rbd_snap_rollback)(self.handle, name.as_ptr()) };
        self.check_change(result, "roll the image back")
    }

    /// Enters every object that exists in the object map, if there is one. Its time follows the size.
    pub fn rebuild_object_map(&self) -> Result<(), Error> {
        if !self.has(feature::OBJECT_MAP)? {
            return Ok(());
        }
        // SAFETY: `go_on` needs no argument.
        let result = unsafe {
            (self.client.api.rbd_rebuild_object_map)(self.handle, go_on, ptr::null_mut())
        };
        self.check_change(result, "rebuild the object map")
    }

    /// Fails rather than shrink it.
    pub fn grow(&self, bytes: u64) -> Result<(), Error> {
        // SAFETY: `go_on` needs no argument.
        let result = unsafe {
            (self.client.api.rbd_resize2)(self.handle, bytes, false, go_on, ptr::null_mut())
        };
        self.check_change(result, "grow the image")
    }

    fn check_change(&self, result: c_int, action: &str) -> Result<(), Error> {
        match self.client.check(result, action) {
            Err(error) if error.is(ErrorKind::ReadOnlyFilesystem) => Err(Error::Locked),
            changed => changed.map(drop),
        }
    }
}
