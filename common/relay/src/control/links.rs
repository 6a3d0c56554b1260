//! What the links to the targets bring.

use zcstore_protocol::control::link::Answer;
use zcstore_protocol::control::{Fault, Role};

use super::{Relay, Source};
use crate::connection::{Ending, Event};
use crate::upstream::{LinkEvent, Rejection, UplinkId};

/// How much one link may bring before the other sources get their turn.
const EVENTS_PER_TURN: usize = 64;

impl Relay {
    pub(super) fn read_uplink(&mut self, via: UplinkId) -> Result<(), Rejection> {
        for _ in 0..EVENTS_PER_TURN {
            let event = self.shared.uplinks.poll(via, &mut self.reactor, self.shared.now);
            if !matches!(event, None | Some(LinkEvent::Keepalive | LinkEvent::Answer(..))) {
                self.on_links_changed();
            }
            let Some(event) = event else { return Ok(()) };
            self.on_link_event(via, event)?;
        }
        self.reactor.revisit(Source::Uplink(via));
        Ok(())
    }

    fn on_link_event(&mut self, via: UplinkId, event: LinkEvent) -> Result<(), Rejection> {
        let is_only_link = self.shared.uplinks.only(via.key) == Some(via);
        match event {
            LinkEvent::Keepalive => {}
            LinkEvent::Up { transport, is_relinked } => {
                if self.unwelcomed.remove(&via.key) {
                    self.unannounced = Some(transport);
                }
                if is_relinked && let Some(meters) = &self.shared.meters {
                    meters.events().note_relink();
                }
            }
            LinkEvent::Answer(id, answer) => {
                if let Answer::Refused(fault) = &answer {
                    self.shared.count_refusal(fault);
                }
                self.deliver(id, Event::Target(via, answer));
            }
            LinkEvent::Leaving => self.broadcast(|connection, shared| {
                let is_affected = match connection.uplink() {
                    Some(uplink) => uplink == via,
                    // No target has it yet, and it has nowhere else to go.
                    None => is_only_link && shared.tenants[&connection.core.tenant].key == via.key,
                };
                is_affected.then(|| Event::End(Ending::Drain(Fault::shutting_down(Role::Target))))
            }),
            LinkEvent::Rejected(rejection) => {
                // One tenant's key that the target lacks must not keep the relay from serving others.
                if is_only_link
                    && self.unwelcomed.remove(&via.key)
                    && self.unwelcomed.is_empty()
                    && self.unannounced.is_none()
                {
                    return Err(rejection);
                }
                self.lose_link(via, &rejection.fault());
            }
            LinkEvent::Down(fault) => self.lose_link(via, &fault),
        }
        Ok(())
    }

    /// No acknowledgement can come any more. The target fences what the link has left.
    fn lose_link(&mut self, via: UplinkId, fault: &Fault) {
        self.broadcast(|connection, _| {
            (connection.uplink() == Some(via)).then(|| Event::End(Ending::Abandon(fault.clone())))
        });
    }

    pub(super) fn on_links_changed(&mut self) {
        self.must_poll_waiting = true;
        if let Some(meters) = &self.shared.meters {
            meters.events().set_targets(self.shared.uplinks.states(), self.shared.now);
        }
    }
}
