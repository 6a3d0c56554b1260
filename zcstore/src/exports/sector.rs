//! The sector size of a vhost or ublk device.

use clap::Args;
use zcstore_cli::{Usage, units};

const SMALLEST: u32 = 512;
const LARGEST: u32 = 4096;

#[derive(Debug, Args)]
pub struct SectorFlag {
    /// The device's sector size: 512, 1024, 2048 or 4096 (default: 512; with --shared, no less than
    /// the volume's block size)
    #[arg(long, value_name = "SIZE", value_parser = parse)]
    logical_block_size: Option<u32>,
}

impl SectorFlag {
    /// The sector size for a disk that takes no write of less than `smallest_write` bytes.
    pub fn choose(&self, smallest_write: u32) -> Result<u32, Usage> {
        let size = self.logical_block_size.unwrap_or(smallest_write.clamp(SMALLEST, LARGEST));
        let fix = match smallest_write {
            ..=LARGEST => "leave --logical-block-size out",
            _ => "leave --shared out",
        };
        check(size, smallest_write, fix).map(|()| size)
    }
}

/// Refuses sectors that two writers could undo for each other. `fix` is one way out.
pub fn check(size: u32, smallest_write: u32, fix: &str) -> Result<(), Usage> {
    if size >= smallest_write {
        return Ok(());
    }
    Err(Usage::new(format!(
        "with --shared, sectors of {size} bytes would be parts of the volume's blocks of \
         {smallest_write}, and writers could undo each other's; {fix}, or give the volume a block \
         size of {size}"
    )))
}

fn parse(text: &str) -> Result<u32, String> {
    match units::size(text)? {
        size @ (512 | 1024 | 2048 | 4096) => Ok(size as u32),
        _ => Err("a logical block has 512, 1024, 2048 or 4096 bytes".into()),
    }
}
