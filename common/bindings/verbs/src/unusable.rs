//! Why RDMA cannot be used here. libibverbs answers most of these with an empty device list.

/// How to lift the limit on locked memory.
pub const MEMLOCK_FIX: &str = "raise it with `sudo prlimit --memlock=unlimited --pid $$` for this \
    shell, `* - memlock unlimited` in /etc/security/limits.conf, or LimitMEMLOCK=infinity under \
    systemd";

/// Something that keeps a device from being used, with the command that removes it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum Unusable {
    #[error(
        "no library: libibverbs.so.1 cannot be loaded ({0}); install it with `sudo apt install \
         libibverbs1 ibverbs-providers` or `sudo dnf install libibverbs`"
    )]
    NoLibrary(String),
    #[error(
        "no device: the kernel has no RDMA device; load the NIC's driver (`sudo modprobe mlx5_ib`), \
         or add Soft-RoCE with `sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev \
         INTERFACE`"
    )]
    NoDevice,
    #[error("no device matches '{wanted}'; give --device one of: {candidates}")]
    NoMatch { wanted: String, candidates: String },
    #[error(
        "no device node: {device} has nothing under /dev/infiniband; run `sudo modprobe ib_uverbs`, \
         and give a container `--device /dev/infiniband`"
    )]
    NoNode { device: String },
    #[error("no permission: this user cannot open {node}; allow it with `sudo chmod a+rw {node}`")]
    NoPermission { node: String },
    #[error(
        "no provider: libibverbs has no driver for {device}; install it with `sudo apt install \
         ibverbs-providers` or `sudo dnf install libibverbs`"
    )]
    NoProvider { device: String },
    #[error("{device} has no port {port}; give --ib-port a number from 1 to {count}")]
    NoPort { device: String, port: u8, count: usize },
    #[error("port down: {device} port {port} is {state}; {fix}")]
    PortDown { device: String, port: u8, state: String, fix: String },
    #[error(
        "no address: {device} port {port} has no GID; run `sudo ip address add ADDRESS/PREFIX dev {interface}`"
    )]
    NoAddress { device: String, port: u8, interface: String },
    #[error(
        "{device} is an iWARP device, and zcstore speaks RoCE and InfiniBand; switch it to RoCE, or use --transport tcp"
    )]
    Iwarp { device: String },
    #[error("{0}")]
    Failed(String),
}
