//! One RADOS client, which is what Ceph blocklists as a whole, and its pool.

use std::ffi::{CStr, c_int};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::error::{Error, check};
use crate::library::{Functions, Handle, c_text, functions, read_text, text};
use crate::name::ImageName;

/// What no configuration may change.
pub(crate) const FORCED_SETTINGS: [(&str, &str); 6] = [
    // A completed write must survive the death of this process.
    ("rbd_cache", "false"),
    ("rbd_persistent_cache_mode", "disabled"),
    // For when librbd breaks a lock by itself. See `lock.rs`.
    ("rbd_blocklist_on_break_lock", "true"),
    ("rbd_blocklist_expire_seconds", "315360000"),
    // A read would take the lock.
    ("rbd_clone_copy_on_read", "false"),
    // A worker submits requests.
    ("rbd_non_blocking_aio", "true"),
];
/// In seconds.
const TIMEOUTS: [(&str, &str); 5] = [
    ("client_mount_timeout", "5"),
    ("rados_mon_op_timeout", "5"),
    // A client would stay with a silent monitor for half a minute, and could not fail over meanwhile.
    ("mon_client_ping_interval", "2"),
    ("mon_client_ping_timeout", "5"),
    // None, since a request that timed out could still land.
    ("rados_osd_op_timeout", "0"),
];
/// The most that a method of an OSD may return.
const MAX_OUTPUT: usize = 1 << 20;

/// Which cluster to use, and as whom. Ceph's own defaults fill the gaps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Login {
    /// A `ceph.conf`.
    pub configuration: Option<PathBuf>,
    /// A cephx user, with or without `client.` before it.
    pub user: Option<String>,
}

/// A connection to a cluster, for one image.
pub struct Client {
    pub(crate) api: &'static Functions,
    pub(crate) cluster: Handle,
    /// Null until it has connected.
    pub(crate) pool: Handle,
    pub(crate) user: String,
    pub(crate) name: ImageName,
    /// Where the monitors were at the last ping.
    pub(crate) monitors: Mutex<Vec<SocketAddr>>,
    /// The client whose login it shares.
    owner: Option<Arc<Self>>,
}

// SAFETY: librados lets any threads use a cluster and a pool at the same time.
unsafe impl Send for Client {}
// SAFETY: as above.
unsafe impl Sync for Client {}

impl Client {
    /// Connects to the cluster, and finds the image's pool.
    pub fn connect(login: &Login, name: &ImageName) -> Result<Self, Error> {
        let user =
            login.user.as_deref().map_or("admin", |it| it.strip_prefix("client.").unwrap_or(it));
        let (api, id, mut cluster) = (functions()?, c_text(user)?, ptr::null_mut());
        // SAFETY: the name is a C string, and the handle is only written.
        let created = unsafe { (api.rados_create)(&mut cluster, id.as_ptr()) };
        check(created).map_err(|it| Error::of(it, user, "make a client"))?;
        let client = Self {
            api,
            cluster,
            pool: ptr::null_mut(),
            user: user.into(),
            name: name.clone(),
            monitors: Mutex::default(),
            owner: None,
        };
        client.configure(login)?;
        // SAFETY: the cluster is ours, and is not connected yet.
        check(unsafe { (api.rados_connect)(cluster) }).map_err(|it| client.explain_connect(it))?;

        client.with_pool()
    }

    /// The same login, for another image.
    pub fn sibling(self: &Arc<Self>, name: ImageName) -> Result<Arc<Self>, Error> {
        let (user, owner, monitors) = (self.user.clone(), Some(self.clone()), Mutex::default());
        Self { pool: ptr::null_mut(), user, name, monitors, owner, ..**self }
            .with_pool()
            .map(Arc::new)
    }

    fn with_pool(mut self) -> Result<Self, Error> {
        let ImageName { pool, namespace, .. } = self.name.clone();
        let (name, namespace) = (c_text(&pool)?, c_text(namespace.unwrap_or_default())?);
        // SAFETY: the cluster is connected, the name is a C string, and the handle is only written.
        let opened =
            unsafe { (self.api.rados_ioctx_create)(self.cluster, name.as_ptr(), &mut self.pool) };
        self.check_found(opened, "open the pool")?.ok_or(Error::NoPool(pool))?;
        // SAFETY: the pool is open and not shared yet. It copies the name.
        unsafe { (self.api.rados_ioctx_set_namespace)(self.pool, namespace.as_ptr()) };
        Ok(self)
    }

    /// The image that it is for.
    pub fn name(&self) -> &ImageName {
        &self.name
    }

    fn configure(&self, login: &Login) -> Result<(), Error> {
        let path =
            login.configuration.as_ref().map(|it| c_text(it.as_os_str().as_bytes())).transpose()?;
        // SAFETY: the path is a C string, or null for the usual places.
        let read = unsafe {
            (self.api.rados_conf_read_file)(
                self.cluster,
                path.as_deref().map_or(ptr::null(), CStr::as_ptr),
            )
        };
        let named =
            login.configuration.clone().or_else(|| std::env::var_os("CEPH_CONF").map(Into::into));
        match (check(read), named) {
            (Err(error), Some(path)) => {
                return Err(Error::BadConfiguration(path.display().to_string(), error));
            }
            (Err(error), None) if error.kind() != ErrorKind::NotFound => {
                return Err(Error::BadConfiguration("ceph.conf".into(), error));
            }
            _ => {}
        }
        // SAFETY: null stands for CEPH_ARGS.
        let result = unsafe { (self.api.rados_conf_parse_env)(self.cluster, ptr::null()) };
        self.check(result, "read CEPH_ARGS")?;
        for (setting, value) in FORCED_SETTINGS.into_iter().chain(TIMEOUTS) {
            let (name, value) = (c_text(setting)?, c_text(value)?);
            // SAFETY: both are C strings, which it copies.
            let set =
                unsafe { (self.api.rados_conf_set)(self.cluster, name.as_ptr(), value.as_ptr()) };
            check(set).map_err(|_| Error::NoLibrary(format!("it has no setting {setting}")))?;
        }
        Ok(())
    }

    pub(crate) fn setting(&self, name: &CStr) -> String {
        // SAFETY: it writes no more than the buffer's size.
        read_text(|buffer, bytes| unsafe {
            (self.api.rados_conf_get)(self.cluster, name.as_ptr(), buffer, bytes)
        })
        .unwrap_or_default()
    }

    fn explain_connect(&self, error: io::Error) -> Error {
        let (monitors, user) = (self.setting(c"mon_host"), self.user.clone());
        let keyring = self.setting(c"keyring");
        let has_key = |path: &str| {
            std::fs::read_to_string(path).is_ok_and(|it| it.contains(&format!("[client.{user}]")))
        };
        let has_key = keyring.split(',').any(has_key)
            || [c"key", c"keyfile"].iter().any(|it| !self.setting(it).is_empty());
        match error.kind() {
            ErrorKind::NotFound if monitors.is_empty() => Error::NoConfiguration,
            ErrorKind::TimedOut => Error::NoMonitor(monitors),
            _ if !has_key => Error::NoKey { user, keyring },
            ErrorKind::PermissionDenied => Error::WrongKey(user),
            _ => Error::Failed("be reached".into(), error),
        }
    }

    pub(crate) fn check(&self, result: c_int, action: &str) -> Result<usize, Error> {
        check(result).map_err(|error| Error::of(error, &self.user, action))
    }

    /// The same for a call that may find nothing.
    pub(crate) fn check_found(&self, result: c_int, action: &str) -> Result<Option<usize>, Error> {
        match self.check(result, action) {
            Err(error) if error.is(ErrorKind::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    pub(crate) fn pool_id(&self) -> i64 {
        // SAFETY: the pool is open.
        unsafe { (self.api.rados_ioctx_get_id)(self.pool) }
    }

    /// The ids of the cluster and the pool, and the namespace: where an image's id is unique.
    pub fn scope(&self) -> Result<String, Error> {
        // SAFETY: it writes no more than the buffer's size.
        let cluster = read_text(|buffer, bytes| unsafe {
            (self.api.rados_cluster_fsid)(self.cluster, buffer, bytes)
        });
        let cluster = cluster.map_err(|it| Error::of(it, &self.user, "tell its id"))?;
        let pool = self.pool_id();
        Ok(format!("{cluster}/{pool}/{}", self.name.namespace.as_deref().unwrap_or_default()))
    }

    /// This client's addresses, as Ceph prints them.
    pub(crate) fn address_vector(&self) -> Result<String, Error> {
        let mut vector = ptr::null_mut();
        // SAFETY: the cluster is connected, and the pointer is only written.
        let result = unsafe { (self.api.rados_getaddrs)(self.cluster, &mut vector) };
        self.check(result, "tell this client's address")?;
        // SAFETY: it is now a C string of librados, which is copied before it is freed.
        unsafe {
            let copy = text(vector);
            (self.api.rados_buffer_free)(vector);
            Ok(copy)
        }
    }

    /// Has a monitor run a command. Returns its output, or null if that is not JSON.
    pub(crate) fn command(&self, command: &Value, action: &str) -> Result<Value, Error> {
        let (command, mut output, mut bytes) = (c_text(command.to_string())?, ptr::null_mut(), 0);
        // SAFETY: there is one command, which is a C string, and no input. The output is null or a
        // buffer of librados with its length. The status text is not asked for.
        let (result, output) = unsafe {
            let result = (self.api.rados_mon_command)(
                self.cluster,
                &command.as_ptr(),
                1,
                c"".as_ptr(),
                0,
                &mut output,
                &mut bytes,
                ptr::null_mut(),
                ptr::null_mut(),
            );
            (result, self.api.take_buffer(output, bytes))
        };
        self.check(result, action)?;
        Ok(serde_json::from_slice(&output).unwrap_or_default())
    }

    /// From now on, an OSD learns of every blocklist entry so far before it serves this client.
    pub fn wait_for_latest_map(&self) -> Result<(), Error> {
        // SAFETY: the cluster is connected.
        let result = unsafe { (self.api.rados_wait_for_latest_osdmap)(self.cluster) };
        self.check(result, "give its latest map").map(drop)
    }

    /// Has an OSD run a method of its `rbd` class on an object, and returns the method's output.
    pub(crate) fn call(
        &self,
        object: &str,
        method: &CStr,
        input: &[u8],
        action: &str,
    ) -> Result<Vec<u8>, Error> {
        self.call_in(self.pool, object, method, input, action)
    }

    /// The same in another of this client's open pools.
    pub(crate) fn call_in(
        &self,
        pool: Handle,
        object: &str,
        method: &CStr,
        input: &[u8],
        action: &str,
    ) -> Result<Vec<u8>, Error> {
        let (object, mut output) = (c_text(object)?, vec![0; MAX_OUTPUT]);
        // SAFETY: the names are C strings, and both buffers have the lengths that are given.
        let result = unsafe {
            (self.api.rados_exec)(
                pool,
                object.as_ptr(),
                c"rbd".as_ptr(),
                method.as_ptr(),
                input.as_ptr(),
                input.len(),
                output.as_mut_ptr(),
                output.len(),
            )
        };
        output.truncate(self.check(result, action)?);
        Ok(output)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: every image, pool and sibling holds its client, so nothing uses the handles again.
        unsafe {
            if !self.pool.is_null() {
                (self.api.rados_ioctx_destroy)(self.pool);
            }
            if self.owner.is_none() {
                (self.api.rados_shutdown)(self.cluster);
            }
        }
    }
}
