//! Who a disk is to the target, and whether a new connection leads to the volume that it left.
//! Nothing here does I/O or reads a clock.

use zcstore_protocol::control::{
    Admission, Cause, Client, ClientId, Epoch, Fault, Intent, Lineage, Role,
};

use crate::connection::Negotiated;
use crate::{Access, Continuity, Error};

/// Names one run of the client's kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BootId(pub [u8; 16]);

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
    /// `None` if a peer lacked fencing.
    pub admission: Option<Admission>,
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
        let is = KnownVolume { lineage: negotiated.lineage, admission: negotiated.admission };
        let refuse =
            |cause, reason: &str| Err(Error::ended(&Fault::new(Role::Target, cause, reason)));
        match self.volume.map_or(Continuity::Intact, |was| self.continuity(&was, &is)) {
            Continuity::OtherVolume => refuse(Cause::OtherVolume, OTHER_VOLUME),
            Continuity::OtherWriter => refuse(Cause::OtherWriter, OTHER_WRITER),
            Continuity::Rebooted if !is_clean => {
                refuse(Cause::Rebooted, "was rebooted, and writes had not been flushed")
            }
            _ if negotiated.geometry.capacity < capacity => {
                let now = negotiated.geometry.capacity;
                let reason = format!("has a volume that has shrunk from {capacity} to {now} bytes");
                refuse(Cause::OtherVolume, &reason)
            }
            Continuity::Intact | Continuity::Rebooted => {
                self.volume = Some(is);
                Ok(())
            }
        }
    }

    fn continuity(&self, was: &KnownVolume, is: &KnownVolume) -> Continuity {
        match was.admission.zip(is.admission) {
            // The target has checked for other writers, and this id leaves out the size.
            Some((old, new)) if old.volume != new.volume => Continuity::OtherVolume,
            Some(_) if was.lineage.cache != is.lineage.cache => Continuity::Rebooted,
            Some(_) => Continuity::Intact,
            None => {
                Continuity::between(&was.lineage, &is.lineage, self.access == Access::Exclusive)
            }
        }
    }
}

const OTHER_VOLUME: &str = "now has another volume, or one in memory that has started empty";
const OTHER_WRITER: &str = "says that another writer has had the volume meanwhile";

#[cfg(test)]
pub mod tests {
    use zcstore_protocol::Geometry;
    use zcstore_protocol::control::{Features, Transport, VolumeId};

    use super::*;

    pub fn negotiated(has_fencing: bool) -> Negotiated {
        let admission = Admission { volume: VolumeId([1; 16]), epoch: Epoch(1), take_overs: 0 };
        let features = if has_fencing { Features::OURS } else { Features::NONE };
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
            lineage: Lineage { handovers: 1, ..Lineage::default() },
            features,
            relay_features: features,
            admission: has_fencing.then_some(admission),
        }
    }

    pub fn admitted(has_fencing: bool) -> Identity {
        let mut identity = Identity::new(ClientId([7; 16]), Access::Exclusive, BootId::default());
        identity.admit(&negotiated(has_fencing), 0, true).unwrap();
        identity
    }

    /// For each mix of fencing before and after: neither, before only, after only, both.
    fn verdicts(is_clean: bool, change: impl Fn(&mut Negotiated)) -> [Option<Cause>; 4] {
        [(false, false), (true, false), (false, true), (true, true)].map(|(before, after)| {
            let (mut identity, mut negotiated) = (admitted(before), negotiated(after));
            change(&mut negotiated);
            let verdict = identity.admit(&negotiated, 8192, is_clean).err().map(|it| it.cause());
            assert!(verdict.is_none() || identity == admitted(before));
            verdict
        })
    }

    #[test]
    fn a_reboot_is_survived_only_with_every_change_flushed() {
        assert_eq!(verdicts(false, |_| ()), [None; 4]);
        assert_eq!(verdicts(true, |it| it.lineage.cache = [9; 16]), [None; 4]);
        assert_eq!(verdicts(false, |it| it.lineage.cache = [9; 16]), [Some(Cause::Rebooted); 4]);
    }

    #[test]
    fn growth_needs_fencing_on_both_connections_and_a_new_block_size_does_not() {
        let other = Some(Cause::OtherVolume);
        let resize = |bytes| {
            move |it: &mut Negotiated| (it.geometry.capacity, it.lineage.volume) = (bytes, [9; 16])
        };
        assert_eq!(verdicts(false, resize(12_288)), [other, other, other, None]);
        assert_eq!(verdicts(true, resize(4096)), [other; 4]);
        assert_eq!(verdicts(false, |it| it.geometry.io_alignment = 512), [None; 4]);
        let replace = |it: &mut Negotiated| {
            it.lineage.volume = [9; 16];
            it.admission.iter_mut().for_each(|it| it.volume = VolumeId([9; 16]));
        };
        assert_eq!(verdicts(true, replace), [other; 4]);
    }

    #[test]
    fn handovers_are_counted_where_the_target_has_not_checked_the_claim() {
        let other = Some(Cause::OtherWriter);
        assert_eq!(verdicts(true, |it| it.lineage.handovers = 3), [other, other, other, None]);
    }

    #[test]
    fn only_a_first_admission_takes_over_and_each_attempt_has_a_higher_epoch() {
        let mut identity = Identity::new(ClientId([7; 16]), Access::Exclusive, BootId::default());
        let [first, second] = [(); 2].map(|()| identity.next_attempt(true));
        assert!(first.epoch < second.epoch && second.intent == Intent::TakeOver);
        assert_eq!(admitted(false).next_attempt(true).intent, Intent::New);
        let admission = negotiated(true).admission.unwrap();
        assert_eq!(admitted(true).next_attempt(true).intent, Intent::Resume(admission));
    }
}
