use zcstore_protocol::control::{self, BootId, Client, Fault};

use super::*;
use crate::disk::identity::tests::negotiated;

const OLD: ClientId = ClientId([1; 16]);
const NEW: ClientId = ClientId([2; 16]);

fn options(volume: &str, access: Access) -> DiskOptions {
    let mut options = DiskOptions::default();
    (options.connection.volume, options.connection.access) = (Some(volume.into()), access);
    options
}

fn start(state: &State, options: &DiskOptions, id: ClientId, boot: u8) -> Result<Applicant, Error> {
    let host = Host { boot: BootId([boot; 16]), ..Host::default() };
    Applicant::new(state.clone(), options, id, host)
}

fn attempt(applicant: &mut Applicant) -> (String, control::Access, Client) {
    let Ok(Call::Open { volume, access, client, .. }) = applicant.next_attempt() else { panic!() };
    (volume.to_string(), access, client)
}

fn refuse(applicant: &mut Applicant, cause: Cause) -> Result<(), Cause> {
    let error = Error::ended(&Fault::new(Role::Target, cause, "refuses"));
    attempt(applicant);
    applicant.on_failed_attempt(&error);
    applicant.on_refusal(error).map_err(|error| error.cause())
}

/// That of a client that has a lasting claim on volume `a`, in boot 0.
fn claimed() -> (State, Applicant) {
    let state = State::on_simulated_disk().unwrap();
    let mut applicant = start(&state, &options("a", Access::Exclusive), OLD, 0).unwrap();
    attempt(&mut applicant);
    applicant.on_admission(&negotiated()).unwrap();
    (state, applicant)
}

#[test]
fn a_client_is_resumed_unless_something_has_changed() {
    let is_resumed = |access, change: fn(&mut Applicant)| {
        [false, true].map(|start_afresh| {
            let (state, mut saved) = claimed();
            state.durability().note_changes();
            change(&mut saved);
            let options = DiskOptions { start_afresh, ..options("a", access) };
            let next = start(&state, &options, NEW, 0).map_err(|error| error.cause())?;
            Ok(!next.is_releasing() && !state.durability().is_clean())
        })
    };
    assert_eq!(is_resumed(Access::Exclusive, |_| ()), [Ok(true); 2]);
    assert_eq!(is_resumed(Access::ReadOnly, |_| ()), [Err(Cause::Invalid), Ok(false)]);
    let given_up = is_resumed(Access::Exclusive, |saved| saved.save_fault(Cause::TakenOver));
    assert_eq!(given_up, [Err(Cause::TakenOver), Ok(false)]);
    let failed =
        is_resumed(Access::Exclusive, |saved| saved.state.durability().note_failed_flush());
    assert_eq!(failed, [Ok(true), Ok(false)]);
}

#[test]
fn a_take_over_that_timed_out_says_that_it_may_have_happened() {
    for (cause, is_in_doubt) in [(Cause::TimedOut, true), (Cause::Denied, false)] {
        let options = DiskOptions { take_over: true, ..options("a", Access::Exclusive) };
        let mut applicant = start(&State::in_memory().unwrap(), &options, NEW, 0).unwrap();
        attempt(&mut applicant);
        let refusal = applicant.on_refusal(Error::ended(&Fault::new(Role::Target, cause, "fails")));
        assert_eq!(refusal.unwrap_err().to_string().contains("may have been ended"), is_in_doubt);
    }
}

#[test]
fn power_cuts_keep_the_id_and_never_repeat_an_epoch() {
    let (state, mut sent) = (State::on_simulated_disk().unwrap(), Vec::new());
    for boot in 0..4 {
        let id = ClientId([boot + 1; 16]);
        let mut applicant = start(&state, &options("a", Access::ReadWrite), id, boot).unwrap();
        for intent in [Intent::New, Intent::Resume(negotiated().admission)] {
            let (_, _, client) = attempt(&mut applicant);
            assert_eq!((client.id, client.intent), (OLD, intent));
            applicant.on_admission(&negotiated()).unwrap();
            sent.push(client.epoch);
        }
        state.cut_power();
    }
    assert!(sent.is_sorted_by(|earlier, later| earlier < later), "{sent:?}");
}

#[test]
fn an_evicted_client_stays_out_after_a_power_cut() {
    let (state, mut evicted) = claimed();
    evicted.save_fault(Cause::Evicted);
    state.cut_power();
    let options = DiskOptions { start_afresh: true, ..options("b", Access::ReadOnly) };
    assert_eq!(start(&state, &options, NEW, 1).err().unwrap().cause(), Cause::Evicted);
}

#[test]
fn the_first_connection_after_a_boot_names_an_old_peer_even_after_a_restart() {
    let (old, ours) = (Features::REQUIRED, Features::OURS);
    let (state, _) = claimed();
    for (relay_features, peer) in [(old, "upgrade the relay"), (ours, "upgrade the target")] {
        let mut applicant = start(&state, &options("a", Access::Exclusive), NEW, 1).unwrap();
        attempt(&mut applicant);
        let answer = Negotiated { relay_features, features: old, ..negotiated() };
        let error = applicant.on_admission(&answer).unwrap_err();
        assert!(error.cause() == Cause::Outdated && error.to_string().contains(peer), "{error}");
    }
}

#[test]
fn a_start_with_other_options_first_releases_the_old_claim() {
    let resume = Intent::Resume(negotiated().admission);
    for (volume, access, boot, intent) in [
        ("b", Access::Exclusive, 1, Intent::New),
        ("a", Access::ReadWrite, 1, Intent::New),
        ("a", Access::ReadOnly, 0, resume),
    ] {
        let (state, _) = claimed();
        if boot > 0 {
            state.cut_power();
        }
        let options =
            DiskOptions { take_over: volume == "b", start_afresh: true, ..options(volume, access) };
        let mut applicant = start(&state, &options, NEW, boot).unwrap();
        let (name, sent_access, client) = attempt(&mut applicant);
        assert_eq!((&*name, sent_access), ("a", control::Access::Exclusive(OLD)));
        assert_eq!(client.intent, intent);

        // It goes no further until it knows what has become of the claim.
        assert_eq!(refuse(&mut applicant, Cause::TimedOut), Err(Cause::TimedOut));
        let mut applicant = start(&state, &options, NEW, boot).unwrap();
        assert!(applicant.is_releasing());
        applicant.on_released();
        let (name, sent_access, client) = attempt(&mut applicant);
        assert_eq!((&*name, sent_access, client.id), (volume, access.on_wire(OLD), OLD));
    }
}

#[test]
fn a_superseded_copy_never_tries_its_id_again() {
    for (volume, boot) in [("a", 0), ("a", 1), ("b", 1)] {
        let ((state, _), same) = (claimed(), options("a", Access::Exclusive));
        let mut copy = start(&state, &same, NEW, 0).unwrap();
        assert_eq!(refuse(&mut copy, Cause::Superseded), Err(Cause::Superseded));
        state.cut_power();
        let options = DiskOptions { start_afresh: true, ..options(volume, Access::Exclusive) };
        let (_, _, client) = attempt(&mut start(&state, &options, NEW, boot).unwrap());
        assert_eq!((client.id, client.intent), (NEW, Intent::New));
    }
}

#[test]
fn a_new_state_is_removed_only_if_no_attempt_can_have_been_admitted() {
    for (first, is_kept) in [(Cause::Claimed, false), (Cause::TimedOut, true), (Cause::Io, true)] {
        let state = State::on_simulated_disk().unwrap();
        let mut applicant = start(&state, &options("a", Access::Exclusive), OLD, 0).unwrap();
        attempt(&mut applicant);
        applicant.on_failed_attempt(&Error::ended(&Fault::new(Role::Target, first, "fails")));
        assert_eq!(refuse(&mut applicant, Cause::NoSuchVolume), Err(Cause::NoSuchVolume));
        let next = start(&state, &options("b", Access::Exclusive), NEW, 0).unwrap();
        assert_eq!((next.identity.client == OLD, next.is_releasing()), (is_kept, is_kept));
    }
}
