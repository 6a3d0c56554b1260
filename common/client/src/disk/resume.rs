//! Whether a disk that is being opened continues the client in its state.

use zcstore_protocol::control::Cause;

use super::identity::Identity;
use super::state::State;
use crate::Error;

/// The identity to connect with: the saved one if it can be resumed, and else `fresh`.
pub fn choose(state: &State, fresh: Identity, may_start_afresh: bool) -> Result<Identity, Error> {
    let Ok(Some(saved)) = state.identity() else { return Ok(start_afresh(state, fresh)) };
    let (why, cause) = match saved.fault {
        Some(Cause::Evicted) => return Err(state.refusal("it has been evicted", Cause::Evicted)),
        // The file was not synced, so it may be stale, and whatever used the disk has gone.
        _ if saved.boot != fresh.boot => return Ok(start_afresh(state, fresh)),
        Some(cause) => (format!("it had given its volume up ({cause:?})"), cause),
        None if saved.access != fresh.access => {
            (format!("its access was {:?}, not {:?}", saved.access, fresh.access), Cause::Invalid)
        }
        None if may_start_afresh && state.durability().has_failed() => {
            ("a flush had failed, so data may have been lost".into(), Cause::Io)
        }
        None => return Ok(saved),
    };
    replace(state, may_start_afresh.then_some(fresh), why, cause)
}

/// The saved client cannot go on. Returns `fresh`, if there is one, in its place.
pub fn replace(
    state: &State,
    fresh: Option<Identity>,
    why: impl std::fmt::Display,
    cause: Cause,
) -> Result<Identity, Error> {
    let fresh = fresh.filter(|_| cause != Cause::Evicted);
    let fresh = fresh.ok_or_else(|| state.refusal(&why, cause))?;
    log::warn!("starting as a new client, since the last one cannot be resumed: {why}");
    Ok(start_afresh(state, fresh))
}

fn start_afresh(state: &State, mut fresh: Identity) -> Identity {
    // An epoch never falls, even if the new client is given the old one's id.
    fresh.epoch = state.identity().ok().flatten().map_or(fresh.epoch, |saved| saved.epoch);
    state.save(&fresh);
    state.forget_volume();
    fresh
}

#[cfg(test)]
mod tests {
    use zcstore_protocol::control::{BootId, ClientId};

    use super::*;
    use crate::Access;
    use crate::disk::identity::tests::admitted;

    /// Whether the saved client is resumed, without and with leave to start afresh.
    fn is_resumed(change: impl Fn(&mut Identity, &State)) -> [Result<bool, Cause>; 2] {
        [false, true].map(|may_start_afresh| {
            let (state, mut saved) = (State::in_memory().unwrap(), admitted());
            state.durability().note_changes();
            change(&mut saved, &state);
            state.save(&saved);
            let fresh = Identity::new(ClientId([8; 16]), Access::Exclusive, BootId::default());
            let chosen = choose(&state, fresh, may_start_afresh).map_err(|it| it.cause())?;
            assert_eq!(state.durability().is_clean(), chosen != saved);
            Ok(chosen == saved)
        })
    }

    #[test]
    fn a_client_is_resumed_unless_something_has_changed() {
        assert_eq!(is_resumed(|_, _| ()), [Ok(true); 2]);
        assert_eq!(is_resumed(|it, _| it.boot.0[0] = 1), [Ok(false); 2]);
        let other_access = is_resumed(|it, _| it.access = Access::ReadOnly);
        assert_eq!(other_access, [Err(Cause::Invalid), Ok(false)]);
        let given_up = is_resumed(|it, _| it.fault = Some(Cause::TakenOver));
        assert_eq!(given_up, [Err(Cause::TakenOver), Ok(false)]);
        assert_eq!(is_resumed(|_, it| it.durability().note_failed_flush()), [Ok(true), Ok(false)]);
    }

    #[test]
    fn an_evicted_client_stays_out_even_after_a_reboot() {
        let evicted = is_resumed(|it, _| (it.fault, it.boot.0[0]) = (Some(Cause::Evicted), 1));
        assert_eq!(evicted, [Err(Cause::Evicted); 2]);
    }
}
