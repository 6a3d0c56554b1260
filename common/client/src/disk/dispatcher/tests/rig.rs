//! Dispatchers in front of a volume that carries out and answers requests only when told to.

use std::ops::Range;
use std::sync::Arc;

use zcstore_protocol::{Geometry, Operation, Status};

use crate::Error;
use crate::disk::dispatcher::{Bytes, Dispatcher, PartId, PartIo, PendingRequest, Port};
use crate::disk::exclusion::{Exclusion, Member};
use crate::disk::segments::Segments;
use crate::disk::split::scratch_bytes;
use crate::disk::state::State;

pub const CAPACITY: usize = 128;
const SLOTS: usize = 4;

impl Bytes for Vec<u8> {
    fn part(&self, range: Range<usize>) -> &[u8] {
        &self[range]
    }

    fn part_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        &mut self[range]
    }
}

pub struct Sent {
    id: PartId,
    pub operation: Operation,
    pub range: Range<usize>,
    pub flags: u8,
    /// What a write brings or a read has fetched, and where that lies in its buffer.
    data: Vec<u8>,
    start: usize,
    pub has_landed: bool,
}

pub struct TestPort {
    geometry: Geometry,
    member: Member<Vec<u8>>,
    pub is_up: bool,
    pub has_claim: bool,
    pub sent: Vec<Sent>,
}

impl Port<Vec<u8>> for TestPort {
    fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    fn member(&self) -> &Member<Vec<u8>> {
        &self.member
    }

    fn may_acknowledge(&self) -> bool {
        self.is_up
    }

    fn has_claim(&self) -> bool {
        self.has_claim
    }

    fn room(&self) -> usize {
        SLOTS - self.sent.len()
    }

    fn max_segments(&self) -> usize {
        1
    }

    fn send_segments(
        &mut self,
        _: PartId,
        _: PartIo<'_, Vec<u8>>,
        _: &Segments,
        _: usize,
    ) -> Result<(), Error> {
        unreachable!("these requests have buffers")
    }

    fn adopt(&mut self, request: &mut PendingRequest<Vec<u8>>) -> bool {
        request.is_exposed = false;
        true
    }

    fn send(&mut self, id: PartId, io: PartIo<'_, Vec<u8>>) -> Result<(), Error> {
        let PartIo { operation, offset, length, flags, data } = io;
        let range = offset.0 as usize..offset.0 as usize + length as usize;
        let (data, start) = data.map_or((vec![0; range.len()], 0), |(buffer, start)| {
            assert_eq!(self.geometry.check(offset, length.into()), Ok(()));
            assert_eq!(start % self.geometry.buffer_alignment as usize, 0);
            (buffer[start..][..range.len()].into(), start)
        });
        self.sent.push(Sent { id, operation, range, flags, data, start, has_landed: false });
        assert!(self.sent.len() <= SLOTS);
        Ok(())
    }
}

pub struct Rig {
    pub volume: Vec<u8>,
    pub state: State,
    pub queues: Vec<(Dispatcher<Vec<u8>>, TestPort)>,
}

fn ports(unit: u32) -> impl Iterator<Item = TestPort> {
    let geometry = Geometry {
        capacity: CAPACITY as u64,
        block_size: unit,
        io_alignment: unit,
        buffer_alignment: 4,
        max_transfer: 16,
        max_discard: 32,
        read_only: false,
    };
    let exclusion: Arc<_> = Exclusion::new(vec![vec![0xEE; scratch_bytes(&geometry) as usize]; 3]);
    std::iter::repeat_with(move || TestPort {
        geometry,
        member: exclusion.join(SLOTS),
        is_up: true,
        has_claim: true,
        sent: Vec::new(),
    })
}

impl Rig {
    /// It has blocks of 8 bytes.
    pub fn new(queues: usize) -> Self {
        let queues = ports(8).take(queues).map(|port| (Dispatcher::new(64, SLOTS), port)).collect();
        Self { volume: vec![0; CAPACITY], state: State::in_memory().unwrap(), queues }
    }

    /// A write stores its `id` in every byte.
    pub fn submit(&mut self, queue: usize, operation: Operation, range: Range<usize>, id: u8) {
        let buffer = operation.has_payload().then(|| vec![id; range.len()]);
        let range = range.start as u64..range.end as u64;
        self.queues[queue].0.submit(PendingRequest::new(operation, range, 0, buffer, id.into()));
    }

    /// Returns all that the queue has in flight afterwards.
    pub fn dispatch(&mut self, queue: usize) -> Vec<(Operation, Range<usize>)> {
        let (dispatcher, port) = &mut self.queues[queue];
        dispatcher.dispatch(port, self.state.durability());
        port.sent.iter().map(|it| (it.operation, it.range.clone())).collect()
    }

    pub fn land(&mut self, queue: usize, index: usize) {
        let sent = &mut self.queues[queue].1.sent[index];
        let place = &mut self.volume[sent.range.clone()];
        match (std::mem::replace(&mut sent.has_landed, true), sent.operation) {
            (true, _) => {}
            (_, Operation::Read) => sent.data.copy_from_slice(place),
            _ => place.copy_from_slice(&sent.data),
        }
    }

    pub fn answer(&mut self, queue: usize, index: usize, status: Status) {
        if status == Status::OK {
            self.land(queue, index);
        }
        let (dispatcher, port) = &mut self.queues[queue];
        let Sent { id, operation, data, start, .. } = port.sent.remove(index);
        if operation == Operation::Read {
            dispatcher.buffer_of(id)[start..][..data.len()].copy_from_slice(&data);
        }
        dispatcher.complete(&[(id, status)], port, self.state.durability());
    }

    pub fn cancel(&mut self, queue: usize, id: u8) {
        let ((dispatcher, port), is_chosen) = (&mut self.queues[queue], |it| it == u64::from(id));
        dispatcher.order_before_later(is_chosen);
        dispatcher.fail(&Error::Cancelled, Some(&port.member), is_chosen);
    }

    /// What has not landed never will. The new connection has blocks of `unit` bytes.
    pub fn reconnect(&mut self, unit: u32) {
        for ((dispatcher, port), new) in self.queues.iter_mut().zip(ports(unit)) {
            dispatcher.restart(&port.member);
            *port = new;
        }
    }

    pub fn finished(&mut self, queue: usize) -> Vec<PendingRequest<Vec<u8>>> {
        let mut finished = Vec::new();
        self.queues[queue].0.take_finished(|request| finished.push(request.take()));
        finished
    }
}
