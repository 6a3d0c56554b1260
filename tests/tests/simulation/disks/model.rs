//! What each sector of a volume may hold.
//!
//! One change is *older* than another if it had ended before the other was submitted, or if its
//! client had departed from the same queue by then. Once a change has been acknowledged, its sectors
//! must never hold an older change's data. Other changes may land in any order, and more than once.

use std::cell::RefCell;
use std::ops::Range;

use super::VOLUMES;
use super::contents::{Data, RequestId, SECTORS};
use crate::timeline::{Time, now};

thread_local! {
    static MODELS: RefCell<Vec<Model>> = RefCell::default();
}

pub fn reset() {
    MODELS.set((0..VOLUMES).map(Model::new).collect());
}

pub fn with<T>(volume: usize, act: impl FnOnce(&mut Model) -> T) -> T {
    MODELS.with_borrow_mut(|models| act(&mut models[volume]))
}

/// Names a Disk of one volume. A greater one replaces a lesser one when it connects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskId {
    pub is_standby: bool,
    pub started: Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueId {
    pub disk: DiskId,
    pub index: usize,
}

struct Request {
    queue: QueueId,
    sectors: Range<usize>,
    /// `None` if it changes nothing.
    data: Option<Data>,
    /// The first request that was submitted after its client had departed.
    departed: Option<RequestId>,
    /// The first request that was submitted after it had completed, or its Disk was replaced.
    ended: Option<RequestId>,
}

impl Request {
    fn is_older_than(&self, id: RequestId, queue: QueueId) -> bool {
        let departed = self.departed.filter(|_| self.queue == queue);
        self.ended.into_iter().chain(departed).any(|first| first <= id)
    }
}

struct Sector {
    /// All that has landed, in order.
    history: Vec<Data>,
    /// The changes that are not older than an acknowledged one.
    allowed: Vec<RequestId>,
    acknowledged: RequestId,
}

pub struct Model {
    volume: usize,
    /// By id. The first stands for the empty volume.
    requests: Vec<Request>,
    sectors: Vec<Sector>,
    /// The greatest Disk that has had a connection.
    pub writer: Option<DiskId>,
    pub last_acknowledged: Time,
}

impl Model {
    fn new(volume: usize) -> Self {
        let (queue, data) = (QueueId::default(), Some(Data::Zeros));
        let empty = Request { queue, sectors: 0..SECTORS, data, departed: None, ended: Some(1) };
        let sector = |_| Sector { history: vec![Data::Zeros], allowed: vec![0], acknowledged: 0 };
        let sectors = (0..SECTORS).map(sector).collect();
        Self { volume, requests: vec![empty], sectors, writer: None, last_acknowledged: Time::ZERO }
    }

    pub fn next_request(&self) -> RequestId {
        self.requests.len() as RequestId
    }

    pub fn submit(&mut self, queue: QueueId, sectors: Range<usize>, data: Option<Data>) {
        let id = self.next_request();
        if data.is_some() {
            self.sectors[sectors.clone()].iter_mut().for_each(|it| it.allowed.push(id));
        }
        self.requests.push(Request { queue, sectors, data, departed: None, ended: None });
    }

    pub fn note_departure(&mut self, id: RequestId) {
        self.requests[id as usize].departed = Some(self.next_request());
    }

    pub fn note_connection(&mut self, disk: DiskId) {
        let next = self.next_request();
        self.writer = self.writer.max(Some(disk));
        for request in self.requests.iter_mut().filter(|it| it.queue.disk < disk) {
            request.ended.get_or_insert(next);
        }
    }

    pub fn complete(&mut self, id: RequestId, has_succeeded: bool) {
        let next = self.next_request();
        let request = &mut self.requests[id as usize];
        request.ended.get_or_insert(next);
        if !has_succeeded || request.data.is_none() {
            return;
        }
        let queue = request.queue;
        for index in request.sectors.clone() {
            let sector = &mut self.sectors[index];
            sector.allowed.retain(|&it| !self.requests[it as usize].is_older_than(id, queue));
            sector.acknowledged = sector.acknowledged.max(id);
            self.check_sector(index);
            self.last_acknowledged = now();
        }
    }

    pub fn land(&mut self, sector: usize, data: Data) {
        // A write to part of a block puts the other sectors back as they were.
        if data == self.stored(sector) {
            return;
        }
        self.sectors[sector].history.push(data);
        self.check_sector(sector);
        assert!(
            self.sources(sector).any(|it| Some(it.queue.disk) >= self.writer),
            "volume {}: sector {sector} has changed to {data:?}, which is not from the present Disk",
            self.volume
        );
    }

    fn check_sector(&self, sector: usize) {
        assert!(
            self.sources(sector).next().is_some(),
            "volume {}: acknowledged change {} is lost: sector {sector} holds the older {:?}",
            self.volume,
            self.sectors[sector].acknowledged,
            self.stored(sector)
        );
    }

    /// The allowed changes from which a sector's data may have come.
    fn sources(&self, sector: usize) -> impl Iterator<Item = &Request> {
        let allowed = self.sectors[sector].allowed.iter().map(|&id| &self.requests[id as usize]);
        allowed.filter(move |it| it.data == Some(self.stored(sector)))
    }

    pub fn stored(&self, sector: usize) -> Data {
        *self.history(sector).last().unwrap()
    }

    pub fn history(&self, sector: usize) -> &[Data] {
        &self.sectors[sector].history
    }
}
