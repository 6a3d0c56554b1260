//! NVMe/RDMA. Each queue is one reliable queue pair, and the target moves the data by RDMA.

mod listener;
mod wire;

pub use listener::RdmaPort;
