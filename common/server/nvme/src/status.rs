//! How a command has ended.

use zcstore_protocol::control::Cause;

const DO_NOT_RETRY: u16 = 1 << 14;

/// A status code with its type, and whether the host should try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub(crate) u16);

impl Status {
    pub(crate) const SUCCESS: Self = Self(0);
    pub(crate) const INVALID_OPCODE: Self = Self::lasting(0x01);
    pub(crate) const INVALID_FIELD: Self = Self::lasting(0x02);
    pub(crate) const INTERNAL_ERROR: Self = Self::lasting(0x06);
    pub(crate) const INVALID_NAMESPACE: Self = Self::lasting(0x0B);
    pub(crate) const OUT_OF_SEQUENCE: Self = Self::lasting(0x0C);
    pub(crate) const INVALID_SGL_LENGTH: Self = Self::lasting(0x0F);
    pub(crate) const INVALID_SGL_TYPE: Self = Self::lasting(0x11);
    pub(crate) const INVALID_SGL_OFFSET: Self = Self::lasting(0x16);
    pub(crate) const WRITE_PROTECTED: Self = Self::lasting(0x20);
    /// The same command is likely to succeed on the same controller.
    pub(crate) const TRANSIENT_TRANSPORT_ERROR: Self = Self(0x22);
    pub(crate) const LBA_OUT_OF_RANGE: Self = Self::lasting(0x80);
    pub(crate) const CAPACITY_EXCEEDED: Self = Self::lasting(0x81);
    pub(crate) const EVENT_LIMIT_EXCEEDED: Self = Self::lasting(0x105);
    pub(crate) const INVALID_LOG_PAGE: Self = Self::lasting(0x109);
    pub(crate) const NOT_SAVEABLE: Self = Self::lasting(0x10D);
    pub(crate) const NOT_CHANGEABLE: Self = Self::lasting(0x10E);
    pub(crate) const INCOMPATIBLE_FORMAT: Self = Self::lasting(0x180);
    pub(crate) const BUSY: Self = Self(0x181);
    pub(crate) const INVALID_CONNECT: Self = Self::lasting(0x182);
    pub(crate) const INVALID_HOST: Self = Self::lasting(0x184);
    pub(crate) const AUTHENTICATION_REQUIRED: Self = Self::lasting(0x191);
    pub(crate) const WRITE_FAULT: Self = Self::lasting(0x280);
    pub(crate) const READ_ERROR: Self = Self::lasting(0x281);
    /// The host should use another path.
    pub(crate) const PATH_INACCESSIBLE: Self = Self(0x302);

    const fn lasting(code: u16) -> Self {
        Self(code | DO_NOT_RETRY)
    }

    /// What tells a host that it cannot connect. Linux gives a disk up at a refusal that lasts, so
    /// only one that needs an operator does.
    pub(crate) fn of_refusal(cause: Cause) -> Self {
        match cause {
            Cause::NoSuchVolume | Cause::OtherVolume => Self::INVALID_CONNECT,
            Cause::Denied | Cause::Claimed | Cause::Evicted => Self::INVALID_HOST,
            Cause::OtherWriter | Cause::Rebooted | Cause::Unsupported => Self::INVALID_HOST,
            _ => Self::BUSY,
        }
    }
}
