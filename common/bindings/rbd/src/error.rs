//! What can go wrong with Ceph, each with its fix.

use std::ffi::c_int;
use std::io;

/// Linux's `ESHUTDOWN`, which Ceph gives a client that it has blocklisted.
const BLOCKLISTED: c_int = 108;

/// A failure of Ceph, or a mistake in what was asked of it.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what it is")]
pub enum Error {
    #[error("librbd of Ceph 16 or later cannot be loaded ({0}); install it, as Debian's librbd1")]
    NoLibrary(String),
    #[error("Ceph's configuration {0} cannot be read: {1}; give another with --ceph-conf")]
    BadConfiguration(String, io::Error),
    #[error(
        "no Ceph monitor is configured; give --ceph-conf or CEPH_CONF a file that has mon_host"
    )]
    NoConfiguration,
    #[error(
        "no Ceph monitor answers at {0}; check the network, and that most monitors are running"
    )]
    NoMonitor(String),
    #[error(
        "there is no key for Ceph's client.{user} in {keyring}; put its keyring there, readable by this user, or give another --ceph-user"
    )]
    NoKey { user: String, keyring: String },
    #[error(
        "Ceph does not accept the key of client.{0}; compare it with `ceph auth get client.{0}`"
    )]
    WrongKey(String),
    #[error(
        "Ceph does not allow client.{user} to {action}; give it the caps `mon 'profile rbd' osd 'profile rbd'`"
    )]
    NotAllowed { user: String, action: String },
    #[error(
        "Ceph has not answered within {0:?}; `ceph health detail` shows whether the pool has enough OSDs"
    )]
    NoAnswer(std::time::Duration),
    #[error("Ceph has no pool '{0}'; `ceph osd pool ls` lists those that it has")]
    NoPool(String),
    #[error("Ceph has no image {0}; look for it with `rbd ls -l` and `rbd trash ls`")]
    NoImage(String),
    #[error("Ceph has no snapshot {0}; `rbd snap ls` lists those of the image")]
    NoSnapshot(String),
    /// The image must get no new client as it is now.
    #[error("{0}")]
    Unfit(String),
    /// A handle that is open on the image can no longer be trusted.
    #[error("{0}")]
    Changed(String),
    #[error("the image can only be read, since {0}")]
    OnlyReadable(String),
    #[error(
        "Ceph has blocklisted this target's client, as it does when another takes an image over"
    )]
    Blocklisted,
    #[error("another client of Ceph has the image's lock, and does not hand it over")]
    Locked,
    #[error(
        "another target is just taking the image's lock; try again, or wait half a minute if it has died"
    )]
    LockMoving,
    #[error("this target no longer has the image's lock: {0}")]
    LockLost(&'static str),
    #[error(
        "an earlier holder of the image is blocklisted only until {until}, and could then overwrite newer data; wait until then, or as Ceph's administrator run `ceph osd blocklist rm {address} && ceph osd blocklist add {address} {seconds}`"
    )]
    EntryLapses { address: String, until: String, seconds: u32 },
    #[error("Ceph cannot {0}: {1}")]
    Failed(String, io::Error),
}

/// The result of a call that returns a negative error number.
pub(crate) fn check(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(result.saturating_neg()))
}

impl Error {
    pub(crate) fn of(error: io::Error, user: &str, action: &str) -> Self {
        match error.kind() {
            _ if error.raw_os_error() == Some(BLOCKLISTED) => Self::Blocklisted,
            io::ErrorKind::PermissionDenied => {
                Self::NotAllowed { user: user.into(), action: action.into() }
            }
            _ => Self::Failed(action.into(), error),
        }
    }

    pub(crate) fn garbled(action: &str) -> Self {
        Self::Failed(action.into(), io::Error::other("its answer cannot be understood"))
    }

    /// Whether a call failed with this kind of error.
    pub fn is(&self, kind: io::ErrorKind) -> bool {
        matches!(self, Self::Failed(_, error) if error.kind() == kind)
    }

    /// What a request's error means, if its client has lost the image's lock or the whole cluster.
    pub fn loss(error: &io::Error) -> Option<Self> {
        match error.kind() {
            _ if error.raw_os_error() == Some(BLOCKLISTED) => Some(Self::Blocklisted),
            io::ErrorKind::ReadOnlyFilesystem | io::ErrorKind::ResourceBusy => {
                Some(Self::LockLost("librbd has refused a write"))
            }
            _ => None,
        }
    }
}
