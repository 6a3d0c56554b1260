//! Lets the target's next run know that a sync has failed.
//!
//! Linux reports such a failure only once, so that run's syncs would succeed although writes are
//! gone. The mark changes the name of the volume's cache, as a reboot does, and a client with
//! unflushed writes then refuses to go on.

use std::fs::File;
use std::io;

use zcstore_os::host;

use super::record_store::{Places, RecordStore};

const VERSION: &str = "zcstore-lost-1";
const ROOM: usize = 48;

/// The usual store, and one in the state folder in case the volume's own disk takes nothing more.
pub struct LossMark([RecordStore; 2]);

impl LossMark {
    pub fn new(places: Places<'_>) -> Self {
        Self([places, Places { file: None, ..places }].map(|at| RecordStore::new(at, "lost", ROOM)))
    }

    pub fn reserve(&self, volume: &File) {
        self.0[0].reserve(volume);
    }

    /// The name of the volume's cache, given the name that it has from this boot.
    pub fn name_cache(&self, volume: &File, of_boot: [u8; 16]) -> [u8; 16] {
        let marks = self.0.iter().filter_map(|store| store.read(volume).ok()?);
        marks.fold(of_boot, |name, mark| host::digest(&hex::encode([&name, &mark[..]].concat())))
    }

    pub fn leave(&self, volume: &File) -> io::Result<()> {
        let line = format!("{VERSION} {}\n", hex::encode(host::random::<16>()?));
        let [usual, spare] = self.0.each_ref().map(|store| store.write(volume, line.as_bytes()));
        usual.or(spare)
    }
}
