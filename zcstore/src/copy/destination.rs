//! What `zcstore get` writes. Whatever can be refused is refused before the first byte, and a copy
//! that fails never looks complete.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use rustix::fs::{FallocateFlags, fallocate};
use zcstore_os::disk::is_zero;
use zcstore_volume::is_among_devices;

use super::draft::{Draft, NEW_MODE};
use super::reservation::Reservation;
use super::{CHUNK_BYTES, standard_stream};

static ZEROS: [u8; CHUNK_BYTES] = [0; _];

/// A disk's partition table and superblocks are within this many bytes of its start.
const LABEL_BYTES: u64 = 1 << 20;

pub struct Destination {
    file: File,
    kind: Kind,
    /// For what is being replaced or overwritten.
    reservation: Option<Reservation>,
}

enum Kind {
    /// It starts empty, so a hole is left by seeking.
    Draft(Draft),
    /// The same, and it has its name already.
    InPlace(Unfinished),
    /// It has its length whatever happens, so its labels are zeros until all the rest is there.
    Device {
        labels_end: u64,
        labels: Vec<(u64, Vec<u8>)>,
    },
    Stream,
    Terminal,
}

/// Empties a file that was not finished.
struct Unfinished(Option<File>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        // If this fails, the file is still shorter than the copy.
        let _ = self.0.take().map(|file| file.set_len(0));
    }
}

impl Destination {
    /// One that will get `length` bytes.
    pub fn open(path: &Path, length: u64, in_place: bool) -> anyhow::Result<Self> {
        let descriptor = descriptor_at(path);
        let is_stdout = path == "-"
            || descriptor.is_some() && descriptor == descriptor_at(Path::new("/proc/self/fd/1"));
        let file = match is_stdout {
            true => standard_stream(io::stdout())?,
            false => match File::options().write(true).open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Self::create(path),
                opened => opened?,
            },
        };
        let file_type = file.metadata()?.file_type();
        let is_storage = file_type.is_file() || file_type.is_block_device();
        let reservation = is_storage.then(|| Reservation::to_write(&file)).transpose()?;
        let destination = match file_type {
            _ if file_type.is_block_device() => Self::device(file, length)?,
            _ if file_type.is_file() && !is_stdout => {
                // Opened anew, it has lost the descriptor's position, and whether that appends.
                ensure!(
                    descriptor.is_none(),
                    "it names the descriptor of a file; give `-`, and redirect standard output to that"
                );
                Self::replace(path, file, in_place)?
            }
            _ if file.is_terminal() => Self::new(file, Kind::Terminal),
            _ => Self::new(file, Kind::Stream),
        };
        Ok(Self { reservation, ..destination })
    }

    fn new(file: File, kind: Kind) -> Self {
        Self { file, kind, reservation: None }
    }

    fn create(path: &Path) -> anyhow::Result<Self> {
        if let Ok(target) = path.read_link() {
            return Self::create(&path.with_file_name("").join(target));
        }
        ensure!(!is_among_devices(path), "there is no such device; check its name with `lsblk`");
        match Draft::create(path) {
            Ok(draft) => Self::draft(draft),
            Err(_) => Self::in_place(
                File::options().write(true).create_new(true).mode(NEW_MODE).open(path)?,
            ),
        }
    }

    fn replace(path: &Path, old: File, in_place: bool) -> anyhow::Result<Self> {
        if in_place {
            return Self::in_place(old);
        }
        match Draft::replace(path, &old) {
            Ok(draft) => Self::draft(draft),
            Err(_) if old.metadata()?.len() == 0 => Self::in_place(old),
            Err(why) => bail!(
                "no new file can take its place, since {why:#}; choose a new name, or give --in-place \
                 to overwrite it, which loses its old data even if the copy fails"
            ),
        }
    }

    fn draft(draft: Draft) -> anyhow::Result<Self> {
        Ok(Self::new(draft.file().try_clone()?, Kind::Draft(draft)))
    }

    fn in_place(file: File) -> anyhow::Result<Self> {
        file.set_len(0)?;
        Ok(Self::new(file.try_clone()?, Kind::InPlace(Unfinished(Some(file)))))
    }

    fn device(mut file: File, length: u64) -> anyhow::Result<Self> {
        let (start, end) = (file.stream_position()?, file.seek(SeekFrom::End(0))?);
        file.seek(SeekFrom::Start(start))?;
        ensure!(
            length <= end - start,
            "it has room for {} bytes, and the copy has {length}; nothing was copied",
            end - start
        );
        Ok(Self::new(file, Kind::Device { labels_end: start + LABEL_BYTES, labels: Vec::new() }))
    }

    pub fn write(&mut self, data: &[u8]) -> io::Result<()> {
        match &mut self.kind {
            Kind::Terminal if !is_text(data) => return Err(not_text()),
            Kind::Terminal | Kind::Stream => return self.file.write_all(data),
            _ if is_zero(data) => {}
            Kind::Device { labels_end, labels } => match self.file.stream_position()? {
                position if position < *labels_end => labels.push((position, data.to_vec())),
                _ => return self.file.write_all(data),
            },
            Kind::Draft(_) | Kind::InPlace(_) => return self.file.write_all(data),
        }
        self.write_zeros(data.len() as u64)
    }

    pub fn write_zeros(&mut self, bytes: u64) -> io::Result<()> {
        const PUNCH: FallocateFlags = FallocateFlags::PUNCH_HOLE.union(FallocateFlags::KEEP_SIZE);
        let is_done = match self.kind {
            Kind::Draft(_) | Kind::InPlace(_) => true,
            Kind::Device { .. } => {
                fallocate(&self.file, PUNCH, (&self.file).stream_position()?, bytes).is_ok()
            }
            Kind::Stream => false,
            Kind::Terminal => return Err(not_text()),
        };
        match is_done {
            true => self.file.seek_relative(bytes as i64),
            false => (0..bytes).step_by(CHUNK_BYTES).try_for_each(|done| {
                self.file.write_all(&ZEROS[..CHUNK_BYTES.min((bytes - done) as usize)])
            }),
        }
    }

    /// Returns once the copy would survive a loss of power.
    pub fn finish(self) -> anyhow::Result<()> {
        let Self { mut file, kind, reservation } = self;
        if matches!(kind, Kind::Draft(_) | Kind::InPlace(_)) {
            let end = file.stream_position()?;
            file.set_len(end)?;
        }
        match kind {
            Kind::Draft(draft) => draft.commit()?,
            Kind::InPlace(mut unfinished) => file.sync_all().map(|()| unfinished.0 = None)?,
            Kind::Device { labels, .. } => {
                file.sync_all()?;
                labels
                    .iter()
                    .try_for_each(|(position, data)| file.write_all_at(data, *position))?;
                file.sync_all()?;
            }
            // Standard output can be a file, whose disk may only now turn out to be full.
            Kind::Stream if reservation.is_some() => file.sync_all()?,
            Kind::Stream | Kind::Terminal => {}
        }
        Ok(())
    }
}

/// The `/proc/PID/fd/N` that `path` is or leads to, as `/dev/stdout` does.
fn descriptor_at(path: &Path) -> Option<PathBuf> {
    const MAX_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.with_file_name(link.read_link().ok()?));
    std::iter::successors(Some(path.into()), follow).take(MAX_LINKS).find_map(|link| {
        let folder = link.with_file_name(".").canonicalize().ok()?;
        (folder.starts_with("/proc") && folder.ends_with("fd"))
            .then_some(folder.join(link.file_name()?))
    })
}

/// Whether a terminal would show it, and take none of it for a command.
fn is_text(data: &[u8]) -> bool {
    String::from_utf8_lossy(data).chars().all(|c| !c.is_control() || "\t\r\n".contains(c))
}

fn not_text() -> io::Error {
    io::Error::other(
        "it is a terminal, and the data is not text; redirect it, or pipe it to `od -c`",
    )
}
