//! A client's FUA flag, as the disk under the target sees it.

use zcstore_harness::noise;

use super::Export;
use super::client::{FUA, Request, WRITE_ZEROES};
use crate::drive::Drive;
use crate::rig::{MIB, Rig};

#[test]
#[ignore = "needs root and loop devices: tests/scripts/verbs"]
fn as_root_every_part_of_a_forced_request_reaches_the_medium() {
    let drive = Drive::new();
    let rig = Rig::new(&drive.flags());
    let export = Export::new(&rig, "");
    let client = export.client();
    drive.caches(|data| client.write(0, data));
    // Whole blocks, part of one, and more than the target's longest request with ragged ends.
    for (offset, length) in [(4096, 8192), (20_000, 100), (MIB + 1, 2 * MIB)] {
        let force = |what: &str, data: &[u8], request: Request| {
            drive.is_forced_by(&format!("{what} at {offset}"), offset, data, || {
                client.run(request.with(FUA)).unwrap();
            });
        };
        let data = noise(1, length);
        force("a write", &data, Request::write(offset, &data));
        force("a write of zeroes", &vec![0; length], Request::new(WRITE_ZEROES, offset, length));
    }
}
