//! Who a disk is to the target, and whether a new connection leads to the volume that it left.
//! Nothing here does I/O or reads a clock.

use zcstore_protocol::control::{
    Admission, BootId, Cause, Client, ClientId, Epoch, Fault, Intent, Lineage, Role,
};

use crate::connection::Negotiated;
use crate::{Access, Error};

/// What makes a restarted disk the same client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub client: ClientId,
    /// That of the latest attempt to connect.
    pub epoch: Epoch,
    pub access: Access,
    pub boot: BootId,
    /// `None` until the first admission.
    pub volume: Option<KnownVolume>,
    /// Why it has given the volume up, if it has.
    pub fault: Option<Cause>,
}

/// The volume as the latest admission described it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KnownVolume {
    pub lineage: Lineage,
    pub admission: Admission,
}

impl Identity {
    pub fn new(client: ClientId, access: Access, boot: BootId) -> Self {
        Self { client, epoch: Epoch::default(), access, boot, volume: None, fault: None }
    }

    /// Starts an attempt to connect. Save the identity before the result is sent.
    pub fn next_attempt(&mut self, take_over: bool) -> Client {
        self.epoch.0 = self.epoch.0.saturating_add(1);
        Client { id: self.client, epoch: self.epoch, intent: self.intent(take_over) }
    }

    pub fn intent(&self, take_over: bool) -> Intent {
        match self.volume {
            Some(KnownVolume { admission, .. }) => Intent::Resume(admission),
            None if take_over => Intent::TakeOver,
            None => Intent::New,
        }
    }

    /// Accepts a connection's volume if nothing that was acknowledged can be missing from it. The
    /// volume had `capacity` bytes, and `is_clean` says whether every change has been flushed.
    pub fn admit(
        &mut self,
        negotiated: &Negotiated,
        capacity: u64,
        is_clean: bool,
    ) -> Result<(), Error> {
        let is = KnownVolume { lineage: negotiated.lineage, admission: negotiated.admission };
        let refuse =
            |cause, reason: &str| Err(Error::ended(&Fault::new(Role::Target, cause, reason)));
        match self.volume {
            Some(was) if was.admission.volume != is.admission.volume => {
                refuse(Cause::OtherVolume, OTHER_VOLUME)
            }
            Some(was) if was.lineage.cache != is.lineage.cache && !is_clean => {
                refuse(Cause::Rebooted, "was rebooted, and writes had not been flushed")
            }
            _ if negotiated.geometry.capacity < capacity => {
                let now = negotiated.geometry.capacity;
                let reason = format!("has a volume that has shrunk from {capacity} to {now} bytes");
                refuse(Cause::OtherVolume, &reason)
            }
            _ => {
                self.volume = Some(is);
                Ok(())
            }
        }
    }
}

const OTHER_VOLUME: &str = "now has another volume, or one in memory that has started empty";

#[cfg(test)]
pub mod tests {
    use zcstore_protocol::Geometry;
    use zcstore_protocol::control::{Transport, VolumeId};

    use super::*;

    pub fn negotiated() -> Negotiated {
        let admission = Admission { volume: VolumeId([1; 16]), ..Admission::default() };
        Negotiated {
            geometry: Geometry {
                capacity: 8192,
                block_size: 4096,
                io_alignment: 4096,
                buffer_alignment: 4096,
                max_transfer: 4096,
                max_discard: 4096,
                read_only: false,
            },
            transport: Transport::Shm,
            lineage: Lineage::default(),
            admission,
        }
    }

    pub fn admitted() -> Identity {
        let mut identity = Identity::new(ClientId([7; 16]), Access::Exclusive, BootId::default());
        identity.admit(&negotiated(), 0, true).unwrap();
        identity
    }

    fn verdict(is_clean: bool, change: impl Fn(&mut Negotiated)) -> Option<Cause> {
        let (mut identity, mut negotiated) = (admitted(), negotiated());
        change(&mut negotiated);
        let verdict = identity.admit(&negotiated, 8192, is_clean).err().map(|error| error.cause());
        assert!(verdict.is_none() || identity == admitted());
        verdict
    }

    #[test]
    fn a_reboot_is_survived_only_with_every_change_flushed() {
        assert_eq!(verdict(false, |_| ()), None);
        assert_eq!(verdict(true, |new| new.lineage.cache = [9; 16]), None);
        assert_eq!(verdict(false, |new| new.lineage.cache = [9; 16]), Some(Cause::Rebooted));
    }

    #[test]
    fn a_volume_may_grow_or_change_its_block_size_but_not_shrink_or_be_replaced() {
        let other = Some(Cause::OtherVolume);
        assert_eq!(verdict(false, |new| new.geometry.capacity = 12_288), None);
        assert_eq!(verdict(true, |new| new.geometry.capacity = 4096), other);
        assert_eq!(verdict(false, |new| new.geometry.io_alignment = 512), None);
        assert_eq!(verdict(true, |new| new.admission.volume = VolumeId([9; 16])), other);
    }

    #[test]
    fn only_a_first_admission_takes_over_and_each_attempt_has_a_higher_epoch() {
        let mut identity = Identity::new(ClientId([7; 16]), Access::Exclusive, BootId::default());
        let [first, second] = [(); 2].map(|()| identity.next_attempt(true));
        assert!(first.epoch < second.epoch && second.intent == Intent::TakeOver);
        let admission = negotiated().admission;
        assert_eq!(admitted().next_attempt(true).intent, Intent::Resume(admission));
    }
}
