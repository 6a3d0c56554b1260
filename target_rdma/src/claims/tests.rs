use zcstore_protocol::control::{Cause, Client, Epoch};
use zcstore_volume::Holder;

use super::*;

const VOLUME: VolumeId = VolumeId([7; 16]);
const A: ClientId = ClientId([1; 16]);
const B: ClientId = ClientId([2; 16]);
const NOBODY: [u32; 0] = [];

/// A volume whose store is prompt, unless a test takes the steps itself.
struct Rig {
    claims: Claims<u32>,
    stored: StoredClaim,
}

impl Rig {
    fn new(stored: StoredClaim) -> Self {
        Self { claims: Claims::new(VOLUME, stored, Evictions::default()), stored }
    }

    /// The connections that the request ends, or why it is refused.
    fn add(&mut self, key: u32, request: ClaimRequest) -> Result<Vec<(u32, Cause)>, Cause> {
        let accepted = self.claims.add(key, request).map_err(|fault| fault.cause())?;
        Ok(accepted.to_fence.iter().map(|(key, fault)| (*key, fault.cause())).collect())
    }

    fn admitted(&mut self) -> Vec<(u32, Option<Admission>)> {
        let mut admitted = Vec::new();
        while let Some(step) = self.claims.next_step() {
            match step {
                Step::Admit(key, admission) => admitted.push((key, admission)),
                Step::Store(_, record) => {
                    self.stored = StoredClaim::Some(record);
                    self.claims.note_stored();
                }
            }
        }
        admitted
    }

    fn admitted_keys(&mut self) -> Vec<u32> {
        self.admitted().into_iter().map(|it| it.0).collect()
    }

    /// Opens and closes a connection, and returns what its client resumes with.
    fn visit(&mut self, request: ClaimRequest) -> Result<Intent, Cause> {
        self.add(99, request)?;
        let admission = self.admitted()[0].1.unwrap();
        self.claims.remove(99);
        Ok(Intent::Resume(admission))
    }

    fn restart(&mut self) {
        *self = Self::new(self.stored);
    }
}

fn anonymous(writer: Option<Writer>) -> ClaimRequest {
    ClaimRequest { writer, client: None, description: "somebody".into() }
}

fn owner(id: ClientId, epoch: u64, intent: Intent) -> ClaimRequest {
    let client = Some(Client { id, epoch: Epoch(epoch), intent });
    ClaimRequest { client, ..anonymous(Some(Writer::Exclusive(id))) }
}

fn sharer(id: ClientId, epoch: u64, intent: Intent) -> ClaimRequest {
    ClaimRequest { writer: Some(Writer::Shared), ..owner(id, epoch, intent) }
}

#[test]
fn a_new_epoch_fences_the_old_one_waits_for_it_and_cannot_be_undone() {
    for client in [owner, sharer] {
        let mut rig = Rig::new(StoredClaim::None);
        rig.add(1, client(A, 1, Intent::New)).unwrap();
        let resume = Intent::Resume(rig.admitted()[0].1.unwrap());
        assert_eq!(rig.add(2, client(A, 3, resume)), Ok(vec![(1, Cause::Superseded)]));
        assert_eq!(rig.add(3, client(A, 2, resume)), Err(Cause::Superseded));
        assert_eq!(rig.admitted_keys(), NOBODY);
        rig.claims.remove(1);
        assert_eq!(rig.admitted_keys(), [2]);
    }
}

#[test]
fn a_writer_waits_for_earlier_fences_only_and_a_reader_for_none() {
    let mut rig = Rig::new(StoredClaim::None);
    let shared = || anonymous(Some(Writer::Shared));
    (1..=2).for_each(|key| drop(rig.add(key, shared())));
    assert_eq!(rig.admitted_keys(), [1, 2]);
    rig.claims.fence(1);
    rig.add(3, shared()).unwrap();
    rig.add(4, anonymous(None)).unwrap();
    rig.claims.fence(2);
    assert_eq!(rig.admitted_keys(), [4]);
    rig.claims.remove(1);
    assert_eq!(rig.admitted_keys(), [3]);
}

#[test]
fn a_claim_is_stored_before_its_writer_is_admitted() {
    let mut rig = Rig::new(StoredClaim::None);
    rig.add(1, owner(A, 5, Intent::TakeOver)).unwrap();
    let record = ClaimRecord { holder: Holder::Client(A, Epoch(5)), take_overs: 1, replaced: None };
    assert_eq!(rig.claims.next_step(), Some(Step::Store(1, record)));
    assert_eq!(rig.claims.next_step(), None);
    rig.claims.note_stored();
    let admission = Admission { volume: VOLUME, epoch: Epoch(5), generation: Generation(1) };
    assert_eq!(rig.claims.next_step(), Some(Step::Admit(1, Some(admission))));
}

#[test]
fn only_a_take_over_displaces_a_writer_and_that_never_returns() {
    for client in [owner, sharer] {
        let mut rig = Rig::new(StoredClaim::None);
        rig.add(1, client(A, 1, Intent::New)).unwrap();
        let resume = Intent::Resume(rig.admitted()[0].1.unwrap());
        assert_eq!(rig.add(2, owner(B, 1, Intent::New)), Err(Cause::Claimed));
        assert_eq!(rig.add(2, owner(B, 2, Intent::TakeOver)), Ok(vec![(1, Cause::TakenOver)]));
        assert_eq!(rig.admitted_keys(), NOBODY);
        rig.claims.remove(1);
        assert_eq!(rig.admitted_keys(), [2]);
        rig.restart();
        assert_eq!(rig.visit(client(A, 2, resume)), Err(Cause::TakenOver));
    }
}

#[test]
fn a_client_resumes_only_its_own_claim_and_a_refusal_changes_nothing() {
    let mut rig = Rig::new(StoredClaim::None);
    let first = rig.visit(owner(A, 1, Intent::New)).unwrap();
    let older_copy = rig.stored;
    rig.restart();
    let second = rig.visit(owner(A, 2, first)).unwrap();
    assert_eq!(Rig::new(older_copy).visit(owner(A, 3, second)), Err(Cause::OtherVolume));
    assert_eq!(
        Rig::new(StoredClaim::Unreadable).visit(owner(A, 3, second)),
        Err(Cause::OtherWriter)
    );
    let mut elsewhere =
        Rig { claims: Claims::new(VolumeId([8; 16]), rig.stored, Evictions::default()), ..rig };
    assert_eq!(elsewhere.visit(owner(A, 3, second)), Err(Cause::OtherVolume));

    let successor = rig.visit(owner(B, 1, Intent::New)).unwrap();
    rig.restart();
    assert_eq!(rig.visit(owner(A, 3, second)), Err(Cause::OtherWriter));
    assert!(rig.visit(owner(B, 2, successor)).is_ok());
}

#[test]
fn an_evicted_client_is_refused_whatever_it_asks_for_and_whoever_has_written_since() {
    let mut rig = Rig::new(StoredClaim::None);
    let resume = rig.visit(owner(A, 1, Intent::New)).unwrap();
    rig.claims.evict(A);
    rig.visit(owner(B, 1, Intent::New)).unwrap();
    let reader = ClaimRequest { writer: None, ..owner(A, 2, Intent::New) };
    let of_first_release = anonymous(Some(Writer::Exclusive(A)));
    for request in [owner(A, 2, resume), owner(A, 2, Intent::TakeOver), reader, of_first_release] {
        assert_eq!(rig.add(1, request), Err(Cause::Evicted));
    }
}
