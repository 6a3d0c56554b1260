//! A channel whose control messages a test can change, to stand for peers that it cannot start.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use zcstore_os::{Event, Region};
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Blob, Cause, Fault, Role, decode, encode};
use zcstore_protocol::{Depth, RegionId, Request};
use zcstore_transport::shm::SocketChannel;
use zcstore_transport::{InitiatorChannel, Pipe, Plan, Requester, Result};

#[derive(Default)]
pub struct Script {
    /// The target's machine has been rebooted since it was first seen.
    pub is_rebooted: bool,
    /// Regions are refused before they reach the relay.
    pub refuses_regions: bool,
    /// Nothing that the relay sends arrives.
    pub is_deaf: bool,
    /// What arrives next.
    pub inserted: VecDeque<Answer>,
    pub calls: Vec<Call>,
    pub withdrawn: Vec<RegionId>,
}

/// Clones are handles on the same script.
#[derive(Clone, Default)]
pub struct Proxy(Arc<Mutex<Script>>);

impl Proxy {
    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.0.lock().unwrap()
    }

    pub fn dial(&self, channel: &str) -> Option<Box<dyn InitiatorChannel>> {
        let inner = SocketChannel::connect(&channel.parse().unwrap()).unwrap()?;
        Some(Box::new(Channel { inner, proxy: self.clone(), has_greeted: false }))
    }
}

struct Channel {
    inner: SocketChannel,
    proxy: Proxy,
    has_greeted: bool,
}

impl Pipe for Channel {
    fn send_bytes(&mut self, message: &[u8]) -> Result<()> {
        if !std::mem::replace(&mut self.has_greeted, true) {
            return self.inner.send_bytes(message);
        }
        let (mut script, mut call) = (self.proxy.script(), decode::<Call>(message)?);
        script.calls.push(call.clone());
        match &mut call {
            Call::Lend { .. } if script.refuses_regions => {
                let fault = Fault::new(Role::Target, Cause::Shortage, "is short of memory");
                script.inserted.push_back(Answer::Refused(fault));
                return Ok(());
            }
            _ => {}
        }
        self.inner.send_bytes(&encode(&call)?)
    }

    fn receive_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        let mut script = self.proxy.script();
        let mut answer = match script.inserted.pop_front() {
            Some(answer) => answer,
            None if script.is_deaf => return Ok(None),
            None => match self.inner.receive_bytes()? {
                Some(bytes) => decode(&bytes)?,
                None => return Ok(None),
            },
        };
        if let Answer::Opened { lineage, .. } = &mut answer {
            lineage.cache[0] ^= u8::from(script.is_rebooted);
        }
        Ok(Some(encode(&answer)?))
    }

    fn event(&self) -> Option<Event<'_>> {
        None
    }
}

impl InitiatorChannel for Channel {
    fn export_region(&mut self, id: RegionId, region: &Region) -> Result<Blob> {
        match self.proxy.script().refuses_regions {
            true => Ok(Blob::default()),
            false => self.inner.export_region(id, region),
        }
    }

    fn withdraw_region(&mut self, id: RegionId) {
        self.proxy.script().withdrawn.push(id);
    }

    fn plan_queue(&mut self, depth: Depth) -> Result<Plan<dyn Requester<Request>>> {
        self.inner.plan_queue(depth)
    }
}
