//! Ceph's encoding of what clients and OSDs send each other: little-endian numbers, and bytes that
//! follow their count.

pub fn counted(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let bytes = bytes.as_ref();
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

/// What is left of a message.
pub struct Decoder<'a>(pub &'a [u8]);

impl<'a> Decoder<'a> {
    pub fn take(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.0.split_off(..bytes)
    }

    pub fn number(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(*self.take(size_of::<u32>())?.first_chunk()?))
    }

    pub fn long(&mut self) -> Option<u64> {
        Some(u64::from_le_bytes(*self.take(size_of::<u64>())?.first_chunk()?))
    }

    /// The fields of a structure. They follow its version, and the oldest version that can read it.
    pub fn versioned(&mut self) -> Option<Self> {
        self.take(2)?;
        self.counted().map(Self)
    }

    pub fn counted(&mut self) -> Option<&'a [u8]> {
        let bytes = self.number()?;
        self.take(bytes as usize)
    }

    pub fn text(&mut self) -> Option<String> {
        Some(String::from_utf8_lossy(self.counted()?).into())
    }
}
