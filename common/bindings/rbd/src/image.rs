//! One open handle on an image.

use std::ffi::{CStr, c_int, c_void};

use std::ptr;
use std::sync::Arc;

use crate::client::Client;
use crate::error::Error;
use crate::header::{Header, NO_SNAPSHOT, feature, header_of};
use crate::library::{Handle, c_text, read_text};

type OnUpdate = Box<dyn Fn() + Send + Sync>;

/// Closing it waits for its requests, and then releases its lock.
pub struct Image {
    pub(crate) client: Arc<Client>,
    pub(crate) handle: Handle,
    is_watched: bool,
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

    /// A handle whose reads never take the lock. It follows changes of the image, unless that would
    /// take more than the user may do.
    pub fn open_for_reading(client: &Arc<Client>) -> Result<Self, Error> {
        match Self::open(client) {
            Ok(image) if !image.reads_take_lock()? => Ok(image),
            Ok(_) | Err(Error::NotAllowed { .. }) => Self::open_unwatched(client),
            failed => failed,
        }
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
        client.check_found(opened, "open the image")?.ok_or_else(|| client.explain_absence())?;
        Ok(Self { client: client.clone(), handle, is_watched: !is_read_only, watch: None })
    }

    /// The client that has opened it.
    pub fn client(&self) -> &Arc<Client> {
        &self.client
    }

    /// Whether the cluster knows of this handle. It then tells it of changes, and does not delete the
    /// image.
    pub fn is_watched(&self) -> bool {
        self.is_watched
    }

    /// Whether librbd would take the lock for a read, to replay the image's journal.
    pub fn reads_take_lock(&self) -> Result<bool, Error> {
        Ok(self.is_watched && self.has(feature::JOURNALING)?)
    }

    /// Fails unless it has this [`identity`](Self::identity). A name can come to mean another image.
    pub fn checked_against(self, identity: &str) -> Result<Self, Error> {
        if self.identity()? == identity {
            return Ok(self);
        }
        Err(Error::Unfit("another image has its name now; stop the old one's clients".into()))
    }

    /// Its header, as the cluster has it.
    pub fn header(&self) -> Result<Header, Error> {
        Ok(Header { client: self.client.clone(), id: self.id()?, snapshot: self.snapshot_id()? })
    }

    pub(crate) fn header_object(&self) -> Result<String, Error> {
        Ok(header_of(&self.id()?))
    }

    /// What names the image in its pool, whatever it is called.
    pub fn id(&self) -> Result<String, Error> {
        // SAFETY: it writes no more than the buffer's size.
        let id = read_text(|buffer, bytes| unsafe {
            (self.client.api.rbd_get_id)(self.handle, buffer, bytes)
        });
        id.map_err(|error| Error::Failed("use an image of format 1".into(), error))
    }

    /// The same for this image or snapshot through any client, and for no other.
    pub fn identity(&self) -> Result<String, Error> {
        self.header()?.identity()
    }

    pub(crate) fn snapshot_id(&self) -> Result<u64, Error> {
        let mut snapshot = NO_SNAPSHOT;
        if let Some(name) = self.client.name.snapshot.as_ref().map(c_text).transpose()? {
            // SAFETY: the name is a C string, and the id is only written.
            let found = unsafe {
                (self.client.api.rbd_snap_get_id)(self.handle, name.as_ptr(), &mut snapshot)
            };
            self.client.check(found, "find the snapshot")?;
        }
        Ok(snapshot)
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
        Ok(self.client.name.snapshot.is_none() && self.has(feature::EXCLUSIVE_LOCK)?)
    }

    /// Whether its objects take turns in pieces smaller than themselves.
    pub fn is_striped(&self) -> Result<bool, Error> {
        self.has(feature::STRIPING)
    }

    pub(crate) fn has(&self, feature: u64) -> Result<bool, Error> {
        let mut features = 0;
        // SAFETY: it only writes the number.
        let result = unsafe { (self.client.api.rbd_get_features)(self.handle, &mut features) };
        self.client.check(result, "tell the image's features").map(|_| features & feature != 0)
    }

    /// The bytes of a range, which ends early where the image does.
    pub fn read(&self, offset: u64, bytes: usize) -> Result<Vec<u8>, Error> {
        let mut data = vec![0; bytes];
        // SAFETY: it writes no more than the buffer's size.
        let result =
            unsafe { (self.client.api.rbd_read)(self.handle, offset, bytes, data.as_mut_ptr()) };
        data.truncate(self.client.check(result as c_int, "read the image")?);
        Ok(data)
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
