//! Today's programs with those of an earlier release, whose folder `ZCSTORE_TEST_RELEASE` names.

#![expect(clippy::unwrap_used, reason = "these functions are tests, or parts of them")]

mod examples;
mod exports;
mod files;
#[path = "../vhost/load.rs"]
mod guest_load;
mod loads;
#[path = "../storage/nbd/client.rs"]
#[expect(dead_code, reason = "these tests send only sound requests")]
mod nbd_client;
mod nbd_load;
mod rig;
mod stored;
mod tools;
mod upgrade;
#[path = "../vhost/vm/guest.rs"]
#[allow(dead_code, unused_imports, reason = "the vhost tests use the rest")]
mod vm;

/// Makes a test on `shm` and one on `tcp` of each function.
#[macro_export]
macro_rules! on_shm_and_tcp {
    ($($test:ident),* $(,)?) => {
        zcstore_harness::suite!(shm, Wire::Shm, [ignore = "needs a release: tests/scripts/releases"], [$($test),*]);
        zcstore_harness::suite!(tcp, Wire::Tcp, [ignore = "needs a release: tests/scripts/releases"], [$($test),*]);
    };
}
