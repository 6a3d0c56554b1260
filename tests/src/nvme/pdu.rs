//! NVMe/TCP's PDUs, as a host writes and reads them.

use super::Command;

/// Whether PDUs have both digests, or neither.
#[derive(Clone, Copy, Debug, Default)]
pub struct Digests(pub bool);

/// What a target sends.
#[derive(Debug)]
#[expect(missing_docs, reason = "the fields have the specification's meanings")]
pub enum Pdu {
    Greeting,
    Termination(u8),
    Response { id: u16, status: u16, may_retry: bool, result: u64, head: u16 },
    Data { id: u16, data: Vec<u8>, is_success: bool },
    ReadyToTransfer { id: u16, tag: u16, bytes: usize },
}

fn number<const N: usize>(bytes: &[u8], offset: usize) -> u64 {
    bytes[offset..offset + N].iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl Digests {
    fn of(self, bytes: &[u8]) -> Vec<u8> {
        let digest = crc_fast::crc32_iscsi(bytes).to_le_bytes();
        if self.0 && !bytes.is_empty() { digest.into() } else { Vec::new() }
    }

    fn pdu(self, kind: u8, header: &[u8], data: &[u8]) -> Vec<u8> {
        let (length, trailer) = (8 + header.len(), self.of(data));
        let offset = length + 4 * usize::from(self.0);
        let flags = u8::from(self.0) | u8::from(!trailer.is_empty()) << 1;
        let start = [kind, flags, length as u8, if data.is_empty() { 0 } else { offset as u8 }];
        let header =
            [&start, &((offset + data.len() + trailer.len()) as u32).to_le_bytes(), header]
                .concat();
        [&header, &self.of(&header), data, &trailer].concat()
    }

    /// The ICReq that asks for them.
    pub fn greeting(self) -> Vec<u8> {
        let mut header = [0; 120];
        header[3] = 3 * u8::from(self.0);
        Self(false).pdu(0, &header, &[])
    }

    /// A command's capsule.
    pub fn capsule(self, command: &Command, id: u16, has_data: bool) -> Vec<u8> {
        let (mut entry, bytes) = (command.entry, command.data.len().max(command.expected_bytes));
        entry[2..4].copy_from_slice(&id.to_le_bytes());
        entry[32..36].copy_from_slice(&(bytes as u32).to_le_bytes());
        let has_data = has_data && !command.data.is_empty();
        entry[39] = if has_data { 0x01 } else { 0x5A };
        self.pdu(4, &entry, if has_data { &command.data } else { &[] })
    }

    /// An H2CData PDU.
    pub fn data(self, id: u16, tag: u16, offset: usize, data: &[u8]) -> Vec<u8> {
        let fields = [u32::from(id) | u32::from(tag) << 16, offset as u32, data.len() as u32, 0];
        self.pdu(6, fields.map(u32::to_le_bytes).as_flattened(), data)
    }

    /// Takes the first PDU out of `input`, if all of it is there.
    pub fn take(self, input: &mut Vec<u8>) -> Option<Pdu> {
        let bytes = number::<4>(input.get(..8)?, 4) as usize;
        let pdu = Vec::from_iter((input.len() >= bytes).then(|| input.drain(..bytes))?);
        let (header, rest) = pdu.split_at(pdu[2].into());
        assert!(
            matches!(pdu[0], 1 | 3) || rest.starts_with(&self.of(header)),
            "a header's digest is wrong"
        );
        let half = |offset| number::<2>(header, offset) as u16;
        Some(match pdu[0] {
            1 => Pdu::Greeting,
            3 => Pdu::Termination(pdu[8]),
            5 => Pdu::Response {
                id: half(20),
                status: half(22) >> 1 & 0x7FF,
                may_retry: half(22) >> 15 == 0,
                result: number::<8>(header, 8),
                head: half(16),
            },
            7 => {
                let (data, trailer) =
                    pdu[pdu[3].into()..].split_at(number::<4>(header, 16) as usize);
                assert_eq!(trailer, self.of(data), "a data digest is wrong");
                Pdu::Data { id: half(8), data: data.into(), is_success: pdu[1] & 8 != 0 }
            }
            9 => Pdu::ReadyToTransfer {
                id: half(8),
                tag: half(10),
                bytes: number::<4>(header, 16) as usize,
            },
            kind => panic!("a target has sent a PDU of type {kind}"),
        })
    }
}
