//! Changing keys with no restart.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use zcstore_client::Cause;
use zcstore_harness::{Wire, wait_for};

use crate::rig::{CONFIG, Servers, assert_prints, assert_works, end_of, keygen};
use crate::site::Site;

fn with_keys_of_ann(keys: &str) -> String {
    CONFIG.replace("\"ann\"", &format!("'ann'\npsk_file = {keys}"))
}

/// Takes each step while an NBD client writes and reads back, and sees it get on afterwards.
fn under_load(servers: &Servers, steps: &[&(dyn Fn() + Sync)]) {
    let (client, rounds) = (servers.nbd_client(), AtomicUsize::new(0));
    thread::scope(|scope| {
        let steps = scope.spawn(|| {
            for step in steps {
                step();
                let before = rounds.load(SeqCst);
                wait_for("more I/O", || (rounds.load(SeqCst) > before + 2).then_some(()));
            }
        });
        while !steps.is_finished() {
            let round = rounds.fetch_add(1, SeqCst);
            let (offset, data) = (round % 64 * 4096, round.to_le_bytes().repeat(512));
            client.write(offset, &data);
            assert_eq!(client.read(offset, 4096), Ok(data));
        }
    });
}

fn a_tenants_key_is_rotated_under_an_export(wire: Wire) {
    let site = Site::calibrated(&with_keys_of_ann("'old.key'"));
    let [old, new] = ["old.key", "new.key"].map(|name| keygen(&site, name));
    let servers = Servers::start(wire, site, &["ann,psk-file=old.key", "bob"], ["", ""]);
    let (export, mut bystander) = (servers.export(""), servers.connect("bob", "db"));
    export.prints("ready");
    under_load(
        &servers,
        &[
            &|| {
                assert_prints(
                    servers.reload(&with_keys_of_ann("['old.key', 'new.key']")),
                    &[&format!("tenant 'ann': added {new} = {}", servers.site.path("new.key"))],
                )
            },
            &|| {
                assert!(
                    servers
                        .reload_relay(&["ann,psk-file=new.key", "bob"])
                        .exited(0)
                        .stdout
                        .contains(&format!("from {old} to {new}"))
                )
            },
            &|| {
                assert_eq!(export.metric("zcstore_export_reconnects_total"), Some(0.0));
                let printed = servers.reload(&with_keys_of_ann("'new.key'")).exited(0).stdout;
                assert!(printed.starts_with(&format!("tenant 'ann': removed {old}\nconnection ")));
            },
        ],
    );
    assert_eq!(export.metric("zcstore_export_reconnects_total"), Some(1.0));

    assert_works(&mut bystander);
}

#[test]
fn a_shared_key_is_replaced_in_its_file_and_either_server_may_go_first() {
    for roles in [["target", "relay"], ["relay", "target"]] {
        let site = Site::calibrated(CONFIG);
        keygen(&site, "link.key");
        let flag = format!("--psk-file {}", site.path("link.key"));
        let servers = Servers::start(Wire::Shm, site, &["ann"], [&flag, &flag]);
        let export = servers.export("");
        export.prints("ready");
        under_load(
            &servers,
            &[&|| {
                let name = keygen(&servers.site, "link.key");
                for role in roles {
                    let force = if role == "target" { "--force" } else { "" };
                    assert!(
                        servers
                            .admin(role, &format!("reload {force}"))
                            .exited(0)
                            .stdout
                            .contains(&name)
                    );
                    servers.relay.logs("and the target another");
                }
            }],
        );
    }
}

#[test]
fn a_key_that_is_taken_away_ends_its_connections_and_its_link() {
    let site = Site::calibrated(&with_keys_of_ann("'old.key'"));
    ["old.key", "new.key"].into_iter().for_each(|name| drop(keygen(&site, name)));
    let servers = Servers::start(Wire::Shm, site, &["ann,psk-file=old.key", "bob"], ["", ""]);
    let (mut ann, mut bob) = (servers.connect("ann", "db"), servers.connect("bob", "db"));
    servers.reload(&with_keys_of_ann("'new.key'")).exited(1).logged("withdrawn the key");
    servers.admin("target", "reload --force").exited(0);
    assert_eq!(end_of(&mut ann).cause(), Cause::Denied);
    servers.relay.logs("and the target another");
    assert_works(&mut bob);

    // A tenant that is given a key is no longer served without it.
    servers.reload(&(with_keys_of_ann("'new.key'") + "psk_file = 'new.key'\n")).exited(1);
    servers.admin("target", "reload --force").exited(0);
    assert!(end_of(&mut bob).to_string().contains("only with its own key"));
}

crate::on_fabrics!(a_tenants_key_is_rotated_under_an_export);
