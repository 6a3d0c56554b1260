//! How to open a disk.

use std::time::Duration;

use zcstore_protocol::{control, limits};

use crate::{Access, Error, Geometry, Options};

/// What [`Disk::open`](crate::Disk::open) needs to know. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DiskOptions {
    /// How each connection is opened. Here the access is [`Access::Exclusive`] by default. With
    /// any other, a write to part of a block is refused, since it could undo another client's.
    pub connection: Options,
    /// How long requests are held for a relay or target that has been lost (60 s). After that they
    /// fail until there is a connection again. [`Duration::MAX`] holds them for ever.
    pub reconnect_timeout: Duration,
    /// Fence the volume's present writers, and claim it. It applies only to a client's first
    /// admission, and needs [`Access::Exclusive`].
    pub take_over: bool,
    /// If the client in the state file cannot be resumed, warn and start as a new client rather
    /// than fail. Set it only if nothing still relies on what that client has read or written. An evicted client fails
    /// either way.
    pub start_afresh: bool,
    /// Fail rather than start afresh if that would leave a lasting claim behind on a durable volume,
    /// because the options no longer lead to that volume.
    pub guard_claim: bool,
    /// Have the claim only when [told to](crate::Disk::hand_over). Not a stable interface.
    #[doc(hidden)]
    pub stands_by: bool,
    pub(crate) purpose: Purpose,
}

/// Which of the library's types a disk lies under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Disk,
    /// It ends with its first connection.
    Connection,
    /// The same, and it only asks for summaries.
    Monitor(control::Access),
}

impl Default for DiskOptions {
    fn default() -> Self {
        Self {
            connection: Options { access: Access::Exclusive, ..Options::default() },
            reconnect_timeout: Duration::from_secs(60),
            take_over: false,
            start_afresh: false,
            guard_claim: false,
            stands_by: false,
            purpose: Purpose::Disk,
        }
    }
}

impl DiskOptions {
    pub(crate) fn of(connection: &Options, purpose: Purpose) -> Self {
        Self { connection: connection.clone(), purpose, ..Self::default() }
    }

    #[inline]
    pub(super) fn reconnects(&self) -> bool {
        self.purpose == Purpose::Disk
    }

    /// Refuses a write to part of a block if other clients may write beside this one.
    #[inline]
    pub(crate) fn check_write(
        &self,
        geometry: &Geometry,
        offset: u64,
        length: u64,
    ) -> Result<(), Error> {
        let is_partial = length > 0 && (offset | length) & (geometry.io_alignment as u64 - 1) != 0;
        if is_partial && self.connection.access == Access::ReadWrite && !geometry.read_only {
            return Err(Error::partial_block(geometry.io_alignment));
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        limits::io_timeout(self.connection.io_timeout).map_err(Error::invalid)?;
        if self.take_over && self.connection.access != Access::Exclusive {
            return Err(Error::invalid("taking a volume over needs exclusive access"));
        }
        Ok(())
    }
}
