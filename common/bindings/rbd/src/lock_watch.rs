//! Hears of every other client that takes an image's lock, however briefly.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use crate::client::Client;
use crate::encoding::Decoder;
use crate::error::Error;
use crate::image::Image;
use crate::library::c_text;

/// What librbd and the kernel tell an image's watchers when they have taken its lock.
const NOTIFY_ACQUIRED_LOCK: u32 = 0;

/// A watch on an image's header, beside librbd's own, which passes no such news on.
pub struct LockWatch {
    cookie: u64,
    listener: Arc<Listener>,
}

struct Listener {
    client: Arc<Client>,
    header: CString,
    on_taken: Box<dyn Fn() + Send + Sync>,
}

impl LockWatch {
    /// Has librados call `on_taken` on a thread of its own.
    pub fn new(image: &Image, on_taken: impl Fn() + Send + Sync + 'static) -> Result<Self, Error> {
        let (client, header, mut cookie) = (&image.client, c_text(image.header_object()?)?, 0);
        let listener =
            Arc::new(Listener { client: client.clone(), header, on_taken: Box::new(on_taken) });
        // SAFETY: the name is a C string. The listener is only read, and is kept until the watch has
        // been removed and its calls have ended.
        let result = unsafe {
            (client.api.rados_watch2)(
                client.pool,
                listener.header.as_ptr(),
                &mut cookie,
                on_notice,
                ptr::null(),
                Arc::as_ptr(&listener).cast_mut().cast(),
            )
        };
        client.check(result, "watch the image's lock")?;
        Ok(Self { cookie, listener })
    }

    /// Waits for the calls that are due. Returns false if Ceph has ended the watch, so that some may
    /// have been missed.
    pub fn catch_up(&self) -> bool {
        let client = &self.listener.client;
        // SAFETY: the cluster is connected, and the cookie is that of a watch on its pool.
        unsafe {
            (client.api.rados_watch_flush)(client.cluster);
            (client.api.rados_watch_check)(client.pool, self.cookie) >= 0
        }
    }
}

impl Drop for LockWatch {
    fn drop(&mut self) {
        let client = &self.listener.client;
        // SAFETY: nothing uses the cookie again, and the flush waits for the last call.
        unsafe {
            (client.api.rados_unwatch2)(client.pool, self.cookie);
            (client.api.rados_watch_flush)(client.cluster);
        }
    }
}

unsafe extern "C" fn on_notice(
    listener: *mut c_void,
    notice: u64,
    cookie: u64,
    sender: u64,
    message: *const u8,
    bytes: usize,
) {
    // SAFETY: the argument is a watch's listener, and a message that is not empty has that length.
    // The sender waits for every watcher's answer, which may be empty.
    unsafe {
        let Listener { client, header, on_taken } = &*listener.cast::<Listener>();
        let message = if bytes == 0 { &[] } else { std::slice::from_raw_parts(message, bytes) };
        let kind = Decoder(message).versioned().and_then(|mut fields| fields.number());
        if kind == Some(NOTIFY_ACQUIRED_LOCK)
            && sender != (client.api.rados_get_instance_id)(client.cluster)
        {
            on_taken();
        }
        (client.api.rados_notify_ack)(client.pool, header.as_ptr(), notice, cookie, ptr::null(), 0);
    }
}
