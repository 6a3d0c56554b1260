//! Errors that name their call, and ownership of DOCA's objects.

use std::ffi::CStr;
use std::io;
use std::ptr::{NonNull, null_mut};

use zcstore_doca_sys as sys;

/// Calls a function that returns a `doca_error_t`. It needs the same `unsafe` as the call itself.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::handle::check(zcstore_doca_sys::$function($($argument),*), stringify!($function))
    };
}

/// Calls a function whose last parameter receives a new object, and owns that.
macro_rules! create {
    ($function:ident($($argument:expr),* $(,)?), $destroy:ident) => {
        $crate::handle::Handle::create(
            |out| call!($function($($argument,)* out)),
            zcstore_doca_sys::$destroy,
        )
    };
}

pub fn error_name(code: sys::doca_error_t) -> String {
    // SAFETY: it returns a static string for any value.
    unsafe { CStr::from_ptr(sys::doca_error_get_name(code)) }.to_string_lossy().into()
}

pub fn check(code: sys::doca_error_t, function: &str) -> io::Result<()> {
    let kind = match code {
        sys::DOCA_SUCCESS => return Ok(()),
        sys::DOCA_ERROR_AGAIN => return Err(io::ErrorKind::WouldBlock.into()),
        sys::DOCA_ERROR_IN_USE => io::ErrorKind::AddrInUse,
        sys::DOCA_ERROR_CONNECTION_ABORTED => io::ErrorKind::ConnectionRefused,
        _ => io::ErrorKind::Other,
    };
    Err(io::Error::new(kind, format!("cannot run {function}: {}", error_name(code))))
}

/// An object and the call that destroys it.
pub struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> sys::doca_error_t,
}

impl<T> Handle<T> {
    /// # Safety
    ///
    /// When `make` succeeds, it has stored a new object that `destroy` destroys.
    pub unsafe fn create(
        make: impl FnOnce(*mut *mut T) -> io::Result<()>,
        destroy: unsafe extern "C" fn(*mut T) -> sys::doca_error_t,
    ) -> io::Result<Self> {
        let mut object = null_mut();
        make(&raw mut object)?;
        let object = NonNull::new(object).ok_or_else(|| io::Error::other("DOCA made no object"))?;
        Ok(Self { object, destroy })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: `create` was promised this, and the object is destroyed only here.
        let code = unsafe { (self.destroy)(self.as_ptr()) };
        if code != sys::DOCA_SUCCESS {
            log::error!("cannot destroy a {}: {}", std::any::type_name::<T>(), error_name(code));
        }
    }
}

/// Copies a blob that an export call has pointed at.
///
/// # Safety
///
/// When `export` succeeds, it has stored the address and the length of readable bytes.
pub unsafe fn copy_blob(
    export: impl FnOnce(*mut *const std::ffi::c_void, *mut usize) -> io::Result<()>,
) -> io::Result<Vec<u8>> {
    let (mut blob, mut length) = (std::ptr::null(), 0);
    export(&raw mut blob, &raw mut length)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(blob.cast(), length) }.into())
}
