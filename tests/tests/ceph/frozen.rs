//! A target that was frozen with the lock never writes again, whoever broke its lock meanwhile.

use rustix::process::Signal;
use zcstore_client::{Access, Disk, DiskQueue, Request};
use zcstore_harness::{PATIENCE, wait_for};

use crate::rig::{Ceph, IMAGE_BYTES, MIB, Relay, Target, read, write};

crate::on_ceph!(
    an_operators_short_entry_is_made_to_last,
    a_standby_makes_a_short_entry_last_though_no_writer_comes,
    long_series_of_rbd_commands_lets_no_frozen_holder_write,
    a_user_who_cannot_make_an_entry_last_is_refused_and_told_the_commands,
    a_target_that_an_operator_has_blocklisted_needs_no_help_to_go_on,
);

/// The monitors' caps that the manual gives.
const RECOMMENDED: &str = "profile rbd, allow command \"osd blocklist\" with blocklistop=rm";
const WRITES: usize = IMAGE_BYTES / MIB;

/// A frozen target whose Ceph client has a write to each MiB of the image queued.
struct Sleeper {
    image: String,
    /// Its address in Ceph.
    address: String,
    queue: DiskQueue,
    _disk: Disk,
    _relay: Relay,
    targets: [Target; 1],
}

impl Sleeper {
    fn new(ceph: &Ceph, image: String) -> Self {
        let targets = [ceph.target(&ceph.flags(&image))];
        let relay = Relay::new(&targets);
        let disk = relay.open(Access::Exclusive).unwrap();
        write(&disk, 0, &vec![1; IMAGE_BYTES]).unwrap();
        let address = ceph.lock(&image).unwrap()["address"].as_str().unwrap().into();

        let mut queue = disk.open_queue(WRITES).unwrap();
        targets[0].machine.cut_from_cluster();
        for (index, mut buffer) in disk.lend(WRITES, 4096).unwrap().into_iter().enumerate() {
            buffer.fill(2);
            queue.submit(Request::write((index * MIB) as u64, buffer)).unwrap();
        }
        wait_for("the writes to reach the target", || {
            queue.poll(&mut Vec::new());
            (targets[0].connection("default")?["in_flight"] == WRITES).then_some(())
        });
        targets[0].process.freeze();
        Self { image, address, queue, _disk: disk, _relay: relay, targets }
    }

    /// Has another client take the image over and fill it, through a target with these flags.
    fn replace(&self, ceph: &Ceph, flags: &str) {
        let targets = [ceph.target(flags)];
        let relay = Relay::new(&targets);
        let disk = relay.take_over().unwrap();
        write(&disk, 0, &vec![3; IMAGE_BYTES]).unwrap();
        disk.close().unwrap();
    }

    fn wakes_and_changes_nothing(mut self, ceph: &Ceph) {
        self.targets[0].machine.mend_route_to_cluster();
        self.targets[0].process.signal(Signal::CONT);
        let mut completions = Vec::new();
        while completions.len() < WRITES {
            assert!(self.queue.wait(&mut completions, PATIENCE) > 0);
        }
        self.targets[0].process.logs("going on as a standby");
        assert!(ceph.export(&self.image) == vec![3; IMAGE_BYTES]);
        assert!(completions.iter().all(|completion| completion.result.is_err()));
        assert!(ceph.blocklist().contains_key(&self.address));
    }
}

fn are_replaced_and_wake_an_hour_later(ceph: &Ceph, sleepers: Vec<Sleeper>) {
    let user = ceph.user("recommended", RECOMMENDED, "profile rbd pool=rbd");
    for sleeper in &sleepers {
        assert!(ceph.short_entries().contains(&sleeper.address));
        sleeper.replace(ceph, &format!("--rbd {} {user}", sleeper.image));
    }
    ceph.let_short_entries_lapse();
    sleepers.into_iter().for_each(|sleeper| sleeper.wakes_and_changes_nothing(ceph));
}

fn an_operators_short_entry_is_made_to_last(ceph: &mut Ceph) {
    let [listed, unlocked] = [(); 2].map(|()| Sleeper::new(ceph, ceph.new_image("")));
    ceph.ceph(&format!("osd blocklist add {}", listed.address)).unwrap();
    let lock = ceph.lock(&unlocked.image).unwrap();
    let [id, locker] = ["id", "locker"].map(|field| lock[field].as_str().unwrap());
    ceph.run("rbd", ["lock", "rm", &unlocked.image, id, locker]).unwrap();
    are_replaced_and_wake_an_hour_later(ceph, vec![listed, unlocked]);
}

fn a_standby_makes_a_short_entry_last_though_no_writer_comes(ceph: &mut Ceph) {
    let sleeper = Sleeper::new(ceph, ceph.new_image(""));
    let user = ceph.user("recommended", RECOMMENDED, "profile rbd pool=rbd");
    ceph.ceph(&format!("osd blocklist add {}", sleeper.address)).unwrap();
    let (blocklisted, _standby) =
        (ceph.blocklisted(), ceph.target(&format!("--rbd {} {user}", sleeper.image)));
    wait_for("the holder to be shut out", || {
        let is_unlisted = ceph.keys(&sleeper.image, "zcstore.holder.").is_empty();
        (is_unlisted && ceph.lock(&sleeper.image).is_none()).then_some(())
    });
    assert_eq!((ceph.blocklisted(), ceph.short_entries()), (blocklisted, vec![]));
}

/// The first command waits half a minute, until Ceph takes the holder to be dead.
fn long_series_of_rbd_commands_lets_no_frozen_holder_write(ceph: &mut Ceph) {
    let images = [ceph.new_image(""), ceph.new_image(""), ceph.clone_of(&ceph.new_image(""))];
    let sleepers = images.clone().map(|image| Sleeper::new(ceph, image));
    let [resized, snapped, flattened] = images;
    ceph.rbd(&format!("resize --size {} {resized}", 2 * WRITES)).unwrap();
    ceph.rbd(&format!("resize --size {WRITES} --allow-shrink {resized}")).unwrap();
    ceph.rbd(&format!("snap create {snapped}@s")).unwrap();
    ceph.rbd(&format!("flatten {flattened}")).unwrap();
    are_replaced_and_wake_an_hour_later(ceph, sleepers.into());
}

fn a_user_who_cannot_make_an_entry_last_is_refused_and_told_the_commands(ceph: &mut Ceph) {
    let sleeper = Sleeper::new(ceph, ceph.new_image(""));
    ceph.ceph(&format!("osd blocklist add {}", sleeper.address)).unwrap();
    let flags =
        format!("--rbd {} {}", sleeper.image, ceph.user("plain", "profile rbd", "profile rbd"));
    let targets = [ceph.target(&flags)];
    let relay = Relay::new(&targets);
    // The second attempt finds the lock free.
    let [_, refusal] = [(); 2].map(|()| relay.take_over().unwrap_err().to_string());
    assert_eq!(read(&relay.open(Access::ReadOnly).unwrap(), 0, 512), [1; 512]);

    let commands = refusal.split('`').find(|part| part.starts_with("ceph osd blocklist"));
    ceph.run("sh", ["-c", commands.expect(&refusal)]).unwrap();
    sleeper.replace(ceph, &flags);
    ceph.let_short_entries_lapse();
    sleeper.wakes_and_changes_nothing(ceph);
}

/// Once it has closed its old login, it knows that nothing is left of that.
fn a_target_that_an_operator_has_blocklisted_needs_no_help_to_go_on(ceph: &mut Ceph) {
    let (image, user) = (ceph.new_image(""), ceph.user("plain", "profile rbd", "profile rbd"));
    let targets = [ceph.target(&format!("--rbd {image} {user}"))];
    let relay = Relay::new(&targets);
    let disk = relay.open(Access::Exclusive).unwrap();
    let lock = ceph.lock(&image).unwrap();
    ceph.ceph(&format!("osd blocklist add {}", lock["address"].as_str().unwrap())).unwrap();
    wait_for("the target to be cut off", || {
        write(&disk, 0, &[1; 512]).unwrap();
        (disk.outages().reconnects > 0).then_some(())
    });
    ceph.let_short_entries_lapse();
}
