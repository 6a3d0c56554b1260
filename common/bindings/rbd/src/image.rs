//! One open handle on an image.

use std::ffi::{CStr, c_int, c_void};
use std::io::ErrorKind;
use std::ptr;
use std::sync::Arc;

use crate::client::{Client, FORCED_SETTINGS};
use crate::error::Error;
use crate::library::{ConfigOption, Handle, c_text, read_text, text};

const FEATURE_EXCLUSIVE_LOCK: u64 = 1 << 2;
const FEATURE_JOURNALING: u64 = 1 << 6;
/// Do not ask the watchers to freeze their file systems. No target has any, and one that has died
/// would hold the snapshot up for half a minute.
const SKIP_QUIESCE: u32 = 1;
/// More settings than librbd has.
const MAX_SETTINGS: usize = 1024;

type OnUpdate = Box<dyn Fn() + Send + Sync>;

/// Closing it waits for its requests, and then releases its lock.
pub struct Image {
    pub(crate) client: Arc<Client>,
    pub(crate) handle: Handle,
    watch: Option<(u64, Box<OnUpdate>)>,
}

// SAFETY: librbd lets any threads use an image at the same time.
unsafe impl Send for Image {}
// SAFETY: as above.
unsafe impl Sync for Image {}

impl Image {
    /// A handle that follows changes of the image, and can take its lock.
    pub fn open(client: &Arc<Client>) -> Result<Self, Error> {
        Self::open_with(client, client.name.snapshot.is_some())
    }

    /// A handle that the cluster does not know of, and that keeps the image's present size.
    pub fn open_unwatched(client: &Arc<Client>) -> Result<Self, Error> {
        Self::open_with(client, true)
    }

    fn open_with(client: &Arc<Client>, is_read_only: bool) -> Result<Self, Error> {
        let (name, snapshot) =
            (c_text(&client.name.image)?, client.name.snapshot.as_ref().map(c_text).transpose()?);
        let (open, mut handle) = (
            if is_read_only { client.api.rbd_open_read_only } else { client.api.rbd_open },
            ptr::null_mut(),
        );
        // SAFETY: the pool is open, each name is a C string or null, and the handle is only written.
        let opened = unsafe {
            open(
                client.pool,
                name.as_ptr(),
                &mut handle,
                snapshot.as_deref().map_or(ptr::null(), CStr::as_ptr),
            )
        };
        match client.check(opened, "open the image") {
            Err(error) if error.is(ErrorKind::NotFound) => {
                Err(Error::NoImage(client.name.to_string()))
            }
            opened => opened.map(|_| Self { client: client.clone(), handle, watch: None }),
        }
    }

    /// The client that has opened it.
    pub fn client(&self) -> &Arc<Client> {
        &self.client
    }

    /// Fails if the image has a feature or an `rbd config` setting that breaks fencing or durability.
    pub fn check_settings(&self) -> Result<(), Error> {
        if self.features()? & FEATURE_JOURNALING != 0 {
            return Err(Error::unsafe_image(
                "with journaling, a read takes its lock; run `rbd feature disable IMAGE journaling`",
            ));
        }
        let (api, mut options, mut count) =
            (self.client.api, vec![ConfigOption::EMPTY; MAX_SETTINGS], MAX_SETTINGS as c_int);
        // SAFETY: it fills in no more options than the count.
        let listed =
            unsafe { (api.rbd_config_image_list)(self.handle, options.as_mut_ptr(), &mut count) };
        self.client.check(listed, "list the image's settings")?;
        // SAFETY: that many now have two C strings each, which are copied before they are freed.
        let settings: Vec<_> = unsafe {
            let settings = options[..count as usize]
                .iter()
                .map(|option| (text(option.name), text(option.value)))
                .collect();
            (api.rbd_config_image_list_cleanup)(options.as_mut_ptr(), count);
            settings
        };
        let is_overridden = |(name, value): &&(String, String)| {
            FORCED_SETTINGS.iter().any(|forced| forced.0 == name && forced.1 != value)
        };
        let Some((name, value)) = settings.iter().find(is_overridden) else { return Ok(()) };
        Err(Error::unsafe_image(format!(
            "it or its pool sets {name} to {value}; undo that with `rbd config image remove` or \
             `rbd config pool remove`"
        )))
    }

    /// Fails unless it has this [`identity`](Self::identity). A name can come to mean another image.
    pub fn checked_against(self, identity: &str) -> Result<Self, Error> {
        if self.identity()? == identity {
            return Ok(self);
        }
        Err(Error::unsafe_image("another image has its name now; stop the old one's clients"))
    }

    pub(crate) fn header(&self) -> Result<String, Error> {
        Ok(format!("rbd_header.{}", self.id()?))
    }

    fn id(&self) -> Result<String, Error> {
        // SAFETY: it writes no more than the buffer's size.
        let id = read_text(|buffer, bytes| unsafe {
            (self.client.api.rbd_get_id)(self.handle, buffer, bytes)
        });
        id.map_err(|error| Error::Failed("use an image of format 1".into(), error))
    }

    /// The same for this image or snapshot through any client, and for no other.
    pub fn identity(&self) -> Result<String, Error> {
        let mut snapshot = u64::MAX;
        if let Some(name) = self.client.name.snapshot.as_ref().map(c_text).transpose()? {
            // SAFETY: the name is a C string, and the id is only written.
            let found = unsafe {
                (self.client.api.rbd_snap_get_id)(self.handle, name.as_ptr(), &mut snapshot)
            };
            self.client.check(found, "find the snapshot")?;
        }
        Ok(format!("{}/{}/{snapshot}", self.client.scope()?, self.id()?))
    }

    /// Its size.
    pub fn bytes(&self) -> Result<u64, Error> {
        let mut bytes = 0;
        // SAFETY: it only writes the number.
        let result = unsafe { (self.client.api.rbd_get_size)(self.handle, &mut bytes) };
        self.client.check(result, "tell the image's size").map(|_| bytes)
    }

    /// Whether it has the feature `exclusive-lock`. A snapshot has no lock.
    pub fn has_lock(&self) -> Result<bool, Error> {
        Ok(self.client.name.snapshot.is_none() && self.features()? & FEATURE_EXCLUSIVE_LOCK != 0)
    }

    pub(crate) fn features(&self) -> Result<u64, Error> {
        let mut features = 0;
        // SAFETY: it only writes the number.
        let result = unsafe { (self.client.api.rbd_get_features)(self.handle, &mut features) };
        self.client.check(result, "tell the image's features").map(|_| features)
    }

    /// Has librbd call `on_update`, on a thread of its own, whenever the image's header changes.
    pub fn watch(mut self, on_update: impl Fn() + Send + Sync + 'static) -> Result<Self, Error> {
        unsafe extern "C" fn call(argument: *mut c_void) {
            // SAFETY: the argument is the box below, which is kept until the watch has been removed.
            (unsafe { &*argument.cast::<OnUpdate>() })();
        }
        assert!(self.watch.is_none(), "an image has one watch");
        let (mut id, on_update) = (0, Box::new(Box::new(on_update) as OnUpdate));
        let argument = ptr::from_ref::<OnUpdate>(&on_update).cast_mut().cast();
        // SAFETY: `call` only reads through the argument.
        let result =
            unsafe { (self.client.api.rbd_update_watch)(self.handle, &mut id, call, argument) };
        self.client.check(result, "watch the image")?;
        self.watch = Some((id, on_update));
        Ok(self)
    }

    /// Makes a snapshot. Whoever has the lock holds the image's writes meanwhile.
    pub fn create_snapshot(&self, name: &str) -> Result<(), Error> {
        extern "C" fn go_on(_done: u64, _total: u64, _argument: *mut c_void) -> c_int {
            0
        }
        let (api, name) = (self.client.api, c_text(name)?);
        // SAFETY: the name is a C string, and `go_on` needs no argument.
        let result = unsafe {
            (api.rbd_snap_create2)(self.handle, name.as_ptr(), SKIP_QUIESCE, go_on, ptr::null_mut())
        };
        match self.client.check(result, "make the snapshot") {
            Err(error) if error.is(ErrorKind::ReadOnlyFilesystem) => Err(Error::Locked),
            made => made.map(drop),
        }
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        // SAFETY: removing the watch waits for its calls, and nothing uses the handle again.
        unsafe {
            if let Some((id, _)) = self.watch {
                (self.client.api.rbd_update_unwatch)(self.handle, id);
            }
            (self.client.api.rbd_close)(self.handle);
        }
    }
}
