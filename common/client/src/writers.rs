//! How a reader tells that all that it has read is one state of the volume.

use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Cause, Fault, Features, Role, Summary};
use zcstore_protocol::limits::MAX_TENANTS;

use crate::{ClaimStatus, Disk, Error};

/// How many connections a question may cost before it fails.
const ATTEMPTS: usize = 4;

/// Who can be changing a volume.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Writers {
    /// Whether a writer is connected, or is away and has a claim to come back to.
    pub any: bool,
    /// That writer's claim, if it has one.
    pub claim: Option<ClaimStatus>,
    /// If there is no writer, the volume stays as it is for as long as this does.
    pub revision: Revision,
    /// Whether other targets can serve the volume too, as on Ceph.
    pub has_other_targets: bool,
}

/// Stands for a volume's contents. It can only be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision([[u8; 16]; 3]);

impl Disk {
    /// Asks who can be changing the volume. It waits for a connection as a request would.
    ///
    /// On Ceph, the answer is sure to cover other targets only up to the time at which the present
    /// connection was opened.
    pub fn writers(&self) -> Result<Writers, Error> {
        let mut answer = self.ask_for_writers();
        for _ in 1..ATTEMPTS {
            if matches!(answer, Err(Error::Ended { .. })) {
                answer = self.ask_for_writers();
            }
        }
        answer
    }

    fn ask_for_writers(&self) -> Result<Writers, Error> {
        let negotiated = self.session()?.negotiated;
        (negotiated.relay_features.require(Features::STEADY_READS, Role::Relay))
            .and_then(|()| negotiated.features.require(Features::STEADY_READS, Role::Target))
            .map_err(|fault| Error::refused_call(&fault))?;
        let volume = negotiated.admission.volume;
        for index in 0..MAX_TENANTS as u32 {
            match self.ask(Call::Summarize(index))? {
                Answer::Summary(Some(Summary { location, claim, writers, .. })) => {
                    if location.id == Some(volume) {
                        // With its cache, the target loses writes that a reader may have seen.
                        let cache = self.session()?.negotiated.lineage.cache;
                        return Ok(Writers {
                            any: writers.any,
                            claim: claim.map(ClaimStatus::new),
                            revision: Revision([volume.0, cache, writers.revision]),
                            has_other_targets: location.is_shared,
                        });
                    }
                }
                _ => break,
            }
        }
        Err(Error::ended(&Fault::new(
            Role::Target,
            Cause::NoSuchVolume,
            "no longer has the volume",
        )))
    }
}
