//! The export's main thread. It serves one front end at a time.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zcstore_cli::ListeningSocket;
use zcstore_client::Disk;
use zcstore_os::{Event, wait_for_any};
use zcstore_worker::Stop;

use super::absence::Absence;
use super::balloon::BalloonGuard;
use super::config::DeviceConfig;
use super::device::Device;
use super::frontend::{EndedBy, Frontend};
use super::workers::Workers;
use crate::exports::counters::Counters;
use crate::exports::users::Users;

/// A front end that has sent nothing for this long is not in the middle of a change. This is also
/// how often the volume's size is looked at.
const QUIET_TIME: Duration = Duration::from_millis(200);

/// How long a second front end waits for the first, which may just have been killed.
const SUCCESSOR_TIME: Duration = Duration::from_millis(1500);

/// There is only one at a time.
const CONNECTION: u64 = 0;

pub struct Export<'a> {
    pub disk: &'a Disk,
    pub socket: ListeningSocket,
    pub config: DeviceConfig,
    pub workers: Arc<Workers>,
    pub counters: Arc<Counters>,
    pub stop: Stop,
    pub users: &'a mut Users,
    pub absence: Absence,
    pub balloons: BalloonGuard,
}

impl Export<'_> {
    /// Serves until stopped.
    pub fn run(mut self) -> anyhow::Result<()> {
        while !self.stop.is_requested() {
            let is_missing = self.users.are_awaited();
            self.absence.note(is_missing);
            wait_for_any(
                [self.stop.event(), Event::input(&self.socket)],
                is_missing.then_some(QUIET_TIME),
            );
            if let Some(socket) = self.socket.accept()?
                && self.balloons.admits(self.disk, &socket, self.users.awaits(&socket))
            {
                self.serve(socket)?;
            }
        }
        Ok(())
    }

    fn serve(&mut self, socket: UnixStream) -> anyhow::Result<()> {
        let mut frontend = Frontend::new(
            socket,
            Device::new(self.disk.clone(), self.config, self.workers.clone()),
        )?;
        let (mut has_spoken, mut has_run, mut second_since) = (false, false, None);
        let ended_by = loop {
            self.absence.note(self.users.are_awaited());
            let listener =
                if second_since.is_none() { Event::input(&self.socket) } else { self.stop.event() };
            let events = wait_for_any(
                [self.stop.event(), Event::input(&frontend), listener],
                Some(QUIET_TIME),
            );
            let has_message = events[1] && !self.stop.is_requested();
            let ended_by = has_message.then(|| frontend.handle_message()).flatten();
            // A connection that ends during a stop may have been ended by that.
            if let Some(side) = self.stop.is_requested().then_some(EndedBy::Export).or(ended_by) {
                break side;
            }
            match events {
                // A mere connection may be another export's look at whether the socket is free.
                [_, true, _] if !has_spoken => {
                    self.users.arrive(CONNECTION, &frontend);
                    self.absence.set_guest(true);
                    has_spoken = true;
                }
                [_, true, _] if !has_run && frontend.device().is_running() => {
                    log::info!("a front end has started the device");
                    has_run = true;
                }
                [_, true, _] => {}
                [_, _, true] => second_since = Some(Instant::now()),
                _ => frontend.on_quiet(),
            }
            if second_since.take_if(|since| since.elapsed() >= SUCCESSOR_TIME).is_some() {
                while self.socket.accept()?.is_some() {
                    log::warn!("a second front end was refused: a device serves one at a time");
                }
            }
        };
        self.absence.set_guest(false);
        // This fails only when the export is stopping, and leaves the wait to its successor.
        frontend.device().reset().unwrap_or_else(|error| log::warn!("{error}"));
        match ended_by {
            EndedBy::Frontend => self.users.leave(CONNECTION),
            EndedBy::Export => self.users.cut_off(CONNECTION),
        }
        if has_run && !self.stop.is_requested() {
            let Counters { requests, copied, failed, .. } = &*self.counters;
            log::info!(
                "the front end has left; {} requests so far, {} of them copied and {} failed",
                requests.get(),
                copied.get(),
                failed.get()
            );
        }
        Ok(())
    }
}
