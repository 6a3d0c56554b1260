//! The functions of librbd and librados that zcstore calls, as `librbd.h` and `librados.h` have them.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::sync::OnceLock;

use crate::error::{Error, check};

/// A cluster, a pool, an image or a completion.
pub type Handle = *mut c_void;
type Text = *const c_char;
pub type Callback = unsafe extern "C" fn(*mut c_void);
/// It gets an offset, a length, whether that range exists, and its argument.
pub type DiffCallback = unsafe extern "C" fn(u64, usize, c_int, *mut c_void) -> c_int;
/// It gets its argument, the ids of a notice, its watch and its sender, and a message with its length.
type WatchCallback = unsafe extern "C" fn(*mut c_void, u64, u64, u64, *const u8, usize);
/// It gets how much is done, of how much, and its argument.
type ProgressCallback = extern "C" fn(u64, u64, *mut c_void) -> c_int;

/// `rbd_image_watcher_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Watcher {
    pub address: *mut c_char,
    id: i64,
    cookie: u64,
}

/// `rbd_config_option_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ConfigOption {
    pub name: *mut c_char,
    pub value: *mut c_char,
    source: c_int,
}

/// `rbd_mirror_image_info_t`.
#[repr(C)]
pub struct MirrorInfo {
    global_id: *mut c_char,
    pub state: c_int,
    pub is_primary: bool,
}

impl MirrorInfo {
    pub const EMPTY: Self = Self { global_id: std::ptr::null_mut(), state: 0, is_primary: false };
}

impl Watcher {
    pub const EMPTY: Self = Self { address: std::ptr::null_mut(), id: 0, cookie: 0 };
}

impl ConfigOption {
    pub const EMPTY: Self =
        Self { name: std::ptr::null_mut(), value: std::ptr::null_mut(), source: 0 };
}

zcstore_os::dynamic_library! {
    Functions = "librbd.so.1";
    rados_create(*mut Handle, Text) -> c_int;
    rados_conf_read_file(Handle, Text) -> c_int;
    rados_conf_parse_env(Handle, Text) -> c_int;
    rados_conf_set(Handle, Text, Text) -> c_int;
    rados_conf_get(Handle, Text, *mut c_char, usize) -> c_int;
    rados_connect(Handle) -> c_int;
    rados_shutdown(Handle);
    rados_cluster_fsid(Handle, *mut c_char, usize) -> c_int;
    rados_get_instance_id(Handle) -> u64;
    rados_getaddrs(Handle, *mut *mut c_char) -> c_int;
    rados_mon_command(
        Handle, *const Text, usize, Text, usize,
        *mut *mut c_char, *mut usize, *mut *mut c_char, *mut usize
    ) -> c_int;
    rados_buffer_free(*mut c_char);
    rados_wait_for_latest_osdmap(Handle) -> c_int;
    rados_ioctx_create(Handle, Text, *mut Handle) -> c_int;
    rados_ioctx_create2(Handle, i64, *mut Handle) -> c_int;
    rados_ioctx_get_pool_name(Handle, *mut c_char, u32) -> c_int;
    rados_ioctx_set_namespace(Handle, Text);
    rados_set_pool_full_try(Handle);
    rados_ioctx_get_id(Handle) -> i64;
    rados_ioctx_destroy(Handle);
    rados_exec(Handle, Text, Text, Text, *const u8, usize, *mut u8, usize) -> c_int;
    rados_stat(Handle, Text, *mut u64, *mut c_void) -> c_int;
    rados_remove(Handle, Text) -> c_int;
    rados_write_full(Handle, Text, *const u8, usize) -> c_int;
    rados_watch2(Handle, Text, *mut u64, WatchCallback, *const c_void, *mut c_void) -> c_int;
    rados_watch_check(Handle, u64) -> c_int;
    rados_watch_flush(Handle) -> c_int;
    rados_unwatch2(Handle, u64) -> c_int;
    rados_notify_ack(Handle, Text, u64, u64, *const u8, c_int) -> c_int;
    rados_notify2(Handle, Text, *const u8, c_int, u64, *mut *mut c_char, *mut usize) -> c_int;
    rados_list_lockers(
        Handle, Text, Text, *mut c_int,
        *mut u8, *mut usize, *mut u8, *mut usize, *mut u8, *mut usize, *mut u8, *mut usize
    ) -> isize;
    rados_break_lock(Handle, Text, Text, Text, Text) -> c_int;
    rbd_version(*mut c_int, *mut c_int, *mut c_int);
    rbd_open(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_open_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_close(Handle) -> c_int;
    rbd_image_options_create(*mut Handle);
    rbd_image_options_set_uint64(Handle, c_int, u64) -> c_int;
    rbd_image_options_destroy(Handle);
    rbd_create4(Handle, Text, u64, Handle) -> c_int;
    rbd_clone3(Handle, Text, Text, Handle, Text, Handle) -> c_int;
    rbd_remove(Handle, Text) -> c_int;
    rbd_resize2(Handle, u64, bool, ProgressCallback, *mut c_void) -> c_int;
    rbd_snap_remove(Handle, Text) -> c_int;
    rbd_snap_remove_by_id(Handle, u64) -> c_int;
    rbd_snap_rollback(Handle, Text) -> c_int;
    rbd_rebuild_object_map(Handle, ProgressCallback, *mut c_void) -> c_int;
    rbd_get_id(Handle, *mut c_char, usize) -> c_int;
    rbd_get_size(Handle, *mut u64) -> c_int;
    rbd_get_features(Handle, *mut u64) -> c_int;
    rbd_get_overlap(Handle, *mut u64) -> c_int;
    rbd_mirror_image_get_info(Handle, *mut MirrorInfo, usize) -> c_int;
    rbd_mirror_image_get_info_cleanup(*mut MirrorInfo);
    rbd_read(Handle, u64, usize, *mut u8) -> isize;
    rbd_diff_iterate2(Handle, Text, u64, u64, u8, u8, DiffCallback, *mut c_void) -> c_int;
    rbd_snap_get_id(Handle, Text, *mut u64) -> c_int;
    rbd_snap_create2(Handle, Text, u32, ProgressCallback, *mut c_void) -> c_int;
    rbd_config_image_list(Handle, *mut ConfigOption, *mut c_int) -> c_int;
    rbd_config_image_list_cleanup(*mut ConfigOption, c_int);
    rbd_update_watch(Handle, *mut u64, Callback, *mut c_void) -> c_int;
    rbd_update_unwatch(Handle, u64) -> c_int;
    rbd_watchers_list(Handle, *mut Watcher, *mut usize) -> c_int;
    rbd_watchers_list_cleanup(*mut Watcher, usize);
    rbd_lock_acquire(Handle, c_int) -> c_int;
    rbd_lock_release(Handle) -> c_int;
    rbd_set_image_notification(Handle, c_int, c_int) -> c_int;
    rbd_poll_io_events(Handle, *mut Handle, c_int) -> c_int;
    rbd_aio_create_completion(*mut c_void, *const c_void, *mut Handle) -> c_int;
    rbd_aio_get_arg(Handle) -> *mut c_void;
    rbd_aio_get_return_value(Handle) -> isize;
    rbd_aio_release(Handle);
    rbd_aio_read(Handle, u64, usize, *mut u8, Handle) -> c_int;
    rbd_aio_write(Handle, u64, usize, *const u8, Handle) -> c_int;
    rbd_aio_write_zeroes(Handle, u64, usize, Handle, c_int, c_int) -> c_int;
}

impl Functions {
    /// Copies and frees a buffer that librados has allocated.
    ///
    /// # Safety
    ///
    /// `buffer` must be null, or such a buffer with this many bytes that nothing uses again.
    pub unsafe fn take_buffer(&self, buffer: *mut c_char, bytes: usize) -> Vec<u8> {
        if buffer.is_null() {
            return Vec::new();
        }
        // SAFETY: the caller vouches for it.
        unsafe {
            let copy = std::slice::from_raw_parts(buffer.cast(), bytes).to_vec();
            (self.rados_buffer_free)(buffer);
            copy
        }
    }
}

static FUNCTIONS: OnceLock<Result<Functions, String>> = OnceLock::new();

pub fn functions() -> Result<&'static Functions, Error> {
    let loaded = FUNCTIONS.get_or_init(Functions::load);
    loaded.as_ref().map_err(|why| Error::NoLibrary(why.clone()))
}

/// Whether this process has loaded librbd.
pub fn is_loaded() -> bool {
    matches!(FUNCTIONS.get(), Some(Ok(_)))
}

/// Loads librbd, and returns the version of its interface.
pub fn version() -> Result<String, Error> {
    let (api, [mut major, mut minor, mut extra]) = (functions()?, [0; 3]);
    // SAFETY: it only fills in the three numbers.
    unsafe { (api.rbd_version)(&mut major, &mut minor, &mut extra) };
    Ok(format!("{major}.{minor}.{extra}"))
}

pub fn c_text(text: impl AsRef<[u8]>) -> Result<CString, Error> {
    CString::new(text.as_ref())
        .map_err(|error| Error::Failed("take a name".into(), io::Error::from(error)))
}

/// # Safety
///
/// `pointer` must be a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

/// The text that `fill` leaves in a buffer of the size that it is given.
pub fn read_text(fill: impl FnOnce(*mut c_char, usize) -> c_int) -> io::Result<String> {
    let mut buffer = [0_u8; 4096];
    check(fill(buffer.as_mut_ptr().cast(), buffer.len()))?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into())
}
