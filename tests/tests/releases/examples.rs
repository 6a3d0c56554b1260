//! The release's examples, which `tests/scripts/releases` has compiled against today's library.

use zcstore_harness::Wire;

use crate::rig::{FILE, Mix, Release, Rig};

crate::on_shm_and_tcp![the_old_examples_run_on_the_new_library];

fn the_old_examples_run_on_the_new_library(wire: Wire) {
    for mix in Mix::all() {
        let rig = Rig::new(mix, wire, FILE);
        let run = |example| rig.folder.run(Release::Old, example, &rig.channel).stdout;
        assert_eq!(run("examples/hello"), "run 1 on a volume of 8388608 bytes\n");
        assert_eq!(run("examples/hello"), "run 2 on a volume of 8388608 bytes\n");
        assert_eq!(run("examples/scan"), "1 of 8388608 bytes are not zero\n");
    }
}
