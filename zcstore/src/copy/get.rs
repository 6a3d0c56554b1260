//! `zcstore get`.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use zcstore_cli::units;
use zcstore_client::{Access, Disk};
use zcstore_client_flags::blame_flags;

use super::destination::Destination;
use super::reader::Reader;
use super::stillness::Stillness;
use super::{check_range, close, progress};
use crate::connect::DiskFlags;

const EXAMPLES: &str = "\
Examples:
  # Copy the whole volume to a raw image
  zcstore get backup.img

  # The same with no relay, from a target that has this key
  zcstore get backup.img --target storage:7420 --psk-file zcstore.key

  # Checksum the first 10 MiB of the volume db
  zcstore get - --volume db --length 10M | sha256sum";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// The file or block device to write, or '-' for standard output; an existing file is replaced
    file: PathBuf,

    /// The byte offset in the volume at which to start reading, such as 4096 or 1G
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = units::size)]
    offset: u64,

    /// How many bytes to copy (default: from --offset to the end of the volume)
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    length: Option<u64>,

    /// Copy the volume even if it has a writer, although the copy can then mix old and new data
    #[arg(long)]
    allow_mixed: bool,

    /// Copy a scratch volume, which holds only what a benchmark or --binary-content has put there
    #[arg(long)]
    allow_scratch: bool,

    /// Overwrite an existing file instead of replacing it, so that a failure loses its old data
    #[arg(long)]
    in_place: bool,

    #[command(flatten)]
    disk: DiskFlags,
}

pub fn run(
    Flags { file: path, offset, length, allow_mixed, allow_scratch, in_place, disk }: &Flags,
) -> anyhow::Result<()> {
    let options = disk.start(Access::ReadOnly)?;
    let mut stillness = (!allow_mixed).then(|| Stillness::begin(&options)).transpose()?;
    let disk = Disk::open(&options).map_err(blame_flags)?;
    ensure!(
        *allow_scratch || !disk.geometry().scratch,
        "the target has only a scratch volume, which is for benchmarks and keeps no data; check its \
         --backing-file, or give --allow-scratch to copy that volume; nothing was copied"
    );
    if let Some(stillness) = &stillness {
        stillness.confirm(&disk)?;
    }
    let capacity = disk.geometry().capacity;
    let length = length.unwrap_or(capacity.saturating_sub(*offset));
    check_range(*offset, length, capacity)?;
    let mut reader = Reader::new(&disk, *offset..offset + length)?;
    let unwritable = || format!("cannot write {}", path.display());
    let mut destination = Destination::open(path, length, *in_place).with_context(unwritable)?;

    let bar = progress(Some(length));
    while let Some(piece) = reader.next()? {
        match &mut stillness {
            // The last piece waits for the verdict, so that a spoilt copy in a pipe is short.
            Some(stillness) if piece.range.end == offset + length => {
                stillness.end(&disk, || {
                    bar.finish_and_clear();
                    reader.finds_again(*offset..offset + length)
                })?
            }
            Some(stillness) => stillness.check_now_and_then(&disk)?,
            None => {}
        }
        let bytes = piece.range.end - piece.range.start;
        match piece.data() {
            Some(data) => destination.write(data),
            None => destination.write_zeros(bytes),
        }
        .with_context(unwritable)?;
        reader.take_back(piece);
        bar.inc(bytes);
    }
    destination.finish().with_context(unwritable)?;
    bar.finish_and_clear();
    drop(reader);
    close(disk);
    Ok(())
}
