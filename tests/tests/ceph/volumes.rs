//! What an RBD volume does while nothing fails.

use zcstore_client::{Access, Cause, Disk, DiskOptions, Monitor, Request};
use zcstore_harness::{Deployment, PATIENCE, Process, extents_of, noise, unique_channel, wait_for};

use crate::rig::{Ceph, ERASURE_CODED, IMAGE_BYTES, MIB, Relay, read, tool, write};

crate::on_ceph!(
    every_operation_reaches_both_kinds_of_pool,
    a_discard_and_a_write_of_zeroes_leave_no_old_data,
    a_resize_reaches_a_running_client,
    a_user_with_the_rbd_profile_fails_over_in_its_namespace,
    an_image_without_a_lock_gets_no_writer,
    a_reload_adds_and_removes_an_image,
    an_image_tells_its_holes_and_a_clone_has_its_parents_data,
    tenants_share_an_image_under_an_slo_and_a_limit,
);

#[track_caller]
fn carry_out(disk: &Disk, request: Request) {
    let (mut queue, mut completions) = (disk.open_queue(1).unwrap(), Vec::new());
    queue.submit(request).unwrap();
    queue.wait(&mut completions, PATIENCE);
    assert_eq!(completions[0].result, Ok(()));
}

fn every_operation_reaches_both_kinds_of_pool(ceph: &mut Ceph) {
    for pool in ["", ERASURE_CODED] {
        let image = ceph.new_image(pool);
        let targets = [ceph.target(&ceph.flags(&image))];
        let relay = Relay::new(&targets);
        let (disk, mut expected) = (relay.open(Access::Exclusive).unwrap(), noise(1, IMAGE_BYTES));
        assert!(disk.geometry().durable);
        write(&disk, 0, &expected).unwrap();
        // Across two objects, and not in whole sectors.
        write(&disk, 4 * MIB - 7, &[1; 1000]).unwrap();
        expected[4 * MIB - 7..][..1000].fill(1);
        let mut buffer = disk.lend(1, 4096).unwrap().remove(0);
        buffer.fill(2);
        carry_out(&disk, Request::write(4096, buffer).force_unit_access());
        expected[4096..8192].fill(2);
        carry_out(&disk, Request::write_zeroes(8704, 512));
        expected[8704..][..512].fill(0);
        carry_out(&disk, Request::write_zeroes(MIB as u64, MIB).keep_allocated());
        expected[MIB..2 * MIB].fill(0);
        carry_out(&disk, Request::discard(8 * MIB as u64, 4 * MIB));
        expected[8 * MIB..12 * MIB].fill(0);
        carry_out(&disk, Request::flush());

        assert!(read(&disk, 0, IMAGE_BYTES) == expected && ceph.export(&image) == expected);
        let usage = ceph.rbd(&format!("du --format json {image}")).unwrap();
        assert!(usage.contains(&format!("\"used_size\":{}", 12 * MIB)), "{usage}");
        disk.close().unwrap();
        assert_eq!(ceph.rbd(&format!("lock ls {image}")).unwrap(), "");
    }
}

fn a_discard_and_a_write_of_zeroes_leave_no_old_data(ceph: &mut Ceph) {
    let data = noise(1, IMAGE_BYTES);
    let kinds = ["", ERASURE_CODED, "--stripe-unit 64K --stripe-count 2"];
    let [plain, coded, striped] = kinds.map(|flags| ceph.import(flags, &data));
    for image in [ceph.clone_of(&plain), plain, coded, striped] {
        let (_targets, relay) = ceph.serve(&ceph.flags(&image));
        let (disk, mut expected) = (relay.open(Access::Exclusive).unwrap(), data.clone());
        // Inside an object, at its end, and over all of one and parts of its neighbours.
        for (offset, length) in [(512, 4096), (4 * MIB - 512, 512), (8 * MIB - 512, 4 * MIB + 1024)]
        {
            carry_out(&disk, Request::discard(offset as u64, length));
            carry_out(&disk, Request::write_zeroes((offset + MIB) as u64, 1024));
            expected[offset..][..length].fill(0);
            expected[offset + MIB..][..1024].fill(0);
        }
        assert!(read(&disk, 0, IMAGE_BYTES) == expected, "{image}");
    }
}

fn a_resize_reaches_a_running_client(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let (mut targets, relay) = ceph.pair(&image);
    let disk = relay.open(Access::Exclusive).unwrap();
    ceph.rbd(&format!("resize --size 32 {image}")).unwrap();
    wait_for("the new size", || (disk.geometry().capacity == 32 * MIB as u64).then_some(()));
    write(&disk, 31 * MIB, &[1; 4096]).unwrap();
    assert_eq!(disk.outages().reconnects, 0);
    targets[relay.active(&targets)].stop(rustix::process::Signal::KILL);
    assert_eq!(read(&disk, 31 * MIB, 4096), [1; 4096]);
}

fn a_user_with_the_rbd_profile_fails_over_in_its_namespace(ceph: &mut Ceph) {
    let user = ceph.user("team", "profile rbd", "profile rbd pool=rbd namespace=team");
    ceph.rbd("namespace create rbd/team").unwrap();
    ceph.rbd("create --size 16 rbd/team/disk").unwrap();
    let flags = |image| format!("--rbd {image} {user}");

    let targets = [(); 2].map(|()| ceph.target(&flags("rbd/team/disk")));
    let relay = Relay::new(&targets);
    let disk = relay.open(Access::Exclusive).unwrap();
    targets[relay.active(&targets)].process.freeze();
    write(&disk, 0, &[1; 4096]).unwrap();
    assert_eq!(ceph.export("rbd/team/disk")[..4096], [1; 4096]);
    ceph.target(&flags(&ceph.new_image(""))).process.logs("does not allow client.team");
}

fn an_image_without_a_lock_gets_no_writer(ceph: &mut Ceph) {
    let (_targets, relay) = ceph.pair(&ceph.new_image("--image-feature layering"));
    let error = relay.open(Access::Exclusive).unwrap_err();
    assert!(error.to_string().contains("rbd feature enable"), "{error}");
    assert_eq!(read(&relay.open(Access::ReadOnly).unwrap(), 0, 512), [0; 512]);
}

fn a_reload_adds_and_removes_an_image(ceph: &mut Ceph) {
    let (image, memory) = (ceph.new_image(""), "[[volume]]\nname = 'ram'\nmemory = '1MiB'\n");
    let targets = [ceph.target(&format!("--config {}", ceph.write("target.toml", memory)))];
    let relay = Relay::new(&targets);
    let bystander = relay.open_volume("ram").unwrap();
    ceph.write("target.toml", &format!("{memory}{}", ceph.volume("vm", &image)));
    targets[0].admin("reload").exited(0);
    let disk = relay.open_volume("vm").unwrap();
    write(&disk, 0, &[1; 512]).unwrap();
    disk.close().unwrap();

    ceph.write("target.toml", memory);
    targets[0].admin("reload").exited(0);
    assert_eq!(relay.open_volume("vm").unwrap_err().cause(), Cause::NoSuchVolume);
    // Ceph refuses this while any client has the image open.
    wait_for("the image to be let go", || ceph.rbd(&format!("rm {image}")).ok());
    write(&bystander, 0, &[1; 512]).unwrap();
    assert_eq!(bystander.outages().reconnects, 0);
}

fn tenants_share_an_image_under_an_slo_and_a_limit(ceph: &mut Ceph) {
    let tenants = "[[tenant]]\nname = 'oltp'\nvolumes = ['db']\nslo = { iops = 10, p95_latency_us = 1000000 }\n\
[[tenant]]\nname = 'batch'\nread_only_volumes = ['db']\nmax_iops = 20\n";
    let config = ceph.volume("db", &ceph.new_image("")) + tenants;
    let flags = format!("--config {}", ceph.write("target.toml", &config));
    let calibration = Process::start("target_rdma", format!("{flags} --calibrate").split(' '))
        .wait()
        .exited(0)
        .stdout;
    ceph.write("target.toml", &(config + &calibration));
    let target = ceph.target(&flags);
    let channels = [(); 2].map(|()| unique_channel());
    let relay = Process::start(
        "comch_to_rdma",
        [
            "--target",
            &target.address,
            "--tenant",
            &format!("oltp,channel={}", channels[0]),
            "--tenant",
            &format!("batch,channel={}", channels[1]),
        ],
    );
    relay.prints("ready");
    let open = |channel: &str, access| {
        let mut options = DiskOptions::default();
        (options.connection.channel, options.connection.access) = (channel.into(), access);
        Disk::open(&options).unwrap()
    };
    write(&open(&channels[0], Access::Exclusive), 0, &[1; 4 * MIB]).unwrap();
    assert!(read(&open(&channels[1], Access::ReadOnly), 0, 4 * MIB) == [1; 4 * MIB]);
    assert!(
        Monitor::open(&Deployment::options(&channels[1])).unwrap().volumes().unwrap()[0].throttled
            > 0
    );
}

fn an_image_tells_its_holes_and_a_clone_has_its_parents_data(ceph: &mut Ceph) {
    let (whole, mib) = (0..IMAGE_BYTES as u64, MIB as u64);
    for pool in ["", ERASURE_CODED] {
        let image = ceph.new_image(pool);
        let targets = [ceph.target(&ceph.flags(&image))];
        let relay = Relay::new(&targets);
        let disk = relay.open(Access::Exclusive).unwrap();
        assert_eq!(extents_of(&disk, whole.clone()), []);
        // Ceph knows how long each object of 4 MiB is, and nothing of the holes inside it.
        [0, 5 * MIB, 12 * MIB].into_iter().for_each(|it| write(&disk, it, &[1; MIB]).unwrap());
        carry_out(&disk, Request::write_zeroes(0, 4 * MIB).only_if_fast());
        assert_eq!(extents_of(&disk, whole.clone()), [4 * mib..6 * mib, 12 * mib..13 * mib]);
        assert_eq!(
            extents_of(&disk, 5 * mib + 1..12 * mib + 1),
            [5 * mib + 1..6 * mib, 12 * mib..12 * mib + 1]
        );

        targets[0].admin("snapshot default base").exited(0);
        ceph.rbd(&format!("clone --rbd-default-clone-format 2 {image}@base {image}-clone"))
            .unwrap();
        for name in [format!("{image}@base"), format!("{image}-clone")] {
            let targets = [ceph.target(&ceph.flags(&name))];
            let relay = Relay::new(&targets);
            let (copy, channel) =
                (ceph.path("copy"), relay.options(Access::ReadOnly).connection.channel);
            tool(&format!("get {copy} --command-channel-name {channel}")).exited(0);
            assert!(std::fs::read(copy).unwrap() == ceph.export(&image));
        }
    }
}
