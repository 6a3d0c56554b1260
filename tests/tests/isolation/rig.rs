//! Real servers with two tenants, `a` and `b`, each of which has a volume of its own.

use tempfile::TempDir;
use zcstore_client::{Connection, Error};
use zcstore_harness::{BlockingIo, Deployment, Process, Wire, private_host, unique_channel};

pub const MEMORY: &str = r#"memory = "1MiB""#;

pub struct Neighbours {
    pub relay: Process,
    pub target: Process,
    channels: String,
    target_flags: String,
    _folder: TempDir,
}

impl Neighbours {
    /// `volumes` are the keys of each one's table, after its name.
    pub fn new(wire: Wire, [a, b]: [&str; 2]) -> Self {
        let folder = zcstore_harness::tempdir().unwrap();
        let config = folder.path().join("config.toml");
        let volumes = format!(r#"volume = [{{ name = "a", {a} }}, {{ name = "b", {b} }}]"#);
        let tenants =
            r#"tenant = [{ name = "a", volumes = ["a"] }, { name = "b", volumes = ["b"] }]"#;
        std::fs::write(&config, format!("{volumes}\n{tenants}\n")).unwrap();
        let (host, admin) = (private_host(), folder.path().join("admin"));
        let target_flags = format!(
            "--listen-address {host} --metrics-address {host} --no-scheduler --config {} \
             --admin-socket {}",
            config.display(),
            admin.display()
        );
        let (target, address) =
            Deployment::start_target(&format!("{target_flags} --listen-port 0 --metrics-port 0"));
        let channels = unique_channel();
        let flags = format!(
            "--storage-server {address} {} --tenant a,channel={channels}-a --tenant b,channel={channels}-b",
            wire.flags()
        );
        let relay = Process::start("comch_to_rdma", flags.split_whitespace());
        relay.prints("ready");
        Self { relay, target, channels, target_flags, _folder: folder }
    }

    /// Starts another target with the same volumes, socket and ports.
    pub fn start_successor(&self) -> Process {
        let addresses = [self.target.address(), self.target.metrics_address()];
        let [port, metrics] =
            addresses.each_ref().map(|address| address.split_once(':').unwrap().1);
        let flags = format!("{} --listen-port {port} --metrics-port {metrics}", self.target_flags);
        Process::start("target_rdma", flags.split_whitespace())
    }

    pub fn connect(&self, tenant: &str) -> Result<Connection, Error> {
        Connection::open(&Deployment::options(&format!("{}-{tenant}", self.channels)))
    }

    /// Asserts that `b` can open a connection, and write and read through it.
    #[track_caller]
    pub fn serve_b(&self) {
        assert_works(self.connect("b").unwrap());
    }
}

#[track_caller]
pub fn assert_works(connection: Connection) {
    let (mut disk, data) = (BlockingIo::new(connection, 4096), [fastrand::u8(1..); 4096]);
    let offset = fastrand::u64(..256) * 4096;
    disk.write(offset, &data).unwrap();
    assert_eq!(disk.read(offset, 4096).unwrap(), data);
}
