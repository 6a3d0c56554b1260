//! Where the two ends of a link are.

use std::io;
use std::net::TcpStream;

use zcstore_os::{UserId, host};
use zcstore_protocol::control::Site;

use crate::Route;

/// Where this process runs.
pub fn our_site() -> Site {
    Site { machine: host::socket_namespace(), user: UserId::ours().0 }
}

/// Makes `stream` prompt and non-blocking, and returns its addresses.
pub fn prepare(stream: &TcpStream) -> io::Result<Route> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    Ok(Route::new(stream.local_addr()?, stream.peer_addr()?))
}
