//! Users and groups.

use std::fmt;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::str::FromStr;

use nix::unistd::{Group, User};

use crate::Doing;

/// Linux's `NGROUPS_MAX`.
const MAX_GROUPS: usize = 65_536;

/// A user. It parses from a name or a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UserId(pub u32);

/// A group. It parses from a name or a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupId(pub u32);

impl UserId {
    /// The superuser.
    pub const ROOT: Self = Self(0);

    /// The name of the user that the packaged services run as.
    pub const SERVICE_NAME: &str = "zcstore";

    /// This process's effective user.
    pub fn ours() -> Self {
        Self(rustix::process::geteuid().as_raw())
    }

    /// Whether it is this process's user, root, or the user of the packaged services.
    pub fn is_trusted(self) -> bool {
        [Self::ours(), Self::ROOT].contains(&self) || Self::SERVICE_NAME.parse() == Ok(self)
    }
}

fn look_up(
    text: &str,
    kind: &str,
    by_name: impl FnOnce() -> nix::Result<Option<u32>>,
) -> Result<u32, String> {
    text.parse().ok().or_else(|| by_name().ok()?).ok_or_else(|| {
        format!(
            "there is no {kind} '{}' on this machine; give a name or a number",
            text.escape_debug()
        )
    })
}

impl FromStr for UserId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        look_up(text, "user", || Ok(User::from_name(text)?.map(|it| it.uid.as_raw()))).map(Self)
    }
}

impl FromStr for GroupId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        look_up(text, "group", || Ok(Group::from_name(text)?.map(|it| it.gid.as_raw()))).map(Self)
    }
}

impl fmt::Display for UserId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "user {}", self.0)
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group {}", self.0)
    }
}

/// Who is at the other end of a Unix socket, as the kernel vouches.
#[derive(Clone, Debug)]
pub struct Credentials {
    /// The effective user.
    pub user: UserId,
    /// The effective group and the supplementary ones.
    pub groups: Vec<GroupId>,
    /// The process id; 0 if it is in a process namespace that we cannot see.
    pub process: i32,
}

impl Credentials {
    /// Asks the kernel about the peer of `socket`.
    pub fn of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
        let peer = getsockopt(&socket, PeerCredentials).doing("identify the peer")?;
        let others = [64, MAX_GROUPS].into_iter().find_map(|most| peer_groups(socket, most));
        let groups = others.into_iter().flatten().chain([peer.gid()]).map(GroupId).collect();
        Ok(Self { user: UserId(peer.uid()), groups, process: peer.pid() })
    }
}

/// The peer's supplementary groups, if it has no more than `most`.
fn peer_groups(socket: BorrowedFd<'_>, most: usize) -> Option<Vec<libc::gid_t>> {
    let mut groups = vec![0; most];
    let mut bytes = size_of_val(groups.as_slice()) as libc::socklen_t;
    let (fd, place) = (socket.as_raw_fd(), groups.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `bytes` to `place`, which has that many.
    let result =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, place, &mut bytes) };
    groups.truncate(bytes as usize / size_of::<libc::gid_t>());
    (result == 0).then_some(groups)
}
