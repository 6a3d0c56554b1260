//! Pools in folders, at several targets of one client.

use rustix::process::Signal;
use zcstore_harness::{Ended, Process, RelayRole, Wire, unique_channel, wait_for};

use crate::rig::Folder;
use crate::site::Site;

fn run(relay: &RelayRole, words: &str) -> Ended {
    Process::start("zcstore", format!("{words} {}", relay.client_flags()).split_whitespace()).wait()
}

#[test]
fn a_command_goes_to_the_target_that_has_its_pool() {
    let (first, second) = (
        Folder::new(Wire::Tcp.direct()),
        Folder::configured("[[pool]]\nname = 'more'\nfolder = 'vms'"),
    );
    let relay = RelayRole::start(
        Wire::Tcp.relayed(),
        &[&first.address, &second.address],
        &unique_channel(),
        "--metrics-port 0",
    )
    .ready();
    let is_up = |site: &Folder| {
        relay.metric(&format!("zcstore_relay_link_up{{target=\"{}\"}}", site.address))
    };
    wait_for("both links", || ([&first, &second].map(is_up) == [Some(1.0); 2]).then_some(()));
    std::fs::write(first.path("image"), [1; 4096]).unwrap();
    run(&relay, "volume create vms/a --size 1M").exited(0);
    run(&relay, &format!("volume create more/b --from {}", first.path("image"))).exited(0);
    assert_eq!([first.stored(), second.stored()], [["a"], ["b"]]);
    assert_eq!(
        run(&relay, "volume list --output-format json").exited(0).json()["volumes"]
            .as_array()
            .unwrap()
            .len(),
        2
    );

    first.target().signal(Signal::KILL);
    wait_for("the link's loss", || {
        ([&first, &second].map(is_up) == [Some(0.0), Some(1.0)]).then_some(())
    });
    run(&relay, "snapshot create more/b@s").exited(0);
    run(&relay, "volume list more").exited(0);
    // A script must not take the other pool's volumes to be gone.
    assert!(
        run(&relay, "volume list").exited(1).logged("is not answering").stdout.contains("more/b")
    );
}

#[test]
fn two_folders_under_one_name_are_refused() {
    let sites = [(); 2].map(|()| Folder::new(Wire::Tcp.direct()));
    let relay = RelayRole::direct(&[&sites[0].address, &sites[1].address], "");
    sites[0].create("vms/a", &[1; 512]);
    for words in
        ["volume create vms/b --size 1M", "volume remove vms/a", "get /dev/null --volume vms/a"]
    {
        let ended = run(&relay, words).logged("two different");
        assert_ne!(ended.code, Some(0));
    }
    assert_eq!([sites[0].stored().len(), sites[1].stored().len()], [1, 0]);
}
