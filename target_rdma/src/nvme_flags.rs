//! The flags for NVMe over Fabrics, and the ports that they open.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use anyhow::anyhow;
use clap::Args;
use zcstore_nvme::rdma::RdmaPort;
use zcstore_nvme::tcp::TcpPort;
use zcstore_nvme::{Fabric, Listener};
use zcstore_os::outwait_predecessor;

/// IANA's, for both transports.
const USUAL_PORT: u16 = 4420;

#[derive(Debug, Args)]
#[command(next_help_heading = "NVMe over Fabrics")]
pub struct NvmeFlags {
    /// Serve NVMe/TCP hosts at this IP address and port, discovery included; repeatable
    ///
    /// The hosts are those of the `[[nvme_host]]` tables in --config. The usual port is 4420, and 0.0.0.0
    /// stands for every IPv4 address.
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = address)]
    nvme_tcp: Vec<SocketAddr>,

    /// The same for NVMe/RDMA, at an address of an RDMA device
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = address)]
    nvme_rdma: Vec<SocketAddr>,

    /// Serve any NVMe host that can reach those ports, without a key
    ///
    /// Such a host can read and write every volume. The flag cannot be used with `[[tenant]]` tables.
    #[arg(long)]
    pub nvme_no_auth: bool,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let alone =
        || text.trim_matches(['[', ']']).parse::<IpAddr>().map(|ip| (ip, USUAL_PORT).into());
    text.parse()
        .or_else(|_| alone())
        .map_err(|_| "expected an IP address and a port, such as 192.0.2.1:4420")
}

impl NvmeFlags {
    pub fn has_ports(&self) -> bool {
        !self.nvme_tcp.is_empty() || !self.nvme_rdma.is_empty()
    }

    /// Fails if the flags could serve no host.
    pub fn check(&self, has_config: bool) -> Result<(), &'static str> {
        match (self.has_ports(), self.nvme_no_auth) {
            (false, true) => Err("--nvme-no-auth needs --nvme-tcp or --nvme-rdma"),
            (true, false) if !has_config => Err(
                "no NVMe host would be served; list the hosts as [[nvme_host]] in a --config, or use \
                 --nvme-no-auth to serve anyone who can reach the port",
            ),
            _ => Ok(()),
        }
    }

    pub fn listen(&self) -> anyhow::Result<Vec<Box<dyn Listener>>> {
        let tcp = self.nvme_tcp.iter().map(|&address| listen(Fabric::Tcp, address));
        tcp.chain(self.nvme_rdma.iter().map(|&address| listen(Fabric::Rdma, address))).collect()
    }
}

fn listen(fabric: Fabric, address: SocketAddr) -> anyhow::Result<Box<dyn Listener>> {
    let bind = || -> io::Result<Box<dyn Listener>> {
        Ok(match fabric {
            Fabric::Tcp => Box::new(TcpPort::bind(address)?),
            Fabric::Rdma => Box::new(RdmaPort::bind(address)?),
        })
    };
    outwait_predecessor(bind).map_err(|error| {
        let fix = match (error.kind(), fabric) {
            (ErrorKind::AddrInUse, _) => "stop what has the port, or choose another",
            (ErrorKind::PermissionDenied, Fabric::Tcp) => "choose a port above 1023",
            (_, Fabric::Tcp) => "give one of this machine's addresses",
            (_, Fabric::Rdma) => {
                "give an address of a device that `rdma link` lists, and load the module rdma_ucm"
            }
        };
        anyhow!("cannot listen at --{fabric} {address}: {error}; {fix}")
    })
}
