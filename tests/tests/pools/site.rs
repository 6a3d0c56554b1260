//! What the scenarios need of a place where the pool `vms` is served.

use zcstore_client::{Access, Cause, Disk, DiskFile, DiskOptions, Error, NewVolume, Pools};
use zcstore_harness::{Ended, Process, client_options};

pub const MIB: usize = 1 << 20;

pub trait Site: Sync {
    /// The flags that lead a client there.
    fn flags(&self) -> String;

    /// A path for a client's own file.
    fn path(&self, name: &str) -> String;

    /// Kills the target, and starts it again.
    fn restart(&self);

    /// All that the storage holds for the pool, in order.
    fn stored(&self) -> Vec<String>;

    fn start(&self, words: &str) -> Process {
        let words = format!("{words} {} --io-timeout 60s --control-timeout 60s", self.flags());
        Process::start("zcstore", words.split_whitespace())
    }

    fn run(&self, words: &str) -> Ended {
        self.start(words).wait()
    }

    fn pools(&self) -> Pools {
        Pools::open(&client_options(&self.flags())).unwrap()
    }

    fn options(&self, volume: &str, access: Access) -> DiskOptions {
        let mut options = DiskOptions::default();
        options.connection = client_options(&self.flags());
        (options.connection.volume, options.connection.access) = (Some(volume.into()), access);
        options
    }

    fn open(&self, volume: &str, access: Access) -> Result<Disk, Error> {
        Disk::open(&self.options(volume, access))
    }

    /// A volume of 1 MiB that starts with `data`.
    fn create(&self, volume: &str, data: &[u8]) {
        self.pools().create(volume, &NewVolume::empty(MIB as u64)).unwrap();
        self.write(volume, data);
    }

    #[track_caller]
    fn write(&self, volume: &str, data: &[u8]) {
        let disk = self.open(volume, Access::Exclusive).unwrap();
        write(&disk, 0, data).unwrap();
        disk.close().unwrap();
    }

    #[track_caller]
    fn read(&self, volume: &str) -> Vec<u8> {
        let disk = self.open(volume, Access::ReadOnly).unwrap();
        let data = read(&disk).unwrap();
        disk.close().unwrap();
        data
    }

    /// An export whose claim outlasts it.
    fn export(&self, volume: &str) -> Process {
        let export = self.start(&format!("nbd --volume {volume} --socket {}", self.path("nbd")));
        export.prints("ready");
        export
    }

    /// As `volume list` shows it.
    fn listed(&self, volume: &str) -> serde_json::Value {
        let list = self.run("volume list vms --output-format json").exited(0).json();
        let found = list["volumes"].as_array().unwrap().iter().find(|row| row["name"] == volume);
        found.cloned().unwrap_or_default()
    }
}

pub fn write(disk: &Disk, offset: usize, data: &[u8]) -> Result<(), Error> {
    let mut file = DiskFile::new(disk)?;
    file.write_at(data, offset as u64)?;
    file.sync()
}

pub fn read(disk: &Disk) -> Result<Vec<u8>, Error> {
    let mut data = vec![0xEE; disk.geometry().capacity as usize];
    DiskFile::new(disk)?.read_at(&mut data, 0).map(|()| data)
}

/// `data`, and then zeros up to `bytes`.
pub fn padded(data: &[u8], bytes: usize) -> Vec<u8> {
    [data, &vec![0; bytes - data.len()]].concat()
}

#[track_caller]
pub fn cause<T: std::fmt::Debug>(result: Result<T, Error>) -> Cause {
    result.unwrap_err().cause()
}
