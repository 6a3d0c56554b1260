//! The export's main thread. It serves one front end at a time.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::bail;
use zcstore_cli::ListeningSocket;
use zcstore_client::{Disk, DiskStatus};
use zcstore_os::{Event, Pacer, wait_for_any};
use zcstore_worker::Stop;

use super::absence::Absence;
use super::balloon::BalloonGuard;
use super::config::DeviceConfig;
use super::device::Device;
use super::frontend::{EndedBy, Frontend};
use super::full_disk::FullDisk;
use super::hand_over::{CONNECTION, HandOver};
use super::lock;
use super::page::Page;
use super::workers::Workers;
use crate::exports::counters::Counters;
use crate::exports::users::Users;

/// A front end that has sent nothing for this long is not in the middle of a change. This is also
/// how often the volume's size is looked at.
const QUIET_TIME: Duration = Duration::from_millis(200);

/// How long a second front end waits for the first, which may just have been killed.
const SUCCESSOR_TIME: Duration = Duration::from_millis(1500);

/// How soon a guest that has left is seen to exit, at first. Its successor may be waiting for that.
const EXIT_POLL: Duration = Duration::from_millis(10);

/// How long an export that is stopping waits for its offer or release.
const PARTING_TIME: Duration = Duration::from_millis(700);

pub struct Export<'a> {
    pub disk: &'a Disk,
    pub socket: ListeningSocket,
    pub config: DeviceConfig,
    pub workers: Arc<Workers>,
    pub page: Arc<Page>,
    pub stop: Stop,
    pub users: &'a mut Users,
    pub absence: Absence,
    pub balloons: BalloonGuard,
    pub hand_over: Option<Arc<Mutex<HandOver>>>,
    /// When the user ended its connection, if it has. It is then not expected back.
    pub left_at: Option<Instant>,
}

impl Export<'_> {
    /// Serves until stopped.
    pub fn run(mut self) -> anyhow::Result<()> {
        while !self.stop.is_requested() {
            self.tend(None, true);
            self.check_fit_for_guests()?;
            let is_busy = self.users.are_awaited() || !self.is_at_rest();
            let pause = self
                .left_at
                .map_or(QUIET_TIME, |time| (time.elapsed() / 8).clamp(EXIT_POLL, QUIET_TIME));
            wait_for_any([self.stop.event(), Event::input(&self.socket)], is_busy.then_some(pause));
            if let Some(socket) = self.socket.accept()?
                && self.balloons.admits(self.disk, &socket, self.users.awaits(&socket))
            {
                self.serve(socket)?;
            }
        }
        let start = Instant::now();
        while !self.users.exist() && !self.is_at_rest() && start.elapsed() < PARTING_TIME {
            self.tend(None, true);
            std::thread::sleep(Pacer::back_off(start.elapsed()));
        }
        Ok(())
    }

    /// Any guest could migrate here, and would get nothing but errors. A successor starts afresh.
    fn check_fit_for_guests(&self) -> anyhow::Result<()> {
        match self.hand_over.as_ref().map(|_| self.disk.status()) {
            Some(DiskStatus::Ended(error)) if !self.users.exist() => bail!(
                "start this export again: its last guest is gone, and the volume was given up: {error}"
            ),
            _ => Ok(()),
        }
    }

    fn is_at_rest(&self) -> bool {
        self.hand_over.as_ref().is_none_or(|hand_over| lock(hand_over).is_at_rest())
    }

    /// Does what needs no message. Returns how soon to call again, if that is urgent.
    fn tend(&mut self, frontend: Option<&Frontend>, is_quiet: bool) -> Option<Duration> {
        self.absence.note(self.left_at.is_none() && self.users.are_awaited(), &self.page);
        let mut hand_over = lock(self.hand_over.as_ref()?);
        let due = hand_over.step(self.users, frontend, is_quiet);
        self.page.is_waiting_for_claim.set(hand_over.is_waiting());
        due
    }

    fn serve(&mut self, socket: UnixStream) -> anyhow::Result<()> {
        let device = Device::new(
            self.disk.clone(),
            self.config,
            self.workers.clone(),
            self.hand_over.clone(),
        );
        let (mut frontend, mut full_disk) = (Frontend::new(socket, device)?, FullDisk::default());
        let (mut has_spoken, mut has_run, mut second_since) = (false, false, None);
        let mut quiet_since = Instant::now();
        let ended_by = loop {
            let due = self.tend(Some(&frontend), quiet_since.elapsed() >= QUIET_TIME);
            self.check_fit_for_guests()?;
            full_disk.tend(&self.workers, &self.page);
            let listener =
                if second_since.is_none() { Event::input(&self.socket) } else { self.stop.event() };
            let [_, has_message, has_second, has_news] = wait_for_any(
                [self.stop.event(), Event::input(&frontend), listener, self.workers.attention()],
                Some(due.unwrap_or(QUIET_TIME)),
            );
            let ended_by = (has_message && !self.stop.is_requested())
                .then(|| frontend.handle_message())
                .flatten();
            // A connection that ends during a stop may have been ended by that.
            if let Some(side) = self.stop.is_requested().then_some(EndedBy::Export).or(ended_by) {
                break side;
            }
            if has_news {
                self.workers.acknowledge();
            }
            if has_message {
                quiet_since = Instant::now();
                // A mere connection may be another export's look at whether the socket is free.
                if !std::mem::replace(&mut has_spoken, true) {
                    self.welcome(&frontend);
                } else if !has_run && frontend.device().is_running() {
                    log::info!("a front end has started the device");
                    has_run = true;
                }
            } else if has_second {
                second_since = Some(Instant::now());
            } else if quiet_since.elapsed() >= QUIET_TIME {
                frontend.on_quiet();
            }
            if second_since.take_if(|since| since.elapsed() >= SUCCESSOR_TIME).is_some() {
                while self.socket.accept()?.is_some() {
                    log::warn!("a second front end was refused: a device serves one at a time");
                }
            }
        };
        self.page.has_guest.set(false);
        self.page.is_waiting_for_space.set(false);
        // This fails only when the export is stopping, and leaves the wait to its successor.
        frontend.device().reset().unwrap_or_else(|error| log::warn!("{error}"));
        match ended_by {
            EndedBy::Frontend if self.hand_over.is_none() => self.users.leave(CONNECTION),
            _ if !self.users.is_connected(CONNECTION) => {}
            // A guest that may migrate is gone only with its process.
            _ => {
                self.left_at = (ended_by == EndedBy::Frontend).then(Instant::now);
                self.users.cut_off(CONNECTION);
            }
        }
        if has_run && !self.stop.is_requested() {
            let Counters { requests, copied, failed, .. } = &*self.page.counters;
            log::info!(
                "the front end has left; {} requests so far, {} of them copied and {} failed",
                requests.get(),
                copied.get(),
                failed.get()
            );
        }
        Ok(())
    }

    /// A new guest that may migrate becomes the user only when it asks for the claim.
    fn welcome(&mut self, frontend: &Frontend) {
        if self.hand_over.is_none() || self.users.awaits(frontend) {
            self.users.arrive(CONNECTION, frontend);
        }
        self.page.has_guest.set(true);
    }
}
