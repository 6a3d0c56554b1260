//! The Identify command. Each field has its name from the specification beside it.

use super::events::{MAX_REQUESTS, Notice};
use super::{Controller, Namespace, Subject, VERSION};
use crate::command::{ALL_NAMESPACES, Command, NAMESPACE, Page};
use crate::status::Status;
use crate::wire::{Fabric, MAX_ENTRIES, MAX_TRANSFER};

const PAGE_BYTES: usize = 4096;

/// What can be asked for.
const NAMESPACE_DATA: u8 = 0x00;
const CONTROLLER_DATA: u8 = 0x01;
const NAMESPACE_LIST: u8 = 0x02;
const NAMESPACE_IDS: u8 = 0x03;
const COMMAND_SET_NAMESPACE: u8 = 0x05;
const COMMAND_SET_CONTROLLER: u8 = 0x06;

pub const FIRMWARE: &str = env!("CARGO_PKG_VERSION");
/// The only group of namespaces.
pub const ANA_GROUP: u32 = 1;

impl Controller {
    pub(super) fn identify(&self, command: &Command) -> Result<Vec<u8>, Status> {
        let mut page = Page::new(PAGE_BYTES);
        let (wanted, id) = (command.dword(10) as u8, command.namespace.get());
        let is_for_nvm = command.dword(11) >> 24 == 0;
        match (&self.subject, wanted, id) {
            (_, CONTROLLER_DATA, _) => self.describe(&mut page),
            (Subject::Discovery, ..) => return Err(Status::INVALID_FIELD),
            (Subject::Volume(namespace, _), NAMESPACE_DATA, NAMESPACE | ALL_NAMESPACES) => {
                namespace.describe(&mut page)
            }
            (Subject::Volume(namespace, _), NAMESPACE_IDS, NAMESPACE) => {
                page.set(0, [2, 16, 0, 0]).set(4, namespace.id.0); // NGUID
                page.set(20, [3, 16, 0, 0]).set(24, namespace.id.0); // UUID
                page.set(40, [4, 1, 0, 0]); // the NVM command set
            }
            (_, NAMESPACE_LIST, 0) => _ = page.set(0, NAMESPACE.to_le_bytes()),
            (_, NAMESPACE_LIST, ..0xFFFF_FFFE) => {}
            (_, COMMAND_SET_NAMESPACE, NAMESPACE) if is_for_nvm => {}
            // WZSL: 32 MiB, which a command can express with blocks of any size.
            (_, COMMAND_SET_CONTROLLER, _) if is_for_nvm => _ = page.set(1, [13]),
            (_, NAMESPACE_DATA | NAMESPACE_LIST | NAMESPACE_IDS, _) => {
                return Err(Status::INVALID_NAMESPACE);
            }
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(page.0)
    }

    fn describe(&self, page: &mut Page) {
        let in_pages = |bytes: usize| [(bytes / PAGE_BYTES).ilog2() as u8];
        let keyed = if self.fabric == Fabric::Rdma { 1 << 2 } else { 1 << 21 };
        page.set_text(4, 20, "") // SN
            .set_text(24, 40, "zcstore") // MN
            .set_text(64, 8, FIRMWARE) // FR
            .set(78, self.id.to_le_bytes()) // CNTLID
            .set(80, VERSION.to_le_bytes()) // VER
            .set(96, [1]) // CTRATT: host ids of 128 bits
            .set(258, [3, MAX_REQUESTS as u8 - 1]) // ACL, AERL
            .set(320, 10u16.to_le_bytes()) // KAS: a second
            .set(514, MAX_ENTRIES.to_le_bytes()) // MAXCMD
            .set(536, (1u32 | 1 << 20 | keyed).to_le_bytes()) // SGLS
            .set(768, self.connect.subsystem.as_str()) // SUBNQN
            .set(1803, [1]); // MSDBD
        let Subject::Volume(namespace, _) = &self.subject else {
            page.set(77, in_pages(self.exchange.max_transfer())) // MDTS
                .set(92, Notice::List.flag().to_le_bytes()) // OAES
                .set(111, [2]) // CNTRLTYPE
                .set(261, [0b100]); // LPA: offsets
            return;
        };
        let notices = Notice::Namespace.flag() | Notice::Path.flag();
        page.set_text(4, 20, &hex::encode(namespace.id.0)) // SN
            .set(76, [0b1011]) // CMIC: several ports and controllers, and ANA
            .set(77, in_pages(MAX_TRANSFER as usize)) // MDTS
            .set(92, notices.to_le_bytes()) // OAES
            .set(111, [1]) // CNTRLTYPE
            .set(260, [0b11, 0b111]) // FRMW: one slot, read-only; LPA: by namespace, effects, offsets
            .set(342, [10, 0b100_0111]) // ANATT; ANACAP: three states, and a fixed group
            .set(344, ANA_GROUP.to_le_bytes()) // ANAGRPMAX
            .set(348, 1u32.to_le_bytes()) // NANAGRPID
            .set(512, [0x66, 0x44]) // SQES, CQES
            .set(516, NAMESPACE.to_le_bytes()) // NN
            .set(520, [0b1100]) // ONCS: Dataset Management and Write Zeroes
            .set(525, [0b111]) // VWC: there is one, and a flush may name all namespaces
            .set(540, 1u32.to_le_bytes()) // MNAN
            .set(1792, (4 + self.fabric.in_capsule_bytes() / 16).to_le_bytes()) // IOCCSZ
            .set(1796, 1u32.to_le_bytes()); // IORCSZ
    }
}

impl Namespace {
    fn describe(&self, page: &mut Page) {
        let blocks = self.blocks();
        let count = blocks.count().to_le_bytes();
        let preferred = (self.geometry.block_size >> blocks.shift()).clamp(1, 1 << 16) - 1;
        page.set(0, [count; 3].as_flattened()) // NSZE, NCAP, NUSE
            .set(24, [0b1_0000]) // NSFEAT: it has preferred sizes
            .set(30, [1]) // NMIC: several controllers
            .set(33, [0b1000]) // DLFEAT: Write Zeroes can deallocate
            .set(48, (blocks.count() << blocks.shift()).to_le_bytes()) // NVMCAP
            .set(64, [(preferred as u16).to_le_bytes(); 4].as_flattened()) // NPWG, NPWA, NPDG, NPDA
            .set(92, ANA_GROUP.to_le_bytes()) // ANAGRPID
            .set(99, [self.geometry.read_only.into()]) // NSATTR
            .set(104, self.id.0) // NGUID
            .set(130, [blocks.shift() as u8]); // LBADS
    }
}
