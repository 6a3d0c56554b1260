//! The Get Log Page command.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use super::events::Notice;
use super::identify::{ANA_GROUP, FIRMWARE};
use super::{
    ABORT, Controller, EVENT_REQUEST, GET_FEATURES, GET_LOG_PAGE, IDENTIFY, KEEP_ALIVE,
    SET_FEATURES, Subject,
};
use crate::capsule::{Capsule, Response};
use crate::command::{Command, NAMESPACE, Page};
use crate::io::translate::{DATASET_MANAGEMENT, FLUSH, READ, WRITE, WRITE_ZEROES};
use crate::nqn::Nqn;
use crate::status::Status;
use crate::wire::{Fabric, Port};

const ERRORS: u8 = 0x01;
const HEALTH: u8 = 0x02;
const FIRMWARE_SLOTS: u8 = 0x03;
const CHANGED_NAMESPACES: u8 = 0x04;
const EFFECTS: u8 = 0x05;
const ANA: u8 = 0x0C;
const DISCOVERY: u8 = 0x70;

const RETAIN_EVENT: u32 = 1 << 15;
const GROUPS_ONLY: u32 = 1 << 8;

/// The size of the discovery log's header, and of each entry.
const ENTRY_BYTES: usize = 1024;
/// A host reads that header before and after the entries, and one listing does for both.
const LISTING_LIFE: Duration = Duration::from_secs(1);

/// What the host's tenant has done with the volume since the target started.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "each is a count of what it names")]
pub struct Usage {
    pub reads: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub written_bytes: u64,
}

/// One way to one subsystem.
#[derive(Clone, Debug)]
pub struct DiscoveryEntry {
    /// The subsystem.
    pub subsystem: Nqn,
    /// An address that the host can dial.
    pub port: Port,
    /// Whether the host has to use TLS there.
    pub needs_tls: bool,
}

#[derive(Default)]
pub struct Listing {
    entries: Vec<DiscoveryEntry>,
    generation: u64,
    /// When they were found, unless they are known to be out of date.
    pub taken: Option<Instant>,
    /// The command that waits for new ones.
    pub request: Option<Capsule>,
}

impl Controller {
    pub(super) fn needs_listing(&self, command: &Command, now: Instant) -> bool {
        let is_stale = |taken| command.qword(12) == 0 && now - taken > LISTING_LIFE;
        matches!(self.subject, Subject::Discovery)
            && command.dword(10) as u8 == DISCOVERY
            && self.listing.request.is_none()
            && self.listing.taken.is_none_or(is_stale)
    }

    /// Answers [`Need::Listing`](super::Need::Listing).
    pub fn list(&mut self, entries: Vec<DiscoveryEntry>, now: Instant) {
        let mut hasher = DefaultHasher::new();
        entries.iter().for_each(|entry| entry.subsystem.as_str().hash(&mut hasher));
        let (request, generation) = (self.listing.request.take(), hasher.finish() >> 32);
        self.listing = Listing { entries, generation, taken: Some(now), request: None };
        if let Some(request) = request {
            let page = self.log_page(&request.command, Usage::default);
            self.exchange.respond(request, page.map_or_else(Response::from, Response::data));
        }
    }

    pub(super) fn log_page(
        &mut self,
        command: &Command,
        usage: impl Fn() -> Usage,
    ) -> Result<Vec<u8>, Status> {
        let (id, offset) = (command.dword(10) as u8, command.qword(12));
        let bytes = (u64::from((command.qword(10) >> 16) as u32) + 1) * 4;
        if bytes > self.exchange.max_transfer() as u64 || !offset.is_multiple_of(4) {
            return Err(Status::INVALID_FIELD);
        }
        let (bytes, offset) = (bytes as usize, usize::try_from(offset).unwrap_or(usize::MAX));
        let part = match (&self.subject, id) {
            (Subject::Discovery, DISCOVERY) => self.listing.part(offset, bytes),
            (Subject::Discovery, _) => return Err(Status::INVALID_LOG_PAGE),
            (Subject::Volume(..), _) => {
                self.whole_page(command, usage)?.0.get(offset..).map(Vec::from)
            }
        };
        let mut part = part.ok_or(Status::INVALID_FIELD)?;
        part.resize(bytes, 0);
        if command.dword(10) & RETAIN_EVENT == 0 {
            self.events.note_read(id);
        }
        Ok(part)
    }

    fn whole_page(&self, command: &Command, usage: impl Fn() -> Usage) -> Result<Page, Status> {
        let mut page = Page::new(4096);
        match command.dword(10) as u8 {
            ERRORS => {}
            HEALTH => {
                let Usage { reads, read_bytes, writes, written_bytes } = usage();
                let units = |bytes: u64| bytes.div_ceil(512_000).to_le_bytes();
                page.set(3, [100]); // all of the spare is left
                page.set(32, units(read_bytes)).set(48, units(written_bytes));
                page.set(64, reads.to_le_bytes()).set(80, writes.to_le_bytes());
            }
            FIRMWARE_SLOTS => _ = page.set(0, [1]).set_text(8, 8, FIRMWARE),
            CHANGED_NAMESPACES => {
                page.set(0, [self.events.is_unread(Notice::Namespace).into()]);
            }
            EFFECTS => {
                let admin = [
                    GET_LOG_PAGE,
                    IDENTIFY,
                    ABORT,
                    SET_FEATURES,
                    GET_FEATURES,
                    EVENT_REQUEST,
                    KEEP_ALIVE,
                ];
                for opcode in admin {
                    page.set(4 * usize::from(opcode), [1]);
                }
                // The second bit says that it may change blocks.
                for (opcode, effects) in
                    [(FLUSH, 1), (READ, 1), (WRITE, 3), (WRITE_ZEROES, 3), (DATASET_MANAGEMENT, 3)]
                {
                    page.set(1024 + 4 * usize::from(opcode), [effects]);
                }
            }
            ANA => {
                let changes = 1 + u8::from(self.is_optimized);
                page.set(0, [changes]).set(8, [1]);
                page.set(16, ANA_GROUP.to_le_bytes()).set(24, [changes]);
                page.set(32, [if self.is_optimized { 1 } else { 2 }]);
                if command.dword(10) & GROUPS_ONLY == 0 {
                    page.set(20, [1]).set(48, NAMESPACE.to_le_bytes());
                }
            }
            _ => return Err(Status::INVALID_LOG_PAGE),
        }
        Ok(page)
    }
}

impl Listing {
    /// The discovery log from `offset` on, and at least `bytes` of it if it has them.
    fn part(&self, offset: usize, bytes: usize) -> Option<Vec<u8>> {
        let last = offset.checked_add(bytes)?.div_ceil(ENTRY_BYTES).min(self.entries.len() + 1);
        let record = |index: usize| match index.checked_sub(1) {
            Some(index) => self.entries[index].encode().0,
            None => {
                let mut header = Page::new(ENTRY_BYTES);
                header.set(0, self.generation.to_le_bytes());
                header.set(8, (self.entries.len() as u64).to_le_bytes());
                header.0
            }
        };
        let records = (offset / ENTRY_BYTES..last).flat_map(record);
        Some(records.skip(offset % ENTRY_BYTES).collect())
    }
}

impl DiscoveryEntry {
    fn encode(&self) -> Page {
        let (Port { fabric, address }, mut page) = (self.port, Page::new(ENTRY_BYTES));
        let mut hasher = DefaultHasher::new();
        (fabric as u8, address).hash(&mut hasher);
        page.set(0, [if fabric == Fabric::Tcp { 3 } else { 1 }]) // TRTYPE
            .set(1, [if address.is_ipv4() { 1 } else { 2 }, 2]) // ADRFAM, SUBTYPE
            // TREQ: whether it needs TLS, and that flow control can be turned off. At "not required",
            // libnvme would insist on TLS.
            .set(3, [0b100 | u8::from(self.needs_tls)])
            .set(4, (hasher.finish() as u16 >> 1).to_le_bytes()) // PORTID
            .set(6, u16::MAX.to_le_bytes()) // CNTLID: any
            .set(8, 32u16.to_le_bytes()) // ASQSZ
            .set_text(32, 32, &address.port().to_string()) // TRSVCID
            .set(256, self.subsystem.as_str()) // SUBNQN
            .set_text(512, 256, &address.ip().to_string()); // TRADDR
        match fabric {
            Fabric::Tcp => page.set(768, [if self.needs_tls { 2 } else { 0 }]), // SECTYPE
            Fabric::Rdma => page.set(768, [1, 1, 1]), // reliable, any provider, RDMA CM
        };
        page
    }
}
