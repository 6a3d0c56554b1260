//! What a client or an operator is told when it may not have a volume.

use std::fmt::Display;

use jiff::Timestamp;
use zcstore_admin::Claim;
use zcstore_protocol::control::{Cause, Fault, Role, Text};
use zcstore_volume::{Claimant, HostPath, LockOwner, Problem};

use super::events::Applicant;

const RELEASE: &str = "`zcstore volume release VOLUME`";

fn refusal(cause: Cause, reason: impl Display) -> Fault {
    Fault::new(Role::Target, cause, reason)
}

fn naming(writer: Option<&Applicant>) -> String {
    writer.map(|writer| format!(": {}", writer.description)).unwrap_or_default()
}

pub fn unavailable(Problem { cause, why }: &Problem) -> Fault {
    refusal(*cause, format_args!("cannot serve the volume now: {why}"))
}

pub fn evicted() -> Fault {
    refusal(Cause::Evicted, "has evicted this client from the volume")
}

pub fn superseded() -> Fault {
    refusal(Cause::Superseded, "has seen a newer connection of the same client")
}

pub fn other_boot(connected: Option<&Applicant>) -> Fault {
    let reason = format_args!(
        "still has a connection of this client from another boot{}; if this machine is a clone of \
         that one, remove its state file",
        naming(connected)
    );
    refusal(Cause::OtherBoot, reason)
}

pub fn other_volume() -> Fault {
    let reason = "now serves another volume under this name, or one that has started empty";
    refusal(Cause::OtherVolume, reason)
}

pub fn older_copy() -> Fault {
    let reason =
        "has an older claim than this client was given: an older copy has been put in place";
    refusal(Cause::OtherVolume, reason)
}

pub fn taken_over(by: Option<&Applicant>) -> Fault {
    let reason = format_args!("has let another writer take the volume over{}", naming(by));
    refusal(Cause::TakenOver, reason)
}

pub fn other_writer(now: Option<&Applicant>) -> Fault {
    let reason = format_args!(
        "has given the volume to another writer, or released it, since this client had it{}",
        naming(now)
    );
    refusal(Cause::OtherWriter, reason)
}

pub fn cannot_tell_last_writer() -> Fault {
    let reason = "cannot read the volume's last claim, so another writer may have had it";
    refusal(Cause::OtherWriter, reason)
}

pub fn cannot_tell_holder() -> Fault {
    let reason = format_args!(
        "cannot read the volume's claim, which is damaged or of a later release; if no client still \
         needs the volume, use --take-over, or {RELEASE}"
    );
    refusal(Cause::Claimed, reason)
}

pub fn claimed(Applicant { right, description, controller, .. }: &Applicant) -> Fault {
    let reason = match right {
        _ if controller.is_some() => format!(
            "refuses a second writer: the volume is claimed by the NVMe host of {description}; run \
             `nvme disconnect` there, or end its connection with `evict`"
        ),
        Claim::Exclusive => format!(
            "refuses a second writer: the volume is claimed by {description}; stop that, start \
             both with --shared, only read, or fence it with --take-over"
        ),
        _ => format!(
            "cannot let the volume be claimed while another writer has it open: {description}; stop \
             that, use --shared, or fence it with --take-over"
        ),
    };
    refusal(Cause::Claimed, reason)
}

pub fn claimed_by_absent(Claimant { tenant, host, is_nvme, .. }: &Claimant, since: u64) -> Fault {
    if *is_nvme {
        let reason = format_args!(
            "refuses a second writer: the volume is claimed by tenant '{tenant}' on NVMe host '{}'; \
             run `nvme disconnect` there while all its paths work, or if it will not return, {RELEASE}",
            Text::of(host)
        );
        return refusal(Cause::Claimed, reason);
    }
    let time = Timestamp::from_second(since as i64).unwrap_or_default();
    let reason = format_args!(
        "refuses a second writer: the volume is claimed by tenant '{tenant}' on host '{}', which was \
         last connected at {time}; start that client again with its own state file, or if it will \
         not return or has started afresh since, use --take-over, or {RELEASE}",
        Text::of(host)
    );
    refusal(Cause::Claimed, reason)
}

pub fn not_for_guest(writer: &Applicant) -> Fault {
    let reason =
        format_args!("has another writer, which has to stop first: {}", writer.description);
    refusal(Cause::Claimed, reason)
}

pub fn on_offer(Claimant { tenant, host, .. }: &Claimant) -> Fault {
    let reason = format_args!(
        "keeps the volume for a paused or migrating guest of tenant '{tenant}' on host '{}'; end that \
         guest's QEMU, or if it no longer has the disk or its host is lost, run {RELEASE}",
        Text::of(host)
    );
    refusal(Cause::Claimed, reason)
}

pub fn no_offer(holder: Option<&Claimant>) -> Fault {
    let holder =
        holder.map_or("nobody has the claim".into(), |Claimant { tenant, host, .. }| {
            format!("tenant '{tenant}' on host '{}' has the claim", Text::of(host))
        });
    let reason = format_args!(
        "has no offer for this guest, whose cache may be older than the volume ({holder}); check \
         --volume, and its last export's log; if that makes no offer, and the guest runs nowhere else, \
         reset the guest"
    );
    refusal(Cause::Claimed, reason)
}

pub fn in_use(writer: &Applicant) -> Fault {
    let reason = format_args!(
        "has a connected writer: {}; stop that, or end its connection with `evict`",
        writer.description
    );
    refusal(Cause::Claimed, reason)
}

pub fn locked(LockOwner(owner): &LockOwner) -> Fault {
    let reason = format_args!(
        "cannot let the volume be written while Ceph's client at {owner} has its lock; use that \
         one's target, wait half a minute if it has died, or use --take-over"
    );
    refusal(Cause::Locked, reason)
}

pub fn no_lock() -> Fault {
    let reason = "serves this image only for reading, since it cannot fence a writer; run `rbd \
                  feature enable IMAGE exclusive-lock`";
    refusal(Cause::Unsupported, reason)
}

fn until_readmitted(cause: Cause, what: &str) -> Fault {
    let reason = format_args!(
        "{what}; unmount and disconnect the disk on the host, and then run `zcstore admin readmit \
         VOLUME NQN`"
    );
    refusal(cause, reason)
}

pub fn host_evicted() -> Fault {
    until_readmitted(Cause::Evicted, "has evicted this host from the volume")
}

pub fn host_displaced() -> Fault {
    let what = "has given the volume to another writer, or released it, since this host had it";
    until_readmitted(Cause::OtherWriter, what)
}

pub fn host_lost_writes() -> Fault {
    let what = "may have lost writes that this host had not flushed, by a reboot or a failed sync";
    until_readmitted(Cause::Rebooted, what)
}

pub fn host_not_refused() -> Fault {
    refusal(Cause::Invalid, "does not keep this host out; check the spelling of its NQN")
}

pub fn host_elsewhere() -> Fault {
    refusal(
        Cause::Locked,
        "is only a standby for this host; evict it at the target that it is using",
    )
}

pub fn path_forgotten() -> Fault {
    refusal(Cause::Disconnected, "no longer has this controller on record")
}

pub fn too_many_paths() -> Fault {
    let reason = format_args!(
        "has its limit of {} NVMe paths on record for the volume; connect by fewer, or disconnect \
         each host that has had the volume, and clear its paths with `zcstore admin readmit`",
        HostPath::MAX
    );
    refusal(Cause::Shortage, reason)
}

pub fn spreading() -> Fault {
    let reason = "keeps this host on the path that it is using; have it use one path at a time";
    refusal(Cause::Superseded, reason)
}
