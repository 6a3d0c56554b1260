//! Sleeping until a queue's device interrupts.

use std::io::ErrorKind;
use std::os::fd::AsRawFd;

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use super::Queue;
use crate::PATIENCE;

/// One queue's interrupt line. It is edge-triggered, so an interrupt costs the driver one system call.
pub struct Interrupts(Epoll);

impl Interrupts {
    /// Watches `queue`. The device interrupts only after [`Queue::want_interrupt`].
    pub fn of(queue: &Queue) -> Self {
        let epoll = Epoll::new().unwrap();
        let edge = EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, 0);
        epoll.ctl(ControlOperation::Add, queue.call.as_raw_fd(), edge).unwrap();
        Self(epoll)
    }

    /// Sleeps, unless the device has interrupted since the last call. It may wake early.
    #[track_caller]
    pub fn wait(&self) {
        match self.0.wait(PATIENCE.as_millis() as i32, &mut [EpollEvent::default()]) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            events => assert_eq!(events.unwrap(), 1, "gave up waiting for an interrupt"),
        }
    }
}
