//! `zcstore put`, `get` and `status` of either release, on every mix of servers.

use zcstore_harness::{Wire, noise, wait_for};

use crate::rig::{CAPACITY, FILE, Mix, Release, Rig};

crate::on_shm_and_tcp![what_one_release_puts_the_other_gets, status_counts_the_other_releases_load];

fn what_one_release_puts_the_other_gets(wire: Wire) {
    for mix in Mix::all() {
        let rig = Rig::new(mix, wire, FILE);
        let mut expected = vec![0; CAPACITY];
        // They overlap, are longer than the longest request, and have partial blocks at both ends.
        for (writer, offset) in Release::BOTH.into_iter().zip([1001, 2_000_003]) {
            let data = noise(offset as u64, 3_000_001);
            rig.folder.write("data", &data);
            rig.tool(writer, &format!("put data --offset {offset}"));
            expected[offset..][..data.len()].copy_from_slice(&data);
            assert!(rig.contents(writer.other()) == expected);
        }
        assert!(rig.folder.read("disk.img") == expected);
    }
}

fn status_counts_the_other_releases_load(wire: Wire) {
    for mix in Mix::all() {
        let rig = Rig::new(mix, wire, FILE);
        for (release, reads) in Release::BOTH.into_iter().zip([30, 60]) {
            let load = "--run-limit-operation-count 30";
            rig.client(release.other(), "initiator_comch", load).wait().exited(0);
            let has_counted = |it: &serde_json::Value| it["reads"] == reads;
            let volume = wait_for("the count", || Some(rig.status(release)).filter(has_counted));
            assert!(volume["read_bytes"] == reads * 4096 && volume["writes"] == 0, "{volume}");
            assert!(volume["capacity"] == CAPACITY && volume["block_size"] == 4096, "{volume}");
            assert!(volume["durable"] == true && volume["read_only"] == false, "{volume}");
        }
    }
}
