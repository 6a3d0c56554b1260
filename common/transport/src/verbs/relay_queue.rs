//! The data path of the `verbs` fabric at the relay. Payload is the NIC's business alone.

use std::sync::Arc;
use std::task::Poll;

use zcstore_os::Event;
use zcstore_protocol::control::{Blob, decode};
use zcstore_protocol::{Checked, IdTable, RegionId, Reply, Request};
use zcstore_verbs::Exposed;

use super::opening::Opening;
use super::parts::parts;
use super::path::{PathSettings, QueueAddress};
use super::pusher::{PayloadRoute, Pusher};
use crate::push::forwarded;
use crate::{Armed, Endpoint, FabricRegion, Requester, Result};

pub struct RelayPair {
    /// Before `regions`, so that the NIC is done with those before they are deregistered.
    pub pair: Opening<Request, Reply>,
    pub ours: QueueAddress,
    pub settings: PathSettings,
    pub regions: IdTable<Arc<Exposed>>,
    pub max_message: u32,
    pub pusher: Pusher,
}

impl RelayPair {
    fn accept(&mut self, requests: &[Checked]) -> Result<usize> {
        let target = self.pair.open()?;
        for (index, request) in requests.iter().enumerate() {
            let length = if request.operation().has_payload() { request.length } else { 0 };
            let parts = parts(length, self.max_message);
            if !target.has_room() || target.work.room() < parts.len() {
                return Ok(index);
            }
            let pushed_to = match self.pusher.route(request, target)? {
                PayloadRoute::Alone => None,
                PayloadRoute::Later => return Ok(index),
                PayloadRoute::Pushed(offset, remote) => {
                    let region = self.regions.get(request.region.index());
                    let region = region.expect("a checked request has its region");
                    for (done, bytes) in parts {
                        let from = request.region_offset.0 + done;
                        target.work.push_from_exposed(region, from, bytes, remote.at(done));
                    }
                    Some(offset)
                }
            };
            // A queue pair delivers in order, so the SEND that this joins arrives after the payload.
            target.send([forwarded(request, pushed_to)].into_iter());
        }
        Ok(requests.len())
    }
}

impl Requester<Checked> for RelayPair {
    fn connect(&mut self, peer: &Blob) -> Result<()> {
        self.pair.connect(self.settings.path(self.ours, decode(&peer.0)?))
    }

    fn submit(&mut self, requests: &[Checked]) -> Result<usize> {
        let count = self.accept(requests)?;
        // The next segment may have to wait for landing memory that only this one's reply frees.
        if self.pusher.insists()
            && let Some(last) = self.pair.open()?.last_unsent().filter(|it| it.landing > 0)
        {
            last.flags &= !Request::MORE;
        }
        Ok(count)
    }

    fn probe(&mut self) -> Result<bool> {
        Ok(self.pair.open()?.send([Request::probe()].into_iter()) == 1)
    }

    fn receive(&mut self, replies: &mut [Reply]) -> Result<usize> {
        let count = self.pair.open()?.inbox.pop_into(replies);
        self.pusher.note_replies(&replies[..count]);
        Ok(count)
    }
}

impl Endpoint for RelayPair {
    fn set_region(&mut self, id: RegionId, region: Option<&FabricRegion>) -> Result<()> {
        let region = if let Some(FabricRegion::Exposed(it)) = region { Some(it) } else { None };
        self.regions.set(id.index(), region.cloned());
        Ok(())
    }

    fn poll_address(&mut self) -> Poll<Result<Blob>> {
        Poll::Ready(Ok(self.pair.address.clone()))
    }

    fn poll_open(&mut self) -> Poll<Result<()>> {
        self.pair.poll_open()
    }

    /// The target's NIC acknowledges our sends even if its process is frozen, so only messages
    /// count as life.
    fn progress(&mut self) -> Result<bool> {
        let target = self.pair.open()?;
        target.progress()?;
        std::iter::from_fn(|| target.next_notice())
            .try_for_each(|notice| self.pusher.handle_notice(notice))?;
        Ok(false)
    }

    fn flush(&mut self) -> Result<()> {
        let target = self.pair.open()?;
        self.pusher.flush(target)?;
        target.flush()
    }

    fn arm(&mut self) -> Result<Armed> {
        if self.pusher.has_return_due() { Ok(Armed::Busy) } else { self.pair.open()?.arm() }
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.pair.get()?.work.event())
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.pair.poll_close()
    }
}
