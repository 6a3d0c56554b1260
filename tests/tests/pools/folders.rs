//! What is particular to a pool in a folder.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use zcstore_client::{Access, Cause, NewVolume};
use zcstore_harness::{Holdings, Process, Wire, binary, noise, wait_for};

use crate::rig::Folder;
use crate::site::{MIB, Site, cause, write};

#[test]
fn the_files_of_a_folder_are_its_volumes_and_idle_ones_hold_nothing() {
    let site = Folder::new(Wire::Tcp.direct());
    site.create("vms/first", &[1; 512]);
    let name = |number| format!("v{number:04}.img");
    (0..2000).for_each(|number| {
        File::create(site.pool.join(name(number))).unwrap().set_len(4096).unwrap()
    });
    let listed = site.pools().volumes("vms").unwrap().into_iter().map(|volume| volume.name).skip(1);
    assert!(listed.eq((0..2000).map(|number| format!("vms/{}", name(number)))));

    let is_open = || {
        let descriptors =
            fs::read_dir(format!("/proc/{}/fd", site.target().id())).unwrap().flatten();
        descriptors
            .flat_map(|entry| entry.path().read_link())
            .any(|path| path.starts_with(&site.pool))
    };
    // That thread outlives its volume by a moment.
    let is_closed = || !is_open() && site.target().threads_named("records") == 0;
    wait_for("the first volume to be closed", || is_closed().then_some(()));
    let idle = Holdings::at_rest(&site.target(), Wire::Tcp);
    let disks = Vec::from_iter(
        (0..20)
            .map(|number| site.open(&format!("vms/{}", name(number)), Access::Exclusive).unwrap()),
    );
    disks.iter().for_each(|disk| write(disk, 0, &[1; 4096]).unwrap());
    assert!(is_open());
    drop(disks);
    idle.are_regained_by(&site.target());
}

/// Chunk by chunk, this would take many times a test's patience.
#[test]
fn snapshots_clones_and_rollbacks_follow_the_data_and_not_the_size() {
    const BYTES: u64 = 10 << 40;
    let site = Folder::new(Wire::Tcp.direct());
    site.run("volume create vms/a --size 10T").exited(1).logged("--allow-oversize");
    site.run("volume create vms/a --size 10T --allow-oversize").exited(0);
    let (disk, places) = (
        site.open("vms/a", Access::Exclusive).unwrap(),
        [0, BYTES / 3 / 4096 * 4096, BYTES - 4096],
    );
    for offset in places {
        write(&disk, offset as usize, &noise(offset, 4096)).unwrap();
    }
    site.run("snapshot create vms/a@s").exited(0);
    for offset in places {
        write(&disk, offset as usize, &[1; 4096]).unwrap();
    }
    disk.close().unwrap();
    for words in [
        "volume create vms/b --from vms/a@s",
        "volume create vms/b --from vms/a@s",
        "snapshot rollback vms/a@s",
    ] {
        site.run(words).exited(0);
    }
    for file in ["a", "a@s", "b"].map(|name| File::open(site.pool.join(name)).unwrap()) {
        let metadata = file.metadata().unwrap();
        assert!(metadata.len() == BYTES && metadata.blocks() < 2048 && metadata.mode() & 0o77 == 0);
        for offset in places {
            let mut block = vec![0; 4096];
            file.read_exact_at(&mut block, offset).unwrap();
            assert_eq!(block, noise(offset, 4096));
        }
    }
}

#[test]
fn a_container_is_no_volume_unless_a_client_has_written_it() {
    let site = Folder::new(Wire::Tcp.direct());
    let header = crate::site::padded(b"QFI\xFB\0\0\0\x03", MIB);
    fs::write(site.pool.join("dropped"), &header).unwrap();
    let refusal = site.open("vms/dropped", Access::Exclusive).unwrap_err();
    assert!(refusal.to_string().contains("volume create --from"), "{refusal}");

    site.create("vms/a", &header);
    for words in [
        "snapshot create vms/a@s",
        "volume create vms/b --from vms/a@s --size 2M",
        "snapshot rollback vms/a@s",
    ] {
        site.run(words).exited(0);
    }
    assert!(["vms/a", "vms/a@s", "vms/b"].iter().all(|name| site.read(name)[..MIB] == header));
}

#[test]
fn a_folder_whose_disk_is_not_mounted_is_not_taken_for_an_empty_pool() {
    let site = Folder::new(Wire::Tcp.direct());
    // The parent leads to an older folder, as the lack of a mount would.
    let link = site.path("mount");
    let [mounted, bare] = ["disk", "bare"].map(|name| site.path(name));
    for parent in [&bare, &mounted] {
        fs::create_dir_all(format!("{parent}/vms")).unwrap();
    }
    fs::rename(&mounted, &link).unwrap();
    let changed = |path: &str| fs::metadata(path).unwrap().modified().unwrap();
    wait_for("the file system's clock to tick", || {
        fs::write(site.path("clock"), "tick").unwrap();
        (changed(&site.path("clock")) > changed(&format!("{bare}/vms"))).then_some(())
    });
    let flags =
        format!("--pool vms={link}/vms --state-dir {} --listen-port 0", site.path("records"));
    let target = Process::start("target_rdma", flags.split(' '));
    let run = |words: &str| {
        Process::start("zcstore", words.split(' ').chain(["--target", &target.address()])).wait()
    };
    run("volume create vms/a --size 1M").exited(0);

    fs::rename(&link, &mounted).unwrap();
    fs::rename(&bare, &link).unwrap();
    for words in ["volume list", "volume create vms/a --size 1M", "volume remove vms/a"] {
        run(words).exited(1).logged("mount its disk");
    }
    Process::start("target_rdma", flags.split(' ')).wait().exited(2).logged("mount its disk");
    assert_eq!(fs::read_dir(format!("{link}/vms")).unwrap().count(), 0);
}

#[test]
fn another_target_or_program_that_has_a_file_keeps_it() {
    let site = Folder::new(Wire::Tcp.direct());
    site.create("vms/a", &[1; 512]);
    let flags = format!("--backing-file {}/a --listen-port 0", site.pool.display());
    let other = Process::start("target_rdma", flags.split(' '));
    other.address();
    assert_eq!(cause(site.pools().remove("vms/a")), Cause::Claimed);
    drop(other);
    assert_eq!(site.pools().remove("vms/a"), Ok(true));
}

/// The command waits for a reader, and its target freezes until that has gone.
#[test]
fn a_target_that_wakes_does_not_carry_out_a_command_that_was_given_up() {
    for command in ["snapshot rollback vms/a@s", "snapshot remove vms/a@s"] {
        let site = Folder::new(Wire::Tcp.direct());
        site.create("vms/a", &[1; 512]);
        site.run("snapshot create vms/a@s").exited(0);
        site.write("vms/a", &[2; 512]);
        let paths = ["a", "a@s"].map(|name| site.pool.join(name));
        let readers = paths.each_ref().map(|path| File::open(path).unwrap());
        readers.iter().for_each(|reader| wait_for("a lock", || reader.try_lock_shared().ok()));
        let is_running = || site.target().threads_named("command") > 0;
        wait_for("the earlier commands' end", || (!is_running()).then_some(()));
        let client = site.start(command);
        wait_for("the command", || is_running().then_some(()));
        site.target().freeze();
        client.freeze();
        drop(readers);

        site.target().signal(rustix::process::Signal::CONT);
        // A client that is silent stands for one whose end the target has yet to learn of.
        site.run("volume create vms/b --size 1M").exited(0);
        site.target().comes_to_rest();
        drop(client);
        wait_for("the command's end", || (!is_running()).then_some(()));
        assert_eq!(site.stored(), ["a", "a@s", "b"]);
        assert_eq!(site.read("vms/a")[..512], [2; 512]);
    }
}

#[test]
fn the_draft_of_another_target_that_was_killed_takes_none_of_the_limit() {
    let site = Folder::configured("[[pool]]\nname = 'vms'\nfolder = 'vms'\nmax_size = '2MiB'");
    site.create("vms/a", &[1; 512]);
    let name: zcstore_protocol::control::Name = "vms/b".parse().unwrap();
    File::create(site.pool.join(name.draft(1, 2).volume())).unwrap().set_len(MIB as u64).unwrap();
    site.run("volume create vms/b --size 1M").exited(0);
    assert_eq!(site.stored(), ["a", "b"]);
}

#[test]
fn a_volume_is_not_taken_for_its_file_and_a_repeated_limit_changes_nothing() {
    let site = Folder::new(Wire::Tcp.direct());
    site.create("vms/a", &[1; 512]);
    let words = format!("volume create vms/b --from vms/a {}", site.flags());
    let mut beside = Command::new(binary("zcstore"));
    beside.args(words.split_whitespace()).current_dir(site.pool.parent().unwrap());
    Process::spawn(&mut beside).wait().exited(2).logged("vms/a@v1").logged("./vms/a");
    let set = || site.pools().set_limits("vms/a", Some(5), None);
    assert_eq!([set(), set()], [Ok(true), Ok(false)]);
}

#[test]
fn a_pipe_is_imported_only_if_it_has_the_size_that_was_given() {
    let site = Folder::new(Wire::Tcp.direct());
    fs::write(site.path("data"), noise(1, MIB)).unwrap();
    let import = |size: &str| {
        let line = format!(
            "cat {} | {} volume create vms/a --from - {size} {}",
            site.path("data"),
            binary("zcstore").display(),
            site.flags()
        );
        Process::spawn(Command::new("sh").args(["-c", &line])).wait()
    };
    import("").exited(2).logged("--size");
    import("--size 2M").exited(1).logged("has ended after 1048576");
    import("--size 512k").exited(1).logged("is longer");
    assert!(site.pools().volumes("vms").unwrap().is_empty());
    import("--size 1M").exited(0);
    assert!(site.read("vms/a") == noise(1, MIB));
    site.run("volume create vms/b --from vms/a").exited(2).logged("vms/a@v1");
}

#[test]
#[ignore = "needs root and loop devices"]
fn as_root_a_copy_that_would_fill_the_disk_is_refused() {
    let site = Folder::on("ext4");
    let pools = site.pools();
    pools.create("vms/a", &NewVolume::empty(300 * MIB as u64)).unwrap();
    site.write("vms/a", &vec![1; 130 * MIB]);
    pools.create_snapshot("vms/a@s").unwrap();
    assert_eq!(cause(pools.create_snapshot("vms/a@t")), Cause::NoSpace);
    assert_eq!(cause(pools.create("vms/b", &NewVolume::clone_of("vms/a@s"))), Cause::NoSpace);
    assert_eq!(cause(pools.roll_back("vms/a@s")), Cause::NoSpace);
    assert_eq!(site.stored(), ["a", "a@s"]);
}

#[test]
fn the_demo_goes_from_an_empty_folder_to_a_clone() {
    let printed = Process::start("zcstore", ["demo", "--pool"]).wait().exited(0).stdout;
    assert!(
        printed.contains("vms/base@v1") && printed.ends_with("although its source is gone.\n"),
        "{printed}"
    );
}
