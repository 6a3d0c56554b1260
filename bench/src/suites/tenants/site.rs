//! Servers for many tenants of one volume.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::{NamedTempFile, TempDir};
use zcstore_harness::{Deployment, Process, Wire, unique_channel};

use crate::rig::{Rig, random_file};

const CAPACITY: usize = 256 << 20;

/// A volume and its calibration.
pub struct Site {
    pub name: &'static str,
    tables: String,
    folder: TempDir,
    _image: Option<NamedTempFile>,
}

impl Site {
    /// In memory, or in a file in `folder`.
    pub fn new(folder: Option<&Path>) -> Result<Self> {
        let image = folder.map(|folder| random_file(folder, CAPACITY)).transpose()?;
        let (name, store) = match &image {
            Some(image) => ("file", format!("file = {:?}", std::path::absolute(image.path())?)),
            None => ("memory", format!("memory = {CAPACITY}")),
        };
        let tables = format!("[[volume]]\nname = 'v'\n{store}\n");
        let mut site = Self { name, tables, folder: zcstore_harness::tempdir()?, _image: image };
        let config = site.write("config", &site.tables)?;
        let mut calibration = Process::start(
            "target_rdma",
            ["--calibrate".as_ref(), "--config".as_ref(), config.as_os_str()],
        );
        let calibration = calibration.wait().exited(0).stdout;
        eprintln!("{calibration}");
        site.tables += &calibration;
        Ok(site)
    }

    /// What the calibration says that a read costs, in nanoseconds.
    pub fn read_cost(&self, bytes: usize) -> f64 {
        let line = self.tables.lines().find(|line| line.starts_with("read = ")).unwrap_or_default();
        let numbers = line.split([' ', ',']).filter_map(|word| word.parse::<f64>().ok());
        numbers.zip([1.0, bytes as f64 / 1024.0]).map(|(cost, count)| cost * count).sum()
    }

    fn write(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.folder.path().join(name);
        fs::write(&path, text)?;
        Ok(path)
    }

    /// Servers with a tenant for each of `terms`, and those tenants' channels.
    pub fn deploy(
        &self,
        rig: &Rig,
        wire: Wire,
        terms: &[&str],
        flags: &str,
    ) -> Result<(Deployment, Vec<String>)> {
        let channels: Vec<_> = terms.iter().map(|_| unique_channel()).collect();
        let mut config = self.tables.clone();
        for (name, terms) in channels.iter().zip(terms) {
            writeln!(config, "[[tenant]]\nname = '{name}'\nvolumes = ['v']\n{terms}")?;
        }
        let (config, tenants) =
            (self.write("config", &config)?, self.write("tenants", &channels.join("\n"))?);
        let target =
            format!("--config {} --cpu {} -l warn {flags}", config.display(), rig.target_cpu);
        let relay = format!("--tenant-file {} --cpu {} -l error", tenants.display(), rig.host_cpu);
        Ok((Deployment::of(&rig.programs, wire, &target, &relay), channels))
    }
}
