//! A NIC that can be reset or removed while a server runs.
//!
//! A thread reads the device's events. After a fatal one, the server ends the device's connections,
//! the last of which closes it, and the thread opens it again once that is possible.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use zcstore_os::{Event, Waker, spawn_thread, wait_for_any};
use zcstore_verbs::{Device, DeviceEvent};

use super::nic::{Choice, Nic};
use crate::{Error, Result};

/// How often a failed device is looked after.
const INTERVAL: Duration = Duration::from_millis(200);
/// A connection whose peer is frozen can hold the old device for long, so the new one waits only this long.
const CLOSE_TIME: Duration = Duration::from_secs(5);

/// The NIC, or why there is none at present.
type State = std::result::Result<Nic, String>;

pub struct WatchedNic {
    state: Arc<Mutex<State>>,
    failure: Waker,
    stop: Waker,
    thread: Option<JoinHandle<()>>,
}

impl WatchedNic {
    /// `release` drops what the fabric itself holds of a device that has failed. It may block.
    pub fn start(nic: Nic, release: impl Fn() + Send + 'static) -> io::Result<Self> {
        let (failure, stop, choice) = (Waker::new()?, Waker::new()?, nic.same_again());
        let state = Arc::new(Mutex::new(Ok(nic)));
        let watcher = Watcher {
            state: state.clone(),
            choice,
            failure: failure.clone(),
            stop: stop.clone(),
            unclosed: Vec::new(),
        };
        let thread = spawn_thread("rdma events", || watcher.run(release))?;
        Ok(Self { state, failure, stop, thread: Some(thread) })
    }

    pub fn with<T>(&self, act: impl FnOnce(&mut Nic) -> Result<T>) -> Result<T> {
        act(lock(&self.state)
            .as_mut()
            .map_err(|why| Error::local(format_args!("is waiting for its RDMA device: {why}")))?)
    }

    /// Signals again and again while a device that has failed is still in use.
    pub fn event(&self) -> Event<'_> {
        self.failure.event()
    }
}

impl Drop for WatchedNic {
    fn drop(&mut self) {
        self.stop.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Fails if the device has.
pub fn check(device: &Device) -> Result<()> {
    match device.has_failed() {
        true => Err(Error::local(format_args!(
            "has lost its RDMA device {}, which was reset or removed",
            device.name()
        ))),
        false => Ok(()),
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Watcher {
    state: Arc<Mutex<State>>,
    choice: Choice,
    failure: Waker,
    stop: Waker,
    /// The devices that have failed, with their names and since when.
    unclosed: Vec<(Weak<Device>, String, Instant)>,
}

impl Watcher {
    fn run(mut self, release: impl Fn()) {
        loop {
            let device = lock(&self.state).as_ref().ok().map(|nic| nic.device.clone());
            let timeout = (device.is_none() || !self.unclosed.is_empty()).then_some(INTERVAL);
            let stop = self.stop.event();
            if let [true, _] =
                wait_for_any([stop, device.as_deref().map_or(stop, Device::event)], timeout)
            {
                return;
            }
            match device {
                Some(device) => self.read_events(&device),
                None if self.unclosed.iter().all(|(.., since)| since.elapsed() > CLOSE_TIME) => {
                    self.reopen()
                }
                None => {}
            }
            if !self.unclosed.is_empty() {
                self.failure.wake();
                release();
            }
            for (_, name, _) in
                self.unclosed.extract_if(.., |(device, ..)| device.strong_count() == 0)
            {
                log::info!("closed RDMA device {name}");
            }
        }
    }

    fn read_events(&mut self, device: &Arc<Device>) {
        let name = device.name();
        while let Some(event) = device.next_event() {
            match event {
                DeviceEvent::Queue(what) => log::debug!("RDMA device {name}: {what}"),
                DeviceEvent::Port(number, what) => {
                    if let Some(nic) =
                        lock(&self.state).iter_mut().find(|nic| nic.port.number == number)
                    {
                        log::info!("RDMA device {name} port {number}: {what}");
                        nic.forget_addresses();
                    }
                }
                DeviceEvent::Fatal(what) => {
                    log::error!(
                        "RDMA device {name} has failed ({what}); ending its connections, and waiting for it to return"
                    );
                    *lock(&self.state) = Err(format!("{name} has failed"));
                    return self.unclosed.push((
                        Arc::downgrade(device),
                        name.into(),
                        Instant::now(),
                    ));
                }
            }
        }
    }

    fn reopen(&mut self) {
        let opened = self.choice.open().map_err(|why| why.to_string());
        let mut state = lock(&self.state);
        match &opened {
            Ok(nic) => log::info!("opened RDMA device {} again", nic.device.name()),
            Err(why) if state.as_ref().err() != Some(why) => {
                log::warn!("cannot open the RDMA device yet: {why}")
            }
            Err(_) => {}
        }
        *state = opened;
    }
}
