//! Keys, settings and sockets that other users could read or replace.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::process::Command;

use zcstore_harness::{Ended, FREE_PORT, Process, Public, binary};

use crate::rig::Site;

const VOLUME: &str = "[[volume]]\nname = 'db'\nmemory = '1M'\n";

fn chmod(path: &str, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn keygen(path: &str) {
    Process::start("zcstore", ["keygen", path]).wait().exited(0);
}

fn check(program: &str, flag: &str, path: &str) -> Ended {
    Process::start(program, ["--check", flag, path]).wait()
}

#[test]
fn a_key_that_others_can_read_or_change_is_refused_wherever_it_is_named() {
    let site =
        Site::new(&format!("{VOLUME}[[tenant]]\nname = 't'\nvolumes = ['db']\npsk_file = 'key'"));
    let key = site.path("key");
    keygen(&key);
    let places = [
        ("target_rdma", "--psk-file", key.clone()),
        ("target_rdma", "--config", site.path("tenants.toml")),
        ("comch_to_rdma", "--psk-file", key.clone()),
        ("comch_to_rdma", "--tenant-file", site.write("list", "t,psk-file=key")),
    ];
    for (program, flag, path) in &places {
        for mode in [0o644, 0o604, 0o602, 0o620] {
            chmod(&key, mode);
            check(program, flag, path).exited(2).logged(&format!("(mode {mode:o}); `chmod 600`"));
        }
        chmod(&key, 0o400);
        check(program, flag, path).exited(0);
    }
}

#[test]
fn settings_that_every_user_can_change_or_replace_are_refused() {
    let site = Site::new("");
    let (folder, file) = (site.path("folder"), site.path("folder/file"));
    fs::create_dir(&folder).unwrap();
    symlink("folder/file", site.path("link")).unwrap();
    for (program, flag, text) in [
        ("target_rdma", "--config", VOLUME),
        ("target_rdma", "--json", "{}"),
        ("comch_to_rdma", "--tenant-file", "ann"),
        ("comch_to_rdma", "--target-file", "storage:7420"),
    ] {
        fs::write(&file, text).unwrap();
        for (folder_mode, file_mode, refusal) in [
            (0o755, 0o666, Some("every user can change it")),
            (0o777, 0o644, Some("every user can replace it")),
            (0o1777, 0o644, None),
            (0o775, 0o664, None),
        ] {
            chmod(&folder, folder_mode);
            chmod(&file, file_mode);
            for path in [&file, &site.path("link")] {
                let status = if refusal.is_some() { 2 } else { 0 };
                check(program, flag, path).exited(status).logged(refusal.unwrap_or_default());
            }
        }
    }
}

#[test]
fn a_key_or_a_socket_that_every_user_can_replace_is_refused() {
    let site = Site::new("");
    let (key, socket) = (site.path("key"), site.path("socket"));
    keygen(&key);
    chmod(&site.path(""), 0o777);
    for (program, flags) in [
        ("target_rdma", format!("--check --psk-file {key}")),
        ("target_rdma", format!("{FREE_PORT} --capacity 1M --admin-socket {socket}")),
        ("comch_to_rdma", format!("--check --command-channel-name {socket}")),
        ("comch_to_rdma", format!("--check --tenant ann,channel={socket}")),
        ("zcstore", format!("nbd --socket {socket} --command-channel-name {}", site.channel(""))),
        ("zcstore", format!("vhost --socket {socket} --command-channel-name {}", site.channel(""))),
    ] {
        let ended = Process::start(program, flags.split(' ')).wait();
        assert_ne!(ended.logged("every user can replace it").code, Some(0));
    }
    assert_eq!(site.files(), ["key", "tenants.toml"]);
}

#[test]
fn no_umask_opens_an_export_to_every_user() {
    let site = Site::new(&format!("{VOLUME}[[tenant]]\nname = 'ann'\nvolumes = ['db']"));
    let (_servers, socket) = (site.serve(&["ann"], ""), site.path("socket"));
    let flags = format!("nbd --socket {socket} --command-channel-name {}", site.channel("ann"));
    let mut command = Command::new("sh");
    command.args(["-c", "umask 0 && exec \"$@\"", "sh"]).arg(binary("zcstore"));
    let export = Process::spawn(command.args(flags.split(' ')));
    export.prints("ready");
    assert_eq!(fs::metadata(socket).unwrap().mode() & 0o777, 0o770);
}

#[test]
#[ignore = "needs root: .ci/run"]
fn as_root_a_key_is_ours_or_is_lent_by_root_to_a_group() {
    let public = Public::new();
    let key = format!("{}/key", public.path().display());
    keygen(&key);
    for (owner, mode, refusal) in [
        (5001, 0o600, None),
        (0, 0o640, None),
        (0, 0o660, Some("`chmod 600`")),
        (5001, 0o640, Some("`chmod 600`")),
        (5002, 0o640, Some("belongs to user 5002")),
    ] {
        chown(&key, Some(owner), Some(700)).unwrap();
        chmod(&key, mode);
        let mut relay =
            public.start(5001, 700, "comch_to_rdma", &format!("--check --psk-file {key}"));
        relay
            .wait()
            .exited(if refusal.is_some() { 2 } else { 0 })
            .logged(refusal.unwrap_or_default());
    }
}

#[test]
#[ignore = "needs root: .ci/run"]
fn as_root_a_file_that_a_stranger_has_planted_is_refused_unless_they_called_sudo() {
    let site = Site::new("");
    fs::create_dir(site.path("theirs")).unwrap();
    let config = site.write("theirs/config", VOLUME);
    chown(site.path("theirs"), Some(5001), None).unwrap();
    let check = |caller: &str| {
        let mut command = Command::new(binary("target_rdma"));
        Process::spawn(command.args(["--check", "--config", &config]).env("SUDO_UID", caller))
            .wait()
    };
    check("0").exited(0);
    chmod(&site.path(""), 0o1777);
    check("0").exited(2).logged("theirs belongs to user 5001");
    check("5001").exited(0);
}
