//! Who may write a volume: any number that share it, or the connections of one claim.

use std::rc::{Rc, Weak};

use zcstore_protocol::control::ClientId as Claim;

/// Held by each connection that may write, until none of its requests can land. Those that share
/// the volume have no claim.
pub type Permit = Rc<Option<Claim>>;

#[derive(Debug, Default)]
pub struct Writers {
    present: Weak<Option<Claim>>,
    latest: Option<Option<Claim>>,
    /// How often the writer has changed, the first one included.
    pub handovers: u64,
}

impl Writers {
    pub fn admit(&mut self, claim: Option<Claim>) -> Result<Permit, &'static str> {
        let permit = self.present.upgrade().unwrap_or_else(|| Rc::new(claim));
        if *permit != claim {
            return Err(match *permit {
                Some(_) => {
                    "refuses a second writer: the volume is claimed, as by `zcstore nbd`; stop \
                     that, start it with --shared, or only read"
                }
                None => {
                    "cannot let the volume be claimed while another writer has it open; stop that, or use --shared"
                }
            });
        }
        self.present = Rc::downgrade(&permit);
        self.handovers += u64::from(self.latest.replace(claim) != Some(claim));
        Ok(permit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_excludes_others_while_it_is_held_and_learns_of_them_after() {
        let [ours, theirs] = [1, 2].map(|byte| Some(Claim([byte; 16])));
        let mut writers = Writers::default();
        let held = [ours, ours].map(|claim| writers.admit(claim).unwrap());
        assert!(writers.admit(None).is_err() && writers.admit(theirs).is_err());
        drop(held);
        writers.admit(ours).unwrap();
        assert_eq!(writers.handovers, 1);

        let shared = [None, None].map(|claim| writers.admit(claim).unwrap());
        assert!(writers.admit(ours).is_err());
        drop(shared);
        writers.admit(ours).unwrap();
        assert_eq!(writers.handovers, 3);
    }
}
