//! What the links to the target bring, and what is sent on them.

use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{Fault, Role};

use super::Relay;
use super::state::{Source, UplinkId};
use crate::uplink::{LinkEvent, Rejection};

/// How much one link may bring before the other sources get their turn.
const EVENTS_PER_TURN: usize = 64;

impl Relay {
    pub(super) fn read_uplink(&mut self, via: UplinkId) -> Result<(), Rejection> {
        for _ in 0..EVENTS_PER_TURN {
            let watch = (&mut self.reactor, Source::Uplink(via));
            let Some(uplink) = self.uplinks.get_mut(&via) else { return Ok(()) };
            let event = uplink.poll(&self.settings, watch, self.now);
            if !matches!(event, None | Some(LinkEvent::Keepalive | LinkEvent::Answer(..))) {
                self.record_link_state();
            }
            match event {
                None => return Ok(()),
                Some(LinkEvent::Keepalive) => {}
                Some(LinkEvent::Up(transport)) => {
                    self.must_review_waiting = true;
                    if self.unwelcomed.remove(&via.key) {
                        self.unannounced = Some(transport);
                    }
                    if self.uplinks[&via].is_relinked() {
                        self.meters.iter().for_each(|it| it.events().note_relink());
                    }
                }
                Some(LinkEvent::Answer(id, Answer::Located(answer))) => {
                    self.on_located(via, id, answer)
                }
                Some(LinkEvent::Answer(id, answer)) if self.uplink_of(id) == Some(via) => {
                    self.on_answer(id, answer)
                }
                // It crossed the end of its connection.
                Some(LinkEvent::Answer(..)) => {}
                Some(LinkEvent::Leaving) => {
                    let why = Fault::shutting_down(Role::Target);
                    self.must_review_waiting = true;
                    self.for_connections(Some(via), |relay, id| {
                        let can_go_elsewhere = relay.targets.len() > 1
                            && relay
                                .connections
                                .get(&id)
                                .is_some_and(|it| !it.state.is_known_to_target());
                        if !can_go_elsewhere {
                            relay.drain(id, &why);
                        }
                    });
                }
                Some(LinkEvent::Rejected(it))
                    if self.unwelcomed.contains(&via.key)
                        && self.targets.len() == 1
                        && !self.retired_uplinks.contains(&via) =>
                {
                    return Err(it);
                }
                Some(LinkEvent::Rejected(rejection)) => {
                    self.must_review_waiting = true;
                    self.lose_link(via, &rejection.fault());
                }
                Some(LinkEvent::Down(fault)) => self.lose_link(via, &fault),
            }
        }
        self.reactor.revisit(Source::Uplink(via));
        Ok(())
    }

    pub(super) fn record_link_state(&self) {
        let mut needed = self.uplinks.iter().filter(|(id, _)| !self.retired_uplinks.contains(id));
        let is_linked = needed.all(|(_, it)| it.offer().is_some());
        self.meters.iter().for_each(|it| it.events().set_linked(is_linked, self.now));
    }

    /// No acknowledgement can come any more. The target fences what the link has left.
    fn lose_link(&mut self, via: UplinkId, fault: &Fault) {
        self.must_review_waiting = true;
        self.for_connections(Some(via), |relay, id| {
            if relay.connections.get(&id).is_some_and(|it| it.state.is_known_to_target()) {
                relay.abandon(id, fault);
            }
        });
    }

    pub(super) fn call_target(&mut self, id: ConnectionId, call: Call) {
        if let Some(via) = self.uplink_of(id) {
            self.call_on(via, id, call);
        }
    }

    pub(super) fn call_on(&mut self, via: UplinkId, id: ConnectionId, call: Call) {
        if let Some(uplink) = self.uplinks.get_mut(&via)
            && let Some(deadline) = uplink.call(id, call, self.now)
        {
            self.reactor.set_deadline(Source::Uplink(via), Some(deadline));
        }
    }
}
