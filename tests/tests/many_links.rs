//! A target whose peers are direct clients, each with a link of its own.

#![expect(clippy::unwrap_used, reason = "these functions are tests, or parts of them")]

use std::io::Write;
use std::net::TcpStream;
use std::task::Poll;
use std::thread;

use rustix::process::Resource;
use tempfile::TempDir;
use zcstore_client::{Access, Connection, Direct, Disk, DiskOptions, Options, Request};
use zcstore_harness::{
    BlockingIo, Deployment, FREE_PORT, PATIENCE, Process, Public, private_host, wait_for,
};
use zcstore_os::host;
use zcstore_protocol::control::link::{Answer, Call, ToRelay, ToTarget};
use zcstore_protocol::control::{self, Client, ClientId, Features, Preamble, Purpose, Text};
use zcstore_protocol::{ConnectionId, Incarnation, RelayId};
use zcstore_transport::link::{Key, TcpDialer};
use zcstore_transport::{Dialer, Link, Messages};

/// A target with tenants `a` and `b`, which share a key, and `own`, which has its own.
struct Site {
    target: Process,
    address: String,
    flags: String,
    shared_key: Key,
    own_key: Key,
    folder: TempDir,
}

impl Site {
    fn new() -> Self {
        let folder = zcstore_harness::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = |name| folder.path().join(name).display().to_string();
        let [shared_key, own_key] = ["shared.key", "own.key"].map(|name| {
            Process::start("zcstore", ["keygen", &path(name)]).wait().exited(0);
            std::fs::read_to_string(path(name)).unwrap().parse().unwrap()
        });
        let config = r#"
            volume = [{ name = "disk", file = "disk.img", capacity = "1MiB" }]
            tenant = [
                { name = "a", volumes = ["disk"] },
                { name = "b", volumes = ["disk"] },
                { name = "own", volumes = ["disk"], psk_file = "own.key" },
            ]"#;
        std::fs::write(path("config.toml"), config).unwrap();
        let flags = format!(
            "--listen-address {} --no-scheduler --config {} --psk-file {} --state-dir {}",
            private_host(),
            path("config.toml"),
            path("shared.key"),
            path("state")
        );
        let (target, address) =
            Deployment::start_target(&format!("{flags} --listen-port 0 --control-timeout 10m"));
        Self { target, address, flags, shared_key, own_key, folder }
    }

    fn options(&self, tenant: &str) -> Options {
        let mut options = Deployment::options(&Options::default().channel);
        let mut direct = Direct::to([&self.address]);
        (direct.tenant, direct.key) = (Some(tenant.into()), Some(self.shared_key.clone()));
        options.direct = Some(direct);
        options
    }

    fn dial(&self, key: &Key) -> Link {
        let mut dialer = TcpDialer::new(self.address.clone(), PATIENCE).with_key(Some(key.clone()));
        let mut link = wait_for("a stream", || match dialer.poll_dial() {
            Poll::Ready(link) => Some(link.unwrap()),
            Poll::Pending => None,
        });
        let (relay, incarnation) = (RelayId(host::random().unwrap()), Incarnation([1; 16]));
        link.pipe.send(&ToTarget::Hello { features: Features::OURS, relay, incarnation }).unwrap();
        link
    }

    /// A link that has asked for a connection. It stays if that is refused, as an export's does.
    fn ask(&self, key: &Key, tenant: &str) -> (Link, ToRelay) {
        let mut link = self.dial(key);
        let mut answer = next(&mut link);
        if let ToRelay::Welcome { .. } = answer {
            let open = Call::Open {
                tenant: Text::of(tenant),
                volume: Text::default(),
                transport: control::Transport::Shm,
                io_timeout: PATIENCE,
                access: control::Access::ReadOnly,
                features: Features::OURS,
                client: Client { id: ClientId(host::random().unwrap()), ..Client::default() },
                process: None,
                host: control::Host::default(),
                allows_scratch: false,
            };
            link.pipe.send(&ToTarget::Call(ConnectionId(1), open)).unwrap();
            answer = next(&mut link);
        }
        (link, answer)
    }

    /// Runs `zcstore` as a direct client of tenant `a`.
    fn client(&self, command: &str) -> Process {
        let key = self.folder.path().join("shared.key");
        let flags =
            format!("{command} --target {} --tenant a --psk-file {}", self.address, key.display());
        Process::start("zcstore", flags.split_whitespace())
    }
}

fn next(link: &mut Link) -> ToRelay {
    wait_for("a message", || link.pipe.receive().unwrap())
}

fn is_opened(answer: &ToRelay) -> bool {
    matches!(answer, ToRelay::Answer(_, Answer::Opened { .. }))
}

#[test]
fn a_tenants_clients_leave_room_for_another_tenant_whichever_key_they_have() {
    for tenant in ["a", "own"] {
        let site = Site::new();
        site.target.limit(Resource::Nofile, 256);
        let key = if tenant == "own" { &site.own_key } else { &site.shared_key };
        let crowd = Vec::from_iter((0..256).map(|_| site.ask(key, tenant)));
        let served = crowd.iter().filter(|(_, answer)| is_opened(answer)).count();
        assert!((50..100).contains(&served), "{served} of tenant {tenant}");

        let mut neighbour = BlockingIo::new(Connection::open(&site.options("b")).unwrap(), 4096);
        neighbour.write(0, &[1; 4096]).unwrap();
        for (mut link, _) in crowd.into_iter().filter(|(_, answer)| is_opened(answer)) {
            link.pipe.send(&ToTarget::Probe).unwrap();
            assert_eq!(next(&mut link), ToRelay::Alive);
        }
    }
}

#[test]
fn a_crowd_of_handshakes_displaces_none_with_another_key_from_the_same_host() {
    let site = Site::new();
    site.target.limit(Resource::Nofile, 128);
    // It sends its hello only once it has read the target's half of the handshake.
    let mut slow = site.dial(&site.shared_key);
    let preamble = Preamble { purpose: Purpose::Link, key: Some(site.own_key.name()) }.encode();
    let _crowd = [(); 64].map(|()| {
        let mut stream = TcpStream::connect(&site.address).unwrap();
        stream.write_all(&preamble).unwrap();
        site.target.comes_to_rest();
        stream
    });
    site.target.logs("others are waiting");
    assert!(matches!(next(&mut slow), ToRelay::Welcome { .. }));
}

#[test]
fn the_log_has_two_lines_for_a_connection_none_for_its_link_and_no_word_of_a_relay() {
    let mut site = Site::new();
    site.client("status").wait().exited(0);
    let mut options = site.options("a");
    Connection::open(&options).unwrap().close().unwrap();
    options.direct.as_mut().unwrap().key = None;
    let refusal = Connection::open(&options).map(drop).unwrap_err().to_string();
    assert!(refusal.contains("refused the link, since this end has no key"), "{refusal}");

    let log = site.target.stop().stderr;
    let lines = Vec::from_iter(log.lines().filter(|line| line.contains(" 127.")));
    let opened = format!("opened volume 'disk', shared, over shm, with {}", site.shared_key.name());
    assert!(lines[0].contains(&opened) && lines[1].contains("closed volume 'disk'"), "{log}");
    assert!(lines.len() > 2 && lines[2..].iter().all(|line| line.contains("has no key")), "{log}");
    assert!(!log.contains("relay"), "{log}");
}

#[test]
fn one_target_under_two_names_is_two_paths() {
    let (mut target, address) = Deployment::start_target(&format!("{FREE_PORT} --capacity 1M"));
    let other_name = address.replace("127.0.0.1", "localhost");
    let channel = zcstore_harness::unique_channel();
    let targets = format!("--target {address} --target {other_name}");
    let flags = format!("{targets} --command-channel-name {channel}");
    let relay = Process::start("comch_to_rdma", flags.split_whitespace());
    for name in [&address, &other_name] {
        relay.logs(&format!("linked to the target at {name}"));
    }
    let load = "--operation write --validate-writes --run-limit-operation-count 100";
    Deployment::benchmark_on(&channel, load);
    let direct = format!("{load} {targets}");
    Process::start("initiator_comch", direct.split_whitespace()).wait().exited(0);
    let log = target.stop().stderr;
    assert!(!log.contains("linked anew"), "{log}");
}

#[test]
#[ignore = "needs root: .ci/run"]
fn as_root_another_user_needs_a_key_and_shares_no_memory_with_the_target() {
    let public = Public::new();
    let key = public.path().join("key").display().to_string();
    public.start(5002, 1, "zcstore", &format!("keygen {key}")).wait().exited(0);
    let copy = public.path().join("copy");
    let get = |address: &str, flags: &str| {
        let flags = format!("get {} --target {address} {flags}", copy.display());
        public.start(5002, 1, "zcstore", &flags).wait()
    };
    let (_keyless, address) = Deployment::start_target(&format!("{FREE_PORT} --memory 1M"));
    get(&address, "").exited(1).logged("this end runs as user 5002").logged("--psk-file");
    assert!(!copy.exists());

    let its_own = public.path().join("target.key");
    std::fs::copy(&key, &its_own).unwrap();
    let flags = format!("{FREE_PORT} --memory 1M --psk-file {}", its_own.display());
    let (keyed, address) = Deployment::start_target(&flags);
    get(&address, &format!("--psk-file {key} --transport shm")).exited(1).logged("as one user");
    get(&address, &format!("--psk-file {key}")).exited(0);
    keyed.logs("read-only, over tcp");
}

#[test]
#[ignore = "needs a hard limit of 20,000 descriptors"]
fn a_thousand_direct_clients_come_back_together_and_leave_nothing_behind() {
    host::raise_descriptor_limit();
    let mut site = Site::new();
    let mut options = DiskOptions::default();
    options.connection = site.options("a");
    options.connection.access = Access::ReadWrite;
    options.connection.direct.as_mut().unwrap().fabric = zcstore_client::Fabric::Tcp;
    let clients = thread::scope(|scope| {
        let opening = Vec::from_iter((0..1000).map(|_| scope.spawn(|| Disk::open(&options))));
        Vec::from_iter(opening.into_iter().map(|client| client.join().unwrap().unwrap()))
    });
    // This process has too few descriptors for every client to have a queue at once.
    let flush_all = || {
        for some in clients.chunks(50) {
            let mut queues = Vec::from_iter(some.iter().map(|disk| disk.open_queue(1).unwrap()));
            let mut completions = Vec::new();
            queues.iter_mut().for_each(|queue| queue.submit(Request::flush()).unwrap());
            wait_for("every flush", || {
                queues.iter_mut().for_each(|queue| _ = queue.poll(&mut completions));
                (completions.len() == some.len()).then_some(())
            });
            completions.into_iter().for_each(|completion| completion.result.unwrap());
        }
    };

    site.target.stop();
    let port = site.address.rsplit_once(':').unwrap().1;
    site.target = Deployment::start_target(&format!("{} --listen-port {port}", site.flags)).0;
    wait_for("every client to be back", || {
        (site.target.log().matches("opened volume").count() >= clients.len()).then_some(())
    });
    flush_all();
    drop(clients);
    wait_for("every link to go", || {
        let held = std::fs::read_dir(format!("/proc/{}/fd", site.target.id())).unwrap().count();
        (held < 50).then_some(())
    });
}
