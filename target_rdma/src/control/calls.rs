//! The calls on an open connection. Each takes it from `Ready` through a few states, and back.

use zcstore_control::{Footprint, Region};
use zcstore_metrics::Recorder;
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{Cause, Fault, Role, Summary, Text};

use super::Target;
use super::state::{Connection, ConnectionKey, Initiator, Message, Outcome, State};

use crate::queue::{Order, QueueSpec};

impl Target {
    pub(super) fn on_call(&mut self, key: ConnectionKey, call: Call) {
        match (call, self.connections.get(&key).map(|it| &it.state)) {
            (Call::Close, _) => self.close(key),
            (Call::Locate { tenant, volume, access }, _) => {
                let link_key = self.links.get(&key.0).and_then(|it| it.origin.key);
                let grant = self.catalog.grant(&tenant, &volume, access, link_key);
                self.answer(
                    key,
                    Answer::Located(grant.map(|it| self.volumes[&it.served.key].location())),
                );
            }
            (call, None) => {
                if let Err(fault) = self.open(key, call) {
                    self.meters.events().note_refusal(fault.cause());
                    self.report_failure(key, &fault);
                }
            }
            (call, Some(State::Ready)) => {
                let has_descriptors = matches!(call, Call::Lend { .. } | Call::OpenQueue { .. });
                match self.start_call(key, call) {
                    Err(fault) if has_descriptors && fault.is_refusal() => {
                        self.discard_call(key, fault)
                    }
                    Err(fault) => self.refuse(key, fault),
                    Ok(()) => {}
                }
                self.advance(key);
            }
            // If it has ended, the call has crossed the news of that.
            (_, Some(_)) => self.fail(key, &Fault::out_of_turn(Role::Relay)),
        }
    }

    fn start_call(&mut self, key: ConnectionKey, call: Call) -> Result<(), Fault> {
        let Some(connection @ Connection { attachment: Some(attachment), .. }) =
            self.connections.get(&key)
        else {
            return Ok(());
        };
        let Connection { initiator, grant, transport, tables, .. } = connection;
        let charge = |cost| {
            self.check_quota(initiator, cost)?;
            self.fair_share.charge(&initiator.holder, cost, self.catalog.tenant_count())
        };
        let attachment = attachment.clone();
        match call {
            Call::Summarize(index) => {
                self.answer(key, Answer::Summary(self.summarize(&initiator.tenant, index)))
            }
            Call::Map { offset, length } => self.start_map(key, offset, length)?,
            Call::Lend { bytes, handle } => {
                tables.check_region(bytes, Role::Relay)?;
                let charge = charge(Footprint::region(bytes, Role::Target, *transport))?;
                self.enter(key, State::Importing);
                self.start_job(key, move || {
                    let handle = attachment.import_region(bytes, &handle);
                    Outcome::Imported(handle.map(|handle| Region { bytes, handle, charge }))
                });
            }
            Call::Reclaim(id) => {
                let removal = tables.plan_removal(id, Role::Relay)?;
                if let Some(Connection { state, tables, .. }) = self.connections.get_mut(&key) {
                    tables.broadcast(&removal, |task, it| {
                        self.workers.order(task, Order::ChangeRegion(it))
                    });
                    *state = State::RemovingRegion(id);
                }
            }
            Call::OpenQueue { depth, address } => {
                let observer =
                    || Fault::new(Role::Relay, Cause::Protocol, "opened a queue for an observer");
                let presence = connection.presence.as_ref().ok_or_else(observer)?;
                tables.check_queue(Role::Relay)?;
                let spec = QueueSpec {
                    volume: grant.served.volume.clone(),
                    attachment,
                    depth,
                    relay_address: address,
                    bounds: connection.bounds.clone(),
                    regions: tables.all_regions(),
                    recorder: Recorder::new(presence, depth, self.now),
                    gate: None,
                    is_held: false,
                    open_timeout: self.settings.control_timeout,
                };
                let charge = charge(Footprint::queue(depth, spec.staging_bytes(), *transport))?;
                self.enter(key, State::Planning);
                self.start_job(key, || Outcome::Planned(spec.plan().map(|it| (it.into(), charge))));
            }
            Call::CloseQueue(id) => {
                let task = tables.task(id, Role::Relay)?;
                self.workers.order(task, Order::Fence);
                self.enter(key, State::DroppingQueue(task, Answer::QueueClosed.into()));
            }
            _ => return Err(Fault::out_of_turn(Role::Relay)),
        }
        Ok(())
    }

    pub(super) fn check_quota(
        &self,
        Initiator { tenant, holder, .. }: &Initiator,
        cost: Footprint,
    ) -> Result<(), Fault> {
        let quota = self.catalog.tenant(tenant).map(|it| it.quota).unwrap_or_default();
        quota.check(holder, self.fair_share.holdings(holder), cost.holdings())
    }

    /// One of a tenant's volumes, by number.
    fn summarize(&self, tenant: &Text, index: u32) -> Option<Summary> {
        let grant = self.catalog.tenant(tenant)?.grants.get(index as usize)?;
        let volume = &self.volumes[&grant.served.key];
        Some(Summary {
            tenant: tenant.clone(),
            volume: Text::of(&grant.name),
            geometry: grant.geometry(),
            is_durable: grant.served.volume.identity().lineage.is_durable,
            activity: self.meters.meter(tenant.as_str(), &grant.name).activity(),
            has_writer: volume.claims.has_writer(),
            location: volume.location(),
            problem: volume.problem().map(|it| it.why.into()),
            claim: None,
        })
    }

    fn enter(&mut self, key: ConnectionKey, state: State) {
        if let Some(connection) = self.connections.get_mut(&key) {
            connection.state = state;
        }
    }

    fn discard_call(&mut self, key: ConnectionKey, fault: Fault) {
        let Some(Connection { state, attachment: Some(attachment), .. }) =
            self.connections.get_mut(&key)
        else {
            return;
        };
        let attachment = attachment.clone();
        *state = State::Refusing;
        self.start_job(key, move || {
            attachment.discard_call();
            Outcome::Discarded(fault)
        });
    }

    pub(super) fn finish_call(&mut self, key: ConnectionKey, answer: Answer) {
        self.enter(key, State::Ready);
        self.answer(key, answer);
    }

    pub(super) fn start_job(
        &mut self,
        key: ConnectionKey,
        job: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        if let Some(connection) = self.connections.get_mut(&key) {
            connection.has_job = true;
            self.background
                .run(connection.initiator.job_group, move || Message::JobDone(key, job()));
        }
    }

    /// Drops `held` in the background.
    pub(super) fn release(&mut self, key: ConnectionKey, held: impl Send + 'static) {
        self.start_job(key, || {
            drop(held);
            Outcome::Released
        });
    }
}
