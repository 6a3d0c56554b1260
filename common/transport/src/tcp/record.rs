//! The records of an encrypted stream: a length, that many bytes under AES-GCM, and a tag. There is
//! no I/O here.
//!
//! A record's nonce is its place in the stream, so one that is changed, left out, repeated or moved
//! fails to open. Both directions work in a private buffer. A peer could change shared memory under
//! the cipher, and no byte may reach a volume or a region before its tag has been checked.

use std::ops::Range;

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce};
use ring::hkdf::{HKDF_SHA256, Prk};
use zcstore_os::Span;
use zcstore_protocol::control::Role;

use super::spans::{parts, scatter};
use crate::{Error, Result};

/// All of one stream's keys come from it. It is random, and travels only on the control link.
pub type Secret = [u8; 32];

const LENGTH_BYTES: usize = 4;
const TAG_BYTES: usize = 16;
const MAX_RECORD_BYTES: usize = LENGTH_BYTES + MAX_CONTENT_BYTES + TAG_BYTES;
/// A full frame of 4 KiB payloads then takes one system call, and still fits the second-level cache.
const MAX_CONTENT_BYTES: usize = 136 << 10;
/// What an encrypted stream takes of the heap, at each end.
pub const RECORD_BUFFER_BYTES: usize = 3 * MAX_RECORD_BYTES + LENGTH_BYTES;
/// At most 136 GiB, which is less than half of what TLS 1.3 allows one AES-GCM key.
const RECORDS_PER_KEY: u64 = 1 << 20;

/// The keys and nonces of one direction.
struct Sequence {
    secret: Prk,
    sender: Role,
    key: LessSafeKey,
    records: u64,
}

impl Sequence {
    fn new(secret: &Secret, sender: Role) -> Self {
        let secret = Prk::new_less_safe(HKDF_SHA256, secret);
        Self { key: derive_key(&secret, sender, 0), secret, sender, records: 0 }
    }

    fn next(&mut self) -> (&LessSafeKey, Nonce) {
        if self.records.is_multiple_of(RECORDS_PER_KEY) {
            self.key = derive_key(&self.secret, self.sender, self.records / RECORDS_PER_KEY);
        }
        let mut nonce = [0; 12];
        nonce[4..].copy_from_slice(&self.records.to_le_bytes());
        self.records += 1;
        (&self.key, Nonce::assume_unique_for_key(nonce))
    }
}

fn derive_key(secret: &Prk, sender: Role, number: u64) -> LessSafeKey {
    let label = [&[sender as u8][..], &number.to_le_bytes()];
    LessSafeKey::new(secret.expand(&label, &AES_128_GCM).expect("a key is short").into())
}

/// Makes one record at a time.
pub struct Sealer {
    sequence: Sequence,
    record: Box<[u8]>,
    unsent: Range<usize>,
}

impl Sealer {
    /// For what `sender` sends on the stream that has this secret.
    pub fn new(secret: &Secret, sender: Role) -> Self {
        let record = vec![0; MAX_RECORD_BYTES].into();
        Self { sequence: Sequence::new(secret, sender), record, unsent: 0..0 }
    }

    /// Copies in as much of `spans` after `skip` as a record holds, and returns how much that is.
    /// The last record must have gone.
    pub fn gather<'a>(&mut self, spans: impl Iterator<Item = Span<'a>>, skip: usize) -> usize {
        let (mut parts, mut end) = (parts(spans, skip, MAX_CONTENT_BYTES).peekable(), LENGTH_BYTES);
        while let Some(part) = parts.next() {
            if let Some(next) = parts.peek() {
                next.prefetch();
            }
            part.read(&mut self.record[end..][..part.bytes()]);
            end += part.bytes();
        }
        end - LENGTH_BYTES
    }

    /// Makes a record of the `bytes` that have been gathered.
    pub fn seal(&mut self, bytes: usize) {
        let ((key, nonce), length) = (self.sequence.next(), (bytes as u32).to_le_bytes());
        let (start, rest) = self.record.split_at_mut(LENGTH_BYTES + bytes);
        let tag =
            key.seal_in_place_separate_tag(nonce, Aad::from(length), &mut start[LENGTH_BYTES..]);
        start[..LENGTH_BYTES].copy_from_slice(&length);
        rest[..TAG_BYTES].copy_from_slice(tag.expect("a record is short").as_ref());
        self.unsent = 0..LENGTH_BYTES + bytes + TAG_BYTES;
    }

    /// What is left to send of the last record.
    pub fn unsent(&self) -> &[u8] {
        &self.record[self.unsent.clone()]
    }

    /// So much of that has gone.
    pub fn note_sent(&mut self, bytes: usize) {
        self.unsent.start += bytes;
    }
}

/// Takes records in, and hands out the contents of those that are genuine.
pub struct Opener {
    sequence: Sequence,
    buffer: Box<[u8]>,
    /// What is left of the last record's content, and what has come after that record.
    opened: Range<usize>,
    sealed: Range<usize>,
}

impl Opener {
    /// For what `sender` sends on the stream that has this secret.
    pub fn new(secret: &Secret, sender: Role) -> Self {
        let buffer = vec![0; 2 * MAX_RECORD_BYTES + LENGTH_BYTES].into();
        Self { sequence: Sequence::new(secret, sender), buffer, opened: 0..0, sealed: 0..0 }
    }

    /// Opens a record if it needs one and has it whole. Returns whether there is content.
    pub fn open(&mut self) -> Result<bool> {
        if self.opened.is_empty()
            && let Some(end) = self.record_end()?.filter(|&end| end <= self.sealed.end)
        {
            let (key, nonce) = self.sequence.next();
            let (length, rest) = self.buffer[self.sealed.start..end].split_at_mut(LENGTH_BYTES);
            key.open_in_place(nonce, Aad::from(length), rest).map_err(|_| changed())?;
            self.opened = self.sealed.start + LENGTH_BYTES..end - TAG_BYTES;
            self.sealed.start = end;
        }
        Ok(!self.opened.is_empty())
    }

    /// Whether it holds any content, or any part of a record.
    pub fn has_unread(&self) -> bool {
        !self.opened.is_empty() || !self.sealed.is_empty()
    }

    /// Copies content to `spans` after `skip`, and returns how much.
    pub fn scatter<'a>(&mut self, spans: impl Iterator<Item = Span<'a>>, skip: usize) -> usize {
        let bytes = scatter(&self.buffer[self.opened.clone()], spans, skip);
        self.opened.start += bytes;
        bytes
    }

    /// Where the stream's next bytes go, when there is no content.
    ///
    /// In the buffer's second half, it ends with the next record's length. So no record ever has to
    /// be moved to the front, but only those few bytes.
    pub fn room(&mut self) -> Result<&mut [u8]> {
        if self.sealed.len() <= LENGTH_BYTES {
            self.buffer.copy_within(self.sealed.clone(), 0);
            self.sealed = 0..self.sealed.len();
        }
        let end = self.record_end()?.map_or(0, |end| end + LENGTH_BYTES).max(MAX_RECORD_BYTES);
        Ok(&mut self.buffer[self.sealed.end..end])
    }

    /// So much of that room has been filled.
    pub fn note_received(&mut self, bytes: usize) {
        self.sealed.end += bytes;
    }

    /// Where the next record ends, once its length has come.
    fn record_end(&self) -> Result<Option<usize>> {
        let Some(&length) = self.buffer[self.sealed.clone()].first_chunk() else { return Ok(None) };
        match u32::from_le_bytes(length) as usize {
            bytes @ 1..=MAX_CONTENT_BYTES => {
                Ok(Some(self.sealed.start + LENGTH_BYTES + bytes + TAG_BYTES))
            }
            _ => Err(changed()),
        }
    }
}

fn changed() -> Error {
    Error::peer("sent data that was changed on its way")
}

/// The records for each of `contents`.
#[cfg(any(test, fuzzing))]
pub fn seal_all(sealer: &mut Sealer, contents: &[&[u8]]) -> Vec<Vec<u8>> {
    let mut records = Vec::new();
    for content in contents {
        let (mut content, mut sent) = (content.to_vec(), 0);
        while sent < content.len() {
            let bytes = sealer.gather([content.as_mut_slice().into()].into_iter(), sent);
            sealer.seal(bytes);
            records.push(sealer.unsent().to_vec());
            sent += bytes;
        }
    }
    records
}

/// The content of a stream that arrives in these pieces, and whether the stream was refused.
#[cfg(any(test, fuzzing))]
pub fn open_all<'a>(
    opener: &mut Opener,
    mut pieces: impl Iterator<Item = &'a [u8]>,
) -> (Vec<u8>, bool) {
    let (mut content, mut part) = (Vec::new(), [0; 5000]);
    let outcome: Result<()> = pieces.try_for_each(|mut piece| {
        while !piece.is_empty() {
            let bytes = std::io::Read::read(&mut piece, opener.room()?)?;
            opener.note_received(bytes);
            while opener.open()? {
                let bytes = opener.scatter([part.as_mut_slice().into()].into_iter(), 0);
                content.extend(&part[..bytes]);
            }
        }
        Ok(())
    });
    (content, outcome.is_err())
}

#[cfg(test)]
mod tests {
    use std::iter::once;

    use super::*;

    const SECRET: Secret = [7; 32];

    fn ends() -> (Sealer, Opener) {
        (Sealer::new(&SECRET, Role::Relay), Opener::new(&SECRET, Role::Relay))
    }

    #[test]
    fn contents_of_any_size_arrive_however_the_stream_is_cut() {
        for seed in 0..60 {
            let (mut rng, (mut sealer, mut opener)) = (fastrand::Rng::with_seed(seed), ends());
            let mut all = vec![0; 900_000];
            rng.fill(&mut all);
            let (mut rest, mut contents) = (&all[..], Vec::new());
            while !rest.is_empty() {
                let bytes = rng.choice([1, 300, MAX_CONTENT_BYTES - 1, 200_000]).unwrap();
                contents.extend(rest.split_off(..bytes.min(rest.len())));
            }
            let stream = seal_all(&mut sealer, &contents).concat();
            let cut = rng.choice([97, 4096, MAX_RECORD_BYTES + 1, usize::MAX]).unwrap();
            assert!(open_all(&mut opener, stream.chunks(cut)) == (all, false), "seed {seed}");
        }
    }

    #[test]
    fn nothing_of_a_record_with_a_changed_bit_is_handed_out() {
        let stream = seal_all(&mut ends().0, &[b"first", b"second"]).concat();
        for bit in 8 * (LENGTH_BYTES + 5 + TAG_BYTES)..8 * stream.len() {
            let mut changed = stream.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            changed.extend([0; MAX_RECORD_BYTES]);
            assert_eq!(open_all(&mut ends().1, once(&changed[..])), (b"first".into(), true));
        }
    }

    #[test]
    fn a_record_opens_only_in_its_own_place_direction_and_stream() {
        let records = seal_all(&mut ends().0, &[b"a", b"b", b"c"]);
        for order in [[0, 2, 1], [0, 0, 1], [0, 2, 2]] {
            let stream = order.iter().map(|&index| &records[index][..]);
            assert_eq!(open_all(&mut ends().1, stream), (b"a".into(), true));
        }
        for mut other in [Opener::new(&SECRET, Role::Target), Opener::new(&[8; 32], Role::Relay)] {
            assert_eq!(open_all(&mut other, once(&records[0][..])), (Vec::new(), true));
        }
    }

    #[test]
    fn both_ends_change_their_key_at_the_same_record() {
        let (mut sealer, mut opener) = ends();
        sealer.sequence.records = RECORDS_PER_KEY - 1;
        let records = seal_all(&mut sealer, &[b"a", b"b", b"c"]);
        opener.sequence.records = RECORDS_PER_KEY - 1;
        assert_eq!(open_all(&mut opener, once(&records.concat()[..])), (b"abc".into(), false));

        let mut with_first_key = ends().1;
        with_first_key.sequence.records = RECORDS_PER_KEY + 1;
        assert_eq!(open_all(&mut with_first_key, once(&records[2][..])), (Vec::new(), true));
    }
}
