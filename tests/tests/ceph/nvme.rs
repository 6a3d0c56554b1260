//! One NVMe host with a path to each of two targets.

use rustix::process::Signal;
use zcstore_harness::nvme::{Controller, Host, overtake_a_write, status};
use zcstore_harness::wait_for;

use crate::rig::{Ceph, MIB, Target};

const FLAGS: &str = "--nvme-tcp 0.0.0.0:4420 --nvme-no-auth";

fn pair(ceph: &Ceph, image: &str) -> [Target; 2] {
    [(); 2].map(|()| ceph.target(&format!("{} {FLAGS}", ceph.flags(image))))
}

fn port(target: &Target) -> String {
    format!("{}:4420", target.machine.host)
}

fn subsystem(target: &Target) -> String {
    Host::new("any").find(&port(target), "default")
}

/// As a host does, it tries again for as long as it is told to.
fn connect(target: &Target, host: &str) -> Controller {
    wait_for("a controller", || {
        let connected = Host::new(host).connect(&port(target), &subsystem(target));
        connected.inspect_err(|refusal| assert!(refusal.may_retry, "{refusal:?}")).ok()
    })
}

fn refusal(target: &Target, host: &str) -> u16 {
    Host::new(host).refusal(&port(target), &subsystem(target))
}

#[test]
#[ignore = "needs Ceph"]
fn a_frozen_path_that_wakes_with_an_old_write_changes_nothing() {
    let ceph = Ceph::take();
    for active in [Some(0), Some(1), None] {
        let image = ceph.new_image("");
        let targets = pair(&ceph, &image);
        let mut paths = targets.each_ref().map(|target| connect(target, "ann"));
        if let Some(index) = active {
            paths[index].write(0, &[9; 512]);
        }
        let ([slow, fast], frozen) = (paths, &targets[0].process);
        let pause: [&dyn Fn(); 2] = [&|| frozen.freeze(), &|| frozen.signal(Signal::CONT)];
        assert!(overtake_a_write(slow, fast, pause, || connect(&targets[1], "ann")), "{active:?}");
        assert_eq!(ceph.export(&image)[..512], [2; 512]);
    }
}

#[test]
#[ignore = "needs Ceph"]
fn two_targets_present_one_disk_and_keep_its_claim_until_the_last_path_shuts_down() {
    let ceph = Ceph::take();
    let (image, blocklisted) = (ceph.new_image(""), ceph.blocklisted());
    let targets = pair(&ceph, &image);
    assert_eq!(subsystem(&targets[0]), subsystem(&targets[1]));
    let [mut first, mut second] = targets.each_ref().map(|target| connect(target, "ann"));
    first.write(0, &[1; 512]);
    assert_eq!([first.is_optimized(), second.is_optimized()], [true, false]);
    assert_eq!(refusal(&targets[1], "bob"), status::INVALID_HOST);
    let standby = targets[1].connection("default").unwrap();
    targets[1].admin(&format!("evict {}", standby["id"])).exited(1).logged("only a standby");

    ceph.rbd(&format!("resize --size 20 {image}")).unwrap();
    wait_for("both to grow", || {
        (first.bytes().min(second.bytes()) == 20 * MIB as u64).then_some(())
    });

    first.shut_down();
    assert_eq!(refusal(&targets[0], "bob"), status::INVALID_HOST);
    second.write(19 * MIB, &[2; 512]);
    second.shut_down();
    assert_eq!(ceph.keys(&image, "zcstore.path."), [""; 0]);
    assert_eq!(connect(&targets[0], "bob").read(19 * MIB, 512), [2; 512]);
    assert_eq!(ceph.blocklisted(), blocklisted);
}

#[test]
#[ignore = "needs Ceph"]
fn a_host_that_was_displaced_is_refused_at_every_target_until_it_is_let_back_at_any() {
    let ceph = Ceph::take();
    let targets = pair(&ceph, &ceph.new_image(""));
    let [mut first, mut second] = targets.each_ref().map(|target| connect(target, "ann"));
    first.write(0, &[1; 512]);
    drop(first);
    wait_for("a release", || (targets[0].admin("release default").code == Some(0)).then_some(()));
    assert_eq!(second.try_write(0, &[2; 512]), None);
    assert_eq!(targets.each_ref().map(|target| refusal(target, "ann")), [status::INVALID_HOST; 2]);
    targets[1].admin(&format!("readmit default {}", Host::new("ann").nqn)).exited(0);
    assert_eq!(connect(&targets[0], "ann").read(0, 512), [1; 512]);
}

#[test]
#[ignore = "needs Ceph"]
fn a_host_that_spreads_its_writes_does_not_move_the_lock_for_ever() {
    let ceph = Ceph::take();
    let mut targets = pair(&ceph, &ceph.new_image(""));
    let (mut active, mut moves) = (connect(&targets[0], "ann"), 0);
    active.write(0, &[0; 512]);
    let mut standby = loop {
        let mut other = connect(&targets[(moves + 1) % 2], "ann");
        match other.try_write(0, &[moves as u8 + 1; 512]) {
            Some(0) => (active, moves) = (other, moves + 1),
            Some(status::ANA_INACCESSIBLE) => break other,
            outcome => assert_eq!(outcome, None),
        }
        assert!(moves <= 6);
    };
    assert_eq!((moves, active.read(0, 512)), (6, vec![6; 512]));
    targets[0].stop(Signal::KILL);
    standby.write(0, &[7; 512]);
}

#[test]
#[ignore = "needs Ceph"]
fn a_pools_image_is_found_by_its_subsystem() {
    let ceph = Ceph::take();
    let pool = ceph.new_pool();
    ceph.rbd(&format!("create --size 1 {pool}/a")).unwrap();
    let table =
        format!("[[pool]]\nname = 'vms'\nrbd = '{pool}'\nceph_conf = {:?}\n", ceph.configuration());
    let target = ceph.target(&format!("--config {} {FLAGS}", ceph.write("pool.toml", &table)));
    let host = Host::new("ann");
    let mut controller = host.connect(&port(&target), &host.find(&port(&target), "vms/a")).unwrap();
    controller.write(0, &[1; 512]);
    controller.shut_down();
    assert_eq!(ceph.export(&format!("{pool}/a"))[..512], [1; 512]);
    ceph.delete_pool(&pool);
}
