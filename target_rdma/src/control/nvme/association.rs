//! A controller's life: from its volume being open, through its admin commands, to its end.

use zcstore_control::{Charge, Footprint};
use zcstore_nvme::{Controller, Need, Subject, Usage};
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{Cause, Fault, Notice, Role, Text};
use zcstore_transport::Error;

use super::HostOrigin;
use super::activation::{Io, Phase};
use crate::admission;
use crate::control::connection::{ConnectionKey, Event, Initiator, blame, explain};
use crate::control::relay_link::LinkId;
use crate::control::{Source, Target};

/// A controller, and what it holds at this target.
pub struct Association {
    pub origin: HostOrigin,
    pub controller: Controller,
    id: u16,
    /// Unless it is for discovery.
    pub io: Option<Io>,
    /// When its host asked for the list of subsystems, while that is being made.
    pub listing_since: Option<std::time::Instant>,
    _charge: Charge,
}

impl Target {
    /// Makes a controller of an admin queue.
    pub(super) fn associate(
        &mut self,
        id: LinkId,
        subject: Subject,
        io: Option<Io>,
    ) -> Result<(), Fault> {
        let Some(caller) = self.nvme.greetings.get(&id).and_then(|greeting| greeting.opener())
        else {
            return Ok(());
        };
        caller.origin.check(&self.catalog)?;
        if self.nvme.by_controller.contains_key(&caller.controller) {
            return Err(Fault::new(
                Role::Target,
                Cause::Shortage,
                "has just given this controller's id to another",
            ));
        }
        // Whoever merely knows a host's name must not use up its tenant's share.
        let HostOrigin { entry, is_unproved, .. } = &caller.origin;
        let holder = match is_unproved {
            true => "open discovery".into(),
            false => Initiator::holder_of(&Text::of(&entry.tenant)),
        };
        let _charge =
            self.fair_share.charge(&holder, Footprint::peer(), self.catalog.tenant_count())?;
        let Some((exchange, caller)) = self.take_caller(id) else { return Ok(()) };
        let (origin, number) = (caller.origin, caller.controller);
        let controller = Controller::new(
            exchange,
            caller.connect,
            (number, origin.fabric),
            subject,
            caller.chap,
            self.now,
        );
        self.reactor.watch(Source::Nvme(id), controller.event());
        self.nvme.by_controller.insert(number, id);
        let association =
            Association { origin, controller, id: number, io, listing_since: None, _charge };
        self.nvme.associations.insert(id, association);
        Ok(())
    }

    /// Acts on one admin command, so that no host keeps the others waiting.
    pub(super) fn attend(&mut self, id: LinkId) {
        let Some(Association { controller, io, listing_since, .. }) =
            self.nvme.associations.get_mut(&id)
        else {
            return;
        };
        let usage = || {
            let connection = io.as_ref().and_then(|io| self.connections.get(&io.key));
            connection.map_or(Usage::default(), |(connection, _)| {
                let done =
                    connection.grant.meter(&connection.initiator.tenant, &self.meters).activity();
                Usage {
                    reads: done.reads,
                    read_bytes: done.read_bytes,
                    writes: done.writes,
                    written_bytes: done.written_bytes,
                }
            })
        };
        let need = match controller.poll(self.now, usage) {
            Ok(need) => need,
            Err(Error::Closed) => return self.end_association(id, None),
            Err(error) => return self.end_association(id, Some(blame(error))),
        };
        self.reactor.set_deadline(Source::Nvme(id), controller.deadline());
        if need.is_some() {
            self.reactor.revisit(Source::Nvme(id));
        }
        match need {
            Some(Need::Listing) => *listing_since = Some(self.now),
            Some(Need::Reset | Need::Shutdown) => self.stop_io(id, need == Some(Need::Shutdown)),
            Some(Need::Poll) | None => {}
        }
        self.go_on_listing(id);
    }

    /// Closes a controller's connections. It has stopped once they have answered.
    fn stop_io(&mut self, id: LinkId, is_shutdown: bool) {
        self.drop_waiting_queues(id);
        let connections =
            self.connections_of(id).map(|(connection, _)| (connection.key, connection.volume()));
        let connections = Vec::from_iter(connections);
        for &(key, volume) in connections.iter().rev() {
            if is_shutdown {
                self.tell_admissions(volume, admission::Event::ShutDown(key));
            }
            self.events.push_back((key, Event::Call(Call::Close)));
        }
        let Some(association) = self.nvme.associations.get_mut(&id) else { return };
        match &mut association.io {
            Some(io) if !connections.is_empty() => io.phase = Phase::Stopping(connections.len()),
            _ => association.controller.note_stopped(),
        }
    }

    pub(super) fn on_controller_answer(&mut self, key: ConnectionKey, answer: Answer) {
        let Some(Association { controller, io: Some(io), .. }) =
            self.nvme.associations.get_mut(&key.0)
        else {
            return;
        };
        self.reactor.revisit(Source::Nvme(key.0));
        match (answer, &mut io.phase) {
            (Answer::Closed, Phase::Stopping(open)) => {
                *open = open.saturating_sub(1);
                if *open == 0 {
                    controller.note_stopped();
                }
            }
            (_, Phase::Stopping(_)) => {}
            (Answer::Notice(Notice::Grown(_)), _) => controller.note_change(),
            (Answer::Opened { .. }, _) => self.on_activated(key),
            (Answer::Failed(_, cause), Phase::Activating { .. }) if key != io.key => {
                self.on_not_activated(key.0, cause)
            }
            (Answer::QueueOpened { .. }, _) => {
                io.phase = Phase::Active { is_calling: false };
                self.serve_waiting_queues(key.0);
            }
            // The reason has been logged.
            (Answer::Failed(..) | Answer::Refused(_), _) => self.end_association(key.0, None),
            _ => {}
        }
    }

    /// Hangs up on a controller's queues, and fences it. There is no fault if its host has hung up.
    pub(super) fn end_association(&mut self, id: LinkId, fault: Option<Fault>) {
        self.drop_waiting_queues(id);
        let Some(Association { origin, controller, id: number, .. }) =
            self.nvme.associations.remove(&id)
        else {
            return;
        };
        self.nvme.by_controller.remove(&number);
        self.reactor.forget(Source::Nvme(id), controller.event());
        if let Some(fault) = fault {
            self.refusals
                .warn(self.now, format_args!("{origin}: dropped: {}", explain(&fault, "it")));
        }
        self.lose_link(id);
    }
}
