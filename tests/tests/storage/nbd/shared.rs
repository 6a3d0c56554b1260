//! Exports that do not claim their volume.

use rustix::process::Signal;

use super::Export;
use super::client::{EINVAL, OPT_GO, Request, WRITE_ZEROES};
use crate::rig::{FILE, MEMORY, Rig};

/// What a new client is told.
fn minimum_block_size(export: &Export) -> u32 {
    let replies = export.haggle().ask(OPT_GO, &[0; 6]);
    let sizes = replies.iter().find_map(|(_, data)| data.strip_prefix(&[0, 3])).unwrap();
    u32::from_be_bytes(*sizes.first_chunk().unwrap())
}

#[test]
fn shared_exports_see_each_others_writes_and_keep_a_claim_out() {
    let rig = Rig::new(MEMORY);
    let [first, second] = [(); 2].map(|()| Export::new(&rig, "--shared"));
    first.client().write(0, &[1; 512]);
    assert_eq!(second.client().read(0, 512).unwrap(), [1; 512]);
    rig.run("nbd --socket third").exited(1).logged("another writer");
}

#[test]
fn no_byte_of_a_write_to_part_of_a_block_is_stored() {
    let rig = Rig::on_image(&[7; 16_384], "");
    let export = Export::new(&rig, "--shared");
    assert_eq!(minimum_block_size(&export), 4096);
    let client = export.client();
    for (offset, length) in [(0, 512), (512, 4096), (512, 7680), (0, 8193)] {
        let changes =
            [Request::write(offset, &vec![1; length]), Request::new(WRITE_ZEROES, offset, length)];
        assert_eq!(client.pipeline(&changes), [Err(EINVAL), Err(EINVAL)]);
    }
    assert_eq!(client.read(1, 16_383), Ok(vec![7; 16_383]));
    client.write(4096, &[1; 4096]);
}

#[test]
fn writes_that_a_larger_block_size_has_made_partial_fail_even_if_they_were_held() {
    let mut rig = Rig::new(&format!("{FILE} --block-size 512"));
    let export = Export::new(&rig, "--shared");
    assert_eq!(minimum_block_size(&export), 512);
    let (client, sector) = (export.client(), [Request::write(512, &[1; 512])]);
    client.write(0, &[7; 4096]);
    rig.servers.target.signal(Signal::KILL);
    export.process.logs("holding requests");
    client.send(&sector);
    export.process.comes_to_rest();
    rig.restart_target(FILE);
    assert_eq!(client.receive(&sector), [Err(EINVAL)]);
    assert_eq!(client.pipeline(&sector), [Err(EINVAL)]);
    assert_eq!(client.read(0, 4096), Ok(vec![7; 4096]));
    assert_eq!(minimum_block_size(&export), 4096);
}
