//! Who a disk is to the target, and whether a new connection leads to the volume that it left.
//! Nothing here does I/O or reads a clock.

use zcstore_protocol::control::{
    Admission, BootId, Cause, Client, ClientId, Epoch, Fault, Intent, Role, Ticket,
};

use crate::disk::session::Negotiated;
use crate::{Access, Error};

/// An epoch counts the attempts of one boot in this many low bits, and boots above them. So only a
/// new boot has to be synced, and a power cut never makes an epoch repeat.
const ATTEMPT_BITS: u32 = 40;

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
    /// It has asked for a lasting claim, and does not know that to be gone.
    pub may_hold_claim: bool,
    /// Its id is from an earlier boot, and has not been admitted in this one.
    pub has_rebooted: bool,
    /// It has stopped writing, or never started. If it still knows a volume, its offer is unconfirmed.
    pub standby: Option<Standby>,
}

/// What a client that does not write has to do with the claim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standby {
    /// That of its own offer.
    pub ticket: Option<Ticket>,
    /// It has no guest for which the claim has to be kept.
    pub is_vacant: bool,
}

/// The volume as the latest admission described it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KnownVolume {
    /// Changes when the target loses what had not been flushed.
    pub cache: [u8; 16],
    /// A version 1 state file may have none.
    pub admission: Option<Admission>,
    /// The client asked to write, and its first admission let it only read.
    pub was_read_only: bool,
}

impl KnownVolume {
    /// Only a volume that outlives its target has a cache to name.
    pub fn is_durable(&self) -> bool {
        self.cache != [0; 16]
    }
}

impl Identity {
    pub fn new(client: ClientId, access: Access, boot: BootId) -> Self {
        let (epoch, may_hold_claim, has_rebooted) = Default::default();
        Self {
            client,
            epoch,
            access,
            boot,
            volume: None,
            fault: None,
            may_hold_claim,
            has_rebooted,
            standby: None,
        }
    }

    pub fn note_boot(&mut self, boot: BootId) {
        if std::mem::replace(&mut self.boot, boot) != boot {
            self.epoch.0 = (self.epoch.0 | ((1 << ATTEMPT_BITS) - 1)).saturating_add(1);
            // Were it to resume, the target could not tell it from a clone.
            (self.volume, self.has_rebooted) = (None, true);
        }
    }

    /// Starts an attempt to connect. Save the identity before the result is sent.
    pub fn next_attempt(&mut self, intent: Intent) -> Client {
        self.epoch.0 = self.epoch.0.saturating_add(1);
        Client { id: self.client, epoch: self.epoch, intent }
    }

    /// What to ask for. A client that began as a reader has no right to write that it could resume.
    pub fn present_access(&self) -> Access {
        if self.volume.is_some_and(|was| was.was_read_only) {
            Access::ReadOnly
        } else {
            self.access
        }
    }

    pub fn intent(&self, take_over: bool) -> Intent {
        if let Some(Standby { ticket, is_vacant }) = self.standby {
            let offer = ticket.zip(self.volume.and_then(|volume| volume.admission));
            return Intent::StandBy { offer, is_vacant, adopts: None };
        }
        match self.volume {
            Some(KnownVolume { admission: Some(admission), .. }) => Intent::Resume(admission),
            None if take_over => Intent::TakeOver,
            _ => Intent::New,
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
        let (cache, admission) = (negotiated.lineage.cache, negotiated.admission);
        let is_denied_writing =
            negotiated.geometry.read_only && self.present_access() != Access::ReadOnly;
        let refuse =
            |cause, reason: &str| Err(Error::ended(&Fault::new(Role::Target, cause, reason)));
        match self.volume {
            Some(KnownVolume { admission: Some(was), .. }) if was.volume != admission.volume => {
                refuse(Cause::OtherVolume, OTHER_VOLUME)
            }
            // The target checks this only for a client that it lets write.
            Some(KnownVolume { admission: Some(was), .. })
                if is_denied_writing && was.generation != admission.generation =>
            {
                refuse(
                    Cause::OtherWriter,
                    "has made the volume read-only, and it has had another writer",
                )
            }
            Some(was) if was.cache != cache && !is_clean => refuse(
                Cause::Rebooted,
                "was rebooted or has failed to sync, and writes had not been flushed",
            ),
            _ if negotiated.geometry.capacity < capacity => {
                let now = negotiated.geometry.capacity;
                let reason = format!("has a volume that has shrunk from {capacity} to {now} bytes");
                refuse(Cause::OtherVolume, &reason)
            }
            _ => {
                let was_read_only = self.volume.map_or(is_denied_writing, |was| was.was_read_only);
                self.volume =
                    Some(KnownVolume { cache, admission: Some(admission), was_read_only });
                (self.has_rebooted, self.standby) = (false, None);
                Ok(())
            }
        }
    }
}

const OTHER_VOLUME: &str = "now has another volume, or one in memory that has started empty";

#[cfg(test)]
pub mod tests {
    use zcstore_protocol::Geometry;
    use zcstore_protocol::control::{Features, Lineage, Transport, VolumeId};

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
            features: Features::OURS,
            relay_features: Features::OURS,
            has_lasting_claim: true,
            is_scratch: false,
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
        let [first, second] = [(); 2].map(|()| identity.next_attempt(identity.intent(true)));
        assert!(first.epoch < second.epoch && second.intent == Intent::TakeOver);
        let admission = negotiated().admission;
        assert_eq!(admitted().intent(true), Intent::Resume(admission));
    }
}
