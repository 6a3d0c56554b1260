//! `zcstore put` and `get` of either release, and today's `status`, on every mix of servers.

use zcstore_harness::{Wire, noise, wait_for};

use crate::rig::Release::New;
use crate::rig::{CAPACITY, FILE, Mix, Release, Rig};

crate::on_shm_and_tcp![what_one_release_puts_the_other_gets, status_counts_a_load_in_every_mix];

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

fn status_counts_a_load_in_every_mix(wire: Wire) {
    for mix in Mix::all() {
        let rig = Rig::new(mix, wire, FILE);
        rig.client(New, "initiator_comch", "--run-limit-operation-count 30").wait().exited(0);
        let has_counted = |volume: &serde_json::Value| volume["reads"] == 30;
        let volume = wait_for("the count", || Some(rig.status()).filter(has_counted));
        assert!(volume["read_bytes"] == 30 * 4096 && volume["writes"] == 0, "{volume}");
        assert!(volume["capacity"] == CAPACITY && volume["block_size"] == 4096, "{volume}");
        assert!(volume["durable"] == true && volume["read_only"] == false, "{volume}");
    }
}
