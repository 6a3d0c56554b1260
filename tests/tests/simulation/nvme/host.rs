//! A host. When it gives a path up, it sends that path's commands on another at once.

use std::time::Duration;

use zcstore_harness::nvme::{Command, Outcome, status};

use super::blocks::{BLOCKS_PER_HOST, decode, encode};
use super::path::{Broken, News, Path, Stage};
use crate::census::{self, events};
use crate::faults::Process;
use crate::timeline::{Time, between, ms, note, now, one_in};
use crate::volume::BLOCK_BYTES;
use crate::world::Actor;

events! {
    enum HostEvent {
        WriteSentElsewhere,
        WriteSentBack,
        TurnedAway,
        RebootedWithWrite,
        RivalRefused,
    }
}

/// How it picks a path for a command.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    /// The last one, for as long as that works.
    Sticks,
    /// Any.
    Spreads,
}

/// A program that uses one block, with one request at a time.
#[derive(Default)]
struct User {
    /// Of its latest write, and of the latest that has completed.
    count: u64,
    acknowledged: u64,
    /// Whether its request is a write, and the path that has it, if any does.
    request: Option<(bool, Option<usize>)>,
    uses: u16,
}

pub struct Host {
    index: usize,
    places: Vec<(usize, usize)>,
    policy: Policy,
    /// Each is a controller, or the time of the next attempt at one.
    paths: Vec<Result<Path, Time>>,
    current: usize,
    users: [User; BLOCKS_PER_HOST],
    booted: Time,
    is_wanted: bool,
    last_write: Option<Time>,
    pub has_been_admitted: bool,
}

impl Host {
    pub fn new(index: usize, places: &[(usize, usize)], policy: Policy) -> Self {
        let (current, users, booted, is_wanted, last_write, has_been_admitted) = Default::default();
        let (places, paths) = (places.into(), places.iter().map(|_| Err(Time::ZERO)).collect());
        Self {
            index,
            places,
            policy,
            paths,
            current,
            users,
            booted,
            is_wanted,
            last_write,
            has_been_admitted,
        }
    }

    pub fn start(&mut self) {
        self.is_wanted = true;
    }

    /// Finishes its requests, and shuts its controllers down.
    pub fn stop(&mut self) {
        self.is_wanted = false;
    }

    pub fn has_stopped(&self) -> bool {
        self.paths.iter().all(Result::is_err)
    }

    pub fn has_written_since(&self, time: Time) -> bool {
        self.last_write.is_some_and(|last| last >= time)
    }

    pub fn has_been_steady_for(&self, time: Duration) -> bool {
        self.paths.iter().all(|path| {
            path.as_ref().is_ok_and(|path| path.stage == Stage::Live && path.since + time < now())
        })
    }

    fn drop_path(&mut self, index: usize) {
        note(format_args!("host {} gives up path {index}", self.index));
        self.paths[index] = Err(now() + between(ms(10)..ms(300)));
        for (is_write, path) in self.users.iter_mut().filter_map(|user| user.request.as_mut()) {
            if path.take_if(|path| *path == index).is_some() {
                census::record_if(*is_write, HostEvent::WriteSentElsewhere);
            }
        }
    }

    fn poll_path(&mut self, index: usize) -> Result<(), Broken> {
        let nqn = format!("nqn.2014-08.org.example:{}", self.index);
        match &mut self.paths[index] {
            Err(retry) if self.is_wanted && now() >= *retry => {
                self.paths[index] = Ok(Path::connect(&nqn, self.places[index])?)
            }
            Err(_) => {}
            Ok(path) if path.stage == Stage::Closed => return Err(Broken),
            Ok(path) => {
                self.has_been_admitted |= path.stage != Stage::Connecting;
                if !self.is_wanted
                    && path.stage == Stage::Live
                    && self.users.iter().all(|user| user.request.is_none())
                {
                    path.shut_down();
                }
                match path.poll()? {
                    Some(News::Completed(outcome)) => self.complete(index, outcome),
                    Some(News::Refused) => {
                        assert!(self.index != 0, "the host that has the claim is refused");
                        census::record(HostEvent::RivalRefused);
                        return Err(Broken);
                    }
                    None => {}
                }
            }
        }
        Ok(())
    }

    fn complete(&mut self, path: usize, outcome: Outcome) {
        let number = usize::from(outcome.id & 0xFFF);
        let user = &mut self.users[number];
        let (is_write, _) = user.request.unwrap();
        match outcome.status {
            0 if is_write => {
                (user.acknowledged, user.request, self.last_write) = (user.count, None, Some(now()))
            }
            0 => {
                assert!(decode(&outcome.data) >= user.acknowledged, "a read has missed a write");
                user.request = None;
            }
            status::TRANSIENT_TRANSPORT_ERROR => {
                census::record(HostEvent::WriteSentBack);
                self.send(number, path);
            }
            status::ANA_INACCESSIBLE => {
                census::record(HostEvent::TurnedAway);
                (user.request, self.current) = (Some((is_write, None)), path + 1);
            }
            other => panic!("a command has failed with {other:#x}"),
        }
    }

    fn send(&mut self, number: usize, path: usize) {
        let (user, block) =
            (&mut self.users[number], (self.index * BLOCKS_PER_HOST + number) as u64);
        let (is_write, place) = user.request.as_mut().unwrap();
        let command = match is_write {
            true => Command::write(block, &encode(user.count), BLOCK_BYTES),
            false => Command::read(block, BLOCK_BYTES, BLOCK_BYTES),
        };
        (*place, user.uses) = (Some(path), user.uses.wrapping_add(1));
        self.paths[path].as_mut().ok().unwrap().submit(&command, user.uses << 12 | number as u16);
    }

    fn pick_path(&mut self) -> Option<usize> {
        let start = if self.policy == Policy::Spreads {
            fastrand::usize(..self.paths.len())
        } else {
            self.current
        };
        let is_live =
            |&index: &usize| self.paths[index].as_ref().is_ok_and(|path| path.stage == Stage::Live);
        self.current =
            (0..self.paths.len()).map(|step| (start + step) % self.paths.len()).find(is_live)?;
        Some(self.current)
    }

    /// What it had under way may land or not, but never over what it writes next.
    fn reboot(&mut self) {
        let has_write = |user: &User| matches!(user.request, Some((true, Some(_))));
        census::record_if(self.users.iter().any(has_write), HostEvent::RebootedWithWrite);
        self.users.iter_mut().for_each(|user| user.request = None);
        (0..self.paths.len()).for_each(|index| self.drop_path(index));
        self.booted = now();
    }
}

impl Actor for Host {
    fn step(&mut self) {
        let machine = Process::Initiator(self.index);
        if machine.was_killed_since(self.booted) {
            self.reboot();
        }
        if !machine.may_start() {
            return;
        }
        for index in 0..self.paths.len() {
            if self.poll_path(index).is_err() {
                self.drop_path(index);
            }
        }
        for number in 0..BLOCKS_PER_HOST {
            let user = &mut self.users[number];
            if user.request.is_none() && self.is_wanted && one_in(8) {
                let is_write = !one_in(3);
                (user.count, user.request) =
                    (user.count + u64::from(is_write), Some((is_write, None)));
            }
            if let Some((_, None)) = user.request
                && let Some(path) = self.pick_path()
            {
                self.send(number, path);
            }
        }
    }
}
