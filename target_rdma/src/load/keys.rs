//! The key files. A tenant's file that cannot be read keeps only that tenant out.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use zcstore_cli::{Usage, read_key};
use zcstore_protocol::control::shown_name;
use zcstore_transport::link::Key;

use super::errands::{Errands, PATIENCE};
use super::occasion::Occasion;
use crate::config::{CheckedTenant, Config, Mistake};

#[derive(Clone, Default)]
pub struct Keys {
    /// Those of `--psk-file`.
    pub shared: Vec<(PathBuf, Key)>,
    /// Each tenant's file's key, or why there is none.
    files: BTreeMap<PathBuf, Result<Key, String>>,
}

impl Keys {
    /// The keys that follow these. A recovery reads only the files that had none.
    pub fn next(
        &self,
        config: &Config,
        psk_files: &[PathBuf],
        occasion: Occasion,
        errands: &mut Errands,
    ) -> Result<Self, Usage> {
        let mut next = self.clone();
        if occasion != Occasion::Recovery {
            let shared = psk_files.iter().map(|path| Ok((path.clone(), read_key(path)?)));
            next = Self { shared: shared.collect::<Result<_, Usage>>()?, files: BTreeMap::new() };
        }
        let files = config.tenants.iter().flat_map(|tenant| &tenant.key_files);
        let unread: Vec<_> = files.filter(|file| next.key(file.get_ref()).is_none()).collect();
        let errand = |path: PathBuf| (path.clone(), move || Ok(read_key(&path)?));
        let reads = unread.iter().map(|file| errand(file.get_ref().clone())).collect();
        for (file, key) in unread.into_iter().zip(errands.run(reads, PATIENCE)) {
            let key = key.map_err(|error| config.report(&Mistake::new(file, "psk_file", error)));
            let key = match key {
                Err(error)
                    if !occasion.goes_on_without(!self.files.contains_key(file.get_ref())) =>
                {
                    return Err(error);
                }
                key => key.map_err(|error| error.to_string()),
            };
            next.files.insert(file.get_ref().clone(), key);
        }
        Ok(next)
    }

    fn key(&self, path: &Path) -> Option<&Key> {
        self.files.get(path)?.as_ref().ok()
    }

    /// A tenant's keys that could be read.
    pub fn of<'a>(
        &'a self,
        tenant: &'a CheckedTenant,
    ) -> impl Iterator<Item = (&'a Path, &'a Key)> {
        let paths = tenant.key_files.iter().map(|file| file.get_ref().as_path());
        paths.filter_map(|path| Some((path, self.key(path)?)))
    }

    /// A line for each file that could not be.
    pub fn troubles(&self, config: &Config) -> Vec<String> {
        let mut lines = Vec::new();
        for tenant in &config.tenants {
            for file in &tenant.key_files {
                if let Some(Err(why)) = self.files.get(file.get_ref()) {
                    let name = shown_name(&tenant.name);
                    lines.push(format!("tenant '{name}': a key is unavailable: {why}"));
                }
            }
        }
        lines
    }

    pub fn unreadable(&self) -> usize {
        self.files.values().filter(|key| key.is_err()).count()
    }
}
