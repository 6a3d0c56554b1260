//! A tenant that asks for more than there is.

use rustix::process::Resource;
use zcstore_client::{Cause, Error, MAX_DEPTH};
use zcstore_harness::{BlockingIo, Wire};

use crate::rig::{MEMORY, Neighbours};

const FILE: &str = r#"file = "a.img", capacity = "1MiB""#;

/// Takes until it is refused, and returns what it got and why it got no more.
fn take_all<T>(mut take: impl FnMut() -> Result<T, Error>) -> (Vec<T>, Error) {
    let mut held = Vec::new();
    loop {
        match take() {
            Ok(more) => held.push(more),
            Err(refusal) => return (held, refusal),
        }
    }
}

#[track_caller]
fn assert_shortage(refusal: &Error, of: &str, why: &str) {
    let text = refusal.to_string();
    assert!(
        refusal.cause() == Cause::Shortage
            && text.starts_with(&format!("the {of}"))
            && text.contains(why),
        "{text}"
    );
}

#[test]
fn a_tenants_connections_and_queues_leave_descriptors_for_another() {
    for name in ["relay", "target"] {
        let servers = Neighbours::new(Wire::Shm, [MEMORY; 2]);
        let server = if name == "relay" { &servers.relay } else { &servers.target };
        server.limit(Resource::Nofile, 128);

        let (mut connections, refusal) = take_all(|| servers.connect("a"));
        assert_shortage(&refusal, name, "descriptors for other tenants: tenant 'a' has");
        servers.serve_b();

        connections.drain(1..).for_each(|connection| connection.close().unwrap());
        let (queues, refusal) = take_all(|| connections[0].open_queue(1));
        assert_shortage(&refusal, name, "descriptors for other tenants");
        assert!(queues.len() > 10);
        servers.serve_b();
    }
}

/// Which allocation would be the one to fail depends on the limit.
#[test]
fn a_server_that_is_short_of_memory_refuses_the_queue_and_goes_on() {
    for (name, wire) in [("relay", Wire::Tcp), ("target", Wire::Shm), ("target", Wire::Tcp)] {
        for mebibytes in [8, 21, 67, 130] {
            let servers = Neighbours::new(wire, [FILE, MEMORY]);
            let server = if name == "relay" { &servers.relay } else { &servers.target };
            let mut bystander = BlockingIo::new(servers.connect("b").unwrap(), 4096);
            let mut greedy = BlockingIo::new(servers.connect("a").unwrap(), 4096);
            server.limit_growth(mebibytes << 20);

            let (_queues, refusal) = take_all(|| greedy.connection.open_queue(MAX_DEPTH));
            if refusal.cause() != Cause::Invalid || mebibytes < 64 {
                assert_shortage(&refusal, name, "raise `ulimit -v`");
            }
            bystander.write(0, &[1; 4096]).unwrap();
            greedy.write(0, &[1; 4096]).unwrap();
        }
    }
}

#[test]
fn a_queue_pins_only_so_much_of_its_regions() {
    let servers = Neighbours::new(Wire::Shm, [FILE, MEMORY]);
    let connection = servers.connect("a").unwrap();
    let _large = connection.lend(1, 300 << 20).unwrap();
    let _queue = connection.open_queue(1).unwrap();
    // Pinning a page maps it.
    assert!(servers.target.memory("RssShmem:") <= 256 << 20);
    servers.serve_b();
}
