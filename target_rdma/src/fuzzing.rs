//! The fuzz targets' way to the readers of content files and of `--config`.

use std::path::Path;

use zcstore_os::Memory;

use crate::config::Config;
use crate::content::Content;

/// The block size that the file declares and the volume that it makes, unless it is refused.
pub fn load(path: &Path) -> Option<(Option<u32>, Vec<u8>)> {
    let content = Content::open(path).ok()?;
    let volume_size = content.volume_size;
    let capacity =
        volume_size.map_or(path.metadata().ok()?.len(), |volume_size| volume_size.capacity);
    let mut bytes = vec![0; capacity as usize];
    if capacity > 0 {
        let volume = Memory::private(bytes.len()).expect("it is no larger than the file");
        content.copy_to(&volume).expect("the file fills it");
        volume.span(0, bytes.len())?.read(&mut bytes);
    }
    Some((volume_size.map(|volume_size| volume_size.block_size), bytes))
}

/// What is wrong with a configuration, if anything. No volume is opened, created or measured.
pub fn mistake_in(path: &Path) -> Option<String> {
    Config::read(path).err().map(|usage| usage.to_string())
}
