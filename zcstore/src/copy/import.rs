//! Fills a pool's new volume from a file, for `zcstore volume create --from`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use zcstore_cli::Usage;
use zcstore_client::{NewVolume, Pools};
use zcstore_client_flags::blame_flags;
use zcstore_os::disk::is_zero;

use super::source::{Chunk, Format, Source};
use super::writer::Writer;
use super::{CHUNK_BYTES, progress};

const SECTOR_BYTES: u64 = 512;

pub struct Image<'a> {
    path: &'a Path,
    source: Source,
}

impl<'a> Image<'a> {
    pub fn open(path: &'a Path, format: Option<Format>, allow_mixed: bool) -> anyhow::Result<Self> {
        let source = Source::open(path, format, allow_mixed).with_context(|| unreadable(path))?;
        ensure!(
            source.length != Some(0),
            "{}: it is empty, so check the program that writes it",
            unreadable(path)
        );
        Ok(Self { path, source })
    }

    /// Returns whether the volume is new. `size` is what the user has given, if anything.
    pub fn import(
        mut self,
        pools: &Pools,
        name: &str,
        size: Option<u64>,
        allow_oversize: bool,
    ) -> anyhow::Result<bool> {
        let size = match (self.source.length, size) {
            (Some(length), Some(size)) if size < length => {
                bail!(Usage::new(format!(
                    "the image has {length} bytes, which is more than --size; nothing shrinks a disk"
                )))
            }
            // Nothing else could tell a pipe that has failed half way from one that has ended.
            (None, None) => bail!(Usage::new(
                "the length of a pipe is not known; give the image's exact size as --size"
            )),
            (Some(length), None) => length.next_multiple_of(SECTOR_BYTES),
            (_, Some(size)) => size,
        };
        self.source.check_structure(size).with_context(|| unreadable(self.path))?;
        let mut new = NewVolume::empty(size);
        new.allow_oversize = allow_oversize;
        let source = self.path.file_name().unwrap_or_default().to_string_lossy();
        let import = pools.import(name, &new, &source).map_err(blame_flags)?;
        self.copy(Writer::new(import.disk())?, size)
            .with_context(|| format!("volume '{name}' has not been created"))?;
        Ok(import.publish()?)
    }

    fn copy(&mut self, mut writer: Writer, size: u64) -> anyhow::Result<()> {
        let length = self.source.length.unwrap_or(size);
        let advice = self.source.length.map_or("; --size must be its exact size", |_| "");
        let (bar, mut at) = (progress(Some(length)), 0);
        loop {
            let (mut buffer, wanted) =
                (writer.take_buffer()?, CHUNK_BYTES - at as usize % CHUNK_BYTES);
            let chunk = self
                .source
                .read(&mut buffer[..wanted], 1)
                .with_context(|| unreadable(self.path))?;
            let (bytes, is_hole) = match chunk {
                Chunk::Data(0) => break,
                Chunk::Data(bytes) => (bytes as u64, is_zero(&buffer[..bytes])),
                Chunk::Hole(bytes) => (bytes, true),
            };
            ensure!(bytes <= length - at, "the input is longer than {length} bytes{advice}");
            match is_hole {
                // A new volume reads as zeros already.
                true => writer.skip(buffer),
                false => writer.write(at..at + bytes, buffer)?,
            }
            at += bytes;
            bar.set_position(at);
        }
        ensure!(at == length, "the input has ended after {at} of {length} bytes{advice}");
        writer.finish()?;
        bar.finish_and_clear();
        Ok(())
    }
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
