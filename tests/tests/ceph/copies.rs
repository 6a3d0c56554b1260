//! `zcstore get` copies one state of an image or fails, wherever a writer is.

use std::io::Read;
use std::process::Stdio;

use zcstore_client::Access;
use zcstore_harness::{Process, Programs, noise, wait_for};

use crate::rig::{Ceph, IMAGE_BYTES, Relay, tool, write};

crate::on_ceph!(
    a_writer_elsewhere_has_a_copy_refused,
    a_writer_that_comes_and_goes_elsewhere_fails_a_copy,
    a_snapshot_is_copied_while_its_image_is_written,
);

/// Whether a `get` succeeds that has begun before `event`, and ends after it.
fn copy_survives(relay: &Relay, event: impl FnOnce()) -> bool {
    let flags = format!("get - --command-channel-name {}", relay.channel);
    let mut command = Programs::Current.command("zcstore", &flags);
    let mut get = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    get.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    event();
    let output = get.wait_with_output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() || log.contains("has had a writer"), "{log}");
    output.status.success()
}

fn write_once(relay: &Relay, access: Access) {
    let disk = relay.open(access).unwrap();
    write(&disk, 0, &[1; 512]).unwrap();
    disk.close().unwrap();
}

fn a_writer_elsewhere_has_a_copy_refused(ceph: &mut Ceph) {
    let is_refused = |relay: &Relay| {
        let get = format!("get {} --command-channel-name {}", ceph.path("copy"), relay.channel);
        tool(&get).exited(1).logged("has a writer");
    };
    let image = ceph.new_image("");
    let [here, there] = [(); 2].map(|()| ceph.serve(&ceph.flags(&image)));
    let writer = there.1.open(Access::ReadWrite).unwrap();
    is_refused(&here.1);
    writer.close().unwrap();

    for image in [image, ceph.new_image("--image-feature layering")] {
        let (_targets, relay) = ceph.serve(&ceph.flags(&image));
        let bench = format!("bench --io-type write --io-threads 1 --rbd-qos-iops-limit 5 {image}");
        let _bench = Process::spawn(&mut ceph.command("rbd", bench.split(' ')));
        wait_for("its first write", || {
            (ceph.export(&image)[4096..8192] != [0; 4096]).then_some(())
        });
        is_refused(&relay);
    }
}

fn a_writer_that_comes_and_goes_elsewhere_fails_a_copy(ceph: &mut Ceph) {
    let image = ceph.import("", &noise(1, IMAGE_BYTES));
    ceph.rbd(&format!("snap create {image}@old")).unwrap();
    let [(_here, relay), (_there, other)] = [(); 2].map(|()| ceph.serve(&ceph.flags(&image)));
    // The second shared writer is in the generation of the first.
    for access in [Access::Exclusive, Access::ReadWrite, Access::ReadWrite] {
        assert!(!copy_survives(&relay, || write_once(&other, access)));
    }
    for command in [
        format!("snap rollback {image}@old"),
        format!("bench --io-type write --io-total 4K {image}"),
    ] {
        assert!(!copy_survives(&relay, || drop(ceph.rbd(&command).unwrap())), "{command}");
    }
    assert!(copy_survives(&relay, || assert!(ceph.get(&other) == ceph.export(&image))));
}

fn a_snapshot_is_copied_while_its_image_is_written(ceph: &mut Ceph) {
    let image = ceph.import("", &noise(1, IMAGE_BYTES));
    let (targets, head) = ceph.serve(&ceph.flags(&image));
    let writer = head.open(Access::ReadWrite).unwrap();
    targets[0].admin("snapshot default night").exited(0);
    let (_targets, relay) = ceph.serve(&ceph.flags(&format!("{image}@night")));
    assert!(copy_survives(&relay, || {
        writer.close().unwrap();
        write_once(&head, Access::Exclusive);
    }));
}
