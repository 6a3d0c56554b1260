//! Volumes, keys and calibrations that the release wrote, and files that users have written.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::json;
use zcstore_harness::{FREE_PORT, Wire, noise};

use crate::rig::Release::{New, Old};
use crate::rig::{CAPACITY, FILE, Folder, MEMORY, Mix, Release, Rig, Role, assert_fails, error_of};

fn with_keys(names: &[&str]) -> Folder {
    let folder = Folder::new();
    names.iter().for_each(|name| drop(folder.run(Old, "zcstore", &format!("keygen {name}"))));
    folder
}

#[test]
#[ignore = "needs a release: tests/scripts/releases"]
fn a_volume_opens_after_an_upgrade_and_after_a_rollback() {
    for block_size in [512, 4096, 65_536] {
        let volume = format!("--backing-file disk.img --capacity 8M --block-size {block_size}");
        let mut rig = Rig::new(Mix::only(Old), Wire::Tcp, &volume);
        for (seed, release) in (0..).zip([Old, New, Old]) {
            let data = noise(seed, CAPACITY);
            rig.folder.write("data", &data);
            rig.tool(release, "put data");
            rig.replace(Role::Target, Signal::TERM, release.other());
            rig.replace(Role::Relay, Signal::TERM, release.other());
            assert!(rig.contents(release.other()) == data);
            assert_eq!(rig.status()["block_size"], block_size);
        }
    }
}

#[test]
#[ignore = "needs a release: tests/scripts/releases"]
fn a_content_file_fills_either_target() {
    let data = noise(1, 3 * 2048);
    let header = [0xDEAD_F00D, 0x1337_FADE, 2048, 3].map(u32::to_be_bytes);
    for release in Release::BOTH {
        let folder = Folder::new();
        folder.write("content.sbc", [header.as_flattened(), &data].concat());
        let flags = "--binary-content content.sbc";
        assert!(
            Rig::with(Mix::only(release), Wire::Shm, folder, flags, "").contents(release) == data
        );
    }
}

#[test]
#[ignore = "needs a release: tests/scripts/releases"]
fn a_key_from_either_release_links_every_mix_and_no_other_key_does() {
    for (mix, maker) in Mix::all().flat_map(|mix| Release::BOTH.map(|it| (mix, it))) {
        let folder = with_keys(&["wrong.key"]);
        folder.run(maker, "zcstore", "keygen right.key");
        let key = "--psk-file right.key";
        // Only today's servers have the flag, and need it beside an old one.
        let [target, relay] = [mix.target, mix.relay].map(|release| match release {
            New if mix != Mix::only(New) => format!("{key} --plaintext"),
            _ => key.into(),
        });
        let rig = Rig::with(mix, Wire::Tcp, folder, &format!("{MEMORY} {target}"), &relay);
        assert_eq!(rig.contents(maker).len(), CAPACITY);

        let address = rig.target.address();
        let flags =
            format!("--storage-server {address} --command-channel-name ./c --psk-file wrong.key");
        assert_fails(rig.folder.start(mix.relay, "comch_to_rdma", &flags), 1, "key");
    }
}

#[test]
#[ignore = "needs a release: tests/scripts/releases"]
fn with_a_key_a_new_server_holds_requests_until_its_peer_can_encrypt() {
    for (first, second) in [(Role::Relay, Role::Target), (Role::Target, Role::Relay)] {
        let (folder, key) = (with_keys(&["a.key"]), "--psk-file a.key");
        let mut rig = Rig::with(Mix::only(Old), Wire::Tcp, folder, &format!("{FILE} {key}"), key);
        let (export, client) = rig.export(Old, "socket", "");
        client.write(0, b"ours");
        rig.start_in_place_of(first, Signal::TERM, New);
        export.logs("is of an older release");
        rig.replace(second, Signal::TERM, New);
        assert_eq!(client.read(0, 4).unwrap(), b"ours");
        assert!(rig.tool(New, "status --interval 1ms").stdout.contains("tcp, encrypted"));
    }
}

#[test]
#[ignore = "needs a release: tests/scripts/releases"]
fn a_configuration_and_a_tenant_file_mean_the_same_in_every_mix() {
    // One folder, so that later targets open the volumes that the old one created.
    let folder = with_keys(&["oltp.key"]);
    folder.write("tenants.toml", include_str!("fixtures/tenants.toml"));
    folder.write("tenants.list", include_str!("fixtures/tenants.list"));
    folder.write("library.img", noise(1, 1 << 20));
    for mix in Mix::all() {
        let flags = format!("{FREE_PORT} --config tenants.toml");
        let target = folder.start(mix.target, "target_rdma", &flags);
        let flags = format!("--storage-server {} --tenant-file tenants.list", target.address());
        let relay = folder.start(mix.relay, "comch_to_rdma", &flags);
        relay.prints("ready");
        let db = json!(["db", 4 << 20, 512, true, false]);
        let scratch = json!(["scratch", 2 << 20, 4096, false, false]);
        let library = json!(["library", 1 << 20, 4096, true, true]);
        let tenants =
            [("oltp", "db", json!([db])), ("batch", "scratch", json!([scratch, library]))];
        for (client, (tenant, volume, expected)) in
            mix.initiators().iter().flat_map(|&client| tenants.iter().map(move |row| (client, row)))
        {
            let channel = format!("--command-channel-name ./{tenant} --output-format json");
            let status = folder.run(client, "zcstore", &format!("status --interval 1ms {channel}"));
            let (status, fields) =
                (status.json(), ["name", "capacity", "block_size", "durable", "read_only"]);
            let volumes = status["volumes"].as_array().unwrap().iter();
            let found = Vec::from_iter(volumes.map(|volume| fields.map(|field| &volume[field])));
            assert_eq!((&status["tenant"], &json!(found)), (&json!(tenant), expected));

            let load = "--operation write --validate-writes --allow-overwrite --io-timeout 1m \
                        --run-limit-operation-count 100";
            folder.run(client, "initiator_comch", &format!("{channel} --volume {volume} {load}"));
        }
    }
}

#[test]
#[ignore = "needs a release: tests/scripts/releases"]
fn the_new_target_takes_a_calibration_that_the_old_one_wrote() {
    // No device meets this objective, and the refusal says what the calibration allows.
    let volume = "[[volume]]\nname = 'db'\nmemory = '4MiB'\n";
    let tenant = "[[tenant]]\nname = 'oltp'\nvolumes = ['db']\n\
                  slo = { iops = 1_000_000_000, p95_latency_us = 1_000_000 }\n";
    let folder = Folder::new();
    folder.write("tenants.toml", volume);
    let calibration = folder.run(Old, "target_rdma", "--config tenants.toml --calibrate").stdout;
    folder.write("tenants.toml", [volume, tenant, &calibration].concat());
    let [old, new] = Release::BOTH.map(|release| {
        let flags = format!("{FREE_PORT} --config tenants.toml");
        let error = error_of(folder.start(release, "target_rdma", &flags), 2);
        let offer = error.split_once("can offer ").unwrap_or_else(|| panic!("{error}")).1;
        offer.split(' ').next().unwrap().parse::<u64>().unwrap()
    });
    assert_eq!(old, new);
}

#[test]
#[ignore = "needs a release: tests/scripts/releases"]
fn flag_files_mean_the_same_to_either_release() {
    let [old, new] = Release::BOTH.map(|release| {
        let folder = with_keys(&["link.key"]);
        folder.write("target.json", include_str!("fixtures/target.json"));
        folder.write("relay.json", include_str!("fixtures/relay.json"));
        folder.write("initiator.json", include_str!("fixtures/initiator.json"));
        let target = folder.start(release, "target_rdma", "--json target.json");
        let flags = format!("--json relay.json --storage-server {}", target.address());
        let relay = folder.start(release, "comch_to_rdma", &flags);
        relay.prints("ready");
        let mut result = folder.run(release, "initiator_comch", "--json initiator.json").json();
        assert!(result["transport"] == "tcp" && result["blocks_checked"] != 0, "{result}");
        assert_eq!(folder.read("disk.img").len(), 512 * 2048);
        result["settings"].take()
    });
    assert_eq!(old["buffer_size"], 2 * 2048);
    for (setting, value) in old.as_object().unwrap() {
        assert_eq!(&new[setting], value, "{setting}");
    }
}

/// The keys of a flag file are the long flags.
#[test]
#[ignore = "needs a release: tests/scripts/releases"]
fn no_flag_has_gone() {
    let folder = Folder::new();
    let programs = ["target_rdma", "comch_to_rdma", "initiator_comch"].map(|it| (it, ""));
    let tools = ["nbd", "vhost", "ublk", "put", "get", "status", "admin", "doctor", "demo"]
        .map(|tool| ("zcstore", tool));
    for (program, command) in programs.into_iter().chain(tools) {
        let [old, new] = Release::BOTH.map(|release| {
            let help = folder.run(release, program, &format!("{command} --help")).stdout;
            let words = help.split(|it: char| !it.is_ascii_alphanumeric() && it != '-');
            BTreeSet::from_iter(words.filter(|it| it.starts_with("--")).map(String::from))
        });
        let gone = Vec::from_iter(old.difference(&new));
        assert!(old.len() > 1 && gone.is_empty(), "{program} {command} has lost {gone:?}");
    }
}
