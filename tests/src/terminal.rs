//! What a program shows only to a person.

use std::fs::File;
use std::io::Read;
use std::process::{Command, Stdio};

use rustix::pty::{self, OpenptFlags};

/// Runs a command that must succeed with a terminal as its standard error, and returns that text.
pub fn on_a_terminal(mut command: Command) -> String {
    let mode = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = pty::openpt(mode).unwrap();
    pty::unlockpt(&terminal).unwrap();
    command.env("TERM", "xterm").env_remove("NO_COLOR").stdout(Stdio::null());
    let mut child =
        command.stderr(pty::ioctl_tiocgptpeer(&terminal, mode).unwrap()).spawn().unwrap();
    // Reading ends, with an error, once neither the program nor the command has the terminal open.
    drop(command);
    let mut shown = Vec::new();
    let _ = File::from(terminal).read_to_end(&mut shown);
    let shown = String::from_utf8_lossy(&shown).into_owned();
    assert!(child.wait().unwrap().success(), "{shown}");
    shown
}
