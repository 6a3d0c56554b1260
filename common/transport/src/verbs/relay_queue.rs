//! The data path of the `verbs` fabric at the relay. Payload is the NIC's business alone.

use std::task::Poll;

use zcstore_os::Event;
use zcstore_protocol::control::{Blob, decode};
use zcstore_protocol::{Checked, Reply, Request};

use super::fabric::{QueueAddress, Terms};
use super::opening::Opening;
use crate::{Armed, Endpoint, Requester, Result};

pub struct RelayPair {
    pair: Opening<Request, Reply>,
    ours: QueueAddress,
    terms: Terms,
}

impl RelayPair {
    pub fn new(pair: Opening<Request, Reply>, ours: QueueAddress, terms: Terms) -> Self {
        Self { pair, ours, terms }
    }
}

impl Requester<Checked> for RelayPair {
    fn connect(&mut self, peer: &Blob) -> Result<()> {
        self.pair.connect(self.terms.path(self.ours, decode(&peer.0)?))
    }

    fn submit(&mut self, requests: &[Checked]) -> Result<usize> {
        Ok(self.pair.open()?.send(requests.iter().map(|request| **request)))
    }

    fn probe(&mut self) -> Result<bool> {
        Ok(self.pair.open()?.send([Request::probe()].into_iter()) == 1)
    }

    fn receive(&mut self, replies: &mut [Reply]) -> Result<usize> {
        Ok(self.pair.open()?.inbox.pop_into(replies))
    }
}

impl Endpoint for RelayPair {
    fn poll_address(&mut self) -> Poll<Result<Blob>> {
        Poll::Ready(Ok(self.pair.address.clone()))
    }

    fn poll_open(&mut self) -> Poll<Result<()>> {
        self.pair.poll_open()
    }

    /// The target's NIC acknowledges our sends even if its process is frozen, so only messages
    /// count as life.
    fn progress(&mut self) -> Result<bool> {
        self.pair.open()?.progress().map(|_| false)
    }

    fn flush(&mut self) -> Result<()> {
        self.pair.open()?.flush()
    }

    fn arm(&mut self) -> Result<Armed> {
        self.pair.open()?.arm()
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.pair.get()?.work.event())
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.pair.poll_close()
    }
}
