//! The relay's binary.

fn main() -> std::process::ExitCode {
    comch_to_rdma::main(std::env::args_os())
}
