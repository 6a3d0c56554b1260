//! Opening a data path, up to a probe that has been through both hops.

use std::task::{Poll, ready};

use zcstore_protocol::control::Blob;
use zcstore_transport::{self as transport, Probe};

use super::path::DataPath;
use crate::Error;
use crate::disk::command::{Outcome, QueueCommand};
use crate::disk::core::Core;
use crate::disk::health::no_answer;
use crate::disk::runner::poll_outcome;
use crate::sync::Stopwatch;

#[derive(Default)]
pub struct Handshake {
    stage: Stage,
    stopwatch: Stopwatch,
}

/// What is awaited.
#[derive(Default)]
enum Stage {
    #[default]
    OwnAddress,
    /// The connector times this one.
    PeerAddress(Outcome<Blob>),
    Open,
    Probe(Probe),
    /// The end has failed, and the connector is finding out why.
    Verdict,
}

impl Handshake {
    /// It fails if the queue is refused, or if the connection has ended.
    pub fn poll(&mut self, path: &mut DataPath, core: &Core) -> Poll<Result<(), Error>> {
        loop {
            path.health.status()?;
            let timeout = core.options.connection.control_timeout;
            let is_late = self.stopwatch.waited(core.clock.now()) >= timeout;
            let end = path.relay.end_mut();
            let next: Poll<transport::Result<Stage>> = match &mut self.stage {
                Stage::OwnAddress => end.poll_address().map_ok(|address| {
                    Stage::PeerAddress(
                        path.session.send(|reply| QueueCommand::Open(address, reply)),
                    )
                }),
                Stage::PeerAddress(outcome) => match ready!(poll_outcome(outcome)) {
                    Some(peer) => {
                        let peer = peer.inspect_err(|_| path.id = None)?;
                        Poll::Ready(end.connect(&peer).map(|()| Stage::Open))
                    }
                    None => Poll::Ready(Ok(Stage::Verdict)),
                },
                Stage::Open => end.poll_open().map_ok(|()| Stage::Probe(Probe::default())),
                Stage::Probe(probe) => match probe.poll(end) {
                    Poll::Ready(Ok(())) => return Poll::Ready(Ok(())),
                    polled => polled.map_ok(|()| Stage::Verdict),
                },
                Stage::Verdict => return Poll::Pending,
            };
            let next = match next {
                Poll::Ready(next) => next,
                Poll::Pending if is_late => Err(no_answer(timeout)),
                Poll::Pending => {
                    // On DOCA, an end gets on only while its channel is polled.
                    path.health.wake_connector();
                    return Poll::Pending;
                }
            };
            let stage = next.map_err(|error| path.health.fail(error)).unwrap_or(Stage::Verdict);
            *self = Self { stage, stopwatch: Stopwatch::default() };
        }
    }
}
