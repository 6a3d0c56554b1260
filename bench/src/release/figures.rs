//! The headline figures, each measured through a relay, just as its own suite measures it.

use std::cell::OnceCell;
use std::path::Path;

use anyhow::Result;
use tempfile::NamedTempFile;
use zcstore_harness::Wire;

use super::verdict::Unit;
use crate::load::{Kind, READ, WRITE};
use crate::rig::{Rig, random_file};
use crate::servers::Setup;
use crate::suites::tenants::{self, Site};
use crate::suites::{file, nbd, shm, verbs};

const TENANTS: usize = 100;

type Run<'a> = Box<dyn Fn(&Rig) -> Result<f64> + 'a>;

pub struct Figure<'a> {
    pub name: String,
    pub unit: Unit,
    pub run: Run<'a>,
}

/// The file volume, and what fills the NBD export. It is written only if a figure needs it.
pub struct Image<'a> {
    folder: &'a Path,
    file: OnceCell<NamedTempFile>,
}

impl<'a> Image<'a> {
    pub fn new(folder: &'a Path) -> Self {
        Self { folder, file: OnceCell::new() }
    }

    fn path(&self) -> Result<&str> {
        const { assert!(file::CAPACITY == nbd::CAPACITY) };
        let written = get_or_try_init(&self.file, || random_file(self.folder, file::CAPACITY))?;
        file::plain(written.path())
    }
}

pub fn headlines<'a>(image: &'a Image) -> Vec<Figure<'a>> {
    let mut figures = Vec::new();
    for wire in [Wire::Shm, Wire::Tcp] {
        for load in [READ, WRITE] {
            let name = format!("{} {load}", wire.name());
            figures.push(rate(name, move |rig| Setup::relayed(wire).iops(rig, load)));
        }
    }
    figures.push(latency("shm read", shm::latency_us));
    for kind in Kind::BOTH {
        let name = format!("verbs {}", verbs::load(kind));
        figures.push(rate(name, move |rig| verbs::iops(rig, kind)));
    }
    for kind in Kind::BOTH {
        let load = format!("file {}", kind.name());
        let name = format!("{load}, depth {}", file::DEPTH);
        figures.push(rate(name, move |rig| file::iops(rig, image.path()?, kind)));
        figures.push(latency(&load, move |rig| file::latency_us(rig, image.path()?, kind)));
    }
    for kind in Kind::BOTH {
        let name = format!("nbd {}, fio at depth {}", kind.name(), nbd::DEPTH);
        figures.push(rate(name, move |rig| nbd::iops(rig, image.path()?, kind)));
    }
    let site = OnceCell::new();
    figures.push(rate(format!("file read, {TENANTS} active tenants"), move |rig| {
        let site = get_or_try_init(&site, || Site::new(Some(image.folder)))?;
        Ok(tenants::crowd_iops(rig, site, TENANTS)?.iter().sum())
    }));
    figures
}

fn get_or_try_init<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(made) => Ok(made),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}

fn rate<'a>(name: String, iops: impl Fn(&Rig) -> Result<f64> + 'a) -> Figure<'a> {
    Figure { name, unit: Unit::KiloIops, run: Box::new(move |rig| Ok(iops(rig)? / 1e3)) }
}

fn latency<'a>(load: &str, run: impl Fn(&Rig) -> Result<f64> + 'a) -> Figure<'a> {
    let name = format!("{load}, depth 1, mean latency");
    Figure { name, unit: Unit::Microseconds, run: Box::new(run) }
}
