//! Changes to what a running target serves.

use std::sync::Arc;

use target_rdma::{Change, Grant};
use zcstore_client::{Cause, Connection, Error};
use zcstore_harness::{Backend, BlockingIo, Stack, Wire, wait_for};
use zcstore_volume::MemoryVolume;

use crate::rig::assert_works;

fn open(stack: &Stack, volume: &str) -> Result<Connection, Error> {
    stack.connect_with(|options| options.volume = Some(volume.into()))
}

#[test]
fn a_volume_comes_and_goes_while_another_is_in_use() {
    let stack = Stack::new(Backend::plain(Wire::Shm));
    let mut bystander = BlockingIo::new(stack.connect(), 4096);
    let add = || {
        Change::AddVolume("new".into(), Arc::new(MemoryVolume::new(1 << 20, 4096).unwrap()), false)
    };
    let grant = || Change::SetTenant(String::new(), None, vec![Grant::new("new", false)]);
    let remove = || stack.catalog.apply(Change::RemoveVolume("new".into()));
    assert_eq!(stack.catalog.apply(grant()), Err("there is no volume 'new'".into()));
    stack.catalog.apply(add()).unwrap();
    assert!(stack.catalog.apply(add()).is_err());
    assert_eq!(open(&stack, "new").unwrap_err().cause(), Cause::NoSuchVolume);

    stack.catalog.apply(grant()).unwrap();
    assert_works(open(&stack, "new").unwrap());
    let user = open(&stack, "new").unwrap();
    assert_eq!(remove(), Err("volume 'new' is in use by tenant 'default'".into()));
    user.close().unwrap();
    remove().unwrap();
    assert_eq!(open(&stack, "new").unwrap_err().cause(), Cause::NoSuchVolume);
    bystander.write(0, &[1; 4096]).unwrap();
}

#[test]
fn an_open_queue_reaches_what_its_volume_has_grown_by() {
    let (stack, volume) = Stack::late(Backend::plain(Wire::Tcp));
    let mut disk = BlockingIo::new(stack.connect(), 4096);
    let end = disk.connection.geometry().capacity;
    assert!(disk.write(end, &[1; 4096]).is_err());
    volume.grow(4096);
    stack.catalog.apply(Change::UpdateCapacity(String::new())).unwrap();
    wait_for("the notice", || disk.write(end, &[1; 4096]).ok());
    assert_eq!(disk.connection.geometry().capacity, end + 4096);
    assert_eq!(disk.read(end, 4096).unwrap(), [1; 4096]);
    assert!(disk.write(end + 4096, &[1; 4096]).is_err());
}
