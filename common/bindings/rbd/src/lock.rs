//! An image's exclusive lock: who has it, and how it is taken, asked for and broken.
//!
//! Some of this uses librados. Ceph 16's `rbd_lock_break` fails with `EINVAL` unless the blocklist
//! entry is to lapse after the usual hour, and `rbd_lock_acquire` waits for a silent holder without end.

use std::ffi::{CStr, CString, c_int};
use std::io::ErrorKind;
use std::ptr;
use std::time::Duration;

use crate::blocklist::bare_address;
use crate::encoding::{Decoder, counted};
use crate::error::Error;
use crate::image::Image;
use crate::library::{Watcher, c_text, text};

const LOCK: &CStr = c"rbd_lock";
/// The tag of a lock that librbd manages, unlike one of `rbd lock add`.
const MANAGED: &CStr = c"internal";
const LOCK_MODE_EXCLUSIVE: c_int = 0;
const NOTIFY_REQUEST_LOCK: u32 = 2;
const NOTIFY_HEADER_UPDATE: u32 = 3;
/// More than an image has.
const MAX_WATCHERS: usize = 1024;

/// The client that has an image's lock.
#[derive(Debug, PartialEq, Eq)]
pub struct Locker {
    /// As the blocklist takes it.
    pub address: String,
    /// Whether it is a lock of `rbd lock add`, which outlasts its client.
    pub is_manual: bool,
    name: CString,
    cookie: CString,
}

/// What a lock's holder says when it is asked for the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockAnswer {
    /// It lets go as soon as it can, as `rbd` commands do.
    Yields,
    /// It keeps the lock, as targets do.
    Refuses,
    /// Nothing: it is frozen or dead, or the lock has just changed hands.
    Silent,
}

impl Image {
    /// Who has the lock, if anybody has.
    pub fn locker(&self) -> Result<Option<Locker>, Error> {
        let (client, header) = (&self.client, c_text(self.header_object()?)?);
        let mut fields = [[0; 1024]; 4];
        let [tag, name, cookie, address] = &mut fields;
        // Each keeps a zero at its end.
        let [mut a, mut b, mut c, mut d] = [tag.len() - 1; 4];
        // SAFETY: it writes to each buffer no more than the length that follows it.
        let holders = unsafe {
            (client.api.rados_list_lockers)(
                client.pool,
                header.as_ptr(),
                LOCK.as_ptr(),
                &mut 0,
                tag.as_mut_ptr(),
                &mut a,
                name.as_mut_ptr(),
                &mut b,
                cookie.as_mut_ptr(),
                &mut c,
                address.as_mut_ptr(),
                &mut d,
            )
        };
        if client.check(holders as c_int, "tell who has the image's lock")? == 0 {
            return Ok(None);
        }
        let [tag, name, cookie, address] =
            fields.each_ref().map(|field| CStr::from_bytes_until_nul(field).unwrap_or_default());
        let address = bare_address(&address.to_string_lossy()).into();
        Ok(Some(Locker {
            address,
            is_manual: tag != MANAGED,
            name: name.into(),
            cookie: cookie.into(),
        }))
    }

    /// The addresses of the clients that have the image open. Ceph takes half a minute to notice that
    /// a client has died.
    pub fn watchers(&self) -> Result<Vec<String>, Error> {
        let (api, mut watchers, mut count) =
            (self.client.api, vec![Watcher::EMPTY; MAX_WATCHERS], MAX_WATCHERS);
        // SAFETY: it fills in no more watchers than the count.
        let result =
            unsafe { (api.rbd_watchers_list)(self.handle, watchers.as_mut_ptr(), &mut count) };
        self.client.check(result, "list the image's watchers")?;
        // SAFETY: that many now have a C string each, which is copied before it is freed.
        unsafe {
            let address = |watcher: &Watcher| bare_address(&text(watcher.address)).into();
            let addresses = watchers[..count].iter().map(address).collect();
            (api.rbd_watchers_list_cleanup)(watchers.as_mut_ptr(), count);
            Ok(addresses)
        }
    }

    /// Sends the request for the lock that librbd and the kernel send, and waits until every watcher
    /// has answered or `timeout` is over. Unlike theirs, it leaves nothing pending.
    pub fn ask_for_lock(&self, timeout: Duration) -> Result<LockAnswer, Error> {
        // The asker's id, which may be empty, and then that the request is not forced.
        let request = [&NOTIFY_REQUEST_LOCK.to_le_bytes()[..], &[0; 16], &[0]].concat();
        Ok(match holders_result(&self.notify(&request, timeout, "ask for the image's lock")?) {
            Some(0) => LockAnswer::Yields,
            Some(_) => LockAnswer::Refuses,
            None => LockAnswer::Silent,
        })
    }

    /// Tells the image's watchers that its header has changed. One that is silent is not waited for
    /// longer than `timeout`.
    pub fn announce_change(&self, timeout: Duration) -> Result<(), Error> {
        self.notify(&NOTIFY_HEADER_UPDATE.to_le_bytes(), timeout, "announce a change").map(drop)
    }

    /// Returns the watchers' answers.
    fn notify(&self, request: &[u8], timeout: Duration, action: &str) -> Result<Vec<u8>, Error> {
        // The encoding's version, and the oldest that can read it.
        let message = [vec![2, 1], counted(request)].concat();
        let (client, header) = (&self.client, c_text(self.header_object()?)?);
        let (mut reply, mut bytes) = (ptr::null_mut(), 0);
        // SAFETY: the name is a C string, the message has the length that is given, and the reply is
        // null or a buffer of librados with its length.
        let (result, reply) = unsafe {
            let result = (client.api.rados_notify2)(
                client.pool,
                header.as_ptr(),
                message.as_ptr(),
                message.len() as c_int,
                timeout.as_millis() as u64,
                &mut reply,
                &mut bytes,
            );
            (result, client.api.take_buffer(reply, bytes))
        };
        match client.check(result, action) {
            Err(error) if !error.is(ErrorKind::TimedOut) => Err(error),
            // The reply still has the answers of the other watchers.
            _ => Ok(reply),
        }
    }

    /// Takes the lock, and waits for any holder that does not refuse. This handle then never hands
    /// the lock over.
    pub fn lock(&self) -> Result<(), Error> {
        // SAFETY: the image is open.
        let result =
            unsafe { (self.client.api.rbd_lock_acquire)(self.handle, LOCK_MODE_EXCLUSIVE) };
        match self.client.check(result, "give the image's lock") {
            Err(error) if error.is(ErrorKind::ReadOnlyFilesystem) => Err(Error::Locked),
            locked => locked.map(drop),
        }
    }

    /// Releases it.
    pub fn unlock(&self) -> Result<(), Error> {
        // SAFETY: the image is open.
        let result = unsafe { (self.client.api.rbd_lock_release)(self.handle) };
        self.client.check(result, "release the image's lock").map(drop)
    }

    /// Frees the lock, unless another has it by now. This does nothing to keep `locker` from writing.
    pub fn break_lock(&self, locker: &Locker) -> Result<(), Error> {
        let (client, header) = (&self.client, c_text(self.header_object()?)?);
        // SAFETY: all four are C strings.
        let result = unsafe {
            (client.api.rados_break_lock)(
                client.pool,
                header.as_ptr(),
                LOCK.as_ptr(),
                locker.name.as_ptr(),
                locker.cookie.as_ptr(),
            )
        };
        client.check_found(result, "break the image's lock").map(drop)
    }
}

/// Every watcher acknowledges a request, and only the lock's holder adds a result.
fn holders_result(reply: &[u8]) -> Option<u32> {
    let mut reply = Decoder(reply);
    for _ in 0..reply.number()? {
        let (_watcher, mut answer) = (reply.take(16)?, Decoder(reply.counted()?));
        if let Some(mut fields) = answer.versioned() {
            return fields.number();
        }
    }
    None
}
