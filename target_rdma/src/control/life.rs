//! A connection's life, from one state to the next. Whatever ends it, the steps are the same: its
//! queues are fenced, its regions are released, and only then may a successor write.

use zcstore_control::ConnectionTables;
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{Cause, Fault, Role, Text, shown_name};
use zcstore_worker::{TaskEvent, TaskId};

use super::connection::{
    Closing, Connection, ConnectionKey, Event, Open, Outcome, Stage, State, blame, explain,
};
use super::{Message, Target};
use crate::admission;
use crate::queue::{Order, Report};

impl Target {
    /// Applies the events that connections have been sent, and those that follow from them.
    pub(super) fn settle(&mut self) {
        self.settle_connections();
        while self.answer_controller() {
            self.settle_connections();
        }
    }

    fn settle_connections(&mut self) {
        while let Some((key, event)) = self.events.pop_front() {
            // An event may have crossed the end of its connection.
            if let Some((mut connection, state)) = self.connections.remove(&key) {
                match self.transition(&mut connection, state, event) {
                    State::Closing(Closing {
                        stage: Stage::Releasing,
                        has_job: false,
                        is_closed,
                        ..
                    }) => self.forget(connection, is_closed),
                    state => _ = self.connections.insert(key, (connection, state)),
                }
            }
        }
    }

    fn transition(&mut self, connection: &mut Connection, state: State, event: Event) -> State {
        if let Event::Task(task, news) = &event {
            self.volume_mut(connection.volume()).stalls.on_task_event(*task, news);
            self.follow_hold(connection, *task, news);
        }
        match (state, event) {
            (state, Event::Hold(id)) => {
                connection.unheld = state.tasks().collect();
                state.tasks().for_each(|task| self.workers.order(task, Order::Hold(id)));
                self.report_if_held(connection);
                state
            }
            (state, Event::Resume) => {
                connection.unheld.clear();
                state.tasks().for_each(|task| self.workers.order(task, Order::Resume));
                state
            }
            (state, Event::Call(Call::Close)) => {
                self.fence(connection, Closing { is_closed: true, ..state.into() })
            }
            (state, Event::LinkLost) => self.fence(connection, state.into()),
            (state, Event::End(fault)) => {
                self.report_end(connection, &state, fault);
                self.fence(connection, state.into())
            }

            (State::Closing(closing), event) => self.go_on_closing(connection, closing, event),
            (State::Open(mut open), event) => match self.go_on_open(connection, &mut open, event) {
                Ok(()) => State::Open(open),
                Err(fault) => {
                    // A queue knows only that its volume has failed, and not why.
                    let cause = self.volumes[&connection.volume()].unavailability();
                    self.fail(connection, State::Open(open), cause.unwrap_or(fault))
                }
            },

            (State::Attaching(applicant), Event::JobDone(Outcome::Attached(Ok(attached)))) => {
                self.apply(connection, applicant);
                State::Applying(attached.0, attached.1)
            }
            (State::Attaching(_), Event::JobDone(Outcome::Attached(Err(error)))) => {
                self.turn_away(connection, Closing::with(None), &blame(error))
            }
            (
                State::Applying(attachment, invitation),
                Event::Admitted { admission, has_lasting_claim },
            ) => {
                // Storing its claim may have brought trouble to light.
                let trouble = self.volumes[&connection.volume()].unavailability();
                if let Some(fault) = trouble.filter(|_| connection.presence.is_some()) {
                    let state = State::Applying(attachment, invitation);
                    return self.fail(connection, state, fault);
                }
                self.admit(connection, invitation, admission, has_lasting_claim);
                State::Open(Open {
                    attachment,
                    tables: ConnectionTables::default(),
                    call: None,
                    command: None,
                })
            }
            (state @ State::Applying(..), Event::Refused(fault)) => {
                self.turn_away(connection, state.into(), &fault)
            }
            (state, Event::Call(_)) => {
                self.fail(connection, state, Fault::out_of_turn(Role::Relay))
            }
            // It is for an earlier connection that had the same id.
            (state, _) => state,
        }
    }

    /// Each writer's queue stops just before the volume, so a hold never waits for a peer.
    fn follow_hold(&mut self, connection: &mut Connection, task: TaskId, news: &TaskEvent<Report>) {
        let is_idle = match news {
            TaskEvent::Report(Report::Held(id)) => {
                *id == self.volumes[&connection.volume()].latest_hold
            }
            news => matches!(news, TaskEvent::Gone),
        };
        if is_idle && connection.unheld.remove(&task) {
            self.report_if_held(connection);
        }
    }

    fn report_if_held(&mut self, connection: &Connection) {
        if connection.unheld.is_empty() {
            self.tell_admissions(connection.volume(), admission::Event::Held(connection.key));
        }
    }

    fn turn_away(&mut self, connection: &Connection, closing: Closing, fault: &Fault) -> State {
        self.meters.events().note_refusal(fault.cause());
        self.report_failure(connection.key, connection, fault);
        self.fence(connection, closing)
    }

    /// Ends a connection that its relay will close.
    fn fail(&mut self, connection: &Connection, state: State, fault: Fault) -> State {
        self.report_end(connection, &state, fault);
        let closing = Closing::from(state);
        if closing.tables.has_queues() {
            State::Closing(closing)
        } else {
            self.fence(connection, closing)
        }
    }

    fn report_end(&mut self, connection: &Connection, state: &State, fault: Fault) {
        if let (Cause::Evicted, Some(presence)) = (fault.cause(), &connection.presence) {
            log::warn!("{connection}: evicted");
            presence.note_eviction();
        }
        let fault = match state {
            State::Closing(_) => return,
            // Its controller has become active, and goes on with another connection.
            _ if connection.is_standby() && fault.cause() == Cause::Superseded => return,
            // Its epoch may be on record, and the next target would then refuse its client for good.
            State::Applying(..) if fault.cause().is_passed_on() => {
                Fault::new(fault.role, Cause::Disconnected, fault.reason.as_str())
            }
            _ => fault,
        };
        self.report_failure(connection.key, connection, &fault);
    }

    pub(super) fn report_failure(
        &mut self,
        key: ConnectionKey,
        name: impl std::fmt::Display,
        fault: &Fault,
    ) {
        let reason = match fault.role {
            Role::Target => fault.reason.clone(),
            _ => Text::of(format_args!("reports that {}", explain(fault, "its peer"))),
        };
        // The relay just goes on over another fabric, or says that it has none.
        if fault.cause() != Cause::OtherFabric {
            self.refusals.warn(self.now, format_args!("{name} failed: the target {reason}"));
        }
        self.answer(key, Answer::Failed(reason, fault.cause()));
    }

    /// Has a connection start nothing more.
    fn fence(&mut self, connection: &Connection, mut closing: Closing) -> State {
        if closing.stage == Stage::Failed {
            closing.stage = Stage::Fencing;
            closing.tables.tasks().for_each(|task| self.workers.order(task, Order::Fence));
            self.tell_admissions(connection.volume(), admission::Event::Fenced(connection.key));
        }
        self.release_if_fenced(connection, closing)
    }

    fn go_on_closing(
        &mut self,
        connection: &Connection,
        mut closing: Closing,
        event: Event,
    ) -> State {
        match event {
            Event::JobDone(Outcome::Released) => closing.has_job = false,
            Event::JobDone(unwanted) => self.release(connection, unwanted),
            Event::Task(task, TaskEvent::Gone) => closing.tables.remove_queue(task),
            // It has crossed the news of the end.
            _ => {}
        }
        self.release_if_fenced(connection, closing)
    }

    fn release_if_fenced(&mut self, connection: &Connection, mut closing: Closing) -> State {
        if closing.stage == Stage::Fencing && !closing.tables.has_queues() && !closing.has_job {
            (closing.stage, closing.has_job) = (Stage::Releasing, true);
            self.release(
                connection,
                (std::mem::take(&mut closing.tables), closing.attachment.take()),
            );
        }
        State::Closing(closing)
    }

    /// Nothing of the connection is left.
    fn forget(&mut self, connection: Connection, is_closed: bool) {
        let (key, id, is_on_record) = (
            connection.key,
            connection.volume(),
            connection.is_writer() || connection.is_standby(),
        );
        let has_successor = connection.is_standby() && self.connections_of(key.0).next().is_some();
        if connection.was_admitted && connection.presence.is_some() && !has_successor {
            let (name, age) = (shown_name(&connection.grant.name), self.now - connection.since);
            log::info!("{connection}: closed volume '{name}' after {age:.1?}");
        }
        if connection.has_served && self.settings.once {
            self.shutdown.request();
        }
        // It stops counting as a connection before anybody can learn that it has gone.
        drop(connection);
        if let Some(relay) = self.links.get_mut(key.0) {
            relay.connections -= 1;
        }
        let volume = self.volume_mut(id);
        volume.connections.remove(&key);
        match (is_closed, is_on_record) {
            (true, true) => volume.closed.push(key),
            (true, false) => self.answer(key, Answer::Closed),
            (false, _) => {}
        }
        self.tell_admissions(id, admission::Event::Gone(key, self.date()));
    }

    pub(super) fn start_job(
        &self,
        connection: &Connection,
        job: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        let key = connection.key;
        self.background.run(connection.initiator.job_group, move || Message::JobDone(key, job()));
    }

    /// Drops `held` in the background.
    pub(super) fn release(&self, connection: &Connection, held: impl Send + 'static) {
        self.start_job(connection, || {
            drop(held);
            Outcome::Released
        });
    }
}
