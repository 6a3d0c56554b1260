//! Rigs for zcstore's system tests and its benchmark.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]
#![expect(clippy::unwrap_used, reason = "a rig that cannot be built fails its test")]

mod awkward;
mod binaries;
mod deployment;
#[cfg(feature = "doca")]
pub mod doca;
mod file_system;
mod fixtures;
mod holdings;
mod io;
mod late_volume;
pub mod model;
pub mod nvme;
mod process;
mod public;
mod relay_role;
mod route;
mod stack;
mod terminal;
pub mod virtio;

use std::time::{Duration, Instant};

pub use binaries::{Programs, binary, launched_by};
pub use deployment::Deployment;
pub use file_system::FileSystem;
pub use fixtures::{
    FREE_PORT, READ, any_cpu, file_flag, noise, private_host, tempdir, tempdir_in, unique_channel,
};
pub use holdings::Holdings;
pub use io::{BlockingIo, complete, extents_of, round_trip};
pub use late_volume::{InjectedFault, LateVolume};
pub use process::{Ended, Process};
pub use public::Public;
pub use relay_role::{RelayRole, client_options};
pub use route::{Route, Wire};
pub use stack::{Backend, Server, Stack, Store};
pub use terminal::on_a_terminal;

/// How long a test waits for something that should happen at once. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `condition` yields a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Whether a script has started us in a throw-away guest.
pub fn is_guest() -> bool {
    std::env::var_os("ZCSTORE_TEST_GUEST").is_some()
}

/// Runs a shell command that changes the machine, which is allowed only in a throw-away guest.
#[track_caller]
pub fn in_guest(script: &str) -> Ended {
    assert!(is_guest(), "run this with tests/scripts/verbs");
    Process::spawn(std::process::Command::new("bash").args(["-ec", script])).wait()
}

/// Turns functions that take one argument into a module of tests that pass them `$argument`.
#[macro_export]
macro_rules! suite {
    ($module:ident, $argument:expr, $attributes:tt, [$($test:ident),* $(,)?]) => {
        mod $module {
            use super::*;
            $($crate::suite!(@one $attributes $test $argument);)*
        }
    };
    (@one [$($attribute:meta),*] $test:ident $argument:expr) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            super::$test($argument.into());
        }
    };
}

/// Runs tests of a [`Route`] through a relay on the first [`Wire`], and directly on the second.
#[macro_export]
macro_rules! both_ways {
    ($relayed:ident, $direct:ident, $tests:tt) => {
        $crate::suite!(relayed, $crate::Wire::$relayed, [], $tests);
        $crate::suite!(direct, $crate::Wire::$direct.direct(), [], $tests);
    };
}
