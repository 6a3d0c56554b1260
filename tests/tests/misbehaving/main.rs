//! Peers that break the protocol, against the real programs. Each may harm its own connection, or
//! its own link, and nothing else.
//!
//! The mocks speak the wire formats of `docs/protocol.md` by themselves, so they also hold the
//! programs to that page.

#![expect(clippy::unwrap_used, reason = "these functions are tests, called by generated ones")]

mod bad_initiator;
mod bad_relay;
mod bad_target;
mod direct;
mod fencing;
mod limits;
mod live;
mod mock;
mod rig;
mod segments;
mod unsound;

/// Runs tests that take a fabric on both of those that need no device.
macro_rules! on_shm_and_tcp {
    ($($test:ident),* $(,)?) => {
        zcstore_harness::suite!(shm, Wire::Shm, [], [$($test),*]);
        zcstore_harness::suite!(tcp, Wire::Tcp, [], [$($test),*]);
    };
}
use on_shm_and_tcp;
