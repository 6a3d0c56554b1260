//! Ceph's faults have their own messages, and stay with their volume.

use rustix::process::Signal;
use zcstore_client::Access;
use zcstore_harness::{Process, unique_channel, wait_for};
use zcstore_local_ceph::OSDS;

use crate::rig::{Ceph, ERASURE_CODED, Relay, read, tool, write};

crate::on_ceph!(
    the_target_and_the_doctor_name_what_is_missing,
    a_check_looks_for_each_image,
    a_good_connection_is_no_failure_and_a_refused_one_is_tried_only_a_few_times,
    an_image_is_served_once_it_has_been_created,
    a_pool_that_does_not_answer_holds_up_nothing_else,
    an_image_that_is_replaced_is_never_mixed_with_the_old_one,
    a_full_pool_holds_up_only_its_own_writes,
);

fn the_target_and_the_doctor_name_what_is_missing(ceph: &mut Ceph) {
    let (image, sound) =
        (ceph.new_image(""), std::fs::read_to_string(ceph.configuration()).unwrap());
    let with = |name, line: &str| {
        format!(
            "--rbd {image} --ceph-conf {}",
            ceph.write(name, &format!("{sound}[client]\n{line}\n"))
        )
    };
    let cached = ceph.new_image("");
    ceph.rbd(&format!("config image set {cached} rbd_cache true")).unwrap();
    let other_key = ceph.path("other.keyring");
    ceph.run(
        "ceph-authtool",
        ["--create-keyring", &other_key, "--gen-key", "--name", "client.admin"],
    )
    .unwrap();
    for (flags, message) in [
        (format!("--rbd {image} --ceph-conf {}", ceph.path("none")), "cannot be read"),
        (
            format!("--rbd {image} --ceph-conf {}", ceph.write("empty", "[global]\n")),
            "no Ceph monitor is configured",
        ),
        (with("away", "mon_host = [v2:192.0.2.1:1]"), "no Ceph monitor answers at"),
        (with("keyless", "keyring = /none"), "there is no key for Ceph's client.admin"),
        (
            format!("{} --ceph-user nobody", ceph.flags(&image)),
            "there is no key for Ceph's client.nobody",
        ),
        (with("wrong", &format!("keyring = {other_key}")), "does not accept the key"),
        (ceph.flags("none/disk"), "has no pool 'none'"),
        (ceph.flags(&cached), "sets rbd_cache to true"),
        (ceph.flags("rbd/none"), "has no image rbd/none"),
        (ceph.flags(&format!("{image}@none")), "has no snapshot"),
    ] {
        let mut target = ceph.target(&flags);
        let report = tool(&format!("doctor {flags}")).exited(1).stdout;
        assert!(report.contains(message), "no '{message}' in:\n{report}");
        target.process.logs(message);
        target.stop(Signal::TERM).exited(0);
    }
    assert!(
        tool(&format!("doctor {}", ceph.flags(&image))).exited(0).stdout.contains("ok, 16 MiB")
    );
}

fn a_check_looks_for_each_image(ceph: &mut Ceph) {
    let check = |image: &str| {
        let config = ceph.write("target.toml", &ceph.volume("vm", image));
        Process::start("target_rdma", ["--check", "--config", &config]).wait()
    };
    check(&ceph.new_image("")).exited(0);
    check(&ceph.new_image("--image-feature layering")).exited(0).logged("can only be read");
    check("rbd/none").exited(2).logged("has no image rbd/none");
}

/// The target is on the relay's machine, so the relay first asks it for `shm`.
fn a_good_connection_is_no_failure_and_a_refused_one_is_tried_only_a_few_times(ceph: &mut Ceph) {
    let flags = format!("--listen-port 0 {}", ceph.flags(&ceph.new_image("")));
    let mut target = Process::start("target_rdma", flags.split(' '));
    let relay = Relay::on(unique_channel(), [&*target.address()]);
    let (holder, file) = (relay.open(Access::Exclusive).unwrap(), ceph.write("file", "data"));
    tool(&format!("put {file} --command-channel-name {}", relay.channel)).exited(1);
    holder.close().unwrap();

    let log = target.stop().stderr;
    let failures: Vec<_> = log.lines().filter(|line| line.contains("failed")).collect();
    assert!((1..=4).contains(&failures.len()), "{log}");
    assert!(failures.iter().all(|line| line.contains("a second writer")), "{log}");
}

fn an_image_is_served_once_it_has_been_created(ceph: &mut Ceph) {
    let targets = [ceph.target(&ceph.flags("rbd/late"))];
    let relay = Relay::new(&targets);
    let error = relay.open(Access::Exclusive).unwrap_err();
    assert!(error.to_string().contains("has no image rbd/late"), "{error}");
    assert_eq!(relay.paths()[0]["state"], "unavailable");
    ceph.rbd("create --size 1 rbd/late").unwrap();
    relay.wait_for_paths(1);
    write(&relay.open(Access::Exclusive).unwrap(), 0, &[1]).unwrap();
}

fn a_pool_that_does_not_answer_holds_up_nothing_else(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let config =
        format!("[[volume]]\nname = 'ram'\nmemory = '1MiB'\n{}", ceph.volume("vm", &image));
    let mut targets = [ceph.target(&format!("--config {}", ceph.write("target.toml", &config)))];
    let relay = Relay::new(&targets);
    let (vm, ram) = (relay.open_volume("vm").unwrap(), relay.open_volume("ram").unwrap());
    write(&vm, 0, &[1; 4096]).unwrap();

    let signal_osds =
        |signal| (0..OSDS).for_each(|it| ceph.signal(&format!("osd.{it}"), signal).unwrap());
    signal_osds(Signal::STOP);
    std::thread::scope(|scope| {
        let stuck = scope.spawn(|| write(&vm, 0, &[2; 4096]));
        let in_flight = || targets[0].connection("vm").filter(|row| row["in_flight"] == 1);
        wait_for("the write to reach the target", in_flight);
        write(&ram, 0, &[3; 4096]).unwrap();
        assert_eq!((read(&ram, 0, 4096), ram.outages().reconnects), (vec![3; 4096], 0));
        assert!(targets[0].process.logs("volume 'vm' is unavailable").contains("has stalled"));
        wait_for("the status to show it", || {
            relay.status().to_string().contains("has stalled").then_some(())
        });

        targets[0].stop(Signal::TERM);
        targets[0].start_again();
        write(&relay.open_volume("ram").unwrap(), 0, &[4; 4096]).unwrap();
        assert!(!stuck.is_finished());
        signal_osds(Signal::CONT);
        stuck.join().unwrap().unwrap();
    });
    assert_eq!(ceph.export(&image)[..4096], [2; 4096]);
    ceph.wait_until_clean(OSDS, || true).unwrap();
}

fn an_image_that_is_replaced_is_never_mixed_with_the_old_one(ceph: &mut Ceph) {
    let (image, restored) = (ceph.new_image(""), ceph.new_image(""));
    let (mut targets, relay) = ceph.pair(&image);
    let reader = Relay::new(&targets[..1]);
    let (old, writer) = (reader.open(Access::ReadOnly).unwrap(), Relay::new(&targets[..1]));
    ceph.rbd(&format!("rename {image} {image}-old")).unwrap();
    ceph.rbd(&format!("rename {restored} {image}")).unwrap();
    let error = writer.open(Access::Exclusive).unwrap_err();
    assert!(error.to_string().contains("has been renamed"), "{error}");
    old.close().unwrap();

    // The standby gets no connection, and has to notice by itself.
    let disk =
        wait_for("both targets to have the new image", || relay.open(Access::Exclusive).ok());
    targets[relay.active(&targets)].stop(Signal::KILL);
    write(&disk, 0, &[1; 512]).unwrap();
    assert_eq!(ceph.export(&image)[..512], [1; 512]);
}

fn a_full_pool_holds_up_only_its_own_writes(ceph: &mut Ceph) {
    let (full, other) = (ceph.new_image(ERASURE_CODED), ceph.new_image(""));
    let config = ceph.volume("full", &full) + &ceph.volume("other", &other);
    let mut targets = [ceph.target(&format!("--config {}", ceph.write("target.toml", &config)))];
    let relay = Relay::new(&targets);
    let disk = relay.open_volume("full").unwrap();
    write(&disk, 0, &[1; 4096]).unwrap();
    ceph.ceph("osd pool set-quota ec max_bytes 1").unwrap();
    wait_for("the pool to be full", || {
        ceph.ceph("osd pool ls detail").unwrap().contains("full_quota").then_some(())
    });
    // A new client of Ceph knows that from the start, where a running one learns it in its own time.
    targets[0].stop(Signal::TERM).exited(0);
    targets[0].start_again();
    assert_eq!(read(&disk, 0, 4096), [1; 4096]);

    std::thread::scope(|scope| {
        let stuck = scope.spawn(|| write(&disk, 0, &[2; 4096]));
        write(&relay.open_volume("other").unwrap(), 0, &[3; 4096]).unwrap();
        targets[0].stop(Signal::TERM);
        targets[0].start_again();
        assert_eq!(read(&relay.open_volume("other").unwrap(), 0, 4096), [3; 4096]);
        let has_waited = !stuck.is_finished();
        ceph.ceph("osd pool set-quota ec max_bytes 0").unwrap();
        stuck.join().unwrap().unwrap();
        assert!(has_waited);
    });
    assert_eq!(ceph.export(&full)[..4096], [2; 4096]);
}
