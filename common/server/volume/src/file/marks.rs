//! What a target leaves with a volume so that its next run knows what has happened.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};

use zcstore_os::{disk, host};
use zcstore_protocol::control::VolumeId;

use super::record_store::{Places, RecordStore};
use crate::words::Words;

const LOST_ROOM: usize = 48;
const RAW_VERSION: &str = "zcstore-raw-1";

/// Each of the first two is in the usual store, and also in the state folder: the volume's own disk
/// may take nothing more, and `cp -a` replaces the attributes.
pub struct Marks {
    /// A sync has failed. Linux reports that only once, so the next run's syncs would succeed although
    /// writes are gone. The mark changes the name of the volume's cache, as a reboot does, and a client
    /// with unflushed writes then refuses to go on.
    lost: [RecordStore; 2],
    /// Another program has overwritten the file. The mark changes the volume's id.
    overwritten: [RecordStore; 2],
    /// The volume has been served writable at this size, so whatever its bytes look like, its clients
    /// have written them.
    raw: RecordStore,
    /// The volume's id, as it was when it was opened.
    pub volume: VolumeId,
}

impl Marks {
    pub fn read(places: Places<'_>, file: &File) -> Self {
        let twice = |kind, room| {
            [places, Places { file: None, ..places }].map(|at| RecordStore::new(at, kind, room))
        };
        let overwritten = twice("overwritten", 0);
        let mark = overwritten.iter().rev().find_map(|store| store.read(file).ok()?);
        let volume = mark.map_or(places.volume, |mark| VolumeId(mix(places.volume.0, mark)));
        let raw = RecordStore::new(places, "raw", 0);
        Self { lost: twice("lost", LOST_ROOM), overwritten, raw, volume }
    }

    pub fn reserve(&self, file: &File) {
        self.lost[0].reserve(file);
    }

    /// The name of the volume's cache, given the name that it has from this boot.
    pub fn name_cache(&self, file: &File, of_boot: [u8; 16]) -> [u8; 16] {
        self.lost.iter().filter_map(|store| store.read(file).ok()?).fold(of_boot, mix)
    }

    pub fn note_loss(&self, file: &File) -> io::Result<()> {
        leave(&self.lost, "zcstore-lost-1", file)
    }

    pub fn note_overwriting(&self, file: &File) -> io::Result<()> {
        leave(&self.overwritten, "zcstore-overwritten-1", file)
    }

    /// Gives a new file an id that no earlier one has had, even with the same inode.
    pub fn renew(places: Places<'_>, file: &File) -> io::Result<()> {
        let line = random_mark("zcstore-overwritten-1")?;
        RecordStore::new(places, "overwritten", 0).write(file, line.as_bytes())
    }

    /// Without the mark, the worst that can happen is a refusal that says what to do.
    pub fn note_raw(&self, file: &File, bytes: u64) {
        let line = format!("{RAW_VERSION} {} {bytes}\n", hex::encode(self.volume.0));
        if self.raw.read(file).ok().flatten().as_deref() != Some(line.as_bytes()) {
            let _ = self.raw.write(file, line.as_bytes());
        }
    }

    /// Whether its clients have written it, unless there is no mark. A container that has been copied
    /// over it since has another size, and data where growth leaves a hole.
    pub fn is_raw(&self, mut file: &File) -> Option<bool> {
        let line = self.raw.read(file).ok()??;
        let mut words = Words::of(&line)?;
        let (version, volume, bytes) = (words.next()?, words.id()?, words.number()?);
        let present = file.seek(SeekFrom::End(0)).ok()?;
        let is_device = !file.metadata().ok()?.is_file();
        let has_only_grown =
            present >= bytes && (is_device || matches!(disk::next_data(file, bytes), Ok(None)));
        Some(version == RAW_VERSION && volume == self.volume.0 && has_only_grown)
    }
}

fn mix(name: [u8; 16], mark: Vec<u8>) -> [u8; 16] {
    host::digest(&hex::encode([&name, &mark[..]].concat()))
}

fn random_mark(version: &str) -> io::Result<String> {
    Ok(format!("{version} {}\n", hex::encode(host::random::<16>()?)))
}

fn leave(stores: &[RecordStore; 2], version: &str, file: &File) -> io::Result<()> {
    let line = random_mark(version)?;
    let [usual, spare] = stores.each_ref().map(|store| store.write(file, line.as_bytes()));
    usual.or(spare)
}
