//! What zcstore needs from Linux, behind safe types.
//!
//! Internal to zcstore: this crate's interface may change in any release.

// A build for another system gets the one error. Unlike a macro of ours, rustfmt looks inside this.
cfg_if::cfg_if! { if #[cfg(not(target_os = "linux"))] {
    compile_error!("zcstore runs on Linux only: it needs memfd, epoll and abstract Unix sockets");
} else {
    #[allow(unsafe_code)]
    mod accounts;
    mod access_lock;
    mod alarm;
    pub mod byte_lock;
    mod clock;
    #[allow(unsafe_code)]
    mod copy;
    #[allow(unsafe_code)]
    pub mod disk;
    mod doorbell;
    mod dynamic;
    mod error;
    #[allow(unsafe_code)]
    mod heap;
    pub mod host;
    #[allow(unsafe_code)]
    mod huge_pages;
    mod linger;
    mod memfd;
    #[allow(unsafe_code)]
    mod memory;
    mod pacer;
    mod packet;
    mod poller;
    mod predecessor;
    #[allow(unsafe_code)]
    mod receive_buffer;
    #[allow(unsafe_code)]
    mod region;
    mod rlimit;
    #[allow(unsafe_code)]
    mod scatter;
    #[allow(unsafe_code)]
    mod sigbus;
    mod socket_file;
    mod spare;
    #[allow(unsafe_code)]
    mod splice;
    mod tcp_listeners;
    mod tcp_peer;
    mod thread;
    #[allow(unsafe_code)]
    mod uring;
    #[allow(unsafe_code)]
    mod vectored;

    pub use access_lock::{AccessLock, is_exiting};
    pub use accounts::{Credentials, GroupId, UserId};
    pub use alarm::Alarm;
    pub use clock::{Clock, SystemClock};
    pub use copy::Streamer;
    pub use doorbell::Doorbell;
    pub use error::Doing;
    pub use heap::share_heap_if_limited;
    pub use huge_pages::describe_pages;
    pub use linger::Linger;
    pub use memfd::MemoryFile;
    pub use memory::{Memory, Span};
    pub use pacer::Pacer;
    pub use packet::{Packet, PacketListener, PacketSocket, SocketName};
    pub use poller::{Event, OwnedEvent, Poller, Waker, wait_for_any};
    pub use predecessor::outwait_predecessor;
    pub use receive_buffer::widen_receive_buffer;
    pub use region::{RegionAddress, Piece, Region};
    pub use rlimit::Headroom;
    pub use scatter::ScatterList;
    pub use socket_file::SocketFile;
    pub use spare::{Accepted, accept_with_spare};
    pub use splice::Splicer;
    pub use tcp_listeners::{TcpListeners, listen_at_each};
    pub use tcp_peer::tcp_peer_user;
    pub use thread::spawn_thread;
    pub use uring::{DiskIo, DiskIoKind, DiskRing};
    pub use vectored::{receive_spans, send_spans};
}}
