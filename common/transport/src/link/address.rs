//! Where the two ends of a link are.

use std::io;
use std::net::{SocketAddr, TcpStream};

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
    // A dual-stack socket shows an IPv4 peer as an IPv6 one.
    let plain = |address: SocketAddr| match address.ip().to_canonical() {
        ip if ip == address.ip() => address,
        ip => SocketAddr::new(ip, address.port()),
    };
    Ok(Route::new(plain(stream.local_addr()?), plain(stream.peer_addr()?)))
}
