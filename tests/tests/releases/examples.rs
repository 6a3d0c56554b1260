//! The release's examples, which `tests/scripts/releases` has compiled against today's library.

use zcstore_harness::{Process, Programs, Wire};

use crate::rig::{FILE, Mix, Rig};

crate::on_shm_and_tcp![the_old_examples_run_on_the_new_library];

fn the_old_examples_run_on_the_new_library(wire: Wire) {
    let examples = Programs::In(std::env::var_os("ZCSTORE_TEST_EXAMPLES").unwrap().into());
    for mix in Mix::all() {
        let rig = Rig::new(mix, wire, FILE);
        let run = |name| {
            Process::spawn(&mut examples.command(name, &rig.channel)).wait().exited(0).stdout
        };
        assert_eq!(run("hello"), "run 1 on a volume of 8388608 bytes\n");
        assert_eq!(run("hello"), "run 2 on a volume of 8388608 bytes\n");
        assert_eq!(run("scan"), "1 of 8388608 bytes are not zero\n");
    }
}
