//! Servers that run out of something, or are kept busy by peers that say nothing.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Resource;
use zcstore_client::{Connection, Error};
use zcstore_harness::{
    BlockingIo, Deployment, FREE_PORT, Process, Programs, Wire, launched_by, unique_channel,
    wait_for,
};
use zcstore_os::{PacketSocket, SocketName};
use zcstore_protocol::control::{Preamble, Purpose};

/// The limit under which it can open nothing more.
fn first_free_descriptor(server: &Process) -> u64 {
    (0..).find(|fd| std::fs::read_link(format!("/proc/{}/fd/{fd}", server.id())).is_err()).unwrap()
}

fn set_up(deployment: &Deployment, region_bytes: usize) -> Result<(), Error> {
    let connection = Connection::open(&Deployment::options(&deployment.channel))?;
    connection.lend(1, region_bytes)?;
    connection.open_queue(4).map(drop)
}

#[test]
fn whichever_descriptor_is_the_last_only_that_connection_is_refused() {
    for wire in [Wire::Shm, Wire::Tcp] {
        for name in ["relay", "target"] {
            let deployment = Deployment::new(wire);
            let mut bystander = BlockingIo::new(deployment.connect(), 4096);
            let server = if name == "relay" { &deployment.relay } else { &deployment.target };
            // The lowest limit that any connection is served under is found from below.
            let served_under = (first_free_descriptor(server)..100).find(|&limit| {
                server.limit(Resource::Nofile, limit);
                let refusal = set_up(&deployment, 4096).err().map(|error| error.to_string());
                bystander.write(0, &[1; 4096]).unwrap();
                let numbers = format!("all {limit} descriptors are in use: raise `ulimit -n`");
                refusal
                    .inspect(|it| {
                        assert!(
                            it.starts_with(&format!("the {name}")) && it.contains(&numbers),
                            "{it}"
                        )
                    })
                    .is_none()
            });
            assert!(served_under.is_some());
        }
    }
}

#[test]
fn a_target_without_descriptors_tells_a_new_relay() {
    let deployment = Deployment::new(Wire::Tcp);
    deployment.target.limit(Resource::Nofile, first_free_descriptor(&deployment.target));
    let relay = Deployment::start_relay(&deployment.address, &unique_channel(), "");
    relay.logs("descriptors are in use: raise `ulimit -n`");
    deployment.target.limit(Resource::Nofile, 100);
    relay.prints("ready");
}

#[test]
fn a_region_that_cannot_be_mapped_is_refused_with_the_numbers() {
    for wire in [Wire::Shm, Wire::Tcp] {
        let deployment = Deployment::new(wire);
        let mut bystander = BlockingIo::new(deployment.connect(), 4096);
        let server = if wire == Wire::Shm { &deployment.target } else { &deployment.relay };
        let limit = server.limit_growth(16 << 20);
        let refusal = set_up(&deployment, 32 << 20).unwrap_err().to_string();
        assert!(refusal.contains("cannot map 33554432 bytes"), "{refusal}");
        assert!(refusal.contains(&format!("the limit is {limit}: raise `ulimit -v`")), "{refusal}");
        bystander.write(0, &[1; 4096]).unwrap();
        set_up(&deployment, 4096).unwrap();
    }
}

/// Each scrape gets a thread, whose stack takes this much.
const STACK: u64 = 2 << 20;

fn with_metrics() -> String {
    format!("{FREE_PORT} --capacity 1M --metrics-port 0")
}

/// Whether it answered.
fn scrape(server: &Process) -> bool {
    let mut stream = TcpStream::connect(server.metrics_address()).unwrap();
    let _ = stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n");
    std::io::read_to_string(stream).is_ok_and(|page| page.contains("zcstore_"))
}

#[test]
fn a_thread_whose_stack_would_only_just_fit_does_not_end_the_server() {
    for pages in 0..12 {
        let (target, _) = Deployment::start_target(&with_metrics());
        target.limit_growth(STACK + pages * 4096);
        scrape(&target);
        target.limit(Resource::As, 1 << 40);
        assert!(scrape(&target), "with {pages} pages to spare");
    }
}

#[test]
fn a_server_with_no_room_for_a_stack_answers_on_one_that_it_has() {
    let (target, _) = Deployment::start_target(&with_metrics());
    assert!(scrape(&target));
    for room in [STACK / 2, STACK + 4096] {
        target.limit_growth(room);
        assert!(scrape(&target), "with {room} bytes to spare");
    }
}

#[test]
fn threads_do_not_use_up_a_limit_on_address_space() {
    let start = |program, flags: &str| {
        let limited = ["prlimit", "--as=1073741824"];
        Process::spawn(&mut launched_by(&limited, &Programs::Current.command(program, flags)))
    };
    let target = start("target_rdma", &with_metrics());
    let (address, channel) = (target.address(), unique_channel());
    let place = format!("--storage-server {address} --command-channel-name {channel}");
    let relay = start("comch_to_rdma", &place);
    relay.prints("ready");
    for server in [relay, target] {
        server.comes_to_rest();
        // The C library would reserve 64 MiB for each thread.
        assert!(server.memory("VmSize:") < 128 << 20, "{}", server.proc_file("maps"));
    }
}

#[test]
fn silent_peers_keep_nobody_out_and_do_not_flood_the_log() {
    let patient = "--control-timeout 1h";
    let deployment =
        Deployment::with_flags(Wire::Tcp, &format!("--capacity 1M {patient}"), patient);
    let channel = SocketName::Abstract(format!("zcstore/{}", deployment.channel));
    let servers = [&deployment.relay, &deployment.target];
    servers.iter().for_each(|server| server.limit(Resource::Nofile, 64));
    let silent = |_| {
        let on_channel = PacketSocket::connect(&channel).unwrap().unwrap();
        (on_channel, TcpStream::connect(&deployment.address).unwrap())
    };
    let _silent: Vec<_> = (0..200).map(silent).collect();

    deployment.benchmark("--run-limit-operation-count 100");
    Deployment::start_relay(&deployment.address, &unique_channel(), "").prints("ready");
    for server in servers {
        server.logs("others are waiting");
        assert!(server.log().lines().count() < 100);
    }
}

#[test]
fn a_peer_that_trickles_is_dropped_at_the_deadline() {
    let brief = "--control-timeout 1s";
    let deployment = Deployment::with_flags(Wire::Shm, &format!("--capacity 1M {brief}"), brief);
    let channel = SocketName::Abstract(format!("zcstore/{}", deployment.channel));
    let _silent = PacketSocket::connect(&channel).unwrap().unwrap();

    let mut stream = TcpStream::connect(&deployment.address).unwrap();
    stream.set_nonblocking(true).unwrap();
    let opening = Preamble::clear(Purpose::Link).encode().into_iter().chain(4000u32.to_le_bytes());
    let mut bytes = opening.chain(std::iter::repeat(0));
    wait_for("the refusal", || {
        let _ = stream.write(bytes.next().as_slice());
        stream.read(&mut [0; 256]).ok()
    });
    deployment.target.logs("sent no hello in 1s");
    deployment.relay.logs("did not open a connection within");
}
