//! The pools that an image needs.
//!
//! librados answers a request to a deleted pool with `ENOENT`, which to librbd means a hole. Only an
//! accident of librbd's error numbers turns that into `EPERM`, which hides the cause.

use std::ffi::{CStr, c_int};
use std::io::ErrorKind;
use std::ptr;
use std::sync::Arc;

use crate::client::Client;
use crate::encoding::Decoder;
use crate::error::{Error, check};
use crate::header::header_of;
use crate::image::Image;
use crate::library::{Handle, c_text, read_text};

const FIND: &str = "tell which pools the image uses";
/// No image has an object of this name.
const ABSENT_OBJECT: &CStr = c"rbd_data.zcstore-absent";

/// One namespace of a pool.
pub struct Pool {
    client: Arc<Client>,
    handle: Handle,
    id: i64,
}

// SAFETY: librados lets any threads use a pool at the same time.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    fn open(client: &Arc<Client>, id: i64, namespace: &[u8]) -> Result<Self, Error> {
        let (namespace, mut handle) = (c_text(namespace)?, ptr::null_mut());
        // SAFETY: the cluster is connected, and the handle is only written.
        let opened = unsafe { (client.api.rados_ioctx_create2)(client.cluster, id, &mut handle) };
        client.check_found(opened, FIND)?.ok_or_else(deleted)?;
        // SAFETY: the pool is open and not shared yet. It copies the name.
        unsafe {
            (client.api.rados_ioctx_set_namespace)(handle, namespace.as_ptr());
            // A probe must not wait for room.
            (client.api.rados_set_pool_full_try)(handle);
        }
        Ok(Self { client: client.clone(), handle, id })
    }

    /// Fails once it has been deleted. This never waits: it looks at the client's own map of the
    /// cluster, which is what fails the requests to such a pool.
    pub fn check_presence(&self) -> Result<(), Error> {
        // SAFETY: the pool is open, and a buffer of no bytes is not written.
        let result = unsafe { (self.client.api.rados_ioctx_get_pool_name)(self.handle, &mut 0, 0) };
        match check(result) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(deleted()),
            _ => Ok(()),
        }
    }

    /// Fails unless the user may read it. Opening an image proves that only of its header's pool.
    pub fn check_readable(&self) -> Result<(), Error> {
        // SAFETY: the name is a C string, and neither result is asked for.
        self.probe("read", || unsafe {
            let unwanted = (ptr::null_mut(), ptr::null_mut());
            (self.client.api.rados_stat)(
                self.handle,
                ABSENT_OBJECT.as_ptr(),
                unwanted.0,
                unwanted.1,
            )
        })
    }

    /// The same for writing. It asks to remove an object that does not exist.
    pub(crate) fn check_writable(&self) -> Result<(), Error> {
        // SAFETY: the name is a C string.
        self.probe("write to", || unsafe {
            (self.client.api.rados_remove)(self.handle, ABSENT_OBJECT.as_ptr())
        })
    }

    fn probe(&self, verb: &str, request: impl FnOnce() -> c_int) -> Result<(), Error> {
        if self.id == self.client.pool_id() {
            return Ok(());
        }
        // SAFETY: it writes no more than the buffer's size.
        let name = read_text(|buffer, bytes| unsafe {
            (self.client.api.rados_ioctx_get_pool_name)(self.handle, buffer, bytes as u32)
        });
        let name = name.or(Err(deleted()))?;
        let action = format!("{verb} the pool '{name}', which has data of the image");
        self.client.check_found(request(), &action).map(drop)
    }

    fn call(&self, header: &str, method: &CStr, input: &[u8]) -> Result<Vec<u8>, Error> {
        self.client.call_in(self.handle, header, method, input, FIND)
    }

    /// The pool that has the data of one of its images, if that is another.
    fn data_pool(&self, header: &str, namespace: &[u8]) -> Result<Option<Self>, Error> {
        let id = Decoder(&self.call(header, c"get_data_pool", &[])?).long();
        let id = i64::try_from(id.ok_or(Error::garbled(FIND))?).ok();
        id.map(|id| Self::open(&self.client, id, namespace)).transpose()
    }

    /// Where one of its images, or a snapshot of that, reads what it has not written itself.
    fn parent(&self, Place { header, snapshot, .. }: &Place) -> Result<Option<Place>, Error> {
        // An optional number, which is a flag and then the number itself.
        let overlap = self.call(header, c"parent_overlap_get", &snapshot.to_le_bytes())?;
        if overlap.iter().skip(1).all(|&byte| byte == 0) {
            return Ok(None);
        }
        let parent = Place::decode(&self.call(header, c"parent_get", &[])?);
        parent.ok_or(Error::garbled(FIND)).map(Some)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again.
        unsafe { (self.client.api.rados_ioctx_destroy)(self.handle) };
    }
}

fn deleted() -> Error {
    Error::Changed("a pool that held the image or a part of its data has been deleted".into())
}

/// Where an image or a snapshot is.
struct Place {
    pool: i64,
    namespace: Vec<u8>,
    header: String,
    snapshot: u64,
}

impl Place {
    fn decode(parent: &[u8]) -> Option<Self> {
        let mut fields = Decoder(parent).versioned()?;
        Some(Self {
            pool: fields.long()? as i64,
            namespace: fields.counted()?.into(),
            header: header_of(&String::from_utf8_lossy(fields.counted()?)),
            snapshot: fields.long()?,
        })
    }
}

impl Image {
    /// The pools of its header and its data, and those of each image that it was cloned from.
    pub fn pools(&self) -> Result<Vec<Pool>, Error> {
        let (mut pools, mut next) = (Vec::new(), Some(self.place()?));
        while let Some(place) = next {
            let pool = Pool::open(&self.client, place.pool, &place.namespace)?;
            next = pool.parent(&place)?;
            pools.extend(pool.data_pool(&place.header, &place.namespace)?);
            pools.push(pool);
        }
        Ok(pools)
    }

    /// The pool that its writes go to, unless that is its header's.
    pub(crate) fn data_pool(&self) -> Result<Option<Pool>, Error> {
        let Place { pool, namespace, header, .. } = self.place()?;
        Pool::open(&self.client, pool, &namespace)?.data_pool(&header, &namespace)
    }

    fn place(&self) -> Result<Place, Error> {
        Ok(Place {
            pool: self.client.pool_id(),
            namespace: self.client.name.namespace.clone().unwrap_or_default().into(),
            header: self.header_object()?,
            snapshot: self.snapshot_id()?,
        })
    }
}
