//! What the network can see of a `tcp` stream, and do to it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use zcstore_client::{Disk, DiskFile, DiskOptions, Monitor};
use zcstore_harness::{Deployment, Ended, FREE_PORT, PATIENCE, Process, Route, wait_for};
use zcstore_protocol::control::{Preamble, Purpose};
use zcstore_validated_load::ValidatedLoad;

use crate::keys::KeyFile;

/// Bytes that are left out show only when more follow, and an idle link sends only probes.
const CONTROL_TIMEOUT: Duration = Duration::from_secs(3);

const PAYLOAD: &[u8; 8] = b"SECRET=1";

/// What a network does to the bytes of one read.
#[derive(Clone, Copy, Debug)]
enum Damage {
    Change,
    Drop,
    Repeat,
    Reorder,
}

impl Damage {
    fn apply(self, bytes: &mut Vec<u8>, rng: &mut fastrand::Rng) {
        let start = rng.usize(..bytes.len());
        let part = start..rng.usize(start + 1..=bytes.len());
        match self {
            Self::Change => bytes[start] ^= 1 << rng.u8(..8),
            Self::Drop => drop(bytes.drain(part)),
            Self::Repeat => drop(bytes.splice(start..start, bytes[part].to_vec())),
            Self::Reorder => bytes.rotate_left(start.max(1)),
        }
    }
}

/// Stands between a relay and its target.
#[derive(Default)]
struct Network {
    /// The next damage: to which kind of stream, and whether on the way to the target.
    due: Mutex<Option<(Damage, Purpose, bool, fastrand::Rng)>>,
    has_seen_payload: AtomicBool,
}

impl Network {
    /// Returns its address. Its threads end with the tests.
    fn start(self: Arc<Self>, target: String) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        thread::spawn(move || {
            for near in listener.incoming() {
                let (network, target) = (self.clone(), target.clone());
                thread::spawn(move || {
                    network.carry(&near.ok()?, &TcpStream::connect(target).ok()?)
                });
            }
        });
        address
    }

    fn carry(&self, mut near: &TcpStream, mut far: &TcpStream) -> Option<()> {
        let mut preamble = [0; Preamble::BYTES];
        near.read_exact(&mut preamble).and_then(|()| far.write_all(&preamble)).ok()?;
        let purpose = Preamble::decode(&preamble).unwrap()?.purpose;
        thread::scope(|scope| {
            scope.spawn(|| self.forward(near, far, (purpose, true)));
            self.forward(far, near, (purpose, false));
        });
        Some(())
    }

    fn forward(&self, mut from: &TcpStream, mut to: &TcpStream, way: (Purpose, bool)) {
        let mut buffer = vec![0; 1 << 16];
        to.set_nodelay(true).unwrap();
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let mut bytes = buffer[..count].to_vec();
            let is_payload = String::from_utf8_lossy(&bytes).contains("SECRET=1");
            self.has_seen_payload.fetch_or(is_payload, SeqCst);
            let due = self.due.lock().unwrap().take_if(|due| (due.1, due.2) == way && count > 1);
            if let Some((damage, .., mut rng)) = due {
                damage.apply(&mut bytes, &mut rng);
            }
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}

struct Rig {
    network: Arc<Network>,
    servers: Deployment,
}

impl Rig {
    fn new(route: Route, target_flags: &str, relay_flags: &str) -> Self {
        let (target, address) = Deployment::start_target(&format!("{FREE_PORT} {target_flags}"));
        let network = Arc::<Network>::default();
        let servers =
            Deployment::reaching(route, target, network.clone().start(address), relay_flags);
        Self { network, servers }
    }

    fn disk(&self) -> Disk {
        let mut options = DiskOptions::default();
        let way = self.servers.relay.client_options();
        (options.connection.channel, options.connection.direct) = (way.channel, way.direct);
        options.connection.control_timeout = CONTROL_TIMEOUT;
        options.reconnect_timeout = PATIENCE;
        Disk::open(&options).unwrap()
    }

    fn status(&self, flags: &str) -> Ended {
        let flags = format!("status --interval 1ms {} {flags}", self.servers.relay.client_flags());
        Process::start("zcstore", flags.split_whitespace()).wait().exited(0)
    }
}

fn payload_is_in_clear_only_without_a_key_or_if_both_ends_say_so(route: Route) {
    let file = KeyFile::new();
    let (key, plain) = (file.flag(), format!("{} --plaintext", file.flag()));
    for (at_target, at_relay, is_encrypted) in [
        ("", "", false),
        (&*plain, &*plain, false),
        (&key, &key, true),
        (&key, &plain, true),
        (&plain, &key, true),
    ] {
        let rig = Rig::new(route, &format!("--memory 1M {at_target}"), at_relay);
        let mut disk = DiskFile::new(&rig.disk()).unwrap();
        // A short write is pushed, and a long one pulled.
        for bytes in [4096, 1 << 20] {
            let (written, mut read) = (PAYLOAD.repeat(bytes / PAYLOAD.len()), vec![0; bytes]);
            disk.write_at(&written, 0).unwrap();
            assert_eq!(rig.network.has_seen_payload.swap(false, SeqCst), !is_encrypted);
            disk.read_at(&mut read, 0).unwrap();
            assert_eq!(rig.network.has_seen_payload.swap(false, SeqCst), !is_encrypted);
            assert!(read == written);
        }
        let words = if is_encrypted { "tcp, encrypted\n" } else { "tcp, not encrypted\n" };
        assert!(rig.status("").stdout.contains(words));
        assert_eq!(
            rig.status("--output-format json").json()["targets"][0]["encrypted"],
            is_encrypted
        );
    }
}

fn a_load_sees_only_reconnects_whatever_the_network_does(route: Route) {
    let key = KeyFile::new();
    let flags = format!("{} --control-timeout {CONTROL_TIMEOUT:?}", key.flag());
    let rig = Rig::new(
        route,
        &format!("--memory 1M {flags}"),
        &if route.is_direct { key.flag() } else { flags },
    );
    let (disk, mut rng) = (rig.disk(), fastrand::Rng::with_seed(1));
    let mut load = ValidatedLoad::start(disk.clone(), 1 << 20, 1).unwrap();
    for purpose in [Purpose::Data, Purpose::Data, Purpose::Link] {
        for damage in [Damage::Change, Damage::Drop, Damage::Repeat, Damage::Reorder] {
            for is_to_target in [true, false] {
                load.checkpoint().unwrap();
                let before = disk.outages().reconnects;
                *rig.network.due.lock().unwrap() =
                    Some((damage, purpose, is_to_target, rng.fork()));
                wait_for("a reconnect", || {
                    load.checkpoint().unwrap();
                    let is_done = rig.network.due.lock().unwrap().is_none();
                    (is_done && disk.outages().reconnects > before).then_some(())
                });
            }
        }
    }
    load.finish().unwrap();
    for server in rig.servers.servers() {
        server.logs("sent data that was changed on its way");
    }
}

fn encrypted_loads_of_every_shape_pass_in_memory_and_on_a_file(route: Route) {
    let (key, folder) = (KeyFile::new(), zcstore_harness::tempdir().unwrap());
    let file = format!("--backing-file {}/disk.img --state-dir {0}", folder.path().display());
    for (volume, mode) in [("", "push"), ("", "pull"), (&file, "auto")] {
        let servers = Deployment::with_flags(
            route,
            &format!("--capacity 64M {volume} {}", key.flag()),
            &format!("--write-mode {mode} {}", key.flag()),
        );
        let monitor = Monitor::open(&servers.relay.client_options()).unwrap();
        assert!(monitor.targets()[0].is_encrypted);
        for (size, depth, count) in [("4k", 256, 2000), ("68k", 7, 200), ("1M", 32, 64)] {
            servers.benchmark(&format!(
                "--operation write --validate-writes --allow-overwrite --buffer-size {size} \
                 --queue-depth {depth} --run-limit-operation-count {count}"
            ));
        }
    }
}

zcstore_harness::both_ways!(
    Tcp,
    Tcp,
    [
        payload_is_in_clear_only_without_a_key_or_if_both_ends_say_so,
        a_load_sees_only_reconnects_whatever_the_network_does,
        encrypted_loads_of_every_shape_pass_in_memory_and_on_a_file,
    ]
);
