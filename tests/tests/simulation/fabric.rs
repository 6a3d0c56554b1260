//! The simulated fabric. Like an RDMA device, it moves payload by itself, some time after it was
//! asked to, whatever has become of relay and target by then.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::Poll;

use zcstore_os::{Event, Memory};
use zcstore_protocol::control::{Blob, Transport};
use zcstore_protocol::{Checked, Depth, Operation, Reply, Request};
use zcstore_transport::{
    Armed, Endpoint, LentRegion, Plan, RelayAttachment, RelayFabric, Requester, Responder, Result,
    Route, TargetAttachment, TargetFabric, TargetQueue, Ticket, Transfer,
};

use crate::census::{Counted, Kind};
use crate::faults::Path;
use crate::queue::{RequestingEnd, RespondingEnd};
use crate::timeline::{at, some_of};
use crate::wire::{Medium, claim, deposit};

const MEDIUM: Medium = Medium::Network(Path::Fabric);

pub struct Fabric;

struct Attachment {
    regions: Vec<Memory>,
    _counted: Counted,
}

impl Attachment {
    fn new() -> Box<Self> {
        Box::new(Self { regions: Vec::new(), _counted: Counted::new(Kind::Attachment) })
    }
}

impl RelayFabric for Fabric {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn attach(&mut self, _: &Route, _: &Blob) -> Result<Box<dyn RelayAttachment>> {
        Ok(Attachment::new())
    }
}

impl TargetFabric for Fabric {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn attach(&mut self, _: &Route) -> Result<(Box<dyn TargetAttachment>, Blob)> {
        Ok((Attachment::new(), Blob::default()))
    }
}

impl RelayAttachment for Attachment {
    fn path(&self) -> String {
        "through the simulation".into()
    }

    fn export_region(&mut self, region: LentRegion) -> Result<Blob> {
        Ok(deposit(Memory::shared(&region.into_memfd()?)?))
    }

    fn plan_queue(&mut self, _: Depth) -> Result<Plan<dyn Requester<Checked>>> {
        Ok(Box::new(|| Ok(Box::new(RequestingEnd::create(MEDIUM)))))
    }
}

impl TargetAttachment for Attachment {
    fn import_region(&mut self, _: u64, handle: &Blob) -> Result<()> {
        self.regions.push(claim(handle));
        Ok(())
    }

    fn plan_queue(
        &mut self,
        _: Depth,
        peer: &Blob,
        local: Memory,
    ) -> Result<Plan<dyn TargetQueue>> {
        let (end, regions) = (RespondingEnd::accept(peer), self.regions.clone());
        Ok(Box::new(|| {
            let device = Rc::new(Device { regions, local, finished: RefCell::default() });
            Ok(Box::new(MovingQueue { end, device }))
        }))
    }
}

/// A transfer that has started is on the wire, and lands even if its queue is gone.
struct Device {
    regions: Vec<Memory>,
    local: Memory,
    finished: RefCell<Vec<Ticket>>,
}

impl Device {
    fn carry_out(&self, Transfer { ticket, request, local_offset }: Transfer) {
        let (region, bytes) = (&self.regions[request.region.index()], request.length as usize);
        let buffer = region.span(request.region_offset.0, bytes).unwrap();
        let pages = self.local.span(local_offset, bytes).unwrap();
        match request.operation() {
            Operation::Read => buffer.copy_from(pages),
            _ => pages.copy_from(buffer),
        }
        self.finished.borrow_mut().push(ticket);
    }
}

struct MovingQueue {
    end: RespondingEnd,
    device: Rc<Device>,
}

impl TargetQueue for MovingQueue {
    fn start(&mut self, transfers: &[Transfer]) -> Result<usize> {
        let count = some_of(transfers.len());
        for &transfer in &transfers[..count] {
            let due = match transfer.request.operation() {
                Operation::Read => self.end.socket.take_turn(),
                _ => MEDIUM.arrival(),
            };
            let (device, bell) = (self.device.clone(), self.end.socket.bell.clone());
            at(due, move || {
                device.carry_out(transfer);
                bell.ring();
            });
        }
        Ok(count)
    }

    fn reap(&mut self, finished: &mut [Ticket]) -> usize {
        let ready = self.device.finished.take();
        finished[..ready.len()].copy_from_slice(&ready);
        ready.len()
    }
}

impl Responder for MovingQueue {
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize> {
        self.end.receive(requests)
    }

    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        self.end.reply(replies)
    }
}

impl Endpoint for MovingQueue {
    fn poll_open(&mut self) -> Poll<Result<()>> {
        self.end.poll_open()
    }

    fn flush(&mut self) -> Result<()> {
        self.end.flush()
    }

    fn arm(&mut self) -> Result<Armed> {
        self.end.arm()
    }

    fn event(&self) -> Option<Event<'_>> {
        self.end.event()
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.end.poll_close()
    }
}
