//! `zcstore put` and `zcstore get` keep holes, and destroy nothing by mistake.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use zcstore_harness::{FileSystem, Process, noise, wait_for};
use zcstore_os::byte_lock;

use crate::rig::{CAPACITY, FILE, Folder, MEMORY, MIB, Rig};

fn allocated(rig: &Rig, name: &str) -> usize {
    rig.folder.path(name).metadata().unwrap().blocks() as usize * 512
}

fn sparse_file(rig: &Rig, length: usize) -> Vec<u8> {
    let file = File::create(rig.folder.path("in")).unwrap();
    file.set_len(length as u64).unwrap();
    for offset in [4096, 3 * MIB + 5] {
        file.write_all_at(&noise(1, 9000), offset as u64).unwrap();
    }
    rig.folder.read("in")
}

#[test]
fn holes_replace_old_data_and_stay_holes() {
    for (volume, offset) in [(FILE, 0), (FILE, 777), (MEMORY, 0)] {
        let (rig, mut expected) = (Rig::new(volume), noise(2, CAPACITY));
        rig.folder.write("in", &expected);
        rig.run("put in").exited(0);
        let image = sparse_file(&rig, CAPACITY - 1000);
        expected[offset..][..image.len()].copy_from_slice(&image);
        rig.run(&format!("put in --offset {offset}")).exited(0).logged("stored 8387608 bytes");
        assert!(rig.contents() == expected);
        assert!(volume == MEMORY || allocated(&rig, "disk.img") <= 64 << 10);

        rig.run("get out").exited(0);
        assert!(rig.folder.read("out") == expected && allocated(&rig, "out") <= 64 << 10);
        assert!(rig.tool("get -").output().unwrap().stdout == expected);
    }
}

#[test]
fn zeros_from_a_pipe_become_holes_and_a_last_hole_keeps_its_length() {
    let rig = Rig::on_image(&noise(2, CAPACITY), "");
    let image = sparse_file(&rig, CAPACITY);
    let mut cat =
        Command::new("cat").arg(rig.folder.path("in")).stdout(Stdio::piped()).spawn().unwrap();
    Process::spawn(rig.tool("put -").stdin(cat.stdout.take().unwrap())).wait().exited(0);
    assert!(cat.wait().unwrap().success() && allocated(&rig, "disk.img") <= MIB);
    rig.run("get out").exited(0);
    assert!(rig.folder.read("out") == image);
}

#[test]
fn a_get_that_fails_leaves_the_old_file_and_nothing_else() {
    let (rig, copies) = (Rig::on_image(&noise(1, CAPACITY), ""), Folder::new());
    // The limit leaves room for the program's buffers.
    let fail_midway = |flags: &str| {
        let flags = format!("{flags} --command-channel-name {}", rig.servers.channel);
        let mut get = copies.command_under(&["prlimit", "--fsize=6000000"], "zcstore", &flags);
        Process::spawn(&mut get).wait().exited(1).logged("too large");
        assert_eq!(copies.names(), ["out"]);
        copies.read("out")
    };
    copies.write("out", b"old");
    assert_eq!(fail_midway("get out"), b"old");
    assert_eq!(fail_midway("get new"), b"old");
    assert_eq!(fail_midway("get out --in-place"), b"");
}

#[test]
fn a_new_copy_is_private_and_a_replaced_file_keeps_its_mode_and_its_links() {
    let image = noise(1, MIB);
    let rig = Rig::on_image(&image, "");
    let (path, mode) = (
        |name| rig.folder.path(name),
        |name| rig.folder.path(name).metadata().unwrap().mode() & 0o777,
    );
    rig.run("get new").exited(0);
    rig.folder.write("old", b"old");
    fs::set_permissions(path("old"), Permissions::from_mode(0o640)).unwrap();
    rustix::fs::setxattr(path("old"), "user.label", b"kept", rustix::fs::XattrFlags::empty())
        .unwrap();
    for (link, file) in [("link", "old"), ("dangling", "later")] {
        symlink(file, path(link)).unwrap();
        rig.run(&format!("get {link}")).exited(0);
        assert!(path(link).is_symlink() && rig.folder.read(file) == image);
    }
    assert_eq!(["new", "old"].map(mode), [0o600, 0o640]);

    assert_eq!(rustix::fs::getxattr(path("old"), "user.label", &mut [0; 9]), Ok(4));
    let longest = "n".repeat(255);
    rig.run(&format!("get {longest}")).exited(0);
    rig.run(&format!("get {longest} --in-place")).exited(0);
    assert!(rig.folder.read(&longest) == image);
}

#[test]
fn a_file_that_is_named_by_a_descriptor_keeps_what_it_has() {
    let rig = Rig::on_image(&[b'x'; 4096], "");
    symlink("/dev/stdout", rig.folder.path("link")).unwrap();
    let get = |flags: &str, redirection: &str| {
        rig.folder.write("log", b"old");
        let script = format!(r#"exec "$0" "$@" {redirection}"#);
        let flags =
            format!("get {flags} --length 2 --command-channel-name {}", rig.servers.channel);
        Process::spawn(&mut rig.folder.command_under(&["sh", "-c", &script], "zcstore", &flags))
            .wait()
    };
    for name in ["/dev/stdout", "/dev/stdout --in-place", "/dev/fd/1", "/proc/self/fd/1", "link"] {
        get(name, ">>log").exited(0);
        assert_eq!(rig.folder.read("log"), b"oldxx", "{name}");
    }
    for name in ["/dev/fd/3", "/proc/self/fd/3 --in-place", "/dev/stdin --in-place"] {
        get(name, "3>>log <log").exited(1).logged("give `-`");
        assert_eq!(rig.folder.read("log"), b"old", "{name}");
    }
    // This is how a shell passes `>(command)`.
    assert!(get("/dev/fd/3", "3>&1 >log").exited(0).stdout.starts_with("xx"));
    get("/dev/stdout", ">&-").exited(1).logged("it is closed");
}

#[test]
fn a_scratch_volume_replaces_a_backup_only_if_asked() {
    let rig = Rig::new("--capacity 8M");
    rig.folder.write("backup", b"old");
    for flags in ["backup", "backup --in-place --allow-mixed", "-"] {
        rig.run(&format!("get {flags}")).exited(1).logged("--allow-scratch");
        assert_eq!(rig.folder.read("backup"), b"old");
    }
    rig.run("get backup --allow-scratch").exited(0);
    assert!(rig.folder.read("backup") == [0; CAPACITY]);
}

#[test]
fn a_missing_device_and_a_running_vms_image_are_no_destinations() {
    let rig = Rig::new(MEMORY);
    let device = format!("/dev/{}", rig.servers.channel);
    rig.run(&format!("get {device}")).exited(1).logged("no such device");
    rig.folder.write("vm.img", b"old");
    let image = File::open(rig.folder.path("vm.img")).unwrap();
    byte_lock::share(&image, 101).unwrap();
    rig.run("get vm.img").exited(1).logged("QEMU");
    assert_eq!(rig.folder.read("vm.img"), b"old");
}

#[test]
fn a_file_that_cannot_be_replaced_is_overwritten_only_if_asked() {
    let image = noise(1, MIB);
    let rig = Rig::on_image(&image, "");
    let longest = "n".repeat(255);
    rig.folder.write(&longest, b"old");
    rig.folder.write("linked", b"old");
    fs::hard_link(rig.folder.path("linked"), rig.folder.path("other")).unwrap();
    for (name, reason) in [("linked", "other hard links"), (&longest, "too long")] {
        rig.run(&format!("get {name}")).exited(1).logged(reason).logged("--in-place");
        assert_eq!(rig.folder.read(name), b"old");
    }
    rig.run("get linked --in-place").exited(0);
    assert!(rig.folder.read("other") == image);
}

#[test]
fn an_output_that_takes_no_more_fails_the_copy() {
    let rig = Rig::on_image(&noise(1, CAPACITY), "");
    rig.run("get /dev/full").exited(1).logged("No space left");
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let closed = rig.tool("get -").stdout(writer).output().unwrap();
    assert_eq!(closed.status.code(), Some(1));
}

#[test]
fn a_standard_stream_that_is_closed_is_refused() {
    let rig = Rig::new(MEMORY);
    for (command, redirection) in [("get", ">&-"), ("put", "<&-")] {
        let script = format!(r#"exec "$0" "$@" {redirection}"#);
        let flags = format!("{command} - --command-channel-name {}", rig.servers.channel);
        let mut copy = rig.folder.command_under(&["sh", "-c", &script], "zcstore", &flags);
        Process::spawn(&mut copy).wait().exited(1).logged("it is closed");
    }
}

#[test]
fn a_terminal_gets_only_text() {
    let rig = Rig::on_image(&[&b"text\n\x1B]0;title\x07"[..], &[b' '; 4081]].concat(), "");
    let terminal =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&terminal).unwrap();
    let screen =
        pty::ioctl_tiocgptpeer(&terminal, OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    for (length, is_text) in [(5, true), (15, false)] {
        let mut get = rig.tool(&format!("get - --length {length}"));
        let ended = get.stdout(screen.try_clone().unwrap()).output().unwrap();
        assert_eq!(ended.status.success(), is_text, "{ended:?}");
    }
}

#[test]
fn a_source_that_is_being_written_is_refused_unless_a_mix_will_do() {
    let image = noise(1, MIB);
    let rig = Rig::on_image(&image, "");
    rig.run("put disk.img").exited(1).logged("it is locked").logged("--allow-mixed");
    rig.folder.write("vm.img", b"new");
    let vm = File::open(rig.folder.path("vm.img")).unwrap();
    byte_lock::share(&vm, 101).unwrap();
    rig.run("put vm.img").exited(1).logged("QEMU").logged("--allow-mixed");
    assert!(rig.contents() == image);
    rig.run("put vm.img --allow-mixed").exited(0);

    let own = File::options().append(true).open(rig.folder.path("disk.img")).unwrap();
    assert!(!rig.tool("get -").stdout(own).output().unwrap().status.success());
    assert_eq!(rig.folder.read("disk.img").len(), MIB);
}

#[test]
fn a_source_that_changes_fails_the_copy() {
    let rig = Rig::new(MEMORY);
    for (flags, status) in [("", 1), ("--allow-mixed", 0)] {
        rig.folder.write("in", &noise(1, MIB));
        let source = File::options().write(true).open(rig.folder.path("in")).unwrap();
        source.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        rig.servers.relay.freeze();
        let mut put = Process::spawn(&mut rig.tool(&format!("put in {flags}")));
        // It has opened its source by the time that it connects.
        wait_for("a connection", || has_socket(&put).then_some(()));
        source.write_all_at(b"changed", 0).unwrap();
        rig.servers.relay.signal(Signal::CONT);
        let ended = put.wait().exited(status);
        assert_eq!(ended.stderr.contains("it has changed"), status == 1);
    }
}

fn has_socket(process: &Process) -> bool {
    let files = fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap().flatten();
    // Its standard input is the test runner's, and can be anything.
    let mut kinds = files.skip(3).flat_map(|file| fs::metadata(file.path()));
    kinds.any(|file| file.file_type().is_socket())
}

#[test]
#[ignore = "needs root and loop devices: .ci/run"]
fn a_full_disk_gets_no_copy_and_a_mounted_image_is_no_source() {
    let (image, small) = (noise(1, CAPACITY), FileSystem::new("ext4", 4 << 20));
    let rig = Rig::on_image(&image, "");
    let out = small.path.join("out");
    rig.run(&format!("get {}", out.display())).exited(1).logged("No space left");
    assert!(!out.exists());

    let mounted = small.path.with_file_name("image");
    rig.run(&format!("put {}", mounted.display())).exited(1).logged("is attached to");
    assert!(rig.contents() == image);
}

/// Detaches a loop device when it is dropped.
struct LoopDevice(String);

impl Drop for LoopDevice {
    fn drop(&mut self) {
        Process::spawn(Command::new("losetup").args(["--detach", &self.0])).wait().exited(0);
    }
}

#[test]
#[ignore = "needs root and loop devices: .ci/run"]
fn a_block_device_gets_its_labels_only_with_all_the_rest() {
    let (image, small) = (noise(1, CAPACITY), FileSystem::new("ext4", 6 << 20));
    let (rig, thin) = (Rig::on_image(&image, ""), small.path.join("thin"));
    File::create(&thin).unwrap().set_len(CAPACITY as u64).unwrap();
    let mut attach = Command::new("losetup");
    attach.args(["--find", "--show"]).arg(&thin);
    let device = LoopDevice(Process::spawn(&mut attach).wait().exited(0).stdout.trim().into());
    rig.run(&format!("get {} --length 2M", device.0)).exited(0);
    assert!(fs::read(&thin).unwrap()[..2 * MIB] == image[..2 * MIB]);
    rig.run(&format!("get {}", device.0)).exited(1);
    assert!(fs::read(&thin).unwrap()[..MIB] == [0; MIB]);
}
