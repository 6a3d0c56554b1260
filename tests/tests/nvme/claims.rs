//! Who has a volume while a host comes and goes, and what a host that replays its writes is told.

use rustix::process::Signal;
use zcstore_harness::nvme::{Command, status};

use crate::rig::{CONFIG, Site, Target, ann, bob};

fn readmit(target: &Target) {
    target.admin(&format!("readmit file {}", ann().nqn)).exited(0);
}

fn put(target: &Target, flags: &str) -> zcstore_harness::Ended {
    target.site.write("image", &"x".repeat(4096));
    target.tool(&format!("put image --volume file {flags}"))
}

/// As if a sync had failed. That changes the name of the file's cache, as a reboot does.
fn lose_cache(site: &Site, subsystem: &str) {
    std::fs::create_dir_all(site.path("state")).unwrap();
    let name = format!("state/lost-{}", subsystem.rsplit_once(':').unwrap().1);
    site.write(&name, &format!("zcstore-lost-1 {:032x}\n", fastrand::u128(..)));
}

#[test]
fn a_claim_lasts_until_the_last_controller_has_shut_down() {
    let mut target = Target::new();
    let [mut first, second] = [0, 1].map(|port| target.connect(&ann(), port, "file"));
    first.write(0, &[1; 4096]);
    assert_eq!(target.refusal(&bob(), "file"), status::INVALID_HOST);
    target.process.logs("run `nvme disconnect` there");
    first.shut_down();
    assert_eq!(target.refusal(&bob(), "file"), status::INVALID_HOST);
    drop(second);
    target.restart(Signal::KILL, |_| ());
    assert_eq!(target.refusal(&bob(), "file"), status::INVALID_HOST);
    put(&target, "").exited(1).logged("on NVMe host 'nqn.2014-08.org.example:ann'");

    target.connect(&ann(), 1, "file").shut_down();
    let mut other = target.connect(&bob(), 0, "file");
    assert_eq!(other.read(0, 4096), [1; 4096]);
    other.shut_down();
    // It left cleanly, so it has nothing to replay.
    target.connect(&ann(), 0, "file").write(0, &[2; 4096]);
}

#[test]
fn a_reset_is_no_shutdown() {
    let target = Target::new();
    let mut controller = target.connect(&ann(), 0, "memory");
    controller.write(0, &[1; 512]);
    controller.admin.expect(&Command::configure(0));
    assert!(controller.io.next_pdu().is_none());
    target.connections(0);
    assert_eq!(target.refusal(&bob(), "memory"), status::INVALID_HOST);
}

#[test]
fn a_host_that_was_displaced_stays_out_until_it_is_let_back() {
    for how in ["release", "take over", "evict"] {
        let mut target = Target::new();
        let mut controller = target.connect(&ann(), 0, "file");
        controller.write(0, &[1; 4096]);
        target
            .admin(&format!("readmit file {}", ann().nqn))
            .exited(1)
            .logged("does not keep this host out");
        match how {
            "release" => {
                target.admin("release file").exited(1);
                drop(controller);
                target.connections(0);
                target.admin("release file").exited(0);
            }
            "take over" => {
                put(&target, "--take-over").exited(0);
                controller.assert_ends();
            }
            _ => {
                target.admin(&format!("evict {}", target.connections(1)[0]["id"])).exited(0);
                controller.assert_ends();
            }
        }
        // Even when the volume is free again, and its record names others.
        put(&target, "").exited(0);
        put(&target, "").exited(0);
        target.restart(Signal::KILL, |_| ());
        assert_eq!(target.refusal(&ann(), "file"), status::INVALID_HOST, "{how}");
        target.process.logs("zcstore admin readmit");
        readmit(&target);
        target.restart(Signal::KILL, |_| ());
        assert_eq!(target.connect(&ann(), 0, "file").read(0, 4096), [b'x'; 4096]);
    }
}

#[test]
fn a_standby_of_a_displaced_host_writes_nothing_even_once_the_host_is_let_back() {
    let target = Target::new();
    let [mut active, mut early, mut late] =
        [0, 1, 1].map(|port| target.connect(&ann(), port, "file"));
    active.write(0, &[1; 4096]);
    put(&target, "--take-over").exited(0);
    assert_eq!(early.try_write(0, &[2; 4096]), None);
    readmit(&target);
    assert_eq!(late.try_write(0, &[2; 4096]), None);
    assert_eq!(target.connect(&ann(), 0, "file").read(0, 4096), [b'x'; 4096]);
}

#[test]
fn a_host_that_only_lost_a_race_needs_no_operator() {
    let target = Target::new();
    put(&target, "").exited(0);
    let [mut loser, mut winner] = [ann(), bob()].map(|host| target.connect(&host, 0, "file"));
    winner.write(0, &[1; 4096]);
    assert_eq!(loser.try_write(0, &[2; 4096]), None);
    winner.shut_down();
    assert_eq!(target.connect(&ann(), 0, "file").read(0, 4096), [1; 4096]);
}

#[test]
fn a_host_is_refused_if_its_unflushed_writes_may_be_lost() {
    let mut target = Target::new();
    let subsystem = target.subsystem("file");
    // A target that stops cleanly flushes for its hosts.
    for (signal, is_lost) in [(Signal::TERM, false), (Signal::KILL, true)] {
        let mut controller = target.connect(&ann(), 0, "file");
        controller.write(0, &[1; 4096]);
        target.restart(signal, |site| lose_cache(site, &subsystem));
        assert_eq!(ann().connect(&target.ports[1], &subsystem).is_err(), is_lost);
    }
    target.process.logs("may have lost writes");
    readmit(&target);
    target.connect(&ann(), 0, "file").io.expect(&Command::flush());
}

#[test]
fn a_host_never_reaches_another_volume_under_the_same_name() {
    let mut target = Target::new();
    let subsystems = ["memory", "file"].map(|volume| target.subsystem(volume));
    target.restart(Signal::KILL, |site| {
        std::fs::copy(site.path("disk.img"), site.path("copy.img")).unwrap();
        std::fs::rename(site.path("copy.img"), site.path("disk.img")).unwrap();
    });
    for subsystem in subsystems {
        let refusal = ann().connect(&target.ports[0], &subsystem).err().unwrap();
        assert_eq!((refusal.status, refusal.may_retry), (status::INVALID_PARAMETERS, false));
    }
}

#[test]
fn a_host_is_told_to_wait_for_a_volume_that_is_only_unavailable() {
    let mut target = Target::new();
    let subsystem = target.subsystem("file");
    let rename = |site: &Site, from, to| std::fs::rename(site.path(from), site.path(to)).unwrap();
    target.restart(Signal::KILL, |site| rename(site, "disk.img", "away.img"));
    let refusal = ann().connect(&target.ports[0], &subsystem).err().unwrap();
    assert_eq!((refusal.status, refusal.may_retry), (status::CONTROLLER_BUSY, true));
    rename(&target.site, "away.img", "disk.img");
    assert_eq!(target.subsystem("file"), subsystem);
}

#[test]
fn a_late_shutdown_does_not_speak_for_a_later_controller() {
    let target = Target::new();
    let [earlier, mut later] = [(); 2].map(|()| target.connect(&ann(), 0, "file"));
    later.write(0, &[1; 4096]);
    drop(later);
    target.connections(1);
    earlier.shut_down();
    assert_eq!(target.refusal(&bob(), "file"), status::INVALID_HOST);
}

#[test]
fn a_record_that_is_full_of_lost_paths_can_be_cleared() {
    let host = zcstore_harness::private_host();
    let ports = Vec::from_iter((4420..4436).map(|port| format!("{host}:{port}")));
    let target =
        Target::start(Site::new(CONFIG), &format!("--nvme-tcp {}", ports.join(" --nvme-tcp ")));
    let subsystem = target.subsystem("file");
    for port in &ports {
        ann().connect(port, &subsystem).unwrap().write(0, &[1; 4096]);
    }
    assert_eq!(target.refusal(&ann(), "file"), status::CONTROLLER_BUSY);
    target.connections(0);
    readmit(&target);
    target.connect(&ann(), 0, "file").write(0, &[2; 4096]);
}
