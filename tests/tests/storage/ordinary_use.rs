//! Situations that users meet by accident, and spellings that they expect to work.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::process::{Resource, Signal};
use zcstore_client::Cause;
use zcstore_harness::{Process, Wire, any_cpu, binary, unique_channel};
use zcstore_os::byte_lock;

use crate::rig::{CAPACITY, FILE, Folder, MEMORY, MIB, Rig};

fn resize(rig: &Rig, bytes: usize) {
    File::options()
        .write(true)
        .open(rig.folder.path("disk.img"))
        .unwrap()
        .set_len(bytes as u64)
        .unwrap();
}

#[test]
fn what_was_cut_off_a_served_file_never_reads_as_zeros() {
    for wire in [Wire::Shm, Wire::Tcp] {
        let rig = Rig::with(wire, Folder::new(), FILE);
        let (mut volume, mut block) = (rig.volume(), [0; 4096]);
        [0, 4 * MIB].into_iter().for_each(|it| volume.write_at(&[1; 4096], it as u64).unwrap());
        resize(&rig, MIB);
        // This write would give the file its old size again.
        assert_eq!(
            volume.write_at(&[2; 4096], CAPACITY as u64 - 4096).unwrap_err().cause(),
            Cause::Io
        );
        resize(&rig, CAPACITY);
        assert_eq!(volume.read_at(&mut block, 4 * MIB as u64).unwrap_err().cause(), Cause::Io);
        assert_eq!(volume.flush().unwrap_err().cause(), Cause::Io);
        rig.run("get out").exited(1);
        rig.servers.target.logs("truncated from 8388608 to 1048576 bytes");
    }
}

#[test]
fn a_file_that_is_created_or_deleted_is_reported() {
    let mut rig = Rig::new(FILE);
    rig.servers.target.logs("did not exist, and has been created empty");
    rig.restart_target(FILE);
    let mut volume = rig.volume();
    assert!(!rig.servers.target.log().contains("created"));
    fs::remove_file(rig.folder.path("disk.img")).unwrap();
    volume.flush().unwrap_err();
    rig.servers.target.logs("it has been deleted or replaced");
}

#[test]
fn failed_writes_are_logged_once_with_their_cause() {
    let mut rig = Rig::new(FILE);
    rig.servers.target.limit(Resource::Fsize, MIB as u64);
    for _ in 0..3 {
        assert_eq!(
            rig.volume().write_at(&[1; 4096], 2 * MIB as u64).unwrap_err().cause(),
            Cause::NoSpace
        );
    }
    let log = rig.servers.target.stop().stderr;
    assert_eq!(log.matches("disk.img: a write failed: File too large").count(), 1, "{log}");
}

#[test]
fn a_file_beyond_the_size_limit_is_refused() {
    let folder = Folder::new();
    folder.write("disk.img", &vec![0; CAPACITY]);
    let mut target = folder.command_under(&["prlimit", "--fsize=1048576"], "target_rdma", FILE);
    Process::spawn(target.args(["--listen-port", "0"])).wait().exited(1).logged("ulimit -f");
}

#[test]
fn a_missing_device_and_each_kind_of_link_are_named() {
    let folder = Folder::new();
    let refusal = |flags: &str| folder.target(flags).wait().exited(2);
    for device in [format!("/dev/{}", unique_channel()), format!("/dev/{}/lv", unique_channel())] {
        refusal(&format!("--capacity 1M --backing-file {device}")).logged("no such device");
    }
    symlink("unmounted/disk.img", folder.path("link")).unwrap();
    refusal("--capacity 1M --backing-file link")
        .logged("a symbolic link to unmounted/disk.img, which does not exist");
    folder.write("a", &[0; 4096]);
    fs::hard_link(folder.path("a"), folder.path("b")).unwrap();
    folder.write(
        "target.toml",
        b"[[volume]]\nname = 'a'\nfile = 'a'\n[[volume]]\nname = 'b'\nfile = 'b'\n",
    );
    refusal("--config target.toml").logged("line 6, key `file`: another volume has this file");
}

/// `tests/scripts/nbd-clients` does this with QEMU itself.
#[test]
fn qemus_locks_are_taken_and_respected() {
    let rig = Rig::new(FILE);
    let served = File::open(rig.folder.path("disk.img")).unwrap();
    assert_eq!(
        [101, 201, 203].map(|it| byte_lock::is_held(&served, it..it + 1)),
        [false, true, true]
    );

    rig.folder.write("vm.img", &[0; 4096]);
    for (bytes, flags, complaint) in [
        (&[101, 201][..], "", "is writing it"),
        (&[101], "", "is writing it"),
        (&[101, 201], "--read-only", "is writing it"),
        (&[201], "", "is reading it"),
        (&[201], "--read-only", ""),
    ] {
        let image = File::open(rig.folder.path("vm.img")).unwrap();
        bytes.iter().for_each(|&byte| byte_lock::share(&image, byte).unwrap());
        let mut target = rig.folder.target(&format!("--backing-file vm.img {flags}"));
        match complaint {
            "" => drop(target.address()),
            _ => drop(target.wait().exited(1).logged(complaint)),
        }
    }
}

#[test]
fn a_program_that_exits_leaves_its_successors_socket() {
    let (rig, folder) = (Rig::new(MEMORY), Folder::under(std::env::temp_dir()));
    let export =
        format!("nbd --read-only --socket socket --command-channel-name {}", rig.servers.channel);
    let relay = format!("--storage-server {} --command-channel-name ./socket", rig.servers.address);
    for (program, flags) in [("zcstore", export), ("comch_to_rdma", relay)] {
        let start = |more: &str| {
            let process = Process::spawn(&mut folder.command(program, &format!("{flags} {more}")));
            process.prints("ready");
            process
        };
        let mut old = start("");
        fs::remove_file(folder.path("socket")).unwrap();
        // The old export still has the usual state file.
        let mut new = start(if program == "zcstore" { "--state other" } else { "" });
        old.stop();
        assert!(folder.path("socket").exists(), "{program}");
        new.stop().exited(0);
        assert!(!folder.path("socket").exists(), "{program}");
    }
}

#[test]
fn nohup_keeps_each_program_running() {
    let (folder, channel) = (Folder::under(std::env::temp_dir()), unique_channel());
    let start = |program, flags: String| {
        Process::spawn(
            Command::new("nohup")
                .arg(binary(program))
                .args(flags.split(' '))
                .current_dir(folder.path("")),
        )
    };
    let target = start("target_rdma", "--listen-port 0 --memory 1M".into());
    let relay = start(
        "comch_to_rdma",
        format!("--storage-server {} --command-channel-name {channel}", target.address()),
    );
    let export = start("zcstore", format!("nbd --socket socket --command-channel-name {channel}"));
    export.prints("ready");
    for process in [&target, &relay, &export] {
        let ignored = process
            .proc_file("status")
            .lines()
            .find_map(|it| u64::from_str_radix(it.strip_prefix("SigIgn:\t")?, 16).ok());
        assert_eq!(ignored.unwrap() & 1, 1);
        process.signal(Signal::HUP);
    }
    UnixStream::connect(folder.path("socket")).unwrap();
}

#[test]
fn usual_spellings_work() {
    let cpu = any_cpu();
    let mut rig = Rig::new(&format!("--capacity 8Mi --cpu {cpu},{cpu}-{cpu} --cpu [{cpu}]"));
    rig.run("get out --volume default --allow-scratch --length 1Ki --io-timeout 1minute").exited(0);
    assert_eq!(rig.servers.target.threads_named("worker"), 3);
    for list in ["0x1", "1-0", "0,", "0-99999999999"] {
        rig.folder.target(&format!("--cpu {list}")).wait().exited(2).logged("a list such as 0,2-3");
    }
    rig.servers.target.stop().exited(0);
}

#[test]
#[ignore = "needs a network namespace: .ci/run"]
fn an_ipv6_address_can_name_its_interface() {
    let script = "ip link set lo up; ip address add fe80::5/64 dev lo nodad
\"$0\" --listen-address fe80::5%lo --no-auth --capacity 1M --once &
\"$1\" --target '[fe80::5%lo]:7420' --transport tcp --once &
\"$2\" get - --allow-scratch | wc -c";
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--pid", "--kill-child", "sh", "-ec", script]);
    let ended =
        Process::spawn(command.args(["target_rdma", "comch_to_rdma", "zcstore"].map(binary)))
            .wait()
            .exited(0);
    assert!(ended.stdout.contains("1048576\n"), "{ended:?}");
}

#[test]
fn a_relay_without_a_target_holds_up_no_boot() {
    let folder = Folder::under(std::env::temp_dir());
    let notices = std::os::unix::net::UnixDatagram::bind(folder.path("notify")).unwrap();
    notices.set_read_timeout(Some(zcstore_harness::PATIENCE)).unwrap();
    let flags = format!(
        "--storage-server {}:1 --control-timeout 50ms --command-channel-name {}",
        zcstore_harness::private_host(),
        unique_channel()
    );
    let mut relay = Process::spawn(
        folder.command("comch_to_rdma", &flags).env("NOTIFY_SOCKET", folder.path("notify")),
    );
    let mut notice = [0; 7];
    notices.recv(&mut notice).unwrap();
    assert!(notice == *b"READY=1" && !relay.stop().stdout.contains("ready on"));
}

#[test]
fn a_quick_measurement_is_repeated_before_an_slo_is_refused() {
    let folder = Folder::new();
    folder.write("target.toml", b"[[volume]]\nname = 'a'\nmemory = '1M'\n[[tenant]]\nname = 't'\nvolumes = ['a']\nslo = { iops = 1000000000, p95_latency_us = 1000000 }\n");
    let log = folder
        .target("--config target.toml --check")
        .wait()
        .exited(2)
        .logged("Measuring again")
        .stderr;
    assert_eq!(log.matches("measuring the device").count(), 3);
}
