//! The flags that say which Ceph cluster to use.

use std::path::PathBuf;

use clap::Args;
use zcstore_rbd::Login;

/// Which Ceph cluster to use, and as whom.
#[derive(Args, Debug)]
pub struct CephFlags {
    /// The configuration file of the Ceph cluster (default: `$CEPH_CONF`, or else wherever Ceph
    /// normally looks)
    #[arg(long, value_name = "FILE")]
    ceph_conf: Option<PathBuf>,
    /// The cephx user as whom to log in to Ceph (default: admin)
    #[arg(long, value_name = "USER")]
    ceph_user: Option<String>,
}

impl CephFlags {
    /// What they say.
    pub fn login(&self) -> Login {
        Login { configuration: self.ceph_conf.clone(), user: self.ceph_user.clone() }
    }
}
