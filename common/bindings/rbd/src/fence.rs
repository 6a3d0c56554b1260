//! Takes an image's lock away from its holder.
//!
//! This uses librados, because Ceph 16's `rbd_lock_break` fails with `EINVAL` unless the blocklist
//! entry is to lapse after the usual hour.

use std::ffi::CStr;
use std::io::ErrorKind;

use crate::library::c_text;
use crate::{Error, Image};

const LOCK: &CStr = c"rbd_lock";
/// Ten years. A holder can be frozen for any time, and then still has writes queued.
const BLOCKLIST_SECONDS: u32 = 315_360_000;

impl Image {
    /// Blocklists `owner` and frees the lock, unless another has it by now.
    pub fn break_lock(&self, owner: &str) -> Result<(), Error> {
        let (client, header, owner) = (&self.client, c_text(self.header()?)?, c_text(owner)?);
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
        client.check(holders as i32, "tell who has the image's lock")?;
        let [_, name, cookie, address] =
            fields.each_ref().map(|it| CStr::from_bytes_until_nul(it).unwrap_or_default());
        // librados puts the protocol before the address, as in `v1:`, and librbd does not.
        if !address.to_bytes().ends_with(owner.to_bytes()) {
            return Ok(());
        }

        // SAFETY: the address is a C string, which it only reads.
        let result = unsafe {
            (client.api.rados_blocklist_add)(client.cluster, owner.as_ptr(), BLOCKLIST_SECONDS)
        };
        client.check(result, "blocklist the lock's holder")?;
        // SAFETY: all four are C strings.
        let result = unsafe {
            (client.api.rados_break_lock)(
                client.pool,
                header.as_ptr(),
                LOCK.as_ptr(),
                name.as_ptr(),
                cookie.as_ptr(),
            )
        };
        match client.check(result, "break the image's lock") {
            Err(error) if error.is(ErrorKind::NotFound) => Ok(()),
            broken => broken.map(drop),
        }
    }
}
