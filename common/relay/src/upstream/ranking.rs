//! Which of several targets gets a connection. Nothing here does I/O or reads a clock.
//!
//! Every target that is up is asked whether it has the volume. The one that has the volume's lock
//! is preferred, and otherwise the order of `--target` decides. A target that refuses for a reason
//! of its own is passed over.
//!
//! Which volume a name means never depends on which targets are up. A target that is silent counts
//! with what it last listed, and one that has never listed anything is waited for.

use zcstore_protocol::control::{Cause, Fault, Location, Role, VolumeId};

/// Names a target for as long as the relay runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TargetId(pub u64);

/// What is known of one target.
pub enum Finding {
    Down,
    /// It cannot be asked until it has been upgraded, or given other flags or keys.
    Unfit(Fault),
    Asked,
    Found(Location),
    /// It lacks the volume or the tenant.
    Missing(Fault),
    /// It has the volume, and has refused this connection.
    Refused(Fault),
}

/// What a target has under a name.
#[derive(Clone, Copy)]
pub enum Holding {
    Unknown,
    Nothing,
    Volume(Location),
    /// The pool that the name is in. A target does not list a pool's volumes.
    Pool(Location),
}

/// One of the targets, as it is now.
pub struct Candidate<'a> {
    pub id: TargetId,
    pub address: &'a str,
    pub is_suspect: bool,
    pub finding: &'a Finding,
    pub listed: Holding,
}

impl Candidate<'_> {
    fn is_silent(&self) -> bool {
        matches!(self.finding, Finding::Down | Finding::Asked)
    }

    /// What it says that it has, or else what it last listed.
    fn holding(&self) -> Option<Location> {
        match (self.finding, self.listed) {
            (Finding::Missing(_), _) => None,
            (&Finding::Found(location), _) | (_, Holding::Volume(location)) => Some(location),
            (_, Holding::Pool(pool)) => Some(Location { id: None, ..pool }),
            (_, Holding::Unknown | Holding::Nothing) => None,
        }
    }

    fn pool(&self) -> Option<VolumeId> {
        if let Holding::Pool(pool) = self.listed { pool.id } else { None }
    }

    fn may_have_anything(&self) -> bool {
        matches!(self.listed, Holding::Unknown)
            && (self.is_silent() || matches!(self.finding, Finding::Unfit(_)))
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
    let is_by_name = matches!(wanted, Wanted::Name);
    if is_by_name {
        check_name_is_unique(targets)?;
    }
    // An image on Ceph cannot wait, since its other targets are there for when one is down.
    let is_in_doubt = is_by_name && targets.iter().any(Candidate::may_have_anything);
    let rank = |target: &Candidate<'_>| match (wanted, *target.location()?) {
        (Wanted::Volume(ours), Location { id: Some(theirs), .. }) if ours != theirs => None,
        (_, Location { is_shared: false, .. }) if is_in_doubt => None,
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
    match (unfit(targets), volumes().next()) {
        (Some(fault), _) => Err(fault),
        // That target tells the client that its volume has been replaced.
        (None, Some((target, _))) => Ok(Some(target.id)),
        (None, None) => first_fault(targets, |_| true).map_or(Ok(None), Err),
    }
}

fn check_name_is_unique(targets: &[Candidate<'_>]) -> Result<(), Fault> {
    let holders = || targets.iter().filter_map(|target| Some((target, target.holding()?)));
    let Some((first, volume)) = holders().min_by_key(|(_, volume)| volume.id.is_none()) else {
        return Ok(());
    };
    let is_other = |(target, other): &(&Candidate<'_>, Location)| {
        match volume.id.zip(other.id).or(first.pool().zip(target.pool())) {
            Some((ours, theirs)) if ours != theirs => true,
            // Two targets of one folder cannot both serve its volumes.
            _ if volume.id.is_some() && other.id.is_some() => false,
            // A target that has not reached its image is taken for a standby.
            _ => target.id != first.id && !(volume.is_shared && other.is_shared),
        }
    };
    let Some((second, _)) = holders().find(is_other) else { return Ok(()) };
    let reason = format_args!(
        "finds two different volumes, at {} and at {}; give --volume, or rename one if they have the same name",
        first.address, second.address
    );
    Err(Fault::new(Role::Relay, Cause::Invalid, reason))
}

/// What to tell a connection that has waited in vain, if any target is silent.
pub fn absence(targets: &[Candidate<'_>]) -> Option<Fault> {
    let silent = targets.iter().filter(|target| target.is_silent()).map(|target| target.address);
    let silent = silent.collect::<Vec<_>>().join(" or ");
    let so = match targets.iter().any(|target| target.location().is_some()) {
        true => {
            "may be the one whose volume is meant; start it, or take it off the list of targets"
        }
        false => "no other has the volume",
    };
    let reason = format!("at {silent} is not answering, and {so}");
    let fault = unfit(targets).unwrap_or(Fault::new(Role::Target, Cause::Unreachable, reason));
    (!silent.is_empty()).then_some(fault)
}

fn unfit(targets: &[Candidate<'_>]) -> Option<Fault> {
    first_fault(targets, |finding| matches!(finding, Finding::Unfit(_)))
}

fn first_fault(targets: &[Candidate<'_>], counts: fn(&Finding) -> bool) -> Option<Fault> {
    targets.iter().filter(|target| counts(target.finding)).find_map(|target| match target.finding {
        Finding::Unfit(fault) | Finding::Missing(fault) | Finding::Refused(fault) => {
            Some(fault.clone())
        }
        Finding::Down | Finding::Asked | Finding::Found(_) => None,
    })
}

#[cfg(test)]
mod tests {
    use super::Finding::{Asked, Down, Missing, Refused, Unfit};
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
            listed: Holding::Unknown,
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
    fn a_name_means_the_same_whichever_targets_are_up() {
        let at = |id: Option<u8>, is_shared| Location {
            id: id.map(|id| VolumeId([id; 16])),
            is_shared,
            has_lock: false,
        };
        let (file, image, unopened) = (at(Some(1), false), at(Some(1), true), at(None, false));
        for (listed, up, outcome) in [
            (Holding::Nothing, file, Ok(Some(1))),
            (Holding::Unknown, file, Ok(None)),
            (Holding::Volume(at(Some(2), false)), file, Err(Cause::Invalid)),
            (Holding::Volume(unopened), file, Err(Cause::Invalid)),
            (Holding::Volume(at(None, true)), file, Err(Cause::Invalid)),
            (Holding::Unknown, image, Ok(Some(1))),
            (Holding::Volume(image), image, Ok(Some(1))),
            (Holding::Volume(at(None, true)), image, Ok(Some(1))),
            (Holding::Volume(at(Some(2), true)), image, Err(Cause::Invalid)),
            (Holding::Volume(unopened), image, Err(Cause::Invalid)),
        ] {
            for silent in [Down, Asked] {
                let findings = [silent, Finding::Found(up)];
                let mut targets = candidates(&findings, 9);
                targets[0].listed = listed;
                let choose = |wanted| {
                    let chosen = super::choose(&targets, wanted, false);
                    Ok(chosen.map_err(|fault| fault.cause())?.map(|target| target.0))
                };
                assert_eq!((choose(Wanted::Name), choose(OURS)), (outcome, Ok(Some(1))));
            }
        }
    }

    #[test]
    fn a_volume_that_no_other_target_has_may_be_at_an_outdated_one() {
        let old = || Unfit(fault(Cause::Outdated));
        assert_eq!(choose([found(2, true), old()], OURS, false, 9), Err(Cause::Outdated));
        assert_eq!(choose([old(), Asked], OURS, false, 9), Ok(None));
        let late = absence(&candidates(&[old(), Asked], 9));
        assert_eq!(late.map(|fault| fault.cause()), Some(Cause::Outdated));
    }
}
