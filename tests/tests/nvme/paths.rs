//! One host on two ports of one target. `tests/ceph/nvme.rs` has two targets.

use zcstore_harness::nvme::{Command, Host, overtake_a_write, status};

use crate::rig::{Target, ann};

#[test]
fn the_first_command_makes_a_path_the_active_one_and_ends_the_former() {
    let target = Target::new();
    let mut first = target.connect(&ann(), 0, "file");
    first.write(0, &[1; 4096]);
    let mut second = target.connect(&ann(), 1, "file");
    assert_ne!(first.id, second.id);
    assert_eq!([first.is_optimized(), second.is_optimized()], [true, false]);
    assert_eq!(first.read(0, 4096), [1; 4096]);
    let states =
        target.connections(2).into_iter().map(|row| format!("{} {}", row["state"], row["claim"]));
    assert_eq!(Vec::from_iter(states), [r#""open" "exclusive""#, r#""standby" "read-only""#]);

    second.admin.expect(&Command::new(0x09, 0, &[0x0B, 1 << 11]));
    second.admin.submit(&Command::new(0x0C, 0, &[]), 31);
    assert_eq!(second.read(0, 4096), [1; 4096]);
    assert_eq!(second.admin.finish().unwrap().result, 0x0C_0302);
    assert!(second.is_optimized());
    first.assert_ends();
}

#[test]
fn a_write_that_has_been_overtaken_never_lands() {
    let target = Target::new();
    for volume in ["memory", "file"] {
        // The slow path has been the active one, or the fast one has, or neither; or both are one path.
        for (active, fast_port) in [(Some(0), 1), (Some(1), 1), (None, 1), (None, 0)] {
            let mut paths = [0, fast_port].map(|port| target.connect(&ann(), port, volume));
            if let Some(index) = active {
                paths[index].write(0, &[9; 4096]);
            }
            let [slow, fast] = paths;
            assert!(overtake_a_write(slow, fast, [&|| (), &|| ()], || target.connect(
                &ann(),
                1,
                volume
            )));
        }
    }
}

#[test]
fn nor_does_it_if_the_other_path_was_active_before_it_connected_and_has_shut_down_since() {
    let target = Target::new();
    let mut fast = target.connect(&ann(), 0, "file");
    fast.write(0, &[2; 4096]);
    let mut slow = target.connect(&ann(), 1, "file");
    fast.shut_down();
    assert_eq!(
        slow.io.status_of(&Command::write(0, &[1; 4096], 4096)),
        status::TRANSIENT_TRANSPORT_ERROR
    );
}

#[test]
#[ignore = "needs the kernel's targets; tests/scripts/nvme runs it"]
fn but_it_does_on_two_of_the_kernels_targets() {
    assert!(zcstore_harness::is_guest());
    let connect = |number: u8| {
        let subsystem = format!("nqn.2014-08.org.example:plain{number}");
        Host { keep_alive_ms: 60_000, ..ann() }
            .connect(&format!("127.0.0.1:443{number}"), &subsystem)
            .unwrap()
    };
    assert!(!overtake_a_write(connect(1), connect(2), [&|| (), &|| ()], || connect(2)));
}

#[test]
fn old_commands_cannot_pass_for_an_answer_and_their_controller_ends() {
    let target = Target::new();
    let [mut slow, mut fast] = [0, 1].map(|port| target.connect(&ann(), port, "memory"));
    fast.write(0, &[2; 512]);
    // Among them are equal ones, and ids that differ only in Linux's count.
    let write = |byte| Command::write(0, &[byte; 512], 512);
    let old = [
        (1, write(1)),
        (2, write(1)),
        (0x1001, Command::for_blocks(0x08, 0, 1, 0)),
        (3, Command::deallocate(&[(0, 1)])),
    ];
    old.iter().for_each(|(id, command)| slow.io.submit(command, *id));
    for _ in old {
        let outcome = slow.io.finish().unwrap();
        assert_eq!((outcome.status, outcome.may_retry), (status::TRANSIENT_TRANSPORT_ERROR, true));
    }
    slow.assert_ends();
    target.process.logs("did not repeat a write");
    assert_eq!(target.connect(&ann(), 1, "memory").read(0, 512), [2; 512]);
}

#[test]
fn a_host_with_one_path_is_never_asked_to_repeat_a_write() {
    let target = Target::new();
    for _ in 0..2 {
        target.connect(&ann(), 0, "file").io.expect(&Command::write(0, &[1; 4096], 4096));
        target.connections(0);
    }
}

#[test]
fn a_host_that_spreads_its_writes_comes_to_rest_on_one_path() {
    let target = Target::new();
    let mut paths = [0, 1].map(|port| target.connect(&ann(), port, "memory"));
    let mut refusals = 0;
    for round in 1..=20u8 {
        let port = usize::from(round % 2);
        let outcome = paths[port].try_write(0, &[round; 512]).unwrap_or_else(|| {
            paths[port] = target.connect(&ann(), port, "memory");
            paths[port].try_write(0, &[round; 512]).unwrap()
        });
        if outcome == status::ANA_INACCESSIBLE {
            refusals += 1;
            paths[1 - port].write(0, &[round; 512]);
        }
        let used = if outcome == 0 { port } else { 1 - port };
        assert_eq!(paths[used].read(0, 512), [round; 512]);
    }
    assert_eq!(refusals, 8);

    // The other path still takes over when it is needed.
    let [active, mut standby] = if paths[0].is_optimized() {
        paths
    } else {
        let [a, b] = paths;
        [b, a]
    };
    drop(active);
    target.connections(1);
    standby.write(0, &[0; 512]);
}

#[test]
fn a_queue_that_is_connected_again_waits_for_its_predecessor() {
    let target = Target::new();
    let subsystem = target.subsystem("memory");
    let mut controller = target.connect(&ann(), 0, "memory");
    controller.write(0, &[1; 512]);
    let mut again = ann().dial(&target.ports[0]);
    again.submit(&Command::connect(&ann().nqn, &subsystem, controller.id, 1, 0), 0);
    again.submit(&Command::write(0, &[3; 512], 512), 1);
    target.process.comes_to_rest();
    controller.write(0, &[2; 512]);
    drop(controller.io);
    assert_eq!([(); 2].map(|()| again.finish().unwrap().status), [0, 0]);
    assert_eq!(again.expect(&Command::read(0, 512, 512)).data, [3; 512]);
}
