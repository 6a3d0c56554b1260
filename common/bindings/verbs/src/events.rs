//! What a device reports outside any completion queue: its own failure, and changes of its ports.

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Release};

use zcstore_os::Event;
use zcstore_verbs_sys as sys;

use crate::Device;

/// An asynchronous event, in the library's own words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceEvent {
    /// It was reset or removed. Nothing that was made on it works any more.
    Fatal(String),
    /// The port with this number went down or came up, or its addresses or partitions changed.
    Port(u8, String),
    /// It concerns one queue, whose own completions will fail.
    Queue(String),
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }
}

impl Device {
    /// Signals while [`Self::next_event`] has something.
    pub fn event(&self) -> Event<'_> {
        Event::input(self)
    }

    /// The next event that is waiting.
    pub fn next_event(&self) -> Option<DeviceEvent> {
        let event = match self.read_event() {
            Ok(event) => event,
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                return None;
            }
            // The kernel has taken the device away from this process.
            Err(error) => DeviceEvent::Fatal(error.to_string()),
        };
        if let DeviceEvent::Fatal(_) = event {
            self.has_failed.store(true, Release);
        }
        Some(event)
    }

    /// Whether a fatal event has been read.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Acquire)
    }

    fn read_event(&self) -> io::Result<DeviceEvent> {
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the context is open. The event is acknowledged at once, or destroying the object that it
        // names would wait for ever. Any bits are a port number, and the name is a static string.
        let (port, name) = unsafe {
            if self.library.ibv_get_async_event(self.context.as_ptr(), &mut event) != 0 {
                return Err(io::Error::last_os_error());
            }
            self.library.ibv_ack_async_event(&mut event);
            (
                event.element.port_num as u8,
                CStr::from_ptr(self.library.ibv_event_type_str(event.event_type)),
            )
        };
        let name = name.to_string_lossy().into();
        Ok(match event.event_type {
            sys::IBV_EVENT_DEVICE_FATAL => DeviceEvent::Fatal(name),
            sys::IBV_EVENT_PORT_ACTIVE
            | sys::IBV_EVENT_PORT_ERR
            | sys::IBV_EVENT_LID_CHANGE
            | sys::IBV_EVENT_PKEY_CHANGE
            | sys::IBV_EVENT_SM_CHANGE
            | sys::IBV_EVENT_CLIENT_REREGISTER
            | sys::IBV_EVENT_GID_CHANGE => DeviceEvent::Port(port, name),
            _ => DeviceEvent::Queue(name),
        })
    }
}
