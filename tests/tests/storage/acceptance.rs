//! `zcstore doctor --test`.

use zcstore_client::Access;
use zcstore_harness::{Backend, InjectedFault, Process, Stack, Wire, suite, unique_channel};

use crate::rig::{CAPACITY, FILE, Folder, MEMORY, Rig};

const TEST: &str = "doctor --test --capacity 16M --io-timeout 20s";
const SCRATCH: &str = "--capacity 8M";
const CHECKS: usize = 7;

fn every_check_passes_and_is_reported(wire: Wire) {
    let rig = Rig::with(wire, Folder::new(), &format!("{SCRATCH} {}", wire.flags()));
    let printed = rig.run(&format!("{TEST} --report report")).exited(0).stdout;
    assert_eq!(printed.matches("\n  pass  ").count(), CHECKS, "{printed}");
    for line in [
        &format!("over {}, on a scratch volume", wire.name()),
        "Versions: zcstore ",
        "large region: 16 MiB",
    ] {
        assert!(printed.contains(line), "{printed}");
    }
    assert_eq!(rig.folder.read("report"), printed.as_bytes());
}

suite!(shm, Wire::Shm, [], [every_check_passes_and_is_reported]);
suite!(tcp, Wire::Tcp, [], [every_check_passes_and_is_reported]);
suite!(
    verbs,
    Wire::Verbs,
    [ignore = "needs an RDMA device: tests/scripts/verbs"],
    [every_check_passes_and_is_reported]
);

#[test]
fn stored_data_is_overwritten_only_with_leave() {
    let image: Vec<_> = (0..CAPACITY).map(|index| (index % 251) as u8).collect();
    for rig in [Rig::new(FILE), Rig::new(MEMORY)] {
        rig.volume().write_at(&image, 0).unwrap();
        let printed = rig.run(TEST).exited(0).stdout;
        assert!(printed.contains("writes are not tried without --allow-overwrite"), "{printed}");
        assert!(rig.contents() == image);
        rig.run(&format!("{TEST} --allow-overwrite")).exited(0);
        assert!(rig.contents() != image);
    }
}

#[test]
fn a_volume_that_has_a_writer_is_left_alone() {
    let rig = Rig::new(SCRATCH);
    let _writer = rig.connect(Access::ReadWrite);
    assert!(rig.run(TEST).exited(1).stdout.contains("FAIL  connecting: "));
    assert!(rig.contents() == vec![0; CAPACITY]);
}

#[test]
fn wrong_data_and_errors_fail_their_check() {
    for (fault, why) in [
        (InjectedFault::Lose, "a read into 1 segments brought wrong data"),
        (InjectedFault::Fail, ""),
    ] {
        let (stack, volume) = Stack::late(Backend::plain(Wire::Shm));
        volume.inject_fault(0, fault);
        let flags = format!("{TEST} --allow-overwrite --command-channel-name {}", stack.channel);
        let ended = Process::start("zcstore", flags.split(' '))
            .wait()
            .exited(1)
            .logged("scattered segments");
        assert!(
            ended.stdout.contains(&format!("FAIL  scattered segments: {why}")),
            "{}",
            ended.stdout
        );
        // A flush has the offset 0 too.
        assert_eq!(ended.stdout.contains("cannot flush"), matches!(fault, InjectedFault::Fail));
    }
}

#[test]
fn a_missing_relay_is_in_the_report_and_a_bad_path_is_named() {
    let folder = Folder::new();
    let run = |report| {
        let flags = format!(
            "{TEST} --control-timeout 10ms --command-channel-name {} --report {report}",
            unique_channel()
        );
        Process::spawn(&mut folder.command("zcstore", &flags)).wait().exited(1)
    };
    run("report");
    assert!(
        String::from_utf8(folder.read("report")).unwrap().contains("FAIL  connecting: no relay")
    );
    run("absent/report").logged("cannot create absent/report");
}
