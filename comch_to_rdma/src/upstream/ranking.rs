//! Which of several targets gets a connection. Nothing here does I/O or reads a clock.
//!
//! Every target that is up is asked whether it has the volume. The one that has the volume's lock
//! is preferred, and otherwise the order of `--target` decides. A target that refuses for a reason
//! of its own is passed over.

use zcstore_protocol::control::{Cause, Fault, Location, Role, VolumeId};

/// Names a target for as long as the relay runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TargetId(pub u64);

/// What is known of one target.
pub enum Finding {
    Down,
    /// It cannot be asked until it has been upgraded.
    Outdated(Fault),
    Asked,
    Found(Location),
    /// It lacks the volume or the tenant.
    Missing(Fault),
    /// It has the volume, and has refused this connection.
    Refused(Fault),
}

/// One of the targets, as it is now.
pub struct Candidate<'a> {
    pub id: TargetId,
    pub address: &'a str,
    pub is_suspect: bool,
    pub finding: &'a Finding,
}

impl Candidate<'_> {
    fn is_silent(&self) -> bool {
        matches!(self.finding, Finding::Down | Finding::Asked)
    }

    fn location(&self) -> Option<&Location> {
        if let Finding::Found(location) = self.finding { Some(location) } else { None }
    }
}

/// What the connection asks for.
#[derive(Clone, Copy)]
pub enum Wanted {
    /// Whatever has the name. There must be only one such volume.
    Name,
    /// The volume that its client has had before.
    Volume(VolumeId),
    /// Any volume of that name will do.
    Any,
}

/// The target to open the connection at, or `None` to wait. `targets` are in order of preference.
/// While `is_patient`, one that has yet to answer is waited for even if another would do.
pub fn choose(
    targets: &[Candidate<'_>],
    wanted: Wanted,
    is_patient: bool,
) -> Result<Option<TargetId>, Fault> {
    let is_awaited =
        |target: &Candidate<'_>| matches!(target.finding, Finding::Asked) && !target.is_suspect;
    if is_patient && targets.iter().any(is_awaited) {
        return Ok(None);
    }
    let volumes = || targets.iter().filter_map(|target| Some((target, target.location()?.id?)));
    if let (Wanted::Name, Some((first, id))) = (wanted, volumes().next())
        && let Some((second, _)) = volumes().find(|&(_, other)| other != id)
    {
        let reason = format_args!(
            "finds two different volumes under this name, at {} and at {}; rename one, or give --volume",
            first.address, second.address
        );
        return Err(Fault::new(Role::Relay, Cause::Invalid, reason));
    }
    let rank = |target: &Candidate<'_>| match (wanted, *target.location()?) {
        (Wanted::Volume(ours), Location { id: Some(theirs), .. }) if ours != theirs => None,
        (_, Location { id, has_lock, .. }) => {
            Some(((id.is_none(), target.is_suspect, !has_lock), target.id))
        }
    };
    if let Some((_, best)) = targets.iter().filter_map(rank).min_by_key(|&(rank, _)| rank) {
        return Ok(Some(best));
    }
    if let Some(fault) = first_fault(targets, |finding| matches!(finding, Finding::Refused(_))) {
        return Err(fault);
    }
    // The volume may be at a target that has not said.
    if targets.iter().any(Candidate::is_silent) {
        return Ok(None);
    }
    match (outdated(targets), volumes().next()) {
        (Some(fault), _) => Err(fault),
        // That target tells the client that its volume has been replaced.
        (None, Some((target, _))) => Ok(Some(target.id)),
        (None, None) => first_fault(targets, |_| true).map_or(Ok(None), Err),
    }
}

/// What to tell a connection that has waited in vain, if any target is silent.
pub fn absence(targets: &[Candidate<'_>]) -> Option<Fault> {
    let silent = targets.iter().filter(|target| target.is_silent()).map(|target| target.address);
    let silent = silent.collect::<Vec<_>>().join(" or ");
    let reason = format!("at {silent} is not answering the relay, and no other has the volume");
    let fault = outdated(targets).unwrap_or(Fault::new(Role::Target, Cause::Unreachable, reason));
    (!silent.is_empty()).then_some(fault)
}

fn outdated(targets: &[Candidate<'_>]) -> Option<Fault> {
    first_fault(targets, |finding| matches!(finding, Finding::Outdated(_)))
}

fn first_fault(targets: &[Candidate<'_>], counts: fn(&Finding) -> bool) -> Option<Fault> {
    targets.iter().filter(|target| counts(target.finding)).find_map(|target| match target.finding {
        Finding::Outdated(fault) | Finding::Missing(fault) | Finding::Refused(fault) => {
            Some(fault.clone())
        }
        Finding::Down | Finding::Asked | Finding::Found(_) => None,
    })
}

#[cfg(test)]
mod tests {
    use super::Finding::{Asked, Down, Missing, Outdated, Refused};
    use super::*;

    const OURS: Wanted = Wanted::Volume(VolumeId([1; 16]));

    fn found(id: u8, has_lock: bool) -> Finding {
        Finding::Found(Location { id: Some(VolumeId([id; 16])), is_shared: true, has_lock })
    }

    fn fault(cause: Cause) -> Fault {
        Fault::new(Role::Target, cause, "refuses")
    }

    /// `suspect` is a target's place, or any other number.
    fn candidates(findings: &[Finding; 2], suspect: u64) -> Vec<Candidate<'_>> {
        let candidate = |(place, finding)| Candidate {
            id: TargetId(place),
            address: "here",
            is_suspect: place == suspect,
            finding,
        };
        (0..).zip(findings).map(candidate).collect()
    }

    fn choose(
        findings: [Finding; 2],
        wanted: Wanted,
        is_patient: bool,
        suspect: u64,
    ) -> Result<Option<u64>, Cause> {
        let chosen = super::choose(&candidates(&findings, suspect), wanted, is_patient);
        Ok(chosen.map_err(|fault| fault.cause())?.map(|target| target.0))
    }

    #[test]
    fn the_lock_goes_before_the_order_and_a_suspect_target_goes_last() {
        assert_eq!(choose([found(1, false), found(1, false)], Wanted::Name, true, 9), Ok(Some(0)));
        assert_eq!(choose([found(1, false), found(1, true)], Wanted::Name, true, 9), Ok(Some(1)));
        assert_eq!(choose([found(1, false), found(1, true)], Wanted::Name, true, 1), Ok(Some(0)));
    }

    #[test]
    fn a_silent_target_is_waited_for_only_a_while_unless_no_other_will_do() {
        let silent = || [Asked, found(1, false)];
        assert_eq!(choose(silent(), Wanted::Name, true, 9), Ok(None));
        assert_eq!(choose(silent(), Wanted::Name, false, 9), Ok(Some(1)));
        assert_eq!(choose(silent(), Wanted::Name, true, 0), Ok(Some(1)));
        let missing = || Missing(fault(Cause::NoSuchVolume));
        assert_eq!(choose([Down, missing()], Wanted::Name, false, 9), Ok(None));
        assert_eq!(
            choose([missing(), missing()], Wanted::Name, false, 9),
            Err(Cause::NoSuchVolume)
        );
        let locked = Refused(fault(Cause::Locked));
        assert_eq!(choose([Down, locked], Wanted::Name, false, 9), Err(Cause::Locked));
    }

    #[test]
    fn two_volumes_of_one_name_stop_a_new_client_and_never_mislead_one_that_resumes() {
        let two = || [found(2, true), found(1, false)];
        assert_eq!(choose(two(), Wanted::Name, true, 9), Err(Cause::Invalid));
        assert_eq!(choose(two(), OURS, true, 9), Ok(Some(1)));
        assert_eq!(choose([found(2, true), Down], OURS, false, 9), Ok(None));
        assert_eq!(choose([found(2, true), found(2, false)], OURS, false, 9), Ok(Some(0)));
    }

    #[test]
    fn a_volume_that_no_other_target_has_may_be_at_an_outdated_one() {
        let old = || Outdated(fault(Cause::Outdated));
        assert_eq!(choose([found(2, true), old()], OURS, false, 9), Err(Cause::Outdated));
        assert_eq!(choose([old(), Asked], OURS, false, 9), Ok(None));
        let late = absence(&candidates(&[old(), Asked], 9));
        assert_eq!(late.map(|fault| fault.cause()), Some(Cause::Outdated));
    }
}
