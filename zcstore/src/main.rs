//! The tool's binary.

fn main() -> std::process::ExitCode {
    zcstore::main(std::env::args_os())
}
