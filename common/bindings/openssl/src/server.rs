//! One session on a non-blocking socket. It has no certificate, so only a key can open it.

use std::ffi::{CStr, c_char, c_int, c_long, c_ulong, c_void};
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::ptr::{NonNull, null_mut};
use std::sync::{LazyLock, Mutex, PoisonError};

use zcstore_os::Span;

type Handle = *mut c_void;
type FindSession = unsafe extern "C" fn(Handle, *const u8, usize, *mut Handle) -> c_int;

zcstore_os::dynamic_library! {
    Api = "libssl.so.3";
    TLS_server_method() -> Handle;
    SSL_CTX_new(Handle) -> Handle;
    SSL_CTX_ctrl(Handle, c_int, c_long, *mut c_void) -> c_long;
    SSL_CTX_set_options(Handle, u64) -> u64;
    SSL_CTX_set_num_tickets(Handle, usize) -> c_int;
    SSL_CTX_set_ciphersuites(Handle, *const c_char) -> c_int;
    SSL_CTX_set_psk_find_session_callback(Handle, FindSession);
    SSL_new(Handle) -> Handle;
    SSL_free(Handle);
    SSL_set_fd(Handle, c_int) -> c_int;
    SSL_set_accept_state(Handle);
    SSL_set_ex_data(Handle, c_int, *mut c_void) -> c_int;
    SSL_get_ex_data(Handle, c_int) -> *mut c_void;
    SSL_read(Handle, *mut u8, c_int) -> c_int;
    SSL_write(Handle, *const u8, c_int) -> c_int;
    SSL_get_error(Handle, c_int) -> c_int;
    SSL_CIPHER_find(Handle, *const u8) -> Handle;
    SSL_SESSION_new() -> Handle;
    SSL_SESSION_free(Handle);
    SSL_SESSION_set1_master_key(Handle, *const u8, usize) -> c_int;
    SSL_SESSION_set_cipher(Handle, Handle) -> c_int;
    SSL_SESSION_set_protocol_version(Handle, c_int) -> c_int;
    ERR_clear_error();
    ERR_get_error() -> c_ulong;
    ERR_reason_error_string(c_ulong) -> *const c_char;
}

const TLS_1_3: c_int = 0x0304;
const SUITES: &CStr = c"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384";

/// The commands of `SSL_CTX_ctrl`.
const SET_MODE: c_int = 33;
const SET_READ_AHEAD: c_int = 41;
const SET_SESSION_CACHE: c_int = 44;
const SET_OLDEST_VERSION: c_int = 123;

/// A write may take a part, and may be repeated from a buffer that has moved.
const PARTIAL_WRITES: c_long = 0b11;
/// A stream may end without a farewell, and no session is resumed.
const OPTIONS: u64 = 1 << 7 | 1 << 14;

const ERROR_SSL: c_int = 1;
const WANT_READ: c_int = 2;
const WANT_WRITE: c_int = 3;

struct Context(Api, NonNull<c_void>);

// SAFETY: a context that is no longer changed may be used by any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

static CONTEXT: LazyLock<Result<Context, String>> = LazyLock::new(|| {
    let api = Api::load().map_err(|why| format!("{why}; install OpenSSL 3 (Debian: libssl3)"))?;
    // SAFETY: each call gets a live context, and arguments of the kind that its manual page gives.
    unsafe {
        let context = (api.SSL_CTX_new)((api.TLS_server_method)());
        let made = NonNull::new(context).ok_or("OpenSSL cannot make a context")?;
        let control = |command, value| (api.SSL_CTX_ctrl)(context, command, value, null_mut());
        control(SET_MODE, PARTIAL_WRITES);
        control(SET_READ_AHEAD, 1);
        control(SET_SESSION_CACHE, 0);
        (api.SSL_CTX_set_options)(context, OPTIONS);
        (api.SSL_CTX_set_psk_find_session_callback)(context, find_session);
        let is_set = control(SET_OLDEST_VERSION, TLS_1_3.into()) == 1
            && (api.SSL_CTX_set_num_tickets)(context, 0) == 1
            && (api.SSL_CTX_set_ciphersuites)(context, SUITES.as_ptr()) == 1;
        is_set.then_some(Context(api, made)).ok_or("OpenSSL does not offer TLS 1.3".into())
    }
});

/// Whether OpenSSL can be loaded.
pub fn check_library() -> Result<(), String> {
    CONTEXT.as_ref().map(drop).map_err(Clone::clone)
}

/// Gives the key for a client's identity: 32 bytes for SHA-256, or 48 for SHA-384.
pub type FindKey = Box<dyn Fn(&[u8]) -> Option<Vec<u8>> + Send>;

struct Keys {
    find: FindKey,
    /// The last identity that had a key. OpenSSL looks no further once it has one that it can use.
    identity: Mutex<Option<Vec<u8>>>,
}

unsafe extern "C" fn find_session(
    ssl: Handle,
    identity: *const u8,
    bytes: usize,
    found: *mut Handle,
) -> c_int {
    let Ok(Context(api, _)) = &*CONTEXT else { return 0 };
    // SAFETY: OpenSSL passes a live connection, whose data is its server's `Keys`, an identity of this
    // length, and a place for a session, which it then owns.
    unsafe {
        *found = null_mut();
        let keys = &*(api.SSL_get_ex_data)(ssl, 0).cast::<Keys>();
        let identity = if bytes == 0 { &[] } else { std::slice::from_raw_parts(identity, bytes) };
        let Some(key) = (keys.find)(identity) else { return 1 };
        let suite =
            (api.SSL_CIPHER_find)(ssl, [0x13, if key.len() == 32 { 1 } else { 2 }].as_ptr());
        let session = (api.SSL_SESSION_new)();
        if session.is_null()
            || suite.is_null()
            || (api.SSL_SESSION_set1_master_key)(session, key.as_ptr(), key.len()) != 1
            || (api.SSL_SESSION_set_cipher)(session, suite) != 1
            || (api.SSL_SESSION_set_protocol_version)(session, TLS_1_3) != 1
        {
            (api.SSL_SESSION_free)(session);
            return 0;
        }
        *keys.identity.lock().unwrap_or_else(PoisonError::into_inner) = Some(identity.into());
        *found = session;
    }
    1
}

/// The server's end of one session. The first reads carry out the handshake.
pub struct TlsServer {
    api: &'static Api,
    ssl: NonNull<c_void>,
    keys: NonNull<Keys>,
}

// SAFETY: a connection belongs to no thread, and only its owner uses it and its keys.
unsafe impl Send for TlsServer {}

impl TlsServer {
    /// One on `stream`, which its owner keeps open for as long as it is used.
    pub fn new(stream: &TcpStream, find: FindKey) -> io::Result<Self> {
        let Context(api, context) =
            CONTEXT.as_ref().map_err(|why| io::Error::other(why.clone()))?;
        // SAFETY: the context lives for ever, and the keys until the connection has been freed.
        unsafe {
            let ssl =
                NonNull::new((api.SSL_new)(context.as_ptr())).ok_or(ErrorKind::OutOfMemory)?;
            let keys =
                NonNull::from(Box::leak(Box::new(Keys { find, identity: Mutex::default() })));
            let server = Self { api, ssl, keys };
            (api.SSL_set_accept_state)(ssl.as_ptr());
            let is_set = (api.SSL_set_ex_data)(ssl.as_ptr(), 0, keys.as_ptr().cast()) == 1
                && (api.SSL_set_fd)(ssl.as_ptr(), stream.as_raw_fd()) == 1;
            is_set.then_some(server).ok_or(ErrorKind::OutOfMemory.into())
        }
    }

    /// The identity whose key the client has proved, once a read has brought anything.
    pub fn identity(&self) -> Option<Vec<u8>> {
        // SAFETY: the keys live as long as this does.
        unsafe { self.keys.as_ref() }
            .identity
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    /// Returns how many bytes have come, which is 0 if it would have blocked.
    pub fn read(&mut self, room: Span<'_>) -> io::Result<usize> {
        // SAFETY: the span is writable for at least this many bytes.
        self.call(room, |api, ssl, bytes| unsafe { (api.SSL_read)(ssl, room.as_ptr(), bytes) })
    }

    /// The same for sending. After a 0, the next call has to start with the same bytes.
    pub fn write(&mut self, data: Span<'_>) -> io::Result<usize> {
        // SAFETY: the span is readable for at least this many bytes.
        self.call(data, |api, ssl, bytes| unsafe { (api.SSL_write)(ssl, data.as_ptr(), bytes) })
    }

    fn call(
        &mut self,
        span: Span<'_>,
        call: impl FnOnce(&Api, Handle, c_int) -> c_int,
    ) -> io::Result<usize> {
        let (api, ssl) = (self.api, self.ssl.as_ptr());
        // SAFETY: the connection is alive, and an error's reason is null or a static string.
        unsafe {
            (api.ERR_clear_error)();
            let result = call(api, ssl, span.bytes().try_into().unwrap_or(c_int::MAX));
            match (result, (api.SSL_get_error)(ssl, result)) {
                (1.., _) => Ok(result as usize),
                (_, WANT_READ | WANT_WRITE) => Ok(0),
                (_, ERROR_SSL) => {
                    let reason = NonNull::new(
                        (api.ERR_reason_error_string)((api.ERR_get_error)()).cast_mut(),
                    );
                    let reason =
                        reason.map_or(c"no reason", |reason| CStr::from_ptr(reason.as_ptr()));
                    Err(io::Error::new(ErrorKind::PermissionDenied, reason.to_string_lossy()))
                }
                _ => Err(ErrorKind::UnexpectedEof.into()),
            }
        }
    }
}

impl Drop for TlsServer {
    fn drop(&mut self) {
        // SAFETY: both are freed only here, and the keys came from a box.
        unsafe {
            (self.api.SSL_free)(self.ssl.as_ptr());
            drop(Box::from_raw(self.keys.as_ptr()));
        }
    }
}
