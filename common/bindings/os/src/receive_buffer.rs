//! Gives a TCP socket a large receive buffer from its start.
//!
//! Linux sizes the buffer by the round-trip time, so on a fast network it stays smaller than a deep
//! queue's data. `SO_RCVBUF` is capped far lower, and would end that tuning for good. But asking to be
//! woken only for many bytes makes room for them, and the room stays when the wish is taken back.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;

const BYTES: i32 = 2 << 20;

/// Makes room, as far as `net.ipv4.tcp_rmem` allows. It is a limit, and takes no memory.
pub fn widen_receive_buffer(stream: &TcpStream) -> io::Result<()> {
    [BYTES, 1].into_iter().try_for_each(|low_water_mark| {
        let (value, size) = ((&raw const low_water_mark).cast(), size_of::<i32>() as _);
        // SAFETY: the call only reads the value, which has that size.
        let result = unsafe {
            libc::setsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, size)
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;
    use std::time::Duration;

    use rustix::net::sockopt::socket_recv_buffer_size;

    use super::*;
    use crate::{Event, wait_for_any};

    #[test]
    fn the_buffer_grows_and_one_byte_still_wakes_its_reader() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        widen_receive_buffer(&ours).unwrap();
        assert!(socket_recv_buffer_size(&ours).unwrap() >= 1 << 20);
        let (mut peer, _) = listener.accept().unwrap();
        peer.write_all(&[1]).unwrap();
        assert_eq!(wait_for_any([Event::input(&ours)], Some(Duration::from_secs(60))), [true]);
    }
}
