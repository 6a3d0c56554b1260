//! One front end's connection: QEMU's, or a libblkio program's.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};
use vhost::vhost_user::message::{BackendReq, FrontendReq};
use vhost::vhost_user::{BackendReqHandler, Error};
use zerocopy::IntoBytes;

use super::device::Device;
use super::lock;

/// A message's flags: version 1, and no reply wanted.
const VERSION: u32 = 1;

const NOT_NEGOTIATED: &str = "the front end was dropped for using a feature that it has not negotiated, \
    so its guest's requests hang. QEMU before 9.1 does that for good once an export has been restarted \
    while the guest was paused, arriving or booting. Give the guest a new QEMU: with --migratable, \
    pause it, and then migrate it or save and restore it; otherwise shut it down and start it again";

/// Who has ended a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EndedBy {
    Frontend,
    Export,
}

pub struct Frontend {
    socket: UnixStream,
    handler: BackendReqHandler<Mutex<Device>>,
    device: Arc<Mutex<Device>>,
    /// The socket for messages of our own.
    backend_channel: Option<OwnedFd>,
}

impl Frontend {
    pub fn new(socket: UnixStream, device: Device) -> std::io::Result<Self> {
        let device = Arc::new(Mutex::new(device));
        let handler = BackendReqHandler::from_stream(socket.try_clone()?, device.clone());
        Ok(Self { socket, handler, device, backend_channel: None })
    }

    pub fn device(&self) -> MutexGuard<'_, Device> {
        lock(&self.device)
    }

    /// Acts on the next message. Returns `None` if the connection goes on.
    pub fn handle_message(&mut self) -> Option<EndedBy> {
        self.backend_channel = self.peek_backend_channel().or(self.backend_channel.take());
        match self.handler.handle_request() {
            Ok(()) => None,
            Err(Error::ReqHandlerError(why)) => {
                log::error!("a message of the front end was refused: {why}");
                None
            }
            Err(Error::Disconnected | Error::SocketBroken(_)) => Some(EndedBy::Frontend),
            Err(Error::InactiveOperation(_)) => {
                log::error!("{NOT_NEGOTIATED}");
                Some(EndedBy::Export)
            }
            Err(why) => {
                log::error!("the front end was dropped: {why}");
                Some(EndedBy::Export)
            }
        }
    }

    /// The `vhost` crate keeps that socket to itself, and cannot announce a change on it. Peeking at
    /// its message gives us a duplicate.
    fn peek_backend_channel(&self) -> Option<OwnedFd> {
        let (mut kind, mut space) =
            (0u32, [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(kind.as_mut_bytes())],
            &mut ancillary,
            flags,
        )
        .ok()?;
        let RecvAncillaryMessage::ScmRights(mut passed) = ancillary.drain().next()? else {
            return None;
        };
        passed.next().filter(|_| kind == u32::from(FrontendReq::SET_BACKEND_REQ_FD))
    }

    /// Call when no message has come for a moment. QEMU 7.2 would act on an announcement even while
    /// it waits for a reply, and then mix up the two replies.
    pub fn on_quiet(&self) {
        let mut device = self.device();
        device.on_quiet();
        // A front end that has reconnected does not read the size again by itself.
        let capacity = Some(device.disk.geometry().capacity);
        let is_news = device.known_capacity != capacity && device.announced_capacity != capacity;
        if let Some(channel) =
            self.backend_channel.as_ref().filter(|_| is_news && device.is_running())
        {
            let message = [BackendReq::CONFIG_CHANGE_MSG.into(), VERSION, 0];
            if net::send(channel, message.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
                .is_ok()
            {
                device.announced_capacity = capacity;
            }
        }
    }
}

impl AsFd for Frontend {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
