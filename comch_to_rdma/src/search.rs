//! Which of several targets gets a connection. Nothing here does I/O or reads a clock.
//!
//! The relay asks every target that is up whether it has the volume. It prefers the one that has the
//! volume's lock, and otherwise goes by the order of `--target`. A target that refuses for a reason
//! of its own is passed over.

use std::collections::BTreeMap;

use zcstore_protocol::control::{Cause, Fault, Location, Role, VolumeId};

/// Names a target for as long as the relay runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TargetId(pub u64);

/// What is known of one target.
#[derive(Clone, Debug)]
pub enum Finding {
    Asked,
    Found(Location),
    /// It lacks the volume or the tenant.
    Missing(Fault),
    /// It has the volume, and has refused this connection.
    Refused(Fault),
    /// It cannot be asked until it has been upgraded.
    Outdated(Fault),
}

/// One of the relay's targets, as it is now.
pub struct Candidate<'a> {
    pub id: TargetId,
    pub address: &'a str,
    pub is_suspect: bool,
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

#[derive(Default)]
pub struct Search {
    pub findings: BTreeMap<TargetId, Finding>,
    /// A target that has not answered by now is no longer waited for, if another will do.
    pub is_impatient: bool,
}

impl Search {
    /// The target to open the connection at, or `None` to wait. `targets` are in order of preference.
    pub fn choose(
        &self,
        targets: &[Candidate<'_>],
        wanted: Wanted,
    ) -> Result<Option<TargetId>, Fault> {
        let findings = || targets.iter().map(|it| (it, self.findings.get(&it.id)));
        let is_awaited = |(target, finding): (&Candidate<'_>, _)| {
            matches!(finding, Some(&Finding::Asked)) && !target.is_suspect
        };
        if !self.is_impatient && findings().any(is_awaited) {
            return Ok(None);
        }
        let identified = || {
            findings().filter_map(|(target, finding)| match finding? {
                Finding::Found(location) => Some((target, location.id?)),
                _ => None,
            })
        };
        if let (Wanted::Name, Some((first, id))) = (wanted, identified().next())
            && let Some((second, _)) = identified().find(|it| it.1 != id)
        {
            let reason = format_args!(
                "finds two different volumes under this name, at {} and at {}; rename one, or give --volume",
                first.address, second.address
            );
            return Err(Fault::new(Role::Relay, Cause::Invalid, reason));
        }
        let rank = |(target, finding): (&Candidate<'_>, Option<&Finding>)| {
            let (id, has_lock) = match finding? {
                Finding::Found(location) => (location.id, location.has_lock),
                _ => return None,
            };
            let is_another =
                matches!((wanted, id), (Wanted::Volume(ours), Some(theirs)) if ours != theirs);
            (!is_another).then_some(((id.is_none(), target.is_suspect, !has_lock), target.id))
        };
        if let Some((_, best)) = findings().filter_map(rank).min_by_key(|it| it.0) {
            return Ok(Some(best));
        }
        if let Some(fault) = findings()
            .find_map(|it| if let Finding::Refused(fault) = it.1? { Some(fault) } else { None })
        {
            return Err(fault.clone());
        }
        // The volume may be at a target that is down or silent.
        if findings().any(|it| matches!(it.1, None | Some(Finding::Asked))) {
            return Ok(None);
        }
        if let Some(fault) = self.outdated(targets.iter().map(|target| target.id)) {
            return Err(fault);
        }
        match (
            identified().next(),
            findings().find_map(|it| {
                if let Finding::Missing(fault) = it.1? { Some(fault) } else { None }
            }),
        ) {
            // That target tells the client that its volume has been replaced.
            (Some((target, _)), _) => Ok(Some(target.id)),
            (None, fault) => fault.map_or(Ok(None), |it| Err(it.clone())),
        }
    }

    /// The fault of the first of these that has to be upgraded. The volume may be there.
    pub fn outdated(&self, mut targets: impl Iterator<Item = TargetId>) -> Option<Fault> {
        targets.find_map(|target| match self.findings.get(&target)? {
            Finding::Outdated(fault) => Some(fault.clone()),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: VolumeId = VolumeId([1; 16]);

    fn found(id: u8, has_lock: bool) -> Option<Finding> {
        Some(Finding::Found(Location { id: Some(VolumeId([id; 16])), is_shared: true, has_lock }))
    }

    fn fault(cause: Cause) -> Fault {
        Fault::new(Role::Target, cause, "refuses")
    }

    /// `None` is a target that is down. `suspect` is a target's place, or any other number.
    fn choose(
        findings: [Option<Finding>; 2],
        wanted: Wanted,
        is_impatient: bool,
        suspect: u64,
    ) -> Result<Option<u64>, Cause> {
        let targets =
            [0, 1].map(|it| Candidate { id: TargetId(it), address: "", is_suspect: it == suspect });
        let findings =
            (0..).map(TargetId).zip(findings).filter_map(|(id, it)| Some((id, it?))).collect();
        Search { findings, is_impatient }
            .choose(&targets, wanted)
            .map(|it| it.map(|it| it.0))
            .map_err(|it| it.cause())
    }

    #[test]
    fn the_lock_goes_before_the_order_and_a_suspect_target_goes_last() {
        assert_eq!(choose([found(1, false), found(1, false)], Wanted::Name, false, 9), Ok(Some(0)));
        assert_eq!(choose([found(1, false), found(1, true)], Wanted::Name, false, 9), Ok(Some(1)));
        assert_eq!(choose([found(1, false), found(1, true)], Wanted::Name, false, 1), Ok(Some(0)));
    }

    #[test]
    fn a_silent_target_is_waited_for_only_a_while_unless_no_other_will_do() {
        let silent = || [Some(Finding::Asked), found(1, false)];
        assert_eq!(choose(silent(), Wanted::Name, false, 9), Ok(None));
        assert_eq!(choose(silent(), Wanted::Name, true, 9), Ok(Some(1)));
        assert_eq!(choose(silent(), Wanted::Name, false, 0), Ok(Some(1)));
        let missing = || Some(Finding::Missing(fault(Cause::NoSuchVolume)));
        assert_eq!(choose([None, missing()], Wanted::Name, true, 9), Ok(None));
        assert_eq!(choose([missing(), missing()], Wanted::Name, true, 9), Err(Cause::NoSuchVolume));
        assert_eq!(
            choose([None, Some(Finding::Refused(fault(Cause::Locked)))], Wanted::Name, true, 9),
            Err(Cause::Locked)
        );
    }

    #[test]
    fn two_volumes_of_one_name_stop_a_new_client_and_never_mislead_one_that_resumes() {
        assert_eq!(
            choose([found(2, true), found(1, false)], Wanted::Name, false, 9),
            Err(Cause::Invalid)
        );
        assert_eq!(
            choose([found(2, true), found(1, false)], Wanted::Volume(OURS), false, 9),
            Ok(Some(1))
        );
        assert_eq!(choose([found(2, true), None], Wanted::Volume(OURS), true, 9), Ok(None));
        assert_eq!(
            choose([found(2, true), found(2, false)], Wanted::Volume(OURS), true, 9),
            Ok(Some(0))
        );
    }
}
