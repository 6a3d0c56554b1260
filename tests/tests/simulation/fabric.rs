//! The simulated fabric. Like an RDMA device, it moves payload by itself, some time after it was
//! asked to, whatever has become of relay and target by then.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use zcstore_os::{Event, Memory, Waker};
use zcstore_protocol::control::{Blob, Transport};
use zcstore_protocol::{Checked, Depth, IdTable, Operation, RegionId, Reply, Request};
use zcstore_transport::{
    Armed, Endpoint, FabricRegion, LentRegion, Plan, RelayAttachment, RelayFabric, Requester,
    Responder, Result, Route, TargetAttachment, TargetFabric, TargetQueue, Ticket, Transfer,
};

use crate::faults::Path;
use crate::queue::{RequestingEnd, RespondingEnd};
use crate::resources::{Counted, Kind};
use crate::timeline::{at, some_of};
use crate::wire::{Medium, export_handle, import_handle};

/// The fabric as the relay with this index has it.
pub struct RelaySide(pub usize);

/// The fabric as one run of a target has it.
#[derive(Clone)]
pub struct TargetSide {
    failures: Arc<AtomicUsize>,
    on_failure: Waker,
}

impl TargetSide {
    pub fn new() -> Self {
        Self { failures: Arc::default(), on_failure: Waker::new().unwrap() }
    }

    /// Its device fails for the attachments that it has, and works again for new ones.
    pub fn fail(&self) {
        self.failures.fetch_add(1, Relaxed);
        self.on_failure.wake();
    }
}

/// The device that a target's attachment is on.
struct OpenDevice {
    failures: Arc<AtomicUsize>,
    earlier_failures: usize,
}

struct Attachment<Side> {
    side: Side,
    _counted: Counted,
}

impl<Side> Attachment<Side> {
    fn new(side: Side) -> Arc<Self> {
        Arc::new(Self { side, _counted: Counted::new(Kind::Attachment) })
    }
}

impl RelayFabric for RelaySide {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn attach(&self, route: &Route, _: &Blob, _: Duration) -> Result<Arc<dyn RelayAttachment>> {
        Ok(Attachment::new(Path::Fabric(self.0, route.peer.port().into())))
    }
}

impl TargetFabric for TargetSide {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn failure_event(&self) -> Option<Event<'_>> {
        Some(self.on_failure.event())
    }

    fn attach(&self, _: &Route, _: Duration) -> Result<(Arc<dyn TargetAttachment>, Blob)> {
        let (failures, earlier_failures) = (self.failures.clone(), self.failures.load(Relaxed));
        Ok((Attachment::new(OpenDevice { failures, earlier_failures }), Blob::default()))
    }
}

impl RelayAttachment for Attachment<Path> {
    fn path(&self) -> String {
        "through the simulation".into()
    }

    fn export_region(&self, region: LentRegion) -> Result<(FabricRegion, Blob)> {
        Ok((FabricRegion::AtPeer, export_handle(Memory::shared(&region.into_memfd()?)?)))
    }

    fn plan_queue(&self, _: Depth) -> Result<Plan<dyn Requester<Checked>>> {
        let medium = Medium::Network(self.side);
        Ok(Box::new(move || Ok(Box::new(RequestingEnd::create(medium)))))
    }
}

impl TargetAttachment for Attachment<OpenDevice> {
    fn check(&self) -> Result<()> {
        let has_failed = self.side.failures.load(Relaxed) > self.side.earlier_failures;
        if has_failed { Err(io::Error::other("its device has failed").into()) } else { Ok(()) }
    }

    fn import_region(&self, _: u64, handle: &Blob) -> Result<FabricRegion> {
        Ok(FabricRegion::Mapped(import_handle(handle)))
    }

    fn plan_queue(
        &self,
        _: Depth,
        peer: &Blob,
        local: Option<Memory>,
    ) -> Result<Plan<dyn TargetQueue>> {
        let (end, local) = (RespondingEnd::accept(peer), local.unwrap());
        Ok(Box::new(|| {
            let device = Rc::new(Device {
                regions: RefCell::default(),
                local,
                finished: RefCell::default(),
            });
            Ok(Box::new(MovingQueue { end, device }))
        }))
    }
}

/// A transfer that has started is on the wire, and lands even if its queue is gone.
struct Device {
    regions: RefCell<IdTable<Memory>>,
    local: Memory,
    finished: RefCell<Vec<Ticket>>,
}

impl Device {
    fn carry_out(&self, Transfer { ticket, request, local_offset }: Transfer) {
        let (regions, bytes) = (self.regions.borrow(), request.length as usize);
        let region = regions.get(request.region.index()).expect("a region outlasts its transfers");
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
                Operation::Read => self.end.socket.next_arrival(),
                _ => self.end.socket.medium.arrival(),
            };
            let (device, notifier) = (self.device.clone(), self.end.socket.notifier.clone());
            at(due, move || {
                device.carry_out(transfer);
                notifier.notify();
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
    fn set_region(&mut self, id: RegionId, region: Option<&FabricRegion>) -> Result<()> {
        self.device.regions.borrow_mut().set(id.index(), region.and_then(FabricRegion::memory));
        Ok(())
    }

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
