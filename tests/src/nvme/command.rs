//! The commands that a host sends.

/// A submission queue entry, and the data that goes with it.
#[derive(Clone)]
pub struct Command {
    /// Without its id and its descriptor.
    pub entry: [u8; 64],
    /// What the target gets.
    pub data: Vec<u8>,
    /// How much the host expects.
    pub expected_bytes: usize,
}

impl Command {
    /// One with dwords from 10 on.
    pub fn new(opcode: u8, namespace: u32, dwords: &[u32]) -> Self {
        let mut entry = [0; 64];
        (entry[0], entry[1]) = (opcode, 0x40);
        entry[4..8].copy_from_slice(&namespace.to_le_bytes());
        let dwords = Vec::from_iter(dwords.iter().flat_map(|dword| dword.to_le_bytes()));
        entry[40..][..dwords.len()].copy_from_slice(&dwords);
        Self { entry, data: Vec::new(), expected_bytes: 0 }
    }

    /// The same with data for the target.
    pub fn sending(self, data: &[u8]) -> Self {
        Self { data: data.into(), ..self }
    }

    /// The same with room for the target's.
    pub fn expecting(self, expected_bytes: usize) -> Self {
        Self { expected_bytes, ..self }
    }

    /// Connects a queue of 64 entries.
    pub fn connect(
        host: &str,
        subsystem: &str,
        controller: u16,
        queue: u16,
        keep_alive_ms: u32,
    ) -> Self {
        let mut data = [0; 1024];
        data[0] = 1;
        data[16..18].copy_from_slice(&controller.to_le_bytes());
        data[256..][..subsystem.len()].copy_from_slice(subsystem.as_bytes());
        data[512..][..host.len()].copy_from_slice(host.as_bytes());
        let entries = if queue == 0 { 32 } else { 64 };
        Self::new(0x7F, 1, &[u32::from(queue) << 16, entries - 1, keep_alive_ms]).sending(&data)
    }

    /// Sets the controller's configuration: 1 enables it.
    pub fn configure(value: u32) -> Self {
        Self::new(0x7F, 0, &[0, 0x14, 0x46_0000 | value])
    }

    /// Gets its status.
    pub fn controller_status() -> Self {
        Self::new(0x7F, 4, &[0, 0x1C])
    }

    /// Keep Alive.
    pub fn keep_alive() -> Self {
        Self::new(0x18, 0, &[])
    }

    /// Identify: 0 for a namespace, 1 for the controller.
    pub fn identify(what: u32, namespace: u32) -> Self {
        Self::new(0x06, namespace, &[what]).expecting(4096)
    }

    /// Get Log Page.
    pub fn log(page: u8, offset: u32, bytes: usize) -> Self {
        let dwords = bytes as u32 / 4 - 1;
        Self::new(0x02, u32::MAX, &[dwords << 16 | u32::from(page), dwords >> 16, offset])
            .expecting(bytes)
    }

    /// An I/O command for some blocks. `options` are the upper bits of dword 12.
    pub fn for_blocks(opcode: u8, first: u64, blocks: usize, options: u32) -> Self {
        Self::new(opcode, 1, &[first as u32, (first >> 32) as u32, options | (blocks as u32 - 1)])
    }

    /// Reads blocks of this size.
    pub fn read(first: u64, bytes: usize, block_bytes: usize) -> Self {
        Self::for_blocks(0x02, first, bytes / block_bytes, 0).expecting(bytes)
    }

    /// Writes them.
    pub fn write(first: u64, data: &[u8], block_bytes: usize) -> Self {
        Self::for_blocks(0x01, first, data.len() / block_bytes, 0).sending(data)
    }

    /// Flush.
    pub fn flush() -> Self {
        Self::new(0x00, 1, &[])
    }

    /// Deallocates ranges, each a first block and a count.
    pub fn deallocate(ranges: &[(u64, u32)]) -> Self {
        let entry = |&(first, blocks): &(u64, u32)| {
            (u128::from(first) << 64 | u128::from(blocks) << 32).to_le_bytes()
        };
        Self::new(0x09, 1, &[ranges.len() as u32 - 1, 4])
            .sending(&Vec::from_iter(ranges.iter().flat_map(entry)))
    }
}
