//! What `imago` does not check or explain about a qcow2 image. It reads an encrypted image's
//! ciphertext as data, and whatever lies beyond the end of the file as zeros.
//!
//! The format is specified in `docs/interop/qcow2` of QEMU's source.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Context, bail, ensure};
use miniz_oxide::inflate::decompress_to_vec_with_limit;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::OR_RAW;

pub const DAMAGED: &str = "it is a damaged qcow2 image (see `qemu-img check`; --format raw stores \
                           a file's bytes as they are)";
const CONVERT: &str = "convert it with `qemu-img convert -f qcow2 -O raw`";

/// What each bit of the incompatible features says of an image, and the fix.
const FEATURES: [(&str, &str); 5] = [
    ("that was not closed cleanly", "repair it with `qemu-img check -r all`"),
    ("that is marked as corrupt", "repair it with `qemu-img check -r all`"),
    ("whose data is in another file", CONVERT),
    ("that is compressed with zstd", CONVERT),
    ("with subclusters", CONVERT),
];

/// The parts of an entry of an L1 or L2 table.
const OFFSET: u64 = 0x00FF_FFFF_FFFF_FE00;
const IS_COMPRESSED: u64 = 1 << 62;
const IS_ZERO: u64 = 1;
const ENTRY_BYTES: u64 = 8;
const SECTOR: u64 = 512;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Fields {
    magic: [u8; 4],
    version: U32,
    backing_file_offset: U64,
    backing_file_size: U32,
    cluster_bits: U32,
    size: U64,
    crypt_method: U32,
    l1_size: U32,
    l1_table_offset: U64,
    refcount_table_offset: U64,
    refcount_table_clusters: U32,
    snapshots: [u8; 12],
    // Version 2 lacks the rest.
    incompatible_features: U64,
    other_features: [u8; 16],
    refcount_order: U32,
}

pub struct Header {
    file: File,
    pub file_bytes: u64,
    fields: Fields,
    cluster_bytes: u64,
}

impl Header {
    pub fn read(file: File, file_bytes: u64) -> anyhow::Result<Self> {
        let mut fields = Fields::new_zeroed();
        file.read_exact_at(fields.as_mut_bytes(), 0).context(DAMAGED)?;
        if fields.version == 2 {
            (fields.incompatible_features, fields.refcount_order) = (0.into(), 4.into());
        }
        ensure!(&fields.magic == b"QFI\xFB", "it is not a qcow2 image");
        ensure!(
            (9..=21).contains(&fields.cluster_bits.get()) && fields.refcount_order <= 6,
            DAMAGED
        );
        Ok(Self { file, file_bytes, cluster_bytes: 1 << fields.cluster_bits.get(), fields })
    }

    pub fn check_features(&self) -> anyhow::Result<()> {
        let Fields { crypt_method, backing_file_offset, incompatible_features, .. } = self.fields;
        let mut features = FEATURES.iter().enumerate();
        let (what, fix) =
            match features.find(|(bit, _)| incompatible_features.get() >> bit & 1 == 1) {
                Some((_, &feature)) => feature,
                None if crypt_method != 0 => ("that is encrypted", CONVERT),
                None if backing_file_offset != 0 => ("that needs a backing file", CONVERT),
                None => return Ok(()),
            };
        bail!("it is a qcow2 image {what}; {fix}, {OR_RAW}")
    }

    /// Whether the file goes on after the image has ended, to a length that a disk would have.
    pub fn may_start_a_raw_disk(&self) -> bool {
        (self.file_bytes.is_multiple_of(1 << 20) || self.file_bytes > self.fields.size.get())
            && self.is_free((self.file_bytes - 1) / self.cluster_bytes).unwrap_or(false)
    }

    /// Whether the image counts no reference to a cluster of the file.
    fn is_free(&self, cluster: u64) -> io::Result<bool> {
        let first_bit = cluster << self.fields.refcount_order.get();
        let (index, within) =
            (first_bit / 8 / self.cluster_bytes, first_bit / 8 % self.cluster_bytes);
        let table_bytes = u64::from(self.fields.refcount_table_clusters) * self.cluster_bytes;
        if index * ENTRY_BYTES >= table_bytes {
            return Ok(true);
        }
        let block = self.entry(self.fields.refcount_table_offset.get(), index)?;
        let mut count = vec![0; (1usize << self.fields.refcount_order.get()).div_ceil(8)];
        if block != 0 {
            self.file.read_exact_at(&mut count, block.saturating_add(within))?;
        }
        Ok(count.iter().all(|&byte| byte == 0))
    }

    /// Fails unless every table and every cluster of the disk lies within the file.
    pub fn check_tables(&self) -> anyhow::Result<()> {
        const TRUNCATED: &str =
            "it is a qcow2 image that has been cut short or damaged; fetch it again";
        let (size, entries) = (self.fields.size.get(), self.cluster_bytes / ENTRY_BYTES);
        let tables = size.div_ceil(entries * self.cluster_bytes);
        ensure!(tables <= self.fields.l1_size.get().into(), DAMAGED);
        let mut table = vec![U64::ZERO; entries as usize];
        for index in 0..tables {
            let place = self.entry(self.fields.l1_table_offset.get(), index).context(TRUNCATED)?;
            if place & OFFSET == 0 {
                continue;
            }
            self.file.read_exact_at(table.as_mut_bytes(), place & OFFSET).context(TRUNCATED)?;
            let starts =
                (index * entries * self.cluster_bytes..size).step_by(self.cluster_bytes as usize);
            for (start, entry) in starts.zip(&table) {
                let bytes = self.cluster_bytes.min(size - start);
                ensure!(self.holds(entry.get(), bytes), TRUNCATED);
            }
        }
        Ok(())
    }

    /// Whether the file has the first `bytes` of the cluster that an L2 entry describes.
    fn holds(&self, entry: u64, bytes: u64) -> bool {
        if entry & IS_COMPRESSED == 0 {
            let offset = entry & OFFSET;
            return entry & IS_ZERO != 0 || offset == 0 || offset + bytes <= self.file_bytes;
        }
        let (descriptor, offset_bits) =
            (entry % IS_COMPRESSED, 70 - self.fields.cluster_bits.get());
        let (sectors, offset) = ((descriptor >> offset_bits) + 1, descriptor % (1 << offset_bits));
        (offset / SECTOR + sectors) * SECTOR <= self.file_bytes || self.ends_with_stream(offset)
    }

    /// The file may end within its last compressed sector, so only unpacking tells what is missing.
    fn ends_with_stream(&self, offset: u64) -> bool {
        let mut packed = vec![0; self.file_bytes.saturating_sub(offset) as usize];
        self.file.read_exact_at(&mut packed, offset).is_ok()
            && decompress_to_vec_with_limit(&packed, 2 * self.cluster_bytes as usize).is_ok()
    }

    fn entry(&self, table: u64, index: u64) -> io::Result<u64> {
        let mut entry = U64::ZERO;
        self.file.read_exact_at(entry.as_mut_bytes(), table.saturating_add(index * ENTRY_BYTES))?;
        Ok(entry.get())
    }
}
