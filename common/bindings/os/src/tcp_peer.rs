//! Who owns the other end of a TCP connection, if that end is in our network namespace.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::{Doing, UserId};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u8 = 10;
/// The sizes of `nlmsghdr` with `inet_diag_req_v2`, and with `inet_diag_msg`.
const REQUEST_BYTES: u32 = 72;
const ANSWER_BYTES: usize = 88;
/// Where such an answer has its socket's state, user and inode.
const STATE: usize = 17;
const USER: usize = 80;
const INODE: usize = 84;

/// The user whose process has the other end of `stream` open. There is none if that end is
/// elsewhere, has been closed, or has not been accepted yet.
pub fn tcp_peer_user(stream: &TcpStream) -> io::Result<Option<UserId>> {
    let (theirs, ours) = (stream.peer_addr()?, stream.local_addr()?);
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let found = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)
        .map_err(io::Error::from)
        .and_then(|netlink| ask_kernel(&netlink, theirs, ours));
    // Sandboxes lack the look-up, and so does a kernel whose modules are missing.
    found.or_else(|_| search_tables(theirs, ours)).doing("identify the peer")
}

/// Linux gives a socket that no process has the inode 0, and often the user 0 too.
fn owner(user: u32, inode: u64) -> Option<UserId> {
    (inode != 0).then_some(UserId(user))
}

fn ask_kernel(netlink: &OwnedFd, from: SocketAddr, to: SocketAddr) -> io::Result<Option<UserId>> {
    let octets = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let (family, interface) = match from {
        SocketAddr::V6(from) if from.ip().to_canonical().is_ipv6() => {
            (libc::AF_INET6, from.scope_id())
        }
        _ => (libc::AF_INET, 0),
    };
    let (any_state, no_cookie) = ([0xff; 4], [0xff; 8]);
    let request = [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &any_state,
        &from.port().to_be_bytes(),
        &to.port().to_be_bytes(),
        &octets(from),
        &octets(to),
        &interface.to_ne_bytes(),
        &no_cookie,
    ];
    net::send(netlink, &request.concat(), SendFlags::empty())?;
    let mut answer = [0; ANSWER_BYTES];
    net::recv(netlink, &mut answer, RecvFlags::DONTWAIT)?;
    if answer[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Err(ErrorKind::NotFound.into());
    }
    let word = |offset: usize| u32::from_ne_bytes(answer.as_chunks().0[offset / 4]);
    // With no such connection, the answer is about whatever listens on that port.
    Ok(owner(word(USER), word(INODE).into()).filter(|_| answer[STATE] != TCP_LISTEN))
}

/// This takes longer the more sockets the machine has.
fn search_tables(from: SocketAddr, to: SocketAddr) -> io::Result<Option<UserId>> {
    let wanted = [from, to].map(|address| Some((address.ip().to_canonical(), address.port())));
    let tables = [Some(File::open("/proc/net/tcp")?), File::open("/proc/net/tcp6").ok()];
    for line in tables.into_iter().flatten().flat_map(|table| BufReader::new(table).lines()) {
        if let [_, from, to, _, _, _, _, user, _, inode, ..] =
            Vec::from_iter(line?.split_whitespace())[..]
            && [from, to].map(parse_address) == wanted
            && let (Ok(user), Ok(inode)) = (user.parse(), inode.parse())
        {
            return Ok(owner(user, inode));
        }
    }
    Ok(None)
}

/// The tables print an address as the 32-bit words that it has in memory.
fn parse_address(text: &str) -> Option<(IpAddr, u16)> {
    let (ip, port) = text.split_once(':')?;
    let mut octets = u128::from_str_radix(ip, 16).ok()?.to_be_bytes();
    for word in octets.as_chunks_mut().0 {
        *word = u32::from_be_bytes(*word).to_ne_bytes();
    }
    let ip = match ip.len() {
        8 => IpAddr::from(*octets.last_chunk::<4>()?),
        _ => IpAddr::from(octets).to_canonical(),
    };
    Some((ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn only_an_end_that_a_process_has_open_has_a_user() {
        let users = |stream: &TcpStream| {
            let (theirs, ours) = (stream.peer_addr().unwrap(), stream.local_addr().unwrap());
            [tcp_peer_user(stream).unwrap(), search_tables(theirs, ours).unwrap()]
        };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let dialed = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert_eq!(users(&dialed), [None; 2]);
        let (accepted, _) = listener.accept().unwrap();
        assert_eq!([users(&dialed), users(&accepted)], [[Some(UserId::ours()); 2]; 2]);
        drop(dialed);
        // A child that another test is starting has the descriptor until its `exec`.
        assert!((0..10_000).any(|_| users(&accepted) == [None; 2]));
    }

    #[test]
    #[cfg(target_endian = "little")]
    fn the_tables_addresses_are_read_in_both_families() {
        for (text, ip) in [
            ("0100007F:1CFC", "127.0.0.1"),
            ("0000000000000000FFFF00000100007F:1CFC", "127.0.0.1"),
            ("000080FE000000000000000005000000:1CFC", "fe80::5"),
        ] {
            assert_eq!(parse_address(text), Some((ip.parse().unwrap(), 7420)));
        }
    }
}
