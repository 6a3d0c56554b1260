use zcstore_protocol::control::{Cause, Client, Epoch};
use zcstore_volume::Holder;

use super::*;

const VOLUME: VolumeId = VolumeId([7; 16]);
const A: ClientId = ClientId([1; 16]);
const B: ClientId = ClientId([2; 16]);

/// A volume whose store is prompt, unless a test takes the steps itself.
struct Scene {
    claims: Claims<u32>,
    stored: StoredClaim,
}

impl Scene {
    fn new(stored: StoredClaim) -> Self {
        Self { claims: Claims::new(VOLUME, stored), stored }
    }

    /// The connections that the application ends, or why it is refused.
    fn apply(&mut self, key: u32, applicant: Applicant) -> Result<Vec<(u32, Cause)>, Cause> {
        let accepted = self.claims.apply(key, applicant).map_err(|fault| fault.cause())?;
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
    fn visit(&mut self, applicant: Applicant) -> Result<Intent, Cause> {
        self.apply(99, applicant)?;
        let admission = self.admitted()[0].1.unwrap();
        self.claims.remove(99);
        Ok(Intent::Resume(admission))
    }

    fn restart(&mut self) {
        *self = Self::new(self.stored);
    }
}

fn anonymous(writer: Option<Writer>) -> Applicant {
    Applicant { writer, client: None, description: "somebody".into() }
}

fn owner(id: ClientId, epoch: u64, intent: Intent) -> Applicant {
    let client = Some(Client { id, epoch: Epoch(epoch), intent });
    Applicant { client, ..anonymous(Some(Writer::Exclusive(id))) }
}

fn sharer(id: ClientId, epoch: u64, intent: Intent) -> Applicant {
    Applicant { writer: Some(Writer::Shared), ..owner(id, epoch, intent) }
}

#[test]
fn a_new_epoch_fences_the_old_one_waits_for_it_and_cannot_be_undone() {
    for client in [owner, sharer] {
        let mut scene = Scene::new(StoredClaim::None);
        scene.apply(1, client(A, 1, Intent::New)).unwrap();
        let resume = Intent::Resume(scene.admitted()[0].1.unwrap());
        assert_eq!(scene.apply(2, client(A, 3, resume)), Ok(vec![(1, Cause::Superseded)]));
        assert_eq!(scene.apply(3, client(A, 2, resume)), Err(Cause::Superseded));
        assert_eq!(scene.admitted_keys(), []);
        scene.claims.remove(1);
        assert_eq!(scene.admitted_keys(), [2]);
    }
}

#[test]
fn a_writer_waits_for_earlier_fences_only_and_a_reader_for_none() {
    let mut scene = Scene::new(StoredClaim::None);
    let shared = || anonymous(Some(Writer::Shared));
    (1..=2).for_each(|key| drop(scene.apply(key, shared())));
    assert_eq!(scene.admitted_keys(), [1, 2]);
    scene.claims.fence(1);
    scene.apply(3, shared()).unwrap();
    scene.apply(4, anonymous(None)).unwrap();
    scene.claims.fence(2);
    assert_eq!(scene.admitted_keys(), [4]);
    scene.claims.remove(1);
    assert_eq!(scene.admitted_keys(), [3]);
}

#[test]
fn a_claim_is_stored_before_its_writer_is_admitted() {
    let mut scene = Scene::new(StoredClaim::None);
    scene.apply(1, owner(A, 5, Intent::TakeOver)).unwrap();
    let record = ClaimRecord { holder: Holder::Client(A, Epoch(5)), take_overs: 1 };
    assert_eq!(scene.claims.next_step(), Some(Step::Store(1, record)));
    assert_eq!(scene.claims.next_step(), None);
    scene.claims.note_stored();
    let admission = Admission { volume: VOLUME, epoch: Epoch(5), take_overs: 1 };
    assert_eq!(scene.claims.next_step(), Some(Step::Admit(1, Some(admission))));
}

#[test]
fn only_a_take_over_displaces_a_writer_and_that_never_returns() {
    for client in [owner, sharer] {
        let mut scene = Scene::new(StoredClaim::None);
        scene.apply(1, client(A, 1, Intent::New)).unwrap();
        let resume = Intent::Resume(scene.admitted()[0].1.unwrap());
        assert_eq!(scene.apply(2, owner(B, 1, Intent::New)), Err(Cause::Claimed));
        assert_eq!(scene.apply(2, owner(B, 2, Intent::TakeOver)), Ok(vec![(1, Cause::TakenOver)]));
        assert_eq!(scene.admitted_keys(), []);
        scene.claims.remove(1);
        assert_eq!(scene.admitted_keys(), [2]);
        scene.restart();
        assert_eq!(scene.visit(client(A, 2, resume)), Err(Cause::TakenOver));
    }
}

#[test]
fn a_client_resumes_only_its_own_claim_and_a_refusal_changes_nothing() {
    let mut scene = Scene::new(StoredClaim::None);
    let first = scene.visit(owner(A, 1, Intent::New)).unwrap();
    let older_copy = scene.stored;
    scene.restart();
    let second = scene.visit(owner(A, 2, first)).unwrap();
    assert_eq!(Scene::new(older_copy).visit(owner(A, 3, second)), Err(Cause::OtherVolume));
    assert_eq!(
        Scene::new(StoredClaim::Unreadable).visit(owner(A, 3, second)),
        Err(Cause::OtherWriter)
    );
    let evicted =
        StoredClaim::Some(ClaimRecord { holder: Holder::Evicted(A, Epoch(2)), take_overs: 0 });
    assert_eq!(Scene::new(evicted).visit(owner(A, 3, second)), Err(Cause::Evicted));
    let mut elsewhere = Scene { claims: Claims::new(VolumeId([8; 16]), scene.stored), ..scene };
    assert_eq!(elsewhere.visit(owner(A, 3, second)), Err(Cause::OtherVolume));

    let successor = scene.visit(owner(B, 1, Intent::New)).unwrap();
    scene.restart();
    assert_eq!(scene.visit(owner(A, 3, second)), Err(Cause::OtherWriter));
    assert!(scene.visit(owner(B, 2, successor)).is_ok());
}

#[test]
fn connections_of_one_claim_without_a_client_id_coexist_while_their_links_live() {
    let mut scene = Scene::new(StoredClaim::None);
    let claim = || anonymous(Some(Writer::Exclusive(A)));
    scene.apply(1, claim()).unwrap();
    assert_eq!(scene.admitted_keys(), [1]);
    assert_eq!(scene.claims.apply(2, claim()).unwrap().to_probe, [1]);
    assert_eq!(scene.admitted_keys(), []);
    scene.claims.note_alive(2, 1);
    assert_eq!((scene.admitted_keys(), scene.claims.handovers()), (vec![2], 1));
    assert_eq!(scene.apply(3, anonymous(Some(Writer::Shared))), Err(Cause::Claimed));

    scene.claims.remove(2);
    scene.apply(4, claim()).unwrap();
    scene.claims.fence(1);
    scene.claims.note_alive(4, 1);
    assert_eq!(scene.admitted_keys(), []);
    scene.claims.remove(1);
    assert_eq!(scene.admitted_keys(), [4]);
}
