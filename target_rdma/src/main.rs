//! The target's binary.

fn main() -> std::process::ExitCode {
    target_rdma::main(std::env::args_os())
}
