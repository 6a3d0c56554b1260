//! Changes to what a running target serves.

use std::sync::Arc;

use target_rdma::{Catalog, ServedVolume};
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
    let new = ServedVolume::new(Arc::new(MemoryVolume::new(1 << 20, 4096).unwrap()), &[]).unwrap();
    let remove = || stack.reload(&[]);
    assert_eq!(open(&stack, "new").unwrap_err().cause(), Cause::NoSuchVolume);
    stack.reload(&[("new", new)]).unwrap();
    assert_works(open(&stack, "new").unwrap());
    let user = open(&stack, "new").unwrap();
    let refusal = remove().unwrap_err();
    assert!(
        refusal.contains("volume 'new'") && refusal.contains("(tenant 'default', host"),
        "{refusal}"
    );
    user.close().unwrap();
    assert!(remove().unwrap_err().contains("would discard the data"));
    let first = Catalog::of([("", stack.volume.clone())]);
    stack.handle.call(|target| target.reload(first, true)).unwrap().unwrap();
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
    let served = stack.volume.clone();
    stack.handle.call(move |target| target.update_capacity(&served)).unwrap();
    wait_for("the notice", || disk.write(end, &[1; 4096]).ok());
    assert_eq!(disk.connection.geometry().capacity, end + 4096);
    assert_eq!(disk.read(end, 4096).unwrap(), [1; 4096]);
    assert!(disk.write(end + 4096, &[1; 4096]).is_err());
}
