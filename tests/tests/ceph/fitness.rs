//! Which images are served, and to whom.

use serde_json::Value;
use zcstore_client::Access;
use zcstore_harness::noise;

use crate::rig::{Ceph, ERASURE_CODED, MIB, read, tool, write};

crate::on_ceph!(
    an_image_is_served_to_its_last_sector_or_refused,
    a_container_is_served_only_as_raw,
    a_guest_may_encrypt_its_own_disk_but_nobody_else_may,
    the_doctor_and_the_target_try_the_data_pool,
    an_image_with_data_in_another_clients_cache_is_refused,
    an_image_that_must_not_be_written_is_read_and_says_why,
    a_reader_never_takes_the_lock_for_a_new_journal,
    no_setting_in_the_users_configuration_weakens_a_write,
);

/// The target and the doctor agree on it.
#[track_caller]
fn is_refused(ceph: &Ceph, flags: &str, message: &str) {
    let report = tool(&format!("doctor {flags}")).exited(1).stdout;
    let (targets, relay) = ceph.serve(flags);
    let refusal = relay.open(Access::ReadOnly).unwrap_err().to_string();
    assert!(report.contains(message) && refusal.contains(message), "{report}{refusal}");
    targets[0].process.logs(message);
}

fn encrypt(ceph: &Ceph, image: &str) {
    let passphrase = ceph.write("passphrase", "secret");
    ceph.rbd(&format!("encryption format {image} luks1 {passphrase}")).unwrap();
}

fn an_image_is_served_to_its_last_sector_or_refused(ceph: &mut Ceph) {
    let mut data = noise(1, 4 * MIB + 5 * 512);
    let (_targets, relay) = ceph.serve(&ceph.flags(&ceph.import("", &data)));
    let disk = relay.open(Access::Exclusive).unwrap();
    write(&disk, data.len() - 512, &[1; 512]).unwrap();
    disk.close().unwrap();
    data[4 * MIB + 4 * 512..].fill(1);
    assert!(ceph.get(&relay) == data);

    is_refused(ceph, &ceph.flags(&ceph.import("", &[1; 1000])), "rbd resize --size 1024B");
}

fn a_container_is_served_only_as_raw(ceph: &mut Ceph) {
    let qcow2 = ceph.import("", &[b"QFI\xFB\0\0\0\x03", &[0; MIB - 8][..]].concat());
    let encrypted = ceph.new_image("");
    encrypt(ceph, &encrypted);
    for (image, message) in [(qcow2, "qcow2"), (encrypted, "LUKS")] {
        is_refused(ceph, &ceph.flags(&image), message);
        let flags = format!("{} --format raw", ceph.flags(&image));
        tool(&format!("doctor {flags}")).exited(0);
        assert!(ceph.get(&ceph.serve(&flags).1) == ceph.export(&image));
    }
}

fn a_guest_may_encrypt_its_own_disk_but_nobody_else_may(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let (_targets, relay) = ceph.serve(&ceph.flags(&image));
    for start in [b"LUKS\xBA\xBE", b"a disk", b"LUKS\xBA\xBE", b"QFI\xFB\0\0", b"a disk"] {
        let disk = relay.open(Access::Exclusive).unwrap();
        write(&disk, 0, start).unwrap();
        disk.close().unwrap();
        tool(&format!("doctor {}", ceph.flags(&image))).exited(0);
    }
    encrypt(ceph, &image);
    let refusal = relay.open(Access::Exclusive).unwrap_err();
    assert!(refusal.to_string().contains("rbd encryption format"), "{refusal}");
}

fn the_doctor_and_the_target_try_the_data_pool(ceph: &mut Ceph) {
    let image = ceph.new_image(ERASURE_CODED);
    let user = ceph.user("narrow", "profile rbd", "profile rbd pool=rbd");
    for image in [&image, &ceph.clone_of(&image)] {
        is_refused(ceph, &format!("--rbd {image} {user}"), "to read the pool 'ec'");
    }
}

/// Debian has no such cache, so this sets the feature by which a cache marks its image.
fn an_image_with_data_in_another_clients_cache_is_refused(ceph: &mut Ceph) {
    const EXCLUSIVE_LOCK_AND_DIRTY_CACHE: u64 = 1 << 2 | 1 << 14;
    let (image, features) =
        (ceph.new_image("--image-feature exclusive-lock"), ceph.path("features"));
    std::fs::write(&features, EXCLUSIVE_LOCK_AND_DIRTY_CACHE.to_le_bytes()).unwrap();
    let info: Value =
        serde_json::from_str(&ceph.rbd(&format!("info --format json {image}")).unwrap()).unwrap();
    let header = format!("rbd_header.{}", info["id"].as_str().unwrap());
    ceph.run("rados", ["-p", "rbd", "setomapval", &header, "features", "--input-file", &features])
        .unwrap();
    is_refused(ceph, &ceph.flags(&image), "rbd persistent-cache flush");
}

fn an_image_that_must_not_be_written_is_read_and_says_why(ceph: &mut Ceph) {
    let data = noise(1, MIB);
    let changed = |flags, commands: &[&str]| {
        let image = ceph.import(flags, &data);
        for command in commands {
            ceph.rbd(&command.replace("IMAGE", &image)).unwrap();
        }
        ceph.flags(&image)
    };
    let as_user = |user| format!("--rbd {} {user}", ceph.import(ERASURE_CODED, &data));
    let (journaled, demote) =
        ("--image-feature exclusive-lock,journaling", "mirror image demote IMAGE");
    let half = ceph.user("half", "profile rbd", "profile rbd pool=rbd, profile rbd-read-only");
    ceph.rbd("mirror pool enable rbd image").unwrap();
    for (flags, message) in [
        (as_user(ceph.reading_user()), "lets client.reader only read"),
        (as_user(half), "to write to the pool 'ec'"),
        (changed("", &["lock add IMAGE backup"]), "rbd lock add"),
        (changed(journaled, &[]), "rbd feature disable"),
        (changed("", &["mirror image enable IMAGE snapshot", demote]), "mirror image promote"),
        (
            changed(journaled, &["mirror image enable IMAGE journal", demote]),
            "mirror image promote",
        ),
    ] {
        let (_targets, relay) = ceph.serve(&flags);
        let reader = relay.open(Access::ReadOnly).unwrap();
        let refusal = relay.take_over().unwrap_err().to_string();
        let report = tool(&format!("doctor {flags}")).exited(0).stdout;
        assert!(report.contains(message) && refusal.contains(message), "{report}{refusal}");
        assert!(read(&reader, 0, MIB) == data && reader.outages().reconnects == 0);
        assert!(ceph.get(&relay) == data);
    }
}

fn a_reader_never_takes_the_lock_for_a_new_journal(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let (targets, relay) = ceph.serve(&ceph.flags(&image));
    let reader = relay.open(Access::ReadOnly).unwrap();
    ceph.rbd(&format!("feature enable {image} journaling")).unwrap();
    targets[0].process.logs("has been given a journal");
    assert_eq!(read(&reader, 0, 512), [0; 512]);
    assert_eq!(ceph.lock(&image), None);
}

fn no_setting_in_the_users_configuration_weakens_a_write(ceph: &mut Ceph) {
    let settings = "[client]\nrbd_cache = true\nrbd_cache_policy = writeback\n\
        rbd_cache_writethrough_until_flush = false\nrbd_cache_max_dirty_age = 1000\n\
        rbd_persistent_cache_mode = ssd\nrados_osd_op_timeout = 0.000001\n\
        rbd_blocklist_on_break_lock = false\nrbd_read_from_replica_policy = balance\n";
    let (image, sound) =
        (ceph.new_image(""), std::fs::read_to_string(ceph.configuration()).unwrap());
    let configuration = ceph.write("unsafe.conf", &(sound + settings));
    let (targets, relay) = ceph.serve(&format!("--rbd {image} --ceph-conf {configuration}"));
    let disk = relay.open(Access::Exclusive).unwrap();
    for value in 1..=20 {
        write(&disk, 0, &[value; 512]).unwrap();
        assert_eq!(read(&disk, 0, 512), [value; 512]);
    }
    targets[0].process.freeze();
    assert_eq!(ceph.export(&image)[..512], [20; 512]);
}
