//! A volume that holds a write and does not finish it.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use target_rdma::{ServedVolume, Target};
use zcstore_client::{
    Access, Cause, Connection, Disk, DiskOptions, Monitor, Queue, Request, StateFile,
};
use zcstore_harness::{
    Backend, BlockingIo, Deployment, LateVolume, Route, Stack, Wire, complete, suite, wait_for,
};
use zcstore_volume::MemoryVolume;

use crate::rig::assert_works;

suite!(
    shm,
    Wire::Shm,
    [],
    [
        another_volume_is_served_after_the_client_or_the_relay_has_gone,
        a_writer_waits_for_the_write_of_a_relay_with_another_id
    ]
);
suite!(
    tcp,
    Wire::Tcp,
    [],
    [
        another_volume_is_served_after_the_client_or_the_relay_has_gone,
        a_writer_waits_for_the_write_of_a_relay_with_another_id
    ]
);
suite!(
    tcp_direct,
    Wire::Tcp.direct(),
    [],
    [another_volume_is_served_after_the_client_or_the_relay_has_gone]
);

/// Lets the volume go on when a test ends, or its target could not stop.
struct Stall(LateVolume);

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.set_stalled(false);
    }
}

/// A queue whose write of ones to block 0 the volume has started.
fn stalled_write(connection: &Connection, volume: &LateVolume) -> (Queue, Stall) {
    let mut buffer = connection.lend(1, 4096).unwrap().remove(0);
    buffer.fill(1);
    let mut queue = connection.open_queue(1).unwrap();
    volume.set_stalled(true);
    queue.submit(Request::write(0, buffer)).unwrap();
    wait_for("the write to reach the volume", || {
        queue.poll(&mut Vec::new());
        (volume.jobs() == 1).then_some(())
    });
    (queue, Stall(volume.clone()))
}

fn another_volume_is_served_after_the_client_or_the_relay_has_gone(route: Route) {
    let (mut stack, volume) = Stack::late(Backend::plain(route));
    let connection = stack.connect();
    let (queue, _stall) = stalled_write(&connection, &volume);
    let healthy = Arc::new(MemoryVolume::new(1 << 20, 4096).unwrap());
    stack.reload(&[("healthy", ServedVolume::new(healthy, &[]).unwrap())]).unwrap();
    let connect =
        |stack: &Stack| stack.connect_with(|it| it.volume = Some("healthy".into())).unwrap();

    drop(queue);
    assert_works(connect(&stack));
    stack.replace_relay();
    assert_works(connect(&stack));
    assert_eq!(volume.jobs(), 1);
}

fn a_writer_waits_for_the_write_of_a_relay_with_another_id(wire: Wire) {
    for access in [Access::ReadWrite, Access::Exclusive] {
        let (mut stack, volume) = Stack::late(Backend::plain(wire));
        let old = stack.connect_with(|options| options.access = access).unwrap();
        let (_queue, stall) = stalled_write(&old, &volume);
        stack.replace_relay();
        stack.connect_with(|options| options.access = Access::ReadOnly).unwrap();

        let (tell_opened, opened) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| {
                tell_opened.send(stack.connect_with(|it| it.access = access).unwrap()).unwrap()
            });
            let early = opened.recv_timeout(Duration::from_millis(300));
            drop(stall);
            assert!(early.is_err(), "admitted while the old write could still land");
        });
        assert_eq!(volume.jobs(), 0);
        assert_eq!(BlockingIo::new(opened.recv().unwrap(), 4096).read(0, 4096).unwrap(), [1; 4096]);
    }
}

#[test]
fn a_stall_shows_while_it_lasts_and_ends_nobody() {
    let (stack, volume) = Stack::late(Backend::plain(Wire::Tcp));
    let (connection, monitor) =
        (stack.connect(), Monitor::open(&Deployment::options(&stack.channel)).unwrap());
    let problem = || monitor.volumes().unwrap().remove(0).paths.remove(0).problem;
    let (mut queue, stall) = stalled_write(&connection, &volume);
    assert!(wait_for("the stall to show", problem).contains("has stalled"));
    stack.connect();
    drop(stall);
    assert!(complete(&mut queue)[0].result.is_ok());
    wait_for("the stall to end", || problem().is_none().then_some(()));
}

#[test]
fn a_client_that_is_evicted_before_its_first_admission_remembers_that() {
    let (mut stack, volume) = Stack::late(Backend::plain(Wire::Shm));
    let old = stack.connect();
    let (_queue, _stall) = stalled_write(&old, &volume);
    stack.replace_relay();
    let (folder, mut options) = (zcstore_harness::tempdir().unwrap(), DiskOptions::default());
    options.connection = Deployment::options(&stack.channel);
    let open = || Disk::open_with_state(&options, StateFile::open(folder.path().join("state"))?);
    let evict_waiting = |target: &mut Target| {
        let waiting = target.connections().into_iter().find(|it| it.state == "opening")?;
        target.evict(waiting.id).map(drop)
    };
    thread::scope(|scope| {
        let first = scope.spawn(open);
        wait_for("it to wait for its predecessor", || stack.handle.call(evict_waiting).unwrap());
        assert_eq!(first.join().unwrap().unwrap_err().cause(), Cause::Evicted);
    });
    volume.set_stalled(false);
    assert_eq!(open().unwrap_err().cause(), Cause::Evicted);
}
