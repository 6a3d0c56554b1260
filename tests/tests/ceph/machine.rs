//! A network namespace that stands for a target's machine, with a link that can be cut.

use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use zcstore_harness::{Process, binary};

pub struct Machine {
    pub host: String,
    link: String,
    /// Keeps the namespace, and with it the link.
    holder: Process,
}

impl Machine {
    pub fn new() -> Self {
        static COUNT: AtomicU8 = AtomicU8::new(0);
        let number = COUNT.fetch_add(1, Relaxed);
        let (link, gateway, host) =
            (format!("link{number}"), format!("198.18.{number}.1"), format!("198.18.{number}.2"));
        let holder = Process::spawn(Command::new("unshare").args([
            "--net",
            "sh",
            "-c",
            "echo made; exec sleep infinity",
        ]));
        holder.prints("made");
        let id = holder.id();
        shell(&format!(
            "ip link add {link} type veth peer name eth0 netns {id}
                 ip address add {gateway}/24 dev {link}
                 ip link set {link} up
                 inside='nsenter --target {id} --net ip'
                 $inside address add {host}/24 dev eth0
                 $inside link set eth0 up
                 $inside route add default via {gateway}"
        ));
        Self { host, link, holder }
    }

    pub fn start_target(&self, flags: &str) -> Process {
        let mut command = Command::new("nsenter");
        command
            .args(["--target", &self.holder.id().to_string(), "--net"])
            .arg(binary("target_rdma"));
        Process::spawn(
            command.args(["--listen-address", &self.host]).args(flags.split_whitespace()),
        )
    }

    pub fn cut(&self) {
        shell(&format!("ip link set {} down", self.link));
    }

    /// The relay, which is at the other end of its link, still reaches it.
    pub fn cut_from_cluster(&self) {
        self.run("ip route add blackhole 192.0.2.1");
    }

    pub fn mend_route_to_cluster(&self) {
        self.run("ip route delete blackhole 192.0.2.1");
    }

    /// Returns what the command has printed.
    pub fn run(&self, command: &str) -> String {
        shell(&format!("nsenter --target {} --net {command}", self.holder.id()))
    }

    pub fn mend(&self) {
        shell(&format!("ip link set {} up", self.link));
    }
}

fn shell(script: &str) -> String {
    Process::spawn(Command::new("sh").args(["-ec", script])).wait().exited(0).stdout
}
