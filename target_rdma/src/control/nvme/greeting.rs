//! A queue's way in: its Connect command, its authentication, and then its controller.
//!
//! Until a host has proved who it is, nothing is opened for it, and it learns nothing of any volume.

use std::sync::Arc;
use std::time::{Duration, Instant};

use zcstore_nvme::auth::{Chap, Hosts};
use zcstore_nvme::{Capsule, Connect, Exchange, Fabric, Response, Subject};
use zcstore_os::Event;
use zcstore_protocol::control::link::Answer;
use zcstore_protocol::control::{Cause, Fault, Role};
use zcstore_transport::{Error, Route};

use super::HostOrigin;
use crate::control::connection::{blame, explain};
use crate::control::relay_link::LinkId;
use crate::control::{Source, Target};

/// How often an I/O queue looks whether an earlier one with its number has gone.
const RETRY: Duration = Duration::from_millis(2);

pub struct Greeting {
    exchange: Exchange,
    fabric: Fabric,
    route: Route,
    /// As they were when it came, since TLS has gone by those.
    hosts: Arc<Hosts>,
    deadline: Instant,
    stage: Stage,
}

enum Stage {
    Connecting,
    Authenticating(Caller),
    /// An admin queue waits for its volume.
    Opening(Caller),
    /// An I/O queue waits for its place in its controller.
    Joining(Caller),
    /// It stays until its host has read why, and hangs up.
    Refused(Cause),
}

/// A queue that has sent its Connect command.
pub struct Caller {
    pub origin: HostOrigin,
    pub connect: Connect,
    /// The id of its controller.
    pub controller: u16,
    pub chap: Option<Chap>,
    /// That command, unless it has been answered so that the host could authenticate.
    unanswered: Option<Capsule>,
}

impl Greeting {
    pub fn new(
        exchange: Exchange,
        fabric: Fabric,
        route: Route,
        hosts: Arc<Hosts>,
        deadline: Instant,
    ) -> Self {
        Self { exchange, fabric, route, hosts, deadline, stage: Stage::Connecting }
    }

    pub fn event(&self) -> Option<Event<'_>> {
        self.exchange.event()
    }

    /// Who it is, if it waits for its volume.
    pub fn opener(&self) -> Option<&Caller> {
        if let Stage::Opening(caller) = &self.stage { Some(caller) } else { None }
    }

    fn caller(&mut self) -> Option<&mut Caller> {
        match &mut self.stage {
            Stage::Authenticating(caller) | Stage::Opening(caller) | Stage::Joining(caller) => {
                Some(caller)
            }
            Stage::Connecting | Stage::Refused(_) => None,
        }
    }

    fn answer_connect(&mut self, respond: impl FnOnce(&Caller) -> Response) {
        if let Some(caller) = self.caller()
            && let Some(capsule) = caller.unanswered.take()
        {
            let response = respond(caller);
            self.exchange.respond(capsule, response);
        }
    }

    /// Explains a host that hangs up when it is asked for its key, as one without a key does.
    fn missing_proof(&self) -> Option<Fault> {
        let Stage::Authenticating(Caller { connect, chap: Some(_), .. }) = &self.stage else {
            return None;
        };
        let fix = match connect.is_for_discovery() {
            true => "nvme-cli sends no key for discovery, which then needs `open_discovery = true`",
            false => "it needs its --dhchap-secret, and a kernel with CONFIG_NVME_HOST_AUTH",
        };
        let reason = format_args!("has hung up without passing DH-HMAC-CHAP; {fix}");
        Some(Fault::new(Role::Relay, Cause::Denied, reason))
    }

    fn identify(&self, connect: &Connect) -> Result<HostOrigin, Fault> {
        let refusal = |cause, why: &str| Fault::new(Role::Relay, cause, why);
        let unknown =
            || refusal(Cause::Denied, "is not listed; give it a [[nvme_host]] in --config");
        let entry = self.hosts.get(&connect.host).ok_or_else(unknown)?.clone();
        match self.exchange.tls_host() {
            _ if entry.lacks_key => {
                Err(refusal(Cause::Unavailable, "has a key file that cannot be read"))
            }
            // Two such machines would pass for one, and both write.
            _ if connect.host.is_nobodys() && !self.hosts.listed.contains_key(&connect.host) => {
                let why = "shares that NQN with every machine that has no UUID; give it its own, in \
                           /etc/nvme/hostnqn or with --hostnqn";
                Err(refusal(Cause::Denied, why))
            }
            Some(proved) if proved != connect.host => {
                Err(refusal(Cause::Denied, "has another host's TLS key"))
            }
            None if entry.tls_key.is_some() => {
                Err(refusal(Cause::Denied, "must use TLS, on TCP; give it --tls"))
            }
            _ => Ok(HostOrigin {
                nqn: connect.host.clone(),
                is_unproved: connect.is_for_discovery()
                    && entry.dhchap_key.is_some()
                    && self.hosts.open_discovery.contains(&connect.host),
                entry,
                fabric: self.fabric,
                route: self.route,
            }),
        }
    }
}

impl Target {
    pub(super) fn greet(&mut self, id: LinkId) {
        let Some(greeting) = self.nvme.greetings.get_mut(&id) else { return };
        self.reactor.set_deadline(Source::Nvme(id), Some(greeting.deadline));
        let is_late = self.now >= greeting.deadline;
        match greeting.exchange.drive() {
            Ok(_) if is_late => {
                let limit = self.settings.control_timeout;
                let late = Error::TimedOut(format!("was not connected within {limit:?}"));
                self.refuse_host(id, &blame(late));
                return self.drop_greeting(id);
            }
            Ok(true) => self.reactor.revisit(Source::Nvme(id)),
            Ok(false) => {}
            Err(error) => {
                let fault = match error {
                    Error::Closed => greeting.missing_proof(),
                    error => Some(blame(error)),
                };
                if let Some(fault) = fault {
                    self.refuse_host(id, &fault);
                }
                return self.drop_greeting(id);
            }
        }
        if let Err(fault) = self.advance_greeting(id) {
            self.refuse_host(id, &fault);
        }
    }

    fn advance_greeting(&mut self, id: LinkId) -> Result<(), Fault> {
        let Some(greeting) = self.nvme.greetings.get_mut(&id) else { return Ok(()) };
        let exchange = &mut greeting.exchange;
        match &mut greeting.stage {
            Stage::Connecting => match exchange.receive_connect().map_err(blame)? {
                Some((capsule, connect)) => self.on_connect(id, capsule, connect)?,
                None => return Ok(()),
            },
            Stage::Authenticating(Caller { chap: Some(chap), .. }) if !chap.has_passed() => {
                let Some(capsule) = exchange.receive().map_err(blame)? else { return Ok(()) };
                chap.answer(capsule, exchange).map_err(blame)?;
            }
            Stage::Authenticating(_) => self.on_authenticated(id)?,
            Stage::Opening(_) => return Ok(()),
            Stage::Joining(caller) => {
                let (origin, connect) = (caller.origin.clone(), caller.connect.clone());
                if !self.has_place_for(&origin, &connect)? {
                    self.reactor.set_deadline(Source::Nvme(id), Some(self.now + RETRY));
                    return Ok(());
                }
                return self.join_when_clear(id);
            }
            Stage::Refused(cause) => {
                let Ok(Some(capsule)) = exchange.receive() else { return Ok(()) };
                exchange.respond(capsule, Response::refused(*cause));
            }
        }
        self.reactor.revisit(Source::Nvme(id));
        Ok(())
    }

    fn on_connect(&mut self, id: LinkId, capsule: Capsule, connect: Connect) -> Result<(), Fault> {
        let controller =
            if connect.queue == 0 { self.draw_controller_id() } else { connect.controller };
        let Some(greeting) = self.nvme.greetings.get_mut(&id) else { return Ok(()) };
        let origin = match greeting.identify(&connect) {
            Ok(origin) => origin,
            Err(fault) => {
                greeting.exchange.respond(capsule, Response::refused(fault.cause()));
                let reason = format_args!("calls itself {}, and {}", connect.host, fault.reason);
                return Err(Fault::new(fault.role, fault.cause(), reason));
            }
        };
        let chap = Chap::new(&connect, &origin.entry).filter(|_| !origin.is_unproved);
        let must_authenticate = chap.is_some();
        greeting.stage = Stage::Authenticating(Caller {
            origin,
            connect,
            controller,
            chap,
            unanswered: Some(capsule),
        });
        if must_authenticate {
            greeting.answer_connect(|_| Response::connected(controller, true));
        }
        Ok(())
    }

    /// It is random, so that two targets of one volume need not agree on theirs.
    fn draw_controller_id(&self) -> u16 {
        let mut ids = std::iter::repeat_with(|| fastrand::u16(1..0xFFF0));
        ids.find(|id| !self.nvme.by_controller.contains_key(id)).unwrap_or_default()
    }

    fn on_authenticated(&mut self, id: LinkId) -> Result<(), Fault> {
        let Some(greeting) = self.nvme.greetings.get_mut(&id) else { return Ok(()) };
        let Stage::Authenticating(caller) =
            std::mem::replace(&mut greeting.stage, Stage::Connecting)
        else {
            return Ok(());
        };
        let (is_admin, checked) = (caller.connect.queue == 0, caller.origin.check(&self.catalog));
        let is_discovery = caller.connect.is_for_discovery();
        greeting.stage = if is_admin { Stage::Opening(caller) } else { Stage::Joining(caller) };
        checked?;
        match (is_admin, is_discovery) {
            (true, true) => self.associate(id, Subject::Discovery, None),
            (true, false) => self.open_subsystem(id),
            (false, _) => Ok(()),
        }
    }

    /// Makes an I/O queue its controller's, once its last answer has left.
    fn join_when_clear(&mut self, id: LinkId) -> Result<(), Fault> {
        let Some(Stage::Joining(Caller { connect, .. })) =
            self.nvme.greetings.get(&id).map(|greeting| &greeting.stage)
        else {
            return Ok(());
        };
        let charge = self.charge_for_queue(connect)?;
        let Some(greeting) = self.nvme.greetings.get_mut(&id) else { return Ok(()) };
        greeting.answer_connect(|caller| Response::connected(caller.controller, false));
        if greeting.exchange.drive().map_err(blame)? {
            self.reactor.revisit(Source::Nvme(id));
        }
        if greeting.exchange.is_clear()
            && let Some((exchange, caller)) = self.take_caller(id)
        {
            self.add_io_queue(exchange, &caller.connect, charge);
        }
        Ok(())
    }

    pub(super) fn on_subsystem_answer(&mut self, id: LinkId, answer: Answer) {
        let outcome = match answer {
            Answer::Opened { .. } => self.on_subsystem_opened(id),
            // That has been logged.
            Answer::Failed(_, cause) => return self.turn_host_away(id, cause),
            _ => Ok(()),
        };
        if let Err(fault) = outcome {
            self.refuse_host(id, &fault);
        }
    }

    /// Ends a greeting that has succeeded, and answers its Connect command.
    pub(super) fn take_caller(&mut self, id: LinkId) -> Option<(Exchange, Caller)> {
        let mut greeting = self.remove_greeting(id)?;
        greeting.answer_connect(|caller| Response::connected(caller.controller, false));
        match greeting.stage {
            Stage::Opening(caller) | Stage::Joining(caller) => Some((greeting.exchange, caller)),
            _ => None,
        }
    }

    pub(in crate::control) fn refuse_host(&mut self, id: LinkId, fault: &Fault) {
        let Some(greeting) = self.nvme.greetings.get_mut(&id) else { return };
        if !matches!(greeting.stage, Stage::Refused(_)) {
            let peer = greeting.route.peer.ip();
            let who = greeting
                .caller()
                .map_or(format!("NVMe host at {peer}"), |caller| caller.origin.to_string());
            self.refusals.warn(self.now, format_args!("{who}: refused: {}", explain(fault, "it")));
            self.meters.events().note_refusal(fault.cause());
            self.turn_host_away(id, fault.cause());
        }
    }

    fn turn_host_away(&mut self, id: LinkId, cause: Cause) {
        if let Some(greeting) = self.nvme.greetings.get_mut(&id) {
            // Its next command is I/O, whose failure would reach the host's programs.
            if matches!(greeting.stage, Stage::Joining(Caller { unanswered: None, .. })) {
                return self.drop_greeting(id);
            }
            greeting.answer_connect(|_| Response::refused(cause));
            greeting.stage = Stage::Refused(cause);
            self.reactor.revisit(Source::Nvme(id));
            self.lose_link(id);
        }
    }

    pub(super) fn drop_greeting(&mut self, id: LinkId) {
        self.remove_greeting(id);
        self.lose_link(id);
    }

    fn remove_greeting(&mut self, id: LinkId) -> Option<Greeting> {
        self.nvme.pending.remove(id);
        let greeting = self.nvme.greetings.remove(&id)?;
        self.reactor.forget(Source::Nvme(id), greeting.event());
        Some(greeting)
    }
}
