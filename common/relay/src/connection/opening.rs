//! From an initiator's `Open` to its answer: wait for a target and for predecessors, ask the
//! target, and attach the fabric.

use zcstore_control::Footprint;
use zcstore_protocol::control::channel::Call;
use zcstore_protocol::control::link::Answer;
use zcstore_protocol::control::{Cause, Fault, Features, Notice, Role};
use zcstore_protocol::{Bounds, limits};

use super::context::{Context, Outcome, on_fabric};
use super::resources::Grant;
use crate::upstream::{Path, Request, Search};

pub struct Opening {
    pub search: Search,
    pub step: Step,
}

/// What it waits for. The steps share one timeout.
#[expect(clippy::large_enum_variant, reason = "every connection comes to the largest")]
pub enum Step {
    /// A target, and the end of its client's older connections.
    Waiting,
    /// The target's answer.
    Asking(Path),
    /// The fabric, in the background. The target `was_late` if it took more than half of the time.
    Attaching { path: Path, grant: Grant, was_late: bool },
}

impl Opening {
    pub fn new(call: Call, cx: &mut Context<'_>) -> Result<Self, Fault> {
        let Call::Open { features, volume, io_timeout, access, client, host, allows_scratch } =
            call
        else {
            return Err(Fault::out_of_turn(Role::Initiator));
        };
        features.require(Features::REQUIRED, Role::Initiator)?;
        limits::io_timeout(io_timeout).map_err(|excess| excess.blame(Role::Initiator))?;
        let (tenant, process) = (cx.tenant().name.clone(), cx.core.channel.process());
        let request = Request {
            tenant,
            volume,
            io_timeout,
            access,
            features,
            client,
            process,
            host,
            allows_scratch,
        };
        cx.core.charges.push(cx.charge(Footprint::peer())?);
        cx.shared.clients.add(cx.core.id, cx.core.tenant, &request)?;
        cx.set_timeout(cx.shared.step_timeout);
        Ok(Self { search: Search::new(cx.core.id, cx.tenant().key, request), step: Step::Waiting })
    }

    pub fn path(&self) -> Option<&Path> {
        match &self.step {
            Step::Waiting => None,
            Step::Asking(path) | Step::Attaching { path, .. } => Some(path),
        }
    }

    /// Asks a target, if the wait is over.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        if let Step::Waiting = self.step {
            self.search.use_key(cx.tenant().key);
            // A client gets no answer while an older connection of its own may still use its memory.
            if let Some(path) = self.search.choose(&mut cx.shared.uplinks, cx.shared.now)?
                && !cx.shared.clients.has_predecessor(cx.core.id)
            {
                path.features.require(self.search.request.client.intent.needs(), Role::Target)?;
                cx.core.charges.push(cx.charge(Footprint::attachment(path.fabric.transport()))?);
                self.search.open(&path, &mut cx.shared.uplinks);
                self.step = Step::Asking(path);
            }
        }
        Ok(())
    }

    pub fn on_answer(&mut self, answer: Answer, cx: &mut Context<'_>) -> Result<(), Fault> {
        match (answer, &mut self.step) {
            (Answer::Failed(reason, cause), step) => {
                let fault = Fault::new(Role::Target, cause, reason.as_str());
                let Step::Asking(path) = step else { return Err(fault) };
                self.search.on_refused(path, fault, &mut cx.shared.uplinks, cx.shared.now)?;
                // The next path is charged anew.
                cx.core.charges.pop();
                self.step = Step::Waiting;
            }
            (Answer::Opened { geometry, .. }, Step::Asking(_)) if !geometry.is_sound() => {
                let reason = format_args!("has an unsound geometry: {geometry:?}");
                return Err(Fault::new(Role::Target, Cause::Protocol, reason));
            }
            (
                Answer::Opened {
                    geometry,
                    invitation,
                    lineage,
                    volume,
                    is_urgent,
                    admission,
                    has_lasting_claim,
                    is_scratch,
                },
                Step::Asking(path),
            ) => {
                let (path, request) = (path.clone(), self.search.request.clone());
                let (Path { fabric, route, .. }, timeout) = (path.clone(), request.io_timeout);
                let attach = move || fabric.attach(&route, &invitation, timeout).map_err(on_fabric);
                cx.start_job(move || Outcome::Attached(attach()));
                let (transport, bounds) = (path.fabric.transport(), Bounds::new(geometry, []));
                let grant = Grant {
                    request,
                    volume,
                    transport,
                    bounds,
                    lineage,
                    is_urgent,
                    admission,
                    has_lasting_claim,
                    is_scratch,
                };
                let was_late = cx.core.deadline < Some(cx.shared.now + cx.shared.step_timeout / 2);
                self.step = Step::Attaching { path, grant, was_late };
            }
            (Answer::Urgency(is_urgent), Step::Attaching { grant, .. }) => {
                grant.is_urgent = is_urgent
            }
            (Answer::Notice(Notice::Grown(bytes)), Step::Attaching { grant, .. }) => {
                grant.grow(bytes)?
            }
            _ => return Err(Fault::out_of_turn(Role::Target)),
        }
        Ok(())
    }

    /// Who is to blame once the deadline has passed.
    pub fn lateness(&mut self, cx: &Context<'_>) -> Fault {
        self.search.use_key(cx.tenant().key);
        match self.step {
            Step::Waiting => (self.search.absence(&cx.shared.uplinks, cx.shared.now))
                .unwrap_or_else(|| cx.late(Role::Target, "did not fence an earlier connection")),
            Step::Asking(_) => cx.late(
                Role::Target,
                "did not answer, or its volume did not finish an earlier writer's requests,",
            ),
            Step::Attaching { was_late: true, .. } => {
                cx.late(Role::Target, "answered too late for the connection to be opened")
            }
            Step::Attaching { .. } => cx.late(Role::Relay, "could not register or release memory"),
        }
    }
}
