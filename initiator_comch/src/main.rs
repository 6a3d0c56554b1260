//! The benchmark's binary.

fn main() -> std::process::ExitCode {
    initiator_comch::main(std::env::args_os())
}
