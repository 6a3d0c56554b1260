//! A controller's admin queue: its properties, its keep-alive timer and its admin commands.

mod events;
mod features;
mod identify;
mod logs;

use std::time::{Duration, Instant};

use zcstore_os::Event;
use zcstore_protocol::control::VolumeId;
use zcstore_protocol::{Capacity, Geometry};
use zcstore_transport::{Error, Result};

use self::events::{Events, Notice};
use self::features::Features;
pub use self::logs::{DiscoveryEntry, Usage};
use crate::auth::Chap;
use crate::capsule::Response;
use crate::command::{
    AUTHENTICATION_RECEIVE, AUTHENTICATION_SEND, Command, PROPERTY_GET, PROPERTY_SET,
};
use crate::connect::Connect;
use crate::exchange::Exchange;
use crate::io::translate::Blocks;
use crate::status::Status;
use crate::wire::{Fabric, MAX_ENTRIES};

const GET_LOG_PAGE: u8 = 0x02;
const IDENTIFY: u8 = 0x06;
const ABORT: u8 = 0x08;
const SET_FEATURES: u8 = 0x09;
const GET_FEATURES: u8 = 0x0A;
const EVENT_REQUEST: u8 = 0x0C;
const KEEP_ALIVE: u8 = 0x18;

/// NVMe 1.4.
const VERSION: u32 = 0x0001_0400;

/// The offsets of the properties.
const CAPABILITIES: u32 = 0x00;
const VERSION_PROPERTY: u32 = 0x08;
const CONFIGURATION: u32 = 0x14;
const STATUS: u32 = 0x1C;

/// The fields of the configuration.
const ENABLE: u32 = 1;
const SHUTDOWN: u32 = 0b11 << 14;

/// How long a controller without a keep-alive timer may be silent if it is for discovery or is disabled.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
const SHORTEST_KEEP_ALIVE: Duration = Duration::from_secs(1);

/// A subsystem's only namespace.
#[derive(Clone, Debug)]
pub struct Namespace {
    /// Its volume's.
    pub id: VolumeId,
    /// As this host may use it.
    pub geometry: Geometry,
    /// Its size now.
    pub capacity: Capacity,
}

impl Namespace {
    pub(crate) fn blocks(&self) -> Blocks {
        Blocks { geometry: self.geometry, capacity: self.capacity.clone() }
    }
}

/// What a controller is for.
pub enum Subject {
    /// The list of the host's subsystems.
    Discovery,
    /// A volume, through up to this many I/O queues.
    Volume(Namespace, u16),
}

/// What a controller needs of its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Another poll.
    Poll,
    /// A call of [`Controller::list`].
    Listing,
    /// The end of its I/O, and then [`Controller::note_stopped`]. The host may come back.
    Reset,
    /// The same, and the host has finished with this path.
    Shutdown,
}

/// How far a controller has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    New,
    Ready,
    Stopping,
    Stopped,
}

/// One host's way to one subsystem.
pub struct Controller {
    exchange: Exchange,
    connect: Connect,
    id: u16,
    fabric: Fabric,
    subject: Subject,
    chap: Option<Chap>,
    phase: Phase,
    configuration: u32,
    features: Features,
    events: Events,
    is_optimized: bool,
    listing: logs::Listing,
    heard: Instant,
}

impl Controller {
    /// One whose admin queue has been authenticated. With `chap`, the host can do that again.
    pub fn new(
        exchange: Exchange,
        connect: Connect,
        (id, fabric): (u16, Fabric),
        subject: Subject,
        chap: Option<Chap>,
        now: Instant,
    ) -> Self {
        let (is_optimized, queues) = match &subject {
            // A host that only reads may use all its paths at once.
            Subject::Volume(namespace, queues) => (namespace.geometry.read_only, *queues),
            Subject::Discovery => (false, 0),
        };
        Self {
            features: Features::new(connect.keep_alive, queues),
            exchange,
            connect,
            id,
            fabric,
            subject,
            chap,
            phase: Phase::New,
            configuration: 0,
            events: Events::default(),
            is_optimized,
            listing: logs::Listing::default(),
            heard: now,
        }
    }

    /// Its namespace, if an I/O queue with this Connect command is one of its own.
    pub fn namespace_for(&self, connect: &Connect) -> Option<&Namespace> {
        let Subject::Volume(namespace, _) = &self.subject else { return None };
        let is_same =
            (&connect.host, &connect.subsystem) == (&self.connect.host, &self.connect.subsystem);
        (is_same && self.phase == Phase::Ready && connect.queue <= self.features.queues)
            .then_some(namespace)
    }

    /// Answers the commands that have come, until it needs something. An error ends the controller.
    pub fn poll(&mut self, now: Instant, usage: impl Fn() -> Usage) -> Result<Option<Need>> {
        let is_busy = self.exchange.drive()?;
        if let Some((request, response)) = self.events.next(self.features.events) {
            self.exchange.respond(request, response);
            return Ok(Some(Need::Poll));
        }
        let Some(capsule) = self.exchange.receive()? else {
            return match self.deadline().filter(|&deadline| now >= deadline && !is_busy) {
                Some(deadline) => Err(Error::TimedOut(format!(
                    "sent no keep-alive for {:?}",
                    deadline - self.heard
                ))),
                None => Ok(is_busy.then_some(Need::Poll)),
            };
        };
        self.heard = now;
        let (command, before) = (capsule.command, self.phase);
        if let (Some(AUTHENTICATION_SEND | AUTHENTICATION_RECEIVE), Some(chap)) =
            (command.fabrics_type(), &mut self.chap)
        {
            return chap.answer(capsule, &mut self.exchange).map(|()| Some(Need::Poll));
        }
        let response = match (command.fabrics_type(), command.opcode) {
            (Some(PROPERTY_GET), _) => self.property(&command).map(Response::result),
            (Some(PROPERTY_SET), _) => self.configure(&command).map(|()| Response::result(0)),
            (Some(_), _) => Err(Status::OUT_OF_SEQUENCE),
            (None, KEEP_ALIVE) => Ok(Response::result(0)),
            _ if self.phase != Phase::Ready => Err(Status::OUT_OF_SEQUENCE),
            (None, EVENT_REQUEST) if self.events.has_room() => {
                self.events.hold(capsule);
                return Ok(Some(Need::Poll));
            }
            (None, EVENT_REQUEST) => Err(Status::EVENT_LIMIT_EXCEEDED),
            (None, GET_LOG_PAGE) if self.needs_listing(&command, now) => {
                self.listing.request = Some(capsule);
                return Ok(Some(Need::Listing));
            }
            (None, GET_LOG_PAGE) => self.log_page(&command, usage).map(Response::data),
            (None, IDENTIFY) => self.identify(&command).map(Response::data),
            (None, GET_FEATURES) => self.features.get(&command).map(Response::result),
            (None, SET_FEATURES) => self.features.set(&command).map(Response::result),
            // It says that the command has not been aborted, which is always allowed.
            (None, ABORT) => Ok(Response::result(1)),
            (None, _) => Err(Status::INVALID_OPCODE),
        };
        self.exchange.respond(capsule, response.unwrap_or_else(Response::from));
        Ok(Some(match self.phase {
            Phase::Stopping if before != Phase::Stopping && self.is_shutting_down() => {
                Need::Shutdown
            }
            Phase::Stopping if before != Phase::Stopping => Need::Reset,
            _ => Need::Poll,
        }))
    }

    /// When it ends unless its host has spoken.
    pub fn deadline(&self) -> Option<Instant> {
        let is_in_use = matches!(self.subject, Subject::Volume(..)) && self.phase == Phase::Ready;
        match self.features.keep_alive {
            Duration::ZERO if is_in_use => None,
            // A host that is shutting down sends no keep-alive, and may wait for a slow flush.
            limit if !limit.is_zero() && self.phase != Phase::Stopping => {
                Some(self.heard + limit.max(SHORTEST_KEEP_ALIVE))
            }
            _ => Some(self.heard + IDLE_LIMIT),
        }
    }

    /// Signals when it should be polled. Without one, it has to be polled all the time.
    pub fn event(&self) -> Option<Event<'_>> {
        self.exchange.event()
    }

    /// Nothing of its I/O can land any more.
    pub fn note_stopped(&mut self) {
        self.phase = Phase::Stopped;
    }

    /// It has become its host's active controller.
    pub fn note_active(&mut self) {
        self.is_optimized = true;
        self.events.raise(Notice::Path);
    }

    /// Its namespace has grown, or the list of subsystems may have changed.
    pub fn note_change(&mut self) {
        self.listing.taken = None;
        self.events.raise(match self.subject {
            Subject::Discovery => Notice::List,
            Subject::Volume(..) => Notice::Namespace,
        });
    }

    fn is_shutting_down(&self) -> bool {
        self.configuration & SHUTDOWN != 0
    }

    fn property(&self, command: &Command) -> std::result::Result<u64, Status> {
        const CONTIGUOUS_QUEUES: u64 = 1 << 16;
        /// In halves of a second.
        const TIMEOUT: u64 = 60 << 24;
        const NVM_COMMAND_SET: u64 = 1 << 37;
        let is_ready = self.configuration & ENABLE != 0 || self.phase == Phase::Stopping;
        let shutdown = match self.phase {
            Phase::Stopping if self.is_shutting_down() => 0b01,
            Phase::Stopped if self.is_shutting_down() => 0b10,
            _ => 0,
        };
        match (command.dword(11), command.dword(10) & 0b111) {
            (CAPABILITIES, 1) => {
                Ok(u64::from(MAX_ENTRIES - 1) | CONTIGUOUS_QUEUES | TIMEOUT | NVM_COMMAND_SET)
            }
            (VERSION_PROPERTY, 0) => Ok(VERSION.into()),
            (CONFIGURATION, 0) => Ok(self.configuration.into()),
            (STATUS, 0) => Ok(u64::from(is_ready) | shutdown << 2),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    /// A controller that has stopped is not enabled again. Its host connects anew.
    fn configure(&mut self, command: &Command) -> std::result::Result<(), Status> {
        if (command.dword(11), command.dword(10) & 0b111) != (CONFIGURATION, 0) {
            return Err(Status::INVALID_FIELD);
        }
        let next = command.dword(12);
        let is_running = next & (ENABLE | SHUTDOWN) == ENABLE;
        self.phase = match self.phase {
            Phase::New | Phase::Ready if is_running => Phase::Ready,
            Phase::New if next & SHUTDOWN == 0 => Phase::New,
            Phase::New | Phase::Ready => Phase::Stopping,
            _ if is_running => return Err(Status::OUT_OF_SEQUENCE),
            phase => phase,
        };
        self.configuration = next;
        Ok(())
    }
}
