//! A stepped disk behind a proxy: reboots, evictions and growth.

use std::sync::Arc;

use zcstore_client::stepped::{State, SteppedDisk};
use zcstore_client::{Cause, DiskOptions, DiskStatus, Error, Request};
use zcstore_harness::{Backend, Stack, Wire, wait_for};
use zcstore_os::SystemClock;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{ClientId, Fault, Host, Intent, Notice, Role};

use crate::proxy::Proxy;

pub struct Rig {
    pub stack: Stack,
    pub proxy: Proxy,
    pub options: DiskOptions,
    pub host: Host,
    pub state: State,
}

impl Rig {
    pub fn new() -> Self {
        let (stack, proxy) = (Stack::new(Backend::plain(Wire::Shm)), Proxy::default());
        let (options, state) = (crate::options(stack.options()), State::in_memory().unwrap());
        Self { stack, proxy, options, host: Host::default(), state }
    }

    pub fn open(&self, id: u8) -> Result<SteppedDisk, Error> {
        let (proxy, channel) = (self.proxy.clone(), self.stack.channel.clone());
        let (dial, id) = (move || proxy.dial(&channel), ClientId([id; 16]));
        let mut disk = SteppedDisk::new(
            &self.options,
            dial,
            Arc::new(SystemClock),
            id,
            self.host.clone(),
            self.state.clone(),
        )?;
        settle(&mut disk).map(|()| disk)
    }

    /// Has the connection end, and waits for what the disk makes of that.
    pub fn end(&self, disk: &mut SteppedDisk, cause: Cause) -> Result<(), Error> {
        self.proxy.script().inserted.push_back(Answer::Ended(Fault::new(
            Role::Target,
            cause,
            "ends it",
        )));
        settle(disk)
    }

    fn opens(&self) -> Vec<(u8, u64, bool)> {
        let describe = |call: &Call| match call {
            Call::Open { client, .. } => {
                Some((client.id.0[0], client.epoch.0, matches!(client.intent, Intent::Resume(_))))
            }
            _ => None,
        };
        self.proxy.script().calls.iter().filter_map(describe).collect()
    }
}

fn settle(disk: &mut SteppedDisk) -> Result<(), Error> {
    wait_for("the disk to settle", || {
        disk.step();
        match disk.status() {
            DiskStatus::Connected => Some(Ok(())),
            DiskStatus::Ended(error) => Some(Err(error)),
            _ => None,
        }
    })
}

pub fn run(disk: &mut SteppedDisk, request: Request) -> Result<(), Error> {
    let mut queue = disk.open_queue(1).unwrap();
    queue.submit(request).unwrap();
    let mut completions = Vec::new();
    wait_for("a completion", || {
        disk.step();
        (queue.poll(&mut completions) > 0).then_some(())
    });
    completions.remove(0).result
}

#[test]
fn a_reboot_ends_a_disk_only_if_it_or_its_predecessor_left_a_change_unflushed() {
    for (is_flushed, is_restarted) in [(false, false), (false, true), (true, false), (true, true)] {
        let rig = Rig::new();
        let mut disk = rig.open(1).unwrap();
        run(&mut disk, Request::write_zeroes(0, 1)).unwrap();
        if is_flushed {
            run(&mut disk, Request::flush()).unwrap();
        }
        rig.proxy.script().is_rebooted = true;
        let outcome = match is_restarted {
            false => rig.end(&mut disk, Cause::Disconnected),
            true => {
                drop(disk);
                rig.open(2).map(drop)
            }
        };
        assert_eq!(outcome.err().map(|it| it.cause()), (!is_flushed).then_some(Cause::Rebooted));
    }
}

#[test]
fn a_successor_resumes_the_client_with_a_higher_epoch() {
    let rig = Rig::new();
    rig.end(&mut rig.open(1).unwrap(), Cause::TimedOut).unwrap();
    rig.open(2).unwrap();
    assert_eq!(rig.opens(), [(1, 1, false), (1, 2, true), (1, 3, true)]);
}

#[test]
fn after_a_final_fault_only_a_fresh_start_may_try_and_never_after_an_eviction() {
    for cause in [Cause::TakenOver, Cause::Superseded, Cause::Evicted] {
        let mut rig = Rig::new();
        assert_eq!(rig.end(&mut rig.open(1).unwrap(), cause).unwrap_err().cause(), cause);
        assert_eq!(rig.open(2).err().map(|it| it.cause()), Some(cause));
        assert_eq!(rig.opens().len(), 1);
        rig.options.start_afresh = true;
        assert_eq!(rig.open(3).is_err(), cause == Cause::Evicted);
        assert_eq!(rig.opens().last().unwrap().0, if cause == Cause::Superseded { 3 } else { 1 });
    }
}

#[test]
fn growth_is_known_at_once_and_remembered() {
    let rig = Rig::new();
    let mut disk = rig.open(1).unwrap();
    let grown = 2 * disk.geometry().unwrap().capacity;
    rig.proxy.script().inserted.push_back(Answer::Notice(Notice::Grown(grown)));
    disk.step();
    assert_eq!(disk.geometry().unwrap().capacity, grown);
    // The real volume is as it was, and so seems to have shrunk.
    assert_eq!(rig.end(&mut disk, Cause::TimedOut).unwrap_err().cause(), Cause::OtherVolume);
}
