//! The admin socket itself, and SIGHUP.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use rustix::process::Signal;
use zcstore_harness::{Deployment, FREE_PORT, Process, Public, Wire};

use crate::rig::{CONFIG, Servers, admin, assert_works};

#[test]
fn sighup_reloads_a_server_with_an_admin_socket_and_stops_one_without() {
    let mut servers = Servers::new();
    servers.configure(&format!("{CONFIG}weight = 2\n"));
    servers.site.write("tenants.list", "ann,nonsense");
    [&servers.target, &servers.relay].into_iter().for_each(|it| it.signal(Signal::HUP));
    servers.target.logs("reloaded: tenant 'bob': changed weight from 1 to 2");
    servers.relay.logs("a reload failed, and changed nothing: ");
    assert_works(&mut servers.connect("bob", "db"));
    let mut plain = Deployment::new(Wire::Shm);
    for (server, signal) in [
        (&mut *servers.relay, Signal::TERM),
        (&mut servers.target, Signal::TERM),
        (&mut *plain.relay, Signal::HUP),
        (&mut plain.target, Signal::HUP),
    ] {
        server.signal(signal);
        server.wait().exited(0);
    }
    assert_eq!(servers.site.files(), ["disk.img", "tenants.list", "tenants.toml"]);
    servers.admin("target", "reload").exited(1).logged("give the --admin-socket of a running");
}

#[test]
fn clients_that_stall_or_babble_hold_up_nothing() {
    let servers = Servers::new();
    for role in ["target", "relay"] {
        let start = |words: &[u8]| {
            let mut socket = UnixStream::connect(servers.site.path(role)).unwrap();
            socket.write_all(words).unwrap();
            socket
        };
        let stalled: Vec<_> = (0..60)
            .map(|it| {
                start(
                    [&b""[..], b"{\"command\":", b"{\"command\":\"reload\",\"force\":false}\n"]
                        [it % 3],
                )
            })
            .collect();
        for nonsense in [&b"\xFF\xFE\n"[..], b"{\"command\":\"format\"}\n"] {
            assert!(std::io::read_to_string(start(nonsense)).unwrap().starts_with("{\"mistake\":"));
        }
        servers.admin(role, "reload").exited(0);
        assert_works(&mut servers.connect("ann", "db"));
        // They were not waited out first.
        stalled[0].set_nonblocking(true).unwrap();
        assert_eq!(
            std::io::read_to_string(&stalled[0]).unwrap_err().kind(),
            std::io::ErrorKind::WouldBlock
        );
    }
}

#[test]
fn a_socket_in_use_is_not_taken_and_a_frozen_server_is_not_waited_for() {
    let servers = Servers::new();
    let flags = format!("{FREE_PORT} --capacity 1M --admin-socket {}", servers.site.path("target"));
    Process::start("target_rdma", flags.split_whitespace())
        .wait()
        .exited(1)
        .logged("choose another --admin-socket");
    assert_eq!(
        fs::metadata(servers.site.path("target")).unwrap().permissions().mode() & 0o777,
        0o600
    );
    servers.target.freeze();
    servers.admin("target", "connections --timeout 50ms").exited(1).logged("has not answered");
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_only_the_servers_user_and_root_are_admitted() {
    let (public, servers) =
        (Public::new(), Deployment::with_flags(Wire::Tcp, "--capacity 1M --no-auth", ""));
    let socket = format!("{}/admin", public.path().display());
    let flags = format!(
        "--storage-server {} --command-channel-name {}-2 --admin-socket {socket}",
        servers.address, servers.channel
    );
    let relay = public.start(5001, 1, "comch_to_rdma", &flags);
    relay.prints("ready");
    let reload = |user| {
        public.start(user, 5001, "zcstore", &format!("admin --socket {socket} reload")).wait()
    };
    for mode in [0o600, 0o777] {
        fs::set_permissions(&socket, fs::Permissions::from_mode(mode)).unwrap();
        reload(5002).exited(1).logged("only the server's user and root");
        reload(5001).exited(0);
        admin(&socket, "reload").exited(0);
    }
}
