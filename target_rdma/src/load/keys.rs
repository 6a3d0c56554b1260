//! The key files. One that cannot be read keeps only its tenant or its NVMe host out.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::Spanned;
use zcstore_cli::{Usage, read_key, read_secret};
use zcstore_nvme::auth::{self, KeyKind};
use zcstore_protocol::control::shown_name;
use zcstore_transport::link::Key;

use super::errands::{Errands, PATIENCE};
use super::occasion::Occasion;
use crate::config::{CheckedHost, CheckedTenant, Config, KEY_SETTINGS, Mistake};

#[derive(Clone, Default)]
pub struct Keys {
    /// Those of `--psk-file`.
    pub shared: Vec<(PathBuf, Key)>,
    /// The key in each file of the configuration, or why there is none.
    files: BTreeMap<FileKey, Result<AnyKey, String>>,
}

/// A file's path, and the kind of key that it should have if it is an NVMe host's.
type FileKey = (PathBuf, Option<KeyKind>);

#[derive(Clone)]
enum AnyKey {
    Link(Key),
    Host(auth::Key),
}

/// A place where the configuration names a key file.
struct KeyFile<'a> {
    path: &'a Spanned<PathBuf>,
    setting: &'static str,
    kind: Option<KeyKind>,
    owner: String,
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
        let unread = Vec::from_iter(
            key_files(config).filter(|file| !matches!(next.files.get(&file.key()), Some(Ok(_)))),
        );
        let errand = |(path, kind): FileKey| (path.clone(), move || Ok(read(&path, kind)?));
        let reads = unread.iter().map(|file| errand(file.key())).collect();
        for (file, key) in unread.into_iter().zip(errands.run(reads, PATIENCE)) {
            let key =
                key.map_err(|error| config.report(&Mistake::new(file.path, file.setting, error)));
            let key = match key {
                Err(error) if !occasion.goes_on_without(!self.files.contains_key(&file.key())) => {
                    return Err(error);
                }
                key => key.map_err(|error| error.to_string()),
            };
            next.files.insert(file.key(), key);
        }
        Ok(next)
    }

    fn key(&self, path: &Path, kind: Option<KeyKind>) -> Option<&AnyKey> {
        self.files.get(&(path.into(), kind))?.as_ref().ok()
    }

    /// A tenant's keys that could be read.
    pub fn of<'a>(
        &'a self,
        tenant: &'a CheckedTenant,
    ) -> impl Iterator<Item = (&'a Path, &'a Key)> {
        tenant.key_files.iter().filter_map(|file| match self.key(file.get_ref(), None)? {
            AnyKey::Link(key) => Some((file.get_ref().as_path(), key)),
            AnyKey::Host(_) => None,
        })
    }

    /// Those of a host, in the order of its files.
    pub fn of_host(&self, host: &CheckedHost) -> [Option<&auth::Key>; 3] {
        std::array::from_fn(|index| {
            match self
                .key(host.key_files[index].as_ref()?.get_ref(), Some(KEY_SETTINGS[index].1))?
            {
                AnyKey::Host(key) => Some(key),
                AnyKey::Link(_) => None,
            }
        })
    }

    /// A line for each file that could not be read.
    pub fn troubles(&self, config: &Config) -> Vec<String> {
        let trouble = |file: KeyFile<'_>| {
            let why = self.files.get(&file.key())?.as_ref().err()?;
            Some(format!("{}: a key is unavailable: {why}", file.owner))
        };
        key_files(config).filter_map(trouble).collect()
    }

    pub fn unreadable(&self) -> usize {
        self.files.values().filter(|key| key.is_err()).count()
    }
}

impl KeyFile<'_> {
    fn key(&self) -> FileKey {
        (self.path.get_ref().clone(), self.kind)
    }
}

fn key_files(config: &Config) -> impl Iterator<Item = KeyFile<'_>> {
    let of_tenants = config.tenants.iter().flat_map(|tenant| {
        let owner = || format!("tenant '{}'", shown_name(&tenant.name));
        tenant.key_files.iter().map(move |path| KeyFile {
            path,
            setting: "psk_file",
            kind: None,
            owner: owner(),
        })
    });
    let of_hosts = config.hosts.iter().flat_map(|host| {
        host.key_files.iter().zip(KEY_SETTINGS).filter_map(|(path, (setting, kind))| {
            Some(KeyFile { path: path.as_ref()?, setting, kind: Some(kind), owner: host.title() })
        })
    });
    of_tenants.chain(of_hosts)
}

fn read(path: &Path, kind: Option<KeyKind>) -> Result<AnyKey, Usage> {
    let Some(kind) = kind else { return read_key(path).map(AnyKey::Link) };
    let key = read_secret(path, kind.prefix(), kind.maker(), |text| auth::Key::parse(text, kind))?;
    if kind == KeyKind::Tls {
        zcstore_openssl::check_library().map_err(Usage::new)?;
    }
    Ok(AnyKey::Host(key))
}
